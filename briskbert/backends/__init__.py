"""What runs a model. Each back end compiles a `Session`."""

import os
from importlib import import_module
from importlib.util import find_spec

import torch

from briskbert.backends.session import Blueprint, Session
from briskbert.config.options import Options
from briskbert.ops.library import is_built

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
    on_cpu = own.device == "cpu" or (own.device == "auto" and not torch.cuda.is_available())
    quick = options.run.low_latency_inference and on_cpu and own.kernels != "reference" and is_built()
    return "engine" if not options.trains and (quick or own.dtype == "INT8") else "pytorch"


def compile_session(blueprint: Blueprint) -> Session:
    session: Session = import_module(BACKENDS[choose_backend(blueprint.options)]).compile_session(blueprint)
    return session
