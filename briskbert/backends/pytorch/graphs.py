"""Low latency on CUDA: a forward pass is recorded once for each bucket of shapes, and then replayed in one launch."""

import dataclasses
import threading
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from briskbert.data.examples import Batch, Example, collate
from briskbert.model.bert import Bert, Inputs
from briskbert.ops.settings import Sequences
from briskbert.tasks.task import Logits

Replay = Callable[[], dict[str, Tensor]]
_BUCKET = 32


def record_cuda_graph(forward: Replay) -> Replay:
    """PyTorch's recipe: warm up on a side stream, then capture. A replay writes into the same output tensors."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            forward()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = forward()

    def replay() -> dict[str, Tensor]:
        graph.replay()
        return outputs

    return replay


def _bucket(count: int) -> int:
    return -(-count // _BUCKET) * _BUCKET


class Graphs:
    def __init__(
        self, model: Bert, device: torch.device, record: Callable[[Replay], Replay] = record_cuda_graph
    ) -> None:
        self._model, self._device, self._record = model, device, record
        self._recorded: dict[tuple[int, ...], tuple[Tensor, Replay]] = {}
        self._turn = threading.Lock()  # a graph has one set of inputs and outputs

    @torch.no_grad()
    def infer(self, batch: Batch) -> Logits:
        tokens, sequences, masked = len(batch.ids), len(batch.examples), len(batch.masked)
        # One more sequence fills the tokens up to the bucket. No other attends to it, and its outputs are cut off.
        filler = np.zeros(_bucket(tokens + 1) - tokens, np.int64)
        examples = [dataclasses.replace(example, labels={}) for example in batch.examples]
        filled = collate([*examples, Example(filler, filler, masked=np.zeros(_bucket(masked) - masked, np.int64))])
        table_rows = np.minimum(filled.positions, self._model.config.max_positional_length - 1)
        arrays = filled.ids, filled.segments, filled.offsets, table_rows, filled.masked
        shape = (*map(len, arrays), _bucket(max(map(len, filled.examples))))
        values = torch.from_numpy(np.concatenate(arrays))  # so that one copy brings all the inputs
        with self._turn:
            if shape not in self._recorded:
                self._recorded[shape] = self._prepare(values, shape)
            inputs, replay = self._recorded[shape]
            inputs.copy_(values)
            kept = {"mlm": masked, "nsp": sequences, "label": sequences}
            return {
                name: logits[: kept.get(name, tokens)].to("cpu", torch.float32, copy=True).numpy()
                for name, logits in replay().items()
            }

    def _prepare(self, values: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Replay]:
        static = values.to(self._device, copy=True)
        ids, segments, offsets, positions, masked = static.split(list(shape[:-1]))
        inputs = Inputs(ids, segments, Sequences(offsets, positions, shape[-1]), masked, keys=ids)  # nothing is dropped
        return static, self._record(lambda: self._model(inputs))
