#!/usr/bin/env python3
"""briskbert's entry script in a checkout. `python bert.py --help` lists the options."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def _use_project_environment() -> None:
    """Continue under the `.venv` that `make` created, when this Python lacks the dependencies."""
    if all(find_spec(name) for name in ("torch", "tokenizers", "sentencex", "yaml")):
        return
    environment = Path(__file__).resolve().parent / ".venv"
    python = environment / "bin" / "python"
    if python.exists() and Path(sys.prefix).resolve() != environment.resolve():
        os.execv(python, [str(python), *sys.argv])
    if not {"-h", "--help", "--version"} & set(sys.argv):
        sys.exit("briskbert's dependencies are not installed. Run `make install` first.")


if __name__ == "__main__":
    _use_project_environment()
    from briskbert.cli import main

    sys.exit(main())
