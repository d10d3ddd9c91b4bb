"""Runs of forward passes: validation, and `--inference`."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from briskbert.backends.session import Session
from briskbert.base.progress import progress_bar
from briskbert.data.plan import Plan
from briskbert.job.folder import write_config, write_results
from briskbert.job.setup import Job
from briskbert.loops.evaluate import evaluate
from briskbert.report.console import Console, describe_scores
from briskbert.report.json_lines import JsonLines
from briskbert.report.report import Report, Reports
from briskbert.report.summary import Speed
from briskbert.tasks.task import Results

log = logging.getLogger(__name__)


class _Bar(Report):
    def __init__(self, examples: int) -> None:
        self._bar = progress_bar("Validating", examples, " examples")

    def progress(self, examples: int) -> None:
        self._bar.update(examples)

    def close(self) -> None:
        self._bar.close()


def validate(job: Job, session: Session) -> Results:
    assert job.evaluation is not None
    options = job.options.for_validation()
    plan = Plan.for_inference(options, len(job.evaluation))
    with closing(Console(options, plan) if options.as_in_2020 else _Bar(plan.examples)) as report:
        return evaluate(session, job.task, job.evaluation, plan, job.scorer(), report)


def run_inference(job: Job, session: Session, folder: Path) -> dict[str, Any]:
    """Time and score the model, and give the figures for summary.json."""
    assert job.evaluation is not None
    options = job.options if job.options.run.inference else job.options.for_validation()
    plan = Plan.for_inference(options, len(job.evaluation), options.run.epochs_inference)
    log.info(
        f"Inference, with no updates: {plan.passes:,.0f} passes over {plan.examples:,} examples, "
        f"{min(plan.update_size, plan.examples):,} at a time. The run folder is {folder}."
    )
    write_config(folder, job.options)
    speed = Speed()
    with closing(Reports([Console(options, plan), JsonLines(folder), speed])) as report:
        results = evaluate(session, job.task, job.evaluation, plan, job.scorer(), report)
    log.info(f"Scores: {describe_scores(results.scores)}")
    write_results(folder, job, results)
    return {"steps": plan.steps, **speed.figures(), "train_seconds": 0.0, "scores": results.scores}
