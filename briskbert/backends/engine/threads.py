"""How many threads a request gets, and how they share it. No answer depends on any of this."""

from math import isqrt

import numpy as np

from briskbert.base.rounding import divide_up
from briskbert.data.examples import Array

# Each further thread makes a layer's barriers longer by about so many vector instructions. A layer then takes
# work / threads + BARRIER_INSTRUCTIONS * threads, which is least at the square root of their ratio.
BARRIER_INSTRUCTIONS = 10_000
_TOKENS_PER_FETCH = 8  # Reading a layer's weights takes as long as multiplying so many tokens with them.
GROUP_THREADS = 4  # Threads beyond so many gain more from sequences of their own than from sharing a layer.
GROUP_TOKENS = 256  # A group reads all the weights for each part, so it should have at least so many tokens.
PART_TOKENS_PER_THREAD = 256  # A larger part would only push its activations out of the caches.


def share(offsets: Array, most_threads: int, instructions_per_token: int) -> tuple[int, int, int]:
    """Returns the threads, how many groups they form, and into how many parts the sequences are cut for those.

    `instructions_per_token` are those of one layer's products.
    """
    tokens, groups = int(offsets[-1]), 1
    if most_threads >= 2 * GROUP_THREADS and tokens >= 2 * GROUP_TOKENS:
        # A group needs several sequences, or the one that got the longest would keep the others waiting.
        least_tokens = max(GROUP_TOKENS, 4 * int(np.diff(offsets).max()))
        groups = max(1, min(most_threads // GROUP_THREADS, tokens // least_tokens))
    work = max(1, tokens // groups + _TOKENS_PER_FETCH) * instructions_per_token
    threads = min(most_threads, groups * max(1, isqrt(work // BARRIER_INSTRUCTIONS)))
    return threads, groups, groups * max(1, divide_up(tokens, threads * PART_TOKENS_PER_THREAD))
