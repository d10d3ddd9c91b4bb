"""Choosing the kernels, and checking them on this CPU before they are trusted."""

import logging

import torch
from torch import Tensor

from briskbert.base.errors import InputError
from briskbert.ops.library import Kernels, Unavailable, instruction_sets
from briskbert.ops.native import NativeOps
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Activation, AdamStep, Dropout, Sequences

log = logging.getLogger(__name__)


def select_ops(name: str, dtype: torch.dtype) -> Ops:
    """For `--kernels name`. Kernels that fail their check give way to the next, down to plain PyTorch."""
    if name == "reference":
        return Ops(dtype)
    try:
        candidates = [
            Kernels(choice) for choice in (instruction_sets() if name == "auto" else dict.fromkeys([name, "portable"]))
        ]
    except Unavailable as reason:
        if name != "auto":
            raise InputError(f"--kernels {name}: {reason}. Use --kernels auto.") from None
        log.warning(f"Running on the plain PyTorch ops, which are slower: {reason}.")
        return Ops(dtype)
    portable = NativeOps(candidates[-1], dtype)
    for kernels in candidates[:-1]:
        ops = NativeOps(kernels, dtype)
        if agree(ops, portable):
            return ops
        log.warning(f"The {ops.name} kernels disagree with the portable ones on this CPU, so they are not used.")
    return portable


def agree(one: Ops, other: Ops) -> bool:
    tolerance = 1e-4 if one.dtype == torch.float32 else 5e-2
    pairs = zip(_exercise(one), _exercise(other), strict=True)
    return all(bool((a - b).abs().max() <= tolerance * (1 + b.abs().max())) for a, b in pairs)


@torch.enable_grad()
def _exercise(ops: Ops) -> list[Tensor]:
    """Every operation, forward and backward, on shapes with partial vectors. Takes about a millisecond."""
    generator = torch.Generator().manual_seed(0)
    shapes = (23, 38), (114, 38), (114,), (38,), (38,), (38,)
    table, weight, qkv_bias, bias, gamma, beta = parameters = [
        (0.3 * torch.randn(shape, generator=generator)).requires_grad_() for shape in shapes
    ]
    tokens = torch.arange(22)
    sequences = Sequences(torch.tensor([0, 19, 22]), tokens % 19, 19)
    dropout = Dropout(0.2, tokens.int(), 0)
    x = ops.dropout(ops.embed([table], [tokens]), dropout)
    context = ops.attention(ops.linear(x, weight), qkv_bias, sequences, 2, dropout)
    y = ops.add_norm(ops.bias_activation(context, bias, Activation("Gelu")), bias, dropout, x, gamma, beta, 1e-5)
    loss, _ = ops.cross_entropy(ops.linear(y, table), tokens)
    loss.backward()
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    results = [loss.detach(), ops.squared_norms(gradients), *(gradient.clone() for gradient in gradients)]
    step = AdamStep(0.1, 1.0, 0.9, 0.999, 0.1, 0.0, 0.01, 0.1, 0.001, 0.0, 0)
    ops.adam_step(table.detach(), gradients[0], torch.zeros(shapes[0]), torch.zeros(shapes[0]), step)
    return [*results, table.detach()]
