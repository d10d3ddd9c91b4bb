"""Several labels for a row, as tables hold them: a list, a cell with separators, or a column for each label."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from briskbert.base.errors import InputError, some_of
from briskbert.data.readers.cells import ID_NAMES, LABEL_NAMES, MISSING_MARKS, cell_text, folded
from briskbert.data.readers.columns import candidate_columns
from briskbert.data.readers.lists import as_list
from briskbert.data.readers.table import Table
from briskbert.tasks.classification.labels import label_key
from briskbert.tasks.classification.rows import LabelCells

log = logging.getLogger(__name__)

LIST_NAMES = ("labels", "tags", "categories", "topics", "classes", "genres", "emotions", "intents", "targets", "cats")
_YES, _NO = ("1", "true", "yes", "y", "x", "✓", "wahr", "vrai"), ("", "0", "false", "no", "n", "-", "falsch", "faux")
_SEPARATOR_NAMES = {"space": " ", "semicolon": ";", "comma": ",", "tab": "\t", "none": ""}


def _switch(cell: str) -> str:
    """Such as `1` for 1.0 and for 1.00E+00."""
    return re.sub(r"(?<=^[01])([.,]0*)?e[-+]?0+$", "", label_key(cell))


def _filled_cells(table: Table, column: int) -> list[str]:
    return [cells[column] for _, cells in table.rows if cells[column] and cells != table.names]


def switch_columns(table: Table, texts: Sequence[int]) -> list[int]:
    """The columns in which nearly every cell is a yes or a no. A stray cell is refused later, on its line."""

    def is_switch(column: int) -> bool:
        cells = Counter(_filled_cells(table, column))
        known = sum(count for cell, count in cells.items() if _switch(cell) in _YES + _NO)
        return known > 0.75 * cells.total() or (not cells and bool(table.names[column]))

    columns = (at for at, name in enumerate(table.names) if at not in texts and folded(name) not in ID_NAMES)
    return list(filter(is_switch, columns))


def warn_of_other_columns(table: Table, used: Sequence[int]) -> None:
    """A column that is nearly one of labels must not be left out in silence."""
    evidence, usable = candidate_columns(table)
    others = [at for at in usable if at not in used and evidence[at].repeats and len(evidence[at].counts) <= 4]
    if others:
        names = some_of([repr(table.columns[at]) for at in others])
        log.warning(
            f"{table.path}: {names} has cells other than a yes or a no, so it is no label. See --label-columns."
        )


def list_columns(table: Table) -> list[int]:
    """Those whose name says that they hold labels, the surest kind alone."""
    for names in ("labels",), LIST_NAMES, LABEL_NAMES:
        if found := [at for at, name in enumerate(table.names) if folded(name) in names]:
            return found
    return []


def from_switches(table: Table, columns: Sequence[int]) -> LabelCells:
    names = tuple(table.columns[column] for column in columns)
    if len(set(map(label_key, names))) < len(names):
        raise InputError(f"{table.path}: two columns of labels have one name. Rename one.")

    def of_row(row: int) -> tuple[str, ...]:
        cells = [_switch(table.rows[row][1][column]) for column in columns]
        for name, cell in zip(names, cells, strict=True):
            if cell not in _YES + _NO:
                raise InputError(
                    f"{table.place(row)}: {name!r} has {cell[:40]!r}, which is neither a yes nor a no. "
                    "Write 1 or 0, or name the columns of labels in --label-columns."
                )
        return tuple(name for name, cell in zip(names, cells, strict=True) if cell in _YES)

    return LabelCells(of_row, f"a column for each of the labels {some_of(list(map(repr, names)), 10)}")


def from_cells(
    table: Table, column: int, separator: str | None, names: tuple[str, ...], missing: Sequence[str]
) -> LabelCells:
    values = [values[column] for values in table.values]
    lists = [
        [name for name, on in value.items() if on] if isinstance(value, dict) else as_list(value) for value in values
    ]
    meanings = names or table.class_names.get(table.names[column], ())
    if separator is None:
        plain = {row: cell_text(value) for row, value in enumerate(values) if lists[row] is None}
        separator = _separator(table, plain)
    separator = _SEPARATOR_NAMES.get(separator.lower(), separator)
    is_vectors = _are_vectors([items for items in lists if items is not None])

    def of_row(row: int) -> tuple[str, ...]:
        cell, items = cell_text(values[row]), lists[row]
        if items is None and (cell in missing if missing else cell.casefold() in MISSING_MARKS):
            return ()
        if items is None:
            items = cell.split(separator) if separator else [cell]
        elif is_vectors:
            items = [at for at, on in enumerate(items) if cell_text(on) in ("1", "true")]
        return tuple(_name(item, meanings, table.place(row)) for item in items if cell_text(item))

    return LabelCells(of_row, f"the labels in {table.columns[column]!r}", meanings)


def _are_vectors(lists: Sequence[list[Any]]) -> bool:
    """Such as [0, 1, 0, 0], with a place for each label."""
    if len(set(map(len, lists))) != 1 or len(lists[0]) < 2:
        return False
    return {cell_text(item) for items in lists for item in items} <= {"0", "1", "true", "false"}


def _name(item: Any, meanings: tuple[str, ...], place: str) -> str:
    name = cell_text(item)
    if isinstance(item, list | dict):
        raise InputError(f"{place}: {name[:60]} is a structure, not a label. For spans, use --task tagging.")
    if re.fullmatch(r"\d+\.\d*[1-9]", name) and isinstance(item, float):
        raise InputError(f"{place}: {name} is a fraction, perhaps as a spreadsheet read 1,2. Store the column as text.")
    if not (meanings and label_key(name).isdecimal()):
        return name
    if int(label_key(name)) >= len(meanings):
        raise InputError(f"{place}: there is no name for the label {name}. Give all of them in --label-names, from 0.")
    return meanings[int(label_key(name))]


def _separator(table: Table, cells: dict[int, str]) -> str:
    """Empty if no cell holds several labels."""
    first_rows = {cell: row for row, cell in reversed(cells.items()) if cell.casefold() not in MISSING_MARKS}
    used = [mark for mark in ";|\n," if any(mark in cell for cell in first_rows)]
    parts = {part.strip() for cell in first_rows for part in (cell.split(used[0]) if used else [cell])}
    alone = set(map(label_key, parts))
    # Another mark may be part of a name. It is a separator too if the pieces are labels by themselves.
    for mark in [*used[1:], *([] if used else [" ", "/", "+"])]:
        for part in sorted(parts):
            pieces = [label_key(piece) for piece in part.split(mark)]
            if len(pieces) > 1 and alone.issuperset(pieces):
                row = min(row for cell, row in first_rows.items() if part in cell)
                shown, other = "space" if mark == " " else repr(mark), repr(used[0]) if used else "none"
                raise InputError(
                    f"{table.place(row)}: {part[:60]!r} may be one label or several. "
                    f"Add --label-separator {shown} for several, or --label-separator {other} for one."
                )
    return used[0] if used else ""
