"""What runs a model. Each back end compiles a `Session`."""

from importlib import import_module

from briskbert.backends.session import Blueprint, Session

# Each module has `compile_session(blueprint)`, and is imported only when it is chosen.
BACKENDS = {
    "pytorch": "briskbert.backends.pytorch.session",
}


def compile_session(blueprint: Blueprint) -> Session:
    name = blueprint.options.hardware.backend
    session: Session = import_module(BACKENDS["pytorch" if name == "auto" else name]).compile_session(blueprint)
    return session
