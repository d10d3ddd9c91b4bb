"""Training and inference with PyTorch."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from briskbert.backends.pytorch import hardware
from briskbert.backends.pytorch.graphs import Graphs
from briskbert.backends.pytorch.passes import Passes, on_host, to_device
from briskbert.backends.session import Anchors, Blueprint, OptimizerState, Session, Step, TrainingSession
from briskbert.base.machine import thread_count
from briskbert.base.randomness import random_key
from briskbert.base.timeline import turn_to
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Example
from briskbert.model.bert import Inputs
from briskbert.model.weights import Weights
from briskbert.ops.plain import Ops
from briskbert.optim.fused import FusedAdam
from briskbert.optim.loss_scale import LossScale
from briskbert.optim.optimizer import Optimizer, Update, clip_factors
from briskbert.tasks.task import Logits


def compile_session(blueprint: Blueprint) -> Session:
    options = blueprint.options.hardware
    device = hardware.choose_device(options)
    torch.set_num_threads(thread_count(options.threads, blueprint.world.cores))
    dtype = hardware.DTYPES[hardware.choose_dtype(options.dtype, device)]
    return PyTorchSession(blueprint, hardware.choose_ops(blueprint, device, dtype), device)


class PyTorchSession(TrainingSession):
    def __init__(self, blueprint: Blueprint, ops: Ops, device: torch.device) -> None:
        options, world = blueprint.options, blueprint.world
        self.options, self.objectives, self.watched = options, blueprint.objectives, blueprint.watched
        self.ops, self.device, self.world, self.replicas = ops, device, world, world.replicas
        most_tokens = min(world.everyone.gathered(hardware.choose_micro_batch_tokens(blueprint, device, ops.dtype)))
        if world.stages.size > 1:
            from briskbert.backends.pytorch.pipeline import Stage

            self.passes: Passes = Stage(blueprint, ops, device, most_tokens)
        else:
            self.passes = Passes(blueprint, ops, device, most_tokens)
        self.model, self.trained = self.passes.model, self.passes.trained
        if blueprint.trained:
            blueprint.weights.clear()  # frees those of other stages, and the host's copies of a GPU's
        self.description = {
            "backend": "pytorch",
            "device": device.type,
            "dtype": next(name for name, dtype in hardware.DTYPES.items() if dtype == ops.dtype),
            "kernels": ops.name,
            "processes": world.everyone.size,
            "threads": torch.get_num_threads(),
            "micro_batch_tokens": self.passes.most_tokens,
        }
        held = {Scope.PYTORCH_TRAINING: options.trains, Scope.REPLICAS: options.trains and self.replicas.size > 1}
        self.scopes = frozenset({Scope.PYTORCH, Scope.CPU_OR_GPU, *(scope for scope, holds in held.items() if holds)})
        replays = device.type == "cuda" and options.run.low_latency_inference and world.stages.size == 1
        self._graphs = Graphs(self.model, device) if replays else None
        self.updates = 0
        self.loss_scale = LossScale() if ops.dtype == torch.float16 else None
        self._create_optimizer(blueprint)

    def _create_optimizer(self, blueprint: Blueprint) -> None:
        optim = self.options.optim
        groups = [
            {"params": [self.trained[name]], "name": name, "index": index, "settings": own}
            for index, (name, own) in enumerate(blueprint.trained.items())
            if name in self.trained
        ]
        kind: Any = FusedAdam if self.ops.queues_work and FusedAdam.serves(optim) else Optimizer
        self._sharded = None
        if groups and self.options.parallel.replicated_weight_sharding and self.replicas.size > 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._sharded = ZeroRedundancyOptimizer(groups, kind, self.replicas.handle, ops=self.ops, options=optim)
        self.optimizer: Optimizer = self._sharded.optim if self._sharded else kind(groups, self.ops, optim)

    def infer(self, batch: Batch) -> Logits:
        self.model.eval()
        return (self._graphs or self.passes).infer(batch)

    def run(self, step: Step) -> list[Anchors]:
        self.model.train()
        return [self._update(examples, step) for examples in step.updates]

    def _update(self, examples: Sequence[Example], step: Step) -> Anchors:
        """On a GPU, the host reads nothing back until all of the update's work is queued."""
        objectives, optim = self.objectives, self.options.optim
        turn_to("exchange")
        size, *counts = self.replicas.totals([len(examples), *(o.count(examples) for o in objectives)])
        scale = step.loss_scale * (self.loss_scale.value if self.loss_scale else 1)
        weights = [scale * o.weight(count, optim.loss_reduction) for o, count in zip(objectives, counts, strict=True)]
        sums = torch.zeros(len(objectives), 2, dtype=torch.float64, device=self.device)  # loss and right labels
        watched: list[dict[str, Tensor]] = []
        if self.device.type == "cuda" and examples:  # its dropout has a state, which so follows from the data
            torch.cuda.manual_seed(random_key(examples[0].key, self.world.stages.index) >> 1)

        def loss_of(batch: Batch, inputs: Inputs, logits: dict[str, Tensor]) -> Tensor:
            if batch.examples[0] is not self.passes.filler:
                watched.append({name: logits[name].detach().clone() for name in self.watched})
            losses = []
            for objective, row, weight in zip(objectives, sums, weights, strict=True):
                labels = to_device(batch.labels[objective.name], self.device)
                loss, correct = objective.measure(self.ops, logits[objective.name], labels, inputs.sequences)
                row += torch.stack([loss.detach().double(), correct.double()])
                losses.append(loss * weight)
            return torch.stack(losses).sum()

        self.passes.accumulate(examples, loss_of, lambda done: step.progress(done * (size // max(1, len(examples)))))
        step.progress(size % max(1, len(examples)))
        turn_to("exchange")
        self.world.everyone.add_up(sums)
        turn_to("optimizer")
        squared_norms = self.passes.squared_norms() / scale**2
        figures = torch.cat([sums.flatten(), squared_norms.sum().sqrt()[None]])
        factors = clip_factors(squared_norms, optim) / scale
        self._apply(Update(self.updates + 1, step.learning_rate, factors, figures.isfinite().all()))
        turn_to("data")
        step.meanwhile()
        turn_to("other")
        logits = self.world.everyone.joined(on_host(watched)) if self.watched else {}
        return self._conclude(figures.tolist(), counts, scale, logits)

    def _apply(self, update: Update) -> None:
        if self._sharded is None:
            self.optimizer.step(update)
            return
        self._sharded.step(update=update)
        for name, weight in self.trained.items():
            if name not in self.optimizer.state and weight.grad is not None:  # another replica has sent its new value
                weight.grad.zero_()
                increment_version(weight)

    def _conclude(self, figures: list[float], counts: Sequence[int], scale: float, logits: Logits) -> Anchors:
        *sums, grad_norm = figures
        parts = zip(self.objectives, sums[::2], sums[1::2], counts, strict=True)
        tallies = {o.name: o.tally(loss, correct, count) for o, loss, correct, count in parts}
        applied, rescaled = all(map(math.isfinite, figures)), False
        self.updates += applied
        if self.loss_scale and applied:
            self.loss_scale.confirm()
        elif self.loss_scale and all(map(math.isfinite, sums)):
            rescaled = self.loss_scale.lower()
        return Anchors(tallies, grad_norm, applied, logits, None, scale if self.loss_scale else None, rescaled)

    def weights(self) -> Weights:
        return self.world.everyone.collected({name: weight.detach() for name, weight in self.passes.weights.items()})

    def _slots(self) -> Weights:
        return {f"{slot}/{name}": tensor for name, own in self.optimizer.state.items() for slot, tensor in own.items()}

    def optimizer_state(self) -> OptimizerState:
        scale = dataclasses.asdict(self.loss_scale) if self.loss_scale else None
        return OptimizerState(self.world.everyone.collected(self._slots()), self.updates, scale)

    @torch.no_grad()
    def restore(self, weights: Weights | None = None, state: OptimizerState | None = None) -> None:
        if weights is not None:
            for name, weight in self.passes.weights.items():
                weight.copy_(weights[name])
        if state is not None:
            self.updates = state.updates
            if self.loss_scale and state.loss_scale:
                self.loss_scale = LossScale(**state.loss_scale)
            for name, tensor in self._slots().items():
                tensor.copy_(state.tensors[name])
