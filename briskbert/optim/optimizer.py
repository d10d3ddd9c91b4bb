"""Applies an update to fp32 weights: clipping, each tensor's own rule, and the loss scale of fp16."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adam import adam

from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.optim.rules import ADAM, ADAMW, RULES, TensorStep

Group = dict[str, Any]
_GROWTH_INTERVAL = 2000
_LEAST, _MOST = 2.0**-16, 2.0**32  # below 1, for a loss that is a sum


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
    """A group holds one tensor, or none if another replica keeps its state; with its `name`, `index`, `settings`
    and any touched `rows`.

    That is all that ZeroRedundancyOptimizer needs, and torch.optim.Optimizer would add seconds of imports to the start.
    """

    def __init__(self, param_groups: list[Group], ops: Ops, options: OptimizerOptions) -> None:
        self.param_groups, self.ops, self.options = param_groups, ops, options
        self.held = [(group, weight) for group in param_groups for weight in group["params"]]
        self.state = {
            group["name"]: {
                slot: group["rows"].zeros(kind) if group["rows"] else torch.zeros_like(weight, dtype=kind)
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
                rate, factor = update.learning_rate * settings.rate_scale, factors[group["index"]]
                tensors = weight, weight.grad, self.state[name]
                step = TensorStep(name, settings, *tensors, update.number, rate, factor, group["rows"])
                settings.rule.step(self.ops, step, self.options)
            else:
                weight.grad.zero_()


class FusedAdam(Optimizer):
    """Adam and AdamW for GPUs: a few launches of PyTorch's fused kernel, with no value read back by the host."""

    @staticmethod
    def serves(options: OptimizerOptions) -> bool:
        return RULES[options.optimizer] in (ADAM, ADAMW) and set(ADAM.slots(options).values()) == {torch.float32}

    @torch.no_grad()
    def step(self, update: Update) -> None:
        options, factors = self.options, update.factors.float()
        alike: defaultdict[tuple[float, float], list[tuple[Tensor, ...]]] = defaultdict(list)
        for group, weight in self.held:
            state, settings = self.state[group["name"]], group["settings"]
            if options.clip_value:
                weight.grad.mul_(factors[group["index"]])
            alike[settings.rate_scale, settings.weight_decay].append((weight, weight.grad, state["m"], state["v"]))
        for (rate_scale, decay), tensors in alike.items():
            weights, gradients, firsts, seconds = map(list, zip(*tensors, strict=True))
            adam(
                weights,
                gradients,
                firsts,
                seconds,
                [],
                list(factors.new_full((len(weights),), update.number - 1)),
                fused=True,
                grad_scale=None if options.clip_value else 1 / factors[0],  # without it, all factors are equal
                found_inf=(~update.finite).float(),
                decoupled_weight_decay=RULES[options.optimizer] == ADAMW,
                amsgrad=False,
                beta1=options.beta1,
                beta2=options.beta2,
                lr=update.learning_rate * rate_scale,
                weight_decay=decay,
                eps=options.adam_eps,
                maximize=False,
            )
            torch._foreach_zero_(gradients)
            increment_version(weights)  # which the fused kernel leaves undone


@dataclass
class LossScale:
    """Dynamic scaling for fp16 (Micikevicius et al., 2018): as high as the gradients bear, so that few underflow."""

    value: float = 2.0**16
    finite_in_a_row: int = 0

    def lower(self) -> bool:
        """After an overflow. False if no lower scale is left to try."""
        before, self.value, self.finite_in_a_row = self.value, max(_LEAST, self.value / 2), 0
        return self.value < before

    def confirm(self) -> None:
        self.finite_in_a_row = (self.finite_in_a_row + 1) % _GROWTH_INTERVAL
        if not self.finite_in_a_row:
            self.value = min(_MOST, 2 * self.value)
