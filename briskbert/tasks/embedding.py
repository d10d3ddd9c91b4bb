"""Embeddings: one vector for each text, such that like texts have like vectors."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base.errors import some_of
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, Dataset, Example
from briskbert.data.pairs.relevance import Relevance
from briskbert.data.pairs.rows import PAIRS, SCORED, TEXTS, TRIPLETS, GroupRows, TextGroups
from briskbert.data.ragged import Ragged
from briskbert.data.retrieval.bm25 import Bm25
from briskbert.data.retrieval.collection import JudgedRows, collection_of
from briskbert.data.retrieval.mining import Mining
from briskbert.data.retrieval.sets import SearchSet
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.objectives import Objective
from briskbert.spec.heads import EMBEDDER, PASSAGE, QUERY, Embedding
from briskbert.tasks.embedding_losses import CoSENTLoss, InBatchLoss
from briskbert.tasks.embedding_scores import Comparison, SearchScorer, VectorScorer
from briskbert.tasks.pairs_task import Chosen, PairsTask
from briskbert.tasks.ranking_scores import RANKING_SCORES
from briskbert.tasks.rows_task import warn_of_cuts
from briskbert.tasks.task import Prepared, Texts, Words

log = logging.getLogger(__name__)

_CORPUS = "queries over a corpus"
_SCORES = {
    SCORED: ("spearman", "pearson"),
    TRIPLETS: ("accuracy", *RANKING_SCORES),
    PAIRS: ("recall_at_1", *RANKING_SCORES),
    TEXTS: ("recall_at_1",),
    _CORPUS: RANKING_SCORES,
}


@dataclass(frozen=True)
class Embeddings(PairsTask):
    scored_kind: str = PAIRS
    relevance: Relevance = field(default_factory=Relevance, repr=False)

    head = EMBEDDER
    scopes = frozenset({Scope.EMBEDDING, Scope.POOLING, Scope.LABELLED, Scope.PAIRS, Scope.PROMPTS})
    learned_from = "embeddings are learned"

    @property
    def _fits_scores(self) -> bool:
        return (self.trained_kind or self.scored_kind) == SCORED

    @property
    def objectives(self) -> tuple[Objective, ...]:
        loss, prefixes = CoSENTLoss if self._fits_scores else InBatchLoss, self._prefixes if self.trained_kind else ()
        return (loss("embedding", embedding=self._compared, relevance=self.relevance, prefixes=prefixes),)

    @property
    def _prefixes(self) -> tuple[int, ...]:
        return tuple(sorted(set(self.settings.fine_tuning.matryoshka_dimensions), reverse=True))

    @property
    def _compared(self) -> Embedding:
        """A run of release 0.1.0 goes on by the cosine, with which it began."""
        is_earlier = self.settings.resumes_earlier_release
        return dataclasses.replace(self.embedding, similarity="cosine") if is_earlier else self.embedding

    @property
    def score_names(self) -> tuple[str, ...]:
        return _SCORES[self.scored_kind]

    @property
    def usual_score(self) -> str:
        return self.score_names[0]

    def tokens(self, rows: GroupRows, count: int, files: Sequence[Path], tokenizer: Tokenizer) -> Ragged:
        """Scored pairs are two texts of one kind, unless their columns or the flags say that one is a query."""
        embedding, sizes, tuning = self.embedding, list(map(len, rows.texts[:count])), self.settings.fine_tuning
        has_roles = rows.asks or tuning.query_prompt is not None or tuning.document_prompt is not None
        prompts = [embedding.prompt()]
        if rows.kind in (PAIRS, TRIPLETS) or (rows.kind == SCORED and has_roles):  # as `rank` will put them
            prompts = [embedding.prompt(*QUERY), *[embedding.prompt(*PASSAGE)] * (max(sizes) - 1)]
        texts = [text for texts in rows.texts[:count] for text in texts]
        return self._cached_tokens(texts, prompts, sizes, embedding, files, tokenizer)

    def _lengths(self, chosen: Chosen, tokenizer: Tokenizer) -> Array:
        tokens = self.tokens(chosen.source, chosen.count, chosen.settings.files, tokenizer)
        return tokens.lengths + tokenizer.template.overhead(paired=False)

    def _mining(self, rows: GroupRows) -> Mining | None:
        tuning = self.settings.fine_tuning
        if not (tuning.mine_negatives and self.retriever):
            return None
        return Mining(tuning.mine_negatives, tuning.mining_ceiling, False, self.settings.seed)

    def _scopes(self, prepared: Prepared) -> dict[Scope, bool]:
        reads_pieces = isinstance(prepared.scoring, SearchSet) or self.negatives is not None
        return {
            Scope.MINING: self.settings.trains and self.retriever is not None,
            Scope.MINING_MODEL: self.negatives is not None,
            Scope.LONG_TEXTS: reads_pieces and self.settings.fine_tuning.long_texts in ("windows", "cut"),
        }

    def _set(self, chosen: Chosen, tokenizer: Tokenizer, trains: bool) -> tuple[Self, Dataset]:
        source, files = chosen.source, chosen.settings.files
        if isinstance(source, JudgedRows) and not trains:
            return dataclasses.replace(self, scored_kind=_CORPUS), self._search_set(chosen, tokenizer)
        task, last_labels = dataclasses.replace(self, scored_kind=source.kind), chosen.labels
        if (source.kind == SCORED) != task._fits_scores:  # The run's loss means nothing for such validation data.
            last_labels = None
        elif source.kind in (PAIRS, TRIPLETS) and not self.settings.resumes_earlier_release:
            last_labels = len(self.relevance) + np.arange(len(source.texts))
            task = dataclasses.replace(task, relevance=self.relevance.including(source))
        tokens, starts = self.tokens(source, chosen.count, files, tokenizer), source.starts(chosen.count)
        dataset = TextGroups(tokens, starts, chosen.rows, tokenizer, chosen.length, chosen.labels, source, last_labels)
        warn_of_cuts(dataset, files)
        return task, dataset

    def _search_set(self, chosen: Chosen, tokenizer: Tokenizer) -> SearchSet:
        collection, _ = collection_of(chosen.source, chosen.rows.tolist())
        dataset = SearchSet.of(collection, self.embedding, tokenizer, chosen.settings)
        advice = {"queries": "", "documents": " With --long-texts windows, each counts by its best piece."}
        for name, part in ("queries", dataset.queries), ("documents", dataset.documents):
            if part.truncated:
                cut = f"{part.truncated:,} of {len(part):,} {name} are cut to --sequence-length {part.length}"
                log.warning(f"{some_of(chosen.settings.files, 3)}: {cut}.{advice[name]}")
        return dataset

    def _facts(self, rows: GroupRows, dataset: Any) -> dict[str, str]:
        cut = {"truncated": f"{dataset.truncated:,} rows"} if isinstance(dataset, TextGroups) else {}
        return super()._facts(rows, dataset) | cut | {"embedding": str(self.embedding)}

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        if self.settings.trains:
            example.others = [Example(rng.integers(vocab_length, size=len(example)), example.segments)]
            example.labels = {"embedding": np.array([1, 0, 0], np.float32)}

    def texts_of(self, dataset: Dataset) -> Texts:
        if isinstance(dataset, SearchSet):
            return [(query.text,) for query in dataset.collection.queries]
        assert isinstance(dataset, TextGroups) and dataset.source is not None
        return [(text,) for row in dataset.rows for text in dataset.source.texts[row]]

    def scorer(self, dataset: Dataset) -> SearchScorer | VectorScorer:
        by = Comparison(self._compared, self.settings.fine_tuning.dimensions, self._prefixes, Bm25(self.settings.cache))
        if isinstance(dataset, SearchSet):
            return SearchScorer(dataset, by)
        assert isinstance(dataset, TextGroups)
        return VectorScorer(dataset, by)

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        others = [words(other.ids.tolist()) for other in example.others]
        positives, _, score = example.labels.get("embedding", np.zeros(3))
        if self.scored_kind == SCORED:
            return {"second text": others[0], "score": f"{score:g}"}
        matching, negatives = others[: int(positives)], others[int(positives) :]
        named = {f"positive {at}" if positives > 1 else "positive": text for at, text in enumerate(matching, 1)}
        return named | {f"negative {at}": text for at, text in enumerate(negatives, 1)}
