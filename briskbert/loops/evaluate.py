"""Forward passes over a set: timed one by one, and scored."""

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
        latencies, seconds, samples, tokens, extra = [], 0.0, 0, 0, {}
        for answer in session.infer_step(map(collate, plan.updates(dataset, step))):
            batch = answer.batch
            latencies.append(answer.latency)
            seconds, samples, tokens = seconds + answer.seconds, samples + len(batch.examples), tokens + len(batch.ids)
            extra = {"cycles": answer.cycles} if answer.cycles else {}
            tallies = total([tallies, tally_logits(task.objectives, batch, answer.logits)])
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
