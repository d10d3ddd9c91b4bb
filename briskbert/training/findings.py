"""What a finished run says of its trials, its calibration and its target, in the log and in summary.json."""

import logging
from typing import Any

from briskbert.config.declare import Scope
from briskbert.tasks.calibration import fewest_rows_for
from briskbert.tasks.task import Results
from briskbert.training.setup import Job

log = logging.getLogger(__name__)
_FEW_ROWS = 50


def report_findings(job: Job, rehearsal: dict[str, Any], results: Results | None) -> dict[str, Any]:
    tuning, has_folds = job.options.fine_tuning, "folds" in rehearsal
    found: dict[str, Any] = {key: rehearsal[key] for key in ("learning_rates", "learning_rate") if key in rehearsal}
    if has_folds:
        found["cross_validation"] = {key: rehearsal[key] for key in ("folds", "scores")}
    if Scope.CALIBRATION not in job.scopes or job.options.random_data:
        return found
    calibration, scores = (results.calibration, results.scores) if results else (None, {})
    rows = calibration.rows if calibration else 0
    if calibration and tuning.calibrate:
        temperature = 1 / calibration.scale
        found["calibration"] = {"rows": rows, "temperature": temperature, "shift": calibration.shift}
        doubt = " With so few they may be far off." if rows < _FEW_ROWS else ""
        log.info(f"The probabilities are calibrated on {rows:,} rows, with a temperature of {temperature:.3g}.{doubt}")
    elif tuning.calibrate and not job.options.checkpoint.no_model_save:
        log.info("The probabilities are not calibrated, as too few rows can test the model. Give --validation-files.")
    if (target := tuning.target_accuracy) and Scope.TARGET in job.scopes:
        threshold = calibration.threshold if calibration else None
        found["target"] = {"accuracy": target, "answer_threshold": threshold, "rows": rows}
        if threshold:
            _tell_of_threshold(target, threshold, scores)
        else:
            _warn_of_too_few(target, rows, Scope.FOLDS in job.scopes and not (has_folds or job.keeps_head))
    return found


def _tell_of_threshold(target: float, threshold: float, scores: dict[str, Any]) -> None:
    accuracy = f", and {scores['answered_accuracy']:.1%} of those are right" if "answered_accuracy" in scores else ""
    log.info(
        f"To reach an accuracy of {100 * target:g}%, an answer is unsure below a probability of {threshold:.3f}. "
        f"The model answers {scores['answered']:.1%} of the scored texts{accuracy}."
    )


def _warn_of_too_few(target: float, rows: int, may_add_folds: bool) -> None:
    other_way = ", or add --folds 5 to use the training rows" if may_add_folds else ""
    log.warning(
        f"The {rows:,} different rows that test the model cannot support --target-accuracy {target:g}, so no threshold "
        f"is stored and no answer is marked unsure. It takes the {fewest_rows_for(target):,} surest answers to be "
        "right, and more for each that is wrong. Give more rows or --validation-files, correct the labels or lower "
        f"the target{other_way}."
    )
