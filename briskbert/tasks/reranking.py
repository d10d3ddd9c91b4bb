"""Reranking: a cross-encoder gives a query and a passage one logit, for whether the passage answers it."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.checkpoint.heads import VALUE_ACTIVATION
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, Batch, Dataset, Example, Logits
from briskbert.data.labels.examples import TextExamples
from briskbert.data.pairs.rows import PAIRS, SCORED, TEXTS, GroupRows
from briskbert.data.retrieval.bm25 import Bm25
from briskbert.data.retrieval.collection import DEPTH, Collection, collection_of
from briskbert.data.retrieval.mining import Mining
from briskbert.data.retrieval.sets import Candidates, PairSet, Picked
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.objectives import BinarySharesLoss, Losses
from briskbert.spec.heads import REGRESSOR, Embedding
from briskbert.tasks.pairs_task import Chosen, PairsTask
from briskbert.tasks.ranking_scores import RANKING_SCORES, ranking_results
from briskbert.tasks.rows_task import warn_of_cuts
from briskbert.tasks.scores import auc
from briskbert.tasks.task import Prepared, Results, Scorer, Texts, Words

log = logging.getLogger(__name__)
_USUAL_NEGATIVES = 4  # for data that has none


@dataclass
class RerankingScorer(Scorer):
    dataset: PairSet
    reads_logits = True
    _logits: list[Array] = field(default_factory=list)

    def add(self, batch: Batch, logits: Logits) -> None:
        self._logits.append(logits["label"])

    def finish(self, stats: Losses) -> Results:
        examples, candidates = self.dataset.examples, self.dataset.candidates
        assert examples.labels is not None
        logits = examples.by_row(np.concatenate(self._logits), lambda windows: windows.max(0))[:, 0]
        scores: dict[str, Any] = {"loss": float(np.mean(np.logaddexp(0, logits) - logits * examples.labels))}
        scores |= {} if (area := auc(logits, examples.labels >= 0.5)) is None else {"auc": area}
        if candidates is None:
            return Results({"examples": len(logits)} | scores)
        collection, rankings, start = candidates.collection, [], 0
        for first in candidates.rankings:  # Below the candidates, the first stage's order stays.
            head, rest = first[: candidates.count], first[candidates.count :]
            rankings.append(np.append(collection.corpus.best_first(head, logits[start : start + len(head)]), rest))
            start += len(head)
        results = ranking_results(collection, rankings, candidates.baselines)
        results.scores = {"examples": len(logits)} | results.scores | scores
        return results


@dataclass(frozen=True)
class Reranking(PairsTask):
    ranks: bool = True  # whether the scored queries have passages to put in order

    head = REGRESSOR
    objectives = (BinarySharesLoss("label"),)
    scopes = frozenset({Scope.LABELLED, Scope.PAIRS, Scope.LONG_TEXTS, Scope.VALUES})
    learned_from = "a reranker is learned"

    @property
    def labels(self) -> tuple[str, ...]:
        return self.known_labels or ("relevance",)

    @property
    def score_names(self) -> tuple[str, ...]:
        return *(RANKING_SCORES if self.ranks else ()), "loss", "auc"

    @property
    def usual_score(self) -> str:
        return self.score_names[0]

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, GroupRows]:
        task, rows = super().read_rows(files, needs_label=True)
        assert rows.kind != TEXTS
        return task, rows

    def _mining(self, rows: GroupRows) -> Mining | None:
        """On hard negatives alone, a reranker may forget the easy ones, so each row gets a random one too."""
        tuning = self.settings.fine_tuning
        count = _USUAL_NEGATIVES * (rows.kind == PAIRS) if tuning.mine_negatives is None else tuning.mine_negatives
        return Mining(count, tuning.mining_ceiling, True, self.settings.seed) if count else None

    def _scopes(self, prepared: Prepared) -> dict[Scope, bool]:
        mines, scored = self.negatives is not None, prepared.scoring
        candidates = scored.candidates if isinstance(scored, PairSet) else None
        searches = candidates is not None and candidates.count == self.settings.fine_tuning.candidates
        held = {Scope.MINING: self.settings.trains, Scope.MINING_MODEL: mines and self.retriever is not None}
        held[Scope.PROMPTS] = (mines or searches) and self.retriever is not None
        return held | {Scope.CANDIDATES: searches, Scope.FIRST_STAGE: mines or searches}

    def pairs(self, texts: Texts, labels: Array | None, tokenizer: Tokenizer, length: int, trains: bool) -> PairSet:
        """A long pair is scored by its best window, as in `rank`. Training cuts it, as a window has no label."""
        numbers = {text: at for at, text in enumerate(dict.fromkeys(text for pair in texts for text in pair))}
        tokens = self._cached_tokens(list(numbers), [""], [len(numbers)], Embedding(), self.settings.files, tokenizer)
        picked = Picked(tokens.values, tokens.offsets, np.array([numbers[text] for pair in texts for text in pair]))
        way = self.settings.fine_tuning.long_texts or "windows"
        way = "cut" if trains and way == "windows" else way
        return PairSet(list(texts), TextExamples(picked, True, np.arange(len(texts)), labels, tokenizer, length, way))

    def _lengths(self, chosen: Chosen, tokenizer: Tokenizer) -> Array:
        tokens = self.pairs(_labelled(chosen)[0], None, tokenizer, chosen.length, True).examples.tokens
        return np.asarray(tokens.lengths.reshape(-1, 2).sum(1) + tokenizer.template.overhead(paired=True))

    def _set(self, chosen: Chosen, tokenizer: Tokenizer, trains: bool) -> tuple[Self, PairSet]:
        candidates = None if trains else self._candidates(chosen)
        texts, labels = _of_candidates(candidates) if candidates else _labelled(chosen)
        if trains and labels.min() == labels.max():
            raise InputError(
                f"{some_of(chosen.settings.files, 3)}: a reranker needs passages that do not match, and there are "
                "none. Give more different passages or some negatives, and leave out --mine-negatives 0."
            )
        pairs = self.pairs(texts, labels, tokenizer, chosen.length, trains)
        warn_of_cuts(pairs.examples, chosen.settings.files)
        task = self if trains else dataclasses.replace(self, ranks=candidates is not None)
        return task, dataclasses.replace(pairs, candidates=candidates)

    def _candidates(self, chosen: Chosen) -> Candidates | None:
        """A table that has negatives or labels brings its own. None if there is nothing to put in order."""
        (collection, _), cache = collection_of(chosen.source, chosen.rows.tolist()), self.settings.cache
        if chosen.source.kind == PAIRS:
            count = self.settings.fine_tuning.candidates
            baselines = {"bm25": Bm25(cache).search(collection, max(DEPTH, count))}
            baselines |= {"first_stage": self.retriever.search(collection, max(DEPTH, count))} if self.retriever else {}
            rankings = baselines.get("first_stage", baselines["bm25"])
            if not any(map(len, rankings)):
                raise InputError(
                    f"{some_of(chosen.settings.files, 3)}: no query shares a word with a passage, so BM25 finds "
                    "nothing to rerank. Name an embedding model in --first-stage."
                )
            return Candidates(collection, rankings, count, baselines)
        ranked = [query for query in collection.queries if len(set(query.grades.values())) > 1]
        if left := len(collection.queries) - len(ranked):
            fate = "are not scored" if ranked else "have no ranking to score"
            log.info(f"{left:,} of {len(collection.queries):,} queries lack a better and a worse passage, and {fate}.")
        if not ranked:
            return None
        collection, rankings = Collection(collection.corpus, ranked), [np.array(list(each.grades)) for each in ranked]
        baselines = {"bm25": Bm25(cache, among_judged=True).search(collection, DEPTH)}
        return Candidates(collection, rankings, len(collection.corpus), baselines)

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.integers(2, size=1).astype(np.float32)}

    def texts_of(self, dataset: Dataset) -> Texts:
        assert isinstance(dataset, PairSet)
        return dataset.texts

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, PairSet)
        return RerankingScorer(dataset)

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        return {"label": f"{example.labels['label'][0]:g}"}

    def stored_options(self) -> Values:
        tuning = self.settings.fine_tuning
        own = {VALUE_ACTIVATION: tuning.value_activation or "sigmoid", "long_texts": tuning.long_texts}
        return super().stored_options() | own


def _from_0_to_1(grades: Sequence[float]) -> Array:
    """Those that lie there already stay as they are."""
    values = np.array(grades, np.float32)
    values -= min(0, values.min())
    return np.asarray(values / max(1, values.max()), np.float32)


def _labelled(chosen: Chosen) -> tuple[Texts, Array]:
    """Each passage of each row, beside the row's query."""
    source, texts, grades = chosen.source, list[tuple[str, ...]](), list[float]()
    for row in chosen.rows.tolist():
        query, *passages = source.texts[row]
        texts += [(query, passage) for passage in passages]
        is_positive = [float(at < source.positives[row]) for at in range(len(passages))]
        grades += [source.scores[row]] if source.kind == SCORED else is_positive
    return texts, _from_0_to_1(grades)


def _of_candidates(candidates: Candidates) -> tuple[Texts, Array]:
    collection = candidates.collection
    asked = zip(collection.queries, candidates.rankings, strict=True)
    pairs = [(query, place) for query, ranking in asked for place in ranking[: candidates.count].tolist()]
    passages = {place: collection.corpus.texts[place] for place in {place for _, place in pairs}}
    grades = [max(0, query.grades.get(place, 0)) for query, place in pairs]
    return [(query.text, passages[place]) for query, place in pairs], _from_0_to_1(grades)
