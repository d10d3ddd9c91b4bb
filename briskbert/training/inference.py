"""Runs of forward passes: validation, `--inference`, and the comparison of a student with its teacher."""

import dataclasses
import itertools
import logging
import statistics
import time
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Any

from briskbert.backends import open_session
from briskbert.backends.session import Session, in_batches
from briskbert.backends.training import RunSpec, compile_session
from briskbert.base.log import progress_bar
from briskbert.base.native import has_engine
from briskbert.base.printing import aligned
from briskbert.base.process import realtime_priority
from briskbert.base.rounding import divide_up
from briskbert.base.timeline import begin_activity
from briskbert.config.declare import Scope
from briskbert.config.options import Options
from briskbert.data.examples import Dataset, First, collate, sequences_in
from briskbert.data.plan import Plan
from briskbert.model.weights import Weights, as_arrays
from briskbert.report.history import JsonLines
from briskbert.report.report import Report, Reports
from briskbert.report.summary import Latencies, Speed
from briskbert.serve.load import CheckedIds, runtime_of
from briskbert.serve.requests import Request
from briskbert.tasks.classification.values import Regression
from briskbert.tasks.generated import Unscored
from briskbert.tasks.scores import intervals
from briskbert.tasks.task import Results, Task
from briskbert.training.loop import evaluate
from briskbert.training.saver import write_config, write_results
from briskbert.training.settings import console_of, inference_plan, wandb_of
from briskbert.training.setup import Job

log = logging.getLogger(__name__)

_MOST_REQUESTS = 200
_MOST_SECONDS, _WARM_UP = 3.0, 3  # of a comparison with the teacher


class ProgressBar(Report):
    def __init__(self, examples: int) -> None:
        self._bar = progress_bar("Validating", examples, " examples")

    def progress(self, examples: int) -> None:
        self._bar.update(examples)

    def close(self) -> None:
        self._bar.close()


def _score(job: Job, session: Session, report: Report, plan: Plan | None = None) -> Results:
    assert job.evaluation is not None
    plan = plan or inference_plan(job.options.for_validation(), len(job.evaluation))
    results = evaluate(session, job.task, job.evaluation, plan, job.scorer(), report, job.options.run.inference)
    if job.task.best_score[0] in results.scores:
        found = intervals(results.scores, job.task.texts_of(job.evaluation.whole)) | results.scores.get("intervals", {})
        results.scores |= {"intervals": found} if found else {}
    return results


def validate(job: Job, session: Session) -> Results:
    begin_activity("validation")
    options, examples = job.options.for_validation(), len(job.evaluation or ())
    report = console_of(options, inference_plan(options, examples)) if options.is_2020 else ProgressBar(examples)
    with closing(report):
        return _score(job, session, report)


def check_outputs(job: Job, session: Session) -> None:
    """Finite weights may still give NaN, which a run without validation would not notice."""
    assert job.training is not None
    if Scope.IPU not in session.scopes:  # which would have to compile another program
        few = First(job.training, 2)
        evaluate(session, job.loss_spec, few, inference_plan(job.options, len(few)), Unscored(), Report())


def run_inference(job: Job, run_spec: RunSpec, session: Session, folder: Path) -> dict[str, Any]:
    """Time and score the model, and give the figures for summary.json."""
    assert job.evaluation is not None
    options = job.options.scoring
    plan = inference_plan(options, len(job.evaluation), options.run.epochs_inference)
    passes = "one pass" if plan.passes == 1 else f"{plan.passes:,.0f} passes"
    log.info(
        f"Inference, with no updates: {passes} over {plan.examples:,} examples, "
        f"{min(plan.update_size, plan.examples):,} at a time. The run folder is {folder}."
    )
    destinations: list[Report] = []
    if job.world.leads:
        destinations += [wandb_of(job.options, folder, f"{folder}{time.time()}")] if options.report.wandb else []
        destinations += [console_of(options, plan), JsonLines(folder)]
        write_config(folder, job.options)
    with closing(Reports(destinations)) as report:
        figures, results = _time_and_score(job, options, plan, session, report)
        if job.task.best_score[0] in results.scores and session.description["dtype"] == "INT8":
            figures["fp32_scores"] = _fp32_scores(job, run_spec, results)
        report.finished(figures, None)
    if job.world.leads:
        write_results(folder, job, results)
    return figures


def _time_and_score(
    job: Job, options: Options, plan: Plan, session: Session, report: Report
) -> tuple[dict[str, Any], Results]:
    assert job.evaluation is not None
    run, speed, latencies = options.run, Speed(), Latencies()
    warmup = 10 * run.low_latency_inference if run.warmup_requests is None else run.warmup_requests
    with realtime_priority() if run.realtime_scheduler else nullcontext():
        starts = itertools.cycle(range(0, plan.examples, plan.update_size))
        for start in itertools.islice(starts, warmup):  # Untimed requests pay for fresh memory and cold caches.
            next(in_batches(session.infer, job.evaluation, plan.update_size, start))
        results = _score(job, session, Reports([report, speed, latencies]), plan)
    requests = f"{len(latencies.seconds):,} requests after a warm-up of {warmup}"
    milliseconds = _logged(f"Latency of {requests}, from host memory to host memory", latencies)
    figures = {"steps": plan.steps, "steps_per_epoch": plan.steps_per_epoch, **speed.figures()}
    figures |= {"train_seconds": 0.0, "latency_ms": milliseconds}
    figures |= {"requests": len(latencies.seconds), "warmup_requests": warmup, "scores": results.scores}
    return figures | (_time_from_text(job, options, session) if run.low_latency_inference else {}), results


def _time_from_text(job: Job, options: Options, session: Session) -> dict[str, Any]:
    """What a user of `predict` waits for. Random rows and pretraining have no texts to answer."""
    assert job.evaluation is not None
    tokenizer, size = job.tokenizer, options.update_size
    texts = [] if options.random_data else job.task.texts_of(job.evaluation.whole)
    if not (texts and tokenizer):
        return {}

    latencies, processor, starts = Latencies(), job.task.processor, range(0, len(texts), size)
    for start in starts[:: divide_up(len(starts), _MOST_REQUESTS)]:  # They are from all parts of the set.
        requests = [Request(str(row), text) for row, text in enumerate(texts[start : start + size])]
        started = time.perf_counter()
        examples = processor.encode(requests, tokenizer)
        outputs = in_batches(session.infer, CheckedIds.of(examples, job.spec, tokenizer, options), size)
        processor.decode(requests, examples, outputs, processor.usual_top)
        latencies.seconds.append(time.perf_counter() - started)
    title = f"From text to answer, with tokenising, in {len(latencies.seconds):,} requests"
    return {"text_latency_ms": _logged(title, latencies)}


def _logged(title: str, latencies: Latencies) -> dict[str, float]:
    milliseconds = latencies.milliseconds()
    log.info(f"{title}, in ms: " + ", ".join(f"{name} {value:.2f}" for name, value in milliseconds.items()))
    return milliseconds


def _fp32_scores(job: Job, run_spec: RunSpec, rounded: Results) -> dict[str, Any]:
    log.info("Scoring the same examples in fp32, untimed, to show what int8 costs.")
    in_fp32 = runtime_of(job.options.replace(dtype="FLOAT", backend="engine"))
    session = compile_session(dataclasses.replace(run_spec, runtime=in_fp32))
    with closing(session), closing(ProgressBar(len(job.evaluation or ()))) as bar:
        scores = _score(job, session, bar).scores
    scores.pop("intervals", None)
    for name, value in rounded.scores.items():
        if isinstance(value, float) and name in scores:
            log.info(f"  {name}: int8 {value:.4f}, fp32 {scores[name]:.4f} ({value - scores[name]:+.4f})")
    return scores


def compare_with_teacher(job: Job, weights: Weights) -> list[dict[str, Any]]:
    """The rows, for summary.json. The leader alone has the weights and measures, while the others wait."""
    rows = []
    with job.world.starting.refusing_together():
        if job.world.leads:
            log.info("Comparing the student with its teacher.")
            rows = _measure(job, weights)
            for line in _lines(rows, job.task.best_score[0] if job.evaluation else None):
                log.info(line)
    return rows


def _measure(job: Job, weights: Weights) -> list[dict[str, Any]]:
    taught = job.distillation
    assert taught is not None
    teacher, examples = taught.teacher, job.evaluation.whole if job.evaluation else taught.labelled or taught.unlabelled
    assert examples is not None
    models = {
        "teacher": (teacher.spec, teacher.weights, teacher.tokenizer, taught.task.for_teacher(examples)),
        "student": (job.spec, as_arrays(weights), job.tokenizer, examples),
    }
    types = [teacher.options.replace(dtype="FLOAT" if job.options.hardware.dtype == "FLOAT" else "AUTO")]
    types += [teacher.options.replace(dtype="INT8", device="cpu", kernels="auto")] if has_engine() else []
    rows = []
    for (role, (spec, its_weights, tokenizer, dataset)), options in itertools.product(models.items(), types):
        in_int8, checked = options.hardware.dtype == "INT8", CheckedIds.of(dataset, spec, tokenizer, options)
        if spec.quantization_aware and not in_int8:
            options = options.replace(dtype="FLOAT")  # as auto would be int8
        options = options.replace(sequence_length=min(job.options.data.sequence_length, spec.max_positional_length))
        with closing(open_session(runtime_of(options), spec, its_weights)) as session:
            row = {"model": role, **{key: session.description[key] for key in ("device", "dtype")}}
            # A teacher's number may pass through a sigmoid, which the student's does not.
            task = teacher.task if role == "teacher" and isinstance(job.task, Regression) else job.task
            row |= {"score": _best_score(job, task, options, session, checked)}
            rows.append(row | {"latency_ms": _latency(session, checked), "size_mb": spec.stored_bytes(in_int8) / 1e6})
    return rows


def _best_score(job: Job, task: Task, options: Options, session: Session, dataset: CheckedIds) -> float | None:
    if job.evaluation is None:
        return None
    plan = inference_plan(options.replace(batch_size=32, batches_per_step=1), len(dataset))
    with closing(ProgressBar(len(dataset))) as bar:
        scores = evaluate(session, task, dataset, plan, task.scorer(dataset.whole), bar).scores
    return scores.get(job.task.best_score[0])


def _latency(session: Session, dataset: Dataset) -> float:
    """The median milliseconds of one sequence, over examples from all parts of the set."""
    # Made beforehand: in a pause between requests the other threads would sleep, and waking them would be timed.
    examples = (dataset.example(request * 7919 % len(dataset), 0) for request in range(_WARM_UP + _MOST_REQUESTS))
    batches = [collate(sequences_in([example])[:1]) for example in examples]
    seconds: list[float] = []
    for batch in batches:
        started = time.perf_counter()
        session.infer(batch)
        seconds.append(time.perf_counter() - started)
        if sum(seconds[_WARM_UP:]) > _MOST_SECONDS:
            break
    return 1e3 * statistics.median(seconds[_WARM_UP:])


def _lines(rows: list[dict[str, Any]], score: str | None) -> list[str]:
    def cells(row: dict[str, Any]) -> list[str]:
        shown = "not scored" if row["score"] is None else f"{row['score']:.4f}"
        place = f"{row['dtype'].lower()} on the {row['device'].upper()}"
        return [row["model"], place, shown, f"{row['latency_ms']:.2f}", f"{row['size_mb']:,.1f}"]

    return aligned([["model", "type", score or "score", "median ms", "MB"], *map(cells, rows)])
