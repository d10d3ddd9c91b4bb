"""Adam and AdamW for GPUs: a few launches of PyTorch's fused kernel, with no value read back by the host."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.adam import adam

from briskbert.config.sections import OptimizerOptions
from briskbert.optim.optimizer import Optimizer, Update
from briskbert.optim.rules import RULES
from briskbert.optim.rules.adam import ADAM, ADAMW


class FusedAdam(Optimizer):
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
