"""The texts in a cell: one text, a list of texts, or passages as objects with a `text` and maybe a `title`."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.text import well_formed
from briskbert.data.pairs.names import names_negatives, names_verdicts
from briskbert.data.readers.cells import (
    MISSING_MARKS,
    as_records,
    as_structure,
    cell_text,
    folded,
    is_number,
    titled,
    word_count,
)
from briskbert.data.readers.layouts import SENTENCE_WORDS, is_id
from briskbert.data.readers.table import Table

Item = str | dict[str, Any]

_TEXT_KEYS = ("text", "passagetext", "contents", "passage")
_OPENS_STRUCTURE = re.compile(r"""\s*(array\()?([\[({]\s*(['"{]|np\.|\[\s*['"])|\[\s*\]\s*$)""")
_ID = re.compile(r"(?=.*[\d/])[\w.:#/-]{1,80}", re.ASCII)


def is_id_like(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def _items(structure: list[Any] | dict[Any, Any]) -> list[Any]:
    items = structure if isinstance(structure, list) else as_records(structure)
    return [structure] if items is None else items


def _text_key(passage: dict[Any, Any]) -> str | None:
    keys = {folded(str(key)): key for key in passage}
    return next((keys[key] for key in _TEXT_KEYS if isinstance(passage.get(keys.get(key)), str)), None)


def _is_item(value: Any) -> bool:
    return not isinstance(value, list | dict | bytes | bool) or (isinstance(value, dict) and bool(_text_key(value)))


def is_structure(value: Any) -> bool:
    """Whether a cell is a list or an object, or begins as a printed one does. `[deleted]` is a text."""
    return isinstance(value, list | dict | bytes) or (isinstance(value, str) and bool(_OPENS_STRUCTURE.match(value)))


def holds_structures(table: Table, at: int) -> bool:
    """In most of its filled cells, with or without quotes inside the brackets."""
    values = table.sampled_values(at)
    return 2 * sum(is_structure(value) or as_structure(value) is not None for value in values) > len(values)


def items_in(table: Table, rows: Sequence[int], at: int, is_named: bool = False) -> list[list[Item]]:
    """For each of these rows. In a column that the user has named, a string that is no list of texts is one text."""
    is_strict, found = holds_structures(table, at) and not is_named, list[list[Item]]()
    for row in rows:
        value, cell = table.values[row][at], table.cell(row, at)
        structure = as_structure(value) if is_structure(value) or value == "{}" else None
        if structure is not None and all(map(_is_item, items := _items(structure))):
            found.append([item if isinstance(item, str | dict) else cell_text(item) for item in items])
        elif isinstance(value, list | dict | bytes) or (is_strict and cell.startswith(("[", "{", "(", "array("))):
            raise InputError(
                f"{table.place(row)}: {table.columns[at]!r} holds {cell[:60]}, which is not a text, a whole list of "
                'texts, or objects with a "text". Save it as one of those, or name the texts in --text-columns.'
            )
        else:
            found.append([value if isinstance(value, str) else cell] if cell else [])
    return found


def text_of(item: Item, place: str) -> str:
    """A title goes before its text. Lines end in LF, however the file was saved."""
    if isinstance(item, dict):
        title = next((cell_text(value) for key, value in item.items() if folded(str(key)) == "title"), "")
        item = titled(title, item[_text_key(item) or ""])
    limits.check_text(item, place)
    return re.sub(r"\r\n?", "\n", well_formed(item)) if item.strip() else ""


def judging_keys(objects: Iterable[Any]) -> list[str]:
    """Those whose values differ and could be verdicts or negatives, by their name or as they are true or false."""
    values: dict[str, set[str]] = {}
    for fields in (each for each in objects if isinstance(each, dict)):
        for key, value in fields.items():
            if isinstance(value, bool) or names_verdicts(str(key)) or names_negatives(str(key)):
                values.setdefault(str(key), set()).add(cell_text(value))
    return [key for key, seen in values.items() if len(seen) > 1]


def are_words(cells: Sequence[Sequence[Item]]) -> bool:
    """Whether these lists are texts that someone has split into words."""
    items = [item for cell in cells[:200] for item in cell]
    if len(items) <= len(cells[:200]) or not all(isinstance(item, str) for item in items):
        return False
    return sum(word_count(str(item)) for item in items) < 1.2 * len(items)


def texts_in(table: Table, at: int, is_named: bool, in_words: bool) -> list[list[str]]:
    """For each example, without the empty ones. Among longer texts, a mark such as `N/A` is none."""
    rows = table.example_rows
    cells = items_in(table, rows, at, is_named)
    if in_words and are_words(cells):
        cells = [[" ".join(map(str, cell))] for cell in cells]
    texts = [[text_of(item, table.place(row)) for item in cell] for row, cell in zip(rows, cells, strict=True)]
    sample = [text.strip() for cell in texts[:2000] for text in cell if text.strip().casefold() not in MISSING_MARKS]
    if sample and all(map(is_number if is_named else is_id_like, sample)):
        raise InputError(
            f"{table.path}: {table.columns[at]!r} holds ids or numbers, such as {sample[0]!r}. Put the texts in their "
            "place, or name the columns of texts in --text-columns."
        )
    if sample and all(map(is_id_like, sample)) and is_id(table, at):
        raise InputError(
            f"{table.path}: {table.columns[at]!r} holds ids, such as {sample[0]!r}. Put the texts in their place, or "
            "rename the column if the model is to read these as texts."
        )
    if not is_named and are_words(cells) and sum(map(len, cells)) >= SENTENCE_WORDS * len(cells):
        raise InputError(
            f"{table.path}: the lists in {table.columns[at]!r} may be texts that are split into words. Join the words, "
            "or name the columns in --text-columns if each item is a text."
        )
    marks = MISSING_MARKS if not sample or any(word_count(text) > 1 for text in sample) else {""}
    return [[text for text in cell if len(text) > 20 or text.strip().casefold() not in marks] for cell in texts]
