"""metrics.jsonl and validation.jsonl."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from briskbert.base.files import to_json
from briskbert.model.weights import Weights
from briskbert.report.history import METRICS, VALIDATION
from briskbert.report.report import Report, StepRecord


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
