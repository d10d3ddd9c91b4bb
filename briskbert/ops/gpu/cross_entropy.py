"""Softmax cross-entropy over [rows, classes], a program for each row. A negative label is ignored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from briskbert.base.rounding import divide_up
from briskbert.ops.gpu.sums import row_stride

_BLOCK = 2048


@triton.jit
def _logits(row: tl.tensor, column: tl.tensor, classes: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return tl.where(column < classes, tl.load(row + column, column < stride).to(tl.float32), -float("inf"))


@triton.jit(do_not_specialize=["classes"])
def _cross_entropy(
    logits: tl.tensor, labels: tl.tensor, results: tl.tensor, classes: tl.tensor, stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    index, rows = tl.program_id(0), tl.num_programs(0)
    row, label = logits + index.to(tl.int64) * stride, tl.load(labels + index).to(tl.int32)
    peaks = tl.full((BLOCK,), -1e30, tl.float32)  # finite, so that a lane past the end adds 0 and not NaN
    before, sums = peaks, tl.zeros((BLOCK,), tl.float32)
    for begin in range(0, classes, BLOCK):
        column = begin + tl.arange(0, BLOCK)
        value = _logits(row, column, classes, stride)
        before = tl.where(column < label, tl.maximum(before, value), before)
        shrink = tl.exp(-tl.abs(value - peaks))
        sums = tl.where(value > peaks, sums * shrink + 1, sums + shrink)
        peaks = tl.maximum(peaks, value)
    peak, counts = tl.max(peaks), label >= 0
    log_sum = tl.log(tl.sum(sums * tl.exp(peaks - peak)))
    wanted = tl.load(row + label, counts & (label < classes), float("nan")).to(tl.float32)
    right = (wanted == peak) & (wanted > tl.max(before))  # a tie goes to the first, as in argmax
    tl.store(results + index, tl.where(counts, log_sum + (peak - wanted), 0.0))
    tl.store(results + rows + index, right.to(tl.float32))
    tl.store(results + 2 * rows + index, log_sum + peak)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    results = logits.new_empty(3, len(logits), dtype=torch.float32)
    _cross_entropy[(len(logits),)](logits, labels, results, logits.shape[1], row_stride(logits), _BLOCK)
    return results


@triton.jit(do_not_specialize=["classes", "log_sums"])
def _cross_entropy_backward(
    loss_grad: tl.tensor,
    logits: tl.tensor,
    labels: tl.tensor,
    log_sums: tl.tensor,
    classes: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(classes, BLOCK)
    index, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    row, label = logits + index.to(tl.int64) * stride, tl.load(labels + index).to(tl.int32)
    chance = tl.exp(_logits(row, column, classes, stride) - tl.load(log_sums + index))
    grad = tl.where(column == label, chance - 1, chance) * tl.load(loss_grad)
    tl.store(row + column, tl.where(label >= 0, grad, 0.0), column < stride)


def cross_entropy_backward(grad: Tensor, logits: Tensor, labels: Tensor, log_sums: Tensor) -> None:
    rows, classes = logits.shape
    _cross_entropy_backward[(rows * divide_up(classes, _BLOCK),)](
        grad, logits, labels, log_sums, classes, row_stride(logits), _BLOCK
    )
