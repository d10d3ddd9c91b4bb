"""Processes that exchange values. These travel as JSON or as tensors: PyTorch's object collectives would unpickle."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, distributed

from briskbert.base.errors import InputError, ReportedElsewhere, SharedRefusal
from briskbert.base.rounding import divide_up


@dataclass(frozen=True)
class Group:
    """As one member sees it; by default, a process alone. Every member calls each exchange, in the same order."""

    index: int = 0
    size: int = 1
    handle: Any = None

    @property
    def leads(self) -> bool:
        return self.index == 0

    def share(self, count: int) -> slice:
        """This member's run of so many items. The first members get any that are left over."""
        return slice(divide_up(count * self.index, self.size), divide_up(count * (self.index + 1), self.size))

    def all_reduce(self, *tensors: Tensor) -> None:
        """Each tensor becomes the sum over the members. On a GPU the host does not wait for it."""
        if self.size > 1:
            for work in [distributed.all_reduce(tensor, group=self.handle, async_op=True) for tensor in tensors]:
                work.wait()

    def all_reduce_counts(self, counts: Sequence[int]) -> list[int]:
        values = torch.tensor(counts, dtype=torch.int64)
        self.all_reduce(values)
        return values.tolist()

    def all_gather(self, value: Any) -> list[Any]:
        """Every member's value."""
        return [value] if self.size == 1 else [json.loads(part) for part in self._all(json.dumps(value).encode())]

    def broadcast(self, value: Any) -> Any:
        """The leader's value."""
        return self.all_gather(value if self.leads else None)[0]

    def all_gather_arrays(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The members' arrays of each name, end to end. A member may lack a name."""
        if self.size == 1:
            return arrays
        content = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        parts = [safetensors.numpy.load(part) for part in self._all(content)]
        names = sorted({name for part in parts for name in part})
        return {name: np.concatenate([part[name] for part in parts if name in part]) for name in names}

    def broadcast_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The leader's host tensors, for everyone."""
        if self.size == 1:
            return tensors
        layouts = self.broadcast(_layouts(tensors))
        tensors = {name: tensors[name].contiguous() if self.leads else _empty(layouts[name]) for name in layouts}
        for tensor in tensors.values():
            distributed.broadcast(tensor, group=self.handle, group_src=0)
        return tensors

    def gather_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """For the leader, on its host: each name's tensor from the first member that has it. The others get none."""
        found: dict[str, Tensor] = {}
        seen: set[str] = set()
        for member, layouts in enumerate(self.all_gather(_layouts(tensors))):
            for name in [name for name in layouts if name not in seen]:
                if self.leads:
                    found[name] = _empty(layouts[name]) if member else tensors[name].cpu()
                    if member:
                        distributed.recv(found[name], group=self.handle, group_src=member)
                elif member == self.index:
                    distributed.send(tensors[name].cpu(), group=self.handle, group_dst=0)
            seen.update(layouts)
        return found

    @contextmanager
    def refusing_together(self) -> Iterator[None]:
        """The members meet at the end of the block. If any met bad input, the leader alone says so and all stop."""
        message = None
        try:
            yield
        except InputError as error:
            if self.size == 1:
                raise
            message = str(error) if self.leads else f"process {self.index}: {error}"
        if message := next(filter(None, self.all_gather(message)), None):
            raise SharedRefusal(message) if self.leads else ReportedElsewhere(2)

    def _all(self, content: bytes) -> list[bytes]:
        sizes = self.all_reduce_counts([len(content) if member == self.index else 0 for member in range(self.size)])
        local = torch.frombuffer(bytearray(content.ljust(max(sizes))), dtype=torch.uint8)
        parts = [torch.empty_like(local) for _ in sizes]
        distributed.all_gather(parts, local, group=self.handle)
        return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]


def _layouts(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: (list(tensor.shape), tensor.dtype == torch.bfloat16) for name, tensor in tensors.items()}


def _empty(layout: Any) -> Tensor:
    shape, is_bfloat16 = layout
    return torch.empty(shape, dtype=torch.bfloat16 if is_bfloat16 else torch.float32)
