"""Forward and backward passes of a model that each replica holds whole."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from briskbert.backends.session import Blueprint
from briskbert.base.timeline import turn_to
from briskbert.data.examples import IGNORED, Batch, Example, collate, micro_batches
from briskbert.model.bert import Inputs
from briskbert.model.weights import build_model
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.tasks.objectives import Kind
from briskbert.tasks.task import Logits

# From a micro-batch, its inputs and its logits to its part of the update's loss.
Loss = Callable[[Batch, Inputs, dict[str, Tensor]], Tensor]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU takes its turn without holding up the host."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def on_host(parts: Sequence[dict[str, Tensor]]) -> Logits:
    names = parts[0] if parts else ()
    return {name: np.concatenate([part[name].float().cpu().numpy() for part in parts]) for name in names}


class Passes:
    def __init__(self, blueprint: Blueprint, ops: Ops, device: torch.device, most_tokens: int) -> None:
        self.blueprint, self.world, self.device, self.most_tokens = blueprint, blueprint.world, device, most_tokens
        weights = {name: tensor.to(device) for name, tensor in blueprint.weights.items() if self.holds(name)}
        self.model = build_model(ops, blueprint.config, weights).requires_grad_(False)
        if blueprint.options.recomputes:
            for layer in self.model.layers:
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.weights = {name: self.model.get_parameter(name) for name in weights}
        self.trained = {name: self.weights[name] for name in blueprint.trained if name in weights}
        for weight in self.trained.values():
            weight.requires_grad_().grad = torch.zeros_like(weight)
        # For a process that has no example left but must take part. It has no label, so it adds exactly nothing.
        ignored = {o.name: np.array([np.nan if o.kind is Kind.VALUE else IGNORED]) for o in blueprint.objectives}
        self.filler = Example(np.zeros(1, np.int64), np.zeros(1, np.int64), ignored, masked=np.zeros(1, np.int64))
        self._replicated: DistributedDataParallel | None = None
        if blueprint.trained:
            self.connect()

    def holds(self, name: str) -> bool:
        return True

    def connect(self) -> None:
        if self.world.replicas.size > 1:
            self._replicated = DistributedDataParallel(
                self.model, process_group=self.world.replicas.handle, gradient_as_bucket_view=True, init_sync=False
            )
            # DDP reorders its buckets after one pass, and with them the order of its sums. Once that pass is over, a
            # resumed run rounds like an unbroken one.
            self.accumulate([], lambda batch, inputs, logits: 0 * torch.stack([x.sum() for x in logits.values()]).sum())

    def inputs(self, batch: Batch) -> Inputs:
        arrays = batch.ids, batch.segments, batch.offsets, batch.positions, batch.masked, batch.keys
        ids, segments, offsets, positions, masked, keys = (to_device(array, self.device) for array in arrays)
        return Inputs(ids, segments, Sequences(offsets, positions, max(map(len, batch.examples))), masked, keys)

    def accumulate(self, examples: Sequence[Example], loss_of: Loss, done: Callable[[int], object] = int) -> None:
        """Add the whole update's gradient, over all replicas, to each trained tensor's."""
        parts = list(micro_batches(examples, self.most_tokens)) or [[]]
        for part in parts:
            exchanges = self._replicated is not None and part is parts[-1]  # once, as its backward pass goes on
            turn_to("data")
            batch = collate(part or [self.filler])
            inputs = self.inputs(batch)
            turn_to("forward")
            with nullcontext() if exchanges or self._replicated is None else self._replicated.no_sync():
                loss = loss_of(batch, inputs, (self._replicated or self.model)(inputs))
                turn_to("backward")
                if exchanges:
                    loss.register_hook(_mark_exchange)
                (loss * self.world.replicas.size).backward()  # DDP takes the mean
            done(len(part))

    def squared_norms(self) -> Tensor:
        """Of every gradient of the model, in the order of `blueprint.trained`."""
        return self.model.ops.squared_norms(
            [weight.grad for weight in self.trained.values() if weight.grad is not None]
        )

    @torch.no_grad()
    def infer(self, batch: Batch) -> Logits:
        whole = len(batch.ids) <= self.most_tokens
        parts = [batch] if whole else map(collate, micro_batches(batch.examples, self.most_tokens))
        return on_host([self.forward(self.inputs(part)) for part in parts])

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        logits: dict[str, Tensor] = self.model(inputs)
        return logits


def _mark_exchange(_: Tensor) -> None:
    """After the backward pass, DDP waits for the part of the exchange that the pass did not hide."""
    torch.autograd.Variable._execution_engine.queue_callback(lambda: turn_to("exchange"))
