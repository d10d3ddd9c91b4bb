"""Forward passes over a set: timed one by one, and scored."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import astuple

from briskbert.backends.session import InferenceResult, Session, check_finite
from briskbert.data.examples import Batch, Dataset, collate
from briskbert.data.plan import Plan
from briskbert.report.report import Report, StepRecord
from briskbert.tasks.objectives import Tallies, Tally, tally_logits, total
from briskbert.tasks.task import Results, Scorer, Supervision


def evaluate(
    session: Session,
    task: Supervision,
    dataset: Dataset,
    plan: Plan,
    scorer: Scorer,
    report: Report,
    timed: bool = False,
) -> Results:
    """The first pass of the plan is scored. A `timed` request ends with its logits on the host."""
    scored: Tallies = {}
    for step in range(plan.steps):
        tallies: Tallies = {}
        latencies, seconds, samples, tokens, extra = [], 0.0, 0, 0, dict[str, int]()
        for answer, batch_tallies in _answers(session, task, scorer, map(collate, plan.updates(dataset, step)), timed):
            batch = answer.batch
            latencies.append(answer.latency)
            seconds, samples, tokens = seconds + answer.seconds, samples + len(batch.examples), tokens + len(batch.ids)
            extra = answer.counts
            tallies = total([tallies, batch_tallies])
            if session.reads_inputs:
                losses = [tally.loss for tally in batch_tallies.values() if tally.count]
                check_finite(losses or answer.logits.values(), "The model")
            if step < plan.steps_per_epoch:
                scorer.add(batch, answer.logits)
            report.progress(len(batch.examples))
        if step < plan.steps_per_epoch:
            scored = total([scored, tallies])
        columns, loss = (task.columns(tallies), task.loss(tallies)) if tallies else ({}, None)
        report.step(StepRecord(step, samples, tokens, seconds, columns, loss, latencies=latencies, extra=extra))
    results = scorer.finish(scored)
    results.scores = {"examples": len(dataset)} | results.scores
    return results


def _answers(
    session: Session, task: Supervision, scorer: Scorer, batches: Iterable[Batch], timed: bool
) -> Iterator[tuple[InferenceResult, Tallies]]:
    """Several replicas share each batch out, so no example is repeated to make their shares even."""
    replicas = session.replicas
    only_tallies = session.tallies_on_device and not (scorer.reads_logits or timed)
    if replicas.size == 1 and not only_tallies:
        for answer in session.infer_step(batches):
            yield answer, tally_logits(task.objectives, answer.batch, answer.logits)
        return
    for batch in batches:
        started, logits, tallies = time.perf_counter(), {}, {}
        examples = batch.examples[replicas.share(len(batch.examples))]
        if examples and only_tallies:
            tallies = session.tally(collate(examples), task.objectives)
        elif examples:
            logits = session.infer(share := collate(examples))
            tallies = tally_logits(task.objectives, share, logits)
        logits = replicas.all_gather_arrays(logits) if scorer.reads_logits else {}
        parts = replicas.all_gather({name: astuple(tally) for name, tally in tallies.items()})
        seconds = time.perf_counter() - started
        tallies = total({name: Tally(*fields) for name, fields in part.items()} for part in parts)
        yield InferenceResult(batch, logits, seconds, seconds), tallies
