"""Tables of pairs, triplets and scored pairs, and their examples."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Array, Example, digest_of
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.readers.cells import ID_NAMES, LABEL_NAMES, folded
from briskbert.data.readers.columns import Wanted, candidate_columns
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.embedding import Embedding
from briskbert.tasks.classification.rows import TableRows

log = logging.getLogger(__name__)

ANCHOR_NAMES = ("anchor", "query", "question", "sentence1", "premise", "question1", "text1", "texta")
_POSITIVE_NAMES = (
    "positive",
    "pos",
    "passage",
    "answer",
    "document",
    "context",
    "sentence2",
    "hypothesis",
    "question2",
    "text2",
    "textb",
)
_NEGATIVE_NAME = re.compile(r"(hard)?neg(ative)?\d*")
_SCORE_NAMES = LABEL_NAMES | {"similarity", "similarityscore", "relatedness", "relatednessscore", "sim"}


def find_columns(table: Table, texts: Wanted, score: Wanted) -> tuple[list[int], int | None]:
    """Those of the texts, with the anchor first and the positive second; and that of a pair's score."""
    names, chosen, scores = list(map(folded, table.names)), texts.find(table), score.find(table)
    evidence, usable = candidate_columns(table)
    if not chosen:
        roles = [
            [names.index(name) for name in known if name in names][:1] for known in (ANCHOR_NAMES, _POSITIVE_NAMES)
        ]
        if all(roles):
            chosen = [*roles[0], *roles[1], *(at for at, name in enumerate(names) if _NEGATIVE_NAME.fullmatch(name))]
    if not chosen:
        words = [
            at for at in usable if not evidence[at].is_numbers and names[at] not in _SCORE_NAMES and at not in scores
        ]
        chosen = [at for at in words if evidence[at].mean_words >= 2] or words
        if len(chosen) > 3 or not chosen or (len(chosen) == 3 and table.has_header):
            raise InputError(
                f"{table.path}: it is not plain which of {some_of(table.columns, 12)} hold the texts. "
                "Name the anchor, the positive and any negatives, in that order, in --text-columns."
            )
    if len(chosen) != 2 or scores:
        return chosen, next(iter(scores), None)
    others = [at for at, name in enumerate(names) if at not in chosen and name not in ID_NAMES]
    scores = [at for at in others if names[at] in _SCORE_NAMES]
    scores = scores or [at for at in others if at in usable and evidence[at].is_numbers and not table.has_header]
    unsure = [at for at in others if at in usable and evidence[at].is_numbers and not names[at].endswith("id")]
    if len(scores) > 1 or (unsure and not scores and not texts.required):
        raise InputError(
            f"{table.path}: a pair's score may be in {some_of([repr(table.columns[at]) for at in scores or unsure])}. "
            "Name it in --label-column or, for pairs that all match, name the texts in --text-columns."
        )
    return chosen, next(iter(scores), None)


def encode(texts: Sequence[str], prompts: Sequence[str], embedding: Embedding, tokenizer: Tokenizer) -> Ragged:
    """The prompts take turns, as the texts of a row do."""
    if any(prompts) and not embedding.pools_prompt:
        raise InputError(
            "This model leaves its prompt out of the pooling (include_prompt), which briskbert does not do. "
            "Run it in sentence-transformers."
        )
    whole = [prompts[at % len(prompts)] + text for at, text in enumerate(texts)]
    whole = [text.lower() for text in whole] if embedding.lower_case else whole
    return Ragged.of(ids for block in in_blocks(whole) for ids in tokenizer.encode(block))


@dataclass(frozen=True)
class TextGroups:
    """An example is a row's texts, each a sequence of its own."""

    tokens: Ragged
    size: int  # the texts in a row
    rows: Array
    tokenizer: Tokenizer
    length: int
    labels: Array | None = None  # each pair's score, or zeros
    source: TableRows | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _room(self) -> int:
        return self.length - self.tokenizer.template.overhead(paired=False)

    @property
    def is_cut(self) -> Array:
        """[rows] bool"""
        return np.asarray((self.tokens.lengths.reshape(-1, self.size)[self.rows] > self._room).any(1))

    @property
    def truncated(self) -> int:
        return int(np.count_nonzero(self.is_cut))

    def digest(self) -> str:
        return digest_of(self.tokens.values, self.tokens.offsets, self.size, self.rows, self.labels, self.length)

    def example(self, index: int, epoch: int) -> Example:
        row, tokenizer = int(self.rows[index]), self.tokenizer
        texts = range(row * self.size, (row + 1) * self.size)
        example, *others = (tokenizer.template.frame(tokenizer.cut(self.tokens[text], self._room)) for text in texts)
        example.others = others
        if self.labels is not None:
            example.labels["embedding"] = self.labels[row : row + 1]
        return example
