"""The losses that compare the vectors of an update's examples."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from briskbert.data.pairs.relevance import PAIR_SHIFT, Relevance
from briskbert.model.objectives import Objective
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.spec.heads import Embedding

SCALE = 20.0  # of similarities between -1 and 1, as in sentence-transformers


@dataclass(frozen=True)
class _Comparing(Objective):
    """Each example's vectors follow one another.

    Its labels are its number of positives, its number of negatives, and its score or else its row of `relevance`.
    """

    width: int = 3
    embedding: Embedding = field(default_factory=Embedding, kw_only=True)
    relevance: Relevance = field(default_factory=Relevance, kw_only=True, repr=False)
    prefixes: tuple[int, ...] = field(default=(), kw_only=True)  # the lengths of the shorter vectors that it trains too
    ignored = np.float32("nan")  # only a process without examples has such a label
    spans_update = True

    @abstractmethod
    def _measure(self, vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """`labels` are [examples, width]."""

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        """The mean of the losses of the whole vectors and of their prefixes (Kusupati et al., 2022)."""
        loss, correct = self._measure(logits, rows := labels.view(-1, self.width))
        sizes = [size for size in self.prefixes if size < logits.shape[1]]
        for short in (logits[:, :size].float() for size in sizes):
            loss = loss + self._measure(functional.normalize(short) if self.embedding.unit_length else short, rows)[0]
        return loss / (1 + len(sizes)), correct

    def _similarities(self, some: Tensor, others: Tensor) -> Tensor:
        """[..., some, others], by the model's own measure. Only those that are as narrow as a cosine are scaled up."""
        kind, some, others = self.embedding.similarity, some.float(), others.float()
        scale = SCALE if kind == "cosine" or (self.embedding.unit_length and kind != "manhattan") else 1.0
        if kind == "cosine":
            some, others = functional.normalize(some, dim=-1), functional.normalize(others, dim=-1)
        if kind in ("cosine", "dot"):
            return scale * some @ others.mT
        return -scale * torch.cdist(some, others, 2 if kind == "euclidean" else 1, "donot_use_mm_for_euclid_dist")


@lru_cache(maxsize=2)
def _tables(relevance: Relevance, device: torch.device) -> list[Tensor]:
    return [torch.from_numpy(each).to(device) for each in (relevance.texts, relevance.starts, relevance.matches)]


class InBatchLoss(_Comparing):
    """Each anchor picks its positive among all positives and negatives (Henderson et al., 2017).

    An anchor with several positives has the mean of their losses, and they are not each other's negatives. Nor is a
    copy of the anchor, or any text that some row of the data says it matches.
    """

    def _known_matches(self, rows: Tensor, anchors: Tensor, texts: Tensor) -> Tensor:
        """[examples, texts] bool"""
        numbers, starts, matches = _tables(self.relevance, rows.device)
        owners = torch.searchsorted(anchors, texts, right=True) - 1
        own = numbers[(starts[rows] - anchors)[owners] + texts]
        pairs = own[anchors, None] << PAIR_SHIFT | own
        nearest = matches[torch.searchsorted(matches, pairs).clamp(max=len(matches) - 1)]
        return (nearest == pairs) | (own[anchors, None] == own)

    def _measure(self, vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if len(vectors) == 1:
            return 0 * vectors.sum(), labels.new_zeros((), dtype=torch.int64)
        positives, negatives, rows = labels.long().T
        sizes, texts = 1 + positives + negatives, torch.arange(len(vectors), device=labels.device)
        anchors = sizes.cumsum(0) - sizes
        # These are [examples, texts]. Masks take the place of a choice of columns, for which a GPU would have to wait.
        scores, after_anchor = self._similarities(vectors[anchors], vectors), texts - anchors[:, None]
        is_right = (after_anchor > 0) & (after_anchor <= positives[:, None])
        is_no_negative = is_right | (after_anchor == 0).any(0)
        if len(self.relevance):
            is_no_negative |= self._known_matches(rows, anchors, texts)
        wrong = scores.masked_fill(is_no_negative, torch.finfo(scores.dtype).min / 2)
        losses = functional.softplus(wrong.logsumexp(1, keepdim=True) - scores) * is_right
        best = scores.masked_fill(~is_right, -torch.inf).amax(1)
        return (losses.sum(1) / positives).sum(), (best > wrong.amax(1)).sum()


class CoSENTLoss(_Comparing):
    """CoSENT: of two pairs, the one with the higher score should be the more similar. Any scale will do."""

    right_or_wrong = False

    def _measure(self, vectors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        positives, negatives, scores = labels.T
        sizes = (1 + positives + negatives).nan_to_num(1).long()
        last = sizes.cumsum(0) - 1
        similar = self._similarities(vectors[last + 1 - sizes, None], vectors[last, None]).flatten()
        excess = (similar[:, None] - similar).masked_fill(~(scores[:, None] < scores), -torch.inf)
        loss = functional.pad(excess.flatten(), (1, 0)).logsumexp(0)
        return len(scores) * loss, labels.new_zeros((), dtype=torch.int64)  # as the update's loss is a mean
