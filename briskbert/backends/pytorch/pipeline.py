"""A model whose layers are spread over several processes, on torch.distributed.pipelining's 1F1B schedule.

Every stage cuts the same examples into the same micro-batches, so only activations travel. They travel in a buffer of
one fixed size, which the schedule requires; the stages compute on the real tokens alone.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, distributed, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from briskbert.backends.pytorch.passes import Measured, Passes, mark_backward
from briskbert.backends.training import RunSpec
from briskbert.base.errors import InputError
from briskbert.base.rounding import divide_up
from briskbert.base.timeline import begin_activity
from briskbert.data.examples import Batch, Example, Logits
from briskbert.model.encoder import Inputs
from briskbert.ops.plain import Ops
from briskbert.spec.tensors import WORD_TABLE, Block, TensorSpec

# A round of the schedule has up to so many micro-batches for each stage. More would idle less, but each has buffers.
_DEPTH = 8


class _Call(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function


class Stage(Passes):
    def __init__(self, run_spec: RunSpec, ops: Ops, device: torch.device, most_tokens: int) -> None:
        self.stages, layers = run_spec.world.stages, run_spec.spec.num_layers
        if self.stages.size > layers:
            raise InputError(f"--pipeline-stages {self.stages.size}: the model has only {layers} layers. Lower it.")
        self.first, self.last = self.stages.leads, self.stages.index == self.stages.size - 1
        self.layers = range(layers)[self.stages.share(layers)]
        self._waiting: Iterator[Sequence[Example]] = iter(())
        self._measured: Measured
        super().__init__(run_spec, ops, device, most_tokens)

    def holds(self, tensor: TensorSpec) -> bool:
        if tensor.layer is not None:
            return tensor.layer in self.layers
        if tensor.name == WORD_TABLE and self.run_spec.spec.predicts_words:  # which is also the decoder
            return self.first or self.last
        return tensor.block is Block.RELATIVE or (self.first if tensor.block is Block.EMBEDDINGS else self.last)

    def _part_of_forward(self, inputs: Inputs, received: Tensor) -> Tensor:
        x = self.model.encoder.embed(inputs) if self.first else received[: len(inputs.ids)]
        return self.model.encode(x, inputs, self.layers)

    def _activations(self, rows: int) -> Tensor:
        dtype = torch.float32 if self.model.spec.pre_norm else self.model.ops.dtype
        return torch.empty(rows, self.model.spec.hidden_size, dtype=dtype, device=self.device)

    def connect(self) -> None:
        runtime, stages = self.run_spec.runtime, self.stages
        length = runtime.sequence_length
        examples = divide_up(runtime.update_size, self.world.replicas.size)
        self.most_tokens = max(length, min(self.most_tokens, divide_up(examples, 2 * stages.size) * length))
        self._round = min(max(stages.size, divide_up(examples * length, self.most_tokens)), _DEPTH * stages.size)
        # With both shapes given, the stages need no trial pass, and exchange no pickled shapes.
        passed, nothing = self._activations(self.most_tokens).requires_grad_(), torch.zeros(1, device=self.device)
        shapes = nothing if self.first else passed, nothing.clone().requires_grad_() if self.last else passed
        stage = PipelineStage(
            _Call(self._train_on), stages.index, stages.size, self.device, *shapes, group=stages.handle
        )
        self._schedule = Schedule1F1B(stage, self._round, lambda loss, _: loss.sum(), scale_grads=False)

    def _train_on(self, received: Tensor) -> Tensor:
        """The schedule calls this for each micro-batch, in order."""
        begin_activity("data")
        part = self._part(next(self._waiting), last=False)
        inputs, labels = part.feed.unpacked()
        begin_activity("forward")
        x = self._part_of_forward(inputs, received)
        if self.last:
            loss, outputs = self.loss(inputs, labels, self.model.head(x, inputs))
            self._measured.add(part, outputs)
            result = loss.float().reshape(1)
        else:
            result = nn.functional.pad(x, (0, 0, 0, self.most_tokens - len(x))).requires_grad_()  # it may be frozen
        result.register_hook(mark_backward)
        begin_activity("exchange")
        return result

    def _cut(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        """Into whole rounds, by halving the largest micro-batches."""
        parts = self.cut(examples) or [[]]
        while len(parts) % self._round:
            at = max(range(len(parts)), key=lambda index: len(parts[index]))
            half = len(parts[at]) // 2
            parts[at : at + 1] = parts[at][:half], parts[at][half:]
        return parts

    def get_ready(self, examples: Sequence[Example]) -> None:
        """The schedule asks for each micro-batch when its turn comes."""

    def accumulate(self, examples: Sequence[Example], done: Callable[[int], object] = lambda count: None) -> Measured:
        parts, nothing = self._cut(examples), torch.zeros(self._round, device=self.device)
        self._waiting, self._measured = iter(parts), Measured(self.run_spec, self.device)
        for start in range(0, len(parts), self._round):
            inputs = [nothing] if self.first else []
            self._schedule.step(*inputs, target=nothing if self.last else None)
            done(sum(map(len, parts[start : start + self._round])))
        gradients = {name: weight.grad for name, weight in self.trained.items() if weight.grad is not None}
        self.world.replicas.all_reduce(*gradients.values())
        if WORD_TABLE in gradients and self.model.spec.predicts_words:
            self.world.ends.all_reduce(gradients[WORD_TABLE])
        self.stages.all_reduce(*(gradients[name] for name in self._in_every_stage()))
        return self._measured

    def _in_every_stage(self) -> list[str]:
        return [name for name in self.trained if self.model.spec.tensors[name].block is Block.RELATIVE]

    def squared_norms(self) -> Tensor:
        local = dict(zip(self.trained, super().squared_norms(), strict=True)) if self.trained else {}
        for name in () if self.first else (WORD_TABLE, *self._in_every_stage()):  # which the first stage counts
            local.pop(name, None)
        zero = torch.zeros((), dtype=torch.float64, device=self.device)
        norms = torch.stack([local.get(name, zero) for name in self.run_spec.trained])
        self.stages.all_reduce(norms)
        return norms

    def infer(self, batch: Batch) -> Logits:
        return self.stages.all_gather_arrays(super().infer(batch))

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        received, stages = self._activations(len(inputs.ids)), self.stages
        if not self.first:
            distributed.recv(received, group=stages.handle, group_src=stages.index - 1)
        x = self._part_of_forward(inputs, received)
        if self.last:
            return self.model.head(x, inputs)
        distributed.send(x, group=stages.handle, group_dst=stages.index + 1)
        return {}
