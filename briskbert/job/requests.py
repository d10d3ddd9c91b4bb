"""What `predict` is asked: texts from the command line, from files or from standard input."""

import dataclasses
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.json_text import parse_json
from briskbert.base.text import Lines, plain_suffix, well_formed, whole_lines
from briskbert.config.checks import note_idle_reading
from briskbert.config.options import Options
from briskbert.data.readers.columns import Wanted, id_column, text_columns
from briskbert.data.readers.formats import Format, file_format, reading_scopes
from briskbert.data.readers.header import names_columns
from briskbert.data.readers.table import read_table, table_of
from briskbert.tasks.task import NUMBERED, Request, Task, table_requests

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Requests:
    task: Task
    options: Options
    id_name: str | None = None
    second_text: str | None = None  # of every request: a pair's other half, or the document to ask

    def of_texts(self, texts: Sequence[str]) -> Iterator[Request]:
        return self._completed(
            Request(NUMBERED, (well_formed(text),), row={"text": text}) for text in map(not_a_file_name, texts)
        )

    def of_input(self) -> Iterator[Request]:
        encoding = self.task.reading.encoding
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding=encoding or "utf-8", errors="surrogateescape", newline=None)
        lines = Lines(Path("standard input"), limits.TEXT_CHARACTERS, encoding=encoding)
        return self._completed(self._of_lines(lines, lines.read(sys.stdin)))

    def of_files(self, files: Sequence[Path]) -> Iterator[Request]:
        kinds = {file: self._format(file) for file in files}
        note_idle_reading(self.options, set().union(*map(reading_scopes, kinds.values())))
        return self._completed(request for file, kind in kinds.items() for request in self._of_file(file, kind))

    def of_file(self, path: Path) -> Iterator[Request]:
        """Each with its place in the file, and without an id."""
        return self._of_file(path, self._format(path))

    def _format(self, path: Path) -> Format:
        """A .txt file has a request on each line, unless flags or its first line show it to be a table."""
        reading, columns = self.task.reading, self.options.flagged & {"text_columns"}
        kind = file_format(path, reading)
        if kind is Format.JSON_LINES or (kind is Format.JSON and plain_suffix(path) == ".txt"):
            return Format.TEXT if plain_suffix(path) == ".txt" else kind
        if kind not in (Format.TEXT, Format.WIKIEXTRACTOR):
            return kind
        if columns or self.id_name or reading.header is not None or reading.delimiter is not None:
            return Format.DELIMITED
        first = itertools.islice(Lines(path, limits.TEXT_CHARACTERS, encoding=reading.encoding), 5)
        is_table = any(map(self._is_a_header, first)) or plain_suffix(path) not in (".txt", "")
        return Format.DELIMITED if is_table else Format.TEXT

    def _is_a_header(self, line: str) -> bool:
        cells = re.split("[\t,;]", line[:1000].rstrip("\n"))
        return (
            len(cells) > 1
            and max(map(len, cells)) < 40
            and names_columns(cells, self.task.reading)
            and ", " not in line
        )

    def _of_file(self, path: Path, kind: Format) -> Iterator[Request]:
        if kind is Format.TEXT:
            lines = Lines(path, limits.TEXT_CHARACTERS, encoding=self.task.reading.encoding)
            return self._of_lines(lines, lines)
        if self.second_text is None:
            return self.task.read_requests([path], self.id_name)
        table, named = read_table(path, reading=self.task.reading), self.options.fine_tuning.text_columns
        wanted = Wanted(named[:1] or ["question"], "text_columns" in self.options.flagged)
        return table_requests(table, text_columns(table, wanted)[:1], self.id_name)

    def _of_lines(self, source: Lines, lines: Iterable[str]) -> Iterator[Request]:
        """A text, two texts with a tab between, or a JSON object."""
        takes_pairs, warned = self.task.texts_per_request != 1 and self.second_text is None, False
        for line in lines:
            text = line.strip()
            if re.match(r'\{\s*"', text):
                record = parse_json(text, source.path, source.number)
                table = table_of(record, source.path, source.number)
                columns, ids = self.task.request_columns(table), id_column(table, self.id_name)
                identity = NUMBERED if ids is None else table.cells(ids)[0] or None
                yield Request(identity, tuple(table.texts(column)[0] for column in columns), source.place, record)
                continue
            if self.id_name and text:
                raise InputError(f"{source.place}: a line of text has no columns. Leave out --id-column.")
            if not warned and ((source.number == 1 and self._is_a_header(text)) or ("\t" in text and not takes_pairs)):
                log.warning(
                    f"{source.place} is read as it is, like every line. Give a table in --input-files, as .csv or .tsv."
                )
                warned = True
            texts = tuple(text.split("\t", 1)) if takes_pairs else (text,)
            yield Request(NUMBERED, texts, source.place, dict(zip(("text", "text_pair"), texts, strict=False)))

    def _completed(self, requests: Iterable[Request]) -> Iterator[Request]:
        for number, request in enumerate(itertools.islice(requests, self.options.data.max_examples)):
            texts = request.texts
            if self.second_text is not None and len(texts) == 1 and texts[0].strip():
                texts = texts[0], self.second_text
            yield dataclasses.replace(request, id=str(number) if request.id == NUMBERED else request.id, texts=texts)


def not_a_file_name(text: str) -> str:
    if "." in text[-9:] and os.path.isfile(text):
        raise InputError(
            f"{text}: this is a file's name where a text is expected. "
            "Give texts to answer in --input-files, or a document to ask in --context-file."
        )
    return text


def read_document(path: Path, encoding: str | None) -> str:
    text = "".join(whole_lines(path, 4 * limits.TEXT_CHARACTERS, encoding))
    limits.check_text(text, path)
    return text
