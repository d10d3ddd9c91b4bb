"""Training and inference through PopART.

The IPUs hold one program at a time. Whenever another is needed, weights and optimizer state pass through the host.
"""

import dataclasses
import itertools
import logging
import math
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.backends.popart import settings
from briskbert.backends.popart.checks import check_optimizer, check_program
from briskbert.backends.popart.graph import LOSS, PopartGraph
from briskbert.backends.popart.optimizer import PopartOptimizer
from briskbert.backends.popart.plan import report_plan
from briskbert.backends.popart.process import MissingSdk, WorkerProcess
from briskbert.backends.popart.program import Program
from briskbert.backends.popart.rows import Packed, Row, pack_rows
from briskbert.backends.popart.state import DeviceState, HostCopy
from briskbert.backends.session import InferenceResult, Session
from briskbert.backends.training import OptimizerState, RunSpec, Step, TrainingSession, UpdateResult
from briskbert.base.errors import InputError, RunError
from briskbert.config.declare import Scope
from briskbert.data.examples import Array, Batch, Logits
from briskbert.model.objectives import SharesLoss, WeightedClassLoss
from briskbert.model.weights import Weights
from briskbert.spec.model import OF_EVERY_MODEL, ModelSpec

log = logging.getLogger(__name__)

_SAMPLED_UPDATES = 16
_PACKING_MARGIN = 1.03


def compile_session(run_spec: RunSpec) -> Session:
    return PopartSession(run_spec)


def unsupported(spec: ModelSpec) -> str | None:
    if not spec.family.is_original:
        return f"PopART runs the original BERT alone, and this is {spec.family.title}"
    if not spec.is_original:
        return f"PopART has no head for {spec.head.purpose}"
    if spec.quantization_aware:
        return "--quantization-aware has no PopART graph"
    field = spec.beyond(
        OF_EVERY_MODEL | {"segment_types", "embedding", "local_attention"}
    )  # The last two are unused here.
    return field and f"PopART does not compute this model's {field}"


def finds_ipus(python: str | None) -> bool:
    try:
        worker = WorkerProcess(python)
    except MissingSdk:
        return False
    try:
        return bool(worker.call("probe")[0]["ipus"])
    finally:
        worker.close()


def _cycles(figures: dict[str, Any]) -> dict[str, int]:
    return {"cycles": figures["cycles"]} if figures["cycles"] else {}


class PopartSession(TrainingSession):
    def __init__(self, run_spec: RunSpec) -> None:
        runtime, spec = run_spec.runtime, run_spec.spec
        if any(isinstance(objective, SharesLoss) for objective in run_spec.objectives):
            raise InputError("PopART cannot learn shares of votes. Give each row one class, or use --backend pytorch.")
        if any(isinstance(objective, WeightedClassLoss) for objective in run_spec.objectives):
            raise InputError("PopART has no --class-weights. Leave them out, or use --backend pytorch.")
        if runtime.hardware.dtype == "BFLOAT16":
            log.warning("An IPU has no BFLOAT16, so the run uses FLOAT16.")
        dtype = "FLOAT" if runtime.hardware.dtype == "FLOAT" else "FLOAT16"
        self._run_spec, self._dtype = run_spec, np.float32 if dtype == "FLOAT" else np.float16
        self._host = HostCopy(run_spec, self._dtype, self._call)
        self._optimizer = PopartOptimizer(runtime, run_spec.trained, self._dtype, spec.predicts_words)
        self._loss_scale = self._optimizer.automatic_loss_scale()

        self.reads_inputs = not runtime.ipu.synthetic_data
        self._inference = Program(run_spec.scoring, spec, False, run_spec.scoring.batches_per_step)
        if run_spec.trained or runtime.ipu.fills_short_steps:
            batches = max(self._inference.batches, self._inference.pipeline_depth)
            self._inference = dataclasses.replace(self._inference, batches=batches)
        self._training = self._training_program() if run_spec.trained else None
        first = self._training or self._inference
        check_program(first)
        if self._training:
            check_optimizer(self._training)
        if self._training and runtime.ipu.validates:
            check_program(self._inference)
        report_plan(first, run_spec.trained)
        if self._training and self._loss_scale != 1:
            log.info(f"The loss is scaled by {self._loss_scale:,.0f} for FLOAT16. --loss-scaling sets another scale.")
        if runtime.ipu.synthetic_data:
            log.warning("With --synthetic-data an IPU sends nothing back, so losses show as 0 and no weight changes.")

        phased = first.placement.mode == "PHASED"
        held = {Scope.PHASED: phased, Scope.PHASED_DECODER: phased and spec.predicts_words}
        held[Scope.REPLICAS] = runtime.replicas > 1
        held[Scope.RESUME] = runtime.trains and runtime.ipu.waives_optimizer_state
        self.scopes = frozenset({Scope.IPU, Scope.PLACEMENT, *(scope for scope, holds in held.items() if holds)})
        device = "ipu-model" if runtime.ipu.popart.use_ipu_model else "ipu"
        self.description = {
            "backend": "popart",
            "device": device,
            "dtype": dtype,
            "kernels": "poplar",
            "ipus": first.ipus,
        }
        self._loaded: PopartGraph | None = None
        self._turn = threading.Lock()
        self._worker = None if runtime.ipu.popart.compile_only else WorkerProcess(runtime.ipu.popart.popart_python)

    def _training_program(self) -> Program:
        runtime, plan, dataset = self._run_spec.runtime, self._run_spec.plan, self._run_spec.dataset
        program = Program(runtime, self._run_spec.spec, True, runtime.batches_per_step, runtime.accumulation)
        if plan is None or dataset is None:
            return program
        if program.pack > 1:  # an update keeps its examples, and so needs fewer rows
            updates = (update for step in range(plan.steps) for update in plan.updates(dataset, step))
            rows = [len(pack_rows(update, program)) for update in itertools.islice(updates, _SAMPLED_UPDATES)]
            program = self._with_rows(program, max(rows, default=1))
        # A program makes a fixed number of updates, which must divide an epoch's last, shorter step too.
        last = plan.updates_before(plan.steps_per_epoch) - plan.updates_before(plan.steps_per_epoch - 1)
        batches = math.gcd(program.batches, last)
        if program.accumulation > 1 or batches >= program.pipeline_depth or batches == program.batches:
            return dataclasses.replace(program, batches=batches)
        log.warning(
            "A pipeline without accumulation cannot run a short step, "
            f"so an epoch's last {last} updates repeat to fill it."
        )
        return program

    def _with_rows(self, program: Program, rows: int) -> Program:
        run = program.runtime
        needed = math.ceil(rows * _PACKING_MARGIN / (run.batch_size * run.replicas))
        return dataclasses.replace(program, accumulation=min(run.accumulation, max(needed, program.pipeline_depth, 2)))

    def _write_graph(self, program: Program, path: Path) -> tuple[PopartGraph, dict[str, Any]]:
        """Also what the worker needs to compile it."""
        run_spec, weights = self._run_spec, self._host.weights
        graph = PopartGraph(program, weights, run_spec.trained if program.training else weights, self._dtype)
        anchors = graph.build(run_spec.objectives, run_spec.watched)
        graph.b.save(path, {})
        graph.b.initializers.clear()
        request = {
            "graph": str(path),
            "device": settings.device_request(program),
            "options": settings.session_options(program, graph.constants_digest()),
            "patterns": settings.patterns(program),
            "anchors": anchors,
            "batches": program.batches,
            "loss": LOSS if program.training else None,
            "optimizer": self._optimizer.describe(0.0, 1.0) if program.training else None,
        }
        return graph, request

    def compile_only(self, folder: Path) -> None:
        _, request = self._write_graph(self._training or self._inference, folder / "graph.onnx")
        log.info(f"The graph is in {request['graph']}.")
        try:
            self._worker = WorkerProcess(self._run_spec.runtime.ipu.popart.popart_python)
        except MissingSdk:
            log.warning("It passed briskbert's own checks, but was not compiled: the Poplar SDK is not here.")
            return
        self._call("compile", **request)
        log.info("PopART compiled it.")

    def _call(
        self, name: str, arrays: dict[str, Array] | None = None, **fields: Any
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        assert self._worker is not None
        return self._worker.call(name, arrays, **fields)

    def _load(self, program: Program) -> PopartGraph:
        if self._loaded is None or self._loaded.program != program:
            self._host.catch_up()
            log.info(f"Compiling for {'training' if program.training else 'inference'} on {program.ipus} IPUs.")
            with tempfile.TemporaryDirectory() as folder:
                graph, request = self._write_graph(program, Path(folder, "graph.onnx"))
                state_ids = self._call("compile", **request)[0]["state_ids"]
            if program.training:
                self._host.start_training(DeviceState(self._optimizer, graph.sliced, state_ids))
            else:
                self._call("start", seed=None)
            self._loaded = graph
        return self._loaded

    def _run(
        self, program: Program, parts: Sequence[Packed], optimizer: dict[str, Any] | None
    ) -> tuple[dict[str, Any], list[dict[str, Array]]]:
        """One run of a program: its figures, and each part's anchors."""
        graph, runtime = self._load(program), program.runtime
        feeds = [graph.host_inputs(part.inputs) for part in parts]
        inputs = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
        by_callback = runtime.low_latency and not runtime.ipu.synthetic_data
        timed_parts = len(parts) * program.micro_batches if by_callback else 0
        cycles = runtime.ipu.popart.report_hw_cycle_count
        figures, anchors = self._call("run", inputs, optimizer=optimizer, cycles=cycles, timed_parts=timed_parts)
        by_part = {name: array.reshape(len(parts), -1) for name, array in anchors.items()}
        return figures, [{name: array[index] for name, array in by_part.items()} for index in range(len(parts))]

    def run(self, step: Step) -> list[UpdateResult]:
        assert self._training is not None
        results: list[UpdateResult] = []
        updates = list(step.updates)
        for start in range(0, len(updates), self._training.batches):
            group = updates[start : start + self._training.batches]
            rows = [pack_rows(examples, self._training) for examples in group]
            if (most := max(map(len, rows))) > self._training.micro_batches * self._training.rows:
                log.warning(
                    f"An update packs into {most} rows, more than any before it, so the program is compiled again."
                )
                self._training = self._with_rows(self._training, most)
            parts = [
                self._labelled(examples, packing, self._training) for examples, packing in zip(group, rows, strict=True)
            ]
            filled = list(itertools.islice(itertools.cycle(parts), self._training.batches))
            optimizer = self._optimizer.describe(step.learning_rate, step.loss_scale * self._loss_scale)
            figures, outputs = self._run(self._training, filled, optimizer)
            self._host.note_updates(len(filled))
            results += [self._anchors(part, output) for part, output in zip(parts, outputs, strict=False)]
            results[-1] = dataclasses.replace(results[-1], counts=_cycles(figures))
            step.progress(sum(map(len, group)))
        return results

    def _labelled(self, examples: Any, rows: Sequence[Row], program: Program) -> Packed:
        part = Packed(examples, rows, program)
        for objective in self._run_spec.objectives:
            part.add_labels(objective, program.runtime.optim.loss_reduction)
        return part

    def _anchors(self, part: Packed, outputs: dict[str, Array]) -> UpdateResult:
        stats = {}
        for objective in self._run_spec.objectives:
            name = objective.name
            counted = part.inputs[f"{name}_weights"] > 0
            loss = float(outputs[f"{name}_losses"][counted].sum(dtype=np.float64))
            if not math.isfinite(loss):
                raise RunError(
                    "The loss is not finite. An IPU cannot skip an update, so the run ends here, with its last "
                    "checkpoint whole. Lower --learning-rate or --loss-scaling."
                )
            predicted = outputs.get(f"{name}_predictions")  # which a regression lacks
            right = [] if predicted is None else (predicted == part.inputs[f"{name}_labels"])[counted]
            stats[name] = objective.stats(loss, int(np.count_nonzero(right)), int(counted.sum()))
        watched = {name: part.logits(name, outputs[name]) for name in self._run_spec.watched}
        return UpdateResult(stats, None, True, watched)

    def infer(self, batch: Batch) -> Logits:
        return next(self.infer_step([batch])).logits

    def infer_step(self, batches: Iterable[Batch]) -> Iterator[InferenceResult]:
        program, real = self._inference, list(batches)
        parts = [Packed(batch.examples, pack_rows(batch.examples, program), program) for batch in real]
        empty = [Packed([], [], program)] * (program.batches - len(parts))
        with self._turn:
            figures, outputs = self._run(program, parts + empty, None)
        timed = figures["latencies"] or [figures["seconds"]] * program.batches
        latencies = np.reshape(timed, (program.batches, -1)).max(1)
        for batch, part, anchors, latency in zip(real, parts, outputs, latencies.tolist(), strict=False):
            logits = {name: part.logits(name, output) for name, output in anchors.items()}
            yield InferenceResult(batch, logits, latency, figures["seconds"] / len(real), _cycles(figures))

    def weights(self) -> Weights:
        self._host.catch_up()
        return self._host.weights

    def has_lost_state(self) -> bool:
        return self._host.has_lost_state

    def optimizer_state(self) -> OptimizerState:
        self._host.catch_up()
        return self._host.state if self.has_lost_state() else self._host.whole_state()

    def restore(self, weights: Weights | None = None, state: OptimizerState | None = None) -> None:
        host = self._host
        host.catch_up()
        host.weights, host.state, self._loaded = weights or host.weights, state or host.state, None

    def close(self) -> None:
        if self._worker:
            self._worker.close()
