"""Which format a file of tagged text has, and its tables: lists of words and tags, or a text and its spans."""

import dataclasses
import itertools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.base.text import Lines, plain_suffix, well_formed
from briskbert.data.readers import conll
from briskbert.data.readers.cells import SURE_TEXT_NAMES, Row, cell_text, folded
from briskbert.data.readers.conll import TAG_NAMES, WORD_NAMES, Columns
from briskbert.data.readers.delimited import read_rows
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.data.readers.lists import as_list
from briskbert.data.readers.spans import SPAN_NAMES, is_span, parse_spans, studio_results
from briskbert.data.readers.table import Table, read_table
from briskbert.data.readers.tagged import Tagged
from briskbert.data.readers.workbooks import sheet_cells

log = logging.getLogger(__name__)

_TEXT_NAMES = (*WORD_NAMES, "text", *sorted(SURE_TEXT_NAMES), "data")
_SNIFFED_ROWS = 200


def looks_like_conll(path: Path, reading: Reading) -> bool:
    """By its name, or by short lines that end in tags."""
    if plain_suffix(path) in conll.SUFFIXES:
        return True
    if file_format(path, reading) not in (Format.TEXT, Format.DELIMITED):
        return False
    lines = [line.split() for line in itertools.islice(Lines(path, 2**12, True, reading.encoding), _SNIFFED_ROWS)]
    last = [cells[-1] for cells in lines if 1 < len(cells) <= 6]
    tags = sum(cell == "O" or conll.ENTITY_TAG.fullmatch(cell) is not None for cell in last)
    return "O" in last and tags > 0.8 * sum(map(bool, lines))


def read_tagged(path: Path, reading: Reading, columns: Columns, label_names: tuple[str, ...]) -> list[Tagged]:
    kind = Format.TEXT if plain_suffix(path) in conll.SUFFIXES else file_format(path, reading)
    reading = reading.naming([*_TEXT_NAMES[:2], *TAG_NAMES[:1], columns.word, columns.tag])
    rows: list[Row] = []
    if kind is Format.WORKBOOK:
        rows = [(at, list(map(cell_text, cells))) for at, cells in enumerate(sheet_cells(path, reading.sheet), start=1)]
    elif kind is Format.DELIMITED and plain_suffix(path) == ".csv":
        rows = [(number, list(map(cell_text, cells))) for number, cells in read_rows(path, reading)[0]]
    elif kind in (Format.TEXT, Format.DELIMITED):
        rows = conll.rows_of_text(path, reading)
    if kind in (Format.TEXT, Format.DELIMITED, Format.WORKBOOK) and not _has_whole_texts(rows):
        found = conll.read_sentences(path, rows, "row" if kind is Format.WORKBOOK else "line", columns, reading.header)
    else:
        table = read_table(path, reading=reading)
        found, stated = _from_table(table, columns)
        label_names = label_names or stated
    return [_with_names(tagged, label_names) for tagged in found] if label_names else found


def _has_whole_texts(rows: Sequence[Row]) -> bool:
    """Whether a row holds a sentence, and not a word."""
    sample = list(itertools.islice((cells for _, cells in rows if any(cells) and cells[0][:1] != "#"), _SNIFFED_ROWS))
    wide = sum(
        any(len(cell.split()) > 1 and not folded(cell).startswith("sentence") for cell in cells) for cells in sample
    )
    return 2 * wide >= len(sample) > 0


def _with_names(tagged: Tagged, names: tuple[str, ...]) -> Tagged:
    def name(label: str, word: int = 0) -> str:
        if label.isdecimal() and int(label) >= len(names):
            raise InputError(f"{tagged.place(word)}: there is no name for the tag {label}. Give all in --label-names.")
        return names[int(label)] if label.isdecimal() else label

    tags = tagged.tags and tuple(name(tag, word) for word, tag in enumerate(tagged.tags))
    spans = tagged.spans and tuple(span._replace(label=name(span.label)) for span in tagged.spans)
    return dataclasses.replace(tagged, tags=tags, spans=spans)


def _first_named(table: Table, names: Sequence[str]) -> int | None:
    known = list(map(folded, table.names))
    return next((known.index(name) for name in names if name in known), None)


def text_column(table: Table, words_first: bool = False) -> int:
    """Many files have both `text` and `tokens`. Tags go with the words, and spans with the text."""
    column = _first_named(table, _TEXT_NAMES if words_first else (*_TEXT_NAMES[len(WORD_NAMES) :], *WORD_NAMES))
    if column is None and len(table.names) > 1 and table.has_header:
        raise InputError(
            f"{table.path}: the text is in none of {some_of(table.columns, 12)}. Name it in --text-columns."
        )
    return column or 0


def _label_column(table: Table, name: str | None) -> int | None:
    if name:
        return table.require(name, "--label-column")
    if not table.has_header:
        return 1 if len(table.names) == 2 else None
    return _first_named(table, ("spans", "entities", *TAG_NAMES[:7], *SPAN_NAMES, *TAG_NAMES))


def _items(value: Any) -> list[Any]:
    """Of a list, of spaCy's {"entities": [...]}, or of a cell with spaces between its items."""
    items = as_list(value.get("entities") if isinstance(value, dict) else value)
    return cell_text(value).split() if items is None else items


def _text_of(value: Any, key: str | None, place: str) -> str:
    if isinstance(value, dict):  # Label Studio's `data`
        texts = [name for name, part in value.items() if isinstance(part, str)]
        key = key or ("text" if "text" in texts or len(texts) != 1 else texts[0])
        if key not in texts:
            raise InputError(
                f"{place}: its data has no text {key!r}, only {some_of(texts)}. Name one in --text-columns."
            )
        value = value[key]
    text = well_formed(value) if isinstance(value, str) else " ".join(map(cell_text, _items(value)))
    limits.check_text(text, place)
    return text


def _from_table(table: Table, columns: Columns) -> tuple[list[Tagged], tuple[str, ...]]:
    """Also what the file says that numbers among its tags mean."""
    label = _label_column(table, columns.tag)
    cells = [[] if label is None else _items(values[label]) for values in table.values]
    has_tags = any(items and not is_span(items[0]) for items in cells)
    nested = "data" in table.names and table.find(columns.word or "data") in (None, table.names.index("data"))
    is_named = columns.word and not nested
    text = table.require(columns.word or "", "--text-columns") if is_named else text_column(table, has_tags)
    from_studio = label is not None and any(
        "result" in item for items in cells for item in items if isinstance(item, dict)
    )
    verdict, found, source = _first_named(table, ["answer"]), [], f"{table.path}, {table.unit}"
    for row, ((number, shown), values) in enumerate(zip(table.rows, table.values, strict=True)):
        place = table.place(row)
        items = studio_results(cells[row]) if from_studio else cells[row]
        is_refused = verdict is not None and shown[verdict] in ("reject", "ignore")  # in Prodigy
        if items is None or is_refused or not any(shown) or shown == table.names:
            continue
        if has_tags:
            words, tags = (tuple(map(cell_text, parts)) for parts in (_items(values[text]), items))
            if len(words) != len(tags):
                raise InputError(f"{place}: {len(words):,} words, but {len(tags):,} tags. Give one tag for each word.")
            found.append(Tagged(_text_of(list(words), None, place), source, number, words, tags))
        else:
            whole = _text_of(values[text], None if columns.word == "data" else columns.word, place)
            found.append(
                Tagged(whole, source, number, spans=None if label is None else parse_spans(items, whole, place))
            )
    labels = "no tags" if label is None else f"the {'tags' if has_tags else 'spans'} in {table.columns[label]!r}"
    log.info(f"{table.path} ({table.format}): {len(found):,} texts in {table.columns[text]!r}, with {labels}.")
    if left := len(table.rows) - len(found):
        log.info(f"{table.path}: passed over {left:,} rows that are empty, not annotated, or rejected.")
    return found, () if label is None else table.class_names.get(table.names[label], ())
