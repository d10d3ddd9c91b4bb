"""What PopART's transforms, patterns and engine cache demand of the back end."""

import shutil
from pathlib import Path

import onnx
import pytest
import torch
from safetensors.torch import load_file

from briskbert.backends.popart.session import PopartSession
from briskbert.backends.training import OptimizerState
from briskbert.checkpoint.store import Store
from briskbert.families.bert import BERT
from briskbert.spec.model import ModelSpec
from tests.helpers import TINY, run_spec_for
from tests.popart_backend.conftest import ON_IPU, assert_like_pytorch, assert_same_run, command_for, stand_in_only

SHORT = "--training-steps 2 --max-examples 18 --learning-rate 1e-3 --no-validation"
PIPELINE = "--pipeline --layers-per-ipu 1 --batch-size 1 --gradient-accumulation-factor 9"
ACCUMULATING = "--batch-size 2 --gradient-accumulation-factor 2"


@pytest.mark.parametrize(
    "flags",
    [
        f"--task classification {PIPELINE} --encoder-start-ipu 1 --max-grad-norm 0.1",
        f"--task squad {PIPELINE} --encoder-start-ipu 0 --max-grad-norm 0",
        f"--optimizer adam --max-grad-norm 0 {ACCUMULATING}",
        f"--ping-pong {ACCUMULATING}",
        f"--task classification --optimizer lamb --split-linear-layers {ACCUMULATING}",
    ],
    ids=["clipping in a pipeline", "spans from IPU 0", "ADAM and the tied table", "PHASED and the tied table", "LAMB"],
)
def test_it_compiles_and_equals_pytorch(cli, pretrained, flags):
    assert_like_pytorch(cli, command_for(pretrained, f"{SHORT} {flags}"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"--projection-serialization-steps 12 {ACCUMULATING}",
        "--projection-serialization-steps 12 --batch-size 4",  # where PopART leaves the table's state whole
        "--task classification --split-linear-layers --batch-size 4 --max-grad-norm 0",
        "--task classification --split-linear-layers --batch-size 4",  # where clipping keeps the updates whole
        "--projection-serialization-steps 12 --batch-size 4 --update-embedding-dict false --max-grad-norm 0",
        "--task classification --split-linear-layers --batch-size 4 --optimizer sgd --max-grad-norm 0",
    ],
)
def test_sliced_state_goes_in_and_out(cli, pretrained, flags):
    command = command_for(pretrained, f"{SHORT} {flags} --training-steps 3 --steps-per-save 1 --resume")
    whole = cli(f"{command} --backend pytorch")
    shutil.copytree(whole.folder, "mixed")
    shutil.rmtree("mixed/checkpoints/step-3")
    assert_same_run(cli(f"{command} {ON_IPU} --run-dir mixed"), whole)
    states = (load_file(run / "checkpoints/step-3/optimizer.safetensors") for run in (Path("mixed"), whole.folder))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-6)


@stand_in_only
def test_state_never_travels_in_the_onnx_file(cli, pretrained, sdk):
    flags = "--task classification --batch-size 4 --training-steps 2 --steps-per-validation 1 --keep-best false"
    assert_like_pytorch(cli, command_for(pretrained, flags))
    assert len(sdk()) == 4 and not any(session["state_in_file"] for session in sdk())


@pytest.mark.slow
@stand_in_only
def test_bert_larges_graph_stays_under_onnxs_limit_with_a_resumed_state(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    config = ModelSpec(BERT, hidden_size=1024, ff_size=4096, num_layers=24, attention_heads=16)
    weights = {name: torch.zeros(1).expand(tensor.shape) for name, tensor in config.tensors.items()}
    session = PopartSession(run_spec_for(config, weights, compile_only=True, no_validation=True))
    session.restore(state=OptimizerState({f"{slot}/{n}": w for n, w in weights.items() for slot in "mv"}, 1000))
    session.compile_only(Path())
    assert 2 * 335e6 < Path("graph.onnx").stat().st_size < 2 * 340e6
    Path("graph.onnx").unlink()


@pytest.mark.slow
def test_the_engine_cache_does_not_bring_back_other_frozen_weights(cli, pretrained, fine_tuned):
    flags = f"{SHORT} --task classification --batch-size 4 --freeze layers.0 --engine-cache engines"
    for start in pretrained, fine_tuned["squad"]:
        assert_like_pytorch(cli, command_for(start, flags))


@pytest.mark.slow
def test_the_engine_cache_does_not_give_a_fresh_run_old_state(cli, pretrained):
    command = command_for(pretrained, f"{SHORT} --task classification --batch-size 4 --engine-cache engines --resume")
    cli(f"{command} --backend pytorch --run-dir first")
    cli(f"{command} {ON_IPU} --run-dir first --training-steps 3")  # which compiles, and so writes the entry
    assert_like_pytorch(cli, command)


@pytest.mark.parametrize("order", [(False, True), (True, False)], ids=["counted second", "counted first"])
def test_the_engine_cache_tells_a_program_that_counts_cycles_from_one_that_does_not(cli, order):
    command = f"{TINY} {ON_IPU} --task classification --training-steps 1 --no-validation --engine-cache engines"
    for counts in order:
        assert ("Cycles" in cli(command + " --report-hw-cycle-count" * counts).log) == counts


def test_moments_stay_in_32_bits(cli, pretrained):
    command = command_for(pretrained, f"{SHORT} --task classification --batch-size 4")
    narrow = cli(f"{command} {ON_IPU} --m-dtype float16 --v-dtype float16")
    assert_same_run(narrow, cli(f"{command} --backend pytorch"))
    assert "kept in FLOAT" in narrow.log


@pytest.mark.parametrize("flags", ["--replication-factor 2 --low-latency-inference", "--ping-pong --inference"])
def test_each_request_gets_its_own_answer(cli, fine_tuned, flags):
    command = f"--init-from {fine_tuned['classification']} --dtype float --max-examples 8 --batches-per-step 2 {flags}"
    ours = cli(f"{command} {ON_IPU}")
    assert ours.scores["loss"] == pytest.approx(
        cli(f"{command} --backend pytorch --replication-factor 1").scores["loss"]
    )


def test_float16s_defaults_lose_neither_small_gradients_nor_small_steps(cli, pretrained):
    """At a scale of 1, a word that is no label has a gradient of 1 / (600 words x 2,000 labels), which hardly shows."""
    flags = "--next-sentence false --batch-size 128 --mlm-prob 0.4 --sequence-length 48 --no-dropout --no-validation"
    command = f"--init-from {pretrained} {flags} --training-steps 1 --learning-rate 5e-5 --lr-warmup 0"
    runs = cli(f"{command} {ON_IPU}"), cli(f"{command} --backend pytorch --dtype float")
    ours, theirs = (load_file(run.folder / "checkpoints/step-1/optimizer.safetensors")["m/mlm.bias"] for run in runs)
    assert ((ours - theirs) / theirs).abs().median() < 2e-3
    before, after = (load_file(folder / "model/model.safetensors") for folder in (pretrained, runs[0].folder))
    assert any((after[name] != before[name].half()).any() for name in before if name.endswith("LayerNorm.weight"))


@stand_in_only
def test_inference_does_not_round_at_random(cli, sdk):
    cli(f"{TINY} {ON_IPU} --task classification --training-steps 1 --stochastic-rounding")
    assert [session["enableStochasticRounding"] for session in sdk()] == [True, False]


def test_synthetic_data_reads_nothing_from_the_device(cli):
    run = cli(f"{TINY} {ON_IPU} --synthetic-data --training-steps 2 --steps-per-save 1")
    assert run.losses == [0, 0] and "sends nothing back" in run.log


def test_offchip_state_says_when_it_has_no_effect(cli):
    flags = f"--optimizer sgd --max-grad-norm 0 --optimizer-state-offchip {ACCUMULATING} --compile-only"
    assert "No effect here: --optimizer-state-offchip" in cli(f"{TINY} {ON_IPU} {flags}").log


@pytest.mark.parametrize(
    ("flags", "share"),
    [("", 40_000 / 638_976), ("--ipu-model-version ipu1", 40_000 / 2**18), ("--defaults 2020", 40_000 / 2**18)],
)
def test_a_products_memory_is_a_share_of_the_chips_own_tile(cli, flags, share):
    run = cli(f"{TINY} {ON_IPU} --task squad --compile-only --max-matmul-memory 40000 {flags}")
    product = next(node for node in onnx.load(run.folder / "graph.onnx").graph.node if node.op_type == "MatMul")
    assert next(own.f for own in product.attribute if own.name == "__available_memory") == pytest.approx(share)


@stand_in_only
def test_state_that_cannot_be_read_back_shows_before_the_first_step(cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_HIDES_STATE_FROM", "0")
    command = f"{TINY} {ON_IPU} --task classification --training-steps 3 --steps-per-validation 1"
    run = cli(command, status=1)
    assert "Iteration" not in run.log and "--no-load-optim" in run.log.splitlines()[-1]
    assert cli(f"{command} --no-load-optim").json("summary.json")["finished"]


@pytest.mark.slow
@stand_in_only
@pytest.mark.parametrize("reading", ["--steps-per-save 1", "--steps-per-save 2 --steps-per-validation 3"])
def test_the_weights_are_saved_when_the_state_is_lost(cli, pretrained, monkeypatch, reading):
    flags = "--task classification --batch-size 4 --lr-schedule constant --lr-warmup 0 --keep-best false --resume"
    command = command_for(pretrained, f"{flags} --keep-checkpoints 1 {reading}")
    monkeypatch.setenv("STAND_IN_HIDES_STATE_FROM", "3")
    lost = cli(f"{command} {ON_IPU} --training-steps 9 --run-dir run", status=1)
    assert "step-3" in lost.log.splitlines()[-1] and Path("run/checkpoints/step-2").exists()
    wanted = cli(f"{command} --backend pytorch --training-steps 3").folder / "model/model.safetensors"
    torch.testing.assert_close(*map(load_file, ["run/checkpoints/step-3/model.safetensors", wanted]), rtol=0, atol=2e-5)
    monkeypatch.delenv("STAND_IN_HIDES_STATE_FROM")
    cli.refuses(f"{command} {ON_IPU} --training-steps 4 --run-dir run", "step-3", "--no-load-optim")
    assert "Resuming after step 3" in cli(f"{command} {ON_IPU} --training-steps 4 --run-dir run --no-load-optim").log


@stand_in_only
def test_the_weights_are_saved_when_reading_the_state_kills_the_worker(cli, monkeypatch):
    monkeypatch.setenv("STAND_IN_HIDES_STATE_FROM", "2")
    monkeypatch.setenv("STAND_IN_DIES_INSTEAD", "1")
    run = cli(f"{TINY} {ON_IPU} --task classification --training-steps 5 --steps-per-validation 2", status=1)
    assert "worker died" in run.log.splitlines()[-1] and Store(run.folder).newest_whole() == 2


@pytest.mark.slow
def test_folds_and_a_head_from_the_data_equal_pytorchs(cli, pretrained):
    flags = f"--task classification {SHORT} --folds 2 --head-start data --calibrate true"
    ours, theirs = (cli(f"{command_for(pretrained, flags)} {where}") for where in (ON_IPU, "--backend pytorch"))
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-3)
    assert ours.scores["loss"] == pytest.approx(theirs.scores["loss"], rel=1e-3)
