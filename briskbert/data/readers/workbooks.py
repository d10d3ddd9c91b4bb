"""Excel and Parquet files, each through an optional library."""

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

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_FILLED_CELL = re.compile(rb'c [^<>]*?r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')


def sheet_cells(path: Path) -> list[list[Any]]:
    """Of the first sheet that has any."""
    calamine = import_extra("python_calamine", "excel", f"{path}: reading it")
    limits.check_archive(path, limits.WHOLE_FILE_BYTES)
    try:
        _check_extent(path)
        book = calamine.CalamineWorkbook.from_path(str(path))
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except (calamine.CalamineError, OSError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: not a readable workbook ({first_line(error)}). Save it again, or as CSV.") from None
    filled = [name for name, cells in sheets.items() if cells]
    if len(filled) > 1:
        log.warning(f"{path}: reading the sheet {filled[0]!r}, and not {some_of(filled[1:])}.")
    return sheets[filled[0]] if filled else []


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
            columns = max(sum((letter - 64) * 26**at for at, letter in enumerate(own[::-1])) for own in letters)
            limits.check_shape(path, rows, columns)


def parquet_records(path: Path) -> list[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet", f"{path}: reading it")
    try:
        file = parquet.ParquetFile(path)
        groups = (file.metadata.row_group(group) for group in range(file.num_row_groups))
        limits.check_shape(path, file.metadata.num_rows, file.metadata.num_columns)
        limits.check_size(path, sum(group.total_byte_size for group in groups), limits.WHOLE_FILE_BYTES)
        records, size = [], 0
        for batch in file.iter_batches(batch_size=256):  # a value that repeats is stored once, so count as it unpacks
            limits.check_size(path, size := size + batch.nbytes, limits.WHOLE_FILE_BYTES)
            records += batch.to_pylist()
        return records
    except (ValueError, OSError, NotImplementedError) as error:
        raise InputError(
            f"{path}: not a readable Parquet file ({first_line(error)}). Copy or write it again."
        ) from None
