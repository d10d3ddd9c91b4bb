"""CSV and TSV text as rows of cells. A file with two plausible readings is refused, and both are named."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.text import Lines, check_content_size
from briskbert.data.readers.cells import Row, columns_of, filled_rows, is_number, usual_width
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.header import MOST_TITLE_ROWS, names_columns

_DELIMITERS = "\t;,|"  # in order of preference: a comma is the likeliest to be part of the text
_NO_DELIMITER = "\ud800"  # which no decoded text holds
_SNIFFED_ROWS = 200


def read_rows(path: Path, reading: Reading) -> tuple[list[Row], str]:
    """Every row up to the last line that holds anything, and the delimiter, which is empty for one column."""
    check_content_size(path, limits.WHOLE_FILE_BYTES)
    lines = list(Lines(path, limits.TABLE_LINE_CHARACTERS, encoding=reading.encoding))
    while lines and not lines[-1].strip():
        lines.pop()
    delimiter = reading.delimiter
    if lines and (stated := re.fullmatch(r'"?sep=([^"\n])"?\s*', lines[0])):  # Excel's way to name the delimiter
        delimiter, lines[0] = delimiter or stated[1], "\n"
    if delimiter is None:
        delimiter = _delimiter(lines[: 20 * _SNIFFED_ROWS], path, reading)
    separator = delimiter or _NO_DELIMITER
    if not any('"' in line for line in lines) or (reading.quotes_are_text and delimiter == "\t"):
        return list(_plain(lines, separator)), delimiter
    if delimiter in ("\t", ""):
        rows = _quoted_or_plain(lines, separator, path)
    else:
        rows = list(_quoted(_without_space_around_quotes(lines, delimiter), delimiter, path))
    if reading.delimiter is None:
        _refuse_merged_rows(rows, lines, separator, path)
    return rows, delimiter


def _plain(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    return ((n, line.rstrip("\n").split(delimiter, limits.COLUMNS)) for n, line in enumerate(lines, start=1))


def _quoted(lines: Iterable[str], delimiter: str, path: Path, strict: bool = True) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.TEXT_CHARACTERS + 1))
    reader, start = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=not strict), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a cell is over the limit of {limits.TEXT_CHARACTERS:,} characters. "
            "Split it, or close its quote."
            if "field limit" in str(error)
            else f"{path}, line {start}: a quote is not closed as CSV needs. "
            'Put quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _delimiter(lines: list[str], path: Path, reading: Reading) -> str:
    first = next((line.strip() for line in lines if line.strip()), "")
    contenders = []
    for delimiter in (delimiter for delimiter in _DELIMITERS if any(delimiter in line for line in lines)):
        ways = _quoted(lines, delimiter, path, strict=False), _plain(lines, delimiter)
        readings = [filled_rows(list(itertools.islice(rows, _SNIFFED_ROWS))) for rows in ways]
        rows = max(readings if delimiter == "\t" else readings[:1], key=lambda rows: usual_width(rows)[1])
        width = usual_width(rows)[0]
        limits.check_shape(path, 1, width)
        for _, cells in rows[: MOST_TITLE_ROWS + 1]:
            may_head = len(cells) > 1 and (width > 1 or cells is rows[0][1])
            if may_head and names_columns(cells, reading) and (max(map(len, cells)) < 40 or len(cells) == width > 2):
                return delimiter
        rows = list(itertools.dropwhile(lambda row: len(row[1]) == 1, rows)) if width > 1 else []  # below any titles
        if rows:
            # Prose has a space after its commas and semicolons, and a program writes none.
            unspaced = re.compile(rf"{re.escape(delimiter)}(?! )" if delimiter in ",;" else re.escape(delimiter))
            bare = 2 * sum(bool(unspaced.search(lines[number - 1])) for number, _ in rows) > len(rows)
            contenders.append((bare, usual_width(rows)[1], delimiter, rows))
    for bare, share, delimiter, rows in sorted(contenders, key=lambda entry: entry[:2], reverse=True):
        if not bare and names_columns([first], reading):
            break
        columns = columns_of(rows[1:] or rows, usual_width(rows)[0])
        if (bare and share == 1) or any(column.is_numbers for column in columns) or columns[-1].repeats:
            return delimiter
        if bare and any(column.repeats for column in columns):
            return delimiter
        if bare or share == 1:
            shown = "tab" if delimiter == "\t" else repr(delimiter)
            raise InputError(
                f"{path}, line {rows[0][0]}: the {shown} may part two columns, or belong to the text. "
                f"Add --delimiter {shown}, or --delimiter none to read whole lines."
            )
    return ""


def _without_space_around_quotes(lines: list[str], delimiter: str) -> list[str]:
    """`1, "text" ,2` as people type it. Only a line whose quotes pair up, cell by cell, is touched."""
    cell = rf' *"(?:[^"]|"")*" *|[^"{re.escape(delimiter)}\n]*'
    whole = re.compile(rf"(?:(?>{cell}){re.escape(delimiter)})*(?>{cell})\n?")
    quoted = re.compile(r' *("(?:[^"]|"")*+") *')
    mended, inside_a_cell = [], False
    for line in lines:
        spaced = delimiter != " " and not inside_a_cell and ('" ' in line or ' "' in line)
        mended.append(quoted.sub(r"\1", line) if spaced and whole.fullmatch(line) else line)
        inside_a_cell ^= line.count('"') % 2 == 1
    return mended


def _ragged(rows: list[Row]) -> int:
    """How many rows have an unusual number of cells."""
    filled = [row for row in rows if any(cell.strip('" ') for cell in row[1])]
    width = usual_width(filled)[0]
    return sum(len(cells) != width for _, cells in filled)


def _quoted_or_plain(lines: list[str], delimiter: str, path: Path) -> list[Row]:
    """Spreadsheets quote cells in TSV and in a single column; most other writers treat a quote as text."""
    plain = list(_plain(lines, delimiter))
    try:
        quoted = list(_quoted(lines, delimiter, path))
    except InputError:
        if delimiter != "\t" and path.suffix.lower() == ".csv" and any(line.count('"') % 2 for line in lines):
            raise
        return plain
    if _ragged(plain) != _ragged(quoted):
        return min(plain, quoted, key=_ragged)
    if len(quoted) < len(plain):
        return plain if delimiter == "\t" else quoted
    cells = [cell for _, row in plain for cell in row if cell]
    if any('"' in cell and not cell.startswith('"') for cell in cells):  # a writer that quotes would have done so here
        return plain
    if path.suffix.lower() == ".csv" and delimiter != "\t":
        return quoted
    needs_quotes = any(re.fullmatch(r'"(.*[",;|].*|\s.*|.*\s|)"', cell) for cell in cells)
    quotes_all = all(cell.startswith('"') or is_number(cell) for cell in cells[len(plain[0][1]) :])
    return quoted if needs_quotes or quotes_all or (cells[0].startswith('"') and len(cells[0].split()) == 1) else plain


def _refuse_merged_rows(rows: list[Row], lines: list[str], delimiter: str, path: Path) -> None:
    """A stray opening quote and a later 9" are legal CSV, and make one cell of all the rows between."""
    ends = [number for number, _ in rows[1:]] + [len(lines) + 1]
    long = [(number, end) for (number, _), end in zip(rows, ends, strict=True) if end - number > 1]
    width = usual_width(filled_rows(rows))[0]
    if not long or width < 2:
        return
    columns = columns_of(rows[1 : 10 * _SNIFFED_ROWS], width)
    numbers = [column.is_numbers for column in columns]

    def is_a_row(cells: list[str]) -> bool:
        evidence = zip(cells, columns, numbers, strict=True)
        return len(cells) == width and any(
            c.strip() in column.counts or (n and is_number(c)) for c, column, n in evidence
        )

    for number, end in long:
        found = [is_a_row(cells) for _, cells in _plain(lines[number - 1 : end - 1], delimiter)]
        if found[0] and found[-1] and 2 * sum(found) > len(found):
            raise InputError(
                f"{path}, line {number}: a quote opens a cell that ends on line {end - 1}, but those lines look like "
                'rows of their own. Write a stray quote as "" inside a quoted cell, or name the --delimiter to read '
                "them as one cell."
            )
