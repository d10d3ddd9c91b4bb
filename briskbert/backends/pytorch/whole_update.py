"""A loss that compares each example with all the others of its update, whatever the cut and the processes.

A first pass, without gradients, gives every example's output. The loss and its gradient are computed over all of them,
and a second pass takes each micro-batch's part of that gradient back through the model (Gao et al., 2021).
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch

from briskbert.backends.pytorch.passes import Measured, Passes
from briskbert.base.timeline import begin_activity
from briskbert.data.examples import Example, collate
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.tasks.objectives import GivenGradient


def accumulate_whole(passes: Passes, examples: Sequence[Example], done: Callable[[int], object]) -> Measured:
    """In place of `passes.accumulate`."""
    world, spec = passes.world, passes.run_spec.spec
    if world.everyone.size == 1 and len(passes.cut(examples)) == 1:
        return passes.accumulate(examples, done)
    (objective,), local = passes.objectives, {}
    begin_activity("forward")
    if examples:
        batch = collate(examples)
        # PyTorch's own dropout on a GPU has a state, and must draw the same masks in both passes.
        with torch.random.fork_rng([passes.device] if passes.device.type == "cuda" else []):
            local = {"outputs": passes.infer(batch)[objective.name], "labels": batch.labels[objective.name]}
    begin_activity("exchange")
    whole = {name: torch.from_numpy(array) for name, array in world.replicas.all_gather_arrays(local).items()}
    outputs, rows = whole["outputs"].requires_grad_(), torch.arange(len(whole["outputs"]) + 1)
    loss, correct = objective.measure(Ops(), outputs, whole["labels"], Sequences(rows, 0 * rows[1:], 1))
    (gradient,) = torch.autograd.grad(loss, outputs)
    shares = np.asarray(gradient.view(len(whole["labels"]), -1))[world.replicas.share(len(whole["labels"]))]
    labelled = [
        dataclasses.replace(example, labels={objective.name: share})
        for example, share in zip(examples, shares, strict=True)
    ]
    passes.objectives = (GivenGradient(objective.name, width=spec.width_of(spec.head.output_of(objective.name))),)
    try:
        measured = passes.accumulate(labelled, done)
    finally:
        passes.objectives = (objective,)
    measured.sums[0] = torch.stack([loss.detach().double(), correct.double()]) * world.everyone.leads  # summed over all
    return measured
