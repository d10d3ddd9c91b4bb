"""Bias + activation, a gated activation, and dropout on its own. Tensors are [rows, columns]."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from briskbert.base.rounding import divide_up
from briskbert.ops.gpu.hashing import VARYING, dropout_arguments, kept_in_rows
from briskbert.ops.gpu.sums import TILE_COLUMNS, TILE_ROWS, add_parts, tile_grid
from briskbert.ops.settings import Activation, Dropout


@triton.jit
def _value_and_slope(x: tl.tensor, leak: tl.tensor, NAME: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if (NAME == "Gelu" or NAME == "SGelu") or NAME == "Silu":  # x * sigmoid(x * (linear + cubic * x²)), as on a CPU
        linear: tl.constexpr = 1.5957691216 if NAME == "Gelu" else 1.702 if NAME == "SGelu" else 1.0
        cubic: tl.constexpr = 1.5957691216 * 0.044715 if NAME == "Gelu" else 0.0
        gate = tl.sigmoid(x * (linear + cubic * x * x))
        slope = gate + x * gate * (1 - gate) * (linear + 3 * cubic * x * x)
    elif NAME == "GeluErf":
        gate = 0.5 + 0.5 * tl.erf(0.7071067812 * x)
        slope = gate + x * 0.3989422804 * tl.exp(-0.5 * x * x)
    else:
        gate = tl.where(x > 0, 1.0, leak)
        slope = gate
    return x * gate, slope


@triton.jit
def _tile(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [ROWS, 1] and columns [1, COLUMNS]. Neighbouring programs take neighbouring memory."""
    strips = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // strips * ROWS + tl.arange(0, ROWS)
    return row.to(tl.int64)[:, None], (tl.program_id(0) % strips * COLUMNS + tl.arange(0, COLUMNS))[None, :]


def _tiles(x: Tensor) -> tuple[int]:
    return (divide_up(len(x), TILE_ROWS) * divide_up(x.shape[1], TILE_COLUMNS),)


@triton.jit(do_not_specialize=["rows"])
def _activation(
    x: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    leak: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _tile(columns, ROWS, COLUMNS)
    at, inside = row * columns + column, (row < rows) & (column < columns)
    total = tl.load(x + at, inside).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, column < columns)
    value, _ = _value_and_slope(total, leak, NAME)
    tl.store(y + at, value, inside)


def bias_activation(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    y = torch.empty_like(x)
    _activation[_tiles(x)](x, bias, y, *x.shape, float(activation.leak), activation.name, TILE_ROWS, TILE_COLUMNS)
    return y


@triton.jit(do_not_specialize=["rows"])
def _activation_backward(
    y_grad: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    x_grad: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    leak: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    part, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    shift, sums = tl.zeros((COLUMNS,), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    if bias is not None:
        shift = tl.load(bias + column, column < columns, 0.0)
    for begin in tl.range(part * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=3):
        row = begin + tl.arange(0, ROWS)[:, None]
        at, inside = row.to(tl.int64) * columns + column, (row < rows) & (column < columns)
        _, slope = _value_and_slope(tl.load(x + at, inside, 0.0) + shift, leak, NAME)
        grad = tl.load(y_grad + at, inside, 0.0) * slope
        tl.store(x_grad + at, grad, inside)
        sums += grad
    tl.store(parts + part * columns + column, tl.sum(sums, 0), column < columns)


def bias_activation_backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, activation: Activation, total: Tensor | None
) -> Tensor:
    grid = tile_grid(x)
    x_grad, parts = torch.empty_like(x), x.new_empty(1, grid[0], x.shape[1], dtype=torch.float32)
    settings = float(activation.leak), activation.name, TILE_ROWS, TILE_COLUMNS
    _activation_backward[grid](grad, x, bias, x_grad, parts, *x.shape, *settings)
    add_parts(parts, (total,))
    return x_grad


@triton.jit(do_not_specialize=["rows"])
def _gated(
    x: tl.tensor,
    y_grad: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    leak: tl.tensor,
    NAME: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """From x [rows, 2 * columns]. The result is y, or x's gradient if y's is given."""
    row, column = _tile(columns, ROWS, COLUMNS)
    at, inside = row * 2 * columns + column, (row < rows) & (column < columns)
    value, slope = _value_and_slope(tl.load(x + at, inside).to(tl.float32), leak, NAME)
    gate = tl.load(x + at + columns, inside).to(tl.float32)
    if y_grad is None:
        tl.store(result + row * columns + column, value * gate, inside)
    else:
        grad = tl.load(y_grad + row * columns + column, inside).to(tl.float32)
        tl.store(result + at, grad * slope * gate, inside)
        tl.store(result + at + columns, grad * value, inside)


def gated_activation(x: Tensor, activation: Activation) -> Tensor:
    y = x.new_empty(len(x), x.shape[1] // 2)
    _gated[_tiles(y)](x, None, y, *y.shape, float(activation.leak), activation.name, TILE_ROWS, TILE_COLUMNS)
    return y


def gated_activation_backward(grad: Tensor, x: Tensor, activation: Activation) -> Tensor:
    x_grad, settings = torch.empty_like(x), (float(activation.leak), activation.name, TILE_ROWS, TILE_COLUMNS)
    _gated[_tiles(grad)](x, grad, x_grad, *grad.shape, *settings)
    return x_grad


@triton.jit(do_not_specialize=VARYING)
def _dropout(
    x: tl.tensor,
    y: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    keys: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, column = _tile(columns, ROWS, COLUMNS)
    at, inside = row * columns + column, (row < rows) & (column < columns)
    value = tl.load(x + at, inside).to(tl.float32)
    if keys is not None:
        value = tl.where(kept_in_rows(keys, site, threshold, row, rows, column), value * scale, 0.0)
    tl.store(y + at, value, inside)


def drop(x: Tensor, dropout: Dropout) -> Tensor:
    y = torch.empty_like(x)
    _dropout[_tiles(x)](x, y, *x.shape, *dropout_arguments(dropout), TILE_ROWS, TILE_COLUMNS)
    return y
