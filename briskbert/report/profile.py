"""--profile: where the time of training went, as a table and as a trace."""

import logging
from pathlib import Path
from typing import Any

import torch

from briskbert.base.files import to_json, write_text
from briskbert.base.machine import peak_memory_gb
from briskbert.base.ownership import owned
from briskbert.base.printing import aligned
from briskbert.base.timeline import Timeline
from briskbert.report.report import Report, StepRecord
from briskbert.spec.model import ModelSpec
from briskbert.spec.relative import RelativeKind

log = logging.getLogger(__name__)

_ACTIVITIES = ("data", "forward", "backward", "exchange", "optimizer", "saving", "validation", "other")


def model_flops(spec: ModelSpec, sequences: int, tokens: int, masked: int) -> float:
    """Of the textbook model's products, forward and backward, with every sequence taken to be of the mean length."""
    hidden = spec.hidden_size
    windows, length = map(spec.window, range(spec.num_layers)), tokens / sequences
    keys = sum(length if window is None else min(length, 2 * window + 1) for window in windows)
    keys *= 2 if spec.relative_kind is RelativeKind.PRODUCTS else 1  # Each pair then has four products.
    products = spec.num_layers * (8 * hidden + (6 if spec.gated else 4) * spec.ff_size)
    return 3 * (
        tokens * hidden * (products + 4 * keys) + masked * 2 * spec.embedding_width * (hidden + spec.vocab_length)
    )


class Profile(Report):
    def __init__(self, spec: ModelSpec, on_gpu: bool) -> None:
        self.timeline = Timeline(torch.cuda.synchronize if on_gpu else lambda: None)
        self._spec, self._on_gpu = spec, on_gpu
        self._steps, self._flops, self._seconds = 0, 0.0, 0.0

    def step(self, record: StepRecord) -> None:
        self._flops += model_flops(self._spec, record.samples, record.tokens, record.masked)
        self._steps, self._seconds = self._steps + 1, self._seconds + record.seconds

    def finish(self, trace: Path) -> dict[str, Any]:
        """Print the table, write the trace, and give the figures for summary.json."""
        seconds = {activity: self.timeline.seconds[activity] for activity in _ACTIVITIES}
        whole, steps = sum(seconds.values()), max(1, self._steps)
        rate = self._flops / self._seconds / 1e12 if self._steps else 0.0
        figures: dict[str, Any] = {"seconds": seconds, "tflops": rate}
        memory = f"{peak_memory_gb():.2f} GB"
        if self._on_gpu:
            figures["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 2**30
            memory += f", and {figures['peak_gpu_memory_gb']:.2f} GB on the GPU"
        log.info(f"Profile of {self._steps:,} steps: {rate:.4g} TFLOP/s while training. Peak memory: {memory}.")
        rows = [(name, f"{1e3 * spent / steps:,.1f}", f"{spent / whole:.1%}") for name, spent in seconds.items()]
        for line in aligned([("", "ms a step", "share"), *rows], numbers_from=1):
            log.info(line)
        origin = self.timeline.spans[0][1]
        events = [  # Chrome's trace format, in whole microseconds so that no two spans overlap by rounding
            {"name": name, "ph": "X", "pid": 0, "tid": 0, "ts": int(1e6 * (start - origin)), "dur": int(1e6 * length)}
            for name, start, length in self.timeline.spans
        ]
        with owned(trace.parent, trace.name) as scratch:
            write_text(scratch, to_json({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n")
        log.info(f"The trace is in {trace}. Open it at https://ui.perfetto.dev.")
        return figures
