"""Excel and OpenDocument workbooks, through an optional library."""

import logging
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError, first_line, import_extra, some_of
from briskbert.data.readers.cells import cell_text
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.header import MOST_TITLE_ROWS, names_columns

log = logging.getLogger(__name__)

_FILLED_CELL = re.compile(rb'c [^<>]*?r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')


def sheet_cells(path: Path, sheet: str | None) -> list[list[Any]]:
    """Of the sheet with that name or number from 1, or else of the one that holds the data."""
    calamine = import_extra("python_calamine", "excel", f"{path}: reading it")
    limits.check_archive(path, limits.WHOLE_FILE_BYTES)
    try:
        _check_extent(path)
        book = calamine.CalamineWorkbook.from_path(str(path))
        names = [_named(sheet, book.sheet_names, path)] if sheet else book.sheet_names
        merged = path.suffix.lower() != ".ods"  # The library knows no merged cells in that format.
        sheets = {name: _cells(book.get_sheet_by_name(name, load_merged_cells=merged), merged) for name in names}
    except (calamine.CalamineError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: not a readable workbook ({first_line(error)}). Save it again, or as CSV.") from None
    filled = {name: cells for name, cells in sheets.items() if cells}
    if len(filled) < 2:
        return next(iter(filled.values()), [])
    chosen = _data_sheet(filled, path)
    others = some_of([name for name in filled if name != chosen])
    log.warning(f"{path}: reading the sheet {chosen!r}, and not {others}. --sheet names another.")
    return filled[chosen]


def _cells(sheet: Any, merged: bool) -> list[list[Any]]:
    """Cells that are merged down a column show one value, which the file has only in the top one."""
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges if merged else ():
        for row in rows[top + 1 : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _data_sheet(sheets: dict[str, list[list[Any]]], path: Path) -> str:
    """The first, unless it may be a cover, a summary or a list of the labels."""
    heads = {name: [list(map(cell_text, row)) for row in cells[:MOST_TITLE_ROWS]] for name, cells in sheets.items()}
    headers = {name: next((row for row in head if names_columns(row, Reading())), None) for name, head in heads.items()}
    first, longest = next(iter(sheets)), max(sheets, key=lambda name: len(sheets[name]))
    with_header = [name for name in sheets if headers[name]]
    if with_header == [longest] and (first == longest or len(sheets[first][0]) <= 2):
        return longest
    may_be_notes = len(sheets[first][0]) == 1 and with_header and first not in with_header
    is_alike = (headers[first] or heads[first][0]) == (headers[longest] or heads[longest][0])
    if is_alike and not may_be_notes:
        return first
    other = longest if longest != first else with_header[0]
    raise InputError(f"{path}: the data may be in the sheet {first!r}, or in {other!r}. Name one in --sheet.")


def _named(sheet: str, names: list[str], path: Path) -> str:
    known = {str(number): name for number, name in enumerate(names, start=1)} | {n.casefold(): n for n in names}
    if sheet.casefold() not in known:
        raise InputError(
            f"{path}: there is no sheet {sheet!r}, only {some_of(names, 12)}. Name one of those in --sheet."
        )
    return known[sheet.casefold()]


def _check_extent(path: Path) -> None:
    """The library makes room for every cell up to the farthest, so one stray value can ask for 500 GB."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        for name in [name for name in archive.namelist() if name.startswith("xl/worksheets/")]:
            rows, letters, block = 0, {b"A"}, b""
            with archive.open(name) as sheet:
                while more := sheet.read(2**22):
                    block = block[-256:] + more
                    for column, row in _FILLED_CELL.findall(block):
                        rows = max(rows, int(row))
                        letters.add(column)
            columns = max(
                sum((letter - 64) * 26**at for at, letter in enumerate(reference[::-1])) for reference in letters
            )
            limits.check_shape(path, rows, columns)
