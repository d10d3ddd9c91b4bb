"""The sum of one row from each of several tables, and its sparse gradient, without atomic additions."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from briskbert.base.rounding import divide_up

_TOKENS, _COLUMNS = 32, 128


@triton.jit
def _embed(tables: tl.tuple, indices: tl.tuple, y: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for at in tl.static_range(len(tables)):
        total += tl.load(tables[at] + tl.load(indices[at] + token) * columns + column, column < columns)
    tl.store(y + token * columns + column, total, column < columns)


def embed(tables: Sequence[Tensor], indices: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    y = tables[0].new_empty(len(indices[0]), tables[0].shape[1], dtype=dtype)
    _embed[(len(y),)](tuple(tables), tuple(indices), y, y.shape[1], triton.next_power_of_2(y.shape[1]))
    return y


@triton.jit(do_not_specialize=["tokens"])
def _embed_backward(
    grad: tl.tensor,
    indices: tl.tensor,
    order: tl.tensor,
    total: tl.tensor,
    left_over: tl.tensor,
    tokens: tl.tensor,
    columns: tl.tensor,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    within = tl.arange(0, TOKENS)[:, None]
    place = chunk * TOKENS + within
    index, real = tl.load(indices + place, place < tokens, -1), (place < tokens) & (column < columns)
    token = place.to(tl.int64) if order is None else tl.load(order + place, place < tokens, 0)
    values = tl.load(grad + token * columns + column, real, 0.0)
    same = tl.where(index == tl.trans(index), 1.0, 0.0).to(values.dtype)
    sums = tl.dot(same, values, input_precision="ieee")  # each token gets the sum of its run
    before = tl.load(indices + place - 1, (within > 0) & (place < tokens), -1)
    adds = real & (index != before) & (within >= tl.where(tokens > TOKENS, 1, 0))
    at = total + index.to(tl.int64) * columns + column
    tl.store(at, tl.load(at, adds) + sums, adds)
    tl.store(left_over + (chunk + within) * columns + column, sums, real & (within == 0))


def embed_backward(grad: Tensor, indices: Tensor, total: Tensor) -> None:
    """The tokens are sorted by row and cut into chunks. A run of equal rows is added by the chunk that it begins in.

    A chunk's first run may have begun earlier, so its sum is left over, as one token of a much shorter round.
    """
    order: Tensor | None
    indices, order = indices.int().sort(stable=True)
    while True:
        left_over = total.new_empty(divide_up(len(grad), _TOKENS), grad.shape[1])
        grid = len(left_over), divide_up(grad.shape[1], _COLUMNS)
        _embed_backward[grid](grad, indices, order, total, left_over, *grad.shape, _TOKENS, _COLUMNS)
        if len(left_over) <= 1:
            return
        grad, indices, order = left_over, indices[::_TOKENS].contiguous(), None
