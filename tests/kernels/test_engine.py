"""The engine against the PyTorch model, which tests/test_parity.py holds to transformers. Also run under ASan."""

import contextlib
import dataclasses

import numpy as np
import pytest
import torch

from briskbert.backends.engine import session
from briskbert.backends.engine.session import EngineSession, open_session
from briskbert.backends.pytorch.feed import Feed
from briskbert.base.errors import InputError, RunError
from briskbert.base.native import ENGINE, Kernels, Operands, instruction_sets
from briskbert.config.sections import DeviceOptions
from briskbert.data.examples import Example, collate
from briskbert.families import FAMILIES
from briskbert.families.modernbert import MODERNBERT
from briskbert.model.network import Network
from briskbert.model.weights import as_arrays
from briskbert.ops.library import Library
from briskbert.ops.plain import Ops
from briskbert.spec.heads import NO_HEAD, SPAN
from tests.helpers import HEADS, assert_same_logits, lively_weights, random_examples, session_for, small_config

pytestmark = pytest.mark.parametrize("kernels", instruction_sets())
# Odd sizes, and a feed-forward layer that is deeper than one block in every type.
AWKWARD = {"hidden_size": 39, "ff_size": 3101, "num_layers": 1, "max_positional_length": 220}


def engine_for(kernels, config, weights, *settings):
    return EngineSession(kernels, config, as_arrays(weights), *settings)


def relative_error(ours, right):
    return max(np.linalg.norm(ours[name] - right[name]) / np.linalg.norm(right[name]) for name in right)


def skip_without_instruction(kernels, dtype, extensions):
    if extensions and not Library(kernels).has_instruction(Operands[dtype]):
        pytest.skip(f"needs the CPU's own instruction for {dtype}")


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("head", HEADS, ids=str)
def test_fp32_on_awkward_shapes(kernels, head, threads):
    config = small_config(head, no_cls_layer=threads == 2, **AWKWARD)
    weights = lively_weights(config)
    engine, plain = (
        engine_for(kernels, config, weights, "FLOAT", threads),
        session_for(config, weights, "reference", inference=True),
    )
    for lengths in [1], [220, 1, 7], [1] * 20:
        batch = collate(random_examples(config, lengths))
        assert_same_logits(engine.infer(batch), plain.infer(batch))


@pytest.mark.parametrize("extensions", [True, False])
def test_bf16_is_close(kernels, extensions):
    skip_without_instruction(kernels, "BFLOAT16", extensions)
    config = small_config(SPAN, **AWKWARD)
    weights, batch = lively_weights(config), collate(random_examples(config, [200, 3]))
    half, full = (
        engine_for(kernels, config, weights, dtype, 2, extensions).infer(batch) for dtype in ("BFLOAT16", "FLOAT")
    )
    assert 1e-5 < relative_error(half, full) < 0.02


@pytest.mark.parametrize("extensions", [True, False])
def test_int8_is_what_quantisation_aware_training_imitates(kernels, extensions):
    skip_without_instruction(kernels, "INT8", extensions)
    config = small_config(SPAN, quantization_aware=True, **AWKWARD)
    weights, batch = lively_weights(config), collate(random_examples(config, [200, 3]))
    imitated = session_for(config, weights, "reference", inference=True).infer(batch)
    rounded, full = (
        engine_for(kernels, config, weights, dtype, 2, extensions).infer(batch) for dtype in ("INT8", "FLOAT")
    )
    assert relative_error(rounded, imitated) < 0.1 * relative_error(rounded, full)


def family_config(family, head_size, head=SPAN):
    """A ModernBERT's second layer sees 7 tokens on either side."""
    local = {"local_attention": 14} if family is MODERNBERT else {}
    return small_config(head, family, hidden_size=3 * head_size, ff_size=70, max_positional_length=220, **local)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("head_size", [2, 14, 70])
def test_attention_in_bf16_is_close_for_every_token(kernels, family, head_size, monkeypatch):
    skip_without_instruction(kernels, "BFLOAT16", True)
    config = family_config(family, head_size, NO_HEAD)
    weights = {name: tensor / head_size**0.25 for name, tensor in lively_weights(config).items()}
    batch = collate(random_examples(config, [1, 2, 15, 16, 17, 64, 65, 219]))
    half, full = (
        engine_for(kernels, config, weights, dtype, 2).infer(batch)["hidden"] for dtype in ("BFLOAT16", "FLOAT")
    )
    assert 1e-5 < np.max(np.linalg.norm(half - full, axis=1) / np.linalg.norm(full, axis=1)) < 0.03


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16", "INT8"])
def test_an_answer_depends_neither_on_its_batch_nor_on_the_threads(kernels, family, dtype):
    config = family_config(family, 14)
    weights, examples = lively_weights(config), random_examples(config, [1, 9, 200, 33, 4])
    one_thread = engine_for(kernels, config, weights, dtype, 1)
    alone = [one_thread.infer(collate([example])) for example in examples]
    for threads in 2, 3:
        together = engine_for(kernels, config, weights, dtype, threads).infer(collate(examples))
        for name, logits in together.items():
            assert np.array_equal(logits, np.concatenate([answer[name] for answer in alone]))


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_no_answer_depends_on_how_groups_of_threads_share_a_batch(kernels, head, monkeypatch):
    config = small_config(head)
    engine = engine_for(kernels, config, lively_weights(config), "INT8", 1)
    batch = collate(random_examples(config, [3, 40, 2, 17, 9, 33, 5]))
    for asked in batch, dataclasses.replace(batch, masked=batch.masked[::-1]):
        monkeypatch.setattr(session, "share", lambda *_: (1, 1, 1))
        whole = engine.infer(asked)
        for sharing in (1, 1, 3), (2, 2, 2), (5, 2, 6), (7, 3, 30):
            monkeypatch.setattr(session, "share", lambda *_, sharing=sharing: sharing)
            assert all(np.array_equal(logits, whole[name]) for name, logits in engine.infer(asked).items())


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16", "INT8"])
def test_attention_split_by_queries_gives_the_same_bits(kernels, family, dtype):
    config = family_config(family, 14)
    weights, batch = lively_weights(config), collate(random_examples(config, [219]))
    alone, shared = (engine_for(kernels, config, weights, dtype, threads).infer(batch) for threads in (1, 9))
    assert all(np.array_equal(logits, alone[name]) for name, logits in shared.items())


def attention_alone(length, size):
    """A model whose one layer gives the norm of its context, with queries, keys and values that are only a bias."""
    config = small_config(NO_HEAD, num_layers=1, hidden_size=size, attention_heads=1, max_positional_length=length)
    weights = lively_weights(config)
    for name in "qkv", "ff_out":
        weights[f"layers.0.{name}.weight"].zero_()
    weights["layers.0.attention_out.weight"] = 100 * torch.eye(size)
    return config, weights


@pytest.mark.parametrize(("length", "size"), [(1, 2), (40, 256), (2100, 8)])
def test_attention_in_int16_cannot_overflow(kernels, length, size):
    """Every query, key and value is at its limit, and every key has the greatest weight."""
    config, weights = attention_alone(length, size)
    weights["layers.0.qkv.bias"] = torch.tensor([3.0, -3.0]).repeat(3 * size // 2)
    batch = collate(random_examples(config, [length]))
    rounded, full = (engine_for(kernels, config, weights, dtype, 2).infer(batch) for dtype in ("INT8", "FLOAT"))
    assert relative_error(rounded, full) < 0.02


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("head_size", [2, 14, 70])
def test_attention_in_int16_is_close_for_every_token(kernels, family, head_size, monkeypatch):
    narrow = [kernel for kernel in Kernels(ENGINE, (), kernels).micro_kernels if kernel.operands == Operands.INT16]
    config = family_config(family, head_size, NO_HEAD)
    weights = {name: tensor / head_size**0.25 for name, tensor in lively_weights(config).items()}
    batch = collate(random_examples(config, [1, 2, 15, 16, 17, 64, 65, 219]))
    full = engine_for(kernels, config, weights, "FLOAT", 2).infer(batch)["hidden"]
    for kernel in narrow or pytest.skip("has no product in int16"):
        monkeypatch.setattr("briskbert.backends.engine.model._attention_kernel", lambda *_, chosen=kernel: chosen)
        engine = engine_for(kernels, config, weights, "FLOAT", 2)
        errors = np.linalg.norm(engine.infer(batch)["hidden"] - full, axis=1) / np.linalg.norm(full, axis=1)
        assert 1e-6 < errors.max() < 3e-3


def test_int8_sums_cannot_saturate_without_vnni(kernels):
    """Every input at 255 against every group of weights at its limit."""
    config = small_config(NO_HEAD, num_layers=1, activation_type="Relu")
    weights = lively_weights(config)
    weights["layers.0.ff_in.weight"].zero_()
    weights["layers.0.ff_in.bias"].fill_(1)
    weights["layers.0.ff_out.weight"] = weights["layers.0.ff_out.weight"][:, :1].expand(-1, config.ff_size) / 4
    weights["layers.0.ff_out.weight"][:, ::2] = 0  # so that a group is four weights of exactly 31
    batch = collate(random_examples(config, [9]))
    full = engine_for(kernels, config, weights, "FLOAT", 1).infer(batch)
    for extensions in True, False:
        assert relative_error(engine_for(kernels, config, weights, "INT8", 1, extensions).infer(batch), full) < 0.02


def test_an_encoder_alone_gives_its_hidden_states(kernels):
    config = small_config(NO_HEAD)
    weights, batch = lively_weights(config), collate(random_examples(config, [9, 4]))
    inputs = Feed.of(batch, torch.device("cpu")).unpacked()[0]
    expected = {"hidden": Network(Ops(), config, weights).eval()(inputs)["hidden"].detach().numpy()}
    assert_same_logits(engine_for(kernels, config, weights, "FLOAT", 2).infer(batch), expected)


@pytest.mark.parametrize(
    ("ids", "change", "words"),
    [
        ([1, 97], {}, "id 97 is outside the vocabulary"),
        ([-1], {}, "id -1"),
        ([2**40], {}, "outside the vocabulary"),
        ([], {}, "empty"),
        ([1] * 41, {}, "41 tokens, but the model has 40"),
        ([1], {"segments": np.array([2])}, "segment 2"),
        ([1, 1], {"segments": np.array([0])}, "2 ids but 1 segments"),
        ([1], {"masked": np.array([1])}, "masked position 1"),
        ([1], {"offsets": np.array([0, 9])}, "empty"),
    ],
)
def test_a_bad_request_gets_a_message(kernels, ids, change, words):
    config = small_config()
    engine = engine_for(kernels, config, lively_weights(config), "INT8", 2)
    batch = collate([Example(np.array(ids, np.int64), np.zeros(len(ids), np.int64))])
    with pytest.raises(InputError, match=words):
        engine.infer(dataclasses.replace(batch, **change))
    assert engine.infer(collate([Example(np.array([1]), np.array([0]))]))["mlm"].shape == (0, 97)


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.parametrize("quantization_aware", [False, True])
def test_every_family_passes_the_start_up_check(kernels, family, quantization_aware):
    config = small_config(SPAN, family, quantization_aware=quantization_aware)
    weights = as_arrays(lively_weights(config))
    for dtype in "FLOAT", "BFLOAT16", "INT8":
        asked = DeviceOptions(kernels=kernels, dtype=dtype)
        assert open_session(asked, config, weights).description["kernels"] == kernels


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_the_start_up_check_passes_each_head_and_sees_a_fault_in_it(kernels, head, monkeypatch):
    config, infer = small_config(head), EngineSession.infer
    weights = as_arrays(lively_weights(config))
    for dtype in "FLOAT", "BFLOAT16", "INT8":
        open_session(DeviceOptions(kernels=kernels, dtype=dtype), config, weights)

    def faulty(self, batch):
        wrong = self.description["kernels"] != "portable" and self._spec.head == head
        return {name: logits + wrong for name, logits in infer(self, batch).items()}

    monkeypatch.setattr(EngineSession, "infer", faulty)
    with contextlib.nullcontext() if kernels == "portable" else pytest.raises(RunError, match="disagrees"):
        open_session(DeviceOptions(kernels=kernels, dtype="INT8"), config, weights)


@pytest.mark.parametrize("fault", [{"window": 4}, {"angles": None}, {"gated": False}, {"rotates": False}], ids=str)
def test_the_start_up_check_sees_a_fault_in_what_only_modernbert_uses(kernels, fault, monkeypatch):
    if kernels == "portable":
        pytest.skip("the portable kernels are the check's reference")
    infer, ((field, value),) = EngineSession.infer, fault.items()

    def faulty(self, batch):
        if self.description["kernels"] != "portable":
            layer = self._model.layers[0]
            setattr(layer if hasattr(layer, field) else layer.ff_in, field, value)
        return infer(self, batch)

    monkeypatch.setattr(EngineSession, "infer", faulty)
    config = small_config(SPAN, MODERNBERT)
    with pytest.raises(RunError, match=f"--kernels {instruction_sets()[instruction_sets().index(kernels) + 1]},"):
        open_session(DeviceOptions(kernels=kernels, dtype="INT8"), config, as_arrays(lively_weights(config)))
