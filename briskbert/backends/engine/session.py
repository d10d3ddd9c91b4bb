"""A session whose forward pass is one native call."""

import copy
import logging
import mmap
from ctypes import byref, c_int64, c_void_p
from functools import partial

import numpy as np

from briskbert.backends.engine import abi
from briskbert.backends.engine.check import distance_from_portable
from briskbert.backends.engine.model import FOLLOWED, describe
from briskbert.backends.engine.threads import GROUP_THREADS, share
from briskbert.backends.session import Session
from briskbert.base.cores import thread_count, unbind_thread, usable_cores
from briskbert.base.errors import InputError, RunError
from briskbert.base.native import ENGINE, Kernels, Operands, Unavailable, chosen_instruction_set, next_instruction_set
from briskbert.config.declare import Scope
from briskbert.config.sections import DeviceOptions
from briskbert.data.examples import Arrays, Batch, Logits
from briskbert.spec.heads import Rows
from briskbert.spec.model import ModelSpec

log = logging.getLogger(__name__)

_FAULTS = (  # as engine.h numbers them, from 1
    "A sequence is empty. Give each at least one token.",
    "A sequence has {culprit} tokens, but the model has {spec.max_positional_length} positions. Shorten it.",
    "The id {culprit} is outside the vocabulary of {spec.vocab_length} tokens. Use the model's own tokenizer.",
    "The segment {culprit} is not one of the model's {spec.segment_types}. Number segments from 0.",
    "The masked position {culprit} is outside the tokens. Number positions from 0.",
)


def unsupported(spec: ModelSpec) -> str | None:
    field = spec.beyond(FOLLOWED)
    return field and f"The engine does not compute this model's {field}"


def open_session(asked: DeviceOptions, spec: ModelSpec, weights: Arrays) -> Session:
    if asked.device == "cuda" or asked.kernels == "reference":
        conflict = "--device cuda" if asked.device == "cuda" else "--kernels reference"
        wish = "--backend engine" if asked.backend == "engine" else "--dtype INT8"
        raise InputError(f"{wish} answers with native code for CPUs, so it excludes {conflict}. Leave one out.")
    try:
        instruction_set = chosen_instruction_set(asked.kernels)
        kernels = Kernels(ENGINE, abi.STRUCTS, instruction_set)
    except Unavailable as reason:
        raise InputError(f"The engine cannot run: {reason}. --backend pytorch runs without it.") from None
    dtype = _choose_dtype(asked.dtype, kernels, spec)
    for_check, tolerance = partial(EngineSession, dtype=dtype, threads=1), 1e-4 if dtype == "FLOAT" else 0.04
    if instruction_set != "portable" and not distance_from_portable(for_check, instruction_set, spec) < tolerance:
        raise RunError(
            f"The {instruction_set} engine disagrees with the portable one on this CPU, so its answers would be wrong. "
            f"Add --kernels {next_instruction_set(instruction_set)}, and please report this."
        )
    unbind_thread()
    return EngineSession(instruction_set, spec, weights, dtype, thread_count(asked.threads))


def _choose_dtype(asked: str, kernels: Kernels, spec: ModelSpec) -> str:
    fastest = "BFLOAT16" if kernels.has_instruction(Operands.BFLOAT16) else "FLOAT"
    if asked == "AUTO":
        return "INT8" if spec.quantization_aware else fastest
    if asked in ("FLOAT", "INT8", fastest):
        return asked
    log.warning(f"This CPU only emulates {asked}, so the run uses {fastest}, which is faster.")
    return fastest


class EngineSession(Session):
    """Any thread may call `infer`, which releases the GIL, and so may a forked process."""

    scopes = frozenset({Scope.CPU_OR_GPU})

    def __init__(
        self, instruction_set: str, spec: ModelSpec, weights: Arrays, dtype: str, threads: int, extensions: bool = True
    ) -> None:
        """The engine packs its own copy of the weights, and keeps no reference to them."""
        kernels = Kernels(ENGINE, abi.STRUCTS, instruction_set, extensions)
        arena_bytes, pack, self._forward = (kernels.function(*entry) for entry in abi.SIGNATURES.items())
        self._spec, self._threads, self._cores = spec, threads, usable_cores()
        # The engine trusts each tensor's size, so a wrong one must fail here.
        arrays = {
            name: np.require(weights[name], np.float32, ["C", "A"]).reshape(t.shape) for name, t in spec.tensors.items()
        }
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        self._model, size = describe(spec, addresses, dtype, kernels), c_int64()
        arena_bytes(byref(self._model), byref(size))
        self._arena = np.frombuffer(mmap.mmap(-1, size.value, flags=mmap.MAP_PRIVATE), np.uint8)
        pack(byref(self._model), self._arena.ctypes.data, threads, self._cores)
        self._widths = [spec.width_of(output) for output in spec.head.outputs]
        self.description = {
            "backend": "engine",
            "device": "cpu",
            "dtype": dtype,
            "kernels": instruction_set,
            "threads": threads,
        }
        kernel = self._model.layers[0].qkv.kernel.contents
        if kernel.is_supported:
            self.description["extension"] = kernel.name.decode()
        layer_weights = sum(tensor.size for tensor in spec.tensors.values() if tensor.layer == 0)
        self._instructions_per_token = layer_weights // (Operands(kernel.operands).per_word * kernels.lanes)
        self.batches_at_once = max(1, threads // GROUP_THREADS)

    def with_threads(self, threads: int) -> Session:
        narrower = copy.copy(self)
        narrower._threads = min(threads, self._threads)
        return narrower

    def infer(self, batch: Batch) -> Logits:
        spec, sequences = self._spec, len(batch.offsets) - 1
        inputs = [
            np.ascontiguousarray(array, np.int64) for array in (batch.ids, batch.segments, batch.offsets, batch.masked)
        ]
        if len(batch.segments) != len(batch.ids):
            raise InputError(
                f"There are {len(batch.ids)} ids but {len(batch.segments)} segments. Give one for each id."
            )
        counts = {Rows.TOKENS: len(batch.ids), Rows.MASKED: len(batch.masked), Rows.FIRST: sequences}
        outputs = spec.head.outputs
        results = [
            np.empty((counts[o.rows], width), np.float32) for o, width in zip(outputs, self._widths, strict=True)
        ]
        addresses = [array.ctypes.data for array in inputs]
        targets = (c_void_p * len(results))(*(array.ctypes.data for array in results))
        sizes = sequences, len(batch.ids), len(batch.masked)
        sharing = share(inputs[2], self._threads, self._instructions_per_token)
        request = abi.Request(*sizes, self._cores, *sharing, *addresses, targets)
        self._forward(byref(self._model), byref(request))
        if request.fault:
            raise InputError(_FAULTS[request.fault - 1].format(culprit=request.culprit, spec=spec))
        logits: Logits = {}
        for output, result in zip(outputs, results, strict=True):
            logits.update(zip(output.names, result.T if output.columns else [result], strict=True))
        return logits
