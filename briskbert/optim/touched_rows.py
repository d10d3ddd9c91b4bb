"""Adam on a word table, spending nothing on the rows that no example has used. The result is the same, bit for bit.

Such a row has no gradient and no moments, so a step would only decay it. Those steps are noted, and are taken all at
once, while the row is in the cache, when it is first read.
"""

import mmap
from array import array

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from briskbert.data.examples import Array
from briskbert.ops import abi
from briskbert.ops.library import Library
from briskbert.ops.settings import AdamStep


class TouchedRows:
    def __init__(self, library: Library, table: Tensor) -> None:
        self._library, self._table = library, table
        self.current = np.zeros(1, np.int64)  # the rows that have a gradient in this update, in ascending order
        self._is_touched = np.zeros(len(table), bool)
        self._rates, self._decay = array("f"), 0.0
        self._done = torch.zeros(len(table), dtype=torch.int64)  # how many of the rates each untouched row has had

    def zeros(self, dtype: torch.dtype) -> Tensor:
        """For a gradient or a moment. The system gives it memory only for the pages that are written."""
        memory = mmap.mmap(-1, self._table.numel() * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(memory, dtype=dtype).view(self._table.shape)

    def _listed(self, rows: Array) -> object:
        return abi.TableRows(len(rows), self._table.shape[1], rows.ctypes.data)

    def _among(self, ids: Array | slice) -> Array:
        is_named = np.zeros(len(self._table), bool)
        is_named[ids] = True
        return is_named

    def catch_up(self, ids: Array | slice = slice(None)) -> None:
        """Brings these rows up to date, so that they can be read."""
        if self._rates:
            rows, (rates, steps) = np.flatnonzero(self._among(ids) & ~self._is_touched), self._rates.buffer_info()
            self._library.decay_rows(self._listed(rows), self._done, steps, rates, self._decay, self._table)
            self._done[rows] = steps

    def begin_update(self, ids: Array) -> None:
        """`ids` are all that any replica will look up."""
        self.catch_up(ids)
        self.current = np.flatnonzero(self._among(ids))
        self._is_touched[self.current] = True

    def squared_norm(self) -> Tensor:
        """[1] fp64, of the gradient."""
        norm = torch.empty(1, dtype=torch.float64)
        self._library.squared_norm(self._table.numel(), self._listed(self.current), self._table.grad, norm)
        return norm

    def adam_step(self, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: AdamStep) -> None:
        rows, settings = np.flatnonzero(self._is_touched), (m.dtype, v.dtype, abi.AdamStep(*step))
        self._library.adam_step(weight.numel(), self._listed(rows), *settings, weight, grad, m, v)
        increment_version(weight)
        if step.decay:
            self._decay = step.decay
            self._rates.append(step.rate)

    def restart(self, m: Tensor, v: Tensor) -> None:
        """For a table that is up to date, and has these moments."""
        self._is_touched = (m.any(1) | v.any(1)).numpy()
        self._rates = array("f")
        self._done.zero_()
