"""The one reader of tables: CSV, TSV, JSON, JSON lines, Parquet and workbooks. It keeps every row, blank ones too."""

import itertools
import logging
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.base.text import check_content_size, well_formed
from briskbert.data.readers.cells import Row, cell_text, filled_rows, folded, usual_width
from briskbert.data.readers.delimited import read_rows
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.data.readers.header import find_header
from briskbert.data.readers.records import UNITS, check_parquet_size, parquet_class_names, read_records
from briskbert.data.readers.workbooks import sheet_cells

log = logging.getLogger(__name__)

_DELIMITED = {"\t": "TSV", ",": "CSV with commas", ";": "CSV with semicolons", "|": "CSV with bars", "": "one column"}
_SAMPLED_ROWS = 2000
Values = list[tuple[int, list[Any]]]


@dataclass
class Table:
    path: Path
    names: list[str]  # as the header has them; empty for a column that it does not name
    rows: list[Row]  # as text, without outer spaces
    values: list[list[Any]]  # the same cells, as the file has them
    unit: str
    has_header: bool = True
    kind: Format = Format.DELIMITED
    delimiter: str = ""
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)  # what a column's numbers stand for

    @property
    def format(self) -> str:
        return _DELIMITED.get(self.delimiter, "CSV") if self.kind is Format.DELIMITED else self.kind.value

    @property
    def columns(self) -> list[str]:
        """A column without a name goes by its number from 1."""
        return [name or str(number) for number, name in enumerate(self.names, start=1)]

    @property
    def unique_names(self) -> list[str]:
        names: dict[str, None] = {}
        for number, name in enumerate(self.names if self.has_header else self.columns, start=1):
            while name in names:
                name += f"_{number}"
            names[name] = None
        return list(names)

    def place(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.rows[row][0]}"

    def cells(self, column: int) -> list[str]:
        return [cells[column] for _, cells in self.rows]

    def texts(self, column: int) -> list[str]:
        """For the model to read. Spaces are kept, as an answer's offsets count them. A list of words is joined."""
        texts = self.cells(column)
        for row, value in enumerate(values[column] for values in self.values):
            if isinstance(value, str) and texts[row]:
                texts[row] = well_formed(value)
            elif isinstance(value, list) and all(isinstance(part, str) for part in value):
                texts[row] = cell_text(" ".join(value))
                limits.check_text(texts[row], self.place(row))
            elif isinstance(value, list | dict | bytes):
                raise InputError(
                    f"{self.place(row)}: {self.columns[column]!r} holds {texts[row][:40]}, which is not text. "
                    "Name another column in --text-columns."
                )
        return texts

    def find(self, name: str) -> int | None:
        """A column by its name, else by its number from 1."""
        matches = [at for at, heading in enumerate(self.names) if heading == name]
        matches = matches or [at for at, heading in enumerate(self.names) if folded(heading) == folded(name) != ""]
        if len(matches) > 1:
            raise InputError(
                f"{self.path}: {len(matches)} columns are called {name!r}. Rename one, or give its number."
            )
        if not matches and name.isdecimal() and 1 <= int(name) <= len(self.names):
            return int(name) - 1
        return matches[0] if matches else None

    def require(self, name: str, flag: str) -> int:
        column = self.find(name)
        if column is None:
            advice = did_you_mean(name, self.columns) or f" Name one of those in {flag}."
            if not self.has_header:
                advice += " If the first row names the columns, add --header true."
            raise InputError(f"{self.path}: there is no column {name!r}, only {some_of(self.columns, 12)}.{advice}")
        return column


def read_table(
    path: Path,
    header: bool | None = None,
    names: Collection[str] = (),
    quotes_are_text: bool = False,
    reading: Reading | None = None,
) -> Table:
    """`reading` holds all of the user's choices, and takes the place of the other arguments."""
    reading = reading or Reading(header=header, names=tuple(names), quotes_are_text=quotes_are_text)
    limits.check_size(path, path.stat().st_size if path.is_file() else 0, limits.WHOLE_FILE_BYTES)
    kind = file_format(path, reading)
    if kind is Format.WORKBOOK:
        table = _from_grid(path, list(enumerate(sheet_cells(path, reading.sheet), start=1)), reading, "row")
    elif kind in UNITS:
        table = _from_records(path, kind, reading)
    else:
        rows, delimiter = read_rows(path, reading)
        kind, table = Format.DELIMITED, _from_grid(path, rows, reading, "line")
        table.delimiter = delimiter
        if reading.delimiter is None:
            _refuse_shifted_rows(table)
    table.kind = kind
    for row, (_, cells) in enumerate(table.rows):
        if max(map(len, cells), default=0) > limits.TEXT_CHARACTERS:
            limits.check_text(max(cells, key=len), table.place(row))
    if not any(any(cells) for _, cells in table.rows):
        raise InputError(f"{path}: the table has no rows of data. Give a file with one example in each row.")
    return table


def table_of(record: dict[str, Any], path: Path, line: int) -> Table:
    """A single JSON object, as a table of one row."""
    return Table(path, list(record), _as_text([(line, list(record.values()))]), [list(record.values())], "line")


def _as_text(rows: Values) -> list[Row]:
    return [(number, list(map(cell_text, values))) for number, values in rows]


def _from_records(path: Path, kind: Format, reading: Reading) -> Table:
    if kind is Format.PARQUET:
        check_parquet_size(path)
    else:
        check_content_size(path, limits.WHOLE_FILE_BYTES)
    records, unit = list(read_records(path, kind, reading)), UNITS[kind]
    while records and records[-1][1] == {}:
        records.pop()
    if records and all(isinstance(record, list) for _, record in records):
        return _from_grid(path, records, reading, unit)
    records = [(number, {"text": record} if isinstance(record, str | None) else record) for number, record in records]
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{path}, {unit} {number}: expected an object with named fields. Give each row as one.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    limits.check_shape(path, len(records), len(keys))
    rows = [(number, [record.get(key) for key in keys]) for number, record in records]
    class_names = parquet_class_names(path) if kind is Format.PARQUET else {}
    return Table(path, keys, _as_text(rows), [values for _, values in rows], unit, class_names=class_names)


def _from_grid(path: Path, grid: Values, reading: Reading, unit: str) -> Table:
    limits.check_shape(path, 1, max((len(values) for _, values in grid), default=0))
    rows = _as_text(grid)
    sample = list(itertools.islice((row for row in rows if any(row[1])), _SAMPLED_ROWS))
    index = find_header(sample, reading, lambda number: f"{path}, {unit} {number}")
    if index is None:
        names = [""] * usual_width(filled_rows(rows))[0]
    else:
        names, start = list(sample[index][1]), rows.index(sample[index]) + 1
        grid, rows = grid[start:], rows[start:]
        if index:
            log.info(f"{path}: passed over {index} title rows above the header.")
    width = len(names)
    limits.check_shape(path, len(rows), width)
    for (number, cells), (_, values) in zip(rows, grid, strict=True):
        if any(cells[width:]):
            raise InputError(
                f"{path}, {unit} {number}: {len(cells)} cells, where the table has {width} columns. "
                "Put quotes around a text that holds the delimiter, or name another --delimiter."
            )
        if len(cells) != width:
            cells[:], values[:] = ((row + [""] * width)[:width] for row in (cells, values))
    return Table(path, names, rows, [values for _, values in grid], unit, index is not None)


def _refuse_shifted_rows(table: Table) -> None:
    """A delimiter in an unquoted text pushes the row's cells to the right. An empty last column would hide that."""
    if len(table.names) < 2:
        return
    last = table.cells(-1)
    late = [row for row, cell in enumerate(last) if cell]
    if not late or 2 * len(late) >= len(last):
        return
    before = {cells[-2] for _, cells in table.rows if not cells[-1]}
    spaced = [any(value.startswith(" ") for value in values[1:]) for values in table.values]
    usually_spaced = 2 * sum(spaced) > len(spaced)
    for row in late:
        cells = table.rows[row][1]
        if (cells[-1] in before and cells[-2] not in before) or (
            spaced[row] and not usually_spaced and table.names[-1]
        ):
            raise InputError(
                f"{table.place(row)}: {cells[-2][:40]!r} may be a cell of its own, or the rest of a text that holds "
                "the delimiter. Put quotes around such a text, or name the --delimiter to read the row as it is."
            )
