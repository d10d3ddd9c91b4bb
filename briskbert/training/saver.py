"""What a run saves: its checkpoints, its model and its predictions. Every process takes part, and the leader writes."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch

from briskbert.backends.training import OptimizerState, TrainingSession
from briskbert.base.errors import InputError, RunError
from briskbert.base.files import write_json, write_text
from briskbert.base.ownership import owned, write_owned_json
from briskbert.base.randomness import random_key
from briskbert.base.timeline import begin_activity
from briskbert.checkpoint import huggingface
from briskbert.checkpoint.checkpoint import Checkpoint, LoadedModel
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.store import OPTIMIZER_FILE, PLAIN_HEAD_FILE, Store
from briskbert.checkpoint.tensor_files import load_tensors, save_safetensors
from briskbert.config.options import Options
from briskbert.config.presets import FORMAT_VERSION
from briskbert.data.plan import Plan
from briskbert.model.weights import Weights, as_arrays, as_tensors
from briskbert.optim.schedules import Schedules
from briskbert.report.history import SCORED_ROWS
from briskbert.report.report import Report
from briskbert.serve.output.delimited import write_csv
from briskbert.tasks.calibration import CALIBRATED
from briskbert.tasks.classification.task import SUSPECT_FIELDS
from briskbert.tasks.ranking_scores import WORST_FIELDS, log_worst_queries
from briskbert.tasks.task import Results
from briskbert.training.compat2020 import write_onnx
from briskbert.training.resume import check_resume_compatible
from briskbert.training.run_dir import MISTAKES, SUSPECTS, WORST_QUERIES
from briskbert.training.setup import Job

log = logging.getLogger(__name__)


def write_config(folder: Path, options: Options) -> None:
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION} | options.values())


def model_of(job: Job, weights: Weights, results: Results | None = None) -> LoadedModel:
    """Calibrated as the results say, and with the options that later use of it needs."""
    stored = {"task": job.options.run.task} | job.task.stored_options() | (results.keep if results else {})
    arrays = as_arrays(weights)
    if results and results.calibration:
        stored |= job.task.calibrated_options(results.calibration)
        arrays |= results.calibration.head(arrays)
    stored = {key: value for key, value in stored.items() if value not in (None, ())}
    return LoadedModel(job.spec, arrays, job.tokenizer, stored, job.checkpoint.stated if job.checkpoint else {})


def open_step(folder: Path) -> Checkpoint:
    """A run's checkpoint, with the weights that training had."""
    checkpoint = open_checkpoint(str(folder))
    if (folder / PLAIN_HEAD_FILE).is_file():
        checkpoint.weights |= load_tensors(folder / PLAIN_HEAD_FILE)
    return checkpoint


def write_final_model(folder: Path, job: Job, weights: Weights, results: Results | None, card: str) -> None:
    model = model_of(job, weights, results)
    with owned(folder, "model") as scratch:
        huggingface.write(scratch, model)
        write_text(scratch / "README.md", card)
    if job.spec.is_original:
        write_onnx(folder / "model.onnx", model, job.options)
    if job.tokenizer is None and not job.options.random_data:
        log.warning("The model has no vocabulary, as the data was tokenised already. --vocab-file stores one with it.")
    if job.spec.no_cls_layer and job.spec.predicts_words:
        log.warning("transformers has no MLM head without its dense layer: it opens this model's encoder only.")


def write_results(folder: Path, job: Job, results: Results) -> None:
    target = job.task.results_folder(folder)
    for name, content in results.files.items():
        write_owned_json(target, name, content, "--run-dir" if target == folder else "--squad-results-dir")
    if results.files:
        log.info(f"The predictions are in {target / next(iter(results.files))}.")
    if results.mistakes is not None:
        with owned(folder, MISTAKES) as scratch:
            write_csv(scratch, results.mistakes, ["id", "text", "truth", "prediction", "probability"], MISTAKES)
        count = len(results.mistakes)
        these = {0: "There are no mistakes", 1: "The one mistake is"}.get(count, f"The {count:,} mistakes are")
        log.info(f"{these} in {folder / MISTAKES}.")
    if results.worst_queries is not None:
        with owned(folder, WORST_QUERIES) as scratch:
            write_csv(scratch, results.worst_queries, WORST_FIELDS, WORST_QUERIES)
        log_worst_queries(results.worst_queries, folder / WORST_QUERIES)
    if results.scored_rows is not None:
        write_owned_json(folder, SCORED_ROWS, {"format_version": 1, "rows": results.scored_rows})
    job.task.announce(results, target)


def write_suspects(folder: Path, results: Results) -> None:
    suspects = results.suspects()
    with owned(folder, SUSPECTS) as scratch:
        write_csv(scratch, suspects, ["id", "text", *SUSPECT_FIELDS, "place"], SUSPECTS)
    log.info(f"The rows whose labels may be wrong ({len(suspects):,}) are in {folder / SUSPECTS}.")


@dataclass
class Progress:
    step: int = 0  # steps done
    updates: int = 0  # applied, as the optimizer counts them
    loss_scale: dict[str, Any] | None = None  # if it is dynamic
    dropout_seed: int | None = None  # once --no-load-rng has replaced the run's seed
    train_seconds: float = 0.0
    validated_step: int | None = None
    best_step: int | None = None
    best_score: float | None = None
    validations_since_best: int = 0
    planned_steps: int = 0
    warmup_steps: int | None = None  # under --lr-schedule wsd, whose warm-up stays as it was first planned
    tensorboard: str = ""
    recipe: dict[str, Any] = field(default_factory=dict)
    rehearsal: dict[str, Any] = field(default_factory=dict)  # what the trial runs before it found
    before: dict[str, Any] = field(default_factory=dict)  # how the starting model scored


class Saver:
    def __init__(self, job: Job, session: TrainingSession, folder: Path) -> None:
        self.job, self.session, self.folder, self.everyone = job, session, folder, job.world.everyone
        self.options, self.store = job.options.checkpoint, Store(folder)
        self.saved_step: int | None = None
        self._saved_validation: int | None = None

    def resume(self, step: int, plan: Plan) -> Progress:
        """The session has the checkpoint's weights already."""
        everyone, place, planned_steps = self.everyone, self.store.path(step), plan.steps
        progress = self._progress_at(step)
        with everyone.refusing_together():
            if everyone.leads:  # the others are known to have what it has
                progress.recipe = check_resume_compatible(
                    progress.recipe, self.job, self.session.description["dtype"], place
                )
        before = Schedules(self.job.options.optim, progress.planned_steps, plan.steps_per_epoch)
        change = f"The run was {before.steps:,} steps long and is now {planned_steps:,}"
        if before.stable_steps is not None and planned_steps > before.steps:
            log.info(f"{change}. Its warm-up stays as it was, and its decay moves to the new end.")
            if step > before.stable_steps:
                progress = self._before_decay(progress, before.stable_steps)
                step, place = progress.step, self.store.path(progress.step)
        elif planned_steps != before.steps:
            log.warning(f"{change} (--training-steps, --epochs). A warm-up or decay follows the new length.")
        if not self.options.no_load_optim:
            tensors = everyone.broadcast_tensors(
                safetensors.torch.load_file(place / OPTIMIZER_FILE) if everyone.leads else {}
            )
            if not tensors:
                raise InputError(
                    f"{place}: it has weights, but no optimizer state. "
                    "Add --no-load-optim, or remove it to resume from the checkpoint before."
                )
            self.session.restore(state=OptimizerState(tensors, progress.updates, progress.loss_scale))
        if self.options.no_load_rng:
            progress.dropout_seed = random_key(progress.dropout_seed or self.job.options.run.seed, step)
        fresh = ", with a fresh optimizer" if self.options.no_load_optim else ""
        fresh += ", with new dropout" if self.options.no_load_rng else ""
        log.info(f"Resuming after step {step:,}, from {place}{fresh}.")
        self.saved_step, self._saved_validation = step, progress.validated_step
        if everyone.leads:
            self.store.point_to(step, progress.best_step)  # a kill may have come between a save and these
        return dataclasses.replace(progress, planned_steps=planned_steps)

    def _progress_at(self, step: int) -> Progress:
        return Progress(**self.everyone.broadcast(self.store.state(step) if self.everyone.leads else None))

    def _before_decay(self, progress: Progress, step: int) -> Progress:
        """Go back to the last step at the peak rate, as if the run had always been this long."""
        if not self._load_weights(step):
            log.warning(f"Step {step:,}, before the decay, has no whole checkpoint. The rate returns to its peak.")
            return progress
        earlier = dataclasses.replace(self._progress_at(step), recipe=progress.recipe)
        if self.everyone.leads:  # the newest first, so that after a kill the run comes back here
            self.store.discard(later for later in reversed(self.store.steps()) if later > step)
        log.info(f"Steps {step + 1:,} to {progress.step:,} were the decay, so they are taken again at the peak rate.")
        return earlier

    def _load_weights(self, step: int) -> bool:
        """Give the session those of a step, if it has a whole checkpoint."""
        everyone = self.everyone
        if everyone.broadcast(everyone.leads and self.store.damage(step)):
            return False
        weights = as_tensors(open_step(self.store.path(step)).weights) if everyone.leads else {}
        self.session.restore(everyone.broadcast_tensors(weights))
        return True

    def save(self, progress: Progress, results: Results | None, report: Report, spared: int | None) -> None:
        """A step is saved again if it has been validated since, as it may now be the best. `spared` is not pruned."""
        is_saved = (self.saved_step, self._saved_validation) == (progress.step, progress.validated_step)
        if self.options.no_model_save or is_saved:
            return
        begin_activity("saving")
        weights, state = self._finite_weights(progress.step), self.session.optimizer_state()
        progress.updates, progress.loss_scale = state.updates, state.loss_scale

        def write(folder: Path) -> None:
            huggingface.write(folder, model_of(self.job, weights, results))
            save_safetensors(state.tensors, folder / OPTIMIZER_FILE, safetensors.torch.save_file)  # which has bf16
            if results and results.calibration:
                save_safetensors(as_arrays({name: weights[name] for name in CALIBRATED}), folder / PLAIN_HEAD_FILE)

        if self.everyone.leads:
            report.saved(progress.step, weights)  # first, so that no checkpoint is ahead of the reports on disk
            self.store.save(progress.step, write, dataclasses.asdict(progress))
            self.store.point_to(progress.step, progress.best_step)
            if state.tensors or self.options.no_load_optim:  # or an older one would be the last that has any
                self.store.prune(self.options.keep_checkpoints, progress.step, progress.best_step, spared)
        self.saved_step, self._saved_validation = progress.step, progress.validated_step
        log.info(f"Saved {self.store.path(progress.step)}.")

    def save_as_in_2020(self, step: int, names: list[str]) -> None:
        """Scripts of that time look for these files."""
        if names and self.job.options.is_2020 and not self.options.no_model_save:
            begin_activity("saving")
            weights = self._finite_weights(step)
            for name in names if weights else ():
                write_onnx(self.folder / name, model_of(self.job, weights), self.job.options)

    def save_final_model(self, step: int, results: Results | None, card: str) -> None:
        begin_activity("saving")
        if not self.options.no_model_save and (weights := self._finite_weights(step)):
            write_final_model(self.folder, self.job, weights, results, card)

    def return_to(self, best: int) -> bool:
        """Give the session the weights of the best step, if it has a whole checkpoint."""
        if self.options.no_model_save or not self._load_weights(best):
            log.warning(
                f"Step {best:,} scored best but has no whole checkpoint, so the run ends with its last weights."
            )
            return False
        log.info(f"Step {best:,} scored best, so the run ends with its weights.")
        return True

    def _finite_weights(self, step: int) -> Weights:
        weights = self.session.weights()
        for name, tensor in weights.items():
            if not tensor.sum().isfinite():
                raise RunError(f"Step {step}: {name} has overflowed, so nothing is saved. Lower --learning-rate.")
        return weights
