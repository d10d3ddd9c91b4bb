"""Losses that compare the vectors of an update's examples. Each example's rows follow one another."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from briskbert.data.examples import Array
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.tasks.objectives import Objective

SCALE = 20.0  # of cosines, as in sentence-transformers


class _Comparing(Objective):
    ignored = np.float32("nan")  # only a process without examples has such a label
    spans_update = True

    def counted(self, labels: Array) -> Array:
        return ~np.isnan(labels)


def _by_example(vectors: Tensor, labels: Tensor) -> Tensor:
    """[examples, texts, width], at unit length."""
    return functional.normalize(vectors).unflatten(0, (len(labels), -1))


class InBatchLoss(_Comparing):
    """Each anchor picks its positive among all positives and negatives (Henderson et al., 2017)."""

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        if len(logits) == len(labels):
            return 0 * logits.sum(), labels.new_zeros((), dtype=torch.int64)
        vectors = _by_example(logits, labels)
        scores = SCALE * vectors[:, 0] @ vectors[:, 1:].transpose(0, 1).flatten(0, 1).T
        right = torch.arange(len(labels), device=labels.device)
        return functional.cross_entropy(scores, right, reduction="sum"), (scores.argmax(1) == right).sum()


class OrderLoss(_Comparing):
    """CoSENT: of two pairs, the one with the higher score should have the higher cosine. Any scale will do."""

    right_or_wrong = False

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        vectors = _by_example(logits, labels)
        cosines = SCALE * (vectors[:, 0] * vectors[:, -1]).sum(1)
        excess = (cosines[:, None] - cosines).masked_fill(~(labels[:, None] < labels), -torch.inf)
        loss = functional.pad(excess.flatten(), (1, 0)).logsumexp(0)
        return len(labels) * loss, labels.new_zeros((), dtype=torch.int64)  # as the update's loss is a mean
