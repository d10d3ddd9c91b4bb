"""Sums over rows, for the gradients of biases and norms.

Each program adds up rows of its own, and a second kernel adds those parts in order. Atomic additions would be
quicker to write, but a run would not repeat.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from briskbert.base.rounding import divide_up
from briskbert.ops.kernels import Totals

TILE_ROWS, TILE_COLUMNS = 4, 512


@cache
def multiprocessors(device: torch.device) -> int:
    """A kernel that walks down the rows starts only so many programs for each as can run at once."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def tile_grid(x: Tensor) -> tuple[int, int]:
    """For a kernel whose programs each walk down a strip of columns: the parts, and the strips."""
    strips = divide_up(x.shape[1], TILE_COLUMNS)
    return max(1, min(divide_up(len(x), TILE_ROWS), 4 * multiprocessors(x.device) // strips)), strips


@triton.jit
def _add_if(chosen: tl.tensor, total: tl.tensor, column: tl.tensor, inside: tl.tensor, added: tl.tensor) -> None:
    if total is not None:  # noqa: SIM102 (decided while compiling)
        if chosen:
            tl.store(total + column, tl.load(total + column, inside) + added, inside)


@triton.jit(do_not_specialize=["count"])
def _add_parts(
    parts: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, count: tl.tensor, columns: tl.tensor
) -> None:
    which, column = tl.program_id(1), tl.program_id(0) * 16 + tl.arange(0, 16)
    inside = column < columns
    sums = tl.zeros((256, 16), tl.float32)
    for begin in range(0, count, 256):
        part = begin + tl.arange(0, 256)[:, None]
        sums += tl.load(parts + (which * count + part) * columns + column, (part < count) & inside, 0.0)
    added = tl.sum(sums, 0)
    _add_if(which == 0, first, column, inside, added)
    _add_if(which == 1, second, column, inside, added)
    _add_if(which == 2, third, column, inside, added)


def add_parts(parts: Tensor, totals: Totals) -> None:
    """Adds `parts` [totals, count, columns] to up to three totals [columns]."""
    if any(total is not None for total in totals):
        _, count, columns = parts.shape
        _add_parts[divide_up(columns, 16), len(totals)](parts, *(*totals, None, None)[:3], count, columns)


@triton.jit(do_not_specialize=["rows"])
def _column_sums(
    x: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for begin in tl.range(part * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=3):
        row = begin + tl.arange(0, ROWS)[:, None]
        sums += tl.load(x + row.to(tl.int64) * stride + column, (row < rows) & (column < stride), 0.0)
    tl.store(parts + part * columns + column, tl.sum(sums, 0), column < columns)


def add_column_sums(x: Tensor, total: Tensor) -> None:
    grid = tile_grid(x)
    parts = x.new_empty(1, grid[0], x.shape[1], dtype=torch.float32)
    _column_sums[grid](x, parts, *x.shape, row_stride(x), TILE_ROWS, TILE_COLUMNS)
    add_parts(parts, (total,))


def row_stride(x: Tensor) -> int:
    """Library read rows up to this, and then leave the padding out: a load is only wide if its mask is coarse."""
    return x.shape[1] if x.is_contiguous() else x.stride(0)
