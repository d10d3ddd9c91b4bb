"""Flash attention (Dao et al., 2022) over unpadded sequences, with the dropout masks of the CPU.

Scores are in units of log 2, since exp2 is the instruction. The backward pass computes them twice, for the queries'
gradient and for those of the keys and values, so that it needs no atomic additions and repeats bit for bit.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from briskbert.base.rounding import divide_up
from briskbert.ops.gpu.hashing import VARYING, dropout_arguments, is_kept, row_keys
from briskbert.ops.gpu.relative import BIAS, PRODUCTS, band_of, by_column_and_distance, by_distance, dot, with_relative
from briskbert.ops.kernels import Saved
from briskbert.ops.settings import Attention
from briskbert.spec.relative import RelativeKind

_LOG2_E = tl.constexpr(1.4426950409)
_STEP = 32
_MOST_GROUPS = 8  # of sequences, each of which sums a gradient of the relative table


def fits(qkv: Tensor, settings: Attention) -> bool:
    """Whether a head is narrow enough for a GPU's shared memory."""
    return qkv.shape[1] <= 3 * settings.heads * (64 if settings.relative_kind is RelativeKind.PRODUCTS else 128)


def _constants(qkv: Tensor, settings: Attention) -> dict[str, Any]:
    """A program owns BLOCK tokens of one head, and goes through the others STEP at a time."""
    _, heads, _, window, relative_kind = settings
    size = qkv.shape[1] // (3 * heads)
    width = max(16, 1 << (size - 1).bit_length())
    # Registers and 99 KB of shared memory must be enough. A relative term needs square tiles.
    bulky = qkv.dtype == torch.float32 or width > 64 or relative_kind
    tile = {"BLOCK": _STEP if bulky else 64, "STEP": _STEP, "num_warps": 4, "num_stages": 1 if bulky else 3}
    kind = {"SCALE": settings.scale(size), "WINDOW": window, "KIND": int(relative_kind or 0)}
    return {"HEADS": heads, "SIZE": size, "WIDTH": width, **kind, **tile}


@triton.jit
def _place(offsets: tl.tensor, blocks: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's head, its sequence's start and length, and its first token in that sequence."""
    task, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    start = tl.load(offsets + task // HEADS)
    return task % HEADS, start, (tl.load(offsets + task // HEADS + 1) - start).to(tl.int32), first


@triton.jit
def _near(first: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr, WINDOW: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tokens that any of this program's own attends to, which are also those that attend to it."""
    begin, end = 0, length
    if WINDOW is not None:
        begin, end = tl.maximum(first - WINDOW, 0), tl.minimum(first + BLOCK + WINDOW, length)
    return begin, end


@triton.jit
def _within_window(scores: tl.tensor, block: tl.tensor, other: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    if WINDOW is not None:
        scores = tl.where(tl.abs(block[:, None] - other[None, :]) <= WINDOW, scores, -float("inf"))
    return scores


@triton.jit
def _head_rows(
    first: tl.tensor, token: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses [tokens, WIDTH] of one head's columns, and which of them exist."""
    column = tl.arange(0, WIDTH)[None, :]
    return first + token[:, None] * STRIDE + column, (token[:, None] < length) & (column < SIZE)


@triton.jit
def _load(
    first: tl.tensor, token: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    at, inside = _head_rows(first, token, length, STRIDE, SIZE, WIDTH)
    return tl.load(at, inside, 0.0)


@triton.jit
def _store(
    first: tl.tensor, token: tl.tensor, length: tl.tensor, STRIDE: tl.constexpr, SIZE: tl.constexpr, value: tl.tensor
) -> None:
    at, inside = _head_rows(first, token, length, STRIDE, SIZE, value.shape[1])
    tl.store(at, value, inside)


@triton.jit(do_not_specialize=[*VARYING, "blocks", "reach"])
def _attention(
    qkv: tl.tensor,
    offsets: tl.tensor,
    context: tl.tensor,
    log_sums: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    reach: tl.tensor,
    keys: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    WINDOW: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = HEADS * SIZE
    head, start, length, first = _place(offsets, blocks, HEADS, BLOCK)
    if first >= length:
        return
    near_begin, near_end = _near(first, length, BLOCK, WINDOW)
    qkv += start * 3 * HIDDEN + head * SIZE
    query_rows = first + tl.arange(0, BLOCK)
    query = _load(qkv, query_rows, length, 3 * HIDDEN, SIZE, WIDTH)
    if keys is not None:
        dropout_keys = row_keys(tl.load(keys + start + query_rows, query_rows < length, 0), site, head)[:, None]
    # The peak starts finite, as a window may hide all of a step's keys from a query.
    peak, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, WIDTH), tl.float32)
    for begin in range(near_begin, near_end, STEP):
        key_rows = begin + tl.arange(0, STEP)
        key = _load(qkv + HIDDEN, key_rows, length, 3 * HIDDEN, SIZE, WIDTH)
        scores = dot(query, tl.trans(key))
        scores = with_relative(scores, query, key, table, reach, head, begin - first, 1, KIND, HEADS, SIZE, SCALE)
        scores = scores * (SCALE * _LOG2_E) + tl.where(key_rows < length, 0.0, -float("inf"))[None, :]
        scores = _within_window(scores, query_rows, key_rows, WINDOW)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * shrink + tl.sum(weights, 1)
        if keys is not None:
            weights = tl.where(is_kept(dropout_keys, key_rows[None, :], threshold), weights, 0.0)
        value = _load(qkv + 2 * HIDDEN, key_rows, length, 3 * HIDDEN, SIZE, WIDTH)
        result = dot(weights, value, result * shrink[:, None])
    total = tl.where(query_rows < length, total, 1.0)
    _store(
        context + start * HIDDEN + head * SIZE, query_rows, length, HIDDEN, SIZE, result * (keep_scale / total)[:, None]
    )
    tl.store(log_sums + head * rows + start + query_rows, peak + tl.log2(total), query_rows < length)


def attention(qkv: Tensor, settings: Attention, relative: Tensor | None) -> tuple[Tensor, Saved]:
    sequences, heads, dropout, *_ = settings
    context, log_sums = qkv.new_empty(len(qkv), qkv.shape[1] // 3), qkv.new_empty(heads, len(qkv), dtype=torch.float32)
    constants, table = _constants(qkv, settings), (relative, sequences.longest - 1)
    blocks = divide_up(sequences.longest, constants["BLOCK"])
    _attention[((len(sequences.offsets) - 1) * heads * blocks,)](
        qkv, sequences.offsets, context, log_sums, len(qkv), blocks, *table, *dropout_arguments(dropout), **constants
    )
    return context, (qkv, context, log_sums)


@triton.jit(do_not_specialize=VARYING)
def _prepare_backward(
    context_grad: tl.tensor,
    context: tl.tensor,
    means: tl.tensor,
    head_keys: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For each head of each query [heads, rows]: the mean gradient of its weights, and its dropout key."""
    head, first, token = tl.program_id(0) % HEADS, (tl.program_id(0) // HEADS * 64).to(tl.int64), tl.arange(0, 64)
    start, at, left = (first * HEADS + head) * SIZE, head * rows + first + token, rows - first
    products = _load(context + start, token, left, HEADS * SIZE, SIZE, WIDTH).to(tl.float32)
    products *= _load(context_grad + start, token, left, HEADS * SIZE, SIZE, WIDTH)
    tl.store(means + at, tl.sum(products, 1) / keep_scale, token < left)
    if keys is not None:
        tl.store(head_keys + at, row_keys(tl.load(keys + first + token, token < left), site, head), token < left)


@triton.jit(do_not_specialize=["rows", "blocks", "reach", "threshold"])
def _attention_backward(
    context_grad: tl.tensor,
    qkv: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    head_keys: tl.tensor,
    offsets: tl.tensor,
    qkv_grad: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    table: tl.tensor,
    reach: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    WINDOW: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = HEADS * SIZE
    head, start, length, first = _place(offsets, blocks, HEADS, BLOCK)
    if first >= length:
        return
    near_begin, near_end = _near(first, length, BLOCK, WINDOW)
    context_grad += start * HIDDEN + head * SIZE
    qkv += start * 3 * HIDDEN + head * SIZE
    qkv_grad += start * 3 * HIDDEN + head * SIZE
    block, row = first + tl.arange(0, BLOCK), head * rows + start

    # As keys, with scores [BLOCK, STEP] transposed. Past the end, a query has no gradient and a key's is not stored.
    key = _load(qkv + HIDDEN, block, length, 3 * HIDDEN, SIZE, WIDTH)
    value = _load(qkv + 2 * HIDDEN, block, length, 3 * HIDDEN, SIZE, WIDTH)
    key_grad, value_grad = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    for begin in range(near_begin, near_end, STEP):
        other = begin + tl.arange(0, STEP)
        query = _load(qkv, other, length, 3 * HIDDEN, SIZE, WIDTH)
        incoming = _load(context_grad, other, length, HIDDEN, SIZE, WIDTH)
        log_sum = tl.load(log_sums + row + other, other < length, float("inf"))[None, :]
        mean = tl.load(means + row + other, other < length, 0.0)[None, :]
        scores = dot(key, tl.trans(query))
        scores = with_relative(scores, key, query, table, reach, head, begin - first, -1, KIND, HEADS, SIZE, SCALE)
        probabilities = tl.exp2(_within_window(scores * (SCALE * _LOG2_E) - log_sum, block, other, WINDOW))
        weights = probabilities
        if head_keys is not None:
            kept = is_kept(tl.load(head_keys + row + other, other < length)[None, :], block[:, None], threshold)
            weights = tl.where(kept, probabilities, 0.0)
        value_grad = dot(weights, incoming, value_grad)
        score_grad = weights * dot(value, tl.trans(incoming)) - probabilities * mean
        key_grad = dot(score_grad, query, key_grad)
        if KIND == PRODUCTS:
            band = band_of(table + head * SIZE, reach, begin - first, -1, 0, BLOCK, HEADS, SIZE, WIDTH)
            key_grad = dot(by_distance(score_grad), band, key_grad)
    _store(qkv_grad + HIDDEN, block, length, 3 * HIDDEN, SIZE, key_grad * (SCALE * keep_scale))
    _store(qkv_grad + 2 * HIDDEN, block, length, 3 * HIDDEN, SIZE, value_grad * keep_scale)

    # As queries.
    block_query = _load(qkv, block, length, 3 * HIDDEN, SIZE, WIDTH)
    block_incoming = _load(context_grad, block, length, HIDDEN, SIZE, WIDTH)
    block_log_sum = tl.load(log_sums + row + block, block < length, 0.0)[:, None]
    block_mean = tl.load(means + row + block, block < length, 0.0)[:, None]
    if head_keys is not None:
        dropout_keys = tl.load(head_keys + row + block, block < length)[:, None]
    query_grad = tl.zeros((BLOCK, WIDTH), tl.float32)
    for begin in range(near_begin, near_end, STEP):
        other = begin + tl.arange(0, STEP)
        other_key = _load(qkv + HIDDEN, other, length, 3 * HIDDEN, SIZE, WIDTH)
        weight_grad = dot(block_incoming, tl.trans(_load(qkv + 2 * HIDDEN, other, length, 3 * HIDDEN, SIZE, WIDTH)))
        if head_keys is not None:
            weight_grad = tl.where(is_kept(dropout_keys, other[None, :], threshold), weight_grad, 0.0)
        scores, ahead = dot(block_query, tl.trans(other_key)), begin - first
        scores = with_relative(scores, block_query, other_key, table, reach, head, ahead, 1, KIND, HEADS, SIZE, SCALE)
        # A probability is at most 1. The bound keeps it finite for the zeros past the end, which then add nothing.
        logs = _within_window(tl.minimum(scores * (SCALE * _LOG2_E) - block_log_sum, 0.0), block, other, WINDOW)
        query_score_grad = tl.exp2(logs) * (weight_grad - block_mean)
        query_grad = dot(query_score_grad, other_key, query_grad)
        if KIND == PRODUCTS:
            key_band = band_of(table + head * SIZE, reach, ahead, 1, 1, BLOCK, HEADS, SIZE, WIDTH)
            query_grad = dot(
                by_distance(tl.where(other[None, :] < length, query_score_grad, 0.0)), key_band, query_grad
            )
    _store(qkv_grad, block, length, 3 * HIDDEN, SIZE, query_grad * (SCALE * keep_scale))


@triton.jit(do_not_specialize=["rows", "sequences", "reach", "threshold"])
def _relative_backward(
    context_grad: tl.tensor,
    qkv: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    head_keys: tl.tensor,
    offsets: tl.tensor,
    bands: tl.tensor,
    rows: tl.tensor,
    sequences: tl.tensor,
    table: tl.tensor,
    reach: tl.tensor,
    threshold: tl.tensor,
    keep_scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
    WINDOW: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """The tiles on one diagonal all meet the same band of the table. A program sums its gradient over a group of
    sequences, and writes that to `bands` [groups, diagonals, 2 BLOCK, the table's columns]."""
    HIDDEN: tl.constexpr = HEADS * SIZE
    diagonal, head, group = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    ahead = (diagonal - tl.num_programs(0) // 2) * BLOCK
    of_queries, of_keys = tl.zeros((2 * BLOCK, WIDTH), tl.float32), tl.zeros((2 * BLOCK, WIDTH), tl.float32)
    of_pairs = tl.zeros((BLOCK, BLOCK), tl.float32)
    for sequence in range(group, sequences, tl.num_programs(2)):
        start = tl.load(offsets + sequence)
        length, row = (tl.load(offsets + sequence + 1) - start).to(tl.int32), head * rows + start
        own = qkv + start * 3 * HIDDEN + head * SIZE
        for first in range(tl.maximum(0, -ahead), length - tl.maximum(0, ahead), BLOCK):
            block = first + tl.arange(0, BLOCK)
            other = block + ahead
            query = _load(own, block, length, 3 * HIDDEN, SIZE, WIDTH)
            key = _load(own + HIDDEN, other, length, 3 * HIDDEN, SIZE, WIDTH)
            incoming = _load(context_grad + start * HIDDEN + head * SIZE, block, length, HIDDEN, SIZE, WIDTH)
            weight_grad = dot(incoming, tl.trans(_load(own + 2 * HIDDEN, other, length, 3 * HIDDEN, SIZE, WIDTH)))
            if head_keys is not None:
                kept = is_kept(tl.load(head_keys + row + block, block < length)[:, None], other[None, :], threshold)
                weight_grad = tl.where(kept, weight_grad, 0.0)
            scores = dot(query, tl.trans(key))
            scores = with_relative(scores, query, key, table, reach, head, ahead, 1, KIND, HEADS, SIZE, SCALE)
            logs = scores * (SCALE * _LOG2_E) - tl.load(log_sums + row + block, block < length, float("inf"))[:, None]
            logs = _within_window(tl.where(other[None, :] < length, logs, -float("inf")), block, other, WINDOW)
            score_grad = tl.exp2(logs) * (weight_grad - tl.load(means + row + block, block < length, 0.0)[:, None])
            if KIND == BIAS:
                of_pairs += score_grad
            else:
                of_keys = dot(tl.trans(by_distance(score_grad)), query, of_keys)
                of_queries = dot(by_column_and_distance(score_grad), key, of_queries)
    distance, before = tl.arange(0, 2 * BLOCK), (group * tl.num_programs(0) + diagonal).to(tl.int64) * (2 * BLOCK)
    if KIND == BIAS:
        tl.store(bands + (before + distance) * HEADS + head, tl.sum(by_distance(of_pairs), 0) * keep_scale)
    else:
        bands += before * 3 * HIDDEN + head * SIZE
        _store(bands, distance, 2 * BLOCK, 3 * HIDDEN, SIZE, of_queries * (SCALE * keep_scale))
        _store(bands + HIDDEN, distance, 2 * BLOCK, 3 * HIDDEN, SIZE, of_keys * (SCALE * keep_scale))


def attention_backward(
    grad: Tensor, saved: Saved, settings: Attention, relative: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    (qkv, context, log_sums), (sequences, heads, dropout, *_) = saved, settings
    constants, drops, count = _constants(qkv, settings), dropout_arguments(dropout), len(sequences.offsets) - 1
    qkv_grad, blocks = torch.empty_like(qkv), divide_up(sequences.longest, constants["BLOCK"])
    prepared = torch.empty_like(log_sums), torch.empty_like(log_sums, dtype=torch.int32) if dropout.threshold else None
    _prepare_backward[(heads * divide_up(len(qkv), 64),)](
        grad, context, *prepared, len(qkv), *drops, heads, constants["SIZE"], constants["WIDTH"]
    )
    inputs, rest = (grad, qkv, log_sums, *prepared, sequences.offsets), (relative, sequences.longest - 1, *drops[2:])
    _attention_backward[(count * heads * blocks,)](*inputs, qkv_grad, len(qkv), blocks, *rest, **constants)
    if relative is None:
        return qkv_grad, None
    groups, diagonals = min(count, _MOST_GROUPS), 2 * blocks - 1
    bands = log_sums.new_zeros(groups, diagonals, 2, _STEP, relative.shape[1])
    _relative_backward[diagonals, heads, groups](*inputs, bands, len(qkv), count, *rest, **constants)
    # Each band's second half is the next one's first.
    lower, upper = (half.flatten(0, 1) for half in bands.sum(0).unbind(1))
    whole = functional.pad(lower, (0, 0, 0, _STEP)) + functional.pad(upper, (0, 0, _STEP, 0))
    return qkv_grad, whole[blocks * _STEP - sequences.longest :][: len(relative)].to(relative.dtype)
