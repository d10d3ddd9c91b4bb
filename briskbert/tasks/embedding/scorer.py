"""How well the vectors of a set agree with its pairs, triplets or scores."""

from typing import Any

import numpy as np

from briskbert.data.examples import Array, Batch
from briskbert.tasks.classification.scores import value_scores
from briskbert.tasks.embedding.rows import TextGroups
from briskbert.tasks.objectives import Tallies
from briskbert.tasks.task import Logits, Results, Scorer

_CELLS_AT_ONCE = 2**24


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def similarities(kind: str, query: Array, others: Array) -> Array:
    """[others]: higher is more alike."""
    if kind in ("cosine", "dot"):
        return np.asarray(unit(others) @ unit(query) if kind == "cosine" else others @ query)
    return -np.asarray(np.linalg.norm(others - query, 2 if kind == "euclidean" else 1, axis=1))


class VectorScorer(Scorer):
    reads_logits = True

    def __init__(self, dataset: TextGroups, is_scored: bool) -> None:
        self._dataset, self._is_scored, self._vectors = dataset, is_scored, list[Array]()

    def add(self, batch: Batch, logits: Logits) -> None:
        if self._dataset.labels is not None:
            self._vectors.append(unit(logits["embedding"]))

    def finish(self, tallies: Tallies) -> Results:
        dataset = self._dataset
        if dataset.labels is None:
            return Results({})
        vectors = np.concatenate(self._vectors).reshape(len(dataset), dataset.size, -1)
        cosines = np.einsum("rw,rtw->rt", vectors[:, 0], vectors[:, 1:])  # of each anchor with its row's other texts
        scores: dict[str, Any]
        if self._is_scored:
            correlations = value_scores(dataset.labels[dataset.rows], cosines[:, 0])
            scores = {name: correlations[name] for name in ("spearman", "pearson")}
        elif dataset.size > 2:
            scores = {"accuracy": float(np.mean(cosines[:, 0] > cosines[:, 1:].max(1)))}
        else:
            scores = {"recall_at_1": self._recall_at_1(vectors)}
        return Results(scores)

    def _recall_at_1(self, vectors: Array) -> float:
        """Among all positives of the set. A text that several rows share is right for each of their anchors."""
        assert self._dataset.source is not None
        pairs = [self._dataset.source.texts[row] for row in self._dataset.rows]
        step, known = max(1, _CELLS_AT_ONCE // len(pairs)), set(pairs)
        nearest = [
            (vectors[start : start + step, 0] @ vectors[:, 1].T).argmax(1) for start in range(0, len(pairs), step)
        ]
        found = zip(pairs, np.concatenate(nearest).tolist(), strict=True)
        return sum((anchor, pairs[row][1]) in known for (anchor, _), row in found) / len(pairs)
