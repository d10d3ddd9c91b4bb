"""The rows of one or more tables, and their examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Array, Example, digest_of
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.readers.cells import cell_text
from briskbert.data.readers.columns import id_column
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.classification.labels import SeveralLabels

log = logging.getLogger(__name__)


@dataclass
class TableRows:
    """Without those that are blank or repeat the header, as neither is an example."""

    texts: list[tuple[str, ...]] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # empty where there is none
    meanings: tuple[str, ...] = ()  # of labels that are numbers, if the files state them
    tables: list[Table] = field(default_factory=list)
    _origins: list[tuple[Table, int]] = field(default_factory=list)
    _ids: list[str] = field(default_factory=list)
    _numbers: list[str] = field(default_factory=list)

    def add(self, table: Table, texts: Sequence[int], label: int | None) -> None:
        repeats = {row for row, (_, cells) in enumerate(table.rows) if len(cells) > 1 and cells == table.names}
        kept = [row for row, (_, cells) in enumerate(table.rows) if any(cells) and row not in repeats]
        if len(kept) < len(table.rows):
            log.info(f"{table.path}: passed over {len(table.rows) - len(kept):,} empty rows or repeats of the header.")
        meanings = () if label is None else table.class_names.get(table.names[label], ())
        if self.tables and meanings != self.meanings:
            raise InputError(
                f"{table.path}: its classes are named otherwise than in {self.tables[0].path}. Align them."
            )
        all_texts, ids = list(zip(*map(table.texts, texts), strict=True)), id_column(table)
        before = sum(len(other.rows) for other in self.tables)
        self.meanings = meanings
        self.tables.append(table)
        self.texts += [all_texts[row] for row in kept]
        self.labels += ["" if label is None else _label(table, row, label) for row in kept]
        self._origins += [(table, row) for row in kept]
        self._ids += ["" if ids is None else table.rows[row][1][ids] for row in kept]
        self._numbers += [str(before + row) for row in kept]

    def identities(self) -> list[str]:
        """The id column if it tells every row apart, or else row numbers from 0, which count blank rows too."""
        return self._ids if len(set(self._ids) - {""}) == len(self.texts) else self._numbers

    def texts_of(self, examples: "TextExamples") -> list[tuple[str, ...]]:
        return [self.texts[row] for row in examples.rows]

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
            "Give each row one, or name another --label-column."
        )
    return text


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

    @cached_property
    def room(self) -> int:
        """For the texts' tokens."""
        return self.length - self.tokenizer.template.overhead(self.paired)

    @property
    def is_cut(self) -> Array:
        """[examples] bool"""
        return self.tokens.lengths.reshape(-1, 2)[self.rows].sum(1) > self.room

    @property
    def truncated(self) -> int:
        return int(np.count_nonzero(self.is_cut))

    def digest(self) -> str:
        used = self.rows[:, None] * 2 + np.arange(2)
        tokens = self.tokens.values[np.repeat(np.isin(np.arange(len(self.tokens)), used), self.tokens.lengths)]
        labels = None if self.labels is None else self.labels[self.rows]
        return digest_of(tokens, self.tokens.lengths[used], labels, self.length, self.tokenizer.cuts_left)

    def example(self, index: int, epoch: int) -> Example:
        row, cut, room = self.rows[index], self.tokenizer.cut, self.room
        first, second = self.tokens[2 * row], self.tokens[2 * row + 1]
        if self.paired:  # the longer text gives way first
            kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
            example = self.tokenizer.template.frame(cut(first, kept), cut(second, room - kept))
        else:
            example = self.tokenizer.template.frame(cut(first, room))
        if self.labels is not None:
            example.labels["label"] = self.labels[row : row + 1]
        return example


def check_examples(examples: TextExamples, files: Sequence[Path]) -> None:
    name = some_of(files, 3)
    if not len(examples):
        raise InputError(f"{name}: no row with a text and a label is left to train on. Give more labelled rows.")
    if examples.truncated:
        log.warning(
            f"{name}: {examples.truncated:,} of {len(examples):,} rows are cut to --sequence-length {examples.length}."
        )
