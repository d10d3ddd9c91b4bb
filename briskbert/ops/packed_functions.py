"""The packed products as autograd functions. As in `functions.py`, parameters' gradients are added in place."""

from typing import Any

from torch import Tensor
from torch.autograd import Function

from briskbert.ops.functions import Gradients, gradient_of
from briskbert.ops.packed import Products
from briskbert.ops.settings import Activation


def _add_bias_gradient(products: Products, grad: Tensor, bias: Tensor | None) -> None:
    if (total := gradient_of(bias)) is not None:
        products.library.add_column_sums(grad.dtype, *grad.shape, grad, total)


class PackedLinear(Function):
    @staticmethod
    def forward(ctx: Any, products: Products, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.state, backward = (products, weight, bias), ctx.needs_input_grad[1]
        kept: tuple[Tensor, Tensor | None]
        if products.dtype.is_floating_point:
            kept, y = (x, None), products.product(x, weight, bias, backward)
        else:
            rounded = products.round_rows(x)
            kept, y = (rounded.integers, rounded.steps), products.int8_product(rounded, weight, bias, x.dtype, backward)
        ctx.save_for_backward(*(kept if weight.requires_grad else ()))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        products, weight, bias = ctx.state
        grad = grad.contiguous()
        _add_bias_gradient(products, grad, bias)
        if (total := gradient_of(weight)) is not None:
            products.add_weight_gradient(grad, *ctx.saved_tensors, total)
        return None, products.input_gradient(grad, weight) if ctx.needs_input_grad[1] else None, None, None


class ActivatedInt8Linear(Function):
    """It keeps two bytes for each value of x: the activation's result, and its slope."""

    @staticmethod
    def forward(
        ctx: Any, products: Products, x: Tensor, bias: Tensor, activation: Activation, weight: Tensor
    ) -> Tensor:
        rounded, slopes = products.round_activated_rows(x, bias, activation)
        ctx.state = products, bias, weight
        ctx.save_for_backward(slopes, *(rounded if weight.requires_grad else ()))
        return products.int8_product(rounded, weight, None, x.dtype, any(ctx.needs_input_grad))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (products, bias, weight), (slopes, *rounded) = ctx.state, ctx.saved_tensors
        grad = grad.contiguous()
        if (total := gradient_of(weight)) is not None:
            products.add_weight_gradient(grad, *rounded, total)
        x_grad = products.input_gradient(grad, weight, slopes)
        _add_bias_gradient(products, x_grad, bias)
        return None, x_grad, None, None, None
