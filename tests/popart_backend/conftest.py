"""These tests run against the stand-in, or with `make test-ipu` against the real SDK."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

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


def assert_same_run(ours, theirs):
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-4, abs=1e-5)
    weights = [load_file(run.folder / "model/model.safetensors") for run in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=1e-4, atol=2e-5)


def command_for(pretrained, flags):
    # A larger epsilon, so that Adam does not blow up the rounding noise of gradients that are truly 0.
    shared = "--sequence-length 48 --no-dropout --dtype float --adam-eps 1e-4 --head-start random --calibrate false"
    return f"--init-from {pretrained} {shared} {flags}"


def assert_like_pytorch(cli, command):
    """Gives the run on the IPU."""
    ours = cli(f"{command} {ON_IPU}")
    assert_same_run(ours, cli(f"{command} --backend pytorch"))
    return ours
