"""metrics.jsonl and validation.jsonl, as a run writes them and as they are read back. The run may still be going."""

import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.files import stamped_folders, to_json
from briskbert.base.ownership import json_object
from briskbert.base.text import Lines, read_json_object
from briskbert.data.examples import Array
from briskbert.model.weights import Weights
from briskbert.report.report import Report, StepRecord

METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
SCORED_ROWS = "scored_rows.json"
_OF_SCORED_ROWS = "input_files", "validation_files", "validation_split", "split_seed", "seed", "max_examples"
Series = dict[str, Array]  # by name: [2, points], the steps and the values


def _lines_from_end(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each line with its offset, the last first, without reading the earlier ones."""
    offset, tail = stream.seek(0, os.SEEK_END), b""
    while offset:
        size = min(offset, 2**16)
        offset = stream.seek(offset - size)
        lines = (stream.read(size) + tail).splitlines(keepends=True)
        tail = lines.pop(0) if offset else b""
        end = offset + len(tail) + sum(map(len, lines))
        for line in reversed(lines):
            end -= len(line)
            yield end, line


def _open_after(path: Path, steps_done: int) -> IO[str]:
    """For appending, without the lines that a stopped run wrote after its checkpoint."""
    with open(path, "a+b") as stream:
        keep = 0
        for offset, line in _lines_from_end(stream):
            try:
                if line.endswith(b"\n") and json.loads(line)["step"] <= steps_done:
                    keep = offset + len(line)
                    break
            except (ValueError, KeyError, TypeError):  # torn by a crash
                continue
        stream.truncate(keep)
    return open(path, "a", encoding="utf-8", buffering=1)


class JsonLines(Report):
    def __init__(self, folder: Path, steps_done: int = 0) -> None:
        self._metrics = _open_after(folder / METRICS, steps_done)
        self._validation_path = folder / VALIDATION
        if self._validation_path.exists():
            _open_after(self._validation_path, steps_done).close()

    def step(self, record: StepRecord) -> None:
        requests = {"latencies_ms": [round(1e3 * each, 4) for each in record.latencies]} if record.latencies else {}
        self._metrics.write(to_json(record.metrics() | requests) + "\n")

    def validation(self, steps_done: int, scores: dict[str, Any]) -> None:
        with _open_after(self._validation_path, steps_done - 1) as stream:
            stream.write(to_json({"step": steps_done} | scores) + "\n")

    def saved(self, steps_done: int, weights: Weights) -> None:
        os.fsync(self._metrics.fileno())

    def close(self) -> None:
        self._metrics.close()


@dataclass(frozen=True)
class History:
    folder: Path
    metrics: Series
    validation: Series
    summary: dict[str, Any]  # empty until the run ends
    config: dict[str, Any]


def run_folder(path: Path) -> Path | None:
    """The folder itself, or the newest run of a --checkpoint-dir."""
    return next((folder for folder in (path, *stamped_folders(path)) if (folder / METRICS).is_file()), None)


def read_history(path: Path) -> History:
    folder = run_folder(path)
    if folder is None:
        raise InputError(f"{path}: not a run folder, as it has no {METRICS}. Give the --run-dir of a run.")
    summary = read_json_object(folder / "summary.json") if (folder / "summary.json").is_file() else {}
    return History(
        folder, _series(folder / METRICS), _series(folder / VALIDATION), summary, json_object(folder / "config.json")
    )


def doubt_about_rows(runs: Sequence[History]) -> str | None:
    """Says so if the runs' scores are not known to be of the same rows."""
    scored = [run for run in runs if run.validation or run.summary.get("scores", {}).get("examples")]
    digests = [run.summary.get("scored_rows") for run in scored]
    if len(set(map(str, filter(None, digests)))) > 1:
        return "These runs were scored on different rows, so their scores cannot be compared."
    # A run that has not ended, or one of release 0.1.0, has only its options to go by.
    sources = {str([run.config.get(key) for key in _OF_SCORED_ROWS]) for run in scored}
    return None if all(digests) or len(sources) < 2 else "These runs may have been scored on different rows."


def _series(path: Path) -> Series:
    points: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
    for record in _records(path):
        for name, values in record.items():
            for value in values if name == "latencies_ms" and isinstance(values, list) else [values]:
                if isinstance(value, int | float):
                    points[name].extend((record["step"], value))
    return {name: np.array(values).reshape(-1, 2).T for name, values in points.items()}


def _records(path: Path) -> Iterator[dict[str, Any]]:
    lines = Lines(path)
    for line in lines if path.is_file() else ():
        try:
            record = json.loads(line)
            math.isfinite(record["step"])  # which raises unless it is a number
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            if line.endswith("\n") and line.strip():  # the last line may be half written
                raise InputError(f"{lines.place}: not a line that briskbert wrote. Remove it.") from None
        else:
            yield record
