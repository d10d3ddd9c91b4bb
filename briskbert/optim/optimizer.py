"""Applying an update to fp32 weights, each by its own rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.optim.rules.rule import TensorStep

Group = dict[str, Any]


def clip_factors(squared_norms: Tensor, options: OptimizerOptions) -> Tensor:
    """[tensors]: what each gradient is multiplied by, to clip it alone and then all of them together."""
    norms = squared_norms.sqrt()
    factors = (options.clip_value / norms).clamp(max=1) if options.clip_value else torch.ones_like(norms)
    if options.max_grad_norm:
        factors = factors * (options.max_grad_norm / ((norms * factors).norm() + 1e-6)).clamp(max=1)
    return factors


@dataclass(frozen=True)
class Update:
    number: int  # from 1, among those applied
    learning_rate: float
    factors: Tensor  # [tensors], which clip each gradient and undo the loss scale
    finite: Tensor  # if false, the weights and the state stay as they are


class Optimizer:
    """A group holds one tensor, or none if another replica keeps its state; with its `name`, `index` and `settings`.

    That is all that ZeroRedundancyOptimizer needs, and torch.optim.Optimizer would add seconds of imports to the start.
    """

    def __init__(self, param_groups: list[Group], ops: Ops, options: OptimizerOptions) -> None:
        self.param_groups, self.ops, self.options = param_groups, ops, options
        self.held = [(group, weight) for group in param_groups for weight in group["params"]]
        self.state = {
            group["name"]: {
                slot: torch.zeros_like(weight, dtype=kind)
                for slot, kind in group["settings"].rule.slots(options).items()
            }
            for group, weight in self.held
        }

    @torch.no_grad()
    def step(self, update: Update) -> None:
        finite, factors = bool(update.finite), update.factors.tolist()
        for group, weight in self.held:
            name, settings = group["name"], group["settings"]
            if finite:
                rate = update.learning_rate * settings.rate_scale
                step = TensorStep(name, settings, update.number, rate, factors[group["index"]])
                settings.rule.step(self.ops, weight, weight.grad, self.state[name], step, self.options)
            else:
                weight.grad.zero_()
