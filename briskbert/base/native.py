"""Loads the shared libraries that custom_ops/ builds, and asks them what this CPU can run. It needs no PyTorch."""

import ctypes
import os
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import cache
from itertools import count, dropwhile, takewhile
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError
from briskbert.base.machine import may_use

ENGINE, CUSTOM_OPS = "libengine.so", "custom_ops.so"
INTERFACE_VERSION = 11  # as in custom_ops/cpu.cpp

_PACKAGE = Path(__file__).resolve().parents[1]
_BUILDS = ("avx512", "avx2", "neon")  # the first bits of briskbert_cpu_features, the quickest first
_INTEL = 1 << len(_BUILDS)
_C_TYPES: dict[str, Any] = {"i": ctypes.c_int64, "d": ctypes.c_double, "p": ctypes.c_void_p}


class Unavailable(Exception):
    """The native kernels cannot be used. The message says why."""


@cache
def _load(name: str) -> ctypes.CDLL:
    """Looks in the wheel, then in a checkout's root. BRISKBERT_CUSTOM_OPS names another build, with its engine."""
    places = [_PACKAGE / name, _PACKAGE.parent / name]
    if chosen := os.environ.get("BRISKBERT_CUSTOM_OPS"):
        places = [Path(chosen) if name == CUSTOM_OPS else Path(chosen).parent / name]
    path = next((place.absolute() for place in places if place.is_file()), None)
    if path is None:
        raise Unavailable(f"{name} is not built (with a C++ compiler, run `make` or install again)")
    try:
        library = ctypes.CDLL(str(path))
        version = library.briskbert_interface_version()
    except (OSError, AttributeError) as error:
        raise Unavailable(f"{error} (run `make clean` and `make`)") from None
    if version != INTERFACE_VERSION:
        raise Unavailable(f"{path} is from another version (run `make`)")
    return library


def has_engine() -> bool:
    try:
        _load(ENGINE)
    except Unavailable:
        return False
    return True


def is_intel() -> bool:
    return bool(_load(ENGINE).briskbert_cpu_features() & _INTEL)


def struct(name: str, *groups: tuple[Any, str]) -> Any:
    """Mirrors a C struct. Each group is a type and the names of the fields that have it, as in a line of C."""
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


class Operands(IntEnum):
    """What a micro-kernel multiplies, as custom_ops/micro_kernel.h explains it."""

    FLOAT = 0
    BFLOAT16 = 1
    INT16 = 2
    INT8 = 3
    SEVEN_BIT_INT8 = 4
    GROUPED_INT8 = 5

    @property
    def per_word(self) -> int:
        return 1 if self == Operands.FLOAT else 2 if self < Operands.INT8 else 4


MicroKernel = struct(
    "MicroKernel",
    (ctypes.c_char_p, "name instruction_set"),
    (ctypes.c_int64, "operands"),
    (ctypes.CFUNCTYPE(ctypes.c_bool), "is_supported"),
    (ctypes.c_void_p, "tile"),
    (ctypes.c_int64, "tile_rows row_step block_rows left_offset reads_rows"),
    (ctypes.c_void_p, "pack"),
)

Product = struct(  # for the function `multiply`, with which tests and benchmarks reach one micro-kernel
    "Product",
    (ctypes.c_int64, "rows columns depth a a_row_stride a_depth_stride b b_stride c c_stride"),
    (ctypes.c_bool, "add"),
)


@cache
def _table(library: str, build: str) -> list[Any]:
    """A build's micro-kernels that this CPU runs, the quickest first."""
    entry = _load(library)[f"briskbert_{build}_micro_kernel"]
    entry.restype, entry.argtypes = ctypes.POINTER(MicroKernel), [ctypes.c_int64]
    kernels = [pointer.contents for pointer in takewhile(bool, map(entry, count()))]
    return [kernel for kernel in kernels if not kernel.is_supported or kernel.is_supported()]


def _builds() -> dict[str, str]:
    """Gives each instruction set's build. Raises Unavailable without the engine's library, which every install has."""
    features = _load(ENGINE).briskbert_cpu_features()
    builds = [build for bit, build in enumerate(_BUILDS) if features >> bit & 1 and may_use(build)] + ["portable"]
    named = {kernel.instruction_set.decode(): build for build in builds for kernel in _table(ENGINE, build)}
    return {name: build for name, build in named.items() if may_use(name)}


def instruction_sets() -> list[str]:
    """Lists the values of --kernels that this CPU runs, the quickest first."""
    return list(_builds())


class Kernels:
    """One instruction set's build of the functions in one library, and its micro-kernels."""

    def __init__(self, library: str, structs: Iterable[Any], instruction_set: str, extensions: bool = True) -> None:
        """Without `extensions`, the kernels run as on a CPU that has only what the build assumes."""
        self.native = _load(library)
        for mirror in (MicroKernel, *structs):
            if self.native[f"briskbert_portable_size_of_{mirror.__name__}"]() != ctypes.sizeof(mirror):
                raise Unavailable(f"{library} is from another version (run `make`)")
        self.instruction_set, self.build = instruction_set, _builds()[instruction_set]
        self.lanes, self.panel = (self.native[f"briskbert_{self.build}_{size}"]() for size in ("lanes", "panel"))
        # A set has its own micro-kernels, and those of the slower sets.
        table = dropwhile(
            lambda kernel: kernel.instruction_set.decode() != instruction_set, _table(library, self.build)
        )
        self.micro_kernels = [kernel for kernel in table if extensions or not kernel.is_supported]

    def quickest(self, *operands: Operands) -> Any:
        """Returns the quickest micro-kernel that multiplies any of these."""
        return next(kernel for kernel in self.micro_kernels if kernel.operands in operands)

    def has_instruction(self, operands: Operands) -> bool:
        """Says whether an extension of the CPU multiplies and adds this narrow type."""
        return any(kernel.operands == operands and kernel.is_supported for kernel in self.micro_kernels)

    def function(self, name: str, signature: str) -> Callable[..., None]:
        """The signature has a letter for each argument: i is an int64 or an enum, d a double, and p a pointer."""
        function = self.native[f"briskbert_{self.build}_{name}"]
        function.restype, function.argtypes = None, [_C_TYPES[letter] for letter in signature]
        return function


def chosen_instruction_set(asked: str) -> str:
    """Resolves `--kernels`, and refuses a set that cannot run here."""
    sets = instruction_sets()
    if asked not in ("auto", "reference", *sets):
        cause = "this CPU lacks them" if may_use(asked) else "ATEN_CPU_CAPABILITY rules them out"
        raise InputError(f"--kernels {asked}: {cause}. Leave the flag out, or choose from {', '.join(sets)}.")
    return sets[0] if asked == "auto" else asked


def next_instruction_set(failed: str) -> str:
    """The one to offer when kernels fail their check."""
    sets = [*instruction_sets(), "reference"]
    return sets[sets.index(failed) + 1]


def has_bf16_kernels(instruction_set: str = "auto") -> bool:
    return Kernels(ENGINE, (), chosen_instruction_set(instruction_set)).has_instruction(Operands.BFLOAT16)
