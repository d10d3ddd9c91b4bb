"""A linear layer's three products on the packed kernels of custom_ops/, in fp32, bf16 or int8."""

from collections.abc import Sequence
from ctypes import pointer
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from briskbert.base.native import Operands
from briskbert.base.rounding import divide_up, round_up
from briskbert.config.sections import ACTIVATIONS
from briskbert.ops import abi
from briskbert.ops.functions import Differentiable, Gradients, gradient_of
from briskbert.ops.kernels import Saved
from briskbert.ops.library import Library
from briskbert.ops.quantization import GROUP
from briskbert.ops.settings import Activation

_OPERANDS = {
    torch.float32: [Operands.FLOAT],
    torch.bfloat16: [Operands.BFLOAT16],
    torch.int8: [Operands.INT8, Operands.SEVEN_BIT_INT8],
}


class PackedWeight:
    """A weight [outputs, inputs] as the right matrix of the forward product, of the input's gradient, or of both."""

    def __init__(self, products: "Products", shape: torch.Size, forward: bool, backward: bool) -> None:
        self._products, self._memory = products, list[Tensor]()
        self.outputs, self.inputs = shape
        self.version: int | None = None  # of the weight that it holds
        scales = self._allocate(self.outputs)
        depth = round_up(self.inputs, GROUP) if products.dtype == torch.int8 else self.inputs
        self.forward = self._matrix(depth, self.outputs, scales, forward)
        self.backward = self._matrix(self.outputs, self.inputs, scales, backward)

    def _allocate(self, words: int) -> int:
        self._memory.append(torch.empty(words))
        return self._memory[-1].data_ptr()

    def _matrix(self, depth: int, columns: int, scales: int, wanted: bool) -> Any:
        kernel, padded = self._products.kernel, round_up(columns, GROUP)
        panels = self._allocate(divide_up(depth, Operands(kernel.operands).per_word) * padded) if wanted else None
        return abi.Packed(depth, columns, pointer(kernel), panels, self._allocate(padded), scales)

    def fill(self, weight: Tensor) -> "PackedWeight":
        self._products.library.pack_weight(self.inputs, weight, self.forward, self.backward)
        self.version = weight._version
        return self


class Products:
    """`dtype` is that of the operands inside the products. The tensors around them are fp32 or bf16."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.library, self.dtype = library, dtype
        self.kernel = library.quickest(*_OPERANDS[dtype])
        self._packed = WeakTensorKeyDictionary()

    def packed(self, weight: Tensor, backward: bool) -> PackedWeight:
        """Packed once for each update. An fp32 copy would double the weights' memory, so it is made for each use."""
        if self.dtype == torch.float32:
            return PackedWeight(self, weight.shape, not backward, backward).fill(weight)
        packed: PackedWeight | None = self._packed.get(weight)
        if packed is None or (backward and not packed.backward.panels):
            packed = self._packed[weight] = PackedWeight(self, weight.shape, True, backward)
        return packed if packed.version == weight._version else packed.fill(weight)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """As in `functions.py`, the parameters' gradients are added in place."""
        needs_grad = x.requires_grad  # If so, one packing serves both the product and the input's gradient.

        def forward() -> tuple[Tensor, Sequence[Tensor | None]]:
            y, saved = x.new_empty(len(x), len(weight)), (x, None) if self.dtype.is_floating_point else _int8_rows(x)
            packed = self.packed(weight, needs_grad and self.dtype != torch.float32)
            if self.dtype.is_floating_point:
                self.library.float_product(x.dtype, len(x), x, packed.forward, bias, y)
            else:
                self.library.round_rows(x.dtype, *x.shape, self.kernel.left_offset, x, *saved)
                self.library.int8_product(x.dtype, len(x), *saved, packed.forward, bias, y)
            return y, saved if weight.requires_grad else ()

        def backward(grad: Tensor, *saved: Tensor) -> Gradients:
            grad = grad.contiguous()
            self._add_bias_gradient(grad, bias)
            self._add_weight_gradient(grad, saved, weight)
            return [self.input_gradient(grad, weight)] if needs_grad else []

        return Differentiable.apply(forward, backward, x, weight, bias)

    def activated_linear(self, x: Tensor, bias: Tensor, activation: Activation, weight: Tensor) -> Tensor:
        """This is for int8. It saves two bytes for each value of x: the activation's result, and its slope."""

        def forward() -> tuple[Tensor, Saved]:
            y, rows, slopes = x.new_empty(len(x), len(weight)), _int8_rows(x), torch.empty(x.shape, dtype=torch.uint8)
            kind = ACTIVATIONS.index(activation.name), float(activation.leak)
            self.library.round_activated_rows(x.dtype, *x.shape, *kind, self.kernel.left_offset, x, bias, *rows, slopes)
            packed = self.packed(weight, x.requires_grad or bias.requires_grad or weight.requires_grad)
            self.library.int8_product(x.dtype, len(x), *rows, packed.forward, None, y)
            return y, (slopes, *(rows if weight.requires_grad else ()))

        def backward(grad: Tensor, slopes: Tensor, *rows: Tensor) -> Gradients:
            grad = grad.contiguous()
            self._add_weight_gradient(grad, rows, weight)
            x_grad = self.input_gradient(grad, weight, slopes)
            self._add_bias_gradient(x_grad, bias)
            return [x_grad]

        return Differentiable.apply(forward, backward, x, bias, weight)

    def input_gradient(self, grad: Tensor, weight: Tensor, slopes: Tensor | None = None) -> Tensor:
        packed, x_grad = self.packed(weight, True), grad.new_empty(len(grad), weight.shape[1])
        if self.dtype == torch.int8:
            self.library.int8_input_gradient(grad.dtype, len(grad), grad, packed.backward, slopes, x_grad)
        else:
            self.library.float_product(grad.dtype, len(grad), grad, packed.backward, None, x_grad)
        return x_grad

    def _add_weight_gradient(self, grad: Tensor, saved: Saved, weight: Tensor) -> None:
        if (total := gradient_of(weight)) is not None:
            settings = grad.dtype, self.kernel, len(grad), *total.shape
            self.library.weight_gradient(*settings, grad, *saved, total)

    def _add_bias_gradient(self, grad: Tensor, bias: Tensor | None) -> None:
        if (total := gradient_of(bias)) is not None:
            self.library.add_column_sums(grad.dtype, *grad.shape, grad, total)


def _int8_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Makes room for x quantised: uint8 [rows, whole groups], rotated and with an offset, and the scales [rows]."""
    return torch.empty(len(x), round_up(x.shape[1], GROUP), dtype=torch.uint8), torch.empty(len(x))
