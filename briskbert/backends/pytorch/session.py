"""Training and inference with PyTorch."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import increment_version

from briskbert.backends.pytorch import hardware
from briskbert.backends.pytorch.feed import to_device
from briskbert.backends.pytorch.gpus import why_forked_away
from briskbert.backends.pytorch.graphs import CudaRecorder, Recorder, ReplayedInference, ReplayedPasses
from briskbert.backends.pytorch.passes import Passes, accumulate_whole, on_host
from briskbert.backends.session import Session
from briskbert.backends.training import OptimizerState, RunSpec, Step, TrainingSession, UpdateResult
from briskbert.base.cores import thread_count, usable_cores
from briskbert.base.errors import InputError, RunError
from briskbert.base.randomness import Stream, random_key
from briskbert.base.timeline import begin_activity
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Example, Logits, sequences_in
from briskbert.model.objectives import Losses, Objective
from briskbert.model.weights import Weights
from briskbert.ops.functions import KernelOps
from briskbert.ops.plain import Ops
from briskbert.ops.select import check_relative, uses_tf32
from briskbert.optim.optimizer import FusedAdam, LossScale, Optimizer, Update, clip_factors
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import WORD_TABLE

log = logging.getLogger(__name__)


def unsupported(spec: ModelSpec) -> str | None:
    """It runs model/encoder.py, which is what gives each field of a spec its meaning."""
    return None


def compile_session(run_spec: RunSpec) -> Session:
    asked = run_spec.runtime.hardware
    if asked.dtype == "INT8" and run_spec.spec.quantization_aware:
        raise InputError(
            "--dtype INT8 cannot train the scales of --quantization-aware, which are float work. Leave out --dtype."
        )
    device = hardware.choose_device(asked)
    torch.set_num_threads(thread_count(asked.threads, run_spec.world.cores))
    dtype = hardware.choose_dtype(asked.dtype, device)
    record = CudaRecorder() if device.type == "cuda" else None
    ops = hardware.choose_ops(run_spec, device, dtype)
    if kind := run_spec.spec.relative_kind:
        check_relative(ops, kind, device)
    return PyTorchSession(run_spec, ops, device, record)


def _passes(run_spec: RunSpec, ops: Ops, device: torch.device, record: Recorder | None) -> Passes:
    runtime, world = run_spec.runtime, run_spec.world
    most_tokens = min(world.everyone.all_gather(hardware.choose_micro_batch_tokens(run_spec, device, ops)))
    spans_update = any(objective.spans_update for objective in run_spec.objectives)
    if world.stages.size > 1:
        from briskbert.backends.pytorch.pipeline import Stage

        if spans_update and run_spec.trained and device.type == "cuda" and not isinstance(ops, KernelOps):
            raise InputError("Embeddings train in a pipeline only on the Triton kernels. Leave out --pipeline-stages.")
        return Stage(run_spec, ops, device, most_tokens)
    # A graph would hide its parts from DDP's hooks and from the profile.
    one_piece = world.everyone.size == 1 and not runtime.recomputes and not runtime.profiles and not spans_update
    if record and run_spec.trained and one_piece and isinstance(ops, KernelOps):
        return ReplayedPasses(run_spec, ops, device, most_tokens, record)
    return Passes(run_spec, ops, device, most_tokens)


class PyTorchSession(TrainingSession):
    measures_on_device = True

    def __init__(self, run_spec: RunSpec, ops: Ops, device: torch.device, record: Recorder | None = None) -> None:
        runtime, world = run_spec.runtime, run_spec.world
        self.runtime, self.objectives, self.watched = runtime, run_spec.objectives, run_spec.watched
        self.ops, self.device, self.world, self.replicas = ops, device, world, world.replicas
        self.passes = _passes(run_spec, ops, device, record)
        self.model, self.trained, self._word_rows = self.passes.model, self.passes.trained, self.passes.word_rows
        if run_spec.trained:
            run_spec.weights.clear()  # frees those of other stages, and the host's copies of a GPU's
        self.description = {
            "backend": "pytorch",
            "device": device.type,
            "dtype": "INT8" if ops.int8 else next(name for name, kind in hardware.DTYPES.items() if kind == ops.dtype),
            "kernels": ops.name,
            "processes": world.everyone.size,
            "threads": torch.get_num_threads(),
            "micro_batch_tokens": self.passes.most_tokens,
        }
        if device.type == "cuda" and ops.dtype == torch.float32 and uses_tf32():
            self.description["products"] = "TF32"
            log.warning("Products run in TF32, as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE or the calling program asks.")
        held = {Scope.PYTORCH_TRAINING: runtime.trains, Scope.REPLICAS: runtime.trains and self.replicas.size > 1}
        self.scopes = frozenset({Scope.PYTORCH, Scope.CPU_OR_GPU, *(scope for scope, holds in held.items() if holds)})
        # Where attention pads, each of a graph's fillers would cost as much as the longest text.
        replays = runtime.low_latency and not runtime.trains and world.stages.size == 1 and not ops.cuts_by_padded_size
        self._graphs = ReplayedInference(self.passes, record) if record and replays else None
        self.spare_cores = min(torch.get_num_threads(), usable_cores()) - 1 if device.type == "cuda" else 0
        self._kept_tokens = hardware.choose_kept_tokens(run_spec, device)
        self.updates = 0
        self.loss_scale = LossScale() if ops.dtype == torch.float16 else None
        self._create_optimizer(run_spec)

    def _create_optimizer(self, run_spec: RunSpec) -> None:
        optim = self.runtime.optim
        groups = [
            {"params": [self.trained[name]], "name": name, "index": index, "settings": settings}
            | {"rows": self._word_rows if name == WORD_TABLE else None}
            for index, (name, settings) in enumerate(run_spec.trained.items())
            if name in self.trained
        ]
        kind: Any = FusedAdam if self.ops.queues_work and FusedAdam.serves(optim) else Optimizer
        self._sharded = None
        if groups and self.runtime.shards_optimizer and self.replicas.size > 1:
            from torch.distributed.optim import ZeroRedundancyOptimizer

            self._sharded = ZeroRedundancyOptimizer(groups, kind, self.replicas.handle, ops=self.ops, options=optim)
        self.optimizer: Optimizer = self._sharded.optim if self._sharded else kind(groups, self.ops, optim)

    def infer(self, batch: Batch) -> Logits:
        if self.device.type == "cuda" and (reason := why_forked_away()):
            raise RunError(reason)
        self._prepare_to_read(batch)
        return (self._graphs or self.passes).infer(batch)

    def losses(self, batch: Batch, objectives: Sequence[Objective]) -> Losses:
        self._prepare_to_read(batch)
        return self.passes.losses(batch)

    def _prepare_to_read(self, batch: Batch) -> None:
        self.model.eval()
        if self._word_rows:
            self._word_rows.catch_up(batch.ids)

    def close(self) -> None:
        self.passes.close()
        if self._graphs:
            self._graphs.close()

    def run(self, step: Step) -> list[UpdateResult]:
        self.model.train()
        return [self._update(examples, step) for examples in step.updates]

    def _update(self, examples: Sequence[Example], step: Step) -> UpdateResult:
        """On a GPU, the host reads nothing back until all of the update's work is queued."""
        objectives, optim = self.objectives, self.runtime.optim
        begin_activity("exchange")
        size, *counts = self.replicas.all_reduce_counts([len(examples), *(o.count(examples) for o in objectives)])
        scale = step.loss_scale * (self.loss_scale.value if self.loss_scale else 1)
        weights = [scale * o.weight(count, optim.loss_reduction) for o, count in zip(objectives, counts, strict=True)]
        self.passes.loss_weights.copy_(to_device(np.array(weights, np.float32), self.device))
        if self.device.type == "cuda" and examples:  # PyTorch's own dropout has a state, which so follows the data
            torch.cuda.manual_seed(random_key(examples[0].key, self.world.stages.index) >> 1)
        if self.model.spec.relative:
            self.model.update_key.fill_(random_key(self.runtime.seed, Stream.DROPOUT, self.updates) >> 34)
        if self._word_rows:  # A filler has the id 0.
            ids = np.concatenate([[0], *(sequence.ids for sequence in sequences_in(examples))])
            self._word_rows.begin_update(self.replicas.all_gather_arrays({"ids": ids})["ids"])
        whole = partial(accumulate_whole, self.passes, self._kept_tokens)
        accumulate = whole if objectives[0].spans_update else self.passes.accumulate
        measured = accumulate(examples, lambda done: step.progress(done * (size // max(1, len(examples)))))
        step.progress(size % max(1, len(examples)))
        begin_activity("exchange")
        self.world.everyone.all_reduce(measured.sums)
        begin_activity("optimizer")
        squared_norms = self.passes.squared_norms() / scale**2
        figures = torch.cat([measured.sums.flatten(), squared_norms.sum().sqrt()[None]])
        factors = clip_factors(squared_norms, optim) / scale
        self._apply(Update(self.updates + 1, step.learning_rate, factors, figures.isfinite().all()))
        begin_activity("data")
        if self.ops.queues_work and (upcoming := step.upcoming()):
            self.passes.get_ready(upcoming)
        begin_activity("other")
        logits = self.world.everyone.all_gather_arrays(on_host(measured.watched)) if self.watched else {}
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

    def _conclude(self, figures: list[float], counts: Sequence[int], scale: float, logits: Logits) -> UpdateResult:
        *sums, grad_norm = figures
        parts = zip(self.objectives, sums[::2], sums[1::2], counts, strict=True)
        stats = {o.name: o.stats(loss, correct, count) for o, loss, correct, count in parts}
        applied, rescaled = all(map(math.isfinite, figures)), False
        self.updates += applied
        if self.loss_scale and applied:
            self.loss_scale.confirm()
        elif self.loss_scale and all(map(math.isfinite, sums)):
            rescaled = self.loss_scale.lower()
        return UpdateResult(stats, grad_norm, applied, logits, {}, scale if self.loss_scale else None, rescaled)

    def weights(self) -> Weights:
        if self._word_rows:
            self._word_rows.catch_up()
        held = {name: weight.detach() for name, weight in self.passes.weights.items()}
        return self.world.everyone.gather_tensors(held)

    def _slots(self) -> Weights:
        return {
            f"{slot}/{name}": tensor for name, slots in self.optimizer.state.items() for slot, tensor in slots.items()
        }

    def optimizer_state(self) -> OptimizerState:
        scale = dataclasses.asdict(self.loss_scale) if self.loss_scale else None
        return OptimizerState(self.world.everyone.gather_tensors(self._slots()), self.updates, scale)

    @torch.no_grad()
    def restore(self, weights: Weights | None = None, state: OptimizerState | None = None) -> None:
        if self._word_rows and weights is None:
            self._word_rows.catch_up()
        if weights is not None:
            for name, weight in self.passes.weights.items():
                weight.copy_(weights[name])
        if state is not None:
            self.updates = state.updates
            if self.loss_scale and state.loss_scale:
                self.loss_scale = LossScale(**state.loss_scale)
            for name, tensor in self._slots().items():
                tensor.copy_(state.tensors[name])
        if self._word_rows:
            self._word_rows.restart(**self.optimizer.state[WORD_TABLE])
