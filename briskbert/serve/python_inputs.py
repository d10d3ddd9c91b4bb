"""What a program gives a loaded model, checked and in one form."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from briskbert.base import limits
from briskbert.base.errors import InputError
from briskbert.base.text import well_formed
from briskbert.data.examples import Array
from briskbert.data.readers.table import table_of_records
from briskbert.serve.processors.base import Processor
from briskbert.serve.requests import NUMBERED, Request


def requests_of(inputs: Any, processor: Processor) -> list[Request]:
    """Records are read together as one table, just as a file of them would be."""
    if hasattr(inputs, "to_dicts") or hasattr(inputs, "to_pylist"):  # a table of Polars or of Arrow
        inputs = inputs.to_dicts() if hasattr(inputs, "to_dicts") else inputs.to_pylist()
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):
        return _numbered(_of_table(inputs, processor))
    if isinstance(inputs, Mapping) and inputs and all(map(_is_several, inputs.values())):
        raise InputError("A mapping of lists may be a table or one record. Give a DataFrame, or a list of records.")
    items = list(inputs) if _is_several(inputs) else [inputs]
    records = {row: item for row, item in enumerate(items) if isinstance(item, Mapping) and item}
    from_table = _of_table(list(records.values()), processor)
    if len(records) == len(items):
        return _numbered(from_table)
    if len(from_table) != len(records):
        raise InputError("These records do not hold one text each. Give them in a call of their own.")
    read = {
        row: dataclasses.replace(request, place=f"Input {row}")
        for row, request in zip(records, from_table, strict=True)
    }
    return _numbered([read.get(row) or _of_texts(row, item) for row, item in enumerate(items)])


def _is_several(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes | Mapping) or getattr(value, "ndim", 1) == 0
    return isinstance(value, Iterable) and not is_scalar


def _of_table(records: Any, processor: Processor) -> list[Request]:
    found = processor.requests_in([table_of_records(records, "The input", processor.reading)]) if len(records) else ()
    return [dataclasses.replace(each, texts=tuple(map(well_formed, each.texts))) for each in found]


def _numbered(requests: list[Request]) -> list[Request]:
    return [dataclasses.replace(each, id=str(at)) if each.id == NUMBERED else each for at, each in enumerate(requests)]


def _of_texts(row: int, item: Any) -> Request:
    place = f"Input {row}"
    texts = list(item) if isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim) else [item]
    if not 1 <= len(texts) <= 2 or not all(isinstance(text, str) for text in texts):
        raise InputError(f"{place}: {repr(item)[:60]} is not a text, a pair of texts or a record. Give one of those.")
    return Request(str(row), tuple(checked_text(text, place) for text in texts), place)


def checked_text(text: Any, place: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{place}: {repr(text)[:60]} is not a text. Give a string.")
    limits.check_text(text, place)
    return well_formed(str(text))


def checked_texts(texts: Any) -> list[str]:
    if hasattr(texts, "columns") or isinstance(texts, Mapping):
        raise InputError("Give a list of texts, such as one column of this table.")
    return [checked_text(text, f"Input {row}") for row, text in enumerate(texts if _is_several(texts) else [texts])]


def checked_integers(values: Any, name: str) -> Array:
    try:
        array = np.asarray(values)
        if array.ndim == 1 and array.dtype.kind in "iufb" and (array == array.round()).all():
            return array.astype(np.int64)
    except (ValueError, TypeError):  # ragged
        pass
    raise InputError(f"{name} must be a list of whole numbers, not {repr(values)[:60]}.")
