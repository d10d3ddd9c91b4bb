"""Questions as examples: each context is tokenised once, and cut into overlapping windows beside each question."""

import copy
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from briskbert.base.rounding import divide_up
from briskbert.data.cache import Entry, Facts
from briskbert.data.examples import IGNORED, Array, Example, digest_of
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.readers.squad import Question, locate
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer

NO_ANSWER, UNKNOWN = -1, -2  # in the place of an answer's first and last token


@dataclass(frozen=True)
class EncodedQuestions:
    questions: Ragged
    contexts: Ragged
    characters: Ragged  # for each context, each token's start and end in the original text
    links: Ragged  # for each question: its context, and its first answer's first and last token

    @classmethod
    def of(cls, questions: Sequence[Question], tokenizer: Tokenizer) -> tuple["EncodedQuestions", Facts]:
        """Also the ids of the questions whose answer was `repaired`, could not be found (`lost`) or is `missing`."""
        numbers = {context: number for number, context in enumerate(dict.fromkeys(q.context for q in questions))}
        tokens, characters = [], []
        for block in in_blocks(list(numbers), 256):
            for encoding in tokenizer.backend.encode_batch(block, add_special_tokens=False):
                tokens.append(np.array(encoding.ids, np.int32))
                characters.append(np.array(encoding.offsets, np.int32).reshape(-1, 2))
        facts: Facts = {"repaired": [], "lost": [], "missing": []}
        links = [(numbers[q.context], *_answer_tokens(q, characters[numbers[q.context]], facts)) for q in questions]
        texts = Ragged.of(ids for block in in_blocks([q.text for q in questions]) for ids in tokenizer.encode(block))
        return cls(texts, Ragged.of(tokens), Ragged.of(characters), Ragged.of(links)), facts

    @classmethod
    def load(cls, entry: Entry) -> "EncodedQuestions":
        return cls(*(Ragged.load(entry, field.name) for field in dataclasses.fields(cls)))

    def save(self, folder: Path) -> None:
        for field in dataclasses.fields(self):
            getattr(self, field.name).save(folder, field.name)


def _answer_tokens(question: Question, characters: Array, facts: Facts) -> tuple[int, int]:
    if question.answers == []:
        return NO_ANSWER, NO_ANSWER
    for answer in question.answers or []:
        if found := locate(answer, question.context):
            start, end, repaired = found
            covered = np.flatnonzero((characters[:, 1] > start) & (characters[:, 0] < end))
            if len(covered):
                if repaired:
                    facts["repaired"].append(question.id)
                return covered[0], covered[-1]
    facts["missing" if question.answers is None else "lost"].append(question.id)
    return UNKNOWN, UNKNOWN


@dataclass(frozen=True)
class Window:
    question: int
    context: int
    first: int  # the context token at which it starts
    count: int
    position: int  # of that token in the example


class Windows:
    """A question, and a part of its context. A window without the whole answer points at its first token."""

    def __init__(self, encoded: EncodedQuestions, tokenizer: Tokenizer, settings: DataSpec) -> None:
        self.encoded, self._tokenizer = encoded, tokenizer
        length, tuning = settings.sequence_length, settings.fine_tuning
        room = length - tokenizer.template.overhead(paired=True)
        self.longest_question = min(tuning.max_query_length, room - max(1, room // 4))
        self._links = encoded.links.values.reshape(-1, 3)
        self._rooms = room - np.minimum(encoded.questions.lengths, self.longest_question)
        stride = settings.doc_stride
        # A step never exceeds the room, so no token is skipped.
        self._steps = (
            np.minimum(stride, self._rooms) if stride else np.maximum(self._rooms - length // 3, (self._rooms + 1) // 2)
        )
        beyond_first = np.maximum(0, encoded.contexts.lengths[self._links[:, 0]] - self._rooms)
        counts = 1 + divide_up(beyond_first, self._steps)
        if settings.trains:
            counts[self._links[:, 1] == UNKNOWN] = 0
        self.counts = counts  # [questions]
        self._starts = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def framed_by(self, tokenizer: Tokenizer) -> Self:
        """The same windows, under a tokenizer with the same tokens."""
        other = copy.copy(self)
        other._tokenizer = tokenizer
        return other

    def digest(self) -> str:
        parts = self.encoded.questions, self.encoded.contexts, self.encoded.links
        return digest_of(*(array for part in parts for array in (part.values, part.offsets)), self._rooms, self._steps)

    @property
    def has_unanswerable(self) -> bool:
        return bool((self._links[:, 1] == NO_ANSWER).any())

    def window(self, index: int) -> Window:
        question = int(self._starts.searchsorted(index, "right")) - 1
        context = int(self._links[question, 0])
        first = int((index - self._starts[question]) * self._steps[question])
        count = min(int(self._rooms[question]), len(self.encoded.contexts[context]) - first)
        question_length = min(len(self.encoded.questions[question]), self.longest_question)
        return Window(question, context, first, count, self._tokenizer.template.second_starts_at(question_length))

    def example(self, index: int, epoch: int) -> Example:
        window = self.window(index)
        context = self.encoded.contexts[window.context][window.first : window.first + window.count]
        example = self._tokenizer.template.frame(
            self.encoded.questions[window.question][: self.longest_question], context
        )
        first, last = self._links[window.question, 1:].tolist()
        if window.first <= first and last < window.first + window.count:
            start, end = (token - window.first + window.position for token in (first, last))
        else:
            start = end = IGNORED if first == UNKNOWN else 0
        example.labels = {"start": np.array([start]), "end": np.array([end])}
        return example
