"""What runs a model. Each back end compiles a `Session`."""

import logging
import os
from importlib import import_module
from importlib.util import find_spec

from briskbert.backends.gpus import has_usable_gpu, why_gpu_is_unusable
from briskbert.backends.session import Blueprint, Session
from briskbert.config.options import Options
from briskbert.ops.library import is_built

log = logging.getLogger(__name__)

# Each module has `compile_session(blueprint)`, and is imported only when it is chosen.
BACKENDS = {
    "pytorch": "briskbert.backends.pytorch.session",
    "popart": "briskbert.backends.popart.session",
    "engine": "briskbert.backends.engine.session",
}


def _wants_popart(options: Options) -> bool:
    own = options.popart
    if own.compile_only:
        return True
    if not (own.popart_python or os.environ.get("POPLAR_SDK_ENABLED") or find_spec("popart")):
        return False
    return own.use_ipu_model or bool(import_module(BACKENDS["popart"]).finds_ipus(own.popart_python))


def choose_backend(options: Options) -> str:
    own = options.hardware
    if own.backend != "auto":
        return own.backend
    if own.device == "auto" and own.dtype != "INT8" and _wants_popart(options):
        return "popart"
    on_cpu = own.device == "cpu" or (own.device == "auto" and not has_usable_gpu())
    quick = options.run.low_latency_inference and on_cpu and own.kernels != "reference" and is_built()
    return "engine" if not options.trains and (quick or own.dtype == "INT8") else "pytorch"


def compile_session(blueprint: Blueprint) -> Session:
    backend, own = choose_backend(blueprint.options), blueprint.options.hardware
    prefers_gpu = own.device == "auto" and own.dtype != "INT8" and own.backend != "engine" and backend != "popart"
    if prefers_gpu and (reason := why_gpu_is_unusable()):
        log.warning(f"{reason} So this runs on the CPU.")
    session: Session = import_module(BACKENDS[backend]).compile_session(blueprint)
    return session
