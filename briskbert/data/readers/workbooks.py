"""Excel and OpenDocument workbooks, through an optional library."""

import logging
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError, first_line, some_of
from briskbert.base.extras import import_extra

log = logging.getLogger(__name__)

_FILLED_CELL = re.compile(rb'c [^<>]*?r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')


def sheet_cells(path: Path, sheet: str | None) -> list[list[Any]]:
    """Of the sheet with that name or number from 1, or else of the first that has any."""
    calamine = import_extra("python_calamine", "excel", f"{path}: reading it")
    limits.check_archive(path, limits.WHOLE_FILE_BYTES)
    try:
        _check_extent(path)
        book = calamine.CalamineWorkbook.from_path(str(path))
        names = [_named(sheet, book.sheet_names, path)] if sheet else book.sheet_names
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
    except (calamine.CalamineError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: not a readable workbook ({first_line(error)}). Save it again, or as CSV.") from None
    filled = [name for name, cells in sheets.items() if cells]
    if len(filled) > 1:
        log.warning(f"{path}: reading the sheet {filled[0]!r}, and not {some_of(filled[1:])}. --sheet names another.")
    return sheets[filled[0]] if filled else []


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
