"""A session whose forward pass is one native call."""

import logging

import numpy as np

from briskbert.backends.engine.packing import PackedModel
from briskbert.backends.session import RunSpec, Session
from briskbert.base.errors import InputError
from briskbert.base.machine import thread_count
from briskbert.config.bert_config import BertConfig, Head
from briskbert.config.declare import Scope
from briskbert.data.examples import Batch, Example, collate
from briskbert.model.weights import Weights, initial_weights
from briskbert.ops import abi
from briskbert.ops.library import Library, Unavailable, cpu_features, instruction_sets
from briskbert.tasks.task import Logits

log = logging.getLogger(__name__)

_EXTENSIONS = {"BFLOAT16": "bf16", "INT8": "vnni"}  # of AVX-512
_FAULTS = (  # as engine.cpp numbers them, from 1
    "A sequence is empty. Give each at least one token.",
    "A sequence has {culprit} tokens, but the position table has {config.max_positional_length} rows. Shorten it.",
    "The id {culprit} is outside the vocabulary of {config.vocab_length} tokens. Use the model's own tokenizer.",
    "The segment {culprit} is not one of the model's {config.segment_types}. Number segments from 0.",
    "The masked position {culprit} is outside the tokens. Number positions from 0.",
)


def compile_session(run_spec: RunSpec) -> Session:
    options = run_spec.options.hardware
    if run_spec.trained:
        raise InputError("--backend engine cannot train. Add --inference, or leave the flag out.")
    if options.device == "cuda" or options.kernels == "reference":
        raise InputError("The engine is native code for CPUs. Leave out --device cuda and --kernels reference.")
    try:
        choices = instruction_sets() if options.kernels == "auto" else [options.kernels, "portable"]
        candidates = [Library(name) for name in choices]
    except Unavailable as reason:
        raise InputError(f"The engine cannot run: {reason}. --backend pytorch runs without it.") from None
    for kernels in candidates:
        dtype = _choose_dtype(options.dtype, kernels, run_spec.config)
        if kernels.instruction_set == "portable" or _agrees_with_portable(kernels, dtype):
            break
        log.warning(
            f"The {kernels.instruction_set} engine disagrees with the portable one on this CPU, so it is not used."
        )
    return EngineSession(kernels, run_spec.config, run_spec.weights, dtype, thread_count(options.threads))


def _has_hardware_dot(kernels: Library, dtype: str) -> bool:
    return kernels.instruction_set == "avx512" and _EXTENSIONS.get(dtype) in cpu_features()


def _choose_dtype(asked: str, kernels: Library, config: BertConfig) -> str:
    fastest = "BFLOAT16" if _has_hardware_dot(kernels, "BFLOAT16") else "FLOAT"
    if asked == "AUTO":
        return "INT8" if config.quantization_aware else fastest
    if asked in ("FLOAT", "INT8", fastest):
        return asked
    log.warning(f"This CPU only emulates {asked}, so the run uses {fastest}, which is faster.")
    return fastest


def _agrees_with_portable(kernels: Library, dtype: str) -> bool:
    config = BertConfig(
        Head.NONE,
        vocab_length=19,
        hidden_size=38,
        ff_size=70,
        num_layers=1,
        attention_heads=2,
        max_positional_length=19,
    )
    weights = {
        name: 10 * tensor if tensor.dim() == 2 else tensor for name, tensor in initial_weights(config, 0).items()
    }
    batch = collate([Example(np.arange(19), np.arange(19) % 2)])
    one, other = (
        EngineSession(candidate, config, weights, dtype, 1).infer(batch)["hidden"]
        for candidate in (kernels, Library("portable"))
    )
    return bool(np.abs(one - other).max() < (1e-4 if dtype == "FLOAT" else 0.1))


class EngineSession(Session):
    scopes = frozenset({Scope.CPU_OR_GPU})

    def __init__(
        self, kernels: Library, config: BertConfig, weights: Weights, dtype: str, threads: int, extensions: bool = True
    ) -> None:
        hardware_dot = extensions and _has_hardware_dot(kernels, dtype)
        self._kernels, self._config, self._threads = kernels, config, threads
        self._model = PackedModel(kernels, config, weights, dtype, hardware_dot)
        self.description = {
            "backend": "engine",
            "device": "cpu",
            "dtype": dtype,
            "kernels": kernels.instruction_set,
            "threads": threads,
        }
        if hardware_dot:
            self.description["extension"] = _EXTENSIONS[dtype]

    def infer(self, batch: Batch) -> Logits:
        config, sequences = self._config, len(batch.offsets) - 1
        inputs = [
            np.ascontiguousarray(array, np.int64) for array in (batch.ids, batch.segments, batch.offsets, batch.masked)
        ]
        if len(batch.segments) != len(batch.ids):
            raise InputError(
                f"There are {len(batch.ids)} ids but {len(batch.segments)} segments. Give one for each id."
            )
        words = pooled = hidden = None
        if config.predicts_words:
            words = np.empty((len(batch.masked), config.vocab_length), np.float32)
        if config.pools:
            pooled = np.empty((sequences, len(config.labels) or 2), np.float32)
        if config.head in (Head.SPAN, Head.NONE):
            hidden = np.empty((len(batch.ids), 2 if config.head == Head.SPAN else config.hidden_size), np.float32)
        addresses = [None if array is None else array.ctypes.data for array in (*inputs, words, pooled, hidden)]
        request = abi.Request(sequences, len(batch.ids), len(batch.masked), self._threads, *addresses)
        self._kernels.engine_forward(self._model.structure, request)
        if request.fault:
            raise InputError(_FAULTS[request.fault - 1].format(culprit=request.culprit, config=config))
        if hidden is not None and config.head == Head.SPAN:
            return {"start": hidden[:, 0], "end": hidden[:, 1]}
        logits = {"mlm": words, "nsp" if config.predicts_words else "label": pooled, "hidden": hidden}
        return {name: array for name, array in logits.items() if array is not None}
