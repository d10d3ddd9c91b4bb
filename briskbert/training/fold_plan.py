"""Whether a run has trials before it, how many, and which of its rows each of them leaves out."""

import logging
from functools import cached_property

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.config.declare import Scope
from briskbert.data.examples import Array
from briskbert.data.held_out import fingerprint
from briskbert.data.labels.examples import TextExamples
from briskbert.data.split import MANY_ROWS, Strata, folds_of, groups_of, strata_of
from briskbert.spec.heads import CLASSIFIER
from briskbert.training.recipe import CLASSIFIERS, is_our_classifier, runs_on_ipus, wants_unseen_rows
from briskbert.training.setup import Job

log = logging.getLogger(__name__)

_USUAL_FOLDS = 5
_FEWEST_ROWS = 50  # that calibrate well enough to be preferred
_FEWEST_LABELS = 0.8  # as a share of the model's
# A calibration alone runs a further fold while it has fewer rows than this. It is less keen on a third.
_WANTED_ROWS = 150, 150, 75, 75, 75


class FoldPlan:
    """Every process makes one, and the leader tells them what the starting model has learned."""

    def __init__(self, job: Job, table: TextExamples, sweeps: bool) -> None:
        self._job, self._table, tuning = job, table, job.options.fine_tuning
        texts = job.task.texts_of(table) if job.learned else []
        learned = [row for row, each in enumerate(texts) if fingerprint(each) in job.learned]
        learned, has_record = job.world.everyone.broadcast([learned, bool(job.learned)])
        self._is_new = ~np.isin(np.arange(len(table.rows)), learned)  # Only such a row can test a trial.
        self._lacks_record = job.keeps_head and is_our_classifier(job.checkpoint) and not has_record
        is_asked = bool(tuning.folds or sweeps)
        has_target = bool(tuning.target_accuracy) and job.spec.head == CLASSIFIER
        self.is_whole = is_asked or has_target  # whether every fold is run and scored
        self.count = self._count(is_asked) if is_asked or self._needs_trials(has_target) else 0

    def held_rows(self) -> list[Array]:
        """[rows] bool, for each fold that is run."""
        folds = self._dealt(self.count, self._is_new)
        run = (fold for fold in range(self.count) if self.is_whole or (folds < fold).sum() < _WANTED_ROWS[fold])
        return [folds == fold for fold in run]

    def quarters(self) -> Array:
        """A number below 4 for each row."""
        return self._dealt(4, np.ones_like(self._is_new))

    @cached_property
    def can_calibrate(self) -> bool:
        """New rows that are few, or only of some labels, would spoil a trained head's probabilities for the others."""
        if not self._job.keeps_head or self._job.spec.head not in CLASSIFIERS:
            return True
        labels = {label for its in self._strata(self._is_new, 1) for label in its}
        return self._is_new.sum() >= _FEWEST_ROWS and len(labels) >= _FEWEST_LABELS * len(self._job.spec.labels)

    @cached_property
    def _groups(self) -> Array:
        return groups_of(self._job.task.texts_of(self._table), 1 / _USUAL_FOLDS)

    def _strata(self, is_chosen: Array, share: float) -> Strata:
        assert self._table.labels is not None
        return strata_of(self._table.labels[self._table.rows[is_chosen]], share)

    def _dealt(self, count: int, is_dealt: Array) -> Array:
        """Each row's fold, or `count` for one that is in none."""
        options, folds = self._job.options, np.full(len(is_dealt), count)
        seed = options.fine_tuning.split_seed if Scope.SPLIT in self._job.scopes else None
        strata, seed = self._strata(is_dealt, 1 / count), options.run.seed if seed is None else seed
        folds[is_dealt] = folds_of(self._groups[is_dealt], strata, count, seed)
        return folds

    def _needs_trials(self, has_target: bool) -> bool:
        """To calibrate, or to choose a threshold."""
        job, options, is_small = self._job, self._job.options, len(self._table.rows) < MANY_ROWS
        if job.evaluation:  # A trial cannot stop early as the run may.
            needed = len(job.evaluation) < _FEWEST_ROWS and is_small and not options.validation.early_stopping
        else:
            needed = is_small or has_target or is_our_classifier(job.checkpoint)
        if not (needed and wants_unseen_rows(options) and self.can_calibrate):
            return False
        return has_target or not (self._lacks_record or runs_on_ipus(options, job.spec))

    def _count(self, is_asked: bool) -> int:
        folds, files = self._job.options.fine_tuning.folds, some_of(self._job.training_files, 3)
        different, learned = len(np.unique(self._groups[self._is_new])), np.count_nonzero(~self._is_new)
        if different < (folds or 2) and not is_asked:
            return 0
        if learned and not different:
            raise InputError(
                f"{files}: the model has learned every row, so none can test it. "
                "Start from the model that it came from, or give --validation-files instead."
            )
        if different < (folds or 2):
            raise InputError(
                f"{files}: {different:,} different texts that the model has not learned are too few for "
                f"{folds or 2:,} folds. Give more rows, or lower --folds."
            )
        if learned:
            log.info(f"The starting model has learned {learned:,} of the rows, so only the others can test it.")
        if self._lacks_record:
            log.warning("The starting model has no record of its rows. If it learned these, the scores are flattered.")
        return folds or min(_USUAL_FOLDS, different)
