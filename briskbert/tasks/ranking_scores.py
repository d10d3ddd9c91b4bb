"""Scores of rankings against graded judgements, as trec_eval has them, and the queries that went worst."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.printing import aligned, printable
from briskbert.data.examples import Array
from briskbert.data.retrieval.collection import Collection, Query, Rankings
from briskbert.tasks.task import Results

log = logging.getLogger(__name__)

NDCG = "ndcg_at_10"
RANKING_SCORES = NDCG, "mrr_at_10", "recall_at_100"
WORST_FIELDS = "id", "query", NDCG, f"bm25_{NDCG}", "rank", "relevant_id", "relevant", "first_id", "first"
_DISCOUNTS = 1 / np.log2(np.arange(2, 12))
_MOST_LISTED, _MOST_LOGGED, _SHOWN_CHARACTERS = 1000, 3, 300


def query_scores(grades: Mapping[int, float], ranking: Array) -> tuple[float, float, float]:
    """The three of RANKING_SCORES. A document's gain is its grade, and one without a grade has none."""
    gains = np.array([max(0, grades.get(place, 0)) for place in ranking[:100].tolist()])
    best, ranks = np.sort([grade for grade in grades.values() if grade > 0])[::-1], 1 + np.flatnonzero(gains)
    if not len(ranks):
        return 0.0, 0.0, 0.0
    ours, ideal = (each[:10] @ _DISCOUNTS[: len(each)] for each in (gains, best))
    return float(ours / ideal), float(ranks[0] <= 10) / int(ranks[0]), len(ranks) / len(best)


def _by_query(collection: Collection, rankings: Rankings) -> Array:
    """[queries, 3]"""
    pairs = zip(collection.queries, rankings, strict=True)
    return np.array([query_scores(query.grades, ranking) for query, ranking in pairs])


def mean_scores(collection: Collection, rankings: Rankings) -> dict[str, float]:
    return dict(zip(RANKING_SCORES, _by_query(collection, rankings).mean(0).tolist(), strict=True))


def mean_interval(values: Array, least: float = 0.0, most: float = 1.0) -> list[float]:
    """The 95% interval of the mean of values from `least` to `most`.

    One more value at each end keeps it wide where a few queries happen to agree, as in Agresti and Coull's for a share.
    """
    from scipy import stats

    padded, mean = np.append(values, [least, most]), float(values.mean())
    low, high = stats.t.interval(0.95, len(padded) - 1, padded.mean(), stats.sem(padded))
    return [max(least, min(mean, float(low))), min(most, max(mean, float(high)))]


def ranking_results(collection: Collection, rankings: Rankings, baselines: Mapping[str, Rankings]) -> Results:
    """`baselines` are other rankings of the same queries, BM25's among them."""
    ours, of_words = _by_query(collection, rankings), _by_query(collection, baselines["bm25"])
    scores: dict[str, Any] = {"queries": len(ours), "documents": len(collection.corpus)}
    scores |= dict(zip(RANKING_SCORES, ours.mean(0).tolist(), strict=True))
    scores |= {name: mean_scores(collection, theirs) for name, theirs in baselines.items()}
    scores["intervals"] = dict(zip(RANKING_SCORES, map(mean_interval, ours.T), strict=True))
    worst = [
        at for at in np.lexsort((-of_words[:, 0], ours[:, 2], ours[:, 0]))[:_MOST_LISTED] if ours[at, 0] < 1 - 1e-9
    ]
    listed = [_listed(collection, collection.queries[at], rankings[at], ours[at, 0], of_words[at, 0]) for at in worst]
    return Results(scores, by_query=ours[:, 0].tolist(), worst_queries=listed)


def _listed(collection: Collection, query: Query, ranking: Array, ndcg: float, of_words: float) -> dict[str, Any]:
    """With the relevant document that came out best, and the one that came first."""
    corpus, relevant = collection.corpus, [place for place in query.relevant if place < len(collection.corpus)]
    ranks = np.flatnonzero(np.isin(ranking, relevant))[:1].tolist()
    cells: list[Any] = [query.id, query.text, round(float(ndcg), 4), round(float(of_words), 4)]
    cells.append(ranks[0] + 1 if ranks else None)
    for places in ranking[ranks].tolist() or relevant, ranking.tolist():
        cells += [corpus.ids[places[0]], corpus.texts[places[0]][:_SHOWN_CHARACTERS]] if places else [None, None]
    return dict(zip(WORST_FIELDS, cells, strict=True))


def log_worst_queries(rows: list[dict[str, Any]], path: Path) -> None:
    log.info(f"The queries that went worst ({len(rows):,}) are in {path}.")
    for row in rows[:_MOST_LOGGED]:
        found = f"at rank {row['rank']}" if row["rank"] else "not found"
        log.info(f"  {printable(' '.join(row['query'].split())[:80])} ({found})")


def log_ranking_table(scores: dict[str, Any], before: dict[str, Any] | None) -> None:
    """The model beside its baselines, and beside what it was before training."""
    rows = {"BM25": scores["bm25"]} | ({"first stage": scores["first_stage"]} if "first_stage" in scores else {})
    for title, own in ({"before": before, "after": scores} if before else {"this model": scores}).items():
        rows |= {title: own} | {f"{title}, {size} dimensions": of for size, of in own.get("dimensions", {}).items()}
    lines = [[title, *(f"{row[name]:.4f}" for name in RANKING_SCORES)] for title, row in rows.items()]
    for line in aligned([["", *RANKING_SCORES], *lines], numbers_from=1):
        log.info(line)
