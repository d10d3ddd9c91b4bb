"""Where a run stands, as its checkpoints record it, and whether a command may resume it."""

import hashlib
import json
import logging
from dataclasses import dataclass, field
from typing import Any

from briskbert.base.errors import InputError
from briskbert.config.declare import flag
from briskbert.config.options import OPTIONS
from briskbert.job.setup import Job

log = logging.getLogger(__name__)

_DECISIVE_SECTIONS = ("model", "optim", "pretraining", "pipeline_scaling")
_DECISIVE_KEYS = (
    *("task", "seed", "batches_per_step", "sequence_length", "shuffle", "no_drop_remainder", "do_lower_case"),
    *("doc_stride", "max_query_length", "freeze", "head_lr_scale", "layerwise_lr_decay", "host_embedding"),
)
_PROBED_EXAMPLES = 64


@dataclass
class Progress:
    step: int = 0  # steps done
    updates: int = 0  # applied, as the optimizer counts them
    train_seconds: float = 0.0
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


def check_resumable(progress: Progress, recipe: dict[str, Any], planned_steps: int, place: str) -> None:
    changed = [name for name, value in progress.recipe.items() if recipe.get(name, value) != value]
    if changed:
        name = changed[0]
        raise InputError(
            f"{place}: {name} was {progress.recipe[name]} and is now {recipe[name]}, which would change the result. "
            "Resume with the run's own options, or start a new run from it with --init-from."
        )
    if planned_steps != progress.planned_steps:
        log.warning(
            f"The run was {progress.planned_steps:,} steps long and is now {planned_steps:,} (--training-steps, "
            "--epochs). "
            "A warm-up or decay follows the new length."
        )
