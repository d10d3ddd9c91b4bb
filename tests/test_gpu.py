"""The real command line on a GPU, against the CPU. tests/kernels has the Triton kernels one by one."""

import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import briskbert
from briskbert.backends.pytorch.session import PyTorchSession, compile_session
from briskbert.backends.training import Step
from briskbert.data.examples import collate
from briskbert.families import FAMILIES
from briskbert.ops.plain import CudaOps, round_stochastically
from briskbert.spec.heads import CLASSIFIER, EMBEDDER
from tests.helpers import (
    HEADS,
    TINY,
    assert_same_logits,
    command_line,
    in_new_process,
    lively_weights,
    random_examples,
    run_spec_for,
    session_for,
    small_config,
    training_examples,
)
from tests.runs import RUNS, flags_of
from tests.server.running import serving
from tests.server.test_answers import random_inputs
from tests.topics import tickets

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TOLERANCES = {"float": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}
SHORT = "--training-steps 12 --learning-rate 5e-4"
MODELS = dict.fromkeys([*((head, "bert") for head in HEADS), *((CLASSIFIER, family) for family in FAMILIES)])
on_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def assert_trains_like_the_cpu(cli, flags, dtype, on_gpus=""):
    """From compute capability 8.0 with dropout, which only the Triton kernels draw as a CPU does.

    The second thread gives the run a data worker, as a user's run has.
    """
    has_triton = torch.cuda.get_device_capability() >= (8, 0)
    command = f"{flags} {SHORT}" + " --no-dropout" * (not has_triton)
    if dtype == "float16":  # It starts at a scale of 256, so that it skips no update that the CPU makes.
        on_gpus += f" --loss-scaling {2**-8}"
    on_gpu = cli(f"{command} --device cuda --threads 2 --dtype {dtype} {on_gpus}")
    on_cpu = cli(f"{command} --device cpu --dtype float")
    assert on_gpu.json("summary.json")["kernels"] == ("triton" if has_triton else "cuda"), on_gpu.log
    np.testing.assert_allclose(on_gpu.losses, on_cpu.losses, rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype] / 10)
    return on_gpu


@pytest.mark.parametrize("graphs", ["", "--recompute"], ids=["graphs", "launches"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("run", RUNS)
def test_training_each_task_student_and_family(cli, run, dtype, graphs):
    assert_trains_like_the_cpu(cli, f"{flags_of(cli, run)} {graphs}", dtype)


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("float", f"{TINY} --optimizer lamb --recompute --micro-batch-tokens 100"),
        ("float", f"{TINY} --optimizer sgd --freeze embeddings"),
        ("bfloat16", f"{TINY} --m-dtype bfloat16 --v-dtype bfloat16 --profile"),
        ("bfloat16", f"{TINY} --task regression --generated-data --attention-heads 1 --hidden-size 160 --no-dropout"),
        ("bfloat16", f"{TINY} --task classification --quantization-aware"),
    ],
)
def test_training_with_other_options(cli, dtype, flags):
    assert_trains_like_the_cpu(cli, flags, dtype)


@on_two_gpus
@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        ("float", "--batch-size 4 --replication-factor 2"),
        ("bfloat16", "--batch-size 4 --replication-factor 2 --shard-optimizer"),
        ("float", "--pipeline-stages 2"),
    ],
)
def test_nccl(cli, dtype, flags):
    assert assert_trains_like_the_cpu(cli, TINY, dtype, flags).json("summary.json")["processes"] == 2


@on_two_gpus
def test_nccl_gives_its_reason_and_the_job_ends():
    done = subprocess.run(
        command_line(f"{TINY} {SHORT} --replication-factor 2"),
        env=os.environ | {"NCCL_SOCKET_IFNAME": "=none"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 1 and "NCCL" in done.stderr.splitlines()[-1], done.stderr


def test_the_route_without_triton_works():
    config = small_config(hidden_size=48, dropout_prob=0.1, attn_dropout_prob=0.1)
    session = PyTorchSession(
        run_spec_for(config, lively_weights(config)), CudaOps(torch.bfloat16), torch.device("cuda")
    )
    first, *_, last = session.run(Step([random_examples(config, [9, 30, 14])] * 20, 1e-2))
    assert last.stats["mlm"].loss < first.stats["mlm"].loss / 2


@pytest.mark.parametrize("head", HEADS, ids=str)
@pytest.mark.parametrize("recompute", [False, True], ids=["graphs", "launches"])
def test_the_host_does_not_wait_until_the_update_is_queued(head, recompute):
    config = small_config(head, dropout_prob=0.1, attn_dropout_prob=0.1)
    session = compile_session(
        run_spec_for(
            config,
            lively_weights(config),
            micro_batch_tokens=20_000 if head is EMBEDDER else 4000,  # whose update waits if it has several parts
            recompute=recompute,
        )
    )
    examples = training_examples(config, [40] * 150)
    session.run(Step([examples], 1e-3))  # which records the graphs
    torch.cuda.set_sync_debug_mode("error")
    try:
        (result,) = session.run(Step([examples], 1e-3, upcoming=lambda: torch.cuda.set_sync_debug_mode("default")))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.applied


@pytest.mark.parametrize("graphs", [True, False], ids=["graphs", "launches"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("head", "family"), MODELS, ids=str)
def test_inference_gives_the_logits_of_the_cpu(head, family, dtype, graphs):
    """From another thread than the one that recorded the graphs, as in a server."""
    config = small_config(head, FAMILIES[family], hidden_size=48, max_positional_length=300)
    values = {"batch_size": 2, "sequence_length": 300, "mask_tokens": 60}
    weights = lively_weights(config)
    values |= {"inference": True, "low_latency_inference": graphs, "dtype": dtype.upper()}
    session = compile_session(run_spec_for(config, weights, **values))
    plain = session_for(config, weights, inference=True)
    with ThreadPoolExecutor(1) as thread:
        for seed, lengths in enumerate([[9], [14], [300, 3], [11], [300] * 9]):
            batch = collate(random_examples(config, lengths, seed))
            tolerance = 1e-4 if dtype == "float" else 0.15
            assert_same_logits(thread.submit(session.infer, batch).result(), plain.infer(batch), tolerance)


def test_sixteen_bit_moments_round_as_on_the_cpu():
    values = torch.randn(10_001)
    assert round_stochastically(values.cuda(), 2**40 + 5).cpu().equal(round_stochastically(values, 2**40 + 5))


def test_a_killed_run_ends_with_the_bits_of_an_unbroken_one():
    shape = "--num-layers 2 --hidden-size 128 --attention-heads 2 --new-vocab-size 600 --sequence-length 160"
    command = f"{shape} --batch-size 32 --training-steps 150 --steps-per-save 20 --resume --run-dir"
    in_new_process(f"{command} whole")
    with subprocess.Popen(command_line(f"{command} broken"), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not Path("broken/latest_checkpointed_iteration.txt").exists():
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    in_new_process(f"{command} broken")
    assert len({Path(run, "model/model.safetensors").read_bytes() for run in ("whole", "broken")}) == 1


def test_the_server_answers_on_a_gpu_as_on_the_cpu(models):
    on_cpu = briskbert.load(models / "embedding", device="cpu", dtype="float")
    asked = [random_inputs(random.Random(seed), on_cpu, count) for seed, count in enumerate([1, 3, 600] * 8)]
    flags = "--init-from embedding pretraining --device cuda --dtype float"
    with serving(flags, cwd=models) as server, ThreadPoolExecutor(8) as clients:
        assert server("/info")["runs_with"]["device"] == "cuda"
        answers = clients.map(lambda texts: server("/embed", inputs=texts, normalize=False), asked)
        assert server("/answer", model="pretraining", inputs="a [MASK]")[0]["masks"]
        for texts, vectors in zip(asked, answers, strict=True):
            np.testing.assert_allclose(vectors, on_cpu.embed(texts), atol=1e-4)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_folds_and_a_head_from_the_data_score_as_on_the_cpu(topics, dtype):
    tickets("a.csv", 300)
    on_gpu = topics(f"--input-files a.csv --folds 3 --device cuda --dtype {dtype}")
    on_cpu = topics("--input-files a.csv --folds 3 --device cpu")
    assert on_gpu.scores["loss"] == pytest.approx(on_cpu.scores["loss"], abs=0.02)
