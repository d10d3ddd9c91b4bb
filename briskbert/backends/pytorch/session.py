"""Training and inference with PyTorch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from briskbert.backends.pytorch import hardware
from briskbert.backends.pytorch.graphs import Graphs
from briskbert.backends.session import Anchors, Blueprint, OptimizerState, Session, Step, TrainingSession
from briskbert.base.machine import thread_count
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Example, collate, micro_batches
from briskbert.model.bert import Inputs
from briskbert.model.weights import Weights, build_model
from briskbert.ops.plain import Ops
from briskbert.optim.optimizer import Optimizer, clip_factors
from briskbert.tasks.objectives import sequences_of
from briskbert.tasks.task import Logits


def compile_session(blueprint: Blueprint) -> Session:
    options = blueprint.options.hardware
    device = hardware.choose_device(options)
    torch.set_num_threads(thread_count(options.threads))
    dtype = hardware.DTYPES[hardware.choose_dtype(options.dtype, device)]
    return PyTorchSession(blueprint, hardware.choose_ops(options, device, dtype), device)


def _joined(parts: Sequence[dict[str, Tensor]]) -> Logits:
    return {name: np.concatenate([part[name].float().cpu().numpy() for part in parts]) for name in parts[0]}


class PyTorchSession(TrainingSession):
    scopes = frozenset({Scope.PYTORCH, Scope.CPU_OR_GPU})

    def __init__(self, blueprint: Blueprint, ops: Ops, device: torch.device) -> None:
        options = blueprint.options
        self.blueprint, self.ops, self.device = blueprint, ops, device
        self.most_tokens = hardware.choose_micro_batch_tokens(options.hardware, blueprint.config, device, ops.dtype)
        self.description = {
            "backend": "pytorch",
            "device": device.type,
            "dtype": next(name for name, dtype in hardware.DTYPES.items() if dtype == ops.dtype),
            "kernels": ops.name,
            "threads": torch.get_num_threads(),
            "micro_batch_tokens": self.most_tokens,
        }
        torch.manual_seed(options.run.seed)  # for dropout on a GPU
        self.model = build_model(ops, blueprint.config, blueprint.weights).to(device).requires_grad_(False)
        self.trained = {name: self.model.get_parameter(name) for name in blueprint.trained}
        self.updates = 0
        self._graphs = (
            Graphs(self.model, device) if device.type == "cuda" and options.run.low_latency_inference else None
        )
        for weight in self.trained.values():
            weight.requires_grad_().grad = torch.zeros_like(weight)
        if self.trained:
            groups = [
                {"params": [self.trained[name]], "name": name, "settings": own}
                for name, own in blueprint.trained.items()
            ]
            self.optimizer = Optimizer(groups, ops, options.optim)

    def infer(self, batch: Batch) -> Logits:
        self.model.eval()
        if self._graphs:
            return self._graphs.infer(batch)
        parts = (
            [batch]
            if len(batch.ids) <= self.most_tokens
            else map(collate, micro_batches(batch.examples, self.most_tokens))
        )
        with torch.no_grad():
            return _joined([self.model(self._inputs(part)) for part in parts])

    def run(self, step: Step) -> list[Anchors]:
        self.model.train()
        return [self._update(examples, step) for examples in step.updates]

    def _update(self, examples: Sequence[Example], step: Step) -> Anchors:
        objectives, reduction = self.blueprint.objectives, self.blueprint.options.optim.loss_reduction
        counts = [objective.count(examples) for objective in objectives]
        weights = [step.loss_scale * o.weight(count, reduction) for o, count in zip(objectives, counts, strict=True)]
        sums = torch.zeros(len(objectives), 2, dtype=torch.float64, device=self.device)  # loss and right labels
        watched = []
        for part in micro_batches(examples, self.most_tokens):
            watched.append(self._accumulate(collate(part), weights, sums))
            step.progress(len(part))
        tallies = {
            objective.name: objective.tally(loss, correct, count)
            for objective, (loss, correct), count in zip(objectives, sums.tolist(), counts, strict=True)
        }
        grad_norm, applied = self._apply(step, all(math.isfinite(tally.loss) for tally in tallies.values()))
        return Anchors(tallies, grad_norm, applied, _joined(watched))

    def _accumulate(self, batch: Batch, weights: Sequence[float], sums: Tensor) -> dict[str, Tensor]:
        """Add a micro-batch to the gradients and to `sums`."""
        inputs = self._inputs(batch)
        logits = self.model(inputs)
        watched = {name: logits[name].detach().clone() for name in self.blueprint.watched}
        losses = []
        for objective, row, weight in zip(self.blueprint.objectives, sums, weights, strict=True):
            labels = self._tensor(batch.labels[objective.name])
            loss, correct = objective.measure(self.ops, logits[objective.name], labels, inputs.sequences)
            row += torch.stack([loss.detach().double(), correct.double()])
            losses.append(loss * weight)
        torch.stack(losses).sum().backward()
        return watched

    def _apply(self, step: Step, finite_loss: bool) -> tuple[float, bool]:
        gradients = [weight.grad for weight in self.trained.values() if weight.grad is not None]
        squared_norms = self.ops.squared_norms(gradients).cpu() / step.loss_scale**2
        grad_norm = float(squared_norms.sum().sqrt())
        if not (finite_loss and math.isfinite(grad_norm)):
            self.optimizer.zero_grad(set_to_none=False)
            return grad_norm, False
        self.updates += 1
        factors = clip_factors(squared_norms, self.blueprint.options.optim) / step.loss_scale
        for group, factor in zip(self.optimizer.param_groups, factors.tolist(), strict=True):
            group.update(lr=step.learning_rate * group["settings"].rate_scale, grad_scale=factor, update=self.updates)
        self.optimizer.step()
        return grad_norm, True

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def _inputs(self, batch: Batch) -> Inputs:
        ids, segments, masked, keys = map(self._tensor, (batch.ids, batch.segments, batch.masked, batch.keys))
        return Inputs(ids, segments, sequences_of(batch, self.device), masked, keys)

    def weights(self) -> Weights:
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}

    def _slots(self) -> Weights:
        state = self.optimizer.state
        return {
            f"{slot}/{name}": tensor for name, weight in self.trained.items() for slot, tensor in state[weight].items()
        }

    def optimizer_state(self) -> OptimizerState:
        return OptimizerState({name: tensor.cpu() for name, tensor in self._slots().items()}, self.updates)

    def restore(self, weights: Weights | None = None, state: OptimizerState | None = None) -> None:
        if weights is not None:
            self.model.load_state_dict(weights)
        if state is not None:
            self.updates = state.updates
            for name, tensor in self._slots().items():
                tensor.copy_(state.tensors[name])
