"""custom_ops.so through ctypes."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

INTERFACE_VERSION = 3
_PACKAGE = Path(__file__).resolve().parents[1]
_FEATURES = ("avx2", "avx512", "vnni", "bf16", "intel")  # the bits of briskbert_cpu_features
_TYPES = {torch.float32: 0, torch.bfloat16: 1}


class Unavailable(Exception):
    """Why the native kernels cannot be used."""


@cache
def _library() -> ctypes.CDLL:
    """From the wheel, or from the root of a checkout. BRISKBERT_CUSTOM_OPS names another build."""
    chosen = os.environ.get("BRISKBERT_CUSTOM_OPS")
    places = [Path(chosen)] if chosen else [_PACKAGE / "custom_ops.so", _PACKAGE.parent / "custom_ops.so"]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise Unavailable("custom_ops.so is not built (with a C++ compiler, run `make` or install again)")
    try:
        library = ctypes.CDLL(str(path))
        current = library.briskbert_interface_version() == INTERFACE_VERSION
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{error} (run `make clean` and `make`)") from None
    if not current:
        raise Unavailable(f"{path} is from another version (run `make`)")
    return library


def is_built() -> bool:
    try:
        _library()
    except Unavailable:
        return False
    return True


def cpu_features() -> set[str]:
    bits = _library().briskbert_cpu_features()
    return {name for bit, name in enumerate(_FEATURES) if bits >> bit & 1}


def instruction_sets() -> list[str]:
    """Those that this CPU runs, the fastest first."""
    return [name for name in ("avx512", "avx2") if name in cpu_features()] + ["portable"]


def structure(name: str, **fields: Any) -> Any:
    """A ctypes mirror of a C++ struct."""
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def address(tensor: Tensor | None) -> int | None:
    if tensor is None:
        return None
    if not tensor.is_contiguous() or not tensor.is_cpu:
        raise ValueError("the kernels take contiguous CPU tensors")
    return tensor.data_ptr()


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, Tensor):
        return ctypes.c_void_p(address(value))
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    if isinstance(value, torch.dtype):
        return ctypes.c_int64(_TYPES[value])
    return ctypes.byref(value)


class Kernels:
    """One instruction set's kernels, as methods. Every integer is an int64 in C++, and every float a double."""

    def __init__(self, instruction_set: str) -> None:
        if instruction_set not in instruction_sets():
            raise Unavailable(f"this CPU has no {instruction_set}, only {' and '.join(instruction_sets())}")
        self.instruction_set = instruction_set

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = getattr(_library(), f"briskbert_{self.instruction_set}_{name}")
        function.restype = None

        def call(*arguments: Any) -> None:
            function(*map(_argument, arguments))

        setattr(self, name, call)
        return call
