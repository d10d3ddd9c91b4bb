"""Texts as tokens and words, and their windows. A word's tag is read from its first token."""

import itertools
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from briskbert.base.rounding import divide_up
from briskbert.data.cache import Entry
from briskbert.data.examples import IGNORED, Array, Example, digest_of
from briskbert.data.ragged import Ragged, in_blocks
from briskbert.data.tagging.offsets import is_inside_word, trimmed
from briskbert.data.tokenizer import Tokenizer


def words_of(text: str, offsets: Sequence[tuple[int, int]], by_tokens: bool = False) -> list[list[int]]:
    """Each word's first token, start and end. A word is a run of letters and digits, or any other token.

    This follows from the text alone, as some tokenizers part words only at spaces, and would keep `Paris.` whole.
    With `by_tokens`, each token counts as a word, unless it shares a character with the one before. A token of
    spaces is then a word of no length.
    """
    words: list[list[int]] = []
    blank = None  # a token of spaces, which such tokenizers put first in the word after it
    for token, (start, end) in enumerate(offsets):
        piece = text[start:end]
        start, end = trimmed(text, start, end)
        if start >= end:
            words += [[token, end, end]] * by_tokens
            blank = token if piece in ("", " ") and not by_tokens else None
            continue
        before = words[-1][2] if words else -1
        if start < before or (start == before and not by_tokens and is_inside_word(text, start)):
            words[-1][2] = max(before, end)
        else:
            words.append([token if blank is None else blank, start, end])
        while words[-1][2] < len(text) and unicodedata.category(text[words[-1][2]]) == "Mn":  # a stripped accent
            words[-1][2] += 1
        blank = None
    return words


@dataclass(frozen=True)
class EncodedTexts:
    tokens: Ragged
    words: Ragged  # for each text: each word's first token, start and end

    @classmethod
    def of(cls, texts: Sequence[str], tokenizer: Tokenizer, by_tokens: bool = False) -> "EncodedTexts":
        values, ends = (array("i"), array("i")), (array("q", [0]), array("q", [0]))  # which grow in place
        for block in in_blocks(texts):
            encodings = tokenizer.backend.encode_batch(block, add_special_tokens=False)
            for text, encoding in zip(block, encodings, strict=True):
                words = itertools.chain.from_iterable(words_of(text, encoding.offsets, by_tokens))
                for items, its_values, its_ends in zip((encoding.ids, words), values, ends, strict=True):
                    its_values.extend(items)
                    its_ends.append(len(its_values))
        return cls(*(Ragged(np.asarray(part), np.asarray(end)) for part, end in zip(values, ends, strict=True)))

    @classmethod
    def load(cls, entry: Entry) -> "EncodedTexts":
        return cls(Ragged.load(entry, "tokens"), Ragged.load(entry, "words"))

    def save(self, folder: Path) -> None:
        self.tokens.save(folder, "tokens")
        self.words.save(folder, "words")

    def words_in(self, row: int) -> Array:
        """[words, 3]"""
        return self.words[row].reshape(-1, 3)


@dataclass(frozen=True)
class TextWindows:
    """A long text's windows overlap. Each token is tagged in the one where it is nearest to the middle."""

    texts: EncodedTexts
    rows: Array  # the texts that this set uses
    tokenizer: Tokenizer
    length: int
    labels: Ragged | None = None  # for each token
    truncated = 0

    @cached_property
    def _room(self) -> int:
        return self.length - self.tokenizer.template.overhead(paired=False)

    @cached_property
    def starts(self) -> Array:
        """[rows + 1]: each text's first window."""
        beyond = np.maximum(0, self.texts.tokens.lengths[self.rows] - self._room)
        return np.concatenate([[0], np.cumsum(1 + divide_up(beyond, max(1, 2 * self._room // 3)))])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def digest(self) -> str:
        parts = [self.texts.tokens] if self.labels is None else [self.texts.tokens, self.labels]
        return digest_of(*(array for part in parts for array in (part.values, part.offsets)), self.rows, self.length)

    def _window(self, index: int) -> tuple[int, slice, slice]:
        """Its text, its tokens, and those of them that it tags."""
        place = int(self.starts.searchsorted(index, "right")) - 1
        row, (first, end) = int(self.rows[place]), self.starts[place : place + 2].tolist()
        count, last, number = len(self.texts.tokens[row]), end - first - 1, index - first
        before, start, after = ((count - self._room) * (number + step) // last if last else 0 for step in (-1, 0, 1))
        low = (before + self._room + start) // 2 if number else 0
        high = (start + self._room + after) // 2 if number < last else count
        return row, slice(start, start + self._room), slice(low, high)

    def _positions(self, tokens: slice, tagged: slice) -> slice:
        """Where the tagged tokens lie in the example."""
        shift = len(self.tokenizer.template.single[0]) - tokens.start
        return slice(tagged.start + shift, tagged.stop + shift)

    def example(self, index: int, epoch: int) -> Example:
        row, tokens, tagged = self._window(index)
        example = self.tokenizer.template.frame(self.texts.tokens[row][tokens])
        if self.labels is not None:
            example.labels["tags"] = np.full(len(example), IGNORED)
            example.labels["tags"][self._positions(tokens, tagged)] = self.labels[row][tagged]
        return example

    def tagged_rows(self, first: int, offsets: Array) -> Array:
        """Of a batch whose first window is `first`: the rows that tag a token. Over all batches, each token has one."""
        parts = [self._positions(*self._window(first + at)[1:]) for at in range(len(offsets) - 1)]
        ranges = (
            range(start + part.start, start + part.stop) for start, part in zip(offsets.tolist(), parts, strict=False)
        )
        return np.fromiter(itertools.chain.from_iterable(ranges), np.int64)
