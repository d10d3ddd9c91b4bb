"""Calls the training kernels of custom_ops.so on PyTorch's tensors."""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from briskbert.base.native import CUSTOM_OPS, Kernels
from briskbert.ops.abi import SIGNATURES, STRUCTS

_TYPES = {torch.float32: 0, torch.bfloat16: 1}
# The fields of `OpenMp` in custom_ops/openmp.h.
_OPENMP = "GOMP_parallel", "GOMP_barrier", "omp_get_thread_num", "omp_get_num_threads", "omp_get_max_threads"


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError("the kernels take contiguous CPU tensors")
    return tensor.data_ptr()


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return address(value)
    if isinstance(value, torch.dtype):
        return _TYPES[value]
    return value if isinstance(value, int | float) else ctypes.byref(value)


@cache
def _share_threads(library: ctypes.CDLL) -> None:
    """Hands over the OpenMP runtime that PyTorch is linked to. Without one, the kernels stay on the calling thread."""
    if torch.backends.openmp.is_available():
        # On Linux a runtime that is loaded for the whole process, as by LD_PRELOAD, comes first for PyTorch too.
        # Otherwise the handle of PyTorch's module finds the symbols of all that it depends on.
        is_global = sys.platform == "linux" and hasattr(ctypes.CDLL(None), _OPENMP[0])
        linked = ctypes.CDLL(None if is_global else torch._C.__file__)
        functions = [ctypes.cast(linked[name], ctypes.c_void_p) for name in _OPENMP]
        library.briskbert_use_openmp((ctypes.c_void_p * len(functions))(*functions))


class Library(Kernels):
    """One instruction set's kernels, as methods."""

    def __init__(self, instruction_set: str, extensions: bool = True) -> None:
        super().__init__(CUSTOM_OPS, STRUCTS, instruction_set, extensions)
        _share_threads(self.native)

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in SIGNATURES:
            raise AttributeError(name)
        function = self.function(name, SIGNATURES[name])

        def call(*arguments: Any) -> None:
            function(*map(_argument, arguments))

        setattr(self, name, call)
        return call
