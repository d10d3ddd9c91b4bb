"""A run folder, read back. The run may still be going."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.files import stamped_folders
from briskbert.base.json_text import read_json_object
from briskbert.base.text import Lines
from briskbert.data.examples import Array

METRICS, VALIDATION = "metrics.jsonl", "validation.jsonl"
Series = dict[str, Array]  # by name: [2, points], the steps and the values


@dataclass(frozen=True)
class History:
    folder: Path
    metrics: Series
    validation: Series
    summary: dict[str, Any]  # empty until the run ends


def run_folder(path: Path) -> Path | None:
    """The folder itself, or the newest run of a --checkpoint-dir."""
    return next((folder for folder in (path, *stamped_folders(path)) if (folder / METRICS).is_file()), None)


def read_history(path: Path) -> History:
    folder = run_folder(path)
    if folder is None:
        raise InputError(f"{path}: not a run folder, as it has no {METRICS}. Give the --run-dir of a run.")
    summary = read_json_object(folder / "summary.json") if (folder / "summary.json").is_file() else {}
    return History(folder, _series(folder / METRICS), _series(folder / VALIDATION), summary)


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
