"""A long text as pieces that each fit the model. A piece ends with a sentence wherever one ends within its reach."""

import bisect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from briskbert.base.errors import InputError
from briskbert.data.examples import Array
from briskbert.data.ragged import Ragged
from briskbert.data.tokenizer import Tokenizer

_NOT_SPACE = re.compile(r"\S")
Encode = Callable[[Sequence[str]], Ragged]  # It gives each text's tokens, after those of any prompt.


class Piece(NamedTuple):
    """Its tokens are those that `text[start:end]` has by itself, so its vector is that text's too."""

    start: int
    end: int
    tokens: Array


def pieces_of(texts: Sequence[str], encode: Encode, room: int, tokenizer: Tokenizer) -> list[list[Piece]]:
    """Each text has at least one. They do not overlap, and leave out only the white space between them."""
    whole, budget = encode(texts), room - len(encode([""])[0])
    if budget < 1:
        raise InputError("The prompt leaves no room for a text. Shorten it, or raise --sequence-length.")
    found = []
    for row, text in enumerate(texts):
        cut = list(_cut(text, encode, room, budget, tokenizer)) if len(whole[row]) > room else []
        found.append(cut or [Piece(0, len(text), whole[row])])
    return found


def _cut(text: str, encode: Encode, room: int, budget: int, tokenizer: Tokenizer) -> Iterator[Piece]:
    import sentencex

    token_ends = [end for _, end in tokenizer.backend.encode(text, add_special_tokens=False).offsets]
    sentences = sentencex.get_sentence_boundaries("en", text)
    places = (  # where a piece may end, the best kind first
        [each["start_index"] + len(each["text"].rstrip()) for each in sentences],
        *([match.start() for match in re.finditer(pattern, text)] for pattern in (r"(?<=\S)[^\S\n]*\n", r"\s+")),
    )

    def end_within(start: int, tokens: int) -> int:
        last = bisect.bisect_right(token_ends, start) + tokens
        if last >= len(token_ends):
            return len(text)
        limit = max(start + 1, token_ends[last - 1])
        latest = (ends[at - 1] for ends in places if (at := bisect.bisect_right(ends, limit)))
        return next((end for end in latest if end > start), limit)

    end = 0
    while match := _NOT_SPACE.search(text, end):
        start, count = match.start(), budget
        while True:  # By itself, a piece may take a few more tokens than it did within the text.
            piece = text[start : (end := end_within(start, count))].rstrip()
            tokens = encode([piece])[0]
            if len(tokens) <= room or count == 1:
                break
            count = max(1, count - (len(tokens) - room))
        yield Piece(start, start + len(piece), tokens)
