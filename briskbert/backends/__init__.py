"""What runs a model. Each back end compiles a `Session`."""

import logging
import os
from importlib import import_module
from importlib.util import find_spec

from briskbert.backends.gpus import has_usable_gpu, why_gpu_is_unusable
from briskbert.backends.session import RunSpec, Session
from briskbert.config.options import Options
from briskbert.ops.library import is_built

log = logging.getLogger(__name__)

# Each module has `compile_session(run_spec)`, and is imported only when it is chosen.
BACKENDS = {
    "pytorch": "briskbert.backends.pytorch.session",
    "popart": "briskbert.backends.popart.session",
    "engine": "briskbert.backends.engine.session",
}


def _wants_popart(options: Options) -> bool:
    popart = options.popart
    if popart.compile_only:
        return True
    if not (popart.popart_python or os.environ.get("POPLAR_SDK_ENABLED") or find_spec("popart")):
        return False
    return popart.use_ipu_model or bool(import_module(BACKENDS["popart"]).finds_ipus(popart.popart_python))


def choose_backend(options: Options) -> str:
    hardware = options.hardware
    if hardware.backend != "auto":
        return hardware.backend
    if hardware.device == "auto" and hardware.dtype != "INT8" and _wants_popart(options):
        return "popart"
    on_cpu = hardware.device == "cpu" or (hardware.device == "auto" and not has_usable_gpu())
    quick = options.run.low_latency_inference and on_cpu and hardware.kernels != "reference" and is_built()
    return "engine" if not options.trains and (quick or hardware.dtype == "INT8") else "pytorch"


def compile_session(run_spec: RunSpec) -> Session:
    backend, hardware = choose_backend(run_spec.options), run_spec.options.hardware
    prefers_gpu = (
        hardware.device == "auto" and hardware.dtype != "INT8" and hardware.backend != "engine" and backend != "popart"
    )
    if prefers_gpu and (reason := why_gpu_is_unusable()):
        log.warning(f"{reason} So this runs on the CPU.")
    session: Session = import_module(BACKENDS[backend]).compile_session(run_spec)
    return session
