"""A table of text cells from CSV, TSV, JSON lines, Excel or Parquet."""

import json
import logging
import math
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.base.text import json_lines, parse_json, plain_suffix, well_formed, whole_lines
from briskbert.data.readers.delimited import Row, read_rows, usual_width
from briskbert.data.readers.documents import corpus_format
from briskbert.data.readers.workbooks import WORKBOOK_SUFFIXES, parquet_records, sheet_cells

log = logging.getLogger(__name__)

_DELIMITED = {"\t": "TSV", ",": "CSV with commas", ";": "CSV with semicolons", "|": "CSV with bars"}
_MOST_TITLE_ROWS = 20
_TOTALS = ("total", "totals", "grandtotal", "sum", "average")
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")


def folded(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


@dataclass
class Table:
    path: Path
    columns: list[str]  # the header's names, or 1, 2, 3 without a header
    rows: list[Row]
    unit: str = "line"
    format: str = ""

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.rows[row][0]}"

    def cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def find(self, name: str) -> int | None:
        """A column by its name, else by its number from 1."""
        matches = [i for i, column in enumerate(self.columns) if column == name]
        matches = matches or [i for i, column in enumerate(self.columns) if folded(column) == folded(name) != ""]
        if len(matches) > 1:
            raise InputError(
                f"{self.path}: {len(matches)} columns are called {name!r}. Rename one, or give its number."
            )
        if not matches and name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        return matches[0] if matches else None

    def require(self, name: str, flag: str) -> int:
        column = self.find(name)
        if column is None:
            advice = did_you_mean(name, self.columns) or f" Name one of those in {flag}."
            raise InputError(f"{self.path}: there is no column {name!r}, only {some_of(self.columns, 12)}.{advice}")
        return column


def read_table(
    path: Path, header: bool | None = None, names: Collection[str] = (), quotes_are_text: bool = False
) -> Table:
    """`names` are folded column names that mark a row as the header."""
    suffix = plain_suffix(path)
    if suffix in WORKBOOK_SUFFIXES:
        kind, table = "a workbook", _from_rows(path, *_sheet_rows(path), header, names, "row")
    elif suffix == ".parquet":
        kind, table = "Parquet", _from_records(path, enumerate(parquet_records(path), start=1), "row")
    elif (kind := corpus_format(path)) == "JSON lines":
        lines = whole_lines(path)
        table = _from_records(path, ((lines.number, record) for record in json_lines(lines)), "line")
    elif kind == "JSON array":
        table = _from_records(path, enumerate(parse_json("".join(whole_lines(path)), path), start=1), "item")
    else:
        rows, empty, delimiter = read_rows(path, quotes_are_text)
        kind, table = _DELIMITED.get(delimiter, "CSV"), _from_rows(path, rows, empty, header, names, "line")
    table.format = kind
    for row, (_, cells) in enumerate(table.rows):
        if max(map(len, cells), default=0) > limits.TEXT_CHARACTERS:
            limits.check_text(max(cells, key=len), table.place(row))
    if not table.rows:
        raise InputError(f"{path}: the table has no rows of data. Give a file with one example in each row.")
    return table


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=str)
    return well_formed(str(value)).strip()


def _from_records(path: Path, numbered: Iterable[tuple[int, Any]], unit: str) -> Table:
    records = list(numbered)
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {unit} {number}: expected an object with named fields. Give each row as one.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    limits.check_shape(path, len(records), len(keys))
    return Table(
        path, keys, [(number, [cell_text(record.get(key)) for key in keys]) for number, record in records], unit
    )


def _sheet_rows(path: Path) -> tuple[list[Row], int]:
    rows = [(number, [cell_text(cell) for cell in cells]) for number, cells in enumerate(sheet_cells(path), start=1)]
    return [row for row in rows if any(row[1])], sum(not any(cells) for _, cells in rows)


def _from_rows(
    path: Path, rows: list[Row], empty: int, header: bool | None, names: Collection[str], unit: str
) -> Table:
    rows = [(number, [cell.strip() for cell in cells]) for number, cells in rows]
    titles = _title_rows(rows, names) if header is not False else 0
    rows = rows[titles:]
    if not rows:
        return Table(path, [], [])
    limits.check_shape(path, 1, len(rows[0][1]))
    has_header = _has_header(rows, names) if header is None else header
    width = len(rows[0][1]) if has_header else usual_width(rows)[0]
    limits.check_shape(path, len(rows), width)
    for number, cells in rows:
        if any(cells[width:]):
            raise InputError(
                f"{path}, {unit} {number}: {len(cells)} cells, where the table has {width} columns. "
                "Put quotes around a text that holds the delimiter."
            )
        cells[:] = cells[:width] + [""] * (width - len(cells))
    columns = [name or str(number) for number, name in enumerate(rows[0][1] if has_header else [""] * width, start=1)]
    body = [row for row in rows if row[1] != rows[0][1]] if has_header else rows
    skipped = {"title rows": titles, "empty rows": empty, "repeats of the header": len(rows) - has_header - len(body)}
    if len(body) > 1 and _is_total(body[-1][1]):
        body, skipped["row of totals"] = body[:-1], 1
    if any(skipped.values()):
        log.info(f"{path}: passed over {', '.join(f'{count:,} {kind}' for kind, count in skipped.items() if count)}.")
    return Table(path, columns, body, unit)


def _is_total(cells: list[str]) -> bool:
    first, *others = filter(None, cells) if any(cells) else [""]
    return folded(first) in _TOTALS and bool(others) and all(map(_NUMBER.fullmatch, others))


def _title_rows(rows: list[Row], names: Collection[str]) -> int:
    """Rows above the table: those before a row with known names, or else the leading rows that are nearly empty."""
    filled = [(number, [cell for cell in cells if cell]) for number, cells in rows[:200]]
    width, _ = usual_width(filled)
    for index, (_, cells) in enumerate(filled[:_MOST_TITLE_ROWS]):
        known = sum(folded(cell) in names for cell in cells)
        if known >= 2 or (known and index == 0 and len(cells) >= width):
            return index
    leading = next((index for index, (_, cells) in enumerate(filled) if len(cells) > 1), 0)
    return leading if width > 1 and leading <= _MOST_TITLE_ROWS else 0


def _has_header(rows: list[Row], names: Collection[str]) -> bool:
    first = rows[0][1]
    below = [
        [cells[column] for _, cells in rows[1:2000] if column < len(cells) and cells != first]
        for column in range(len(first))
    ]
    if any(cell and cell.casefold() in map(str.casefold, column) for cell, column in zip(first, below, strict=True)):
        return False  # a column's name is not one of its values
    if any(folded(cell) in names for cell in first):
        return True
    return (
        len(first) > 1
        and not any(_NUMBER.fullmatch(cell) for cell in first)
        and max(len(cell.split()) for cell in first) <= 4
    )
