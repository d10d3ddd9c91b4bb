"""Forward passes over a set: timed one by one, and scored."""

import time

from briskbert.backends.session import Session
from briskbert.data.examples import Dataset, collate
from briskbert.data.plan import Plan
from briskbert.report.report import Report, StepRecord
from briskbert.tasks.objectives import Tallies, tally_logits, total
from briskbert.tasks.task import Results, Scorer, Task


def evaluate(session: Session, task: Task, dataset: Dataset, plan: Plan, scorer: Scorer, report: Report) -> Results:
    """Every pass of the plan is timed; the first is scored."""
    scored: Tallies = {}
    for step in range(plan.steps):
        tallies: Tallies = {}
        latencies, samples, tokens = [], 0, 0
        for examples in plan.updates(dataset, step):
            batch = collate(examples)
            started = time.perf_counter()
            logits = session.infer(batch)
            latencies.append(time.perf_counter() - started)
            samples, tokens = samples + len(examples), tokens + len(batch.ids)
            tallies = total([tallies, tally_logits(task.objectives, batch, logits)])
            if step < plan.steps_per_epoch:
                scorer.add(batch, logits)
            report.progress(len(examples))
        if step < plan.steps_per_epoch:
            scored = total([scored, tallies])
        columns, loss = (task.columns(tallies), task.loss(tallies)) if tallies else ({}, None)
        report.step(StepRecord(step, samples, tokens, sum(latencies), columns, loss, latencies=latencies))
    results = scorer.finish(scored)
    results.scores = {"examples": len(dataset)} | results.scores
    return results
