"""Each query's nearest documents, from vectors that come in a stream. Only the best so far are kept."""

import numpy as np

from briskbert.data.examples import Array
from briskbert.data.retrieval.collection import Corpus, Rankings

_DOCUMENTS_AT_ONCE, _CELLS_AT_ONCE = 1024, 2**20
_NOTHING = np.iinfo(np.int64).min


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def similarity_table(kind: str, queries: Array, others: Array) -> Array:
    """[queries, others] fp32: higher is more alike."""
    if kind in ("cosine", "dot"):
        return np.asarray(unit(queries) @ unit(others).T if kind == "cosine" else queries @ others.T, np.float32)
    from scipy.spatial.distance import cdist

    return -np.asarray(cdist(queries, others, "euclidean" if kind == "euclidean" else "cityblock"), np.float32)


def _keys(scores: Array, tie_order: Array) -> Array:
    """Whole numbers that sort as the scores do, and then as the ties do. So no result depends on the blocks."""
    bits = (scores + np.float32(0)).view(np.int32)  # The sum turns -0 into 0.
    return np.asarray((bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | tie_order)


class ExactSearch:
    def __init__(
        self,
        similarity: str,
        queries: Array,
        corpus: Corpus,
        depth: int,
        starts: Array | None = None,
        ceilings: Array | None = None,
    ) -> None:
        """`starts` [documents + 1] is for documents of several vectors, of which the best one counts.

        A document is left out where it reaches the query's score in `ceilings` [queries].
        """
        self._similarity, self._queries, self._corpus, self._ceilings = similarity, queries, corpus, ceilings
        self._starts = np.arange(len(corpus) + 1) if starts is None else starts
        self._best = np.full((len(queries), depth), _NOTHING)
        self._waiting, self._waiting_rows, self._done = list[Array](), 0, 0

    def add(self, vectors: Array) -> None:
        """The next ones of the corpus, in any number."""
        self._waiting.append(vectors)
        self._waiting_rows += len(vectors)
        while self._done < len(self._corpus):
            starts = self._starts[self._done : self._done + _DOCUMENTS_AT_ONCE + 1] - self._starts[self._done]
            if self._waiting_rows < starts[-1]:
                return
            waiting = np.concatenate(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            self._search(waiting[: starts[-1]], starts[:-1])
            self._waiting, self._waiting_rows = [waiting[starts[-1] :]], self._waiting_rows - starts[-1]
            self._done += len(starts) - 1

    def _search(self, vectors: Array, starts: Array) -> None:
        tie_order = self._corpus.tie_order[self._done : self._done + len(starts)]
        step = max(1, _CELLS_AT_ONCE // len(vectors))
        for part in (slice(at, at + step) for at in range(0, len(self._queries), step)):
            scores = similarity_table(self._similarity, self._queries[part], vectors)
            scores = np.maximum.reduceat(scores, starts, axis=1) if len(starts) < len(vectors) else scores
            keys = _keys(scores, tie_order)
            if self._ceilings is not None:
                keys[scores >= self._ceilings[part, None]] = _NOTHING
            self._best[part] = np.partition(np.hstack([self._best[part], keys]), len(starts))[:, len(starts) :]

    def rankings(self) -> Rankings:
        assert self._done == len(self._corpus)
        places = np.argsort(self._corpus.tie_order)
        return [places[keys[keys != _NOTHING] & 0xFFFFFFFF] for keys in np.sort(self._best)[:, ::-1]]
