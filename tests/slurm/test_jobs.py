"""The manual's examples under a real SLURM, on two nodes with one task each and with a tiny model."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.helpers import ROOT, SAMPLES, SHAPE, Outcome, wait_for, write

pytestmark = pytest.mark.slurm

MANUAL = (ROOT / "docs/scaling.md").read_text()
SCRIPT = re.search(r"```sh\n(#!/bin/bash.*?)```", MANUAL, re.DOTALL)[1]
SRUN, MPIRUN = (re.search(rf"^{name} .*", MANUAL, re.MULTILINE)[0] for name in ("srun", "mpirun"))
TWO_TASKS = "--nodes=2 --ntasks-per-node=1"
SMALL = f"{SHAPE} --new-vocab-size 600 --sequence-length 48 --batch-size 4 --dtype float --threads 1"
SMALL += " --lr-schedule constant --lr-warmup 0 --learning-rate 3e-3"
RUN = Outcome("", "", Path("run"))


@pytest.fixture(autouse=True)
def users_folder(slurm, scratch_folder, monkeypatch):
    """Its `python` adds the tiny model's flags, and those in the file `steps`."""
    write("corpus/a.txt", (SAMPLES / "corpus/train.txt").read_bytes())
    write("steps", "--training-steps 3")
    Path("bert.py").symlink_to(ROOT / "bert.py")
    write("bin/python", f'#!/bin/sh\nexec {sys.executable} "$@" {SMALL} $(cat steps)\n').chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")
    for name, value in (slurm | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)


def shell(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout.strip()


def submit(script):
    return shell(f"sbatch --parsable --output=job.log {write('job.sh', script)}")


def state_of(job):
    return re.search(r"JobState=(\w+)", shell(f"scontrol show job {job}"))[1]


def assert_completes(job):
    wait_for(lambda: state_of(job) not in ("PENDING", "RUNNING", "COMPLETING"), 200, 0.5)
    assert state_of(job) == "COMPLETED", Path("job.log").read_text()[-3000:]


def typed_into(command, line):
    """What a terminal shows when the line is typed into the shell that the command opens."""
    ours, theirs = pty.openpty()
    command = f"SHELL=/bin/sh setsid --wait --ctty timeout --foreground 150 {command}"
    with subprocess.Popen(command, shell=True, stdin=theirs, stdout=theirs, stderr=theirs):
        os.close(theirs)
        os.write(ours, f"{line}; exit\n".encode())
        shown = b""
        with suppress(OSError):  # once the other end has closed
            while more := os.read(ours, 4096):
                shown += more
    os.close(ours)
    return shown.decode(errors="replace")


def assert_one_job_of_two(cli, log):
    assert Path("run/summary.json").exists() and RUN.json("summary.json")["processes"] == 2, log
    alone = cli(f"--config pretrain_base --input-files corpus/ {SMALL} --batch-size 8 --training-steps 3")
    assert RUN.losses[:3] == pytest.approx(alone.losses, abs=1e-5)


def test_a_batch_job_saves_at_its_time_limit_and_resumes_when_requeued(cli):
    script = re.sub("--nodes=.*", TWO_TASKS, SCRIPT).replace("4:00:00", "2:00").replace("@300", "@45")
    write("steps", "--training-steps 1000000 --steps-per-save 0 --steps-per-log 1000")
    job = submit(script)
    ended = re.compile("Restarts=1|JobState=(FAILED|TIMEOUT|COMPLETED)")
    wait_for(lambda: ended.search(shell(f"scontrol show job {job}")), 200, 0.5)
    stopped = int(Path("run/latest_checkpointed_iteration.txt").read_text())
    write("steps", f"--training-steps {stopped + 2}")
    assert_completes(job)
    log = Path("job.log").read_text()
    assert f"Stopped after step {stopped:,}" in log and f"Resuming after step {stopped:,}" in log
    assert [line["step"] for line in RUN.metrics] == list(range(1, stopped + 3))
    assert_one_job_of_two(cli, log)


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_srun_from_an_interactive_allocation(cli, mpi):
    shown = typed_into(f"salloc {TWO_TASKS}", f'test -n "$SLURM_PTY_PORT" && SLURM_MPI_TYPE={mpi} {SRUN}')
    assert_one_job_of_two(cli, shown)


def test_a_command_typed_into_a_steps_shell_runs_alone():
    shown = typed_into(f"srun {TWO_TASKS} --mpi=pmi2 --pty bash --norc", SRUN.removeprefix("srun "))
    assert "so it runs alone" in shown and RUN.json("summary.json")["processes"] == 1


def test_mpirun_inside_a_job(cli):
    command = re.sub(r"-np \d+", "-np 2" + " --allow-run-as-root" * (os.geteuid() == 0), MPIRUN)
    assert_completes(submit(f"#!/bin/bash\n#SBATCH {TWO_TASKS}\n{re.sub('-x MASTER_ADDR=[^ ]+ ', '', command)}\n"))
    assert_one_job_of_two(cli, Path("job.log").read_text())
