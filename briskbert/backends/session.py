"""What every back end offers: a forward pass."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import RunError
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Dataset, Logits, collate


@dataclass(frozen=True)
class InferenceResult:
    """What a batch of inference hands back."""

    batch: Batch
    logits: Logits
    latency: float
    seconds: float  # its share of the step's time, which is less than its latency in a pipeline
    counts: dict[str, int] = field(default_factory=dict)  # a back end's own figures, of the whole step


def check_finite(outputs: Iterable[Any], model: str) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise RunError(
            f"{model} gives NaN or infinity, so its answers mean nothing. "
            "Train it with a lower --learning-rate, or run it with --dtype float."
        )


class Session(ABC):
    description: dict[str, Any]  # backend, device, dtype, kernels, and whatever else fixes the rounding
    scopes: frozenset[Scope] = frozenset()  # of the options that have an effect
    reads_inputs = True  # false if the device makes up its own, so that its outputs mean nothing
    batches_at_once = 1  # It takes a batch of so many times the usual size to keep the whole device busy.

    @abstractmethod
    def infer(self, batch: Batch) -> Logits:
        """One forward pass without dropout, from host memory to host memory."""

    def with_threads(self, threads: int) -> "Session":
        """The same model, for one of several passes that run side by side. Only the engine runs them so."""
        return self

    def infer_step(self, batches: Iterable[Batch]) -> Iterator[InferenceResult]:
        """A step's batches, each timed."""
        for batch in batches:
            started = time.perf_counter()
            logits = self.infer(batch)
            seconds = time.perf_counter() - started
            yield InferenceResult(batch, logits, seconds, seconds)

    def compile_only(self, folder: Path) -> None:  # noqa: B027 (most are ready once they exist)
        """Do all that comes before the first step, and leave what it makes in the folder."""

    def close(self) -> None:  # noqa: B027 (only some hold a device)
        pass


def in_batches(
    infer: Callable[[Batch], Logits], dataset: Dataset, size: int, first: int = 0
) -> Iterator[tuple[Batch, Logits]]:
    """A set's examples in order from the `first`, so many at a time, with their logits."""
    indices = range(len(dataset))
    for start in indices[first::size]:
        batch = collate([dataset.example(index, 0) for index in indices[start : start + size]])
        yield batch, infer(batch)
