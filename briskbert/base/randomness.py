"""Randomness as a function of the seed and a place in the run, so that there is no state to save or replay."""

from enum import IntEnum

import numpy as np

_MASK_64 = 2**64 - 1


class Stream(IntEnum):
    """Separate uses of one seed."""

    WEIGHTS = 1
    ORDER = 2
    EXAMPLE = 3
    DROPOUT = 4
    SPLIT = 5
    NEGATIVES = 6


def random_key(*place: int) -> int:
    """64 well-mixed bits for a tuple of integers (a chain of SplitMix64 steps)."""
    key = 0
    for part in place:
        key = (key + int(part) + 0x9E3779B97F4A7C15) & _MASK_64
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK_64
        key ^= key >> 31
    return key


def generator(*place: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(random_key(*place)))
