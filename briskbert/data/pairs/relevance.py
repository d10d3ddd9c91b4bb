"""Which texts a table knows to match, by numbers that a loss can look up for any of its rows."""

from dataclasses import dataclass, field

import numpy as np

from briskbert.base.errors import InputError
from briskbert.data.examples import Array
from briskbert.data.held_out import fingerprint
from briskbert.data.pairs.rows import GroupRows

_MOST_ROWS = 2**24  # A row's number travels among its labels, which are fp32.
PAIR_SHIFT = 32


@dataclass(frozen=True, eq=False)
class Relevance:
    """Of all of a run's sets. They share no number, so validation data tells training nothing."""

    texts: Array = field(default_factory=lambda: np.empty(0, np.int64))  # [all texts]: a number that copies share
    starts: Array = field(default_factory=lambda: np.empty(0, np.int64))  # [rows], into `texts`
    matches: Array = field(default_factory=lambda: np.empty(0, np.int64))  # sorted: one << PAIR_SHIFT | other

    def __len__(self) -> int:
        return len(self.starts)

    def including(self, rows: GroupRows) -> "Relevance":
        """A match holds in both directions."""
        if len(self) + len(rows.texts) > _MOST_ROWS:
            raise InputError(f"{rows.places[-1]}: a run takes up to {_MOST_ROWS:,} rows. Give fewer files.")
        keys = np.fromiter((fingerprint([text]) for texts in rows.texts for text in texts), np.uint64)
        texts, starts = len(self.texts) + np.unique(keys, return_inverse=True)[1], rows.starts(len(rows.texts))[:-1]
        places = [start + at for start, count in zip(starts, rows.positives, strict=True) for at in range(1, 1 + count)]
        anchors, positives = texts[np.repeat(starts, rows.positives)], texts[places]
        matches = np.union1d(anchors << PAIR_SHIFT | positives, positives << PAIR_SHIFT | anchors)
        added = (self.texts, texts), (self.starts, len(self.texts) + starts), (self.matches, matches)
        return Relevance(*map(np.concatenate, added))
