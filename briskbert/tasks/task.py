"""What the loops and the job know about a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.config.bert_config import Head
from briskbert.config.declare import Scope
from briskbert.config.options import Options, Values
from briskbert.data.cache import Cache
from briskbert.data.examples import Array, Batch, Dataset, Example
from briskbert.data.readers.columns import id_column, report_reading
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table, read_table
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.objectives import Objective, Tallies, Tally

Logits = dict[str, Array]
Words = Callable[[Sequence[int]], str]  # from ids to their tokens
Forward = Callable[[Dataset], Iterator[tuple[Batch, Logits]]]  # runs the model over a set, in order
NUMBERED = ""  # the id of a request that goes by its place among all requests
CUT = "cut"  # a key of an answer whose text was too long. It is counted, and not shown.


@dataclass(frozen=True)
class Request:
    """Something to predict on."""

    id: str | None  # None for an empty cell of an id column
    texts: tuple[str, ...]  # a text, a pair, or a question and its context
    place: str = ""  # for messages
    row: dict[str, Any] = field(default_factory=dict)  # the user's own columns, which --output repeats

    @property
    def name(self) -> str:
        return self.place or f"Text {self.id}"


def table_requests(table: Table, columns: Sequence[int], id_name: str | None) -> Iterator[Request]:
    ids = id_column(table, id_name)
    report_reading(table, columns, "" if ids is None else f" and the id in {table.columns[ids]!r}")
    names = table.unique_names
    for row, texts in enumerate(zip(*map(table.texts, columns), strict=True)):
        identity = NUMBERED if ids is None else table.rows[row][1][ids] or None
        yield Request(identity, texts, table.place(row), dict(zip(names, table.values[row], strict=True)))


@dataclass
class Results:
    scores: dict[str, Any]
    files: dict[str, Any] = field(default_factory=dict)  # JSON to write, by file name
    keep: dict[str, Any] = field(default_factory=dict)  # options to store with the model, such as a searched threshold


class Scorer(ABC):
    """Sees every example of one set once, in order."""

    reads_logits = False  # whether `add` needs them; the tallies are enough for some

    def add(self, batch: Batch, logits: Logits) -> None:  # noqa: B027
        pass

    @abstractmethod
    def finish(self, tallies: Tallies) -> Results: ...


class Task(ABC):
    samples: tuple[str, str]  # training and validation files in sample_data/
    head: Head
    objectives: tuple[Objective, ...]
    best_score: tuple[str, int]  # the score that picks the best checkpoint, and 1 if higher is better, else -1
    labels: tuple[str, ...] = ()  # known once the first set is loaded
    answer_fields: tuple[str, ...]  # those that every answer has
    watched: tuple[str, ...] = ()  # logits that training hands back

    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        """`known_labels` are those of a checkpoint that has this task's head."""
        self.options = options
        self.known_labels = known_labels
        self.cache = Cache.of(options.data)
        self.scopes: set[Scope] = set()  # of the options that have an effect

    @property
    def reading(self) -> Reading:
        return Reading.of(self.options, self.options.fine_tuning.text_columns)

    @property
    def texts_per_request(self) -> int | None:
        """None if the model does not say."""
        return None

    def needs_tokenizer(self, files: Sequence[Path]) -> bool:
        return True

    @abstractmethod
    def texts(self, files: Sequence[Path]) -> Iterator[str]:
        """The text to learn a vocabulary from."""

    @abstractmethod
    def load(self, files: Sequence[Path], tokenizer: Tokenizer | None, options: Options) -> Dataset:
        """One set, for training or, if `options.trains` is false, for scoring."""

    def held_out(self) -> Dataset | None:
        """The part of the training files that is kept for validation, if any."""
        return None

    @abstractmethod
    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        """Complete a generated example."""

    @abstractmethod
    def scorer(self, dataset: Dataset) -> Scorer: ...

    @abstractmethod
    def describe(self, files: Sequence[Path], dataset: Dataset) -> dict[str, str]:
        """For `inspect`: how these files were read, and what they hold."""

    @abstractmethod
    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        """For `inspect`: what the model is to learn from this example."""

    def announce(self, results: Results, folder: Path) -> None:  # noqa: B027
        """Say more about the final results than their scores, once their files are in `folder`."""

    def results_folder(self, run_folder: Path) -> Path:
        return run_folder

    def loss(self, tallies: Tallies) -> float:
        return sum(objective.share * tallies[objective.name].mean_loss for objective in self.objectives)

    def columns(self, tallies: Tallies) -> dict[str, Tally]:
        """The loss and accuracy to log, by column title. Most tasks have one column, without a title."""
        return {"": sum(tallies.values(), Tally())}

    def step_metrics(self, logits: Logits, labels: dict[str, Array]) -> dict[str, float]:
        """Further figures of a training step, from the logits that `watched` names."""
        return {}

    def stored_options(self) -> Values:
        """What a model keeps for its later use."""
        return {}

    def read_requests(self, files: Sequence[Path], id_name: str | None = None) -> Iterator[Request]:
        """One for each row, blank ones too."""
        for path in files:
            table = read_table(path, reading=self.reading)
            yield from table_requests(table, self.request_columns(table), id_name)

    @abstractmethod
    def request_columns(self, table: Table) -> list[int]:
        """Those that hold a request's texts."""

    @abstractmethod
    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        """An answer for each request, listing the `top` candidates."""
