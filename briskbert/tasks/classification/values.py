"""Regression: one number for each row."""

import logging
from typing import Self

import numpy as np

from briskbert.config.declare import Scope
from briskbert.data.examples import Array, Example
from briskbert.data.labels.examples import TableRows
from briskbert.data.labels.marks import ask_about_codes
from briskbert.data.labels.names import check_last_row, parse_numbers
from briskbert.model.objectives import SquaredError
from briskbert.spec.heads import REGRESSOR
from briskbert.tasks import scores
from briskbert.tasks.calibration import Calibration
from briskbert.tasks.classification.task import TableTask, Verdict, surest_first
from briskbert.tasks.task import Words

log = logging.getLogger(__name__)
_SUSPECT = 2  # times the usual error


class Regression(TableTask):
    head = REGRESSOR
    objectives = (SquaredError("label"),)
    table_score = "mse"
    score_names = ("mse", "pearson", "spearman", "loss")
    usual_sample = "similarity"

    @property
    def scopes(self) -> frozenset[Scope]:  # type: ignore[override]
        return frozenset({Scope.TABLE, Scope.LABELLED, Scope.POOLING if self.settings.trains else Scope.VALUES})

    @property
    def labels(self) -> tuple[str, ...]:
        return self.known_labels or ("value",)

    def _targets(self, rows: TableRows, training: bool) -> tuple[Self, Array]:
        cells = list(rows.labels)
        check_last_row(rows.texts[-1], cells, rows.place(len(cells) - 1))
        stated = self.settings.fine_tuning.missing_labels
        values = parse_numbers(cells, rows.place, stated)
        if not (stated or self.settings.resumes_earlier_release):
            ask_about_codes(values, rows.place)
        labelled = ~np.isnan(values)
        if training and labelled.any() and (largest := np.abs(values[labelled]).max()) > 100:
            log.warning(
                f"The labels reach {largest:g}, but the model's output starts near 0. It may not get there: "
                "divide them by their usual size."
            )
        return self, values

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"label": rng.random(1, np.float32)}

    def truths(self, labels: Array) -> dict[int, float]:
        """Each is the shortest number that rounds to its float32, which is how the file has it."""
        return {row: float(str(labels[row])) for row in np.flatnonzero(~np.isnan(labels)).tolist()}

    def judge(self, labels: Array | None, outputs: Array, final: Calibration, fair: Calibration) -> Verdict:
        values = self.processor.activated(outputs)[:, 0]
        verdict = Verdict(values.tolist())
        if labels is not None:
            known = ~np.isnan(labels)
            verdict.scores = {"examples": int(known.sum())} | scores.value_scores(labels[known], values[known])
            verdict.scored = {row: (truth, float(values[row])) for row, truth in self.truths(labels).items()}
            errors = np.where(known, np.abs(labels - values), 0)
            for row in surest_first(errors > _SUSPECT * np.sqrt(verdict.scores["mse"]), errors):
                verdict.doubts[row] = dict(zip(("label", "predicted_label"), verdict.scored[row], strict=True))
        return verdict

    def _spread(self, labels: Array) -> str:
        return f"from {np.nanmin(labels):g} to {np.nanmax(labels):g}, mean {np.nanmean(labels):g}"

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        return {"label": f"{example.labels['label'][0]:g}"} if example.labels else {}
