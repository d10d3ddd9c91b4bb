"""AdamW, Adam with L2, LAMB and PopART's SGD, over fp32 weights. The arithmetic is in `ops`."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from briskbert.base.randomness import random_key
from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.ops.settings import AdamStep, SgdStep

Group = dict[str, Any]


def clip_factors(squared_norms: Tensor, options: OptimizerOptions) -> Tensor:
    """[tensors]: what each gradient is multiplied by, to clip it alone and then all of them together."""
    norms = squared_norms.sqrt()
    factors = (options.clip_value / norms).clamp(max=1) if options.clip_value else torch.ones_like(norms)
    if options.max_grad_norm:
        factors = factors * (options.max_grad_norm / ((norms * factors).norm() + 1e-6)).clamp(max=1)
    return factors


def slot_types(options: OptimizerOptions) -> dict[str, torch.dtype]:
    """The state kept for each weight. 16 bits are always bf16: fp16 cannot hold a squared gradient."""
    if options.optimizer == "SGD":
        return {"velocity": torch.float32}
    chosen = {"m": options.m_dtype, "v": options.v_dtype}
    return {slot: torch.float32 if name == "FLOAT" else torch.bfloat16 for slot, name in chosen.items()}


@dataclass(frozen=True)
class Update:
    number: int  # from 1, among those applied
    learning_rate: float
    factors: Tensor  # [tensors], which clip each gradient and undo the loss scale
    finite: Tensor  # if false, the weights and the state stay as they are


class Optimizer:
    """A group holds one tensor, or none if another replica keeps its state; with its `name`, `index` and `settings`.

    That is all that ZeroRedundancyOptimizer needs, and torch.optim.Optimizer would add seconds of imports to the start.
    A step zeroes the gradients, while they are in the cache.
    """

    def __init__(self, param_groups: list[Group], ops: Ops, options: OptimizerOptions) -> None:
        self.param_groups, self.ops, self.options = param_groups, ops, options
        self.held = [(group, weight) for group in param_groups for weight in group["params"]]
        self.state = {
            group["name"]: {slot: torch.zeros_like(weight, dtype=kind) for slot, kind in slot_types(options).items()}
            for group, weight in self.held
        }

    @torch.no_grad()
    def step(self, update: Update) -> None:
        finite, factors = bool(update.finite), update.factors.tolist()
        for group, weight in self.held:
            state, settings = self.state[group["name"]], group["settings"]
            rate, factor = update.learning_rate * settings.rate_scale, factors[group["index"]]
            if not finite:
                weight.grad.zero_()
            elif self.options.optimizer == "SGD":
                step = SgdStep(rate, factor, settings.momentum, settings.dampening, settings.weight_decay)
                self.ops.sgd_step(weight, weight.grad, state["velocity"], step)
            else:
                adam = self._adam(group, update.number, rate, factor)
                self.ops.adam_step(weight, weight.grad, state["m"], state["v"], adam)

    def _adam(self, group: Group, update: int, rate: float, factor: float) -> AdamStep:
        options, settings = self.options, group["settings"]
        coupled = options.optimizer == "ADAM"
        return AdamStep(
            rate=rate,
            grad_scale=factor,
            beta1=options.beta1,
            beta2=options.beta2,
            eps=options.adam_eps,
            l2=settings.weight_decay if coupled else 0.0,
            decay=0.0 if coupled else settings.weight_decay,
            correction1=1 - options.beta1**update,
            correction2=1 - options.beta2**update,
            max_weight_norm=settings.max_weight_norm,
            key=random_key(update, zlib.crc32(group["name"].encode())) >> 34,
        )
