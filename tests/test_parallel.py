"""Several processes give what one gives."""

import dataclasses
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import distributed

from briskbert.backends.pytorch.passes import Passes
from briskbert.ops.plain import Ops
from briskbert.parallel import world
from briskbert.parallel.group import Group
from tests.helpers import (
    ROOT,
    SAMPLES,
    SHAPE,
    Outcome,
    command_line,
    free_port,
    lively_weights,
    random_examples,
    run_spec_for,
    small_config,
    write,
)

# 17 examples in updates of 8: the last has one example, which leaves a process with none.
TEXT = f"{SHAPE} --new-vocab-size 600 --sequence-length 48 --max-examples 17 --epochs 2 --learning-rate 3e-3"
TEXT += " --dtype float"  # the tolerances are those of fp32
ONE, TWO = f"{TEXT} --batch-size 8", f"{TEXT} --batch-size 4 --replication-factor 2"
RESUMABLE = "--steps-per-save 2 --keep-checkpoints 0 --resume"


def assert_same_run(ours, theirs):
    for name in ("step", "samples", "tokens"):
        assert [line[name] for line in ours.metrics] == [line[name] for line in theirs.metrics]
    np.testing.assert_allclose(ours.losses, theirs.losses, atol=1e-5, rtol=0)
    np.testing.assert_allclose(*([line["grad_norm"] for line in run.metrics] for run in (ours, theirs)), rtol=1e-4)
    assert {k: v for k, v in ours.scores.items() if not isinstance(v, dict | list)} == pytest.approx(
        {k: v for k, v in theirs.scores.items() if not isinstance(v, dict | list)}, rel=1e-4
    )
    weights, wanted = (safetensors.numpy.load(run.weights) for run in (ours, theirs))
    assert weights.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(weights[name], wanted[name], atol=1e-4, err_msg=name)


def cut_back(run, folder, last_step):
    """A copy of a run as it stood after that step's save."""
    shutil.copytree(run.folder, folder, ignore=shutil.ignore_patterns("model", "summary.json"))
    for checkpoint in (run.folder.parent / folder / "checkpoints").iterdir():
        if int(checkpoint.name.removeprefix("step-")) > last_step:
            shutil.rmtree(checkpoint)


@pytest.mark.slow
def test_sharded_replicas_match_one_process_and_each_resumes_the_other(cli):
    sharded = f"{TWO} --shard-optimizer --micro-batch-tokens 100"
    one, two = cli(f"{ONE} {RESUMABLE}"), cli(f"{sharded} {RESUMABLE} --profile")
    assert two.json("summary.json")["processes"] == 2 and two.json("summary.json")["profile"]["seconds"]["exchange"] > 0
    assert two.log.count("Iteration") == 6 and "No effect" not in two.log
    assert_same_run(two, one)
    for source, command in (one, sharded), (two, ONE):
        cut_back(source, folder := f"{source.folder}-cut", 2)
        resumed = cli(f"{command} {RESUMABLE} --run-dir {folder}")
        assert "Resuming after step 2" in resumed.log
        assert_same_run(resumed, one)


@pytest.mark.slow
def test_two_stages_of_two_sharded_replicas_match_one_process(cli):
    lamb = "--optimizer lamb --micro-batch-tokens 48"
    one, four = cli(f"{ONE} {lamb}"), cli(f"{TWO} {lamb} --pipeline-stages 2 --shard-optimizer --recompute")
    assert four.json("summary.json")["processes"] == 4
    assert_same_run(four, one)


@pytest.mark.slow
def test_a_pipeline_whose_first_stage_is_frozen_answers_questions_like_one_process(cli, pretrained):
    command = f"--task squad --init-from {pretrained} --sequence-length 64 --max-examples 9 --batch-size 20 --epochs 2"
    command += " --learning-rate 1e-3 --freeze embeddings layers.0 --steps-per-validation 1 --micro-batch-tokens 64"
    command += " --dtype float"
    one, two = cli(command), cli(f"{command} --pipeline-stages 2")
    assert_same_run(two, one)
    assert two.json("predictions.json") == one.json("predictions.json")


@pytest.mark.slow
def test_five_examples_over_two_processes_score_four_in_five(cli, pretrained):
    texts = ["good good", "bad", "good", "bad bad bad", "good good good"]
    rows = [f"{text},{text.split()[0]}" for text in texts]
    write("train.csv", "\n".join(["text,label", *rows * 3]))
    write("dev.csv", "\n".join(["text,label", "good good,bad", *rows[1:]]))
    command = f"--task classification --init-from {pretrained} --input-files train.csv --validation-files dev.csv"
    command += " --training-steps 40 --learning-rate 5e-3 --dtype float"
    one, two = cli(f"{command} --batch-size 2"), cli(f"{command} --batch-size 1 --replication-factor 2")
    assert (two.scores["examples"], two.scores["accuracy"]) == (5, 0.8)
    assert list(two.json("predictions.json").items()) == [(str(row), t.split()[0]) for row, t in enumerate(texts)]
    ours, theirs = ([line["window_auc"] for line in run.metrics[4:9]] for run in (two, one))
    assert ours == pytest.approx(theirs)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_the_same_command_joins_a_launchers_job(cli, launcher, tmp_path):
    python, *arguments = command_line(f"{TEXT} --batch-size 4 --run-dir launched --cache-dir fresh")
    if launcher == "torchrun":
        start = [python, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    elif shutil.which("mpirun"):
        start = ["mpirun", "-np", "2", "--oversubscribe", *["--allow-run-as-root"] * (os.geteuid() == 0), python]
    else:
        pytest.skip("needs Open MPI's mpirun")
    done = subprocess.run([*start, *arguments], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Iteration") == 6 and len(list(tmp_path.glob("logs/*"))) == 1
    assert_same_run(Outcome("", done.stderr, tmp_path / "launched"), cli(ONE))


def on_two_machines(tmp_path, *commands):
    """As srun starts them, each with a folder and a cache of its own."""
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": str(free_port())}
    job["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # without a name server, PyTorch warns that it cannot name its peer
    processes = []
    for rank, command in enumerate(commands):
        (folder := tmp_path / f"machine{rank}").mkdir(exist_ok=True)
        own = os.environ | job | {"SLURM_PROCID": str(rank), "LOCAL_RANK": "0"}
        arguments = command_line(f"{command} --run-dir run --cache-dir cache")
        processes.append(subprocess.Popen(arguments, cwd=folder, env=own, stderr=subprocess.PIPE, text=True))
    return [(process.communicate(timeout=120)[1], process.returncode) for process in processes]


@pytest.mark.slow
def test_a_machine_that_cannot_see_the_run_folder_is_sent_the_checkpoint(cli, tmp_path):
    one = cli(f"{ONE} {RESUMABLE}")
    cut_back(one, "machine0/run", 4)
    (log, status), silent = on_two_machines(tmp_path, *[f"{TWO} {RESUMABLE}"] * 2)
    assert status == 0 and silent == ("", 0) and "Resuming after step 4" in log
    assert [path.name for path in (tmp_path / "machine1").iterdir()] == ["cache"]
    assert_same_run(Outcome("", log, tmp_path / "machine0/run"), one)


@pytest.mark.slow
def test_machines_with_different_data_are_refused_in_one_message(tmp_path):
    commands = (f"{TWO} --input-files {SAMPLES}/corpus/{name}.txt" for name in ("train", "validation"))
    (log, status), silent = on_two_machines(tmp_path, *commands)
    assert status == 2 and silent == ("", 2)
    assert "process 1: " in log.splitlines()[-1] and "the same options and files" in log.splitlines()[-1]


@pytest.mark.slow
def test_bad_input_gets_one_message_from_several_processes(cli):
    cli.refuses(f"{ONE} --pipeline-stages 2 --num-layers 1", "--pipeline-stages 2", "only 1 layers")


def test_recomputing_changes_no_bit(cli):
    phased = cli(f"{ONE} --execution-mode phased")
    assert cli(ONE).weights == cli(f"{ONE} --recompute").weights == phased.weights and "No effect" not in phased.log


def test_shares_cover_every_item_once_and_evenly():
    for count, size in np.random.default_rng(0).integers(1, 40, (200, 2)).tolist():
        shares = [range(count)[Group(index, size).share(count)] for index in range(size)]
        assert [item for share in shares for item in share] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1 and len(shares[0])


FAULTY = """
import os, sys, time
import torch.distributed
from briskbert.backends.pytorch.session import PyTorchSession
from briskbert.cli import main

def run(session, step):
    if session.world.everyone.index != int(os.environ["FAULTY"]):
        time.sleep(600)  # as in one of NCCL's collectives, which do not notice that a peer has gone
    raise torch.distributed.DistBackendError("NCCL error in: NCCLUtils.cpp\\nLast error:\\nNo space left in /dev/shm")

PyTorchSession.run = run
torch.distributed.destroy_process_group = lambda: time.sleep(600)  # NCCL's waits for the peers
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.parametrize("launched", [False, True], ids=["our own", "srun's"])
def test_an_error_in_one_process_is_printed_with_its_reason_and_ends_the_job(launched, faulty):
    command = [sys.executable, write("faulty.py", FAULTY), *f"{TWO} --run-dir run".split()]
    job = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared = os.environ | {"FAULTY": str(faulty), "PYTHONPATH": str(ROOT)}
    environments = [shared | job | {"SLURM_PROCID": rank} for rank in "01"] if launched else [shared]
    processes = [subprocess.Popen(command, env=own, stderr=subprocess.PIPE, text=True) for own in environments]
    try:
        logs = [process.communicate(timeout=90)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode == 1 for process in processes) and "Traceback" not in "".join(logs), logs
    last = logs[faulty * launched].splitlines()[-1]
    assert "No space left in /dev/shm" in last and "NCCL_DEBUG=WARN" in last


def test_every_gradient_that_ddp_lays_out_starts_on_16_bytes():
    world._Membership.close()  # which an earlier job of this process may have left
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        config = small_config(ff_size=52)
        run_spec = run_spec_for(config, lively_weights(config))
        replicas = world.World(replicas=Group(0, 2, distributed.group.WORLD))
        passes = Passes(dataclasses.replace(run_spec, world=replicas), Ops(), torch.device("cpu"), 100)
        passes.accumulate(random_examples(config, [9]))
        misaligned = [name for name, weight in passes.trained.items() if weight.grad.data_ptr() % 16]
        del passes, replicas  # before their group, as in a run: DDP can hang if it is the last to hold one
        assert misaligned == []
    finally:
        distributed.destroy_process_group()
