"""The learning rate and the loss scale as functions of the step, counted from 0."""

import math
from dataclasses import dataclass

from briskbert.config.declare import Schedule
from briskbert.config.sections import OptimizerOptions


def held_value(entries: Schedule, step: int, steps_per_entry: int, default: float) -> float:
    """As in 2020: entry 0 applies at once, and a later one from the step after its own."""
    reached = [key for key in entries if key == 0 or key * steps_per_entry < step]
    return entries[max(reached)] if reached else default


@dataclass(frozen=True)
class Schedules:
    options: OptimizerOptions
    steps: int
    steps_per_epoch: int
    warmup_steps: int | None = None  # under wsd, those of the run as it was first planned

    @property
    def warmup(self) -> int:
        if self.warmup_steps is None or self.stable_steps is None:
            return round(self.options.lr_warmup * self.steps)
        return self.warmup_steps

    @property
    def stable_steps(self) -> int | None:
        """Under wsd, how many steps come before the decay. A longer run takes them at the same rates."""
        options = self.options
        if options.lr_schedule != "wsd" or options.lr_schedule_by_step or options.lr_schedule_by_epoch:
            return None
        return self.steps - round(options.lr_decay * self.steps)

    def learning_rate(self, step: int) -> float:
        options = self.options
        if options.lr_schedule_by_step or options.lr_schedule_by_epoch:
            return self._held(options.lr_schedule_by_step, options.lr_schedule_by_epoch, step, options.learning_rate)
        # No step has a rate of 0, which would waste it: the last warm-up step is at the peak, and so is the next.
        warmup, stable = self.warmup, self.stable_steps
        if step < warmup:
            return options.learning_rate * (step + 1) / warmup
        if stable is not None:  # Hägele et al., 2024
            return options.learning_rate * (1 - math.sqrt(max(0, step - stable) / max(1, self.steps - stable)))
        done = (step - warmup) / max(1, self.steps - warmup)
        decay = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return options.learning_rate * decay[options.lr_schedule]

    def loss_scale(self, step: int) -> float:
        options = self.options
        return self._held(options.ls_schedule_by_step, options.ls_schedule_by_epoch, step, options.loss_scaling)

    def _held(self, by_step: Schedule | None, by_epoch: Schedule | None, step: int, default: float) -> float:
        if by_step:
            return held_value(by_step, step, 1, default)
        return held_value(by_epoch or {}, step, self.steps_per_epoch, default)
