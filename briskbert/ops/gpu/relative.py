"""The term by relative position within one tile of attention. spec/relative.py has the mathematics.

The table has the row `reach + key - query` for a pair. A square tile of tokens by others meets one band of its rows,
which is twice as wide. The products are taken with that band, and each token then picks its own part. `SIGN` is 1 if
the tile's rows are queries, and -1 if they are keys. `ahead` is its first column's place less its first row's.
"""

import triton
import triton.language as tl

from briskbert.spec.relative import RelativeKind

BIAS, PRODUCTS = tl.constexpr(RelativeKind.BIAS.value), tl.constexpr(RelativeKind.PRODUCTS.value)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    return tl.dot(left.to(right.dtype), right, sums, input_precision="ieee")


@triton.jit
def band_of(
    table: tl.tensor,
    reach: tl.tensor,
    ahead: tl.tensor,
    SIGN: tl.constexpr,
    PART: tl.constexpr,
    BLOCK: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """[2 BLOCK, WIDTH], of the table's queries if PART is 0, and else of its keys. `table` points to the head's."""
    row, column = reach + SIGN * (ahead - BLOCK + 1 + tl.arange(0, 2 * BLOCK))[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (row >= 0) & (row <= 2 * reach) & (column < SIZE)
    return tl.load(table + (3 * row.to(tl.int64) + PART) * (HEADS * SIZE) + column, inside, 0.0)


@triton.jit
def with_relative(
    scores: tl.tensor,
    tokens: tl.tensor,
    others: tl.tensor,
    table: tl.tensor,
    reach: tl.tensor,
    head: tl.tensor,
    ahead: tl.tensor,
    SIGN: tl.constexpr,
    KIND: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """`scores` is tokens · othersᵀ, and is still to be multiplied by SCALE."""
    BLOCK: tl.constexpr = scores.shape[0]
    apart = tl.arange(0, scores.shape[1])[None, :] - tl.arange(0, BLOCK)[:, None]
    if KIND == BIAS:
        row = reach + SIGN * (ahead + apart)
        scores += tl.load(table + row * HEADS + head, (row >= 0) & (row <= 2 * reach), 0.0).to(tl.float32) / SCALE
    if KIND == PRODUCTS:
        WIDTH: tl.constexpr = tokens.shape[1]
        band = band_of(table + head * SIZE, reach, ahead, SIGN, (1 + SIGN) // 2, BLOCK, HEADS, SIZE, WIDTH)
        scores += tl.gather(dot(tokens, tl.trans(band)), apart + BLOCK - 1, 1)
        band = band_of(table + head * SIZE, reach, ahead, SIGN, (1 - SIGN) // 2, BLOCK, HEADS, SIZE, WIDTH)
        scores += tl.gather(dot(band, tl.trans(others)), apart + BLOCK - 1, 0)
    return scores


@triton.jit
def by_distance(tile: tl.tensor) -> tl.tensor:
    """From a square tile to [its rows, the band], with zeros where a row has no such distance."""
    BLOCK: tl.constexpr = tile.shape[0]
    column = tl.arange(0, 2 * BLOCK)[None, :] + tl.arange(0, BLOCK)[:, None] - (BLOCK - 1)
    inside = (column >= 0) & (column < BLOCK)
    return tl.where(inside, tl.gather(tile, tl.where(inside, column, 0), 1), 0.0)


@triton.jit
def by_column_and_distance(tile: tl.tensor) -> tl.tensor:
    """From a square tile to [the band, its columns]."""
    BLOCK: tl.constexpr = tile.shape[0]
    row = tl.arange(0, BLOCK)[None, :] - tl.arange(0, 2 * BLOCK)[:, None] + (BLOCK - 1)
    inside = (row >= 0) & (row < BLOCK)
    return tl.where(inside, tl.gather(tile, tl.where(inside, row, 0), 0), 0.0)
