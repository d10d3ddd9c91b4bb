"""Tagged text, whatever its format. `tagged_files.py` reads it."""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    label: str
    start: int  # in characters
    end: int  # exclusive


@dataclass(frozen=True)
class Tagged:
    """One text, with words and their tags, with spans, or unlabelled."""

    text: str
    source: str  # such as `train.conll, line`
    number: int  # of that line or row
    words: tuple[str, ...] = ()  # if the file has them. The text is then these, with a space between.
    tags: tuple[str, ...] | None = None
    tag_numbers: tuple[int, ...] = ()  # the line of each tag, if they have lines of their own
    spans: tuple[Span, ...] | None = None

    def place(self, word: int = 0) -> str:
        return f"{self.source} {self.tag_numbers[word] if self.tag_numbers else self.number}"
