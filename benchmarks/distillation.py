"""Students of BERT-base on Banking77: their scores with and without the teacher, and their time beside ONNX Runtime's.

The settings that are not named here are those that briskbert chooses. Runs are kept in build/distillation, and are not
repeated. The requests are single texts of the test set, and the engines take turns. It needs intents/banking77 in the
folder BENCH_DATA.
"""

import json
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas

from benchmarks.common import BASE, MINILM, RANDOM_HEAD, ROOT, isolated, print_table, run_in, worker
from benchmarks.latency_engines import ENGINES, Request, feed_of, write_onnx_runtime_models
from briskbert.base.files import atomic

RUNS = ROOT / "build" / "distillation"
TINY = "google/bert_uncased_L-2_H-128_A-2"
STUDENTS = {
    "minilm": ("--init-from", MINILM, "--epochs", 6),
    "tiny": ("--init-from", TINY),
    "two-layers": ("--num-layers", 2),
}
TEXTS, TURNS = 200, 7


def _train(data: Path, name: str, *flags: object) -> dict[str, Any]:
    summary = RUNS / name / "run/summary.json"
    if not summary.exists():
        common = "--task", "classification", "--validation-files", data / "test.csv", "--threads", 1, "--resume"
        run_in(RUNS / name, *common, *RANDOM_HEAD, *flags)  # as a student's is
    return dict(json.loads(summary.read_text()))


def train_students(data: Path) -> dict[str, dict[str, Any]]:
    """Summaries by name."""
    rows = "--input-files", data / "train.csv", "--dtype", "int8"
    teacher = _train(data, "teacher", *rows, "--init-from", BASE, "--epochs", 4, "--learning-rate", 1e-4)
    runs: dict[str, tuple[object, ...]] = {}
    for name, start in STUDENTS.items():
        runs[name] = *rows, "--teacher", RUNS / "teacher/run", *start
        runs[f"{name}-alone"] = *rows, "--init-from", BASE, *start
    with ThreadPoolExecutor(2) as pool:
        summaries = pool.map(lambda name: _train(data, name, *runs[name]), runs)
        return {"teacher": teacher, **dict(zip(runs, summaries, strict=True))}


def _export(folder: Path) -> None:
    import transformers

    kind = transformers.AutoModelForSequenceClassification
    folder.mkdir()
    model = kind.from_pretrained(RUNS / "teacher/run/model", attn_implementation="eager").eval()
    write_onnx_runtime_models(model, feed_of(2, 128), folder)


@cache
def _requests(engine: str, folder: Path, data: Path) -> list[Request]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(RUNS / "teacher/run/model")  # which the students share
    texts = list(pandas.read_csv(data / "test.csv")["text"])
    feeds = (tokenizer(text, return_tensors="np") for text in texts[:: len(texts) // TEXTS])
    return [ENGINES[engine][0](folder, "int8", dict(feed)) for feed in feeds]


def _median_seconds(engine: str, folder: Path, data: Path) -> float:
    seconds = []
    for request in _requests(engine, folder, data):
        started = time.perf_counter()
        request()
        seconds.append(time.perf_counter() - started)
    time.sleep(0.1)  # until this engine's threads stop spinning
    return statistics.median(seconds)


def _rows(data: Path) -> Iterator[list[str]]:
    summaries, exported = train_students(data), RUNS / "onnx"
    if not exported.exists():
        with atomic(exported) as scratch:
            isolated(_export, scratch)
    with worker() as theirs, worker() as ours:
        turns = [
            {"peer": theirs.submit(_median_seconds, "ONNX Runtime", exported, data).result()}
            | {
                name: ours.submit(_median_seconds, "briskbert", RUNS / name / "run", data).result()
                for name in ("teacher", *STUDENTS)
            }
            for _ in range(TURNS)
        ]

    def timing(name: str) -> list[str]:
        low, middle, high = np.percentile([turn["peer"] / turn[name] for turn in turns], [25, 50, 75])
        return [
            f"{1e3 * statistics.median(turn[name] for turn in turns):.3g}",
            f"{middle:.1f}x ({low:.1f} to {high:.1f})",
        ]

    def cells(row: dict[str, Any]) -> list[str]:
        return [f"{row['score']:.2%}", f"{row['size_mb']:.1f}"]

    def score(name: str) -> str:
        return f"{summaries[name]['scores']['accuracy']:.2%}"

    yield ["The teacher in ONNX Runtime", "", "", "", "", *timing("peer")]
    yield ["The teacher", score("teacher"), "", *cells(summaries["tiny"]["distillation"][1]), *timing("teacher")]
    for name in STUDENTS:
        yield [name, score(f"{name}-alone"), score(name), *cells(summaries[name]["distillation"][3]), *timing(name)]


def _few_labels_row(data: Path) -> list[str]:
    """The teacher sees no more labels than the student."""
    few = RUNS / "few.csv"
    pandas.read_csv(data / "train.csv").groupby("category").head(10).to_csv(few, index=False)
    taught = "--teacher", RUNS / "few-teacher/run", "--unlabelled-files", data / "train.csv"
    runs = {"few-teacher": (MINILM,), "few-alone": (TINY,), "few-student": (TINY, *taught)}
    summaries = (_train(data, name, "--input-files", few, "--init-from", *flags) for name, flags in runs.items())
    return [f"{summary['scores']['accuracy']:.2%}" for summary in summaries]


def main() -> None:
    if "BENCH_DATA" not in os.environ:
        print("\nThe distillation table needs BENCH_DATA.")
        return
    data = Path(os.environ["BENCH_DATA"], "intents/banking77").resolve()
    header = "Model", "Without a teacher", "With it", "In int8", "MB", "Median ms", "Against ONNX Runtime"
    print_table("Banking77: accuracy, and a request in int8", header, _rows(data))
    header_of_few = "MiniLM, the teacher", "The tiny model alone", "With the teacher and the other texts"
    print_table("With 10 labelled rows for each class", header_of_few, [_few_labels_row(data)])
