"""SGD with momentum, by PopART's equations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from briskbert.config.sections import OptimizerOptions
from briskbert.ops.plain import Ops
from briskbert.ops.settings import SgdStep
from briskbert.optim.rules.rule import Rule, TensorStep


@dataclass(frozen=True)
class Sgd(Rule):
    def slots(self, options: OptimizerOptions) -> dict[str, torch.dtype]:
        return {"velocity": torch.float32}

    def step(
        self,
        ops: Ops,
        weight: Tensor,
        grad: Tensor,
        state: dict[str, Tensor],
        step: TensorStep,
        options: OptimizerOptions,
    ) -> None:
        settings = step.settings
        values = SgdStep(step.rate, step.grad_scale, settings.momentum, settings.dampening, settings.weight_decay)
        ops.sgd_step(weight, grad, state["velocity"], values)


SGD = Sgd()
