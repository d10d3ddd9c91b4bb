"""These tests run against the stand-in, or with `make test-ipu` against the real SDK."""

import json
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT

PYTHON = os.environ.get("POPART_PYTHON", sys.executable)
REAL = bool(os.environ.get("POPART_IS_REAL"))
ON_IPU = f"--backend popart --popart-python {PYTHON}"
stand_in_only = pytest.mark.skipif(REAL, reason="drives the stand-in itself")


@pytest.fixture(autouse=True)
def sdk(monkeypatch, tmp_path):
    """Gives the options of each session that the stand-in has compiled."""
    if not REAL:
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "stand_in"))
        monkeypatch.setenv("STAND_IN_RECORD", str(tmp_path / "sessions.jsonl"))
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    return lambda: [json.loads(line) for line in Path(tmp_path / "sessions.jsonl").read_text().splitlines()]
