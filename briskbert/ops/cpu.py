"""The operations on the C++ kernels of custom_ops/."""

from collections.abc import Sequence
from ctypes import c_double, c_void_p, pointer
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.nn.functional import pad

from briskbert.base.native import Operands, instruction_sets, is_intel
from briskbert.base.rounding import divide_up, round_up_in_steps
from briskbert.config.sections import ACTIVATIONS
from briskbert.data.examples import IGNORED
from briskbert.ops import abi
from briskbert.ops.functions import KernelOps
from briskbert.ops.int8 import slope_fits_a_byte
from briskbert.ops.kernels import KernelSet, Saved, Totals
from briskbert.ops.library import Library, address
from briskbert.ops.packed import Products
from briskbert.ops.settings import Activation, AdamStep, Attention, Dropout, Norm, SgdStep
from briskbert.spec.relative import RelativeKind


def _dropout(dropout: Dropout | None) -> Any:
    if dropout is None or not dropout.threshold:
        return abi.Dropout()
    return abi.Dropout(address(dropout.keys), dropout.site, dropout.threshold, dropout.scale)


def _activation(x: Tensor, activation: Activation) -> tuple[object, ...]:
    return x.dtype, *x.shape, ACTIVATIONS.index(activation.name), float(activation.leak)


def _with_rounded_rows(x: Tensor) -> Tensor:
    """PyTorch compiles a bf16 product for each new row count. Zeros bring it up to one of eight in each octave."""
    return pad(x, (0, 0, 0, round_up_in_steps(len(x), 32, 8) - len(x))) if x.dtype == torch.bfloat16 else x


class CpuKernels(KernelSet):
    """Its products are PyTorch's, for where those are quicker than the packed ones."""

    def __init__(self, library: Library) -> None:
        self.library = library
        self._attention_kernels = dict.fromkeys((torch.float32, torch.bfloat16), library.quickest(Operands.FLOAT))
        if library.has_instruction(Operands.BFLOAT16) and not (narrow := library.quickest(Operands.BFLOAT16)).pack:
            self._attention_kernels[torch.bfloat16] = narrow

    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        y = super().product(_with_rounded_rows(x), matrix, bias)
        return y if len(y) == len(x) else y[: len(x)].clone()  # autograd forbids changing a view in place

    def input_gradient(self, grad: Tensor, matrix: Tensor) -> Tensor:
        return super().input_gradient(_with_rounded_rows(grad), matrix)[: len(grad)]

    def add_weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor) -> None:
        super().add_weight_gradient(_with_rounded_rows(grad), _with_rounded_rows(x), total)

    def _attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None) -> tuple[Any, ...]:
        """Returns the arguments with which both passes begin. The third is the number of groups of sequences."""
        sequences, heads, dropout, window, relative_kind = settings
        count = groups = len(sequences.offsets) - 1
        kernel = self._attention_kernels[torch.float32 if relative_kind is RelativeKind.PRODUCTS else qkv.dtype]
        shape = count, heads, qkv.shape[1] // (3 * heads), pointer(kernel), -1 if window is None else window
        layout = abi.Attention(*shape, address(sequences.offsets))
        if relative is not None:
            columns = heads if relative_kind is RelativeKind.BIAS else qkv.shape[1]
            if (*relative.shape, relative.dtype) != (2 * sequences.longest - 1, columns, qkv.dtype):
                raise ValueError("the relative table must have qkv's type, and a row for each distance")
            layout.relative_kind, layout.reach, layout.relative = relative_kind, len(relative) // 2, address(relative)
            # Each group has its own copy of the table, so there are only as many as keep the threads busy.
            groups = min(count, divide_up(4 * torch.get_num_threads(), heads))
        return qkv.dtype, layout, groups, _dropout(dropout)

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

    def bias_activation(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        y = torch.empty_like(x)
        self.library.bias_activation(*_activation(x, activation), x, bias, y)
        return y

    def bias_activation_backward(
        self, grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, total: Tensor | None
    ) -> Tensor:
        x_grad = torch.empty_like(x)
        self.library.bias_activation_backward(*_activation(x, activation), x, bias, grad, x_grad, total)
        return x_grad

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        y = x.new_empty(len(x), x.shape[1] // 2)
        self.library.gated_activation(*_activation(y, activation), x, y)
        return y

    def gated_activation_backward(self, grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
        x_grad = torch.empty_like(x)
        self.library.gated_activation_backward(*_activation(grad, activation), x, grad, x_grad)
        return x_grad

    def rotary(self, qkv: Tensor, positions: Tensor, angles: Tensor, direction: float) -> Tensor:
        turned, size = torch.empty_like(qkv), angles.shape[1]
        shape = len(qkv), qkv.shape[1] // (3 * size), size
        positions = _checked(positions, 0, len(angles), "positions")
        self.library.rotary(qkv.dtype, *shape, direction, positions, angles, qkv, turned)
        return turned

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm, dtype: torch.dtype) -> tuple[Tensor, Saved]:
        y = torch.empty_like(x, dtype=dtype)
        saved = torch.empty_like(y), torch.empty(len(x))  # normalised, and inverse stds
        settings = x.dtype, dtype, *x.shape, float(norm.eps), _dropout(norm.dropout)
        self.library.add_norm(*settings, x, norm.bias, residual, norm.gamma, norm.beta, y, *saved)
        return y, saved

    def add_norm_backward(
        self, grad: Tensor, saved: Saved, norm: Norm, residual: bool, totals: Totals, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        results = torch.empty_like(grad, dtype=dtype), torch.empty_like(grad, dtype=dtype) if residual else None
        settings = dtype, grad.dtype, *grad.shape, _dropout(norm.dropout)
        self.library.add_norm_backward(*settings, grad, *saved, norm.gamma, *results, *totals)
        return results

    def attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None) -> tuple[Tensor, Saved]:
        context, log_sums = qkv.new_empty(len(qkv), qkv.shape[1] // 3), torch.empty(len(qkv), settings.heads)
        self.library.attention(*self._attention(qkv, settings, relative), qkv, context, log_sums)
        return context, (qkv, log_sums)

    def attention_backward(
        self, grad: Tensor, saved: Saved, settings: Attention, relative: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        qkv_grad, arguments = torch.empty_like(saved[0]), self._attention(saved[0], settings, relative)
        parts = None if relative is None else torch.zeros(arguments[2], *relative.shape)
        self.library.attention_backward(*arguments, *saved, grad, qkv_grad, parts)
        return qkv_grad, None if parts is None else parts.sum(0).to(grad.dtype)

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
        self._fp32 = Products(library, torch.float32)
        self._bf16 = Products(library, torch.bfloat16) if library.has_instruction(Operands.BFLOAT16) else self._fp32
        self._leaves_amx_to_pytorch = self.name == "avx512" and "amx" in instruction_sets()
        # On AMD's CPUs, MKL leaves AVX-512 unused and is slow on few rows.
        self._has_untuned_blas = library.build in ("avx512", "avx2") and not is_intel()

    def _products(self, x: Tensor, weight: Tensor) -> Products | None:
        """None where PyTorch's are quicker, which they can be only for large weights."""
        small = weight.numel() <= 2**18
        if x.dtype == torch.bfloat16:
            return None if self._leaves_amx_to_pytorch and not small else self._bf16
        suits_avx2 = len(x) >= 8 and (len(x) <= 512 or weight.numel() <= 2**20)
        is_quicker = self._has_untuned_blas and (self.library.build == "avx512" or suits_avx2)
        return self._fp32 if small or is_quicker else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        products = self._products(x, weight) if x.numel() and weight.numel() else None
        return products.linear(x.contiguous(), weight, bias) if products else super().linear(x, weight, bias)

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        rows = [_checked(index, 0, len(table), "rows") for table, index in zip(tables, indices, strict=True)]
        return super().embed(tables, rows)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return super().cross_entropy(logits, _checked(labels, IGNORED, logits.shape[1], "labels"))

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        norms = [c_double() for _ in tensors]
        for tensor, norm in zip(tensors, norms, strict=True):
            self.library.squared_norm(tensor.numel(), None, tensor, norm)
        return torch.tensor([norm.value for norm in norms], dtype=torch.float64)

    def adam_step(self, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: AdamStep) -> None:
        self.library.adam_step(weight.numel(), None, m.dtype, v.dtype, abi.AdamStep(*step), weight, grad, m, v)
        increment_version(weight)

    def sgd_step(self, weight: Tensor, grad: Tensor, velocity: Tensor, step: SgdStep) -> None:
        self.library.sgd_step(weight.numel(), abi.SgdStep(*step), weight, grad, velocity)
        increment_version(weight)


class CpuInt8Ops(CpuOps):
    """For the encoder's layers. `int8.py` has the mathematics."""

    def __init__(self, library: Library, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(library, dtype)
        self._int8 = Products(library, torch.int8)

    def _products(self, x: Tensor, weight: Tensor) -> Products:
        return self._int8

    def activated_linear(self, x: Tensor, bias: Tensor, activation: Activation, weight: Tensor) -> Tensor:
        if not x.numel() or not slope_fits_a_byte(activation):
            return super().activated_linear(x, bias, activation, weight)
        return self._int8.activated_linear(x.contiguous(), bias, activation, weight)
