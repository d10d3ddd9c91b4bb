"""The optimizers' rules. Each says what state it keeps for a tensor, and takes that tensor's step."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from briskbert.base.randomness import random_key
from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.ops.settings import AdamStep, SgdStep
from briskbert.optim.touched_rows import TouchedRows
from briskbert.spec.tensors import Role


@dataclass(frozen=True)
class TensorSettings:
    rule: "Rule"
    rate_scale: float
    weight_decay: float
    momentum: float  # SGD's
    dampening: float


@dataclass(frozen=True)
class TensorStep:
    name: str
    settings: TensorSettings
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]  # by slot
    number: int  # of the update, from 1
    rate: float
    grad_scale: float  # undoes the loss scale and applies the clipping
    rows: TouchedRows | None  # which then takes the step


class Rule(ABC):
    def for_role(self, role: Role) -> "Rule":
        """The rule that such a tensor gets in a run under this one."""
        return self

    def only_decays_unused(self, settings: TensorSettings) -> bool:
        """Whether a weight that has never had a gradient keeps its state at zero, and affects no other weight."""
        return False

    @abstractmethod
    def slots(self, options: OptimizerOptions) -> dict[str, torch.dtype]:
        """The state that is kept, each part of the tensor's shape."""

    @abstractmethod
    def step(self, ops: Ops, step: TensorStep, options: OptimizerOptions) -> None:
        """Updates the weight and its state, and zeroes its gradient while that is in the cache."""


@dataclass(frozen=True)
class Adam(Rule):
    """Adam with weight decay in the gradient, AdamW, and LAMB."""

    decoupled: bool  # whether the weight decay joins the update, and not the gradient
    trust_ratio: bool = False

    def for_role(self, role: Role) -> Rule:
        """As in Google's LAMB, biases and norms skip the trust ratio: a bias that starts at 0 could hardly grow."""
        return self if role in (Role.TABLE, Role.MATRIX) else Adam(self.decoupled)

    def only_decays_unused(self, settings: TensorSettings) -> bool:
        return not self.trust_ratio and (self.decoupled or not settings.weight_decay)

    def slots(self, options: OptimizerOptions) -> dict[str, torch.dtype]:
        """16 bits are always bf16: fp16 cannot hold a squared gradient."""
        chosen = {"m": options.m_dtype, "v": options.v_dtype}
        return {slot: torch.float32 if name == "FLOAT" else torch.bfloat16 for slot, name in chosen.items()}

    def step(self, ops: Ops, step: TensorStep, options: OptimizerOptions) -> None:
        decay = step.settings.weight_decay
        values = AdamStep(
            rate=step.rate,
            grad_scale=step.grad_scale,
            beta1=options.beta1,
            beta2=options.beta2,
            eps=options.adam_eps,
            l2=0.0 if self.decoupled else decay,
            decay=decay if self.decoupled else 0.0,
            correction1=1 - options.beta1**step.number,
            correction2=1 - options.beta2**step.number,
            max_weight_norm=options.max_weight_norm if self.trust_ratio else 0.0,
            key=random_key(step.number, zlib.crc32(step.name.encode())) >> 34,
        )
        (step.rows or ops).adam_step(step.weight, step.grad, step.state["m"], step.state["v"], values)


@dataclass(frozen=True)
class Sgd(Rule):
    """SGD with momentum, by PopART's equations."""

    def slots(self, options: OptimizerOptions) -> dict[str, torch.dtype]:
        return {"velocity": torch.float32}

    def step(self, ops: Ops, step: TensorStep, options: OptimizerOptions) -> None:
        settings = step.settings
        values = SgdStep(step.rate, step.grad_scale, settings.momentum, settings.dampening, settings.weight_decay)
        ops.sgd_step(step.weight, step.grad, step.state["velocity"], values)


ADAM, ADAMW, LAMB = Adam(decoupled=False), Adam(decoupled=True), Adam(decoupled=True, trust_ratio=True)
SGD = Sgd()
RULES: dict[str, Rule] = {"ADAMW": ADAMW, "ADAM": ADAM, "LAMB": LAMB, "SGD": SGD}  # by the name that --optimizer takes
