"""Rotary positions over qkv [tokens, 3 * heads * size]. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rotary(
    qkv: tl.tensor,
    positions: tl.tensor,
    angles: tl.tensor,
    turned: tl.tensor,
    direction: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, head, column = tl.program_id(0).to(tl.int64), tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    angles += tl.load(positions + token) * 2 * HALF + column
    turns = head < 2 * HEADS  # the values' heads come last, and keep their angle
    cosine = tl.where(turns, tl.load(angles, column < HALF), 1.0)
    sine = tl.where(turns, tl.load(angles + HALF, column < HALF) * direction, 0.0)
    at, inside = (token * 3 * HEADS + head) * 2 * HALF + column, (head < 3 * HEADS) & (column < HALF)
    low, high = tl.load(qkv + at, inside).to(tl.float32), tl.load(qkv + at + HALF, inside).to(tl.float32)
    tl.store(turned + at, low * cosine - high * sine, inside)
    tl.store(turned + at + HALF, high * cosine + low * sine, inside)


def rotary(qkv: Tensor, positions: Tensor, angles: Tensor, direction: float) -> Tensor:
    turned, half = torch.empty_like(qkv), angles.shape[1] // 2
    heads = qkv.shape[1] // (6 * half)
    tile = triton.next_power_of_2(3 * heads), triton.next_power_of_2(half)
    _rotary[(len(qkv),)](qkv, positions, angles, turned, direction, heads, half, *tile)
    return turned
