"""The 2020 application's pretraining rows: little-endian uint32, no header.

With S slots of which the first M are kept for predicted tokens, a row holds ids [S], original positions [S],
segments [S], the count of predicted tokens, the end of the other tokens, MLM labels [M] and the next-sentence label.
"""

from pathlib import Path

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.files import checksum
from briskbert.data.examples import IGNORED, Array, Example

_LONGEST_GUESS = 2048
_CHECKED_ROWS = 64  # at once; every row is checked again when it is read


def row_words(length: int, mask_slots: int) -> int:
    return 3 * length + mask_slots + 3


def looks_like_rows(head: bytes) -> bool:
    """Small numbers, of which some are 0. UTF-32 text has no zeros."""
    words = np.frombuffer(head[: len(head) // 4 * 4], "<u4")
    return len(words) > 8 and words.min() == 0 < words.max() < 2**20


def decode_row(row: Array, length: int, mask_slots: int) -> Example | None:
    """The example in its original order, or None if this is no row of that shape."""
    ids, positions, segments = row[: 3 * length].reshape(3, length)
    predicted, end = row[3 * length : 3 * length + 2].tolist()
    labels, next_sentence = row[3 * length + 2 : -1].astype(np.int64), int(row[-1])
    if not (predicted <= mask_slots < end <= length and next_sentence <= 2 and positions[mask_slots] == 0):
        return None
    slots = np.r_[:predicted, mask_slots:end]
    slots = slots[np.argsort(positions[slots])]
    if (positions[slots] != np.arange(len(slots))).any() or segments[slots].max() > 1:
        return None
    labelled = np.flatnonzero(labels[:predicted])
    return Example(
        ids[slots].astype(np.int64),
        segments[slots].astype(np.int64),
        {"mlm": labels[labelled], "nsp": np.array([IGNORED if next_sentence == 2 else next_sentence])},
        positions[labelled].astype(np.int64),
    )


def encode_row(example: Example, length: int, mask_slots: int, pad_position: int) -> Array:
    """At most `length - mask_slots` of the example's tokens may be unmasked."""
    others = np.setdiff1d(np.arange(len(example)), example.masked)
    predicted, end = len(example.masked), mask_slots + len(others)
    order, fields = np.r_[example.masked, others], np.zeros((3, length), np.int64)
    fields[1] = pad_position
    fields[:, np.r_[:predicted, mask_slots:end]] = example.ids[order], order, example.segments[order]
    labels = np.pad(np.maximum(example.labels["mlm"], 0), (0, mask_slots - predicted))
    (next_sentence,) = example.labels.get("nsp", [IGNORED])
    return np.r_[fields.ravel(), predicted, end, labels, 2 if next_sentence == IGNORED else next_sentence].astype("<u4")


def guess_shape(words: Array) -> tuple[int, int] | None:
    """The sequence length and mask slots under which the first row makes sense."""
    for length in range(4, min(_LONGEST_GUESS, len(words) // 3 - 1) + 1):
        predicted, end = words[3 * length : 3 * length + 2].tolist()
        if predicted < end <= length:
            for mask_slots in np.flatnonzero(words[length : length + end] == 0)[:1].tolist():  # the slot of [CLS]
                size = row_words(length, mask_slots)
                if size <= len(words) and decode_row(words[:size], length, mask_slots):
                    return length, mask_slots
    return None


class PopartRows:
    def __init__(self, path: Path, length: int, mask_slots: int | None) -> None:
        self.path = path
        size = path.stat().st_size
        words = np.asarray(np.memmap(path, "<u4", "r", shape=size // 4))
        shape = guess_shape(words)
        if shape is None:
            raise InputError(f"{path}: a binary file, but not 2020 rows or a TFRecord. Give text, or one of those.")
        if shape != (length, mask_slots or shape[1]):
            raise InputError(
                f"{path}: its rows have sequence length {shape[0]} and {shape[1]} mask tokens, but the run has "
                f"{length} and {mask_slots or shape[1]}. Use --sequence-length {shape[0]} --mask-tokens {shape[1]}."
            )
        self.shape = shape
        rows, extra = divmod(size, 4 * row_words(*shape))
        if extra:
            raise InputError(
                f"{path}: cut short inside row {rows + 1:,}. Copy it again, or cut it to {size - extra} bytes."
            )
        self._rows = words.reshape(rows, -1)
        for index in np.unique(np.linspace(0, rows - 1, _CHECKED_ROWS, dtype=int)):
            self.example(index, 0)

    def __len__(self) -> int:
        return len(self._rows)

    def digest(self) -> str:
        return checksum(self.path)

    def example(self, index: int, epoch: int) -> Example:
        example = decode_row(self._rows[index], *self.shape)
        if example is None:
            raise InputError(
                f"{self.path}, row {index + 1:,}: damaged, or of another shape than row 1. Write the file again."
            )
        return example
