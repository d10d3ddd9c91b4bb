"""The real command line on a GPU, against the CPU. tests/kernels has the Triton kernels one by one."""

import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from briskbert.backends.pytorch.session import PyTorchSession, compile_session
from briskbert.backends.session import Step
from briskbert.config.bert_config import Head
from briskbert.data.examples import collate
from briskbert.ops.gpu.flash import FlashOps
from briskbert.ops.plain import Ops
from briskbert.ops.select import agree
from tests.helpers import (
    SHAPE,
    TINY,
    assert_same_logits,
    blueprint_for,
    command_line,
    in_new_process,
    lively_weights,
    random_examples,
    session_for,
    small_config,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TOLERANCES = {"float": 1e-4, "bfloat16": 2e-2, "float16": 2e-2}  # fp16 may skip its first updates


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [
        *((dtype, TINY) for dtype in TOLERANCES),
        ("float", f"{TINY} --optimizer lamb --recompute --micro-batch-tokens 100"),
        ("float", f"{TINY} --optimizer sgd --freeze embeddings"),
        ("bfloat16", f"{TINY} --m-dtype bfloat16 --v-dtype bfloat16 --profile"),
        ("bfloat16", f"{TINY} --task regression --generated-data --attention-heads 1 --hidden-size 160 --no-dropout"),
        ("bfloat16", f"{SHAPE} --task classification --new-vocab-size 600 --batch-size 8 --quantization-aware"),
        ("bfloat16", f"{SHAPE} --task squad --new-vocab-size 600 --batch-size 4"),
        ("bfloat16", f"{SHAPE} --task classification --new-vocab-size 600 --batch-size 8"),
    ],
)
def test_a_gpu_trains_like_the_cpu_with_dropout(cli, dtype, flags):
    command = f"{flags} --training-steps 12 --learning-rate 5e-4"
    on_gpu, on_cpu = cli(f"{command} --device cuda --dtype {dtype}"), cli(f"{command} --device cpu --dtype float")
    assert on_gpu.json("summary.json")["kernels"] == "triton" and "are not used" not in on_gpu.log, on_gpu.log
    np.testing.assert_allclose(on_gpu.losses, on_cpu.losses, rtol=TOLERANCES[dtype])


def test_the_route_without_triton_works():
    assert agree(FlashOps(torch.bfloat16), Ops(), torch.device("cuda"))
    config = small_config(hidden_size=48, dropout_prob=0.1, attn_dropout_prob=0.1)
    session = PyTorchSession(
        blueprint_for(config, lively_weights(config)), FlashOps(torch.bfloat16), torch.device("cuda")
    )
    first, *_, last = session.run(Step([random_examples(config, [9, 30, 14])] * 20, 1e-2))
    assert last.tallies["mlm"].loss < first.tallies["mlm"].loss / 2


@pytest.mark.parametrize("head", [Head.PRETRAINING, Head.SPAN, Head.CLASSIFIER])
@pytest.mark.parametrize("recompute", [False, True], ids=["graphs", "launches"])
def test_the_host_does_not_wait_until_the_update_is_queued(head, recompute):
    config = small_config(head, dropout_prob=0.1, attn_dropout_prob=0.1)
    session = compile_session(
        blueprint_for(
            config,
            lively_weights(config),
            micro_batch_tokens=4000,
            recompute=recompute,
        )
    )
    examples = random_examples(config, [40] * 150)
    session.run(Step([examples], 1e-3))  # which records the graphs
    torch.cuda.set_sync_debug_mode("error")
    try:
        (anchors,) = session.run(Step([examples], 1e-3, upcoming=lambda: torch.cuda.set_sync_debug_mode("default")))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert anchors.applied


@pytest.mark.parametrize("head", [Head.PRETRAINING, Head.SPAN, Head.CLASSIFIER])
def test_recorded_graphs_give_the_logits_of_the_cpu(head):
    config, values = small_config(head), {"inference": True, "low_latency_inference": True}
    weights = lively_weights(config)
    session = compile_session(blueprint_for(config, weights, dtype="FLOAT", **values))
    for seed, lengths in enumerate([[9], [14], [40, 3], [11]]):
        batch = collate(random_examples(config, lengths, seed))
        assert_same_logits(session.infer(batch), session_for(config, weights, inference=True).infer(batch))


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
