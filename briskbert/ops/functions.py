"""The kernels as autograd functions.

A parameter's gradient is added straight into its `.grad`, and autograd is handed None for it: no temporary of the
parameter's size, and no second pass to add it. Autograd still visits the parameter, so its hooks fire.
"""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from briskbert.config.sections import ACTIVATIONS
from briskbert.ops.library import Kernels, address, structure
from briskbert.ops.settings import Activation, Dropout, Sequences

_Dropout = structure("Dropout", keys=c_void_p, site=c_int64, threshold=c_int64, scale=c_double)
_Attention = structure(
    "Attention", sequences=c_int64, heads=c_int64, head_size=c_int64, offsets=c_void_p, bias=c_void_p
)


def _dropout(dropout: Dropout | None) -> Any:
    if dropout is None or not dropout.threshold:
        return _Dropout()
    return _Dropout(address(dropout.keys), dropout.site, dropout.threshold, 1 / (1 - dropout.rate))


def gradient_of(parameter: Tensor | None) -> Tensor | None:
    """Where to add a parameter's gradient, or None if it does not train."""
    if parameter is None or not parameter.requires_grad:
        return None
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


def add_bias_gradient(kernels: Kernels, grad: Tensor, bias: Tensor | None) -> None:
    if (total := gradient_of(bias)) is not None:
        kernels.add_column_sums(grad.dtype, *grad.shape, grad, total)


class Embed(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, dtype: torch.dtype, indices: list[Tensor], *tables: Tensor) -> Tensor:
        y = torch.empty(len(indices[0]), tables[0].shape[1], dtype=dtype)
        pointers = [(ctypes.c_void_p * len(tables))(*map(address, tensors)) for tensors in (tables, indices)]
        kernels.embed(dtype, *y.shape, len(tables), *pointers, y)
        ctx.state = kernels, indices, tables
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        kernels, indices, tables = ctx.state
        grad = grad.contiguous()
        for table, index in zip(tables, indices, strict=True):
            if (total := gradient_of(table)) is not None:
                kernels.embed_backward(grad.dtype, *grad.shape, index, grad, total)
        return (None,) * (3 + len(tables))


def _is_small(matrix: Tensor) -> bool:
    """Whether custom_ops/linear.cpp takes it."""
    outputs, inputs = matrix.shape
    return matrix.dtype == torch.float32 and outputs * inputs <= 2**18 and not outputs % 16 and not inputs % 16


class Linear(Function):
    """`matrix` is `weight` in x's type."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        ctx.state = kernels, weight, matrix, bias
        ctx.save_for_backward(x if weight.requires_grad else None)
        if bias is None and _is_small(matrix):
            y = x.new_empty(len(x), len(matrix))
            kernels.linear(len(x), *matrix.shape, x, matrix, y)
            return y
        return torch.nn.functional.linear(x, matrix, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, weight, matrix, bias = ctx.state
        grad = grad.contiguous()
        if (total := gradient_of(weight)) is not None:
            (x,) = ctx.saved_tensors
            if x.dtype == total.dtype:
                total.addmm_(grad.T, x)
            else:
                total.add_(grad.T @ x)
        add_bias_gradient(kernels, grad, bias)
        x_grad = None
        if ctx.needs_input_grad[1] and _is_small(matrix):
            x_grad = grad.new_empty(len(grad), matrix.shape[1])
            kernels.linear_input_gradient(len(grad), *matrix.shape, grad, matrix, x_grad)
        elif ctx.needs_input_grad[1]:
            x_grad = grad @ matrix
        return None, x_grad, None, None, None


class Drop(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, dropout: Dropout) -> Tensor:
        ctx.state = kernels, dropout
        y = torch.empty_like(x)
        kernels.dropout(x.dtype, *x.shape, _dropout(dropout), x, y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, dropout = ctx.state
        return None, Drop.apply(kernels, grad.contiguous(), dropout), None


class BiasActivation(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        settings = x.dtype, *x.shape, ACTIVATIONS.index(activation.name), float(activation.leak)
        y = torch.empty_like(x)
        kernels.bias_activation(*settings, x, bias, y)
        ctx.state = kernels, settings, bias
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, settings, bias = ctx.state
        (x,) = ctx.saved_tensors
        x_grad = torch.empty_like(x)
        kernels.bias_activation_backward(*settings, x, bias, grad.contiguous(), x_grad, gradient_of(bias))
        return None, x_grad, None, None


class AddNorm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        x: Tensor,
        residual: Tensor | None,
        bias: Tensor | None,
        gamma: Tensor,
        beta: Tensor,
        dropout: Dropout | None,
        eps: float,
    ) -> Tensor:
        y, normalised, inverse_stds = torch.empty_like(x), torch.empty_like(x), torch.empty(len(x))
        kernels.add_norm(
            x.dtype,
            *x.shape,
            float(eps),
            _dropout(dropout),
            x,
            bias,
            residual,
            gamma,
            beta,
            y,
            normalised,
            inverse_stds,
        )
        ctx.state = kernels, dropout, (bias, gamma, beta)
        ctx.save_for_backward(normalised, inverse_stds)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, dropout, parameters = ctx.state
        normalised, inverse_stds = ctx.saved_tensors
        x_grad = torch.empty_like(normalised)
        residual_grad = torch.empty_like(normalised) if ctx.needs_input_grad[2] else None
        kernels.add_norm_backward(
            grad.dtype,
            *grad.shape,
            _dropout(dropout),
            grad.contiguous(),
            normalised,
            inverse_stds,
            parameters[1],
            x_grad,
            residual_grad,
            *map(gradient_of, parameters),
        )
        return None, x_grad, residual_grad, None, None, None, None, None


class Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, qkv: Tensor, bias: Tensor | None, sequences: Sequences, heads: int, dropout: Dropout
    ) -> Tensor:
        tokens, hidden = len(qkv), qkv.shape[1] // 3
        shape = _Attention(
            len(sequences.offsets) - 1, heads, hidden // heads, address(sequences.offsets), address(bias)
        )
        context, log_sums = qkv.new_empty(tokens, hidden), torch.empty(tokens, heads)
        kernels.attention(qkv.dtype, shape, _dropout(dropout), qkv, context, log_sums)
        ctx.state = kernels, shape, bias, dropout, sequences  # `sequences` keeps the offsets of `shape` alive
        ctx.save_for_backward(qkv, log_sums)
        return context

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernels, shape, bias, dropout, _ = ctx.state
        qkv, log_sums = ctx.saved_tensors
        qkv_grad = torch.empty_like(qkv)
        kernels.attention_backward(qkv.dtype, shape, _dropout(dropout), qkv, log_sums, grad.contiguous(), qkv_grad)
        add_bias_gradient(kernels, qkv_grad, bias)
        return None, qkv_grad, None, None, None, None


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        results = torch.empty(3, len(logits))
        kernels.cross_entropy(logits.dtype, *logits.shape, logits, labels, results)
        ctx.state = kernels, labels, results[2]
        ctx.save_for_backward(logits)
        correct = results[1].count_nonzero()
        ctx.mark_non_differentiable(correct)
        return results[0].sum(), correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        kernels, labels, log_sums = ctx.state
        (logits,) = ctx.saved_tensors
        kernels.cross_entropy_backward(logits.dtype, *logits.shape, float(grad), labels, log_sums, logits)
        return None, logits.detach(), None
