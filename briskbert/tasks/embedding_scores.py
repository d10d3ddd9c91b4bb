"""How well vectors agree with pairs, triplets or scores, and how well they search a corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskbert.data.examples import Array, Batch, Logits
from briskbert.data.pairs.rows import SCORED, TRIPLETS, GroupRows, TextGroups
from briskbert.data.retrieval.bm25 import Bm25
from briskbert.data.retrieval.collection import DEPTH, Collection, collection_of
from briskbert.data.retrieval.exact_search import ExactSearch, similarity_table
from briskbert.data.retrieval.sets import SearchSet
from briskbert.model.objectives import Losses
from briskbert.serve.processors.vectors import shortened, similarities
from briskbert.spec.heads import Embedding
from briskbert.tasks.ranking_scores import mean_scores, ranking_results
from briskbert.tasks.scores import value_scores
from briskbert.tasks.task import Results, Scorer

_CELLS_AT_ONCE = 2**24


@dataclass(frozen=True)
class Comparison:
    """How vectors are compared."""

    embedding: Embedding
    dimensions: int | None  # to which they are shortened
    prefixes: Sequence[int]  # further lengths, each of which gets the scores of a search too
    bm25: Bm25

    def cut(self, vectors: Array) -> Array:
        return shortened(vectors, self.dimensions, self.embedding)


class _Searches:
    """One for each length of the vectors."""

    def __init__(self, by: Comparison, collection: Collection, queries: Array, starts: Array | None = None) -> None:
        self._by, self._collection, embedding = by, collection, by.embedding
        self._sizes = [by.dimensions, *(size for size in by.prefixes if size < queries.shape[1])]
        self._searches = [
            ExactSearch(embedding.similarity, shortened(queries, size, embedding), collection.corpus, DEPTH + 1, starts)
            for size in self._sizes
        ]

    def add(self, documents: Array) -> None:
        for size, search in zip(self._sizes, self._searches, strict=True):
            search.add(shortened(documents, size, self._by.embedding))

    def results(self) -> Results:
        collection = self._collection
        whole, *others = (collection.without_queries(search.rankings(), DEPTH) for search in self._searches)
        results = ranking_results(collection, whole, {"bm25": self._by.bm25.search(collection, DEPTH)})
        by_size = {str(size): mean_scores(collection, each) for size, each in zip(self._sizes[1:], others, strict=True)}
        results.scores |= {"dimensions": by_size} if by_size else {}
        return results


class SearchScorer(Scorer):
    reads_logits = True

    def __init__(self, dataset: SearchSet, by: Comparison) -> None:
        self._dataset, self._by = dataset, by
        self._queries, self._queries_left = list[Array](), len(dataset.queries)
        self._searches: _Searches | None = None

    def add(self, batch: Batch, logits: Logits) -> None:
        self.add_vectors(logits["embedding"])

    def add_vectors(self, vectors: Array) -> None:
        """The set's next ones."""
        if self._searches is None:
            queries, vectors = np.split(vectors, [self._queries_left])
            self._queries.append(queries)
            self._queries_left -= len(queries)
            if self._queries_left:
                return
            dataset = self._dataset
            self._searches = _Searches(self._by, dataset.collection, np.concatenate(self._queries), dataset.starts)
        self._searches.add(vectors)

    def finish(self, stats: Losses) -> Results:
        assert self._searches is not None
        results = self._searches.results()
        results.scores = {"examples": len(self._dataset.queries)} | results.scores
        return results


class VectorScorer(Scorer):
    """For a table. Unless its pairs are scored, its passages are also the corpus of a search."""

    reads_logits = True

    def __init__(self, dataset: TextGroups, by: Comparison) -> None:
        self._dataset, self._by, self._similarity, self._vectors = dataset, by, by.embedding.similarity, list[Array]()

    def add(self, batch: Batch, logits: Logits) -> None:
        if self._dataset.labels is not None:
            self._vectors.append(logits["embedding"])

    def finish(self, stats: Losses) -> Results:
        dataset, source = self._dataset, self._dataset.source
        if dataset.labels is None or source is None:
            return Results({})
        ends = np.cumsum(np.diff(dataset.starts)[dataset.rows])
        whole = dict(zip(dataset.rows.tolist(), np.split(np.concatenate(self._vectors), ends[:-1]), strict=True))
        vectors = {row: self._by.cut(each) for row, each in whole.items()}
        own = {row: similarities(self._similarity, each[0], each[1:]) for row, each in vectors.items()}
        if source.kind == SCORED:
            correlations = value_scores(dataset.labels[dataset.rows], np.concatenate(list(own.values())))
            return Results({name: correlations[name] for name in ("spearman", "pearson")})
        parts = {row: np.split(each, [source.positives[row]]) for row, each in own.items()}
        right = sum(good.max() > bad.max() for good, bad in parts.values() if len(bad))
        right += self._found(source, vectors, [row for row, (_, bad) in parts.items() if not len(bad)])
        results = self._searched(source, whole)
        name = "accuracy" if source.kind == TRIPLETS else "recall_at_1"
        results.scores = {name: float(right / len(dataset))} | results.scores
        return results

    def _searched(self, source: GroupRows, vectors: dict[int, Array]) -> Results:
        collection, _ = collection_of(source, list(vectors))
        anchors = {source.texts[row][0]: each[0] for row, each in vectors.items()}
        passages = {text: each[at] for row, each in vectors.items() for at, text in enumerate(source.texts[row]) if at}
        searches = _Searches(self._by, collection, np.stack([anchors[query.text] for query in collection.queries]))
        searches.add(np.stack([passages[text] for text in collection.corpus.texts]))
        return searches.results()

    def _found(self, source: GroupRows, vectors: dict[int, Array], asked: list[int]) -> int:
        """How many anchors without negatives are nearest to a positive of theirs, among all positives of the set.

        A text that several rows share is right for each of their anchors.
        """
        if not asked:
            return 0
        places = [(row, at) for row in vectors for at in range(1, 1 + source.positives[row])]
        pairs = [(source.texts[row][0], source.texts[row][at]) for row, at in places]
        anchors = np.stack([vectors[row][0] for row in asked])
        positives = np.stack([vectors[row][at] for row, at in places])
        known, step = set(pairs), max(1, _CELLS_AT_ONCE // len(positives))
        blocks = (anchors[start : start + step] for start in range(0, len(anchors), step))
        nearest = [at for block in blocks for at in similarity_table(self._similarity, block, positives).argmax(1)]
        return sum((source.texts[row][0], pairs[at][1]) in known for row, at in zip(asked, nearest, strict=True))
