"""The GPU path, as far as a CPU can run it. The last test needs a GPU."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

from briskbert.backends.pytorch.session import PyTorchSession
from briskbert.backends.session import Step
from briskbert.config.bert_config import Head
from briskbert.ops.cuda import CudaOps
from briskbert.ops.plain import Ops
from briskbert.ops.select import select_cuda_ops
from tests.helpers import TINY, blueprint_for, lively_weights, random_examples, small_config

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
    sessions = [session_on(ops, config, **values) for ops in (CudaOps(torch.float32, True, None), Ops())]
    updates = [random_examples(config, [1, 17, 5], seed) for seed in range(4)]
    for fused, plain in zip(*(session.run(Step(updates, 1e-3, 8.0)) for session in sessions), strict=True):
        assert fused.grad_norm == pytest.approx(plain.grad_norm, rel=1e-4)
    torch.testing.assert_close(*(session.weights() for session in sessions), atol=2e-5, rtol=0)
    assert type(sessions[0].optimizer).__name__ == "FusedAdam" and flash_on_cpu


def test_flash_attention_is_given_the_dropout_rate(flash_on_cpu):
    config = small_config(hidden_size=48, attn_dropout_prob=0.25)
    session_on(CudaOps(torch.bfloat16, True, None), config).run(Step([random_examples(config, [7])], 1e-3))
    assert flash_on_cpu == [0.25, 0.25]


def test_each_chain_compiles_into_one_graph_for_every_length():
    graphs = []
    compiler = partial(torch.compile, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    config = small_config()
    compiled, plain = (session_on(ops, config) for ops in (CudaOps(torch.float32, False, compiler), Ops()))
    counts = []
    for lengths in [9, 14], [21, 8, 30], [12, 13, 6, 7]:
        step = Step([random_examples(config, lengths)], 1e-3)
        assert compiled.run(step)[0].grad_norm == pytest.approx(plain.run(step)[0].grad_norm, rel=1e-4)
        counts.append(len(graphs))
    assert 3 <= counts[0] == counts[2]


@pytest.mark.parametrize("head", [Head.PRETRAINING, Head.SPAN, Head.REGRESSOR])
def test_the_host_reads_nothing_back_until_the_update_is_queued(head):
    """Tensors on the meta device have no values, so any reading of one raises."""
    config, queued = small_config(head, hidden_size=48), []
    session = session_on(CudaOps(torch.bfloat16, True, None), config, torch.device("meta"), micro_batch_tokens=20)
    with pytest.raises(NotImplementedError, match="meta tensor"):
        session.run(Step([random_examples(config, [9, 14, 3])], 1e-3, meanwhile=lambda: queued.append(True)))
    assert queued


def test_kernels_that_fail_on_a_device_give_way(monkeypatch):
    warnings = []
    monkeypatch.setattr("briskbert.ops.select.log.warning", warnings.append)
    assert select_cuda_ops(torch.bfloat16, CPU, flash=True, compiled=False).name == "cuda"  # a CPU has no flash kernel
    assert "cuda+flash kernels are not used" in warnings[0]


def test_the_fp16_loss_scale_falls_until_gradients_fit_and_is_restored():
    config = small_config()
    half, full = session_on(CudaOps(torch.float16, False, None), config), session_on(Ops(), config)
    step, start = Step([random_examples(config, [9, 14])], 1e-3, loss_scale=64.0), lively_weights(config)
    skips = 0
    while not (anchors := half.run(step)[0]).applied:
        assert anchors.rescaled and anchors.loss_scale == 2 ** (22 - skips)
        torch.testing.assert_close(half.weights(), start, atol=0, rtol=0)
        skips += 1
    assert skips > 3 and anchors.grad_norm == pytest.approx(full.run(step)[0].grad_norm, rel=0.02)
    resumed = session_on(CudaOps(torch.float16, False, None), config)
    resumed.restore(half.weights(), half.optimizer_state())
    assert resumed.updates == 1 and resumed.run(step)[0].loss_scale == anchors.loss_scale
    for _ in range(1999):
        half.loss_scale.confirm()
    assert 64 * half.loss_scale.value == 2 * anchors.loss_scale


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", ["float", "bfloat16", "float16"])
def test_a_gpu_trains_like_the_cpu(cli, dtype):
    command = f"{TINY} --training-steps 8 --no-dropout --learning-rate 1e-4"
    on_gpu = cli(f"{command} --device cuda --dtype {dtype}")
    assert "are not used" not in on_gpu.log
    np.testing.assert_allclose(on_gpu.losses, cli(f"{command} --device cpu --dtype float").losses, rtol=0.02)
