"""What all formats of output share: a row, the columns so far, and what a writer does."""

import codecs
import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from briskbert.base.files import to_json
from briskbert.base.text import Lines, plain_suffix
from briskbert.data.readers.cells import cell_text
from briskbert.data.readers.formats import Format
from briskbert.data.readers.table import Table
from briskbert.serve.processors.base import TRUNCATED

_OF_THE_INPUT = ("file", "line")  # fields that say where a row is from


@dataclass(frozen=True)
class Row:
    cells: dict[str, Any]  # the user's own
    answer: dict[str, Any]
    place: str = ""  # for messages
    text_column: str | None = None  # the cell into which the answer's offsets count
    table: Table | None = None  # the block that the cells are from
    number: int = 0  # their row's number in that block's file
    changed: Sequence[str] = ()  # the cells that are no longer as that file has them
    is_written: bool = True  # if not, it only shows which columns there are


@dataclass(frozen=True)
class Layout:
    """The shape of the rows written so far. It holds only what JSON can, as a stopped job keeps it."""

    rows: int = 0
    columns: list[list[Any]] = field(default_factory=list)  # [whether it is the answer's, its key], as they first came
    first_width: int = 0  # how many of them the first block had
    earlier_names: list[list[Any]] = field(default_factory=list)  # [a count of rows, the `names` that those were given]
    delimiter: str = ""  # of the first input, if it has one that the output can keep
    has_mark: bool = False

    def including(self, rows: Sequence[Row]) -> "Layout":
        found = [(False, key) for key in dict.fromkeys(key for row in rows for key in row.cells)]
        found += [(True, key) for key in dict.fromkeys(key for row in rows for key in row.answer)]
        columns = list(map(list, dict.fromkeys([*map(tuple, self.columns), *found])))
        after = dataclasses.replace(self, rows=self.rows + sum(row.is_written for row in rows), columns=columns)
        if not self.columns:
            delimiter, has_mark = _style(rows[0].table)
            return dataclasses.replace(after, first_width=len(columns), delimiter=delimiter, has_mark=has_mark)
        if not self.names.items() <= after.names.items():
            return dataclasses.replace(after, earlier_names=[*self.earlier_names, [self.rows, self.names]])
        return after

    @cached_property
    def names(self) -> dict[str, str]:
        """For each of the answer's keys. The user's `label` keeps its name, and ours becomes `predicted_label`."""
        taken, names = {key.casefold() for is_ours, key in self.columns if not is_ours}, {}
        for key in (key for is_ours, key in self.columns if is_ours):
            names[key] = key
            while names[key] in taken:
                names[key] = f"{'input' if key in _OF_THE_INPUT else 'predicted'}_{names[key]}"
        return names

    @cached_property
    def header(self) -> list[str]:
        return [self.names[key] if is_ours else key for is_ours, key in self.columns]

    @cached_property
    def order(self) -> list[int]:
        """Of the columns in a finished file: the user's, and then the answer's."""
        return sorted(range(len(self.columns)), key=lambda at: self.columns[at][0])

    def values(self, row: Row) -> list[Any]:
        """One for each column."""
        answer = {TRUNCATED: False} | row.answer
        return [answer.get(key) if is_ours else row.cells.get(key) for is_ours, key in self.columns]


def _style(table: Table | None) -> tuple[str, bool]:
    """For CSV. Output is UTF-8, so a file from a code page gets the mark too, or Excel would take it for that page."""
    if table is None or table.kind is not Format.DELIMITED:
        return "", False
    lines = Lines(table.path, encoding=table.reading.encoding)
    next(iter(lines), None)
    keeps = table.delimiter in (";", "|") or plain_suffix(table.path) == ".csv"
    return table.delimiter * keeps, table.has_mark or codecs.lookup(lines.encoding or "utf-8").name != "utf-8"


class Writer(ABC):
    """Rows are appended to a partial file as they come, and that file is finished at the end."""

    side_files: ClassVar[int] = 0  # how many further files grow beside it
    lists_ids: ClassVar[bool] = False  # whether a row without an id of its own gets one
    has_limits: ClassVar[bool] = False  # whether `check` can refuse a row

    def __init__(self, path: Path, inputs: Sequence[Path]) -> None:
        self.path, self.inputs = path, inputs
        self.width = 0  # of the answers' vectors, which the caller sets once it knows the model
        self.counts = Counter[str]()  # for its warnings at the end; a resumed job counts on from them

    def check(self, rows: Iterable[Row]) -> None:  # noqa: B027
        """Refuse the user's rows, before any work, if the format cannot hold them."""

    def head(self, layout: Layout) -> bytes:
        """The start of the file, if it changes with the rows. Its length does not."""
        return b""

    def fitted(self, row: Row) -> Row:
        return row

    @abstractmethod
    def encode(self, rows: Sequence[Row], before: Layout, layout: Layout) -> list[bytes]:
        """What to append to the partial file, and to each side file."""

    @abstractmethod
    def finish(self, files: Sequence[Path], layout: Layout, scratch: Path) -> bool:
        """Write the whole output to `scratch`, or give False if the partial file is that already."""


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return to_json(value) if isinstance(value, list | dict) else cell_text(value)
