"""How many threads a run takes, and that their number changes only the rounding."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from briskbert.base import machine
from tests.helpers import TINY, command_line, write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu.max": "6400000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_usable_cores_follow_the_affinity_and_the_quota(monkeypatch, files, cores):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(8, 16)), raising=False)
    for name, content in files.items():
        write(f"cgroup/{name}", content)
    assert machine.usable_cores(Path("cgroup")) == cores


def test_64_threads_give_the_losses_of_one(cli):
    command = f"{TINY} --hidden-size 128 --training-steps 3 --learning-rate 3e-3 --dtype float --no-validation"
    try:
        np.testing.assert_allclose(*(cli(f"{command} --threads {n}").losses for n in (1, 64)), atol=1e-5, rtol=0)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.parametrize(("environment", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_openmp_is_told_to_wait_briefly_unless_the_user_has_chosen(environment, spins):
    inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    done = subprocess.run(
        command_line("predict --init-from missing.onnx hello"),
        env=inherited | environment | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
    )
    if "GOMP_SPINCOUNT" not in done.stderr:
        pytest.skip("needs GNU OpenMP")
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {spins}
