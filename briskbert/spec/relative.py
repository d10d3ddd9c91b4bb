"""Attention's term by relative position. One table serves all layers, and a pair's distance chooses its row s.

    a bias:    score(i, j) = qᵢ·kⱼ / √d + table[s, head]
    products:  score(i, j) = (qᵢ·kⱼ + qᵢ·Kₛ + kⱼ·Qₛ) / √(3d)

The first is MPNet's, and the second DeBERTa's. Qₛ and Kₛ are the query and the key that the layer makes of the normed
row, as it does of a token. d is the head's size.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import numpy.typing as npt

_Array = npt.NDArray[Any]
# The least distance of each bucket after the first. A key that follows its query has a second set of rows.
_BIAS_EDGES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91)
BIAS_ROWS = 2 * (len(_BIAS_EDGES) + 1)


class RelativeKind(IntEnum):
    BIAS = 1
    PRODUCTS = 2


@dataclass(frozen=True)
class RelativePositions:
    kind: RelativeKind
    # Products have so many buckets in each direction. Half are for one distance each, and the others widen
    # logarithmically until `distance`. With 0, every distance up to that one has a row of its own.
    buckets: int = 0
    distance: int = 0

    @property
    def rows(self) -> int:
        return BIAS_ROWS if self.kind is RelativeKind.BIAS else 2 * (self.buckets or self.distance)

    def rows_by_distance(self, length: int) -> _Array:
        """[2 · reach + 1]: a pair's row is at reach + key - query. Any pair further apart has the outermost one."""
        ahead = np.arange(1 - length, length)
        if self.kind is RelativeKind.BIAS:
            rows = np.searchsorted(_BIAS_EDGES, abs(ahead), "right") + BIAS_ROWS // 2 * (ahead > 0)
        else:
            rows = np.clip(self.rows // 2 - np.sign(ahead) * self._bucket(abs(ahead)), 0, self.rows - 1)
        is_alike = (rows == rows[0]) & (rows[::-1] == rows[-1])
        spare = int(np.cumprod(is_alike[:length]).sum()) - 1
        return rows[spare : len(rows) - spare].astype(np.int64)

    def _bucket(self, distances: _Array) -> _Array:
        """It is rounded to fp32 where transformers' is, as that decides a distance at a bucket's very edge."""
        if not self.buckets:
            return distances
        exact = self.buckets // 2
        ratios = (np.append(np.maximum(distances, exact), self.distance - 1) / exact).astype(np.float32)
        logs = np.log(ratios, dtype=np.float64).astype(np.float32)
        return np.where(distances <= exact, distances, exact + np.ceil(logs[:-1] / logs[-1] * (exact - 1)))
