"""A linear layer's three products on the packed kernels of custom_ops/, in fp32, bf16 or int8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from briskbert.base.rounding import divide_up, round_up
from briskbert.config.sections import ACTIVATIONS
from briskbert.ops import abi
from briskbert.ops.library import Library
from briskbert.ops.quantization import GROUP
from briskbert.ops.settings import Activation


class PackedWeight:
    """A weight [outputs, inputs] as the right matrix of the forward product, of the input's gradient, or of both."""

    def __init__(self, products: "Products", shape: torch.Size, forward: bool, backward: bool) -> None:
        self._products, self._memory = products, list[Tensor]()
        self.outputs, self.inputs = shape
        self.version: int | None = None  # of the weight that it holds
        steps = self._allocate(self.outputs)
        depth = round_up(self.inputs, GROUP) if products.dtype == torch.int8 else self.inputs
        self.forward = self._matrix(depth, self.outputs, steps, forward)
        self.backward = self._matrix(self.outputs, self.inputs, steps, backward)

    def _allocate(self, words: int) -> int:
        self._memory.append(torch.empty(words))
        return self._memory[-1].data_ptr()

    def _matrix(self, depth: int, columns: int, steps: int, wanted: bool) -> Any:
        precision, padded = self._products.precision, round_up(columns, GROUP)
        panels = self._allocate(divide_up(depth, precision) * padded) if wanted else None
        return abi.Packed(depth, columns, precision, self._products.hardware_dot, panels, self._allocate(padded), steps)

    def fill(self, weight: Tensor) -> "PackedWeight":
        self._products.library.pack_weight(self.inputs, weight, self.forward, self.backward)
        self.version = weight._version
        return self


class RoundedRows(NamedTuple):
    """The input of an int8 product, which is also all that its weight's gradient needs."""

    integers: Tensor  # [rows, whole groups] uint8, rotated and with an offset
    steps: Tensor  # [rows]


class Products:
    """`dtype` is that of the operands inside the products. The tensors around them are fp32 or bf16."""

    def __init__(self, library: Library, dtype: torch.dtype) -> None:
        self.library, self.dtype = library, dtype
        self.precision, self.hardware_dot = 4 // dtype.itemsize, library.has_dot(dtype)
        self._packed = WeakTensorKeyDictionary()

    def packed(self, weight: Tensor, backward: bool) -> PackedWeight:
        """Packed once for each update. An fp32 copy would double the weights' memory, so it is made for each use."""
        if self.dtype == torch.float32:
            return PackedWeight(self, weight.shape, not backward, backward).fill(weight)
        packed: PackedWeight | None = self._packed.get(weight)
        if packed is None or (backward and not packed.backward.panels):
            packed = self._packed[weight] = PackedWeight(self, weight.shape, True, backward)
        return packed if packed.version == weight._version else packed.fill(weight)

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None, backward: bool = False) -> Tensor:
        """x · weightᵀ + bias. `backward` says that the input's gradient will follow, so one packing serves both."""
        packed = self.packed(weight, backward and self.dtype != torch.float32)
        y = x.new_empty(len(x), len(weight))
        self.library.float_product(x.dtype, len(x), x, packed.forward, bias, y)
        return y

    def round_rows(self, x: Tensor) -> RoundedRows:
        rounded = _empty_rows(x)
        self.library.round_rows(x.dtype, *x.shape, x, *rounded)
        return rounded

    def round_activated_rows(self, x: Tensor, bias: Tensor, activation: Activation) -> tuple[RoundedRows, Tensor]:
        """Of activation(x + bias), with its slopes as bytes."""
        rounded, slopes = _empty_rows(x), torch.empty(x.shape, dtype=torch.uint8)
        kind = ACTIVATIONS.index(activation.name), float(activation.leak)
        self.library.round_activated_rows(x.dtype, *x.shape, *kind, x, bias, *rounded, slopes)
        return rounded, slopes

    def int8_product(
        self, x: RoundedRows, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, backward: bool
    ) -> Tensor:
        y = torch.empty(len(x.steps), len(weight), dtype=dtype)
        self.library.int8_product(dtype, len(y), *x, self.packed(weight, backward).forward, bias, y)
        return y

    def input_gradient(self, grad: Tensor, weight: Tensor, slopes: Tensor | None = None) -> Tensor:
        packed, x_grad = self.packed(weight, True), grad.new_empty(len(grad), weight.shape[1])
        if self.dtype == torch.int8:
            self.library.int8_input_gradient(grad.dtype, len(grad), grad, packed.backward, slopes, x_grad)
        else:
            self.library.float_product(grad.dtype, len(grad), grad, packed.backward, None, x_grad)
        return x_grad

    def add_weight_gradient(self, grad: Tensor, x: Tensor, steps: Tensor | None, total: Tensor) -> None:
        """In int8, `x` and `steps` are a `RoundedRows`."""
        settings = grad.dtype, self.precision, self.hardware_dot, len(grad), *total.shape
        self.library.weight_gradient(*settings, grad, x, steps, total)


def _empty_rows(x: Tensor) -> RoundedRows:
    return RoundedRows(torch.empty(len(x), round_up(x.shape[1], GROUP), dtype=torch.uint8), torch.empty(len(x)))
