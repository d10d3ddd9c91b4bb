"""The interface between the loops and a back end."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import RunError
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Dataset, Example
from briskbert.data.plan import Plan
from briskbert.model.weights import Weights
from briskbert.optim.rules.rule import TensorSettings
from briskbert.parallel.group import Group
from briskbert.parallel.world import World
from briskbert.spec.model import ModelSpec
from briskbert.spec.runtime import Runtime
from briskbert.tasks.objectives import Objective, Tallies, tally_logits
from briskbert.tasks.task import Logits


@dataclass(frozen=True)
class RunSpec:
    """All that a session is compiled from. The session may take `weights` over and change them."""

    runtime: Runtime
    scoring: Runtime  # of the forward passes that validate
    spec: ModelSpec
    weights: Weights
    objectives: Sequence[Objective] = ()
    trained: dict[str, TensorSettings] = field(default_factory=dict)  # empty for inference
    watched: Sequence[str] = ()  # logits that training hands back
    plan: Plan | None = None  # with `dataset`, for a back end that sizes fixed shapes by the data
    dataset: Dataset | None = None
    world: World = field(default_factory=World)


@dataclass(frozen=True)
class Step:
    """One or more updates under one learning rate."""

    updates: Iterable[Sequence[Example]]  # this replica's share of each, which may be empty
    learning_rate: float
    loss_scale: float = 1.0
    progress: Callable[[int], None] = lambda examples: None  # told of examples as they are finished
    upcoming: Callable[[], Sequence[Example] | None] = lambda: None  # the next update, to get ready as one finishes


@dataclass(frozen=True)
class UpdateResult:
    """What an update hands back."""

    tallies: Tallies
    grad_norm: float | None  # before clipping; an IPU does not report it
    applied: bool  # false if the loss or a gradient was not finite
    logits: Logits = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)  # a back end's own figures, which add up over a step
    loss_scale: float | None = None  # if it is dynamic
    rescaled: bool = False  # whether it was skipped only to find a lower scale


@dataclass(frozen=True)
class InferenceResult:
    """What a batch of inference hands back."""

    batch: Batch
    logits: Logits
    latency: float
    seconds: float  # its share of the step's time, which is less than its latency in a pipeline
    counts: dict[str, int] = field(default_factory=dict)  # a back end's own figures, of the whole step


@dataclass
class OptimizerState:
    tensors: Weights  # by `slot/weight name`, where the slots are m and v, or velocity
    updates: int  # those applied so far
    loss_scale: dict[str, Any] | None = None  # if it is dynamic


def check_finite(outputs: Iterable[Any], model: str) -> None:
    if not all(np.isfinite(output).all() for output in outputs):
        raise RunError(
            f"{model} gives NaN or infinity, so its answers mean nothing. "
            "Train it with a lower --learning-rate, or run it with --dtype float."
        )


class Session(ABC):
    description: dict[str, Any]  # backend, device, dtype, kernels, and whatever else fixes the rounding
    scopes: frozenset[Scope] = frozenset()  # of the options that have an effect
    replicas: Group = Group()  # the processes that share out the examples
    reads_inputs = True  # false if the device makes up its own, so that its outputs mean nothing
    tallies_on_device = False  # whether `tally` spares the host the logits

    @abstractmethod
    def infer(self, batch: Batch) -> Logits:
        """One forward pass without dropout, from host memory to host memory."""

    def tally(self, batch: Batch, objectives: Sequence[Objective]) -> Tallies:
        """A forward pass for a caller that needs no logits."""
        return tally_logits(objectives, batch, self.infer(batch))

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


class TrainingSession(Session):
    spare_cores = 0  # of the host, which may make examples

    @abstractmethod
    def run(self, step: Step) -> list[UpdateResult]:
        """Train for one step."""

    @abstractmethod
    def weights(self) -> Weights:
        """On the host, and valid until the next step. Every process asks, and the leader alone gets them."""

    @abstractmethod
    def optimizer_state(self) -> OptimizerState:
        """Like `weights`."""

    def has_lost_state(self) -> bool:
        """Whether the device gave back its weights, but not the optimizer's state."""
        return False

    @abstractmethod
    def restore(self, weights: Weights | None = None, state: OptimizerState | None = None) -> None: ...
