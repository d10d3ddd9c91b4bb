"""Fetch, step, report; then validate and save."""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from briskbert.backends.session import Step, TrainingSession
from briskbert.base.errors import RunError
from briskbert.data.examples import Array, Dataset, Example
from briskbert.data.plan import Plan
from briskbert.optim.schedules import Schedules
from briskbert.report.report import Report, StepRecord
from briskbert.tasks.objectives import total
from briskbert.tasks.task import Task

log = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 10


@dataclass
class TrainingLoop:
    session: TrainingSession
    task: Task
    dataset: Dataset
    plan: Plan
    schedules: Schedules
    report: Report
    _skips_in_a_row: int = 0

    def run(self, first_step: int, after_step: Callable[[StepRecord], bool]) -> None:
        """Train to the end of the plan, or until `after_step` returns false."""
        for step in range(first_step, self.plan.steps):
            record = self._step(step)
            self.report.step(record)
            if self._skips_in_a_row >= min(_MOST_SKIPS_IN_A_ROW, self.plan.updates_before(self.plan.steps)):
                raise RunError(
                    f"Step {step + 1}: "
                    f"the loss or the gradient was not finite in {self._skips_in_a_row} updates in a row. "
                    "None of them reached the weights or a checkpoint. Lower --learning-rate or --loss-scaling."
                )
            if not after_step(record):
                break

    def _step(self, step: int) -> StepRecord:
        started = time.perf_counter()
        lengths: list[int] = []
        labels: dict[str, list[Array]] = {name: [] for name in self.task.watched}

        def updates() -> Iterator[list[Example]]:
            for examples in self.plan.updates(self.dataset, step):
                lengths.extend(map(len, examples))
                for name, seen in labels.items():
                    seen += [example.labels[name] for example in examples]
                yield examples

        rate = self.schedules.learning_rate(step)
        anchors = self.session.run(Step(updates(), rate, self.schedules.loss_scale(step), self.report.progress))
        seconds = time.perf_counter() - started

        tallies = total(update.tallies for update in anchors)
        extra = self.task.step_metrics(
            {name: np.concatenate([update.logits[name] for update in anchors]) for name in labels},
            {name: np.concatenate(seen) for name, seen in labels.items()},
        )
        for update in anchors:
            self._skips_in_a_row = 0 if update.applied else self._skips_in_a_row + 1
        if cycles := sum(update.cycles or 0 for update in anchors):
            extra["cycles"] = cycles
        if skipped := sum(not update.applied for update in anchors):
            log.warning(
                f"Step {step + 1}: {skipped} of {len(anchors)} updates skipped, as the loss or gradient is not finite."
            )
            extra["skipped_updates"] = skipped
        return StepRecord(
            step,
            len(lengths),
            sum(lengths),
            seconds,
            self.task.columns(tallies),
            loss=self.task.loss(tallies),
            learning_rate=rate,
            grad_norm=anchors[-1].grad_norm,
            extra=extra,
        )
