"""What comes before a run's own updates: the head's start, and trial runs that each leave some rows out.

The trials give the scores of --folds, pick a sweep's learning rate, and calibrate a model that learns all of its rows.
They use the run's own session, which goes back to its first state after each.
"""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from briskbert.backends.training import TrainingSession
from briskbert.base.errors import InputError
from briskbert.base.log import Progress
from briskbert.base.ownership import owned
from briskbert.checkpoint.tensor_files import load_tensors, save_safetensors
from briskbert.config.options import Options
from briskbert.data.examples import Array, Arrays, Dataset, digest_of
from briskbert.data.held_out import fingerprint
from briskbert.model.objectives import LossStats
from briskbert.optim.schedules import Schedules
from briskbert.report.console import describe_scores
from briskbert.report.report import Report, StepRecord
from briskbert.tasks.classification.task import RowScorer, TableTask
from briskbert.tasks.scores import intervals
from briskbert.tasks.task import Results
from briskbert.training.fold_plan import FoldPlan
from briskbert.training.head_start import HeadStart
from briskbert.training.inference import validate
from briskbert.training.loop import TrainingLoop, evaluate
from briskbert.training.resume import first_fingerprint
from briskbert.training.run_dir import FINISHED_FOLDS
from briskbert.training.saver import write_results, write_suspects
from briskbert.training.settings import inference_plan, training_plan
from briskbert.training.setup import Job

log = logging.getLogger(__name__)


class Rehearsal:
    """Every process takes part. The leader alone holds the first weights and the finished folds."""

    def __init__(self, job: Job, session: TrainingSession, folder: Path, rates: Sequence[float]) -> None:
        self.job, self.session, self.folder, self.everyone = job, session, folder, job.world.everyone
        self._rates, self._plan = rates, None if job.table is None else FoldPlan(job, job.table, bool(rates))
        self._finished: Arrays = {}
        if rates and not (self._plan or job.evaluation):
            raise InputError("This task picks a --learning-rate by its validation data. Give --validation-files.")

    def run(self) -> dict[str, Any]:
        """Leaves the session ready for the run itself, whose options get the best of the rates, if there are any.

        It returns what the trials found, as a checkpoint keeps it.
        """
        job, has_folds = self.job, bool(self._plan and self._plan.count)
        _warn_of_learned_rows(job)
        if not (has_folds or self._rates or job.starts_from_data):
            return {}
        self._remember_start(has_folds or bool(self._rates))
        found: dict[str, Any] = {}
        if tried := {rate: self._trial(job.options.replace(learning_rate=rate)) for rate in self._rates}:
            found["learning_rates"] = {f"{rate:g}": _numbers(results.scores) for rate, results in tried.items()}
            found["learning_rate"] = self._best(tried)
            job.options = job.options.replace(learning_rate=found["learning_rate"])
        if has_folds:
            found |= self._conclude(tried[found["learning_rate"]] if tried else self._trial(job.options))
        self._restart(np.ones(len(job.training or ()), bool))
        return dict(self.everyone.broadcast(found))

    def _remember_start(self, has_trials: bool) -> None:
        job, weights, finished = self.job, self.session.weights(), self.folder / FINISHED_FOLDS
        self._weights = {name: tensor.clone() for name, tensor in weights.items()} if has_trials else weights
        self._state = self.session.optimizer_state() if has_trials else None
        if self._state:  # A fresh optimizer holds only zeros, so its shapes are enough.
            shapes = self.everyone.broadcast({name: list(tensor.shape) for name, tensor in self._state.tensors.items()})
            self._state.tensors = {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}
        self._head = None
        with job.world.starting.refusing_together():
            if self.everyone.leads and self._plan and job.starts_from_data:
                self._head = HeadStart(job, self._weights, self._by_example(self._plan.quarters()))
            if self.everyone.leads and finished.is_file():
                self._finished = load_tensors(finished)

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

    def _trial(self, options: Options) -> Results:
        job, plan, table, rate = self.job, self._plan, self.job.table, f"at a rate of {options.optim.learning_rate:g}"
        assert job.training is not None
        if plan is None:
            self._restart(np.ones(len(job.training), bool))
            self._train(options, job.training, f"A trial {rate}")
            return validate(job, self.session)
        assert table is not None and isinstance(job.task, TableTask)
        if not plan.is_whole:
            log.info("Rows that a trial has not learned will calibrate the probabilities. --calibrate false skips it.")
        folds, title = plan.held_rows(), "Fold {} of {} " + rate if plan.is_whole else "Trial {} of {}"
        parts = [self._fold(options, is_held, title.format(at, len(folds))) for at, is_held in enumerate(folds, 1)]
        rows = np.concatenate([np.flatnonzero(is_held) for is_held in folds])
        held = dataclasses.replace(table, rows=table.rows[np.sort(rows)])
        outputs = np.concatenate([part[0] for part in parts])[rows.argsort()]
        if not plan.is_whole:
            return Results({}, calibration=job.task.calibration(held, outputs))
        loss, labels = np.sum([part[1] for part in parts], 0)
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

    def _conclude(self, results: Results) -> dict[str, Any]:
        assert self._plan is not None
        calibration = results.calibration if self._plan.can_calibrate else None
        for name in () if calibration else ("answer_threshold", "answered"):  # which the model then does not get
            results.scores.pop(name, None)
        found = {"calibration": dataclasses.asdict(calibration)} if calibration else {}
        if not self._plan.is_whole:
            return found
        log.info(f"Cross-validation in {self._plan.count} folds: {describe_scores(results.scores)}")
        if self.everyone.leads:
            write_suspects(self.folder, results)
            if not self.job.evaluation:
                write_results(self.folder, self.job, results)
        return found | {"folds": self._plan.count, "scores": results.scores}


def _warn_of_learned_rows(job: Job) -> None:
    scored = job.task.texts_of(job.evaluation.whole) if job.evaluation and job.learned else []
    if count := sum(fingerprint(texts) in job.learned for texts in scored):
        log.warning(f"The starting model has learned {count:,} of the validation texts, which flatters the scores.")


class _Outputs(RowScorer):
    """It leaves the judging until all folds have theirs."""

    def finish(self, stats: dict[str, LossStats]) -> Results:
        return Results({"loss": stats["label"]})


def _numbers(scores: dict[str, Any]) -> dict[str, Any]:
    return {name: score for name, score in scores.items() if isinstance(score, float) or name == "intervals"}
