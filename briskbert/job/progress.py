"""Where a run stands, as its checkpoints record it."""

from dataclasses import dataclass, field
from typing import Any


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
