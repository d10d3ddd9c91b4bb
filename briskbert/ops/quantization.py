"""int8 arithmetic, as the engine and the int8 graph do it and as quantisation-aware training imitates it.

Inputs are rounded for each token, over that token's own range. Weights are rounded for each output. Training can
learn two sets of scales, both logarithms that start at 0, where they change nothing:

- `balance` [inputs] moves size from an input channel into its weights, which tames a channel of outliers;
- `clip` [outputs] narrows an output's weight range, giving up its largest weights for a finer step.
"""

from typing import NamedTuple

from torch import Tensor

WEIGHT_LIMIT = 64  # so that two products of 255 x 64 fit the 16 bits in which x86 without VNNI adds them
INPUT_LEVELS = 255
SMALLEST_STEP = 1e-20
SCALES = ("balance", "clip")


class RoundedWeight(NamedTuple):
    """weight ≈ integers · steps · input_factors"""

    integers: Tensor  # [outputs, inputs], whole numbers in fp32
    steps: Tensor  # [outputs]
    input_factors: Tensor  # [inputs]


def _round(x: Tensor) -> Tensor:
    """The gradient passes straight through."""
    return x.detach().round() + (x - x.detach()) if x.requires_grad else x.round()


def round_weight(weight: Tensor, balance: Tensor | None = None, clip: Tensor | None = None) -> RoundedWeight:
    factors = weight.new_ones(weight.shape[1]) if balance is None else (-balance).exp()
    balanced = weight if balance is None else weight / factors
    steps = (balanced.abs().amax(1) / WEIGHT_LIMIT).clamp(min=SMALLEST_STEP**0.5)
    steps = steps if clip is None else steps * clip.exp()
    return RoundedWeight(_round((balanced / steps[:, None]).clamp(-WEIGHT_LIMIT, WEIGHT_LIMIT)), steps, factors)


def round_inputs(x: Tensor) -> Tensor:
    """Each row on 256 even levels over its range, which includes 0."""
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    step = ((high - low) / INPUT_LEVELS).clamp(min=SMALLEST_STEP)
    return low + step * _round((x - low) / step)


def quantized_linear(x: Tensor, weight: Tensor, balance: Tensor, clip: Tensor) -> Tensor:
    rounded = round_weight(weight, balance, clip)
    return (round_inputs(x * rounded.input_factors) @ rounded.integers.T * rounded.steps).to(x.dtype)
