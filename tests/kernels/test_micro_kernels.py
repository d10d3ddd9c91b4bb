"""Each entry of the table of micro-kernels by itself, against numpy, and which of them each instruction set has."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

from briskbert.base.native import ENGINE, Kernels, Operands, Product, instruction_sets
from tests.helpers import ROOT

ENTRIES = {
    f"{name}-{kernel.name.decode()}": (Kernels(ENGINE, [Product], name), kernel)
    for name in instruction_sets()
    for kernel in Kernels(ENGINE, (), name).micro_kernels
    if kernel.instruction_set.decode() == name
}
LARGEST_IN_B = {Operands.INT16: 2047, Operands.INT8: 127, Operands.SEVEN_BIT_INT8: 63, Operands.GROUPED_INT8: 15}


def operand(kernel, rng, lines, words, is_b):
    """Returns the values [lines, words x values in a word], and the same as words [lines, words]."""
    kind = Operands(kernel.operands)
    shape = lines, words * kind.per_word
    if kind in LARGEST_IN_B:
        largest = LARGEST_IN_B[kind] if is_b else 32767 if kind == Operands.INT16 else 127
        offset = 0 if is_b or kind == Operands.INT16 else kernel.left_offset
        values = rng.integers(-largest - 1, largest, shape, endpoint=True) + offset
        return values, values.astype(np.int16 if kind == Operands.INT16 else np.uint8).view(np.float32)
    bits = rng.standard_normal(shape, np.float32).view(np.uint32) & (0xFFFF0000 if kind.per_word == 2 else 0xFFFFFFFF)
    words = (bits >> 16).astype(np.uint16) if kind.per_word == 2 else bits
    return bits.view(np.float32).astype(np.float64), words.view(np.float32)


@pytest.mark.parametrize(("kernels", "kernel"), ENTRIES.values(), ids=ENTRIES)
def test_every_shape_of_a_tile(kernels, kernel):
    rng, multiply = np.random.default_rng(0), kernels.function("multiply", "pppi")
    kind = np.int32 if kernel.operands in LARGEST_IN_B else np.float32
    widths = range(kernels.lanes, kernels.panel + 2 * kernels.lanes, kernels.lanes)
    for rows in range(1, 2 * kernel.tile_rows + 2):
        for columns in [kernels.panel] if kernel.operands == Operands.GROUPED_INT8 else widths:
            depth, transposed, add = int(rng.choice([1, 2, 7, 16, 31, 35])), *rng.integers(0, 2, 2).tolist()
            (a, a_words), (b, b_words) = (
                operand(kernel, rng, rows, depth, False),
                operand(kernel, rng, columns, depth, True),
            )
            a_words, b_words = (a_words.T if transposed else a_words).copy(), b_words.T.copy()
            c = rng.integers(-9, 9, (rows, columns)).astype(kind)
            expected = a @ b.T + c * add
            left = a_words.ctypes.data, *((1, rows) if transposed else (depth, 1))
            product = Product(rows, columns, depth, *left, b_words.ctypes.data, columns, c.ctypes.data, columns, add)
            multiply(ctypes.byref(kernel), ctypes.byref(product), b_words.ctypes.data, 1)
            np.testing.assert_allclose(c, expected.astype(kind), rtol=0, atol=1e-4, err_msg=str((rows, columns, depth)))


@pytest.mark.parametrize("name", instruction_sets())
def test_an_instruction_set_has_no_kernel_of_a_quicker_one(name):
    allowed = instruction_sets()[instruction_sets().index(name) :]
    used = [kernel.instruction_set.decode() for kernel in Kernels(ENGINE, (), name).micro_kernels]
    assert used[0] == name and set(used) <= set(allowed)


@pytest.mark.skipif("amx" not in instruction_sets() or "BRISKBERT_CUSTOM_OPS" not in os.environ, reason="make sanitize")
def test_amx_is_left_out_if_linux_refuses_its_registers():
    script = "from briskbert.base.native import instruction_sets; print(*instruction_sets())"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "SOFTWARE_REFUSES_TILES": "1"}
    listed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert listed.split() == instruction_sets()[1:]
