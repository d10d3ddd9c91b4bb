"""Label cells as people type them: names in any case, and numbers with a point or a comma."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from briskbert.base.errors import InputError
from briskbert.data.examples import Array

_WHOLE = re.compile(r"\+?(-?\d{1,30})([.,]0+)?")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(\{0}\d{{3}})+(\{1}\d*)?"
_NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "#n/a", "-")


def label_key(cell: str) -> str:
    """What two spellings of one label share: `Positive. ` and `positive`, or `1.0` and `1`."""
    cell = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    whole = _WHOLE.fullmatch(cell)
    return whole[1] if whole else cell.removesuffix(".") or cell


def label_names(cells: Sequence[str]) -> tuple[str, ...]:
    """Each label in its commonest spelling, in order: by value if all are whole numbers."""
    spellings: dict[str, str] = {}
    for cell, _ in Counter(filter(None, cells)).most_common():
        spellings.setdefault(label_key(cell), label_key(cell) if _WHOLE.fullmatch(cell) else cell)
    numeric = all(_WHOLE.fullmatch(key) for key in spellings)
    return tuple(spellings[key] for key in sorted(spellings, key=int if numeric else str))


def parse_numbers(cells: Sequence[str], place: Callable[[int], str]) -> Array:
    """[rows] fp32, NaN where a cell is empty. The whole column decides what a comma means."""
    cells = [unicodedata.normalize("NFKC", cell) for cell in cells]
    cells = [re.sub(r"(?<=\d)[\s'’](?=\d{3})", "", cell).replace("\N{MINUS SIGN}", "-") for cell in cells]
    with_comma = [row for row, cell in enumerate(cells) if "," in cell]
    decimal_comma = any(not re.fullmatch(_GROUPED.format(",", "."), cells[row]) for row in with_comma)
    if with_comma and not decimal_comma and not any("." in cell or cell.count(",") > 1 for cell in cells):
        row = with_comma[0]
        raise InputError(
            f"{place(row)}: the comma of {cells[row]!r} may mark decimals or thousands. Write it with a point, "
            "or without."
        )
    grouping, point = (".", ",") if decimal_comma else (",", ".")
    numbers = np.full(len(cells), np.nan, np.float32)
    for row, cell in enumerate(cells):
        if cell.casefold() in _NO_NUMBER:
            continue
        plain = cell.replace(grouping, "") if re.fullmatch(_GROUPED.format(grouping, point), cell) else cell
        try:
            number = float(plain.replace(point, "."))
        except ValueError:
            number = math.nan
        if not abs(number) < 1e30:
            raise InputError(
                f"{place(row)}: the label {cell!r} is not a number. Correct it, or use --task classification."
            )
        numbers[row] = number
    return numbers
