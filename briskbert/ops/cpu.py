"""The operations on the C++ kernels of custom_ops/."""

from collections.abc import Sequence
from ctypes import c_double, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from briskbert.config.sections import ACTIVATIONS
from briskbert.data.examples import IGNORED
from briskbert.ops import abi
from briskbert.ops.functions import KernelOps
from briskbert.ops.kernels import Kept, KernelSet, Totals
from briskbert.ops.library import Library, address, cpu_features
from briskbert.ops.settings import Activation, AdamStep, Dropout, Sequences, SgdStep


def _dropout(dropout: Dropout | None) -> Any:
    if dropout is None or not dropout.threshold:
        return abi.Dropout()
    return abi.Dropout(address(dropout.keys), dropout.site, dropout.threshold, dropout.scale)


def _attention(qkv: Tensor, sequences: Sequences, heads: int) -> Any:
    return abi.Attention(len(sequences.offsets) - 1, heads, qkv.shape[1] // (3 * heads), address(sequences.offsets))


def _activation(x: Tensor, activation: Activation) -> tuple[object, ...]:
    return x.dtype, *x.shape, ACTIVATIONS.index(activation.name), float(activation.leak)


class CpuKernels(KernelSet):
    def __init__(self, library: Library) -> None:
        self.library = library
        self._has_untuned_blas = library.instruction_set != "portable" and "intel" not in cpu_features()

    def _takes(self, x: Tensor, weight: Tensor, few_rows: bool = False) -> bool:
        """Whether custom_ops/linear.cpp is quicker than PyTorch's BLAS. On AMD's CPUs, MKL leaves AVX-512 unused."""
        small = weight.numel() <= 2**18 and min(weight.shape) >= 16
        untuned = self._has_untuned_blas and (few_rows or self.library.instruction_set == "avx512")
        return x.dtype == torch.float32 and x.numel() > 0 and (small or untuned)

    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        if not self._takes(x, matrix, few_rows=8 <= len(x) <= 512):
            return super().product(x, matrix, bias)
        y = x.new_empty(len(x), len(matrix))
        self.library.linear(len(x), *matrix.shape, x, matrix, bias, y)
        return y

    def input_gradient(self, grad: Tensor, matrix: Tensor) -> Tensor:
        if not self._takes(grad, matrix):
            return super().input_gradient(grad, matrix)
        x_grad = grad.new_empty(len(grad), matrix.shape[1])
        self.library.linear_input_gradient(len(grad), *matrix.shape, grad, matrix, x_grad)
        return x_grad

    def add_weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor) -> None:
        # Its tasks share out the weight, and each needs enough of it to repay its packing.
        if self._takes(grad, total) and total.numel() >= 2**13 * torch.get_num_threads():
            self.library.linear_weight_gradient(len(grad), *total.shape, grad, x, total)
        else:
            super().add_weight_gradient(grad, x, total)

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        y = torch.empty(len(indices[0]), tables[0].shape[1], dtype=dtype)
        pointers = [(c_void_p * len(tables))(*map(address, tensors)) for tensors in (tables, indices)]
        self.library.embed(dtype, *y.shape, len(tables), *pointers, y)
        return y

    def embed_backward(self, grad: Tensor, indices: Tensor, total: Tensor) -> None:
        self.library.embed_backward(grad.dtype, *grad.shape, indices, grad, total)

    def add_column_sums(self, x: Tensor, total: Tensor) -> None:
        self.library.add_column_sums(x.dtype, *x.shape, x, total)

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        y = torch.empty_like(x)
        self.library.dropout(x.dtype, *x.shape, _dropout(dropout), x, y)
        return y

    def bias_activation(self, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        y = torch.empty_like(x)
        self.library.bias_activation(*_activation(x, activation), x, bias, y)
        return y

    def bias_activation_backward(
        self, grad: Tensor, x: Tensor, bias: Tensor, activation: Activation, total: Tensor | None
    ) -> Tensor:
        x_grad = torch.empty_like(x)
        self.library.bias_activation_backward(*_activation(x, activation), x, bias, grad, x_grad, total)
        return x_grad

    def add_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        dropout: Dropout | None,
        residual: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        eps: float,
    ) -> tuple[Tensor, Kept]:
        y, kept = torch.empty_like(x), (torch.empty_like(x), torch.empty(len(x)))  # normalised, and inverse stds
        settings = x.dtype, *x.shape, float(eps), _dropout(dropout)
        self.library.add_norm(*settings, x, bias, residual, gamma, beta, y, *kept)
        return y, kept

    def add_norm_backward(
        self, grad: Tensor, kept: Kept, dropout: Dropout | None, gamma: Tensor, residual: bool, totals: Totals
    ) -> tuple[Tensor, Tensor | None]:
        results = torch.empty_like(grad), torch.empty_like(grad) if residual else None
        self.library.add_norm_backward(
            grad.dtype, *grad.shape, _dropout(dropout), grad, *kept, gamma, *results, *totals
        )
        return results

    def attention(self, qkv: Tensor, sequences: Sequences, heads: int, dropout: Dropout) -> tuple[Tensor, Kept]:
        context, log_sums = qkv.new_empty(len(qkv), qkv.shape[1] // 3), torch.empty(len(qkv), heads)
        self.library.attention(qkv.dtype, _attention(qkv, sequences, heads), _dropout(dropout), qkv, context, log_sums)
        return context, (qkv, log_sums)

    def attention_backward(
        self, grad: Tensor, kept: Kept, sequences: Sequences, heads: int, dropout: Dropout
    ) -> Tensor:
        qkv_grad = torch.empty_like(kept[0])
        shape = _attention(qkv_grad, sequences, heads)
        self.library.attention_backward(grad.dtype, shape, _dropout(dropout), *kept, grad, qkv_grad)
        return qkv_grad

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        results = torch.empty(3, len(logits))
        self.library.cross_entropy(logits.dtype, *logits.shape, logits, labels, results)
        return results

    def cross_entropy_backward(self, grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor) -> None:
        self.library.cross_entropy_backward(logits.dtype, *logits.shape, float(grad), labels, log_sums, logits)


def _checked(indices: Tensor, least: int, count: int, what: str) -> Tensor:
    indices = indices.to(torch.int64).contiguous()
    values = indices.numpy()
    if len(values) and not least <= values.min() <= values.max() < count:
        raise IndexError(f"{what} {values.min()} to {values.max()} do not all lie below {count}")
    return indices


class CpuOps(KernelOps):
    """Whatever indexes memory is checked here, before a kernel sees it."""

    def __init__(self, library: Library, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(CpuKernels(library), dtype)
        self.library, self.name = library, library.instruction_set

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        rows = [_checked(index, 0, len(table), "rows") for table, index in zip(tables, indices, strict=True)]
        return super().embed(tables, rows)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return super().cross_entropy(logits, _checked(labels, IGNORED, logits.shape[1], "labels"))

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        norms = [c_double() for _ in tensors]
        for tensor, norm in zip(tensors, norms, strict=True):
            self.library.squared_norm(tensor.numel(), tensor, norm)
        return torch.tensor([norm.value for norm in norms], dtype=torch.float64)

    def adam_step(self, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: AdamStep) -> None:
        self.library.adam_step(weight.numel(), m.dtype, v.dtype, abi.AdamStep(*step), weight, grad, m, v)
        increment_version(weight)

    def sgd_step(self, weight: Tensor, grad: Tensor, velocity: Tensor, step: SgdStep) -> None:
        self.library.sgd_step(weight.numel(), abi.SgdStep(*step), weight, grad, velocity)
        increment_version(weight)
