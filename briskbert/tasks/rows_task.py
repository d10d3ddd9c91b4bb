"""What the tasks share whose data is rows of text: reading two sets, holding rows out, and choosing the length."""

import dataclasses
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.randomness import Stream, generator
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, digest_of
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.task import Prepared, Task, Texts, Vocabulary

log = logging.getLogger(__name__)

_LENGTHS = (128, 256, 384, 512)
_COVERED_SHARE = 0.99


class Rows(Protocol):
    @property
    def texts(self) -> Texts: ...


@dataclass(frozen=True)
class RowsTask(Task):
    """Its sets are dataclasses with the `rows` that they use, their `length`, and how many rows are `truncated`."""

    held_out_digest: str | None = None

    @abstractmethod
    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, Any]:
        """The task as these files settle it, and their `Rows`."""

    @abstractmethod
    def _examples(self, rows: Any, settings: DataSpec, tokenizer: Tokenizer, skips: bool) -> tuple[Self, Any]:
        """`skips` leaves out the rows that training cannot use."""

    @abstractmethod
    def _facts(self, rows: Any, dataset: Any) -> dict[str, str]: ...

    def _trained_on(self, dataset: Any) -> Self:
        """With what the training part settles, once any rows are held out."""
        return self

    def read(self, training: DataSpec | None, scoring: DataSpec | None, vocabulary: Vocabulary) -> Prepared:
        first = training or scoring
        assert first is not None
        needs_label = first.trains or bool(first.validation_split)
        task, rows = self.read_rows(first.files, needs_label)
        tokenizer = vocabulary(lambda: (text for texts in rows.texts for text in texts))
        assert tokenizer is not None
        task, kept = task._examples(rows, first, tokenizer, skips=needs_label)
        scored = None
        if first.validation_split:
            kept, scored = _split(kept, first.validation_split, self._split_seed)
            task = dataclasses.replace(task, held_out_digest=digest_of(list(map(_compared, _texts(rows, scored)))))
            log.info(f"{len(scored.rows):,} rows are held out for validation" + ("." if training else ", and scored."))
            _warn_of_overlap(_texts(rows, kept), _texts(rows, scored), first.files)
        used = scored if scored is not None and not training else kept
        _check(used, first.files)
        task = task._trained_on(used) if training else task
        if training and scoring:
            if scoring.sequence_length == training.sequence_length:
                scoring = dataclasses.replace(scoring, sequence_length=kept.length)
            task, other = (task, rows) if scoring.files == training.files else task.read_rows(scoring.files, True)
            task, scored = task._examples(other, scoring, tokenizer, skips=False)
            _warn_of_overlap(_texts(rows, kept), _texts(other, scored), scoring.files)
            _check(scored, scoring.files)
        trained, scored = (used, scored) if training else (None, used)
        scopes = frozenset({Scope.SPLIT} if first.validation_split else ())
        return Prepared(task, tokenizer, trained, scored, partial(task._facts, rows, used), scopes)

    def _with_length(self, lengths: Array, settings: DataSpec) -> tuple[Self, int]:
        """The sequence length for rows of these lengths. Short rows are not padded to it."""
        if not (settings.trains and settings.may_lengthen and len(lengths)):
            return self, settings.sequence_length
        needed = np.quantile(lengths, _COVERED_SHARE, method="higher")
        enough = next((length for length in _LENGTHS if length >= needed), _LENGTHS[-1])
        length = max(settings.sequence_length, min(enough, settings.longest))
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, sequence_length=length)), length

    @property
    def _split_seed(self) -> int:
        seed = self.settings.fine_tuning.split_seed
        return self.settings.seed if seed is None else seed

    def stored_options(self) -> Values:
        held_out = {"split_seed": self._split_seed, HELD_OUT: self.held_out_digest} if self.held_out_digest else {}
        return super().stored_options() | held_out


def _split(examples: Any, share: float, seed: int) -> tuple[Any, Any]:
    """Those to train on, and those that are held out."""
    order, count = generator(seed, Stream.SPLIT).permutation(examples.rows), max(1, round(share * len(examples.rows)))
    kept, held = (dataclasses.replace(examples, rows=np.sort(rows)) for rows in (order[count:], order[:count]))
    return kept, held


def _texts(rows: Rows, examples: Any) -> Texts:
    texts = rows.texts
    return [texts[row] for row in examples.rows]


def _compared(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(text.casefold().split()) for text in texts)


def _warn_of_overlap(trained: Texts, scored: Texts, files: Sequence[Path]) -> None:
    trained_on = set(map(_compared, trained))
    if count := sum(_compared(texts) in trained_on for texts in scored):
        log.warning(
            f"{some_of(files, 3)}: {count:,} of the {len(scored):,} validation texts are also in the training part, "
            "which flatters the scores."
        )


def _check(examples: Any, files: Sequence[Path]) -> None:
    name, count = some_of(files, 3), len(examples.rows)
    if not count:
        raise InputError(f"{name}: no row with a text and a label is left to train on. Give more labelled rows.")
    if examples.truncated:
        log.warning(f"{name}: {examples.truncated:,} of {count:,} rows are cut to --sequence-length {examples.length}.")
