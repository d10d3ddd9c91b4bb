"""The GPU path, as far as a CPU can run it. tests/test_gpu.py needs a GPU."""

import dataclasses
import itertools
import multiprocessing
import sys
from functools import partial

import numpy as np
import pytest
import torch

from briskbert.backends.pytorch.feed import filled
from briskbert.backends.pytorch.session import PyTorchSession
from briskbert.backends.session import Step
from briskbert.base.errors import InputError
from briskbert.config.bert_config import Head
from briskbert.data.examples import Example
from briskbert.loops.ahead import made_ahead
from briskbert.ops.gpu.flash import CudaOps, FlashOps
from briskbert.ops.plain import Ops
from briskbert.ops.select import select_cuda_ops, select_ops
from tests.helpers import (
    TASK_OF,
    TINY,
    assert_same_logits,
    blueprint_for,
    lively_weights,
    random_examples,
    small_config,
)

CPU = torch.device("cpu")


def session_on(ops, config, device=CPU, **values):
    return PyTorchSession(blueprint_for(config, lively_weights(config), **values), ops, device)


def attend(query, key, value, offsets):
    parts = [
        torch.nn.functional.scaled_dot_product_attention(*(x[a:b].transpose(0, 1) for x in (query, key, value)))
        for a, b in itertools.pairwise(offsets.tolist())
    ]
    return torch.cat(parts, dim=1).transpose(0, 1).contiguous()


@pytest.fixture
def flash_on_cpu():
    """CPU kernels for the two flash operators, so that PyTorch's own schemas and derivative are what is called."""
    rates = []

    def forward(query, key, value, offsets, key_offsets, longest, longest_key, rate, causal, debug, **_):
        assert offsets.dtype == torch.int32 and offsets.equal(key_offsets) and not causal
        assert longest == longest_key == offsets.diff().max() and query.shape[2] % 8 == 0 and key.stride(2) == 1
        rates.append(rate)
        return attend(query, key, value, offsets), *(torch.zeros(1) for _ in range(4))

    def backward(grad, query, key, value, context, log_sums, offsets, *_, **__):
        results = []
        for a, b in itertools.pairwise(offsets.tolist()):
            g, q, k, v = (x[a:b].transpose(0, 1) for x in (grad, query, key, value))
            p, by_weight, scale = (q @ k.mT * q.shape[2] ** -0.5).softmax(2), g @ v.mT, q.shape[2] ** -0.5
            by_score = p * (by_weight - (p * by_weight).sum(2, keepdim=True)) * scale
            results.append((by_score @ k, by_score.mT @ q, p.mT @ g))
        return tuple(torch.cat(parts, dim=1).transpose(0, 1) for parts in zip(*results, strict=True))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield rates


@pytest.mark.parametrize("values", [{}, {"optimizer": "ADAM", "clip_value": 0.3, "layerwise_lr_decay": 0.5}])
def test_flash_attention_and_the_fused_optimizer_train_like_the_plain_ops(flash_on_cpu, values):
    config = small_config(hidden_size=48)
    sessions = [session_on(ops, config, **values) for ops in (FlashOps(torch.float32), Ops())]
    updates = [random_examples(config, [1, 17, 5], seed) for seed in range(4)]
    for fused, plain in zip(*(session.run(Step(updates, 1e-3, 8.0)) for session in sessions), strict=True):
        assert fused.grad_norm == pytest.approx(plain.grad_norm, rel=1e-4)
    torch.testing.assert_close(*(session.weights() for session in sessions), atol=2e-5, rtol=0)
    assert type(sessions[0].optimizer).__name__ == "FusedAdam" and flash_on_cpu


def test_flash_attention_is_given_the_dropout_rate(flash_on_cpu):
    config = small_config(hidden_size=48, attn_dropout_prob=0.25)
    session_on(FlashOps(torch.bfloat16), config).run(Step([random_examples(config, [7])], 1e-3))
    assert flash_on_cpu == [0.25, 0.25]


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/test_gpu.py runs them on the GPU")
def test_the_triton_kernels_train_like_the_plain_ops_with_dropout():
    pytest.importorskip("triton")
    config = small_config(num_layers=1, attention_heads=2, dropout_prob=0.2, attn_dropout_prob=0.2)
    sessions = [session_on(ops, config) for ops in (select_cuda_ops(torch.float32, CPU), Ops())]
    first, second = (random_examples(config, [1, 17, 5], seed) for seed in range(2))
    step = Step([first, second], 1e-3, upcoming=lambda: second)
    for ours, plain in zip(*(session.run(step) for session in sessions), strict=True):
        assert ours.grad_norm == pytest.approx(plain.grad_norm, rel=1e-4)
    torch.testing.assert_close(*(session.weights() for session in sessions), atol=2e-5, rtol=0)
    assert sessions[0].description["kernels"] == "triton"


@pytest.mark.parametrize("head", list(TASK_OF))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_in_buckets_of_shapes_equal_those_without_fillers(head, dtype):
    """With a plain call in the place of CUDA's recording."""
    config, recorded = small_config(head, dropout_prob=0.1, attn_dropout_prob=0.1), []
    watched = ["label"] * (head in (Head.CLASSIFIER, Head.REGRESSOR))
    sessions = [
        PyTorchSession(
            dataclasses.replace(blueprint_for(config, lively_weights(config), micro_batch_tokens=150), watched=watched),
            select_ops("auto", dtype),
            CPU,
            record,
        )
        for record in (lambda work: recorded.append(work) or work, None)
    ]
    updates = [random_examples(config, lengths) for lengths in ([9, 14], [30, 5], [40] * 7, [1], [12, 12])]
    tolerance = 1e-4 if dtype == torch.float32 else 3e-2
    for replayed, plain in zip(*(session.run(Step(updates, 1e-3)) for session in sessions), strict=True):
        assert replayed.grad_norm == pytest.approx(plain.grad_norm, rel=tolerance)
        assert_same_logits(replayed.logits, plain.logits, tolerance)
        for name, tally in plain.tallies.items():
            assert replayed.tallies[name].loss == pytest.approx(tally.loss, rel=tolerance)
    assert 2 <= len(recorded) <= 5  # the trial's, and fewer than the six micro-batches


def test_fillers_bring_any_batch_to_one_of_a_few_shapes():
    rng, config, shapes = np.random.default_rng(0), small_config(), set()
    for longest, count in [(2, 5), (3, 900), (40, 1), (512, 3), *[(128, 256)] * 30]:
        examples = random_examples(config, rng.integers(longest // 2, longest + 1, count))
        batch = filled(examples, (), longest, least_step=128)
        assert 1 <= np.diff(batch.offsets).min() <= np.diff(batch.offsets).max() <= longest
        assert len(batch.ids) <= 1.02 * sum(map(len, examples)) + 256 or longest < 4
        shapes.add((len(batch.ids), len(batch.offsets), len(batch.masked)))
    assert len(shapes) < 24


def test_the_fused_optimizer_marks_the_weights_as_changed():
    """Their 16-bit copies are made anew only if so."""
    config = small_config()
    session = session_on(CudaOps(), config)
    versions = [weight._version for weight in session.trained.values()]
    session.run(Step([random_examples(config, [7])], 1e-3))
    assert all(weight._version > before for weight, before in zip(session.trained.values(), versions, strict=True))


@pytest.mark.parametrize("head", [Head.PRETRAINING, Head.SPAN, Head.REGRESSOR])
def test_the_host_reads_nothing_back_until_the_update_is_queued(head):
    """Tensors on the meta device have no values, so any reading of one raises."""
    config, queued = small_config(head, hidden_size=48), []
    session = session_on(FlashOps(torch.bfloat16), config, torch.device("meta"), micro_batch_tokens=20)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        session.run(Step([random_examples(config, [9, 14, 3])], 1e-3, upcoming=lambda: queued.append(True)))
    assert queued


def test_kernels_that_fail_on_a_device_give_way(monkeypatch):
    warnings = []
    monkeypatch.setattr("briskbert.ops.select.log.warning", warnings.append)
    monkeypatch.setitem(sys.modules, "briskbert.ops.gpu.kernels", None)  # as without Triton
    assert select_cuda_ops(torch.bfloat16, CPU).name == "cuda"  # a CPU has no flash kernel
    assert "triton kernels are not used" in warnings[0] and "flash kernels are not used" in warnings[1]


def test_graphs_that_cannot_be_recorded_give_way(monkeypatch):
    def refuse(work):
        work()
        raise RuntimeError("operation not permitted when stream is capturing")

    config, warnings = small_config(), []
    monkeypatch.setattr("briskbert.backends.pytorch.graphs.log.warning", warnings.append)
    ops, step = select_ops("auto", torch.float32), Step([random_examples(config, [9, 14])], 1e-3)
    sessions = [PyTorchSession(blueprint_for(config, lively_weights(config)), ops, CPU, own) for own in (refuse, None)]
    (ours,), (theirs,) = (session.run(step) for session in sessions)
    assert ours.grad_norm == pytest.approx(theirs.grad_norm, rel=1e-5)
    assert len(warnings) == 1 and "CUDA graphs are not used" in warnings[0]


def test_the_fp16_loss_scale_falls_until_gradients_fit_and_is_restored():
    config = small_config()
    half, full = session_on(CudaOps(torch.float16), config), session_on(Ops(), config)
    step, start = Step([random_examples(config, [9, 14])], 1e-3, loss_scale=64.0), lively_weights(config)
    skips = 0
    while not (anchors := half.run(step)[0]).applied:
        assert anchors.rescaled and anchors.loss_scale == 2 ** (22 - skips)
        torch.testing.assert_close(half.weights(), start, atol=0, rtol=0)
        skips += 1
    assert skips > 3 and anchors.grad_norm == pytest.approx(full.run(step)[0].grad_norm, rel=0.02)
    resumed = session_on(CudaOps(torch.float16), config)
    resumed.restore(half.weights(), half.optimizer_state())
    assert resumed.updates == 1 and resumed.run(step)[0].loss_scale == anchors.loss_scale
    for _ in range(1999):
        half.loss_scale.confirm()
    assert 64 * half.loss_scale.value == 2 * anchors.loss_scale


@pytest.mark.parametrize("task", ["pretraining", "squad", "regression"])
def test_workers_make_the_same_examples(cli, monkeypatch, task):
    command = f"{TINY} --task {task} --training-steps 4 --batches-per-step 2" + " --generated-data" * (
        task != "pretraining"
    )
    alone = cli(command)
    monkeypatch.setattr("briskbert.loops.train.made_ahead", lambda makers, _: made_ahead(makers, 3))
    assert cli(command).weights == alone.weights and not multiprocessing.active_children()


def test_the_work_of_a_lost_worker_is_done_by_its_parent():
    def make(number):
        if number == 7:
            raise InputError("a bad row")
        return [Example(np.full(50_000, number), np.zeros(50_000), key=2**63 + number)] * (number != 3)

    with made_ahead((partial(make, number) for number in range(9)), 2) as ahead:
        assert ahead.take()[0].key == 2**63
        multiprocessing.active_children()[0].kill()  # as it sends, since an update is more than a pipe holds
        assert [[e.ids[-1] for e in ahead.take()] for _ in range(6)] == [[1], [2], [], [4], [5], [6]]
        with pytest.raises(InputError, match="a bad row"):
            ahead.take()
    assert not multiprocessing.active_children()
