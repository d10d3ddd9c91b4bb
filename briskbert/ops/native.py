"""The operations of `plain.Ops` on the C++ kernels. Whatever indexes memory is checked here first."""

from collections.abc import Sequence
from ctypes import c_double, c_int64

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from briskbert.ops.cpu import CpuKernels
from briskbert.ops.functions import KernelOps
from briskbert.ops.library import Kernels, structure
from briskbert.ops.plain import IGNORED
from briskbert.ops.settings import AdamStep, SgdStep

_AdamStep = structure("AdamStep", **{name: c_int64 if name == "key" else c_double for name in AdamStep._fields})
_SgdStep = structure("SgdStep", **dict.fromkeys(SgdStep._fields, c_double))


def _checked(indices: Tensor, least: int, count: int, what: str) -> Tensor:
    indices = indices.to(torch.int64).contiguous()
    values = indices.numpy()
    if len(values) and not least <= values.min() <= values.max() < count:
        raise IndexError(f"{what} {values.min()} to {values.max()} do not all lie below {count}")
    return indices


class NativeOps(KernelOps):
    def __init__(self, library: Kernels, dtype: torch.dtype = torch.float32) -> None:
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
        self.library.adam_step(weight.numel(), m.dtype, v.dtype, _AdamStep(*step), weight, grad, m, v)
        increment_version(weight)

    def sgd_step(self, weight: Tensor, grad: Tensor, velocity: Tensor, step: SgdStep) -> None:
        self.library.sgd_step(weight.numel(), _SgdStep(*step), weight, grad, velocity)
        increment_version(weight)
