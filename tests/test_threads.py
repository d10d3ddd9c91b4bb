"""How many threads a run takes, and that their number changes only the rounding."""

import ctypes.util
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from briskbert.backends.engine import threads
from briskbert.base import cores
from tests.helpers import ROOT, TINY, command_line, write


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/system.slice/a.service", {"system.slice/a.service/cpu.max": "200000 100000"}, 2),
        ("0::/jobs/7", {"jobs/7/cpu.max": "500000 100000", "jobs/cpu.max": "400000 100000"}, 4),
        ("0::/jobs/7", {"jobs/8/cpu.max": "100000 100000"}, 8),
        ("5:cpu,cpuacct:/docker/abc", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("5:cpu,cpuacct:/a\n0::/", {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}, 3),
        ("5:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_usable_cores_follow_the_affinity_and_the_lowest_quota(monkeypatch, membership, files, expected):
    monkeypatch.setattr(cores, "allowed_cpus", lambda: set(range(8, 16)))
    for name, content in files.items():
        write(f"cgroup/{name}", content)
    assert cores.usable_cores(Path("cgroup"), write("membership", f"{membership}\n")) == expected


BOUND = """
import os, subprocess, sys
everywhere = os.sched_getaffinity(0)
import torch
import briskbert
from briskbert.backends.engine import threads
from briskbert.base import cores

assert len(os.sched_getaffinity(0)) == 1 and cores.allowed_cpus() == everywhere
with cores.unbound_children():
    child = "import os, torch; print(len(os.sched_getaffinity(0)))"
    assert int(subprocess.check_output([sys.executable, "-c", child])) == len(everywhere)
os.sched_setaffinity(0, {min(everywhere)})
assert briskbert.load(sys.argv[1]).session.description["threads"] == cores.usable_cores()
assert os.sched_getaffinity(0) == everywhere  # The engine's threads inherit this.
os.sched_setaffinity(0, {max(everywhere)})  # A binding that is the program's own stays.
assert cores.allowed_cpus() == {max(everywhere)}
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or len(cores.allowed_cpus()) < 2, reason="needs Linux and two CPUs")
@pytest.mark.parametrize("binding", [{"OMP_PROC_BIND": "close"}, {"OMP_PLACES": "threads"}], ids=str)
def test_openmps_binding_leaves_every_cpu_usable(pretrained, binding):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    environment = inherited | binding | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", BOUND, pretrained], env=environment, check=True)


def test_64_threads_give_the_losses_of_one(cli):
    command = f"{TINY} --hidden-size 128 --training-steps 3 --learning-rate 3e-3 --dtype float --no-validation"
    try:
        np.testing.assert_allclose(*(cli(f"{command} --threads {n}").losses for n in (1, 64)), atol=1e-5, rtol=0)
    finally:
        torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU OpenMP")
@pytest.mark.parametrize(("environment", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_openmp_is_told_to_wait_briefly_unless_the_user_has_chosen(environment, spins):
    inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    done = subprocess.run(
        command_line("--config pretrain_tiny --training-steps 1"),
        env=inherited | environment | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", done.stderr)) == {spins}


BASE_INT8 = 7_077_888 // (4 * 16)  # the vector instructions for one token in a layer of BERT-base, with AVX-512


@pytest.mark.parametrize(
    ("lengths", "instructions", "expected"),
    [
        ([8], BASE_INT8 // 36, (2, 1, 1)),  # a tiny model
        ([8], BASE_INT8, (13, 1, 1)),
        ([384], BASE_INT8, (32, 1, 1)),
        ([20] * 256, BASE_INT8, (32, 8, 8)),
        ([20] * 256, BASE_INT8 // 36, (32, 8, 8)),
        ([128] * 256, BASE_INT8, (32, 8, 32)),
        ([8000, *[10] * 99], BASE_INT8, (32, 1, 2)),  # All threads work on the long one.
    ],
)
def test_how_32_threads_share_a_request(lengths, instructions, expected):
    assert threads.share(np.cumsum([0, *lengths]), 32, instructions) == expected


def test_predict_gives_the_same_bytes_on_any_number_of_threads(cli, fine_tuned):
    texts = write("texts.txt", "".join(f"the river {'is wide and ' * (n % 9)}long\n" for n in range(300)))
    command = f"predict --init-from {fine_tuned['classification']} --input-files {texts} --dtype int8"
    assert len({cli(f"{command} --threads {count}").out for count in (1, 3, 32)}) == 1


@pytest.mark.parametrize(("value", "expected"), [("3", 3), (" 3,2", 3), ("99999", 4095), ("", 7), ("0", 7)])
def test_omp_num_threads_is_read_as_openmp_reads_it(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert (cores.thread_count(None, 7), cores.thread_count(2, 7)) == (expected, 2)


@pytest.mark.slow
def test_the_kernels_follow_pytorch_into_a_preloaded_openmp():
    """LLVM's runtime is also the one that PyTorch has on macOS."""
    runtime = ctypes.util.find_library("omp") or pytest.skip("needs LLVM's OpenMP, as in the package libomp5")
    tests = "own_threads or (number_of_threads and portable)"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels", "-k", tests]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"LD_PRELOAD": runtime}, check=True)
