"""CSV and TSV, with the input's delimiter and byte-order mark."""

import csv
import dataclasses
import io
import itertools
import logging
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from briskbert.serve.output.rows import Layout, Row, Writer, as_text

log = logging.getLogger(__name__)
_START = re.compile(r"[\s\x00-\x1f\ufeff]*[=+\-@＝＋－＠]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f\ufeff]")
_WORDS = re.compile(r"(?P<words>[\w.]++(?:\s++[\w.]++)*+)(?P<space>\s*+)(?P<opens>\()?")
_OTHER_FILE = re.compile(r"[\w'\]]![\w$']|'#")  # as in book.xls!name, and LibreOffice's 'file:///book'#sheet


def could_run(cell: str) -> bool:
    """Any cell that begins with `=`. After `+`, `-` or `@`, one that could call a function, a program or a file.

    So `+44 (0)20 7946 0958`, `-5%` and `@anna` are left as they are.
    """
    if not _START.match(cell):
        return False
    text = _CONTROL.sub("", unicodedata.normalize("NFKC", cell)).strip()
    if text.startswith("="):
        return len(text) > 1
    starts_program = "!" in text.partition("|")[2]  # program|arguments!item
    return starts_program or bool(_OTHER_FILE.search(text)) or any(map(_is_call, _WORDS.finditer(text)))


def _is_call(match: re.Match[str]) -> bool:
    """A name and a bracket. Some programs allow a space between the two, but a remark after several words is prose."""
    *before, name = match["words"].split()
    return bool(match["opens"]) and any(map(str.isalpha, name)) and not (before and match["space"])


class _Guard:
    """Gives a value as the text of a cell, and counts those that need an apostrophe."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts

    def __call__(self, value: Any) -> str:
        if could_run(text := as_text(value)):
            self._counts["formulas"] += 1
            return f"'{text}"
        return text

    def warn(self, name: str) -> None:
        if count := self._counts["formulas"]:
            cells, get = (f"{count:,} cells", "get") if count > 1 else ("1 cell", "gets")
            log.warning(f"{name}: {cells} could run as a formula in a spreadsheet, so {get} a ' in front.")


class Delimited(Writer):
    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        super().__init__(path, inputs)
        self._guard = _Guard(self.counts)

    def fitted(self, row: Row) -> Row:
        """An apostrophe before the text moves every offset into it."""
        text = None if row.text_column is None else row.cells.get(row.text_column)
        return dataclasses.replace(row, answer=_moved(row.answer)) if isinstance(text, str) and could_run(text) else row

    def encode(self, rows: Sequence[Row], before: Layout, layout: Layout) -> list[bytes]:
        lines = (map(self._guard, layout.values(row)) for row in rows)
        if before.columns:
            return [_encoded(lines, self._delimiter(layout))]
        return [self._header(layout, range(len(layout.columns))) + _encoded(lines, self._delimiter(layout))]

    def finish(self, files: Sequence[Path], layout: Layout, scratch: Path) -> bool:
        """A column that came late, such as `truncated`, is not in the header yet, nor in the earlier rows."""
        self._guard.warn(str(self.path))
        if len(layout.columns) == layout.first_width:
            return False
        absent, delimiter = list(map(as_text, layout.values(Row({}, {})))), self._delimiter(layout)
        csv.field_size_limit(sys.maxsize)
        with open(files[0], encoding="utf-8-sig", newline="") as source, open(scratch, "wb") as stream:
            stream.write(self._header(layout, layout.order))
            for cells in itertools.islice(csv.reader(source, delimiter=delimiter), 1, None):
                cells += absent[len(cells) :]
                stream.write(_encoded([[cells[at] for at in layout.order]], delimiter))
        return True

    def _delimiter(self, layout: Layout) -> str:
        return "\t" if self.path.suffix.lower() == ".tsv" else layout.delimiter or ","

    def _header(self, layout: Layout, order: Iterable[int]) -> bytes:
        names = _encoded([[self._guard(layout.header[at]) for at in order]], self._delimiter(layout))
        return "\ufeff".encode() * layout.has_mark + names


def _moved(value: Any) -> Any:
    if isinstance(value, dict):
        offsets = {key: value[key] + 1 for key in ("start", "end") if type(value.get(key)) is int}
        return {key: _moved(item) for key, item in value.items()} | offsets
    return list(map(_moved, value)) if isinstance(value, list) else value


def _encoded(lines: Iterable[Iterable[str]], delimiter: str) -> bytes:
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows(lines)
    return text.getvalue().encode(errors="replace")


def write_csv(path: Path, rows: Sequence[dict[str, Any]], usual_names: Sequence[str], title: str) -> None:
    """A report's rows, under the same rule for formulas. A file without rows has the `usual_names`."""
    names, guard = list(rows[0] if rows else usual_names), _Guard(Counter())
    path.write_bytes(_encoded([map(guard, names), *([guard(row.get(name)) for name in names] for row in rows)], ","))
    guard.warn(title)
