"""What lies on either side of a forward pass: texts are encoded as examples, and logits are decoded as answers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

import numpy as np

from briskbert.data.examples import Array, Batch, Dataset, Logits
from briskbert.data.readers.columns import Wanted, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table, read_blocks
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.requests import Request, block_requests
from briskbert.spec.heads import Embedding

Answer = dict[str, Any]
Outputs = Iterable[tuple[Batch, Logits]]  # of all examples of a set, in order
TRUNCATED = "truncated"  # This key is true in an answer whose text was not read to its end, and absent in the others.
UNSURE = "unsure"  # Every answer of a classifier that has a threshold says whether it is below that.
PIECES = "pieces"  # Read in windows, a text gets a vector for each of these in place of one `embedding`.
ERROR = "error"  # Under this key, an answer of nulls says why its request could not be answered.


def softmax(logits: Array) -> Array:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def marked(answer: Answer, is_cut: bool) -> Answer:
    return answer | {TRUNCATED: True} if is_cut else answer


@dataclass(frozen=True)
class Processor(ABC):
    """Each head has one. Validation decodes with it too, so a score is that of the answers which `predict` gives."""

    settings: DataSpec
    labels: tuple[str, ...] = ()
    embedding: Embedding = field(default_factory=Embedding)
    is_published: bool = field(default=False, kw_only=True)  # whether another program trained the model
    # A raw answer is for a caller that gives it another shape. Its `embedding` is an array, a text's classes or values
    # are its `logits`, with those of its `windows`, and a mask's candidates go by their token ids.
    raw: bool = field(default=False, kw_only=True)
    targets: tuple[int, ...] = field(default=(), kw_only=True)  # the only token ids that may fill a mask, if any

    usual_top: ClassVar[int] = 1  # how many candidates an answer lists, or 0 for all

    @property
    def gives_offsets(self) -> bool:
        """Into the user's text, which must then stay exactly as it is."""
        return False

    @property
    @abstractmethod
    def fields(self) -> tuple[str, ...]:
        """The keys that every answer has."""

    @property
    def texts_per_request(self) -> int | None:
        """None if the model does not say."""
        return 1

    @property
    def reading(self) -> Reading:
        return self.settings.reading.naming(self.settings.fine_tuning.text_columns)

    def reads_as_table(self, path: Path) -> bool:
        """Whether a .txt file without a header is in one of the task's own layouts."""
        return False

    def read_requests(self, path: Path, id_name: str | None = None) -> Iterator[Request]:
        """One for each row, blank ones too."""
        return self.requests_in(read_blocks(path, self.reading), id_name)

    def requests_in(self, blocks: Iterable[Table], id_name: str | None = None) -> Iterator[Request]:
        """Those of one table, whether a file or a program holds it. Its columns are chosen once."""
        requests = block_requests(blocks, self.request_columns, id_name, as_prose=not self.gives_offsets)
        return map(self.completed, requests)

    def completed(self, request: Request) -> Request:
        """With any other cells of its row that belong to its text."""
        return request

    def request_columns(self, table: Table) -> list[int]:
        """Those that hold a request's texts."""
        return text_columns(table, Wanted(self.settings.fine_tuning.text_columns, self.settings.requires_text_columns))

    def problems(self, requests: Sequence[Request], tokenizer: Tokenizer) -> list[str | None]:
        """For each request, why it cannot be answered, or None if it can."""
        count = self.texts_per_request or mode(len(request.texts) for request in requests)
        return [None if len(request.texts) == count else self._wrong_count(count) for request in requests]

    def _wrong_count(self, count: int) -> str:
        return "this model reads one text for each row. Name one in --text-columns."

    @abstractmethod
    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> Dataset:
        """Of requests that have no problem. A long text may make several examples."""

    def first_examples(self, examples: Any) -> Array:
        """[requests]: where each one's examples begin."""
        return np.arange(len(examples))

    @abstractmethod
    def decode(self, requests: Sequence[Request], examples: Any, outputs: Outputs, top: int) -> list[Answer]:
        """An answer for each request, which lists the `top` candidates. `examples` are those that `encode` gave."""
