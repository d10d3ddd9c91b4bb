"""What runs a model. Nothing here imports PyTorch before a back end that needs it is chosen."""

import logging
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from briskbert.backends.engine import session as engine_session
from briskbert.backends.session import Session
from briskbert.base.errors import InputError, needing_full_install
from briskbert.base.machine import has_gpu_device
from briskbert.base.native import has_engine
from briskbert.data.examples import Arrays
from briskbert.spec.model import ModelSpec
from briskbert.spec.runtime import Runtime

log = logging.getLogger(__name__)

# Each module has `unsupported(spec)`, and is imported only when it may be chosen.
BACKENDS = {
    "pytorch": "briskbert.backends.pytorch.session",
    "popart": "briskbert.backends.popart.session",
    "engine": "briskbert.backends.engine.session",
}


def _wants_popart(runtime: Runtime) -> bool:
    popart = runtime.ipu.popart
    if popart.compile_only:
        return True
    if not (popart.popart_python or os.environ.get("POPLAR_SDK_ENABLED") or find_spec("popart")):
        return False
    return popart.use_ipu_model or bool(import_module(BACKENDS["popart"]).finds_ipus(popart.popart_python))


def _ask_pytorch(question: str) -> Any:
    """Calls a function of pytorch/gpus.py. Importing PyTorch takes a second, which only a GPU is worth."""
    worth_it = "torch" in sys.modules or (has_gpu_device() and find_spec("torch"))
    return getattr(import_module("briskbert.backends.pytorch.gpus"), question)() if worth_it else None


def _runs(backend: str, spec: ModelSpec | None) -> bool:
    return spec is None or import_module(BACKENDS[backend]).unsupported(spec) is None


def choose_backend(runtime: Runtime, spec: ModelSpec | None = None) -> str:
    """`auto` passes over one that cannot run the model."""
    hardware = runtime.hardware
    if hardware.backend != "auto":
        return hardware.backend
    may_use_ipus = hardware.device == "auto" and (runtime.trains or hardware.dtype != "INT8")
    if may_use_ipus and _wants_popart(runtime) and (runtime.ipu.popart.compile_only or _runs("popart", spec)):
        return "popart"
    on_cpu = hardware.device == "cpu" or (hardware.device == "auto" and not _ask_pytorch("has_usable_gpu"))
    quick = runtime.low_latency and on_cpu and hardware.kernels != "reference" and has_engine()
    quick = quick and _runs("engine", spec)
    return "engine" if not runtime.trains and (quick or hardware.dtype == "INT8") else "pytorch"


def checked_backend(runtime: Runtime, spec: ModelSpec) -> str:
    """The back end to use, unless it cannot run this model in this way. It warns if a GPU is left idle."""
    backend, hardware = choose_backend(runtime, spec), runtime.hardware
    if backend == "popart" and hardware.dtype == "INT8":
        raise InputError("--dtype INT8 trains on CPUs alone. Use --dtype FLOAT16 for IPUs, or add --device cpu.")
    if backend == "engine" and runtime.trains:
        raise InputError("--backend engine cannot train. Add --inference, or leave the flag out.")
    with needing_full_install(f"The {backend} back end" if has_engine() else "Without libengine.so, answering"):
        module = import_module(BACKENDS[backend])
    if reason := module.unsupported(spec):
        raise InputError(f"{reason}. Use --backend pytorch.")
    prefers_gpu = hardware.device == "auto" and hardware.dtype != "INT8" and hardware.backend != "engine"
    if prefers_gpu and backend != "popart" and (reason := _ask_pytorch("why_gpu_is_unusable")):
        log.warning(f"{reason} So this runs on the CPU.")
    return backend


def open_session(runtime: Runtime, spec: ModelSpec, weights: Arrays) -> Session:
    """A session that only infers. Any thread may call it, and on a CPU so may a forked process."""
    backend = checked_backend(runtime, spec)
    if backend == "engine":
        return engine_session.open_session(runtime.hardware, spec, weights)
    session: Session = import_module("briskbert.backends.shared").SharedSession(backend, runtime, spec, weights)
    return session
