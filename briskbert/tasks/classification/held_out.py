"""Keeping the rows that are scored apart from those that are trained on."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from briskbert.base.errors import some_of
from briskbert.base.randomness import Stream, generator
from briskbert.data.examples import digest_of
from briskbert.tasks.classification.rows import TextExamples

log = logging.getLogger(__name__)
Texts = Sequence[tuple[str, ...]]


def split(examples: TextExamples, share: float, seed: int) -> tuple[TextExamples, TextExamples]:
    """Those to train on, and those that are held out."""
    order, count = generator(seed, Stream.SPLIT).permutation(examples.rows), max(1, round(share * len(examples)))
    kept, held = (dataclasses.replace(examples, rows=np.sort(rows)) for rows in (order[count:], order[:count]))
    return kept, held


def _compared(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(" ".join(text.casefold().split()) for text in texts)


def texts_digest(texts: Texts) -> str:
    return digest_of(list(map(_compared, texts)))


def warn_of_overlap(trained: Texts, scored: Texts, files: Sequence[Path]) -> None:
    trained_on = set(map(_compared, trained))
    if count := sum(_compared(texts) in trained_on for texts in scored):
        log.warning(
            f"{some_of(files, 3)}: {count:,} of the {len(scored):,} validation texts are also in the training part, "
            "which flatters the scores."
        )
