"""Rows of texts that belong together, and their examples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from briskbert.base.errors import InputError
from briskbert.data.examples import Array, Example, digest_of
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.heads import Embedding

TEXTS, PAIRS, TRIPLETS, SCORED = "texts", "pairs", "triplets", "scored pairs"


@dataclass(slots=True)
class Group:
    """An anchor, and the texts that it is compared with."""

    row: int  # of its table
    anchor: str
    positives: list[str] = field(default_factory=list)
    negatives: list[str] = field(default_factory=list)
    score: float | None = None  # NaN if nobody judged the pair


def kind_of(groups: Sequence[Group]) -> str:
    return SCORED if groups[0].score is not None else TRIPLETS if any(group.negatives for group in groups) else PAIRS


@dataclass
class GroupRows:
    """Those of one or more tables. An empty text stands for an anchor or a positive that is lacking."""

    texts: list[tuple[str, ...]] = field(default_factory=list)  # the anchor, its positives, and then its negatives
    kind: str = TEXTS
    positives: list[int] = field(default_factory=list)  # how many each row has
    scores: list[float] = field(default_factory=list)  # zeros, unless the pairs are scored
    places: list[str] = field(default_factory=list)
    columns: Sequence[str] = ()  # of the first table
    asks: bool = False  # whether the anchors' column says that they are queries

    def add(self, table: Table, groups: Sequence[Group], kind: str) -> None:
        if self.texts and kind != self.kind and {kind, self.kind} != {PAIRS, TRIPLETS}:
            raise InputError(
                f"{table.path}: it has {kind}, but {self.places[0]} has {self.kind}. Give files of one kind."
            )
        self.kind, self.columns = TRIPLETS if self.kind == TRIPLETS else kind, self.columns or table.columns
        for group in groups:
            positives = group.positives or [""] * (kind != TEXTS)
            texts = group.anchor, *positives, *group.negatives
            self.append(texts, len(positives), group.score or 0.0, table.place(group.row))

    def append(self, texts: tuple[str, ...], positives: int, score: float, place: str) -> None:
        self.texts.append(texts)
        self.positives.append(positives)
        self.scores.append(score)
        self.places.append(place)

    def is_usable(self, row: int) -> bool:
        return all(self.texts[row]) and not math.isnan(self.scores[row])

    def starts(self, count: int) -> Array:
        """[count + 1]: where each of the first rows begins, among all their texts."""
        return np.cumsum([0, *map(len, self.texts[:count])])


def encode(texts: Sequence[str], prompts: Sequence[str], embedding: Embedding, tokenizer: Tokenizer) -> Ragged:
    """Each text after its own prompt."""
    if any(prompts) and not embedding.pools_prompt:
        raise InputError(
            "This model leaves its prompt out of the pooling (include_prompt), which briskbert does not do. "
            "Run it in sentence-transformers."
        )
    whole = [prompt + text for prompt, text in zip(prompts, texts, strict=True)]
    tokenizer = tokenizer.in_lower_case if embedding.lower_case else tokenizer
    return Ragged.of(ids for block in in_blocks(whole) for ids in tokenizer.encode(block))


def encode_after(prompt: str, embedding: Embedding, tokenizer: Tokenizer, texts: Sequence[str]) -> Ragged:
    return encode(texts, [prompt] * len(texts), embedding, tokenizer)


@dataclass(frozen=True)
class TextGroups:
    """An example is a row's texts, each a sequence of its own."""

    tokens: Ragged
    starts: Array  # [all rows + 1], into the texts of `tokens`
    rows: Array
    tokenizer: Tokenizer
    length: int
    labels: Array | None = None  # each pair's score, or zeros
    source: GroupRows | None = None
    last_labels: Array | None = None  # what the loss needs of each row beside its sizes, if it has a loss

    @classmethod
    def of_texts(
        cls, tokens: Ragged, tokenizer: Tokenizer, length: int, source: GroupRows | None = None
    ) -> "TextGroups":
        return cls(tokens, np.arange(len(tokens) + 1), np.arange(len(tokens)), tokenizer, length, None, source)

    def __len__(self) -> int:
        return len(self.rows)

    def apart(self) -> "TextGroups":
        """Each text of its rows as an example of its own."""
        sizes = np.diff(self.starts)
        texts = np.flatnonzero(np.repeat(np.isin(np.arange(len(sizes)), self.rows), sizes))
        return TextGroups(self.tokens, np.arange(len(self.tokens) + 1), texts, self.tokenizer, self.length)

    @cached_property
    def _room(self) -> int:
        return self.length - self.tokenizer.template.overhead(paired=False)

    @property
    def is_cut(self) -> Array:
        """[rows] bool"""
        cut_before = np.concatenate([[0], np.cumsum(self.tokens.lengths > self._room)])
        return np.asarray(np.diff(cut_before[self.starts])[self.rows] > 0)

    @property
    def truncated(self) -> int:
        return int(np.count_nonzero(self.is_cut))

    def digest(self) -> str:
        """Runs have stored it, so rows of one size and one positive go by that size alone."""
        sizes, positives = np.diff(self.starts), self.source.positives if self.source else []
        is_even = sizes.min() == sizes.max() and max(positives, default=1) <= 1
        shape = [int(sizes[0])] if is_even else [sizes, positives[: len(sizes)]]
        return digest_of(self.tokens.values, self.tokens.offsets, *shape, self.rows, self.labels, self.length)

    def example(self, index: int, epoch: int) -> Example:
        """Its label says how many positives and negatives follow the anchor."""
        row, tokenizer = int(self.rows[index]), self.tokenizer
        texts = range(self.starts[row], self.starts[row + 1])
        example, *others = (tokenizer.template.frame(tokenizer.cut(self.tokens[text], self._room)) for text in texts)
        example.others = others
        if self.last_labels is not None and self.source is not None:
            positives = self.source.positives[row]
            example.labels["embedding"] = np.array([positives, len(others) - positives, self.last_labels[row]], "f4")
        return example
