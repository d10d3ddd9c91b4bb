"""Where a run stands, as its checkpoints record it, and whether a command may resume it."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from typing import Any

from briskbert.base.errors import InputError
from briskbert.config.declare import flag
from briskbert.config.options import OPTIONS
from briskbert.data.plan import Plan
from briskbert.job.setup import Job

log = logging.getLogger(__name__)

_DECISIVE_SECTIONS = ("model", "optim", "pretraining", "pipeline_scaling")
_DECISIVE_KEYS = (
    *("task", "seed", "batches_per_step", "sequence_length", "shuffle", "no_drop_remainder", "do_lower_case"),
    *("doc_stride", "max_query_length", "freeze", "head_lr_scale", "layerwise_lr_decay", "host_embedding"),
)
# These leave the result alone, but decide when the processes meet.
_SHARED_KEYS = (
    *("batch_size", "replication_factor", "pipeline_stages", "replicated_weight_sharding", "steps_per_validation"),
    *("early_stopping", "keep_best", "steps_per_save", "epochs_per_save", "no_model_save", "no_load_optim"),
    *("wandb", "wandb_param_steps"),
)
_PROBED_EXAMPLES = 64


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
    tensorboard: str = ""
    recipe: dict[str, Any] = field(default_factory=dict)


def recipe_of(job: Job) -> dict[str, Any]:
    """What decides a run's result, by the name that a message gives it."""
    assert job.training is not None
    keys = [key for key, option in OPTIONS.items() if option.section in _DECISIVE_SECTIONS or key in _DECISIVE_KEYS]
    recipe = {flag(key): job.options[key] for key in keys}
    recipe["the update size (batch size x accumulation x replicas)"] = job.options.update_size
    recipe["the number of training examples"] = count = len(job.training)
    # By content, so that the files may move.
    probes = (job.training.example(index, 0) for index in range(0, count, -(-count // _PROBED_EXAMPLES)))
    content = [(probe.ids.tolist(), [labels.tolist() for labels in probe.labels.values()]) for probe in probes]
    recipe["the digest of the training data"] = hashlib.sha256(repr(content).encode()).hexdigest()[:12]
    return dict(json.loads(json.dumps(recipe)))


def check_same_run(job: Job, plan: Plan | None) -> None:
    """Each machine reads its own copy of the options and the data."""
    own = recipe_of(job) if job.training else {}
    own |= {"the number of steps": plan and plan.steps, "the number of examples to score": len(job.evaluation or ())}
    own |= {flag(key): job.options[key] for key in _SHARED_KEYS}
    leaders = job.world.starting.leaders(own)
    with job.world.starting.refusing_together():
        for name, value in leaders.items():
            if own.get(name) != value:
                raise InputError(
                    f"{name} is {own.get(name)} here and {value} in process 0. "
                    "Give every machine the same options and files."
                )


def check_resumable(progress: Progress, job: Job, planned_steps: int, place: str) -> None:
    recipe = recipe_of(job)
    changed = [name for name, value in progress.recipe.items() if recipe.get(name, value) != value]
    optimizers = {flag(key) for key, option in OPTIONS.items() if option.section == "optim"}
    if job.options.checkpoint.no_load_optim:
        changed = [name for name in changed if name not in optimizers]
    if changed:
        differences = "; ".join(f"{name} was {progress.recipe[name]} and is now {recipe[name]}" for name in changed[:3])
        other_way = "add --no-load-optim" if optimizers >= set(changed) else "start a new run from it with --init-from"
        raise InputError(
            f"{place}: {differences}, which would change the result. Resume with the run's own options, or {other_way}."
        )
    if planned_steps != progress.planned_steps:
        log.warning(
            f"The run was {progress.planned_steps:,} steps long and is now {planned_steps:,} (--training-steps, "
            "--epochs). A warm-up or decay follows the new length."
        )
