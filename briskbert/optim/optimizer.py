"""AdamW, Adam with L2, LAMB and PopART's SGD, over fp32 weights. The arithmetic is in `ops`."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from briskbert.base.randomness import random_key
from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.ops.settings import AdamStep, SgdStep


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


class Optimizer(torch.optim.Optimizer):
    """Each group is one tensor, with its `name` and `settings`; `lr`, `grad_scale` and `update` are set for each step.

    A step zeroes the gradients, while they are in the cache.
    """

    def __init__(self, params: Iterable[dict[str, Any]], ops: Ops, options: OptimizerOptions) -> None:
        super().__init__(params, {})
        self.ops, self.options = ops, options
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight] = {
                    slot: torch.zeros_like(weight, dtype=kind) for slot, kind in slot_types(options).items()
                }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if self.options.optimizer == "SGD":
                    self.ops.sgd_step(weight, weight.grad, state["velocity"], self._sgd(group))
                else:
                    self.ops.adam_step(weight, weight.grad, state["m"], state["v"], self._adam(group))

    def _sgd(self, group: dict[str, Any]) -> SgdStep:
        own = group["settings"]
        return SgdStep(group["lr"], group["grad_scale"], own.momentum, own.dampening, own.weight_decay)

    def _adam(self, group: dict[str, Any]) -> AdamStep:
        options, own, update = self.options, group["settings"], group["update"]
        coupled = options.optimizer == "ADAM"
        return AdamStep(
            rate=group["lr"],
            grad_scale=group["grad_scale"],
            beta1=options.beta1,
            beta2=options.beta2,
            eps=options.adam_eps,
            l2=own.weight_decay if coupled else 0.0,
            decay=0.0 if coupled else own.weight_decay,
            correction1=1 - options.beta1**update,
            correction2=1 - options.beta2**update,
            max_weight_norm=own.max_weight_norm,
            key=random_key(update, zlib.crc32(group["name"].encode())) >> 34,
        )
