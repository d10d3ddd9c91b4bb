"""Forward and backward passes of a model that each replica holds whole."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from briskbert.backends.pytorch.feed import Feed, filler, without_fillers
from briskbert.backends.training import RunSpec
from briskbert.base.timeline import begin_activity
from briskbert.data.examples import Batch, Example, Logits, collate, micro_batches, sequences_in
from briskbert.model.encoder import Inputs
from briskbert.model.network import Network
from briskbert.model.objectives import GivenGradient, Losses
from briskbert.ops.cpu import CpuOps
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.optim.touched_rows import TouchedRows
from briskbert.spec.tensors import WORD_TABLE, TensorSpec

_SUMS = "sums"  # among a micro-batch's outputs, beside the watched logits
_ALIGNED_FLOATS = 4


class Part(NamedTuple):
    """A micro-batch, on its way to the device."""

    examples: int  # those of the batch that are no fillers
    batch: Batch
    feed: Feed
    last: bool


class Measured:
    """What an update's micro-batches have handed back."""

    def __init__(self, run_spec: RunSpec, device: torch.device) -> None:
        self._head = run_spec.spec.head
        # For each objective: the loss, and the right labels.
        self.sums = torch.zeros(len(run_spec.objectives), 2, dtype=torch.float64, device=device)
        self.watched: list[dict[str, Tensor]] = []

    def add(self, part: Part, outputs: dict[str, Tensor]) -> None:
        self.sums += outputs[_SUMS]
        logits = {name: tensor for name, tensor in outputs.items() if name != _SUMS}
        if part.examples and logits:
            kept = without_fillers(logits, self._head, part.batch, part.examples)
            self.watched.append({name: tensor.clone() for name, tensor in kept.items()})


def on_host(parts: Sequence[dict[str, Tensor]]) -> Logits:
    names = parts[0] if parts else ()
    return {name: np.concatenate([part[name].float().cpu().numpy() for part in parts]) for name in names}


def _word_rows(run_spec: RunSpec, ops: Ops, trained: Mapping[str, Tensor]) -> TouchedRows | None:
    """None where every row of the word table needs each step, or where its steps are another process's or a GPU's."""
    settings, world = run_spec.trained.get(WORD_TABLE), run_spec.world
    is_divided = world.stages.size > 1 or (run_spec.runtime.shards_optimizer and world.replicas.size > 1)
    if not (settings and isinstance(ops, CpuOps)) or is_divided or run_spec.spec.predicts_words:
        return None
    return TouchedRows(ops.library, trained[WORD_TABLE]) if settings.rule.only_decays_unused(settings) else None


class Passes:
    def __init__(self, run_spec: RunSpec, ops: Ops, device: torch.device, most_tokens: int) -> None:
        self.run_spec, self.world, self.device, self.most_tokens = run_spec, run_spec.world, device, most_tokens
        self.objectives = run_spec.objectives
        tensors = run_spec.spec.tensors
        weights = {name: weight.to(device) for name, weight in run_spec.weights.items() if self.holds(tensors[name])}
        self.model = Network(ops, run_spec.spec, weights, run_spec.runtime.recomputes)
        self.weights = self.model.weights
        self.trained = {name: self.weights[name] for name in run_spec.trained if name in weights}
        self.word_rows = _word_rows(run_spec, ops, self.trained)
        for name, weight in self.trained.items():
            rows = self.word_rows if name == WORD_TABLE else None
            weight.requires_grad_().grad = rows.zeros(weight.dtype) if rows else torch.zeros_like(weight)
        # What one label's loss is multiplied by in this update, for each objective.
        self.loss_weights = torch.zeros(len(run_spec.objectives), device=device)
        self._ready: tuple[Sequence[Example], Iterator[Part]] | None = None
        self._replicated: DistributedDataParallel | None = None
        self._apart: list[str] = []  # trained tensors whose gradients DDP does not exchange
        if run_spec.trained:
            self.connect()

    def holds(self, tensor: TensorSpec) -> bool:
        return True

    def connect(self) -> None:
        if self.world.replicas.size > 1:
            # DDP lays gradients end to end, so one of an odd size would misalign those after it for cuBLAS.
            odd = [name for name, weight in self.trained.items() if weight.numel() % _ALIGNED_FLOATS]
            apart = list(dict.fromkeys(odd + [WORD_TABLE] * bool(self.word_rows)))  # of which only some rows travel
            self._apart = apart if len(apart) < len(self.trained) else []
            listed = dict(zip(self.weights, dict(self.model.named_parameters()), strict=True))
            ignored = [listed[name] for name in self._apart]
            DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self.model, ignored)
            self._replicated = DistributedDataParallel(
                self.model, process_group=self.world.replicas.handle, gradient_as_bucket_view=True, init_sync=False
            )
            # DDP reorders its buckets after one pass, and with them the order of its sums. Once that pass is over, a
            # resumed run rounds like an unbroken one.
            self.accumulate([])

    def _part(self, examples: Sequence[Example], last: bool) -> Part:
        """A process with no example left must still take part."""
        batch = collate(examples or [filler(self.objectives)])
        return Part(len(examples), batch, Feed.of(batch, self.device), last)

    def cut(self, examples: Sequence[Example]) -> list[Sequence[Example]]:
        return list(micro_batches(examples, self.most_tokens, self.model.ops.cuts_by_padded_size))

    def _parts(self, examples: Sequence[Example]) -> Iterator[Part]:
        parts = self.cut(examples) or [[]]
        return (self._part(part, part is parts[-1]) for part in parts)

    def get_ready(self, examples: Sequence[Example]) -> None:
        """Send the next update's first micro-batch now, so that a GPU need not wait for it."""
        parts = self._parts(examples)
        self._ready = examples, itertools.chain([next(parts)], parts)

    def accumulate(self, examples: Sequence[Example], done: Callable[[int], object] = lambda count: None) -> Measured:
        """Add the whole update's gradient, over all replicas, to each trained tensor's."""
        begin_activity("data")
        measured = Measured(self.run_spec, self.device)
        ready, self._ready = self._ready, None
        for part in ready[1] if ready and ready[0] is examples else self._parts(examples):
            measured.add(part, self._pass(part))
            done(part.examples)
            begin_activity("data")
        if self._apart:
            begin_activity("exchange")
            self._exchange_apart()
        return measured

    def _exchange_apart(self) -> None:
        gradients = {name: grad for name in self._apart if (grad := self.trained[name].grad) is not None}
        parts = gradients | ({WORD_TABLE: gradients[WORD_TABLE][self.word_rows.current]} if self.word_rows else {})
        self.world.replicas.all_reduce(*(part.div_(self.world.replicas.size) for part in parts.values()))
        if self.word_rows:
            gradients[WORD_TABLE][self.word_rows.current] = parts[WORD_TABLE]

    def _pass(self, part: Part) -> dict[str, Tensor]:
        begin_activity("forward")
        inputs, labels = part.feed.unpacked()
        exchanges = self._replicated is not None and part.last  # once, as its backward pass goes on
        with nullcontext() if exchanges or self._replicated is None else self._replicated.no_sync():
            loss, outputs = self.loss(inputs, labels, (self._replicated or self.model)(inputs))
            begin_activity("backward")
            if exchanges:
                loss.register_hook(mark_backward)
            (loss * self.world.replicas.size).backward()  # DDP takes the mean
        return outputs

    def loss(
        self, inputs: Inputs, labels: dict[str, Tensor], logits: dict[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A micro-batch's part of the update's loss, and its outputs. The backward pass may overwrite the logits."""
        watched = {name: logits[name].detach().clone() for name in self.run_spec.watched}
        measures = [
            objective.measure(self.model.ops, logits[objective.logits_name], labels[objective.name], inputs.sequences)
            for objective in self.objectives
        ]
        losses, correct = map(torch.stack, zip(*measures, strict=True))
        sums = torch.stack([losses.detach().double(), correct.double()], 1)
        return (losses * self.loss_weights).sum(), {_SUMS: sums, **watched}

    def squared_norms(self) -> Tensor:
        """Of every gradient of the model, in the order of `run_spec.trained`."""
        gradients = [weight.grad for weight in self.trained.values() if weight.grad is not None]
        if self.word_rows:  # The word table is the first tensor.
            return torch.cat([self.word_rows.squared_norm(), self.model.ops.squared_norms(gradients[1:])])
        return self.model.ops.squared_norms(gradients)

    @torch.no_grad()
    def infer(self, batch: Batch) -> Logits:
        cut = self.cut(batch.examples)
        parts = [batch] if len(cut) == 1 else map(collate, cut)
        return on_host([self.forward(Feed.of(part, self.device).unpacked()[0]) for part in parts])

    @torch.no_grad()
    def losses(self, batch: Batch) -> Losses:
        """Each micro-batch's logits are reduced where they are. Those of the masked words are 61 KB for each."""
        objectives = [objective for objective in self.run_spec.objectives if objective.name in batch.labels]
        sums = torch.zeros(len(objectives), 2, dtype=torch.float64, device=self.device)
        for part in map(collate, self.cut(batch.examples)):
            inputs, labels = Feed.of(part, self.device).unpacked()
            logits = self.forward(inputs)  # which only a pipeline's last stage has
            for row, objective in zip(sums, objectives, strict=True) if logits else ():
                measured = objective.measure(
                    Ops(), logits[objective.logits_name].float(), labels[objective.name], inputs.sequences
                )
                row += torch.stack([value.double() for value in measured])
        self.world.stages.all_reduce(sums)
        pairs = zip(objectives, sums.tolist(), strict=True)
        return {
            objective.name: objective.stats(loss, correct, objective.count(batch.examples))
            for objective, (loss, correct) in pairs
        }

    def close(self) -> None:
        """Drop whatever refers back to this object, so that its memory is freed with it."""

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        logits: dict[str, Tensor] = self.model(inputs)
        return logits


def mark_backward(_: Tensor) -> None:
    """A gradient hook. What follows the backward pass is the part of the exchange that the pass did not hide."""
    begin_activity("backward")
    torch.autograd.Variable._execution_engine.queue_callback(lambda: begin_activity("exchange"))


def accumulate_whole(
    passes: Passes, kept_tokens: int, examples: Sequence[Example], done: Callable[[int], object]
) -> Measured:
    """Replaces `passes.accumulate` for a loss that compares each example with all the others of its update.

    A first pass, without gradients, gives every example's output. The loss and its gradient are computed over all of
    them, and a second pass takes each micro-batch's part of that gradient back through the model (Gao et al., 2021).
    It cuts between sequences, as an example may have any number of them.

    The micro-batches within the first `kept_tokens` keep their activations, and need no second pass.
    """
    world, spec, sequences = passes.world, passes.run_spec.spec, sequences_in(examples)
    if len(parts := passes.cut(sequences)) == 1 and world.everyone.size == 1:
        return passes.accumulate(examples, done)
    (objective,), local = passes.objectives, {}
    begin_activity("forward")
    ends = itertools.accumulate(sum(map(len, part)) for part in parts)
    feeds = (Feed.of(collate(part), passes.device) for part, end in zip(parts, ends, strict=True) if end <= kept_tokens)
    kept = [passes.forward(feed.unpacked()[0])[objective.name] for feed in feeds]
    others = sequences[sum(map(len, kept)) :]
    if examples:
        labels = np.concatenate([example.labels[objective.name] for example in examples])
        # PyTorch's own dropout on a GPU has a state, and must draw the same masks in both passes.
        with torch.random.fork_rng([passes.device] if passes.device.type == "cuda" else []):
            later = [passes.infer(collate(others))[objective.name]] if others else []
        local = {
            "outputs": np.concatenate([*(each.detach().float().numpy() for each in kept), *later]),
            "labels": labels,
        }
    begin_activity("exchange")
    local["counts"] = np.array([len(sequences)])
    whole = {name: torch.from_numpy(array) for name, array in world.replicas.all_gather_arrays(local).items()}
    outputs, rows = whole["outputs"].requires_grad_(), torch.arange(len(whole["outputs"]) + 1)
    loss, correct = objective.measure(Ops(), outputs, whole["labels"], Sequences(rows, 0 * rows[1:], 1))
    (gradient,) = torch.autograd.grad(loss, outputs)
    own = gradient.split(whole["counts"].tolist())[world.replicas.index]
    *of_kept, shares = own.split([*map(len, kept), len(others)])
    begin_activity("backward")
    for output, share in zip(kept, of_kept, strict=True):
        ((output * share).sum() * passes.loss_weights[0]).backward()
    labelled = [
        dataclasses.replace(sequence, labels={objective.name: share})
        for sequence, share in zip(others, shares.numpy(), strict=True)
    ]
    passes.objectives = (GivenGradient(objective.name, width=spec.width_of(spec.head.output_of(objective.name))),)
    try:
        measured = passes.accumulate(labelled) if others or not kept else Measured(passes.run_spec, passes.device)
    finally:
        passes.objectives = (objective,)
    done(len(examples))
    measured.sums[0] = torch.stack([loss.detach().double(), correct.double()]) * world.everyone.leads  # summed over all
    return measured
