"""The operations of `plain.Ops` on the C++ kernels. Whatever indexes memory is checked here first."""

from collections.abc import Sequence
from ctypes import c_double, c_int64

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakTensorKeyDictionary

from briskbert.ops import functions
from briskbert.ops.library import Kernels, structure
from briskbert.ops.plain import IGNORED, Ops
from briskbert.ops.settings import Activation, AdamStep, Dropout, Sequences, SgdStep

_AdamStep = structure("AdamStep", **{name: c_int64 if name == "key" else c_double for name in AdamStep._fields})
_SgdStep = structure("SgdStep", **dict.fromkeys(SgdStep._fields, c_double))


def _checked(indices: Tensor, least: int, count: int, what: str) -> Tensor:
    indices = indices.to(torch.int64).contiguous()
    values = indices.numpy()
    if len(values) and not least <= values.min() <= values.max() < count:
        raise IndexError(f"{what} {values.min()} to {values.max()} do not all lie below {count}")
    return indices


class NativeOps(Ops):
    def __init__(self, kernels: Kernels, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(dtype)
        self.kernels = kernels
        self.name = kernels.instruction_set
        self._copies = WeakTensorKeyDictionary()

    def _in_type(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Converted once for each update, not for each micro-batch."""
        if weight.dtype == dtype:
            return weight.detach()
        version, copy = self._copies.get(weight, (None, None))
        if version != weight._version:
            copy = weight.detach().to(dtype) if copy is None else copy.copy_(weight.detach())
            self._copies[weight] = weight._version, copy
        return copy

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        rows = [_checked(index, 0, len(table), "rows") for table, index in zip(tables, indices, strict=True)]
        return functions.Embed.apply(self.kernels, self.dtype, rows, *tables)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functions.Linear.apply(self.kernels, x.contiguous(), weight, self._in_type(weight, x.dtype), bias)

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        return functions.Drop.apply(self.kernels, x.contiguous(), dropout) if dropout.rate else x

    def bias_activation(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        return functions.BiasActivation.apply(self.kernels, x, bias, activation)

    def add_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        dropout: Dropout | None,
        residual: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        eps: float,
    ) -> Tensor:
        return functions.AddNorm.apply(self.kernels, x, residual, bias, gamma, beta, dropout, eps)

    def attention(self, qkv: Tensor, bias: Tensor | None, sequences: Sequences, heads: int, dropout: Dropout) -> Tensor:
        return functions.Attention.apply(self.kernels, qkv, bias, sequences, heads, dropout)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        labels = _checked(labels, IGNORED, logits.shape[1], "labels")
        return functions.CrossEntropy.apply(self.kernels, logits.contiguous(), labels)

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        norms = [c_double() for _ in tensors]
        for tensor, norm in zip(tensors, norms, strict=True):
            self.kernels.squared_norm(tensor.numel(), tensor, norm)
        return torch.tensor([norm.value for norm in norms], dtype=torch.float64)

    def adam_step(self, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: AdamStep) -> None:
        self.kernels.adam_step(weight.numel(), m.dtype, v.dtype, _AdamStep(*step), weight, grad, m, v)
        increment_version(weight)

    def sgd_step(self, weight: Tensor, grad: Tensor, velocity: Tensor, step: SgdStep) -> None:
        self.kernels.sgd_step(weight.numel(), _SgdStep(*step), weight, grad, velocity)
        increment_version(weight)
