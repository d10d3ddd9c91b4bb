"""The operations of `plain.Ops` on cuBLAS's products and our Triton kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from briskbert.ops.functions import KernelOps
from briskbert.ops.gpu import activation, attention, cross_entropy, embedding, layer_norm, rotary, sums
from briskbert.ops.kernels import KernelSet
from briskbert.ops.plain import CudaOps, Ops
from briskbert.ops.settings import Attention

_ALIGNMENT = 16  # tensor cores and wide loads want rows in such steps, which a vocabulary of 30,522 is not


def _aligned_parts(grad: Tensor) -> list[slice]:
    """A padded gradient's columns: most of them, and the odd few, with which cuBLAS has a third of its rate."""
    most = grad.shape[1] // _ALIGNMENT * _ALIGNMENT
    return [slice(None)] if grad.is_contiguous() else [slice(most), slice(most, None)]


class TritonKernels(KernelSet):
    embed = staticmethod(embedding.embed)
    embed_backward = staticmethod(embedding.embed_backward)
    add_column_sums = staticmethod(sums.add_column_sums)
    dropout = staticmethod(activation.drop)
    bias_activation = staticmethod(activation.bias_activation)
    bias_activation_backward = staticmethod(activation.bias_activation_backward)
    gated_activation = staticmethod(activation.gated_activation)
    gated_activation_backward = staticmethod(activation.gated_activation_backward)
    rotary = staticmethod(rotary.rotary)
    add_norm = staticmethod(layer_norm.add_norm)
    add_norm_backward = staticmethod(layer_norm.add_norm_backward)
    attention_backward = staticmethod(attention.attention_backward)
    attention = staticmethod(attention.attention)
    cross_entropy_backward = staticmethod(cross_entropy.cross_entropy_backward)
    cross_entropy = staticmethod(cross_entropy.cross_entropy)

    def product(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        outputs, spare = len(matrix), -len(matrix) % _ALIGNMENT
        if not spare or outputs < _ALIGNMENT:
            return super().product(x, matrix, bias)
        bias = None if bias is None else functional.pad(bias, (0, spare))
        return super().product(x, functional.pad(matrix, (0, 0, 0, spare)), bias)[:, :outputs]

    def input_gradient(self, grad: Tensor, matrix: Tensor) -> Tensor:
        most, *rest = _aligned_parts(grad)
        x_grad = grad[:, most] @ matrix[most]
        for part in rest:
            x_grad.addmm_(grad[:, part], matrix[part])
        return x_grad

    def add_weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor) -> None:
        for part in _aligned_parts(grad):
            if x.dtype == total.dtype:
                total[part].addmm_(grad[:, part].T, x)
            else:
                torch.addmm(total[part], grad[:, part].T, x, out_dtype=total.dtype, out=total[part])

    def readable(self, x: Tensor) -> Tensor:
        """The padded rows that `product` makes stay as they are."""
        width = x.shape[1] + -x.shape[1] % _ALIGNMENT
        whole = x.untyped_storage().nbytes() == len(x) * width * x.itemsize and not x.storage_offset()
        return x if whole and x.stride() == (width, 1) else x.contiguous()


class TritonOps(KernelOps, CudaOps):
    name = "triton"
    cuts_by_padded_size = False

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(TritonKernels(), dtype)

    def attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None = None) -> Tensor:
        if not attention.fits(qkv, settings):
            return Ops.attention(self, qkv, settings, relative)
        return super().attention(qkv, settings, relative)
