"""A training run around its loop: resuming, validation, saving and the final model."""

import dataclasses
import logging
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Any

from briskbert.backends.session import OptimizerState, TrainingSession
from briskbert.base.errors import InputError, RunError
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.store import Store
from briskbert.data.plan import Plan
from briskbert.job.folder import write_config, write_final_model, write_model, write_onnx, write_results
from briskbert.job.inference import validate
from briskbert.job.progress import Progress, check_resumable, recipe_of
from briskbert.job.setup import Job
from briskbert.job.signals import StopRequest
from briskbert.loops.train import TrainingLoop
from briskbert.model.weights import Weights
from briskbert.optim.schedules import Schedules
from briskbert.report.console import Console
from briskbert.report.json_lines import JsonLines
from briskbert.report.report import Report, Reports, StepRecord
from briskbert.report.summary import Speed
from briskbert.report.tensorboard import TensorBoard
from briskbert.tasks.task import Results

log = logging.getLogger(__name__)


class Training:
    def __init__(self, job: Job, plan: Plan, session: TrainingSession, folder: Path, resumed_step: int | None) -> None:
        assert job.training is not None
        self.job, self.options, self.session, self.folder, self.dataset = (
            job,
            job.options,
            session,
            folder,
            job.training,
        )
        self.plan = plan
        self.store = Store(folder)
        self.progress = self._fresh() if resumed_step is None else self._resumed(resumed_step)
        self.report: Report = Report()
        self._stop = StopRequest()
        self._saved_step = resumed_step
        self._validated: tuple[int, Results] | None = None

    def _fresh(self) -> Progress:
        name = f"{self.folder.resolve().name}.{datetime.now().isoformat()}"
        return Progress(
            step=min(self.plan.steps, self.options.run.continue_training_from_epoch * self.plan.steps_per_epoch),
            planned_steps=self.plan.steps,
            tensorboard=name,
            recipe=recipe_of(self.job),
        )

    def _resumed(self, step: int) -> Progress:
        progress = Progress(**self.store.state(step))
        check_resumable(progress, recipe_of(self.job), self.plan.steps, str(self.store.path(step)))
        self.session.restore(state=OptimizerState(self.store.optimizer(step), progress.updates))
        log.info(f"Resuming after step {step:,}, from {self.store.path(step)}.")
        return dataclasses.replace(progress, planned_steps=self.plan.steps)

    def run(self) -> dict[str, Any]:
        """Train, and give the figures for summary.json."""
        plan, progress = self.plan, self.progress
        log.info(
            f"Training for {plan.updates_before(plan.steps):,} updates of {min(plan.update_size, plan.examples):,} "
            "examples"
            + f" in {plan.steps:,} steps" * (plan.updates_per_step > 1)
            + f": {plan.passes:,.2f} passes over {plan.examples:,} examples. The run folder is {self.folder}."
        )
        speed = Speed()
        self.report = Reports(
            [
                self._tensorboard(),
                JsonLines(self.folder, progress.step),
                Console(self.options, plan, progress.step),
                speed,
            ]
        )
        write_config(self.folder, self.options)
        if self._saved_step is None:
            self._save_as_in_2020("0")
        with closing(self.report):
            schedules = Schedules(self.options.optim, plan.steps, plan.steps_per_epoch)
            with self._stop:
                if not self._out_of_patience():
                    TrainingLoop(self.session, self.job.task, self.dataset, plan, schedules, self.report).run(
                        progress.step, self._after_step
                    )
            results = None if self._stop.received and progress.step < plan.steps else self._finish()
        figures = {"steps": progress.step, "steps_per_epoch": plan.steps_per_epoch, **speed.figures()}
        figures["train_seconds"] = progress.train_seconds
        best = {} if progress.best_step is None else {"best_step": progress.best_step}
        return figures | best | {"scores": results.scores if results else {"examples": 0}}

    def _tensorboard(self) -> Report:
        try:
            return TensorBoard(
                Path(self.options.report.log_dir).expanduser() / self.progress.tensorboard, self.progress.step
            )
        except OSError as error:
            raise InputError(
                f"{self.options.report.log_dir}: cannot write there ({error.strerror}). Choose another --log-dir."
            ) from None

    def _after_step(self, record: StepRecord) -> bool:
        progress, saving, validation = self.progress, self.options.checkpoint, self.options.validation
        progress.step = record.step + 1
        progress.train_seconds += record.seconds

        def every(steps: int) -> bool:
            return steps > 0 and progress.step % steps == 0

        if self.job.evaluation and every(
            validation.steps_per_validation or self.plan.steps_per_epoch * bool(validation.early_stopping)
        ):
            self._validate()
        stopping = self._stop.received is not None
        due = every(saving.steps_per_save) or every(saving.epochs_per_save * self.plan.steps_per_epoch)
        if due or stopping or progress.best_step == progress.step:
            self._save()
        epochs = progress.step // self.plan.steps_per_epoch
        if every(saving.steps_per_save):
            self._save_as_in_2020(f"{record.step // self.plan.steps_per_epoch}:{progress.step}")
        if every(saving.epochs_per_save * self.plan.steps_per_epoch):
            self._save_as_in_2020(str(epochs))
        if stopping:
            log.info(f"Stopped after step {progress.step:,}. To continue, add --run-dir {self.folder} --resume.")
        return not stopping and not self._out_of_patience()

    def _out_of_patience(self) -> bool:
        patience = self.options.validation.early_stopping
        if not patience or self.progress.validations_since_best < patience:
            return False
        log.info(f"Stopping early: {patience} validations brought no better {self.job.task.best_score[0]}.")
        return True

    def _validate(self) -> Results:
        progress = self.progress
        if self._validated is None or self._validated[0] != progress.step:
            self._validated = progress.step, validate(self.job, self.session)
            scores = self._validated[1].scores
            self.report.validation(progress.step, scores)
            name, sign = self.job.task.best_score
            if scores.get(name) is not None and progress.step != self._saved_step:
                progress.validations_since_best += 1
                if sign * scores[name] > (float("-inf") if progress.best_score is None else sign * progress.best_score):
                    progress.best_step, progress.best_score, progress.validations_since_best = (
                        progress.step,
                        scores[name],
                        0,
                    )
        return self._validated[1]

    def _finite_weights(self) -> Weights:
        weights = self.session.weights()
        for name, tensor in weights.items():
            if not tensor.sum().isfinite():
                raise RunError(
                    f"Step {self.progress.step}: {name} has overflowed, so nothing is saved. Lower --learning-rate."
                )
        return weights

    def _save(self) -> None:
        progress = self.progress
        if self.options.checkpoint.no_model_save or self._saved_step == progress.step:
            return
        weights, state = self._finite_weights(), self.session.optimizer_state()
        progress.updates = state.updates
        results = self._validated[1] if self._validated and self._validated[0] == progress.step else None
        self.report.saved(progress.step, weights)  # first, so that no checkpoint is ahead of the reports on disk
        self.store.save(
            progress.step,
            lambda folder: write_model(folder, self.job, weights, results),
            state.tensors,
            dataclasses.asdict(progress),
        )
        if progress.best_step == progress.step:
            self.store.mark_best(progress.step)
        self.store.prune(self.options.checkpoint.keep_checkpoints, progress.step, progress.best_step)
        self._saved_step = progress.step
        log.info(f"Saved {self.store.path(progress.step)}.")

    def _save_as_in_2020(self, mark: str) -> None:
        """Scripts of that time look for these files."""
        if self.options.as_in_2020 and not self.options.checkpoint.no_model_save:
            write_onnx(self.folder / f"model_{mark}.onnx", self.job, self._finite_weights())

    def _finish(self) -> Results | None:
        results = self._validate() if self.job.evaluation else None
        self._save()
        best = self.progress.best_step
        if self.options.validation.keep_best and best is not None and best != self.progress.step:
            if self.options.checkpoint.no_model_save or self.store.damage(best):
                log.warning(
                    f"Step {best:,} scored best but has no whole checkpoint, so the run ends with its last weights."
                )
            else:
                log.info(f"Step {best:,} scored best, so the run ends with its weights.")
                self.session.restore(open_checkpoint(str(self.store.path(best))).weights)
                results = validate(self.job, self.session)
        if not self.options.checkpoint.no_model_save:
            write_final_model(self.folder, self.job, self._finite_weights(), results)
        if results:
            write_results(self.folder, self.job, results)
        elif not (self.options.random_data or self.options.validation.no_validation):
            log.info("The model was not scored. --validation-files names data to score it on.")
        return results
