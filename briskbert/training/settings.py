"""From a run's options to its task, its plan and its reports. serve/load.py has those that answering needs too."""

import logging
from pathlib import Path
from typing import Any

from briskbert.backends.training import RunSpec
from briskbert.base.rounding import divide_up
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.options import Options
from briskbert.data.plan import Plan
from briskbert.model.weights import Weights
from briskbert.optim.groups import tensor_settings
from briskbert.optim.rules import TensorSettings
from briskbert.report.console import Console, LineSettings
from briskbert.report.wandb import WandB
from briskbert.serve.load import data_spec, embedding_of, runtime_of
from briskbert.spec.model import ModelSpec
from briskbert.tasks import TASKS
from briskbert.tasks.task import Task
from briskbert.training.compat2020 import scaled_by_stage, tables_on_host
from briskbert.training.recipe import has_pooling_layer

log = logging.getLogger(__name__)


def task_of(options: Options, known_labels: tuple[str, ...] = (), checkpoint: Checkpoint | None = None) -> Task:
    return TASKS[options.run.task](data_spec(options), known_labels, embedding_of(options, checkpoint))


def trained_tensors(options: Options, spec: ModelSpec) -> dict[str, TensorSettings]:
    pooling = spec.num_layers - 1 if has_pooling_layer(options, spec) else -1
    frozen = [*tables_on_host(options), *(name for name, tensor in spec.tensors.items() if tensor.layer == pooling)]
    trained = tensor_settings(spec, options.optim, options.fine_tuning, frozen)
    return scaled_by_stage(trained, options, spec)


def run_spec_from(options: Options, spec: ModelSpec, weights: Weights, **fields: Any) -> RunSpec:
    return RunSpec(runtime_of(options), runtime_of(options.scoring), spec, weights, **fields)


def training_plan(options: Options, examples: int) -> Plan:
    run, step_size = options.run, options.update_size * options.run.batches_per_step
    whole, remainder = divmod(examples, step_size)
    keep = options.data.no_drop_remainder or not whole
    if remainder and not options.data.no_drop_remainder:
        log.warning(
            f"A step takes {step_size:,} examples but there are {examples:,}, so an epoch is one smaller step."
            if keep
            else f"Each epoch leaves out the last {remainder:,} of {examples:,} examples; "
            "--no-drop-remainder keeps them."
        )
    per_epoch = whole + 1 if remainder and keep else whole
    steps = run.training_steps or run.epochs * per_epoch
    return Plan(examples, options.update_size, run.batches_per_step, per_epoch, steps, run.seed, options.data.shuffle)


def inference_plan(options: Options, examples: int, passes: int = 1) -> Plan:
    """Every example, in order."""
    per_epoch = divide_up(examples, options.update_size * options.run.batches_per_step)
    return Plan(examples, options.update_size, options.run.batches_per_step, per_epoch, passes * per_epoch)


def console_of(options: Options, plan: Plan, first_step: int = 0) -> Console:
    every = options.report.steps_per_log
    averaged = options.report.aggregate_metrics_over_steps or (plan.steps_per_epoch if options.is_2020 else every)
    lines = LineSettings(
        options.trains,
        every,
        averaged,
        shows_perplexity=options.run.inference_lm_perplexity,
        has_fixed_columns=options.is_2020,
        logs_last_step=not options.is_2020,
    )
    return Console(lines, plan, first_step)


def wandb_of(options: Options, folder: Path, identity: str) -> WandB:
    return WandB(options.report, options.values(), folder, identity, options.checkpoint.resume)
