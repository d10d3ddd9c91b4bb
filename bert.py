#!/usr/bin/env python3
"""briskbert's entry script in a checkout. `python bert.py --help` lists the options."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _use_project_environment() -> None:
    """Continue under the `.venv` that `make` created, when this Python lacks the dependencies."""
    if all(find_spec(name) for name in ("torch", "tokenizers", "sentencex", "yaml", "chardet", "xopen", "sklearn")):
        return
    environment = Path(__file__).resolve().parent / ".venv"
    python = environment / "bin" / "python"
    if python.exists() and Path(sys.prefix).resolve() != environment.resolve():
        os.execv(python, [str(python), *sys.argv])
    if not {"-h", "--help", "--version"} & set(sys.argv):
        sys.exit("briskbert's dependencies are not installed. Run `make install` first.")


def __getattr__(name: str) -> Any:
    """The 2020 names, such as `bert.main(args)`."""
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("bert_app"), name)


if __name__ == "__main__":
    _use_project_environment()
    sys.exit(import_module("briskbert.cli").main())
