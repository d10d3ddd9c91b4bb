"""Where a tokenizer puts its special tokens around one text or two."""

import itertools
from dataclasses import dataclass

import numpy as np
import tokenizers

from briskbert.data.examples import Array, Example


@dataclass(frozen=True)
class Template:
    """BERT's is `[CLS] A [SEP] B [SEP]`, and RoBERTa's `<s> A </s></s> B </s>`."""

    single: tuple[Array, ...]  # the ids before and after the text
    pair: tuple[Array, ...]  # before, between and after
    second_segment: int  # the segment number of B and of what follows it
    between_in_first: int  # how many of the tokens between the texts are still in segment 0

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, word: str, has_segments: bool) -> "Template":
        """Read off the tokenizer's own encoding of `word`, alone and as a pair. Raises ValueError if none fits."""
        text = np.array(backend.encode(word, add_special_tokens=False).ids)
        single, pair = backend.encode(word), backend.encode(word, word)
        around_one, around_two = _special_runs(single), _special_runs(pair)
        if (len(around_one), len(around_two)) != (2, 3) or not (len(around_one[0]) and len(around_two[0])):
            raise ValueError("it does not begin a sequence with a special token, or does not separate a pair")
        segments = pair.type_ids if has_segments else [0] * len(pair)
        in_first = min(segments.count(0) - len(around_two[0]) - len(text), len(around_two[1]))
        template = cls(around_one, around_two, segments[-1], in_first)
        framed = template.frame(text, text)
        if in_first < 0 or (framed.ids.tolist(), framed.segments.tolist()) != (pair.ids, segments):
            raise ValueError(f"it lays a pair out as {pair.tokens} with the segments {segments}")
        return template

    def overhead(self, paired: bool) -> int:
        """The number of special tokens."""
        return sum(map(len, self.pair if paired else self.single))

    def second_starts_at(self, first_length: int) -> int:
        return len(self.pair[0]) + first_length + len(self.pair[1])

    def frame(self, first: Array, second: Array | None = None) -> Example:
        if second is None:
            parts = [self.single[0], first, self.single[1]]
        else:
            parts = [self.pair[0], first, self.pair[1], second, self.pair[2]]
        ids = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        segments = np.zeros(len(ids), np.int64)
        if second is not None:
            segments[len(self.pair[0]) + len(first) + self.between_in_first :] = self.second_segment
        return Example(ids, segments)


def _special_runs(encoding: tokenizers.Encoding) -> tuple[Array, ...]:
    """The ids that stand before, between and after the texts."""
    runs: list[list[int]] = [[]]
    marked = zip(encoding.special_tokens_mask, encoding.ids, strict=True)
    for is_special, run in itertools.groupby(marked, lambda token: token[0]):
        if is_special:
            runs[-1] += [token for _, token in run]
        else:
            runs.append([])
    return tuple(np.array(run, np.int64) for run in runs)
