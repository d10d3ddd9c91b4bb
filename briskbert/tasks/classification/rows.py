"""The rows of one or more tables."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from briskbert.base.errors import InputError
from briskbert.data.readers.cells import cell_text
from briskbert.data.readers.columns import id_column
from briskbert.data.readers.table import Table
from briskbert.tasks.classification.labels import SeveralLabels

log = logging.getLogger(__name__)


class LabelCells(NamedTuple):
    """One table's labels."""

    of_row: Callable[[int], Any]
    description: str  # for the log
    meanings: tuple[str, ...] = ()  # of labels that are numbers


def single_labels(table: Table, column: int | None, names: tuple[str, ...]) -> LabelCells:
    if column is None:
        return LabelCells(lambda row: "", "no label column")
    meanings = names or table.class_names.get(table.names[column], ())
    return LabelCells(lambda row: _label(table, row, column), f"the label in {table.columns[column]!r}", meanings)


@dataclass
class TableRows:
    """Without those that are blank or repeat the header, as neither is an example."""

    texts: list[tuple[str, ...]] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)  # as the task's `LabelCells` give them
    meanings: tuple[str, ...] = ()  # of labels that are numbers, if the files state them
    tables: list[Table] = field(default_factory=list)
    _origins: list[tuple[Table, int]] = field(default_factory=list)
    _ids: list[str] = field(default_factory=list)
    _numbers: list[str] = field(default_factory=list)

    def add(self, table: Table, texts: Sequence[int], labels: LabelCells) -> None:
        repeats = {row for row, (_, cells) in enumerate(table.rows) if len(cells) > 1 and cells == table.names}
        kept = [row for row, (_, cells) in enumerate(table.rows) if any(cells) and row not in repeats]
        if len(kept) < len(table.rows):
            log.info(f"{table.path}: passed over {len(table.rows) - len(kept):,} empty rows or repeats of the header.")
        if self.tables and labels.meanings != self.meanings:
            raise InputError(
                f"{table.path}: its classes are named otherwise than in {self.tables[0].path}. Align them."
            )
        all_texts, ids = list(zip(*map(table.texts, texts), strict=True)), id_column(table)
        before = sum(len(other.rows) for other in self.tables)
        self.meanings = labels.meanings
        self.tables.append(table)
        self.texts += [all_texts[row] for row in kept]
        self.labels += map(labels.of_row, kept)
        self._origins += [(table, row) for row in kept]
        self._ids += ["" if ids is None else table.rows[row][1][ids] for row in kept]
        self._numbers += [str(before + row) for row in kept]

    def identities(self) -> list[str]:
        """The id column if it tells every row apart, or else row numbers from 0, which count blank rows too."""
        return self._ids if len(set(self._ids) - {""}) == len(self.texts) else self._numbers

    def place(self, row: int) -> str:
        table, table_row = self._origins[row]
        return table.place(table_row)


def _label(table: Table, row: int, column: int) -> str:
    value, text = table.values[row][column], table.rows[row][1][column]
    if isinstance(value, list) and len(value) < 2:
        value = value[0] if value else None
        text = cell_text(value)
    if isinstance(value, list | dict):
        raise SeveralLabels(
            f"{table.place(row)}: {text[:60]} is several labels or a structure, and a row may have only one label. "
            "Use --task multi_label or --task tagging, or name another --label-column."
        )
    return text
