"""A training run around its loop: when it validates, saves and stops."""

import dataclasses
import logging
import signal
from collections.abc import Sequence
from contextlib import closing, nullcontext
from datetime import datetime
from pathlib import Path
from typing import Any

from briskbert.backends.training import TrainingSession
from briskbert.base.errors import InputError, RunError
from briskbert.base.files import user_path, write_text
from briskbert.base.process import handling_signals
from briskbert.base.timeline import begin_activity
from briskbert.config.declare import Scope
from briskbert.data.plan import Plan
from briskbert.optim.schedules import Schedules
from briskbert.parallel.local import STOP_SIGNALS
from briskbert.report.history import JsonLines
from briskbert.report.profile import Profile
from briskbert.report.report import Report, Reports, StepRecord
from briskbert.report.summary import Speed
from briskbert.report.tensorboard import TensorBoard
from briskbert.tasks.calibration import Calibration
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.task import Results
from briskbert.training.change import change_figures, score_the_start
from briskbert.training.compat2020 import periodic_onnx_names, tensor_tags
from briskbert.training.findings import report_findings
from briskbert.training.inference import check_outputs, validate
from briskbert.training.loop import TrainingLoop
from briskbert.training.model_card import model_card
from briskbert.training.rehearsal import Rehearsal
from briskbert.training.resume import first_fingerprint
from briskbert.training.run_dir import FINISHED_FOLDS
from briskbert.training.saver import Progress, Saver, write_config, write_results
from briskbert.training.settings import console_of, wandb_of
from briskbert.training.setup import Job

log = logging.getLogger(__name__)


class Training:
    def __init__(
        self,
        job: Job,
        plan: Plan,
        session: TrainingSession,
        folder: Path,
        resumed_step: int | None,
        rates: Sequence[float] = (),
    ) -> None:
        """It runs any trials, which pick the best of the `rates`."""
        before = score_the_start(job, session) if resumed_step is None and plan.steps else {}
        rehearsal = Rehearsal(job, session, folder, rates).run() if resumed_step is None else {}
        self.job, self.options, self.session, self.folder = job, job.options, session, folder
        self.saver = Saver(job, session, folder)
        self.progress = (
            self._fresh(plan, rehearsal, before) if resumed_step is None else self.saver.resume(resumed_step, plan)
        )
        rehearsed = self.progress.rehearsal.get("calibration")
        self._rehearsed = Calibration(**rehearsed) if rehearsed else None
        if isinstance(job.task, TableTask):
            job.task = dataclasses.replace(job.task, rehearsed=self._rehearsed)
        self.plan = dataclasses.replace(plan, dropout_seed=self.progress.dropout_seed)
        self.schedules = Schedules(job.options.optim, plan.steps, plan.steps_per_epoch, self.progress.warmup_steps)
        if self.schedules.stable_steps is not None:
            self.progress.warmup_steps = self.schedules.warmup
        with job.world.everyone.refusing_together():
            if job.world.leads:
                self.saver.store.refuse_foreign(range(self.progress.step, plan.steps + 1))
        self.report: Report = Report()
        self._model_step: int | None = None
        self._signal, self._stopped = 0, False  # The signal is the first that asked this process to stop.
        self._validated: tuple[int, Results] | None = None

    def _fresh(self, plan: Plan, rehearsal: dict[str, Any], before: dict[str, Any]) -> Progress:
        return Progress(
            step=min(plan.steps, self.options.run.continue_training_from_epoch * plan.steps_per_epoch),
            planned_steps=plan.steps,
            tensorboard=self._tensorboard_name(),
            recipe=first_fingerprint(self.job, self.session.description["dtype"]),
            rehearsal=rehearsal,
            before=before,
        )

    def _tensorboard_name(self) -> str:
        """A run that was killed before its first checkpoint goes on under the same name."""
        record = self.folder / ".tensorboard"
        if not self.job.world.leads:
            return ""
        if not record.exists():
            write_text(record, f"{self.folder.resolve().name}.{datetime.now().isoformat()}")
        return Path(record.read_text("utf-8")).name

    def run(self) -> dict[str, Any]:
        """Train, and give the figures for summary.json."""
        job, plan, progress = self.job, self.plan, self.progress
        in_steps = f" in {plan.steps:,} steps" if plan.updates_per_step > 1 else ""
        log.info(
            f"Training for {plan.updates_before(plan.steps):,} updates of {min(plan.update_size, plan.examples):,} "
            f"examples{in_steps}: {plan.passes:,.2f} passes over {plan.examples:,} examples. "
            f"The run folder is {self.folder}."
        )
        speed = Speed()
        profiles = self.options.report.profile and job.world.leads and Scope.PYTORCH_TRAINING in self.session.scopes
        profile = Profile(job.spec, self.session.description["device"] == "cuda") if profiles else None
        self.report = Reports([*self._destinations(), speed, profile or Report()])
        under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        stopping = handling_signals(set(STOP_SIGNALS) - ({signal.SIGHUP} if under_nohup else set()), self._ask_to_stop)
        with closing(self.report):
            with profile.timeline.recording() if profile else nullcontext(), stopping:
                finished, results = self._train()
            figures = {"steps": progress.step, "steps_per_epoch": plan.steps_per_epoch, **speed.figures()}
            figures |= {"train_seconds": progress.train_seconds, "finished": finished}
            figures |= {} if self._model_step is None else {"model_step": self._model_step}
            figures |= {} if progress.best_step is None else {"best_step": progress.best_step}
            figures |= {"profile": profile.finish(self.folder / "trace.json")} if profile else {}
            figures["scores"] = results.scores if results else {"examples": 0}
            figures |= report_findings(job, progress.rehearsal, results) if finished else {}
            figures |= change_figures(progress.before, results)
            has_model = finished and not self.options.checkpoint.no_model_save
            self.report.finished(figures, self.folder / "model" if has_model else None)
        return figures

    def _ask_to_stop(self, number: int) -> None:
        """Launchers repeat SIGTERM, and a closing terminal SIGHUP, so only a pair with a Ctrl-C in it stops at once."""
        if not self._signal:
            self._signal = number
            if self.options.checkpoint.no_model_save:
                log.warning("Stopping after this step. Another Ctrl-C stops at once.")
            else:
                log.warning("Stopping after this step, with a checkpoint. Another Ctrl-C stops at once, without one.")
        elif signal.SIGINT in (number, self._signal) and number != signal.SIGHUP:
            raise KeyboardInterrupt

    def _train(self) -> tuple[bool, Results | None]:
        """Whether it came to its end, and its scores."""
        job, plan, progress = self.job, self.plan, self.progress
        assert job.training is not None
        if self.saver.saved_step is None:
            self.saver.save_as_in_2020(progress.step, ["model_0.onnx"])
        if not self._out_of_patience():
            loop = TrainingLoop(self.session, job.loss_spec, job.training, plan, self.schedules, self.report)
            loop.run(progress.step, self._after_step)
            if not self._stopped:  # Early stopping may have ended it.
                loop.check_learning()
        return (False, None) if self._stopped and progress.step < plan.steps else (True, self._finish())

    def _destinations(self) -> list[Report]:
        if not self.job.world.leads:
            return []
        log_dir, step = self.options.report.log_dir, self.progress.step
        try:
            board = TensorBoard(user_path(log_dir) / self.progress.tensorboard, tensor_tags(self.job.spec), step)
        except OSError as error:
            raise InputError(f"{log_dir}: cannot write there ({error.strerror}). Choose another --log-dir.") from None
        remote = [wandb_of(self.options, self.folder, self.progress.tensorboard)] if self.options.report.wandb else []
        write_config(self.folder, self.options)
        return [board, JsonLines(self.folder, step), console_of(self.options, self.plan, step), *remote]

    def _after_step(self, record: StepRecord) -> bool:
        progress, saving, validation = self.progress, self.options.checkpoint, self.options.validation
        progress.step = record.step + 1
        progress.train_seconds += record.seconds
        epoch = self.plan.steps_per_epoch

        def every(steps: int) -> bool:
            return steps > 0 and progress.step % steps == 0

        due = every(saving.steps_per_save) or every(saving.epochs_per_save * epoch)
        interval = validation.steps_per_validation or (epoch if validation.early_stopping else 0)
        if self.job.evaluation and (every(interval) or (due and progress.step == self.plan.steps)):
            self._validate()
        if self.options.report.wandb and every(self.options.report.wandb_param_steps):
            self.report.weights(progress.step, self.session.weights())
        self._stopped = any(self.job.world.everyone.all_reduce_counts([self._signal > 0]))
        if due or self._stopped or progress.step in (progress.best_step, self.schedules.stable_steps):
            self._save()
        if self.session.has_lost_state() and not saving.no_load_optim and progress.step < self.plan.steps:
            self._save()
            saved = "" if saving.no_model_save else f" The weights are in {self.saver.store.path(progress.step)}."
            raise RunError(f"The optimizer's state is lost.{saved} Continue with --resume --no-load-optim.")
        self.saver.save_as_in_2020(progress.step, periodic_onnx_names(self.options, progress.step, epoch))
        if self._stopped:
            advice = f"To continue, add --run-dir {self.folder} --resume."
            outcome = "Nothing was saved, as --no-model-save asks." if saving.no_model_save else advice
            log.info(f"Stopped after step {progress.step:,}. {outcome}")
        return not self._stopped and not self._out_of_patience()

    def _out_of_patience(self) -> bool:
        patience = self.options.validation.early_stopping
        if not patience or self.progress.validations_since_best < patience:
            return False
        log.info(f"Stopping early: {patience} validations brought no better {self.job.task.best_score[0]}.")
        return True

    def _validate(self) -> Results:
        progress = self.progress
        if self._validated is None or self._validated[0] != progress.step:
            try:
                self._validated = progress.step, validate(self.job, self.session)
            except RunError:
                if self.session.has_lost_state():  # the host has the weights, which a failed device cannot give again
                    self._save()
                raise
            self.report.validation(progress.step, self._validated[1].scores)
            name, sign = self.job.task.best_score
            score = self.job.world.everyone.broadcast(self._validated[1].scores.get(name))  # so that all decide alike
            if score is not None and progress.validated_step != progress.step:
                progress.validated_step = progress.step
                progress.validations_since_best += 1
                if sign * score > (float("-inf") if progress.best_score is None else sign * progress.best_score):
                    progress.best_step, progress.best_score, progress.validations_since_best = progress.step, score, 0
        return self._validated[1]

    def _save(self) -> None:
        results = self._validated[1] if self._validated and self._validated[0] == self.progress.step else None
        if results is None and self.progress.step == self.plan.steps:
            results = Results({}, calibration=self._rehearsed)
        self.saver.save(self.progress, results, self.report, self.schedules.stable_steps)

    def _finish(self) -> Results | None:
        results = self._validate() if self.job.evaluation else None
        if results is None and not self.options.checkpoint.no_model_save:
            check_outputs(self.job, self.session)
        self._save()
        step, best = self.progress.step, self.progress.best_step
        kept = step
        if self.options.validation.keep_best and best is not None and best != step and self.saver.return_to(best):
            kept, results = best, validate(self.job, self.session)
        self._model_step = kept
        is_validated, rehearsal = results is not None, self.progress.rehearsal
        if rehearsal and results is None:
            results = Results(dict(rehearsal.get("scores", {"examples": 0})), calibration=self._rehearsed)
        card = model_card(self.job, self.plan, kept, results, self.progress.recipe)
        self.saver.save_final_model(step, results, card)
        begin_activity("other")
        if self.job.world.leads and rehearsal:
            (self.folder / FINISHED_FOLDS).unlink(missing_ok=True)
        if results and is_validated and self.job.world.leads:
            write_results(self.folder, self.job, results)
        elif not (
            is_validated or "scores" in rehearsal or self.options.random_data or self.options.validation.no_validation
        ):
            other_way = ", and --validation-split holds rows out" if Scope.LABELLED in self.job.task.scopes else ""
            other_way += ". --folds 5 scores every row" if Scope.FOLDS in self.job.scopes else ""
            log.info(f"The model was not scored. --validation-files names data to score it on{other_way}.")
        return results
