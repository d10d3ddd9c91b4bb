"""What runs a model. Each back end compiles a `Session`."""

from importlib import import_module

import torch

from briskbert.backends.session import Blueprint, Session
from briskbert.config.options import Options
from briskbert.ops.library import is_built

# Each module has `compile_session(blueprint)`, and is imported only when it is chosen.
BACKENDS = {
    "pytorch": "briskbert.backends.pytorch.session",
    "engine": "briskbert.backends.engine.session",
}


def choose_backend(options: Options) -> str:
    own = options.hardware
    if own.backend != "auto":
        return own.backend
    on_cpu = own.device == "cpu" or (own.device == "auto" and not torch.cuda.is_available())
    quick = options.run.low_latency_inference and on_cpu and own.kernels != "reference" and is_built()
    return "engine" if not options.trains and (quick or own.dtype == "INT8") else "pytorch"


def compile_session(blueprint: Blueprint) -> Session:
    session: Session = import_module(BACKENDS[choose_backend(blueprint.options)]).compile_session(blueprint)
    return session
