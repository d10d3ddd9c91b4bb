"""What the tasks share whose data is rows of text: reading two sets, holding rows out, and choosing the length."""

import dataclasses
import itertools
import logging
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, digest_of
from briskbert.data.held_out import GROUPED, fingerprint
from briskbert.data.settings import DataSpec
from briskbert.data.split import Strata, groups_of, held_out_rows, shuffled_rows, spare_share, strata_of
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.heads import CLASSIFIER, MULTI_LABEL, TAGGER
from briskbert.tasks.task import Prepared, Task, Texts, Vocabulary

log = logging.getLogger(__name__)

_NAME_LABELS = CLASSIFIER, MULTI_LABEL, TAGGER

_LENGTHS = (128, 256, 384, 512, 1024, 2048, 4096, 8192)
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

    def _strata(self, dataset: Any, share: float) -> Strata:
        """The labels of each of its `rows`, which a split keeps in proportion."""
        if isinstance(dataset.labels, np.ndarray):
            return strata_of(dataset.labels[dataset.rows], share)
        return [()] * len(dataset.rows)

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
        if first.may_hold_out and (share := spare_share(len(kept.rows), bool(first.fine_tuning.target_accuracy))):
            log.info("Some rows will calibrate the probabilities. --validation-split 0 trains on all of them instead.")
            task = dataclasses.replace(task, settings=dataclasses.replace(task.settings, validation_split=share))
            first = dataclasses.replace(first, validation_split=share)
        if first.validation_split:
            task, kept, scored = task._split(rows, kept, first)
        elif training and self.settings.held_out.fingerprints:
            kept, scored = self._without_teachers_rows(rows, kept, first)
        used = scored if scored is not None and not training else kept
        _check(used, first.files)
        task = task._trained_on(used) if training else task
        if training and scoring:
            if scoring.sequence_length == training.sequence_length:
                scoring = dataclasses.replace(scoring, sequence_length=kept.length)
            task, other = (task, rows) if scoring.files == training.files else task.read_rows(scoring.files, True)
            task, scored = task._examples(other, scoring, tokenizer, skips=False)
            task = task._keeping_out(_texts(other, scored), _texts(rows, kept), scoring.files)
            _check(scored, scoring.files)
        trained, scored = (used, scored) if training else (None, used)
        scopes = frozenset({Scope.SPLIT} if first.validation_split else ())
        return Prepared(task, tokenizer, trained, scored, partial(task._facts, rows, used), scopes)

    def _split(self, rows: Rows, examples: Any, settings: DataSpec) -> tuple[Self, Any, Any]:
        """The task with its record of the split, the set to train on, and the one that is held out."""
        _check_rows(examples, settings.files)
        texts, share, earlier = _texts(rows, examples), settings.validation_split, self.settings.held_out
        is_held = shuffled_rows(len(texts), share, self._split_seed)
        digest = _digest(texts, is_held) if earlier.was_shuffled else None
        if digest is None or not (earlier.is_binding or digest == earlier.digest):
            groups, strata = groups_of(texts, share), self._strata(examples, share)
            is_held = held_out_rows(groups, strata, share, self._split_seed)
            is_held |= np.isin(groups, groups[list(map(earlier.has, texts))])
            digest = GROUPED + _digest(texts, is_held)
            _warn_of_unscored_labels(strata, is_held, self.labels if self.head in _NAME_LABELS else ())
        _check_some_are_left(is_held, settings)
        kept, held = _parted(examples, is_held)
        log.info(f"{len(held.rows):,} rows are held out for validation" + ("." if settings.trains else ", and scored."))
        task = self._keeping_out(_texts(rows, held), _texts(rows, kept), settings.files)
        return dataclasses.replace(task, held_out_digest=digest), kept, held

    def _without_teachers_rows(self, rows: Rows, examples: Any, settings: DataSpec) -> tuple[Any, Any]:
        """The set to train on, and any rows that the teacher held out."""
        is_held = np.array(list(map(self.settings.held_out.has, _texts(rows, examples))), bool)
        if not is_held.any():
            return examples, None
        _check_some_are_left(is_held, settings)
        log.info(f"{is_held.sum():,} rows that the teacher held out are kept from training.")
        return _parted(examples, is_held)

    def _keeping_out(self, scored: Texts, trained: Texts, files: Sequence[Path]) -> Self:
        """With a record of the scored rows that training lacks."""
        trained_on = set(map(fingerprint, trained))
        unseen = [texts for texts in scored if fingerprint(texts) not in trained_on]
        if count := len(scored) - len(unseen):
            log.warning(
                f"{some_of(files, 3)}: {count:,} of the {len(scored):,} validation texts are also in the training "
                "part, which flatters the scores."
            )
        held_out = self.settings.held_out.with_rows(unseen, trained)
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, held_out=held_out))

    def _with_length(self, lengths: Array, settings: DataSpec) -> tuple[Self, int]:
        """The sequence length for rows of these lengths. Short rows are not padded to it."""
        if not (settings.trains and settings.may_lengthen and len(lengths)):
            return self, settings.sequence_length
        needed = np.quantile(lengths, _COVERED_SHARE, method="higher")
        enough = next((length for length in _LENGTHS if length >= needed), settings.longest)
        length = max(settings.sequence_length, min(enough, settings.longest))
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, sequence_length=length)), length

    @property
    def _split_seed(self) -> int:
        seed = self.settings.fine_tuning.split_seed
        return self.settings.seed if seed is None else seed

    def stored_options(self) -> Values:
        split = {"validation_split": self.settings.validation_split, "split_seed": self._split_seed}
        return super().stored_options() | (split | {HELD_OUT: self.held_out_digest} if self.held_out_digest else {})


def _parted(examples: Any, is_held: Array) -> tuple[Any, Any]:
    kept, held = (dataclasses.replace(examples, rows=examples.rows[side]) for side in (~is_held, is_held))
    return kept, held


def _texts(rows: Rows, examples: Any) -> Texts:
    texts = rows.texts
    return [texts[row] for row in examples.rows]


def _digest(texts: Texts, is_held: Array) -> str:
    """Saved models hold these, so the form is fixed."""
    held = (texts[row] for row in np.flatnonzero(is_held).tolist())
    return digest_of([tuple(" ".join(text.casefold().split()) for text in row) for row in held])


def _warn_of_unscored_labels(strata: Strata, is_held: Array, names: Sequence[str]) -> None:
    """A stratum is a name, or a place in `names`. Ranges of values have none."""
    labels = {label for its in strata for label in its}
    if unscored := labels.difference(label for its in itertools.compress(strata, is_held) for label in its):
        by_place: dict[Hashable, str] = dict(enumerate(names))
        shown = f" ({some_of(sorted(by_place.get(label, str(label)) for label in unscored))})" if names else ""
        log.warning(
            f"No row is held out for {len(unscored):,} of the {len(labels):,} labels{shown}, so the scores say nothing "
            "of them. Raise --validation-split, or give more rows."
        )


def _check_some_are_left(is_held: Array, settings: DataSpec) -> None:
    if settings.trains and is_held.all():
        raise InputError(
            f"{some_of(settings.files, 3)}: no row is left to train on, once the held-out texts and their copies are "
            "set aside. Give more different texts, or train on all of them with --validation-split 0."
        )


def _check_rows(examples: Any, files: Sequence[Path]) -> None:
    if not len(examples.rows):
        raise InputError(
            f"{some_of(files, 3)}: no row with a text and a label is left to train on. Give more labelled rows."
        )


def _check(examples: Any, files: Sequence[Path]) -> None:
    _check_rows(examples, files)
    warn_of_cuts(examples, files)


def warn_of_cuts(examples: Any, files: Sequence[Path]) -> None:
    if examples.truncated:
        share = f"{examples.truncated:,} of {len(examples.rows):,} rows"
        log.warning(f"{some_of(files, 3)}: {share} are cut to --sequence-length {examples.length}.")
    elif getattr(examples, "in_windows", False) and len(examples) > len(examples.rows):
        log.info(
            f"{some_of(files, 3)}: some texts have over {examples.length:,} tokens, so {len(examples.rows):,} rows are "
            f"read as {len(examples):,} windows."
        )
