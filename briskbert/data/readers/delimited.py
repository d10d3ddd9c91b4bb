"""CSV and TSV text as rows of cells, with the delimiter and the quoting worked out from the file."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.text import plain_suffix, whole_lines

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

_DELIMITERS = "\t;,|"  # in order of preference: a comma is the likeliest to be part of the text
_SNIFFED_ROWS = 200


def _plain(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    return ((number, line.rstrip("\n").split(delimiter)) for number, line in enumerate(lines, start=1))


def _quoted(lines: Iterable[str], delimiter: str, path: Path, strict: bool = True) -> Iterator[Row]:
    csv.field_size_limit(limits.TEXT_CHARACTERS + 1)
    reader, start = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: a cell is over the limit of {limits.TEXT_CHARACTERS:,} characters. "
            "Split it, or close its quote."
            if "field limit" in str(error)
            else f"{path}, line {start}: a quote is not closed as CSV needs ({error}). "
            'Write a quote inside a quoted cell as "".'
        ) from None


def _filled(rows: Iterable[Row]) -> list[Row]:
    return [row for row in rows if any(cell.strip() for cell in row[1])]


def usual_width(rows: list[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] / max(1, len(rows))


def _delimiter(lines: list[str], path: Path) -> str:
    def fit(delimiter: str) -> float:
        readings = _plain(lines, delimiter), _quoted(lines, delimiter, path, strict=False)
        best = 0.0
        for rows in (_filled(itertools.islice(reading, _SNIFFED_ROWS)) for reading in readings):
            width, share = usual_width(rows)
            best = max(best, share if width > 1 else 0.0)
        return best

    fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
    chosen = max(fits, key=fits.__getitem__)
    first = next((line for line in lines if line.strip()), "")
    if fits[chosen] >= 0.5 or (fits[chosen] and chosen in first):
        return chosen
    return "," if plain_suffix(path) == ".csv" and "," in first else "\t"


def read_rows(path: Path, quotes_are_text: bool = False) -> tuple[list[Row], int, str]:
    """The rows that hold anything, how many were empty, and the delimiter."""
    lines = list(whole_lines(path))
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's way to name the delimiter
        delimiter, lines[0] = stated[1], "\n"
    else:
        delimiter = _delimiter(lines[: 20 * _SNIFFED_ROWS], path)
    rows = list(_plain(lines, delimiter))
    if any('"' in line for line in lines) and not (quotes_are_text and delimiter == "\t"):
        rows = (
            _tab_rows(rows, lines, path)
            if delimiter == "\t"
            else list(_quoted(_without_space_after_quotes(lines, delimiter), delimiter, path))
        )
    filled = _filled(rows)
    return filled, sum(number < filled[-1][0] for number, _ in rows) + 1 - len(filled) if filled else 0, delimiter


def _without_space_after_quotes(lines: list[str], delimiter: str) -> list[str]:
    """`"text" ,1` as people type it. Only a line whose quotes pair up, cell by cell, is touched."""
    cell = rf' *"(?:[^"]|"")*" *|[^"{re.escape(delimiter)}\n]*'
    whole = re.compile(rf"(?:(?>{cell}){re.escape(delimiter)})*(?>{cell})\n?")
    quoted = re.compile(r'("(?:[^"]|"")*+") *')
    return [quoted.sub(r"\1", line) if '" ' in line and whole.fullmatch(line) else line for line in lines]


def _tab_rows(plain: list[Row], lines: list[str], path: Path) -> list[Row]:
    """Spreadsheets quote cells in TSV; most other writers treat a quote as text. Take the reading that fits."""
    try:
        quoted = list(_quoted(lines, "\t", path))
    except InputError:
        return plain
    if len(quoted) == len(plain):
        return quoted if usual_width(_filled(quoted))[1] >= usual_width(_filled(plain))[1] else plain
    return quoted if usual_width(_filled(quoted))[1] > usual_width(_filled(plain))[1] else plain
