"""An optimizer rule: the state that it keeps for a tensor, and its step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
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
    number: int  # of the update, from 1
    rate: float
    grad_scale: float  # undoes the loss scale and applies the clipping


class Rule(ABC):
    def for_role(self, role: Role) -> "Rule":
        """The rule that such a tensor gets in a run under this one."""
        return self

    @abstractmethod
    def slots(self, options: OptimizerOptions) -> dict[str, torch.dtype]:
        """The state that is kept, each part of the tensor's shape."""

    @abstractmethod
    def step(
        self,
        ops: Ops,
        weight: Tensor,
        grad: Tensor,
        state: dict[str, Tensor],
        step: TensorStep,
        options: OptimizerOptions,
    ) -> None:
        """Updates the weight and its state, and zeroes its gradient while that is in the cache."""
