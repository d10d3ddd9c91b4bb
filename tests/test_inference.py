"""Low-latency inference, int8, and training for it."""

import ctypes
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file

import briskbert
from briskbert.backends.engine import session as engine
from briskbert.base.native import instruction_sets
from briskbert.data.examples import collate
from briskbert.model.weights import as_arrays
from briskbert.ops.quantization import round_weight
from briskbert.spec.heads import CLASSIFIER, PRETRAINING
from tests.helpers import (
    HEADS,
    SAMPLES,
    SHAPE,
    VARIANTS,
    assert_same_logits,
    in_transformers,
    lively_weights,
    padded_inputs,
    random_examples,
    small_config,
    transformers_logits,
    twin_in_transformers,
)

REVIEWS = f"--task classification --input-files {SAMPLES}/sentiment/train.tsv"


@pytest.mark.parametrize(
    ("head", "variant"),
    [(head, {}) for head in HEADS] + list(product([PRETRAINING, CLASSIFIER], VARIANTS[1:])),
    ids=str,
)
def test_the_engine_matches_transformers_from_1_to_512_tokens(head, variant):
    config = small_config(head, max_positional_length=512, **variant)
    reference = twin_in_transformers(config, lively_weights(config))
    sessions = [
        briskbert.load("twin", dtype="FLOAT", backend="engine", kernels=name, threads=2).session
        for name in instruction_sets()
    ]
    assert [session.description["kernels"] for session in sessions] == instruction_sets()
    for lengths in [1], [2, 15, 16, 17, 49], [129], [512]:
        examples = random_examples(config, lengths)
        expected = transformers_logits(reference, examples)
        for session in sessions:
            assert_same_logits(session.infer(collate(examples)), expected)


@pytest.mark.parametrize("data", ["", "--synthetic-data", f"--input-files {SAMPLES}/squad/dev.json"])
def test_the_2020_columns_and_the_summary(cli, data):
    run = cli(
        f"--config configs/squad_base_inference.json --low-latency-inference {SHAPE} --device cpu "
        f"--epochs-inference 2 {data}"
    )
    summary = run.json("summary.json")
    latency = summary["latency_ms"]
    assert (summary["backend"], summary["requests"]) == (
        "engine",
        16 if "input" in data else 200,
    ) and "warm-up of 10" in run.log
    assert 0 < latency["min"] <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
    columns = [["", *line.split()] for line in run.log.splitlines() if "Iteration" in line]  # counted from 1
    assert min(float(line[15]) for line in columns) == pytest.approx(latency["min"] / 1e3, abs=1e-6)
    assert max(float(line[16]) for line in columns) == pytest.approx(latency["max"] / 1e3, abs=1e-6)
    assert all(float(line[10]) == pytest.approx(1 / float(line[14]), rel=0.05) for line in columns)


def test_perplexity_and_the_fp32_score_beside_int8(cli, pretrained):
    command = f"--init-from {pretrained} --device cpu --inference-lm-perplexity"
    plain = cli(f"{command} --inference --dtype float")
    rounded = cli(f"{command} --low-latency-inference --dtype int8")
    assert f"LM Perplexity: {rounded.scores['perplexity']:.3f}" in rounded.log
    assert rounded.json("summary.json")["fp32_scores"] == pytest.approx(plain.scores, rel=1e-4)
    assert f"mlm_loss: int8 {rounded.scores['mlm_loss']:.4f}, fp32 {plain.scores['mlm_loss']:.4f}" in rounded.log
    assert rounded.scores["mlm_loss"] == pytest.approx(plain.scores["mlm_loss"], abs=0.01)


@pytest.mark.skipif(not hasattr(os, "sched_setscheduler"), reason="needs Linux")
def test_real_time_priority_is_asked_for_and_may_be_refused(cli, monkeypatch):
    command, policies = (
        f"{SHAPE} --task squad --generated-data --low-latency-inference --batches-per-step 2 --realtime-scheduler",
        [],
    )
    monkeypatch.setattr(os, "sched_setscheduler", lambda thread, policy, priority: policies.append(policy))
    assert "at real-time priority" in cli(command).log and (policies[0], policies[-1]) == (
        os.SCHED_RR,
        os.sched_getscheduler(0),
    )

    def refuse(*arguments):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    run = cli(command)
    assert "was refused" in run.log and run.json("summary.json")["requests"] == 2


def test_what_the_engine_cannot_do_is_refused(cli):
    cli.refuses(f"{SHAPE} --dtype int8 --quantization-aware", "--quantization-aware")
    cli.refuses(f"{SHAPE} --generated-data --backend engine", "cannot train")


@pytest.mark.skipif(len(instruction_sets()) == 1, reason="this CPU has only the portable kernels")
def test_an_engine_that_fails_its_check_is_an_error(pretrained, monkeypatch):
    infer = engine.EngineSession.infer
    monkeypatch.setattr(
        engine.EngineSession,
        "infer",
        lambda self, batch: {
            name: logits + (name == "mlm" and self.description["kernels"] != "portable")
            for name, logits in infer(self, batch).items()
        },
    )
    with pytest.raises(briskbert.RunError, match=f"--kernels {instruction_sets()[1]},"):
        briskbert.load(pretrained, backend="engine")
    assert briskbert.load(pretrained, backend="engine", kernels="portable").session.description["kernels"] == "portable"


def test_several_threads_share_one_model(pretrained):
    model = briskbert.load(pretrained, dtype="INT8", threads=2)
    texts = ["the [MASK] is wide " + "and long " * count for count in range(40)]
    alone = [model.predict([text]) for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: model.predict([text]), texts * 3)) == alone * 3
    for ids, words in ([], "1 to 512"), ([1] * 513, "1 to 512"), ([600], "600 is outside"):
        with pytest.raises(briskbert.InputError, match=words):
            model.logits(ids)


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")
def test_memory_stays_level_over_20000_requests():
    """By the allocators' own counts. The resident size also moves when the kernel gathers huge pages."""

    class HeapCounts(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    heap_counts = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    heap_counts.restype = HeapCounts
    config = small_config(num_layers=1)
    session = engine.EngineSession(instruction_sets()[0], config, as_arrays(lively_weights(config)), "INT8", 1)
    batches, used = [collate(random_examples(config, [length])) for length in range(1, 11)], []
    for requests in 1000, 20_000:
        for request in range(requests):
            session.infer(batches[request % 10])
        gc.collect()
        counts = heap_counts().counts
        used.append(counts[4] + counts[7] + 16 * sys.getallocatedblocks())  # mapped, on the heap, and Python's own
    assert used[1] - used[0] < 200_000  # 10 bytes a request would show


def test_quantisation_aware_training_serves_in_the_engine_and_in_onnx_runtime(cli, pretrained):
    tuned = cli(
        f"{REVIEWS} --init-from {pretrained} --epochs 30 --learning-rate 3e-3 --quantization-aware --lr-fq 0.05 "
        "--calibrate false"
    )
    scales = load_file(tuned.folder / "model/int8_scales.safetensors")
    scales = {name: tensor for name, tensor in scales.items() if not name.startswith("layers.2.")}  # which only pools
    assert len(scales) == 16 and all(tensor.abs().max() > 0.05 for tensor in scales.values())
    assert in_transformers(tuned.folder / "model").config.num_labels == 2

    native = briskbert.load(tuned.folder, device="cpu")
    examples = random_examples(native.spec, [9, 30, 17])
    rounded = native.session.infer(collate(examples))
    assert native.session.description["dtype"] == "INT8"
    unscaled = briskbert.load(tuned.folder / "model.onnx", dtype="INT8").session.infer(collate(examples))
    tolerance = np.abs(unscaled["label"] - rounded["label"]).max() / 3  # so that ignoring the scales would fail
    imitated = briskbert.load(tuned.folder, backend="pytorch", dtype="FLOAT").session.infer(collate(examples))
    assert_same_logits(rounded, imitated, tolerance)

    cli(f"convert --init-from {tuned.folder} --output int8.onnx")
    types = [tensor.data_type for tensor in onnx.load("int8.onnx").graph.initializer]
    assert types.count(onnx.TensorProto.INT8) == 3 * 4 + 1  # each layer's matrices, and the word table
    (logits,) = onnxruntime.InferenceSession("int8.onnx").run(
        None, {k: v.numpy() for k, v in padded_inputs(examples).items()}
    )
    assert_same_logits({"label": logits}, rounded, tolerance)


def test_the_scales_alone_can_be_tuned_at_their_own_rate(cli, pretrained):
    flags = "--quantization-aware --fq-tune-only --lr-fq 0.02 --training-steps 1 --adam-eps 1e-12"
    cli.refuses(f"{REVIEWS} --init-from {pretrained} {flags}", "no trained classifier")
    before = cli(f"{REVIEWS} --init-from {pretrained} --epochs 1")
    after = cli(f"{REVIEWS} --init-from {before.folder} {flags}")
    assert after.weights == before.weights
    # Adam's first update has the size of the rate.
    assert float(
        load_file(after.folder / "model/int8_scales.safetensors")["layers.1.ff_out.clip"].abs().max()
    ) == pytest.approx(0.02, rel=0.02)


def test_no_group_of_int8_weights_can_overflow_16_bits():
    """For any input: ones, outliers, and scales that training has narrowed."""
    generator = torch.Generator().manual_seed(0)
    for inputs in 1, 7, 16, 50, 768:
        weight = torch.randn(40, inputs, generator=generator) ** 3
        weight[0], weight[1], weight[2] = 1, -1, 0
        for scales in (), (torch.randn(inputs, generator=generator), -2 * torch.rand(40, generator=generator)):
            integers = round_weight(weight, *scales).values.numpy()
            groups = np.arange(inputs) // 16 * 2 + np.arange(inputs) // 2 % 2
            worst = max(np.bincount(groups, np.maximum(sign * row, 0)).max() for row in integers for sign in (1, -1))
            assert 120 <= worst <= 128 and np.abs(integers).max() <= 127
