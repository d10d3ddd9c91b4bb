"""What `predict` is asked: texts from the command line, from files or from standard input."""

import contextlib
import dataclasses
import io
import itertools
import logging
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.text import Lines, parse_json, plain_suffix, well_formed, whole_lines
from briskbert.config.checks import note_idle
from briskbert.config.options import Options
from briskbert.data.readers.columns import Wanted, id_column, text_columns
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.formats import Format, file_format, reading_scopes
from briskbert.data.readers.header import names_columns
from briskbert.data.readers.table import Table, read_blocks, table_of_records
from briskbert.serve.processors.base import Processor
from briskbert.serve.requests import NUMBERED, Request, block_requests

log = logging.getLogger(__name__)

_OPENS_OBJECT = re.compile(r'\s*\{\s*"')
_READING_KEYS = {"encoding", "delimiter", "sheet", "header", "text_columns"}
_SAMPLED_LINES, _MOST_SHAPES = 200, 1000


@dataclasses.dataclass(frozen=True)
class Requests:
    processor: Processor
    options: Options
    id_name: str | None = None
    second_text: str | None = None  # of every request: a pair's other half, or the document to ask

    def of_texts(self, texts: Sequence[str]) -> Iterator[Request]:
        return self._completed(
            Request(NUMBERED, (well_formed(text),), row={"text": text}) for text in map(not_a_file_name, texts)
        )

    def of_input(self) -> Iterator[Request]:
        encoding = self.processor.reading.encoding
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(encoding=encoding or "utf-8", errors="surrogateescape", newline=None)
        lines = Lines(Path("standard input"), limits.TEXT_CHARACTERS, encoding=encoding)
        return self._completed(self._of_lines(lines, lines.read(sys.stdin)))

    def of_files(self, files: Sequence[Path], names_them: bool = False) -> Iterator[Request]:
        """With `names_them`, each request shows its file, and a line of plain text its number too."""
        kinds = {file: self._format(file) for file in files}
        note_idle(sorted(self.options.flagged & _READING_KEYS), set().union(*map(reading_scopes, kinds.values())))

        def placed(file: Path, request: Request) -> Request:
            origin = {"file": str(file)} | ({"line": request.number} if kinds[file] is Format.TEXT else {})
            return dataclasses.replace(request, file=file, origin=origin if names_them else {})

        return self._completed(placed(file, each) for file in files for each in self._of_file(file, kinds[file]))

    def of_documents(self, files: Sequence[Path], questions: Sequence[str] = ()) -> Iterator[Request]:
        """Each file is one text, or the context of each of the `questions`. The output does not repeat it."""
        note_idle(sorted(self.options.flagged & _READING_KEYS), reading_scopes(Format.TEXT))

        def asked(file: Path) -> Iterator[Request]:
            text, name = read_document(file, self.processor.reading.encoding), str(file)
            for question in map(well_formed, questions):
                yield Request(name, (question, text), name, {"id": name, "question": question}, None, file=file)
            if not questions:
                yield Request(name, (text,), name, {"id": name}, None, file=file)

        return self._completed(request for file in files for request in asked(file))

    def of_file(self, path: Path) -> Iterator[Request]:
        """Each with its place in the file, and without an id."""
        return self._of_file(path, self._format(path))

    def _format(self, path: Path) -> Format:
        """A .txt file has a request on each line, unless flags or its first line show it to be a table."""
        reading, columns = self.processor.reading, self.options.flagged & {"text_columns"}
        kind = file_format(path, reading)
        if kind is Format.JSON_LINES or (kind is Format.JSON and plain_suffix(path) == ".txt"):
            return Format.TEXT if plain_suffix(path) == ".txt" else kind
        if kind not in (Format.TEXT, Format.WIKIEXTRACTOR):
            return kind
        if columns or self.id_name or reading.header is not None or reading.delimiter is not None:
            return Format.DELIMITED
        first = itertools.islice(Lines(path, limits.TEXT_CHARACTERS, encoding=reading.encoding), 5)
        is_table = any(map(self._is_a_header, first)) or plain_suffix(path) not in (".txt", "")
        return Format.DELIMITED if is_table or self.processor.reads_as_table(path) else Format.TEXT

    def _is_a_header(self, line: str) -> bool:
        cells = re.split("[\t,;]", line[:1000].rstrip("\n"))
        has_short_cells = len(cells) > 1 and max(map(len, cells)) < 40 and ", " not in line
        return has_short_cells and names_columns(cells, self.processor.reading)

    def _of_file(self, path: Path, kind: Format) -> Iterator[Request]:
        if kind is Format.TEXT:
            lines = Lines(path, limits.TEXT_CHARACTERS, encoding=self.processor.reading.encoding)
            return self._of_lines(lines, lines)
        if self.second_text is None:
            return self.processor.read_requests(path, self.id_name)
        named = self.options.fine_tuning.text_columns
        wanted = Wanted(named[:1] or ["question"], "text_columns" in self.options.flagged)
        blocks = read_blocks(path, self.processor.reading)
        return block_requests(blocks, lambda table: text_columns(table, wanted)[:1], self.id_name, as_prose=True)

    def _of_lines(self, source: Lines, lines: Iterable[str]) -> Iterator[Request]:
        """A text, two texts with a tab between, or a JSON object. Spaces are kept, as offsets count them."""
        takes_pairs, warned = self.processor.texts_per_request != 1 and self.second_text is None, False
        objects = _Objects(self.processor, self.id_name, source, is_a_file=lines is source)
        for line in lines:
            line, text = line.removesuffix("\n"), line.strip()
            if _OPENS_OBJECT.match(line):
                yield objects.request(parse_json(text, source.path, source.number))
                continue
            if self.id_name and text:
                raise InputError(f"{source.place}: a line of text has no columns. Leave out --id-column.")
            if not warned and ((source.number == 1 and self._is_a_header(text)) or ("\t" in text and not takes_pairs)):
                advice = "Give a table in --input-files, as .csv or .tsv."
                log.warning(f"{source.place} may have columns, but is read as it is, like every line. {advice}")
                warned = True
            tab = line.index("\t", line.index(text)) if takes_pairs and "\t" in text else None
            row = {"text": line} if tab is None else {"text": line[:tab], "text_pair": line[tab + 1 :]}
            yield Request(NUMBERED, tuple(row.values()), source.place, row, list(row)[-1], number=source.number)

    def _completed(self, requests: Iterable[Request]) -> Iterator[Request]:
        for number, request in enumerate(itertools.islice(requests, self.options.data.max_examples)):
            if self.second_text is not None and len(request.texts) == 1 and request.texts[0].strip():
                request = dataclasses.replace(request, texts=(request.texts[0], self.second_text), text_column=None)
            yield dataclasses.replace(request, id=str(number)) if request.id == NUMBERED else request


class _Objects:
    """The JSON objects among lines of text. Those with the same keys are one table, whose columns are chosen once."""

    def __init__(self, processor: Processor, id_name: str | None, source: Lines, is_a_file: bool) -> None:
        self._processor, self._id_name, self._source, self._is_a_file = processor, id_name, source, is_a_file
        self._chosen: dict[frozenset[str], tuple[list[str], str | None]] = {}

    def request(self, record: dict[str, Any]) -> Request:
        source, keys = self._source, frozenset(record)
        if keys not in self._chosen:
            if len(self._chosen) == _MOST_SHAPES:
                self._chosen.clear()
            alike = self._table([record, *(other for other in self._first_records if other.keys() == keys)])
            columns, ids = self._processor.request_columns(alike), id_column(alike, self._id_name)
            self._chosen[keys] = [alike.names[at] for at in columns], None if ids is None else alike.names[ids]
        (names, id_key), table = self._chosen[keys], self._table([record])
        texts = tuple(table.texts(table.names.index(name))[0] if name in table.names else "" for name in names)
        identity = NUMBERED if id_key is None else table.cells(table.names.index(id_key))[0] or None
        request = Request(identity, texts, source.place, record, names[-1], table, source.number)
        return self._processor.completed(request)

    def _table(self, records: list[dict[str, Any]]) -> Table:
        table = table_of_records(records, str(self._source.path), self._processor.reading, self._source.number)
        return annotated(dataclasses.replace(table, unit="line", kind=Format.JSON_LINES), every_row=True)

    @cached_property
    def _first_records(self) -> list[dict[str, Any]]:
        """Further evidence. Standard input has none, as whoever writes a line may be waiting for its answer."""
        source, records = self._source, []
        lines = Lines(source.path, source.longest, encoding=source.encoding) if self._is_a_file else ()
        with contextlib.suppress(InputError):  # which is raised when that line's turn comes
            for line in filter(_OPENS_OBJECT.match, itertools.islice(lines, _SAMPLED_LINES)):
                records.append(parse_json(line, source.path))
        return records[1:]


def not_a_file_name(text: str) -> str:
    if "." in text[-9:] and os.path.isfile(text):
        raise InputError(
            f"{text}: this is a file's name where a text is expected. "
            "Give texts to answer in --input-files, or a document to ask in --context-file."
        )
    return text


def read_document(path: Path, encoding: str | None) -> str:
    """With its line ends as they are, since an answer's offsets count them."""
    text = "".join(whole_lines(path, 4 * limits.TEXT_CHARACTERS, encoding, keeps_ends=True))
    limits.check_text(text, path)
    return text
