"""What training needs of a task: its sets, its loss and its scores. Its answers are made in serve/processors/."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from briskbert.base.errors import InputError
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, Batch, Dataset, Example, Logits
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.objectives import Losses, LossStats, Objective
from briskbert.serve.processors import processor_class
from briskbert.serve.processors.base import Processor
from briskbert.spec.heads import Embedding, Head
from briskbert.spec.model import ModelSpec
from briskbert.tasks.calibration import Calibration

Texts = Sequence[tuple[str, ...]]  # for each row: a text, a pair, or a question and its context
Words = Callable[[Sequence[int]], str]  # from ids to their tokens
# Gives the run's tokenizer. If there is none yet, it learns one from these texts; None stands for no text.
Vocabulary = Callable[[Callable[[], Iterator[str]] | None], Tokenizer | None]
Watcher = Callable[[Logits, dict[str, Array]], dict[str, float]]  # from a step's logits and labels to further figures


@dataclass
class Results:
    scores: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)  # JSON to write, by file name
    keep: dict[str, Any] = field(default_factory=dict)  # options to store with the model, such as a searched threshold
    mistakes: list[dict[str, Any]] | None = None  # the rows of mistakes.csv
    suspects: Callable[[], list[dict[str, Any]]] = list  # makes the rows of suspects.csv
    scored_rows: list[dict[str, Any]] | None = None  # each row's truth and prediction, for `compare`
    calibration: Calibration | None = None  # which is folded into the saved weights
    by_query: list[float] = field(default_factory=list)  # each one's nDCG
    worst_queries: list[dict[str, Any]] | None = None  # the rows of worst_queries.csv


class Scorer(ABC):
    """Sees every example of one set once, in order."""

    reads_logits = False  # whether `add` needs them; the losses are enough for some

    def add(self, batch: Batch, logits: Logits) -> None:  # noqa: B027
        pass

    @abstractmethod
    def finish(self, stats: Losses) -> Results: ...


class LossSpec(ABC):
    """What the training loop needs of a task. Distillation puts its own in the task's place."""

    @property
    @abstractmethod
    def objectives(self) -> tuple[Objective, ...]: ...

    @property
    def watched(self) -> tuple[str, ...]:
        """The logits that training hands to the `watcher`."""
        return ()

    def watcher(self) -> Watcher:
        """Makes a new one for each run of training."""
        return lambda logits, labels: {}

    def loss(self, stats: Losses) -> float:
        return sum(each.factor * each.share * stats[each.name].mean_loss for each in self.objectives)

    def columns(self, stats: Losses) -> dict[str, LossStats]:
        """The loss and accuracy to log, by column title. Most tasks have one column, without a title."""
        return {"": sum(stats.values(), LossStats())}


@dataclass(frozen=True)
class Prepared:
    """What reading a run's files gave."""

    task: "Task"  # with all that the files settled, such as its labels and columns
    tokenizer: Tokenizer | None
    training: Dataset | None
    scoring: Dataset | None  # from its own files, or held out
    facts: Callable[[], dict[str, str]] = dict  # for `inspect`: how the first set was read, and what it holds
    scopes: frozenset[Scope] = frozenset()  # of further options that had an effect


@dataclass(frozen=True)
class Task(LossSpec):
    settings: DataSpec  # the run's own, without files
    known_labels: tuple[str, ...] = ()  # those of a checkpoint that has this task's head
    embedding: Embedding = field(default_factory=Embedding)  # the model's way, for the task that makes them

    scopes: ClassVar[frozenset[Scope]]  # of the options that have an effect

    @property
    @abstractmethod
    def head(self) -> Head: ...

    @property
    @abstractmethod
    def usual_score(self) -> str: ...

    @property
    @abstractmethod
    def score_names(self) -> tuple[str, ...]:
        """Those that can pick the best checkpoint."""

    @property
    def best_score(self) -> tuple[str, int]:
        """The score that picks the best checkpoint, and 1 if higher is better, else -1."""
        name = (self.settings.best_score or self.usual_score).lower().replace("-", "_")
        if name not in self.score_names:
            raise InputError(
                f"--best-score {name}: this task has no such score. Choose from {', '.join(self.score_names)}."
            )
        return name, -1 if name.endswith(("loss", "mse", "perplexity")) else 1

    @property
    @abstractmethod
    def samples(self) -> tuple[str, str]:
        """Training and validation files in sample_data/."""

    @property
    def labels(self) -> tuple[str, ...]:
        return ()

    @property
    def processor(self) -> Processor:
        """That of the model which this task trains."""
        return processor_class(self.head)(self.settings, self.labels, self.embedding)

    @abstractmethod
    def read(self, training: DataSpec | None, scoring: DataSpec | None, vocabulary: Vocabulary) -> Prepared:
        """At least one of the sets is given."""

    @abstractmethod
    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        """Complete a generated example."""

    @abstractmethod
    def scorer(self, dataset: Dataset) -> Scorer: ...

    @abstractmethod
    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        """For `inspect`: what the model is to learn from this example."""

    def texts_of(self, dataset: Dataset) -> Texts:
        """The rows of a set that `read` gave, as `predict` would be asked them. Pretraining has none."""
        return []

    def announce(self, results: Results, folder: Path) -> None:
        """Say more about the final results than their scores, once their files are in `folder`."""

    def results_folder(self, run_folder: Path) -> Path:
        return run_folder

    def starting_values(self, spec: ModelSpec) -> dict[str, Array]:
        """For tensors of the head that start fresh, where the data suggests better ones than the usual."""
        return {}

    def calibrated_options(self, calibration: Calibration) -> Values:
        """What a model keeps of it beside its weights."""
        return {}

    def stored_options(self) -> Values:
        """What a model keeps for its later use."""
        return {"sequence_length": self.settings.sequence_length}
