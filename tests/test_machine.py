"""What a run learns of its machine. tests/test_threads.py has the cores."""

import os
import subprocess
import venv
from pathlib import Path

import pytest

from briskbert.base.machine import memory_gb
from briskbert.base.native import instruction_sets
from tests.helpers import ROOT, TINY, write

HALF, QUARTER, NO_LIMIT = str(2**29), str(2**28), "9223372036854771712"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": HALF}, 0.5),
        ("0::/", {"memory.max": "max"}, None),
        (
            "0::/jobs/7/step",
            {"jobs/7/step/memory.max": "max", "jobs/7/memory.max": QUARTER, "jobs/memory.max": HALF},
            0.25,
        ),
        ("0::/jobs/7", {"jobs/8/memory.max": HALF}, None),
        ("5:cpu,cpuacct:/a\n4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": HALF}, 0.5),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": QUARTER}, 0.25),
        ("4:memory:/", {"memory/memory.limit_in_bytes": NO_LIMIT}, None),
    ],
)
def test_the_memory_follows_the_lowest_limit_above_the_process(membership, files, limit):
    for name, content in files.items():
        write(f"cgroup/{name}", f"{content}\n")
    whole = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    assert memory_gb(Path("cgroup"), write("membership", f"{membership}\n")) == (limit or whole)


def test_the_variable_that_holds_pytorch_to_an_instruction_set_holds_our_kernels_too(cli, monkeypatch):
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    summary = cli(f"{TINY} --training-steps 1 --no-validation").json("summary.json")
    assert (summary["kernels"], summary["dtype"]) == ("portable", "FLOAT")


def test_after_make_install_the_package_is_imported_from_any_folder(tmp_path):
    """The requirements count as installed and the kernels as built, so nothing is fetched or compiled."""
    venv.create("environment", symlinks=True)
    write("environment/requirements.installed", "")
    subprocess.run(["make", "-C", ROOT, "install", f"VENV={tmp_path}/environment", "NATIVE=true"], check=True)
    program = "import briskbert; print(briskbert.__file__)"
    found = subprocess.check_output(["environment/bin/python", "-I", "-c", program], text=True)
    assert Path(found.strip()).resolve() == ROOT / "briskbert/__init__.py"


@pytest.mark.parametrize(
    ("flags", "hints"),
    [
        ("--hidden-size 768", True),
        ("--hidden-size 768 --low-latency-inference", True),
        ("--hidden-size 120", False),
        ("--hidden-size 768 --dtype int8", False),
        ("--hidden-size 768 --quantization-aware", False),
        ("--hidden-size 768 --kernels portable", False),
    ],
)
@pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs AVX2")
def test_a_float_run_is_told_once_where_int8_is_much_quicker(cli, flags, hints):
    small = "--generated-data --num-layers 1 --ff-size 64 --vocab-length 200 --sequence-length 16 --batch-size 2"
    run = cli(f"{small} --training-steps 2 --no-model-save --no-validation --kernels avx2 --dtype float {flags}")
    assert run.log.count("--dtype int8 should be at least 1.5 times as fast") == hints


@pytest.mark.skipif("avx2" not in instruction_sets(), reason="needs AVX2")
def test_predict_says_what_it_runs_on_for_files_or_when_asked(cli):
    wide = f"{TINY} --hidden-size 384 --num-layers 1 --ff-size 64 --training-steps 1 --no-validation --dtype float"
    command = f"predict --init-from {cli(wide).folder} --kernels avx2"
    for source, told in (
        (f"--input-files {write('texts.txt', 'the [MASK] is wide')}", 1),
        ("--log-level info 'the [MASK]'", 1),
        ("'the [MASK]'", 0),
    ):
        log = cli(f"{command} {source}").log
        assert (log.count("kernels avx2, threads"), log.count("--dtype int8 should be")) == (told, told)


def test_kernels_that_cannot_run_are_refused_at_once_with_the_cause(cli, pretrained, monkeypatch):
    monkeypatch.delenv("ATEN_CPU_CAPABILITY", raising=False)
    foreign, predict = "avx2" if "neon" in instruction_sets() else "neon", f"predict --init-from {pretrained} [MASK]"
    for command in TINY, predict, f"{predict} --backend pytorch":
        log = cli(f"{command} --kernels {foreign}", status=2).log
        assert log.startswith(f"briskbert: error: --kernels {foreign}: this CPU lacks them. Leave the flag out")
    cli.refuses(f"{predict} --dtype int8 --kernels reference", "--dtype INT8", "excludes --kernels reference")
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    cli.refuses(f"{predict} --kernels avx2", "ATEN_CPU_CAPABILITY", "choose from portable.")
