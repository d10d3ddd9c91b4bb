"""The interface of a set of kernels: `cpu.py` has the C++ set, and `gpu/` the Triton one.

The mathematics is in `plain.py`. A backward pass is given what its forward pass saved, and adds each parameter's
gradient to a total, unless that is None.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from briskbert.ops.settings import Activation, Attention, Dropout, Norm

Saved = tuple[Tensor, ...]
Totals = tuple[Tensor | None, ...]


class KernelSet(Protocol):
    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        """x · matrixᵀ + bias, all of one type."""
        return functional.linear(x, matrix, bias)

    def input_gradient(self, grad: Tensor, matrix: Tensor) -> Tensor:
        return grad @ matrix

    def add_weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor) -> None:
        if x.dtype == total.dtype:
            total.addmm_(grad.T, x)
        else:
            total.add_(grad.T @ x)

    def readable(self, x: Tensor) -> Tensor:
        """A product's result or its gradient, in a layout that these kernels take."""
        return x.contiguous()

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype) -> Tensor: ...

    def embed_backward(self, grad: Tensor, indices: Tensor, total: Tensor) -> None:
        """Touches only the rows that were looked up."""

    def add_column_sums(self, x: Tensor, total: Tensor) -> None: ...

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        """It is its own backward pass."""

    def bias_activation(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor: ...

    def bias_activation_backward(
        self, grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, total: Tensor | None
    ) -> Tensor: ...

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gated_activation_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor: ...

    def rotary(self, qkv: Tensor, positions: Tensor, angles: Tensor, direction: float) -> Tensor:
        """With a direction of -1, it is its own backward pass."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Saved]:
        """`dtype` is the result's."""

    def add_norm_backward(
        self, grad: Tensor, saved: Saved, norm: Norm, residual: bool, totals: Totals, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of x and, if asked for, of the residual, in `dtype`. The totals are for bias, gamma, beta."""

    def attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None) -> tuple[Tensor, Saved]: ...

    def attention_backward(
        self, grad: Tensor, saved: Saved, settings: Attention, relative: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of qkv and of the relative table."""

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[3, rows] fp32: each row's loss, whether it is right, and the log of its sum of exponentials."""

    def cross_entropy_backward(self, grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor) -> None:
        """Overwrites the logits with their gradient, so the largest tensor of a step exists only once."""
