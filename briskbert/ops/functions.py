"""Runs the operations of `plain.Ops` on a set of kernels, under autograd.

A parameter's gradient is added straight into its `.grad`, and autograd is handed None for it: no temporary of the
parameter's size, and no second pass to add it. Autograd still visits the parameter, so its hooks fire.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import increment_version
from torch.utils.weak import WeakTensorKeyDictionary

from briskbert.ops.kernels import KernelSet, Saved
from briskbert.ops.plain import Ops, rotary_angles
from briskbert.ops.settings import Activation, Attention, Dropout, Norm, Sequences

Gradients = Sequence[Tensor | None]


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """Where to add a parameter's gradient, or None if it does not train."""
    if parameter is None or not parameter.requires_grad:
        return None
    if not parameter.is_leaf:  # autograd is handed no gradient, so none would reach what it was computed from
        raise ValueError("the kernels train only parameters themselves, not tensors computed from them")
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class Differentiable(Function):
    """`apply(forward, backward, *inputs)` joins a forward kernel and its backward pass.

    `forward()` returns the result and the tensors to save. `backward(grad, *saved)` returns the gradients of the first
    inputs, and the others get None. It must take its activations from `saved`: one that it closed over would outlive
    the backward pass, and escape recomputation.
    """

    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Any], backward: Callable[..., Any], *inputs: Tensor | None) -> Any:
        y, saved = forward()
        ctx.backward_pass = backward
        ctx.save_for_backward(*saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = None, None, *ctx.backward_pass(grad, *ctx.saved_tensors)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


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
        def backward(grad: Tensor) -> Gradients:
            grad = grad.contiguous()
            for table, index in zip(tables, indices, strict=True):
                if (total := gradient_of(table)) is not None:
                    self.kernels.embed_backward(grad, index, total)
            return []

        return Differentiable.apply(lambda: (self.kernels.embed(tables, indices, self.dtype), ()), backward, *tables)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        kernels, x, needs_grad = self.kernels, x.contiguous(), x.requires_grad
        matrix, shift = self.in_type(weight, x.dtype), None if bias is None else self.in_type(bias, x.dtype)

        def backward(grad: Tensor, x: Tensor) -> Gradients:
            grad = kernels.readable(grad)
            if (total := gradient_of(bias)) is not None:
                kernels.add_column_sums(grad, total)
            if (total := gradient_of(weight)) is not None:
                kernels.add_weight_gradient(grad, x, total)
            return [kernels.input_gradient(grad, matrix)] if needs_grad else []

        saved = [x if weight.requires_grad else None]
        return Differentiable.apply(lambda: (kernels.product(x, matrix, shift), saved), backward, x, weight, bias)

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        def drop(values: Tensor) -> Tensor:
            return self.kernels.dropout(values.contiguous(), dropout)

        return Differentiable.apply(lambda: (drop(x), ()), lambda grad: [drop(grad)], x) if dropout.rate else x

    def bias_activation(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        def backward(grad: Tensor, x: Tensor) -> Gradients:
            return [self.kernels.bias_activation_backward(grad.contiguous(), x, bias, activation, gradient_of(bias))]

        x = x.contiguous()
        return Differentiable.apply(lambda: (self.kernels.bias_activation(x, bias, activation), [x]), backward, x, bias)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        def backward(grad: Tensor, x: Tensor) -> Gradients:
            return [self.kernels.gated_activation_backward(grad.contiguous(), x, activation)]

        x = x.contiguous()
        return Differentiable.apply(lambda: (self.kernels.gated_activation(x, activation), [x]), backward, x)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
        return self._norm(x, residual, norm, x.dtype)

    def stream_norm(self, stream: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
        return self._norm(stream, None, Norm(None, None, gamma, beta, eps), self.dtype)

    def _norm(self, x: Tensor, residual: Tensor | None, norm: Norm, dtype: torch.dtype) -> Tensor:
        kernels, x, parameters = self.kernels, x.contiguous(), (norm.bias, norm.gamma, norm.beta)
        x_type, has_residual = x.dtype, residual is not None and residual.requires_grad

        def backward(grad: Tensor, *saved: Tensor) -> Gradients:
            totals = tuple(map(gradient_of, parameters))
            return kernels.add_norm_backward(grad.contiguous(), saved, norm, has_residual, totals, x_type)

        forward = partial(kernels.add_norm, x, residual, norm, dtype)
        return Differentiable.apply(forward, backward, x, residual, *parameters)

    def rotary(self, qkv: Tensor, sequences: Sequences, heads: int, theta: float) -> Tensor:
        angles = rotary_angles(theta, qkv.shape[1] // (3 * heads), sequences.longest, qkv.device)

        def rotate(values: Tensor, direction: float) -> Tensor:
            return self.kernels.rotary(values.contiguous(), sequences.positions, angles, direction)

        return Differentiable.apply(lambda: (rotate(qkv, 1.0), ()), lambda grad: [rotate(grad, -1.0)], qkv)

    def attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None = None) -> Tensor:
        qkv = qkv.contiguous()

        def forward() -> tuple[Tensor, Gradients]:
            context, saved = self.kernels.attention(qkv, settings, relative)
            return context, (relative, *saved)

        def backward(grad: Tensor, relative: Tensor | None, *saved: Tensor) -> Gradients:
            return self.kernels.attention_backward(grad.contiguous(), saved, settings, relative)

        return Differentiable.apply(forward, backward, qkv, relative)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.kernels.readable(logits)

        def forward() -> tuple[tuple[Tensor, Tensor], Saved]:
            losses, right, log_sums = self.kernels.cross_entropy(logits, labels)
            return (losses.sum(), right.count_nonzero()), (logits, log_sums)

        def backward(grad: Tensor, logits: Tensor, log_sums: Tensor) -> Gradients:
            self.kernels.cross_entropy_backward(grad, logits, labels, log_sums)
            increment_version(logits)  # They now hold the gradient, so autograd must refuse any other use of them.
            return [logits.detach()]

        return Differentiable.apply(forward, backward, logits)
