"""What comes before a run's own updates: the head's start, and trial runs that each leave some rows out.

The trials give the scores of --folds, pick a sweep's learning rate, and calibrate a model that learns all of its rows.
They use the run's own session, which goes back to its first state after each.
"""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from briskbert.backends.training import TrainingSession
from briskbert.base.errors import InputError, some_of
from briskbert.base.log import Progress
from briskbert.base.ownership import foreign_files, owned
from briskbert.checkpoint.tensor_files import load_tensors, save_safetensors
from briskbert.config.declare import Scope
from briskbert.config.options import Options
from briskbert.data.examples import Array, Arrays, Dataset, digest_of
from briskbert.data.held_out import fingerprint
from briskbert.data.split import MANY_ROWS, folds_of, groups_of, strata_of
from briskbert.model.objectives import LossStats
from briskbert.optim.schedules import Schedules
from briskbert.report.console import describe_scores
from briskbert.report.report import Report, StepRecord
from briskbert.spec.heads import CLASSIFIER
from briskbert.tasks.classification.task import RowScorer, TableTask
from briskbert.tasks.scores import intervals
from briskbert.tasks.task import Results
from briskbert.training.head_start import HeadStart
from briskbert.training.inference import validate
from briskbert.training.loop import TrainingLoop, evaluate
from briskbert.training.recipe import CLASSIFIERS, is_our_classifier, runs_on_ipus, wants_unseen_rows
from briskbert.training.resume import first_fingerprint
from briskbert.training.run_dir import FINISHED_FOLDS
from briskbert.training.saver import write_results, write_suspects
from briskbert.training.settings import inference_plan, training_plan
from briskbert.training.setup import Job

log = logging.getLogger(__name__)

USUAL_FOLDS = 5
_MOST_LABELS = 0.8  # of a model's
_FEWEST_VALIDATING = 50  # rows, below which the training rows calibrate better
# A calibration alone runs a further fold while it has fewer rows than this. It is less keen on a third.
_WANTED_ROWS = 150, 150, 75, 75, 75


class Rehearsal:
    """Every process takes part. The leader alone holds the first weights and the finished folds."""

    def __init__(self, job: Job, session: TrainingSession, folder: Path) -> None:
        self.job, self.session, self.folder, self.everyone = job, session, folder, job.world.everyone
        self._finished: Arrays = {}

    def run(self, rates: Sequence[float]) -> dict[str, Any]:
        """Leaves the session ready for the run itself, whose options get the best of the `rates`, if there are any.

        It returns what the trials found, as a checkpoint keeps it.
        """
        job, (folds, is_whole) = self.job, self._plan(bool(rates))
        if job.evaluation and job.learned:
            _warn_of_learned_rows(job)
        if not (folds or rates or job.starts_from_data):
            return {}
        self._remember_start(bool(folds or rates))
        found: dict[str, Any] = {}
        if folds or rates:
            tried = {rate: self._trial(job.options.replace(learning_rate=rate), folds, is_whole) for rate in rates}
            if rates:
                found["learning_rates"] = {f"{rate:g}": _numbers(results.scores) for rate, results in tried.items()}
                found["learning_rate"] = self._best(tried)
                job.options = job.options.replace(learning_rate=found["learning_rate"])
            results = tried.get(job.options.optim.learning_rate) or self._trial(job.options, folds, is_whole)
            found |= self._conclude(results, folds, is_whole) if folds else {}
        self._restart(np.ones(len(job.training or ()), bool))
        return dict(self.everyone.broadcast(found))

    @cached_property
    def _groups(self) -> Array:
        assert self.job.table is not None
        return groups_of(self.job.task.texts_of(self.job.table), 1 / USUAL_FOLDS)

    @cached_property
    def _is_new(self) -> Array:
        """[rows] bool: whether the starting model has yet to learn it. Only such a row can test a trial."""
        job = self.job
        assert job.table is not None
        texts = job.task.texts_of(job.table) if job.learned else []
        learned = self.everyone.broadcast([row for row, each in enumerate(texts) if fingerprint(each) in job.learned])
        return ~np.isin(np.arange(len(job.table.rows)), learned)

    def _folds(self, count: int, is_dealt: Array) -> Array:
        """Each row's, or `count` for one that is in none."""
        job, table, seed = self.job, self.job.table, self.job.options.fine_tuning.split_seed
        assert table is not None and table.labels is not None
        seed = job.options.run.seed if seed is None or Scope.SPLIT not in job.scopes else seed
        folds, strata = np.full(len(table.rows), count), strata_of(table.labels[table.rows[is_dealt]], 1 / count)
        folds[is_dealt] = folds_of(self._groups[is_dealt], strata, count, seed)
        return folds

    @cached_property
    def _can_calibrate(self) -> bool:
        """New rows that are few, or only of some labels, would spoil the probabilities of all the others."""
        table, is_new = self.job.table, self._is_new
        assert table is not None and table.labels is not None
        if not self.job.keeps_head or self.job.spec.head not in CLASSIFIERS:
            return True
        labels = {label for its in strata_of(table.labels[table.rows[is_new]], 1) for label in its}
        return is_new.sum() >= _FEWEST_VALIDATING and len(labels) >= _MOST_LABELS * len(self.job.spec.labels)

    def _plan(self, sweeps: bool) -> tuple[int, bool]:
        """How many folds the rows are dealt into, and whether all of them are run."""
        job, tuning = self.job, self.job.options.fine_tuning
        if job.table is None:
            if sweeps and not job.evaluation:
                raise InputError("This task picks a --learning-rate by its validation data. Give --validation-files.")
            return 0, False
        is_asked, has_target = (
            bool(tuning.folds or sweeps),
            bool(tuning.target_accuracy and job.spec.head == CLASSIFIER),
        )
        is_new = self._is_new  # which the processes must agree on before any of them needs it alone
        if not (is_asked or self._needs_trials(has_target)):
            return 0, False
        different, fewest = len(np.unique(self._groups[is_new])), tuning.folds or 2
        if (learned := np.count_nonzero(~is_new)) and different:
            log.info(f"The starting model has learned {learned:,} of the rows, so only the others can test it.")
        if (is_asked or has_target) and is_our_classifier(job.checkpoint) and not job.learned:
            log.warning("The starting model has no record of its rows. If it learned these, the scores are flattered.")
        if learned and not different and is_asked:
            raise InputError(
                f"{some_of(job.training_files, 3)}: the model has learned every row, so none can test it. "
                "Start from the model that it came from, or give --validation-files instead."
            )
        if different < fewest and is_asked:
            raise InputError(
                f"{some_of(job.training_files, 3)}: {different:,} different texts that the model has not learned are "
                f"too few for {fewest:,} folds. Give more rows, or lower --folds."
            )
        return (
            (0, False) if different < fewest else (tuning.folds or min(USUAL_FOLDS, different), is_asked or has_target)
        )

    def _needs_trials(self, has_target: bool) -> bool:
        """To calibrate, or to choose a threshold."""
        job, options = self.job, self.job.options
        assert job.table is not None
        is_small = len(job.table.rows) < MANY_ROWS
        if job.evaluation:  # A trial cannot stop early as the run may.
            needed = len(job.evaluation) < _FEWEST_VALIDATING and is_small and not options.validation.early_stopping
        else:
            needed = is_small or has_target or is_our_classifier(job.checkpoint)
        needed = needed and wants_unseen_rows(options) and self._can_calibrate
        return needed and (has_target or not runs_on_ipus(options, job.spec))

    def _remember_start(self, has_trials: bool) -> None:
        job, weights = self.job, self.session.weights()
        self._weights = {name: tensor.clone() for name, tensor in weights.items()} if has_trials else weights
        self._state = self.session.optimizer_state() if has_trials else None
        if self._state:  # A fresh optimizer holds only zeros, so its shapes are enough.
            shapes = self.everyone.broadcast({name: list(tensor.shape) for name, tensor in self._state.tensors.items()})
            self._state.tensors = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
        self._head = None
        with job.world.starting.refusing_together():
            if self.everyone.leads and job.starts_from_data:
                self._head = HeadStart(job, self._weights, self._by_example(self._folds(4, np.ones_like(self._is_new))))
            if (
                self.everyone.leads
                and (self.folder / FINISHED_FOLDS).is_file()
                and not foreign_files(self.folder, [FINISHED_FOLDS])
            ):
                self._finished = load_tensors(self.folder / FINISHED_FOLDS)

    def _by_example(self, by_row: Array) -> Array:
        assert self.job.table is not None
        return np.repeat(by_row, np.diff(self.job.table.starts))

    def _restart(self, is_learned: Array) -> None:
        """For training on some of the examples."""
        head = self._head.weights(np.flatnonzero(is_learned)) if self._head else {}
        self.session.restore(self.everyone.broadcast_tensors(self._weights | head), copy.copy(self._state))

    def _train(self, options: Options, dataset: Dataset, title: str) -> None:
        plan = training_plan(options, len(dataset))
        schedules = Schedules(options.optim, plan.steps, plan.steps_per_epoch)
        log.info(f"{title}: {plan.updates_before(plan.steps):,} updates on {len(dataset):,} examples.")
        with closing(Progress(log, 0)) as progress:

            def show(record: StepRecord) -> bool:
                progress.show(f"{title}: step {record.step + 1:,} of {plan.steps:,}", (record.step + 1) / plan.steps)
                return True

            TrainingLoop(self.session, self.job.loss_spec, dataset, plan, schedules, Report()).run(0, show)

    def _trial(self, options: Options, count: int, is_whole: bool) -> Results:
        job, rate = self.job, f" at a rate of {options.optim.learning_rate:g}"
        assert job.training is not None
        if not count:
            self._restart(np.ones(len(job.training), bool))
            self._train(options, job.training, f"A trial{rate}")
            return validate(job, self.session)
        table = job.table
        assert table is not None and table.labels is not None and isinstance(job.task, TableTask)
        folds = self._folds(count, self._is_new)
        run = [fold for fold in range(count) if is_whole or np.count_nonzero(folds < fold) < _WANTED_ROWS[fold]]
        if not is_whole:
            log.info(
                "Rows that a trial run has not learned will calibrate the probabilities. --calibrate false skips it."
            )
        titles = (
            f"Fold {fold + 1} of {len(run)}{rate}" if is_whole else f"Trial {fold + 1} of {len(run)}" for fold in run
        )
        parts = [self._fold(options, folds == fold, title) for fold, title in zip(run, titles, strict=True)]
        rows = np.concatenate([np.flatnonzero(folds == fold) for fold in run])
        held = dataclasses.replace(table, rows=table.rows[np.sort(rows)])
        outputs, (loss, labels) = (
            np.concatenate([part[0] for part in parts])[rows.argsort()],
            np.sum([part[1] for part in parts], 0),
        )
        if not is_whole:
            return Results({"examples": len(rows)}, calibration=job.task.calibration(held, outputs))
        results = job.task.results(held, outputs, LossStats(loss, 0, int(labels)))
        results.scores["intervals"] = intervals(results.scores, job.task.texts_of(held), always=True)
        return results

    def _fold(self, options: Options, is_held: Array, title: str) -> tuple[Array, Array]:
        """The outputs for the held rows, and their summed loss and its count. A stopped job does not repeat a fold."""
        job, table = self.job, self.job.table
        assert job.training is not None and table is not None and isinstance(job.task, TableTask)
        recipe = first_fingerprint(dataclasses.replace(job, options=options), self.session.description["dtype"])
        key = digest_of(recipe, options.run.epochs, options.run.training_steps, is_held)
        names = f"{key}/outputs", f"{key}/loss"
        if known := self.everyone.all_gather_arrays(
            {name: self._finished[name] for name in names if name in self._finished}
        ):
            log.info(f"{title} was finished before.")
            return known[names[0]], known[names[1]]
        kept, held = (dataclasses.replace(table, rows=table.rows[side]) for side in (~is_held, is_held))
        self._restart(self._by_example(~is_held))
        self._train(options, dataclasses.replace(job.training, whole=kept), title)
        scorer, plan = _Outputs(held, job.task), inference_plan(options.for_validation(), len(held))
        loss = evaluate(
            self.session, job.task, dataclasses.replace(job.training, whole=held), plan, scorer, Report()
        ).scores["loss"]
        found = scorer.outputs(), np.array([loss.loss, loss.count])
        if self.everyone.leads:
            self._finished |= dict(zip(names, found, strict=True))
            with owned(self.folder, FINISHED_FOLDS) as scratch:
                save_safetensors(self._finished, scratch)
        return found

    def _best(self, tried: dict[float, Results]) -> float:
        """Of equal scores, the one with the lower loss."""
        name, sign = self.job.task.best_score
        best = max(tried, key=lambda rate: (sign * tried[rate].scores.get(name, 0), -tried[rate].scores.get("loss", 0)))
        best = float(self.everyone.broadcast(best))
        log.info(f"--learning-rate {best:g} gave the best {name}, so the run uses it.")
        return best

    def _conclude(self, results: Results, folds: int, is_whole: bool) -> dict[str, Any]:
        calibration = results.calibration if self._can_calibrate else None
        for name in () if calibration else ("answer_threshold", "answered"):  # which the model then does not get
            results.scores.pop(name, None)
        found = {"calibration": dataclasses.asdict(calibration)} if calibration else {}
        if not is_whole:
            return found
        log.info(f"Cross-validation in {folds} folds: {describe_scores(results.scores)}")
        if self.everyone.leads:
            write_suspects(self.folder, results)
            if not self.job.evaluation:
                write_results(self.folder, self.job, results)
        return found | {"folds": folds, "scores": results.scores}


def _warn_of_learned_rows(job: Job) -> None:
    assert job.evaluation is not None
    if count := sum(fingerprint(texts) in job.learned for texts in job.task.texts_of(job.evaluation.whole)):
        log.warning(f"The starting model has learned {count:,} of the validation texts, which flatters the scores.")


class _Outputs(RowScorer):
    """It leaves the judging until all folds have theirs."""

    def finish(self, stats: dict[str, LossStats]) -> Results:
        return Results({"loss": stats["label"]})


def _numbers(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: score for name, score in scores.items() if isinstance(score, float) or name == "intervals"}
