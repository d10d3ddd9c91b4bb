"""`predict --output`: the user's rows with their answers beside them. The user's text stays text in every format."""

import csv
import datetime
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.extras import import_extra
from briskbert.base.files import atomic, refuse_existing, to_json
from briskbert.data.readers.cells import cell_text, is_number
from briskbert.tasks.task import Request

log = logging.getLogger(__name__)

VECTORS = ".npy"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_CELL_CHARACTERS = 2**20, 2**14, 2**15 - 1
_LIBRARIES = {".xlsx": ("xlsxwriter", "excel"), ".parquet": ("pyarrow", "parquet")}
Rows = Sequence[dict[str, Any]]


def check_output(path: Path) -> None:
    """Before any work is done."""
    if path.suffix.lower() not in (*_WRITERS, VECTORS):
        raise InputError(f"{path}: --output writes {some_of([*_WRITERS, VECTORS], 9)}. End its name in one of those.")
    refuse_existing(path, "--output")
    if library := _LIBRARIES.get(path.suffix.lower()):
        import_extra(*library, f"{path}: writing it")


def write_answers(path: Path, answered: Iterable[tuple[Request, dict[str, Any]]]) -> int:
    """Gives the number of rows."""
    pairs = list(answered)
    users_columns = dict.fromkeys(name for request, _ in pairs for name in request.row)
    added = {
        name: _unused(name, users_columns) for name in dict.fromkeys(name for _, answer in pairs for name in answer)
    }
    has_ids = path.suffix.lower() == ".jsonl" and "id" not in users_columns  # as the printed lines have
    rows = [
        ({"id": request.id} if has_ids else {}) | request.row | {added[name]: value for name, value in answer.items()}
        for request, answer in pairs
    ]
    with atomic(path) as scratch:
        try:
            _WRITERS[path.suffix.lower()](scratch, [*users_columns, *added.values()], rows)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        refuse_existing(path, "--output")  # one may have appeared in the meantime
    return len(rows)


def write_vectors(path: Path, answered: Iterable[tuple[Request, dict[str, Any]]], width: int) -> int:
    """A row of fp32 for each request, written as it comes. One without a text gets zeros. Gives the number of rows."""

    def write_header(stream: IO[bytes], rows: int) -> None:
        """NumPy leaves room in it for any number of rows."""
        np.lib.format.write_array_header_1_0(stream, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})

    rows = 0
    with atomic(path) as scratch, open(scratch, "wb") as stream:
        write_header(stream, 0)
        for _, answer in answered:
            stream.write(np.array(answer["embedding"] or [0] * width, "<f4").tobytes())
            rows += 1
        stream.seek(0)
        write_header(stream, rows)
        refuse_existing(path, "--output")
    return rows


def write_csv(path: Path, rows: Rows) -> None:
    _write_cells(",", path, list(rows[0]) if rows else ["id", "text", "truth", "prediction", "probability"], rows)


def _unused(name: str, taken: Iterable[str]) -> str:
    """The user's `label` keeps its name, and ours becomes `predicted_label`."""
    lowered = {other.casefold() for other in taken}
    while name in lowered:
        name = f"predicted_{name}"
    return name


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value) if isinstance(value, list | dict) else cell_text(value)


def _json_lines(path: Path, names: Sequence[str], rows: Rows) -> None:
    with open(path, "w", encoding="utf-8", newline="\n") as stream:
        stream.writelines(to_json(row) + "\n" for row in rows)


def _write_cells(delimiter: str, path: Path, names: Sequence[str], rows: Rows) -> int:
    """Gives the number of cells that got an apostrophe."""
    guarded = 0

    def cell(value: Any) -> str:
        """A spreadsheet would run a cell such as `=1+1`, unless an apostrophe comes first."""
        nonlocal guarded
        text = _as_text(value)
        is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS) and len(text) > 1 and not is_number(text.strip())
        guarded += is_formula
        return f"'{text}" if is_formula else text

    with open(path, "w", encoding="utf-8", errors="replace", newline="") as stream:
        writer = csv.writer(stream, delimiter=delimiter)
        writer.writerow(map(cell, names))
        writer.writerows([cell(row.get(name)) for name in names] for row in rows)
    return guarded


def _delimited(delimiter: str, path: Path, names: Sequence[str], rows: Rows) -> None:
    if guarded := _write_cells(delimiter, path, names, rows):
        log.warning(
            f"{guarded:,} cells begin as a formula does, and get a ' in front. Other formats keep them as they are."
        )


def _workbook(path: Path, names: Sequence[str], rows: Rows) -> None:
    xlsxwriter = import_extra(*_LIBRARIES[".xlsx"], "Writing a workbook")
    if len(rows) >= _SHEET_ROWS or len(names) > _SHEET_COLUMNS:
        raise InputError(f"{len(rows):,} rows by {len(names):,} columns do not fit in a sheet. Write .csv or .parquet.")
    settings = {"constant_memory": True, "nan_inf_to_errors": True, "remove_timezone": True}
    with open(path, "wb") as stream, xlsxwriter.Workbook(stream, settings) as book:
        sheet = book.add_worksheet()
        dates = {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss", datetime.time: "hh:mm:ss"}
        formats = {kind: book.add_format({"num_format": code}) for kind, code in dates.items()}
        for number, values in enumerate([names, *([row.get(name) for name in names] for row in rows)]):
            for column, value in enumerate(values):
                if type(value) in formats:
                    sheet.write_datetime(number, column, value, formats[type(value)])
                elif isinstance(value, float) or (isinstance(value, int) and abs(value) < 10**15):  # Excel's digits
                    sheet.write(number, column, value)
                elif len(text := _as_text(value)) > _SHEET_CELL_CHARACTERS:
                    raise InputError(
                        f"row {number + 1:,} has a text too long for a sheet's cell. Write .csv or .parquet."
                    )
                elif text.startswith("<r>") and text.endswith("</r>"):  # which the library would copy in as XML
                    sheet.write_rich_string(number, column, text[:1], text[1:2], text[2:])
                elif text:
                    sheet.write_string(number, column, text)


def _parquet(path: Path, names: Sequence[str], rows: Rows) -> None:
    arrow, parquet = (import_extra(name, "parquet", "Writing Parquet") for name in ("pyarrow", "pyarrow.parquet"))

    def column(name: str) -> Any:
        values = [row.get(name) for row in rows]
        # Ours may have other keys in each row, which no one type fits.
        if not name.endswith(("labels", "masks", "probabilities")) or (
            name.endswith("labels") and isinstance(values[0], list)
        ):
            try:
                return arrow.array(values)
            except (arrow.ArrowException, OverflowError, UnicodeError):  # mixed types, as a sheet's column may have
                pass
        return arrow.array([None if value is None else _as_text(value) for value in values])

    parquet.write_table(arrow.table({name: column(name) for name in names}), path)


_WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {
    ".csv": partial(_delimited, ","),
    ".tsv": partial(_delimited, "\t"),
    ".xlsx": _workbook,
    ".parquet": _parquet,
    ".jsonl": _json_lines,
}
