"""The rows of one or more tables, and their examples."""

import bisect
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from briskbert.data.examples import Array, Example
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification.columns import Columns

log = logging.getLogger(__name__)


@dataclass
class Rows:
    texts: list[tuple[str, ...]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # empty where there is none
    ids: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    _starts: list[int] = field(default_factory=list)

    def add(self, table: Table, columns: Columns) -> None:
        self.tables.append(table)
        self._starts.append(len(self.texts))
        self.texts += zip(*map(table.cells, columns.texts), strict=True)
        self.labels += [""] * len(table.rows) if columns.label is None else table.cells(columns.label)
        self.ids += [] if columns.id is None else table.cells(columns.id)

    def identities(self) -> list[str]:
        """The id column, or else row numbers from 0."""
        return self.ids if len(set(self.ids)) == len(self.texts) else [str(row) for row in range(len(self.texts))]

    def place(self, row: int) -> str:
        table = bisect.bisect_right(self._starts, row) - 1
        return self.tables[table].place(row - self._starts[table])


def encode_texts(texts: Sequence[tuple[str, ...]], tokenizer: Tokenizer) -> Ragged:
    """Two rows of tokens for each example; the second is empty for a single text."""
    flat = [text for parts in texts for text in (*parts, "")[:2]]
    return Ragged.of(ids for block in in_blocks(flat) for ids in tokenizer.encode(block))


@dataclass(frozen=True)
class TextExamples:
    tokens: Ragged
    paired: bool
    rows: Array  # those of `tokens` that this set uses
    labels: Array | None
    tokenizer: Tokenizer
    length: int
    ids: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def truncated(self) -> int:
        return int(
            np.count_nonzero(self.tokens.lengths.reshape(-1, 2)[self.rows].sum(1) > self.length - 2 - self.paired)
        )

    def example(self, index: int, epoch: int) -> Example:
        row = self.rows[index]
        first, second = self.tokens[2 * row], self.tokens[2 * row + 1]
        if self.paired:  # the longer text gives way first
            room = self.length - 3
            kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
            example = self.tokenizer.frame(first[:kept], second[: room - kept])
        else:
            example = self.tokenizer.frame(first[: self.length - 2])
        if self.labels is not None:
            example.labels["label"] = self.labels[row : row + 1]
        return example
