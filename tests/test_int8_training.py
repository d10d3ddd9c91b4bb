"""Whole models and runs under --dtype int8. tests/kernels/test_products.py has the products."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import briskbert
from briskbert.families import FAMILIES
from briskbert.model.weights import initial_weights
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, MASKED_LM
from tests.helpers import (
    FINE_TUNING_TASKS,
    HEADS,
    KERNELS,
    SHAPE,
    TINY,
    command_line,
    gradients,
    in_new_process,
    in_transformers,
    small_config,
    training_examples,
    wait_for,
)

INT8 = f"{TINY} --dtype int8 --learning-rate 3e-3"


def distance(one, other):
    """Relative, over the whole gradient."""
    one, other = (torch.cat([each[name].flatten() for name in sorted(each)]) for each in (one, other))
    return float((one - other).norm() / other.norm())


def model_and_examples(head=MASKED_LM, family="bert"):
    config = small_config(head, FAMILIES[family], hidden_size=96, ff_size=200, dropout_prob=0.1, attn_dropout_prob=0.1)
    weights = {name: 3 * tensor if tensor.dim() == 2 else tensor for name, tensor in initial_weights(config, 0).items()}
    return config, weights, training_examples(config, [40, 3, 17, 33, 1, 25] * 3)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("head", HEADS, ids=str)
def test_the_gradient_is_close_to_floats(head, kernels):
    case = model_and_examples(head)
    exact, rounded, in_bf16 = (
        gradients(*case, kernels, dtype)[1] for dtype in (torch.float32, torch.int8, torch.bfloat16)
    )
    most = 0.07 if head is EMBEDDER else 0.05  # Its loss magnifies small differences between cosines.
    assert distance(in_bf16, exact) < distance(rounded, exact) < most


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    case = model_and_examples(CLASSIFIER, family)
    assert 0 < distance(*(gradients(*case, "auto", dtype)[1] for dtype in (torch.int8, torch.float32))) < 0.1


@pytest.mark.parametrize("kernels", KERNELS[1:])
def test_the_cut_keeps_the_loss_and_moves_the_gradient_by_under_three_percent(kernels):
    case = model_and_examples()
    (whole, one), (cut, other) = (gradients(*case, kernels, torch.int8, micro_batch_tokens=n) for n in (4096, 40))
    assert cut.stats["mlm"].loss == pytest.approx(whole.stats["mlm"].loss, rel=1e-6)
    assert 0 < distance(one, other) < 0.03


def test_recomputing_and_freezing_change_no_bit_of_a_gradient():
    case = model_and_examples(CLASSIFIER)
    _, whole = gradients(*case, "auto", torch.int8)
    torch.testing.assert_close(gradients(*case, "auto", torch.int8, recompute=True)[1], whole, atol=0, rtol=0)
    _, some = gradients(*case, "auto", torch.int8, freeze=["embeddings", "layers.0.qkv", "layers.1.ff_out"])
    assert len(some) == len(whole) - 9
    torch.testing.assert_close(some, {name: whole[name] for name in some}, atol=0, rtol=0)


def test_a_run_learns_like_a_float_one_and_leaves_an_ordinary_model(cli):
    rounded, exact = (cli(f"{INT8} --training-steps 40 --dtype {dtype}") for dtype in ("int8", "float"))
    assert rounded.json("summary.json")["dtype"] == "INT8"
    assert rounded.losses != exact.losses
    assert rounded.losses == pytest.approx(exact.losses, rel=0.01)
    assert rounded.scores["mlm_loss"] == pytest.approx(exact.scores["mlm_loss"], rel=0.005)
    assert in_transformers(rounded.folder / "model").dtype == torch.float32
    assert briskbert.load(rounded.folder, dtype="INT8").predict(["The [MASK] is cold."])


@pytest.mark.parametrize("task", FINE_TUNING_TASKS)
def test_each_task_with_accumulation(cli, pretrained, task):
    flags = (
        f"--task {task} --init-from {pretrained} --training-steps 3 --max-examples 24 --dtype int8 --sequence-length 48"
    )
    whole, parts = (
        cli(f"{flags} {cut}") for cut in ("--batch-size 8", "--batch-size 4 --gradient-accumulation-factor 2")
    )
    assert whole.weights == parts.weights


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--replication-factor 2 --batch-size 4 --shard-optimizer", "--pipeline-stages 2"])
def test_several_processes(cli, layout):
    alone = cli(f"{INT8} --training-steps 6")
    in_new_process(f"{INT8} --training-steps 6 {layout} --run-dir two")
    losses = [json.loads(line)["loss"] for line in Path("two/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(alone.losses, rel=2e-3)


@pytest.mark.slow
def test_a_killed_run_ends_with_the_same_bits(cli):
    command = f"{INT8} --training-steps 60 --steps-per-save 7 --threads 2 --resume --run-dir"
    with subprocess.Popen(command_line(f"{command} killed"), stderr=subprocess.DEVNULL) as process:
        wait_for(Path("killed/checkpoints/step-14").exists)
        process.kill()
    assert not Path("killed/model").exists()
    resumed = cli(f"{command} killed")
    assert "Resuming" in resumed.log
    assert resumed.weights == cli(f"{command} unbroken").weights


def test_auto_never_chooses_it_and_other_devices_refuse_it(cli, monkeypatch):
    assert cli(f"{TINY} --training-steps 1").json("summary.json")["dtype"] != "INT8"
    for flags in "--backend popart", "--device cuda", "--compile-only":
        cli.refuses(f"{SHAPE} --generated-data --dtype int8 {flags}", "CPUs alone", "--device cpu")
    monkeypatch.setattr("briskbert.backends.pytorch.hardware.has_usable_gpu", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    cli.refuses(f"{SHAPE} --generated-data --dtype int8", "CPUs alone", "--device cpu")
