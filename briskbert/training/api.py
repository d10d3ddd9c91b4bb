"""Training inside another program, on files or on rows that it holds."""

import logging
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from briskbert.backends.shared import Turns
from briskbert.base.errors import InputError
from briskbert.base.files import to_json
from briskbert.base.log import setup_logging
from briskbert.config.resolve import make_options
from briskbert.data.readers.cells import word_count
from briskbert.data.readers.records import plain_value
from briskbert.training.run import run

_DATA_KEYS = ("input_files", "validation_files", "unlabelled_files")
_TURNS = Turns()
_FILE_NAME = re.compile(r"\.[a-z]\w{1,6}$")


def train(config: str | None, values: dict[str, Any]) -> dict[str, Any]:
    values = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in values.items()}
    with tempfile.TemporaryDirectory(prefix="briskbert-") as folder:
        task = make_options(config, **{key: value for key, value in values.items() if key not in _DATA_KEYS}).run.task
        for key in values.keys() & _DATA_KEYS:
            values[key] = _as_files(values[key], Path(folder, f"{key}.jsonl"), task)
        options = make_options(config, **values)
        try:
            with _log_on_standard_error(options.report.log_level):
                return _TURNS.run(partial(run, options, owns_heap=False))
        except InputError as error:  # the rows have no file that the caller knows of
            message = str(error).replace(f"{folder}/", "")
            for key in _DATA_KEYS:
                message = message.replace(f"{key}.jsonl, line", f"{key}, row").replace(f"{key}.jsonl", key)
            raise InputError(message) from None


@contextmanager
def _log_on_standard_error(level: str) -> Iterator[None]:
    """Unless the program has set up a log of its own."""
    logger = logging.getLogger("briskbert")
    before = logger.handlers, logger.propagate, logger.level
    if logger.hasHandlers():
        logger.setLevel(level)
    else:
        setup_logging(level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])


def _as_files(data: Any, path: Path, task: str) -> Any:
    """Rows are written to `path`, so that they are read exactly as a file would be."""
    if data is None or isinstance(data, str):
        return data
    if hasattr(data, "columns") and hasattr(data, "to_dict"):
        data = _with_empty_cells(plain_value(data))
    elif isinstance(data, Mapping):
        if len({len(column) if hasattr(column, "__len__") else -1 for column in data.values()} - {-1}) != 1 or any(
            isinstance(column, str) or not isinstance(column, Iterable) for column in data.values()
        ):
            raise InputError(f"{path.stem}: a mapping needs a list for each column, all of one length.")
        data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    rows = list(data) if isinstance(data, Iterable) and not isinstance(data, bytes) else []
    if not rows:
        raise InputError(f"{path.stem}: there are no rows. Give paths, a DataFrame or a list of rows.")
    if all(isinstance(row, str | os.PathLike) for row in rows) and not _are_texts(rows, data, path.stem):
        return list(map(os.fspath, rows))
    with open(path, "w", encoding="utf-8") as stream:
        for number, row in enumerate(rows, start=1):
            stream.write(to_json(_record(plain_value(row), task, f"{path.stem}, row {number}")) + "\n")
    return [str(path)]


def _with_empty_cells(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """pandas reads a file's empty cell as missing. In a column of texts it is empty again, unless others are."""
    others = {key for row in rows for key, cell in row.items() if cell == "" or not isinstance(cell, str | None)}
    return [{key: "" if cell is None and key not in others else cell for key, cell in row.items()} for row in rows]


def _are_texts(rows: list[str | os.PathLike[str]], data: Any, key: str) -> bool:
    """In a table's column, or in a list for a teacher, unless any of them could be meant as a path."""
    if any(isinstance(row, os.PathLike) or os.path.exists(row) for row in rows):
        return False
    phrases = sum(word_count(row) > 1 and not _FILE_NAME.search(row) for row in map(str, rows))
    return phrases > 1 and (hasattr(data, "dtype") or key == "unlabelled_files")


def _record(row: Any, task: str, place: str) -> dict[str, Any]:
    """A tuple's parts get the names that its task expects."""
    if isinstance(row, dict):
        return row
    if isinstance(row, str) or row is None or row != row:  # NaN is pandas' missing text
        return {"text": row if isinstance(row, str) else None}
    size = len(row) if isinstance(row, list) else 0
    names = {1: ["text"], 2: ["text", "label"], 3: ["text", "text_pair", "label"]}.get(size)
    if task in ("EMBEDDING", "RERANKING") and size > 1:
        names = ["anchor", "positive", *(f"negative_{number}" for number in range(1, size - 1))]
        names = ["sentence1", "sentence2", "score"] if size == 3 and not isinstance(row[2], str) else names
    elif task == "SQUAD":
        names = ["question", "context", "answers"] if size == 3 else None
    if names is None:
        raise InputError(f"{place}: {repr(row)[:60]} is not a row. Give a dict, or a tuple such as (text, label).")
    return dict(zip(names, row, strict=True))
