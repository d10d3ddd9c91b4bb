"""Whether training helped: the starting model's scores on the validation data, and how the run's own compare."""

import dataclasses
import logging
from typing import Any

import numpy as np

from briskbert.backends.session import Session
from briskbert.config.declare import Scope
from briskbert.data.retrieval.sets import SearchSet
from briskbert.tasks.embedding import Embeddings
from briskbert.tasks.embedding_scores import SearchScorer
from briskbert.tasks.ranking_scores import NDCG, mean_interval
from briskbert.tasks.task import Results
from briskbert.training.inference import validate
from briskbert.training.recipe import has_pooling_layer
from briskbert.training.retriever import ModelRetriever
from briskbert.training.setup import Job, encoder_of

log = logging.getLogger(__name__)

_ROUNDING = 1e-9
_OF_ITS_ANSWERS = "label_threshold", "answer_threshold", "null_threshold", "value_activation"


def _can_do_the_task(job: Job) -> bool:
    """Whether the run starts from a whole model, of which nothing is fresh, cut away or put to another use."""
    checkpoint, spec = job.checkpoint, encoder_of(job)
    if checkpoint is None or job.options.random_data or (checkpoint.other_head and spec.labels):
        return False
    has_layers = (
        spec.num_layers == checkpoint.settings["num_layers"] and spec.tensors.keys() <= checkpoint.weights.keys()
    )
    has_head = not spec.labels or (checkpoint.head, checkpoint.labels) == (spec.head, spec.labels)
    pools_alike = not spec.labels or has_pooling_layer(job.options, job.spec) == (job.centre is not None)
    return has_layers and has_head and pools_alike


def _from_mined_vectors(job: Job) -> Results | None:
    """If mining has just embedded the corpus that is scored."""
    task, scored = job.task, job.evaluation and job.evaluation.whole
    retriever = task.retriever if isinstance(task, Embeddings) else None
    if not (
        isinstance(retriever, ModelRetriever) and isinstance(scored, SearchSet) and retriever.has_vectors_of(scored)
    ):
        return None
    scorer = task.scorer(scored)
    assert isinstance(scorer, SearchScorer)
    for vectors in retriever.vectors(scored):
        scorer.add_vectors(vectors)
    return scorer.finish({})


def score_the_start(job: Job, session: Session) -> dict[str, Any]:
    """Its `scores`, and any nDCG `by_query`. A run of 2020 keeps to its log, and an IPU would compile once more."""
    if not (job.evaluation and _can_do_the_task(job)) or job.options.is_2020 or Scope.IPU in session.scopes:
        return {}
    assert job.checkpoint is not None
    log.info("Scoring the starting model.")
    task, stored, results = job.task, job.checkpoint.stored_options, _from_mined_vectors(job)
    if not (all(job.world.everyone.all_gather(results is not None)) and results):
        # It answers as it would by itself, with its own thresholds and with no new calibration.
        own = {key: stored[key] for key in _OF_ITS_ANSWERS if key in stored and job.options[key] is None}
        tuning = dataclasses.replace(task.settings.fine_tuning, **own)
        task = dataclasses.replace(task, settings=dataclasses.replace(task.settings, trains=False, fine_tuning=tuning))
        results = validate(dataclasses.replace(job, task=task), session)
    results.scores.pop("intervals", None)
    return {"scores": results.scores, "by_query": results.by_query} if task.best_score[0] in results.scores else {}


def change_figures(before: dict[str, Any], results: Results | None) -> dict[str, Any]:
    """For summary.json. Queries differ far more than models do, so a search is compared query by query."""
    if not (before and results):
        return {}
    figures = {"scores_before": before["scores"]}
    gains = np.array(results.by_query) - before["by_query"] if len(before["by_query"]) == len(results.by_query) else []
    if (largest := float(np.abs(gains).max(initial=0))) > _ROUNDING:
        counts = {"better": int(np.greater(gains, _ROUNDING).sum()), "worse": int(np.less(gains, -_ROUNDING).sum())}
        interval = mean_interval(np.asarray(gains), -largest, largest)
        figures["ndcg_gain"] = {"mean": float(np.mean(gains)), "interval": interval} | counts
    return figures


def log_change(job: Job, figures: dict[str, Any]) -> None:
    name, sign = job.task.best_score
    before, after = figures["scores_before"].get(name), figures["scores"].get(name)
    if before is None or after is None:
        return
    change, gain = f"{name} went from {before:.4f} to {after:.4f}", figures.get("ndcg_gain")
    if f"{before:.4f}" == f"{after:.4f}":
        log.info(f"Training left {name} at {after:.4f}.")
    elif sign * after > sign * before:
        log.info(f"Training {'may have helped' if gain and gain['interval'][0] <= 0 else 'helped'}: {change}.")
    else:
        advice = "Keep the starting model, or try a lower --learning-rate, fewer --epochs or more data."
        log.warning(f"Training made the model worse on the validation data: {change}. {advice}")
    if gain:
        (low, high), counts = gain["interval"], f"rose for {gain['better']:,} and fell for {gain['worse']:,}"
        verdict = "which is more than chance" if low > 0 or high < 0 else "which may be chance"
        interval = f"95% interval: {low:+.3f} to {high:+.3f}"
        log.info(f"Query by query, {NDCG} {counts}. The mean change is {gain['mean']:+.4f} ({interval}), {verdict}.")
