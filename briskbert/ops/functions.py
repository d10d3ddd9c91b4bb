"""A set of kernels as autograd functions, and as the operations of `plain.Ops`.

A parameter's gradient is added straight into its `.grad`, and autograd is handed None for it: no temporary of the
parameter's size, and no second pass to add it. Autograd still visits the parameter, so its hooks fire.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakTensorKeyDictionary

from briskbert.ops.kernels import KernelSet
from briskbert.ops.plain import Ops
from briskbert.ops.rotary import rotary_angles
from briskbert.ops.settings import Activation, Dropout, Sequences

Gradients = tuple[Tensor | None, ...]


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """Where to add a parameter's gradient, or None if it does not train."""
    if parameter is None or not parameter.requires_grad:
        return None
    if not parameter.is_leaf:  # autograd is handed no gradient, so none would reach what it was computed from
        raise ValueError("the kernels train only parameters themselves, not tensors computed from them")
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class Embed(Function):
    @staticmethod
    def forward(ctx: Any, ops: "KernelOps", indices: Sequence[Tensor], *tables: Tensor) -> Tensor:
        ctx.state = ops.kernels, indices, tables
        return ops.kernels.embed(tables, indices, ops.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, indices, tables = ctx.state
        grad = grad.contiguous()
        for table, index in zip(tables, indices, strict=True):
            if (total := gradient_of(table)) is not None:
                kernels.embed_backward(grad, index, total)
        return (None,) * (2 + len(tables))


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, ops: "KernelOps", x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        matrix = ops.in_type(weight, x.dtype)
        ctx.state = ops.kernels, weight, matrix, bias
        ctx.save_for_backward(x if weight.requires_grad else None)
        return ops.kernels.product(x, matrix, None if bias is None else ops.in_type(bias, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, weight, matrix, bias = ctx.state
        grad = kernels.readable(grad)
        if (total := gradient_of(bias)) is not None:
            kernels.add_column_sums(grad, total)
        if (total := gradient_of(weight)) is not None:
            kernels.add_weight_gradient(grad, *ctx.saved_tensors, total)
        return None, kernels.input_gradient(grad, matrix) if ctx.needs_input_grad[1] else None, None, None


class Drop(Function):
    @staticmethod
    def forward(ctx: Any, kernels: KernelSet, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.state = kernels, dropout
        return kernels.dropout(x, dropout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, dropout = ctx.state
        return None, kernels.dropout(grad.contiguous(), dropout), None


class BiasActivation(Function):
    @staticmethod
    def forward(ctx: Any, kernels: KernelSet, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        ctx.state = kernels, bias, activation
        ctx.save_for_backward(x)
        return kernels.bias_activation(x, bias, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, bias, activation = ctx.state
        (x,) = ctx.saved_tensors
        x_grad = kernels.bias_activation_backward(grad.contiguous(), x, bias, activation, gradient_of(bias))
        return None, x_grad, None, None


class GatedActivation(Function):
    @staticmethod
    def forward(ctx: Any, kernels: KernelSet, x: Tensor, activation: Activation) -> Tensor:
        ctx.state = kernels, activation
        ctx.save_for_backward(x)
        return kernels.gated_activation(x, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, activation = ctx.state
        return None, kernels.gated_activation_backward(grad.contiguous(), *ctx.saved_tensors, activation), None


class Rotary(Function):
    @staticmethod
    def forward(ctx: Any, kernels: KernelSet, qkv: Tensor, positions: Tensor, angles: Tensor) -> Tensor:
        ctx.state = kernels, positions, angles
        return kernels.rotary(qkv, positions, angles, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, positions, angles = ctx.state
        return None, kernels.rotary(grad.contiguous(), positions, angles, -1.0), None, None


class AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: KernelSet,
        x: Tensor,
        residual: Tensor | None,
        bias: Tensor | None,
        gamma: Tensor,
        beta: Tensor | None,
        dropout: Dropout | None,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        y, kept = kernels.add_norm(x, bias, dropout, residual, gamma, beta, eps, dtype)
        ctx.state = kernels, dropout, (bias, gamma, beta), x.dtype
        ctx.save_for_backward(*kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, dropout, parameters, x_type = ctx.state
        totals = tuple(map(gradient_of, parameters))
        x_grad, residual_grad = kernels.add_norm_backward(
            grad.contiguous(), ctx.saved_tensors, dropout, parameters[1], ctx.needs_input_grad[2], totals, x_type
        )
        return None, x_grad, residual_grad, None, None, None, None, None, None


class Attention(Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: KernelSet,
        qkv: Tensor,
        sequences: Sequences,
        heads: int,
        dropout: Dropout,
        window: int | None,
    ) -> Tensor:
        context, kept = kernels.attention(qkv, sequences, heads, dropout, window)
        ctx.state = kernels, sequences, heads, dropout, window
        ctx.save_for_backward(*kept)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, *settings = ctx.state
        return None, kernels.attention_backward(grad.contiguous(), ctx.saved_tensors, *settings), None, None, None, None


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, kernels: KernelSet, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        losses, right, log_sums = kernels.cross_entropy(logits, labels)
        ctx.state = kernels, labels, log_sums
        ctx.save_for_backward(logits)
        correct = right.count_nonzero()
        ctx.mark_non_differentiable(correct)
        return losses.sum(), correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Gradients:
        kernels, labels, log_sums = ctx.state
        (logits,) = ctx.saved_tensors
        kernels.cross_entropy_backward(grad, logits, labels, log_sums)
        increment_version(logits)  # they now hold the gradient, so autograd must refuse any other use of them
        return None, logits.detach(), None


class KernelOps(Ops):
    def __init__(self, kernels: KernelSet, dtype: torch.dtype) -> None:
        super().__init__(dtype)
        self.kernels = kernels
        self._copies = WeakTensorKeyDictionary()

    def in_type(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Converted once for each update, not for each micro-batch."""
        if weight.dtype == dtype:
            return weight.detach()
        version, copy = self._copies.get(weight, (None, None))
        if version != weight._version:
            copy = weight.detach().to(dtype) if copy is None else copy.copy_(weight.detach())
            self._copies[weight] = weight._version, copy
        return copy

    def renew_copies(self) -> None:
        """Now, and in a few launches, in place of one for each weight when it is next used."""
        stale = {weight: copy for weight, (version, copy) in self._copies.items() if version != weight._version}
        if stale:
            torch._foreach_copy_(list(stale.values()), [weight.detach() for weight in stale])
            self._copies.update({weight: (weight._version, copy) for weight, copy in stale.items()})

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        return Embed.apply(self, indices, *tables)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return Linear.apply(self, x.contiguous(), weight, bias)

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        return Drop.apply(self.kernels, x.contiguous(), dropout) if dropout.rate else x

    def bias_activation(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        return BiasActivation.apply(self.kernels, x.contiguous(), bias, activation)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        return GatedActivation.apply(self.kernels, x.contiguous(), activation)

    def add_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        dropout: Dropout | None,
        residual: Tensor | None,
        gamma: Tensor,
        beta: Tensor | None,
        eps: float,
    ) -> Tensor:
        return AddNorm.apply(self.kernels, x.contiguous(), residual, bias, gamma, beta, dropout, eps, x.dtype)

    def stream_norm(self, stream: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
        return AddNorm.apply(self.kernels, stream.contiguous(), None, None, gamma, beta, None, eps, self.dtype)

    def rotary(self, qkv: Tensor, sequences: Sequences, heads: int, theta: float) -> Tensor:
        angles = rotary_angles(theta, qkv.shape[1] // (3 * heads), sequences.longest, qkv.device)
        return Rotary.apply(self.kernels, qkv.contiguous(), sequences.positions, angles)

    def attention(
        self, qkv: Tensor, sequences: Sequences, heads: int, dropout: Dropout, window: int | None = None
    ) -> Tensor:
        return Attention.apply(self.kernels, qkv.contiguous(), sequences, heads, dropout, window)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return CrossEntropy.apply(self.kernels, self.kernels.readable(logits), labels)
