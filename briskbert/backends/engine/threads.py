"""How many threads a request gets, and how they share it. No answer depends on any of this."""

from typing import NamedTuple

import numpy as np

from briskbert.base.rounding import divide_up, round_up
from briskbert.data.examples import Array

# In each layer a thread should have this many vector instructions of products, which outlast the layer's barriers.
INSTRUCTIONS_PER_THREAD = 100_000
_TOKENS_PER_FETCH = 8  # Reading a layer's weights takes as long as multiplying so many tokens with them.
GROUP_THREADS = 4  # More threads than this gain more from a batch of their own than from sharing one.
GROUP_TOKENS = 256  # A group reads all the weights for each part, so it should have at least so many tokens.
PART_TOKENS = 2048  # A part of more tokens would only take more memory.


class Sharing(NamedTuple):
    """The sequences are cut into `parts`, which `groups` of the threads take in turn."""

    threads: int
    groups: int
    parts: int


def share(offsets: Array, most_threads: int, instructions_per_token: int) -> Sharing:
    """`instructions_per_token` are those of one layer's products."""
    tokens = int(offsets[-1])
    work = (tokens + _TOKENS_PER_FETCH) * instructions_per_token
    threads, groups = max(1, min(most_threads, work // INSTRUCTIONS_PER_THREAD)), 1
    if threads >= 2 * GROUP_THREADS and tokens >= 2 * GROUP_TOKENS:
        # A group needs several sequences, or the one that got the longest would keep the others waiting.
        least_tokens = max(GROUP_TOKENS, 4 * int(np.diff(offsets).max()))
        groups = max(1, min(threads // GROUP_THREADS, tokens // least_tokens))
    return Sharing(threads, groups, round_up(max(1, divide_up(tokens, PART_TOKENS)), groups))
