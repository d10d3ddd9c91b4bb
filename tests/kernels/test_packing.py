"""The weights that the engine packs, read back from its arena, against their plain twins in PyTorch."""

import ctypes
from pathlib import Path

import numpy as np
import pytest
import torch

from briskbert.backends.engine.session import EngineSession
from briskbert.base.native import ENGINE, Kernels, Operands, instruction_sets
from briskbert.data.examples import collate
from briskbert.families.bert import BERT
from briskbert.families.modernbert import MODERNBERT
from briskbert.model.weights import as_arrays, rounded_weight
from briskbert.ops import quantization
from briskbert.ops.plain import rotary_angles
from briskbert.spec.heads import SPAN
from briskbert.spec.tensors import WORD_TABLE
from tests.helpers import lively_weights, random_examples, small_config

pytestmark = pytest.mark.parametrize("kernels", instruction_sets())
# These leave partial words, vectors, panels and groups. The arena has several huge pages, so the threads share it.
SIZES = {"hidden_size": 198, "ff_size": 2101, "vocab_length": 9001, "num_layers": 2}
PARTS = "qkv", "attention_out", "ff_in", "ff_out"


def read(address, dtype, *shape):
    return np.frombuffer(ctypes.string_at(address, int(np.prod(shape)) * np.dtype(dtype).itemsize), dtype).reshape(
        shape
    )


def unpacked(kernels, dense, dtype):
    """Returns the weight [outputs, inputs], and a function that reads any vector over the outputs."""
    panel, kernel = Kernels(ENGINE, (), kernels).panel, dense.kernel.contents
    per_word = Operands(kernel.operands).per_word
    width = panel // 2 if dense.gated else panel
    panels, words = -(-dense.outputs // width), -(-dense.inputs // per_word)

    def in_order(rows):
        halves = (
            rows.reshape(panels, panel // width, width, -1).swapaxes(0, 1).reshape(panel // width, panels * width, -1)
        )
        return halves[:, : dense.outputs].reshape(-1, halves.shape[2])

    packed = read(dense.weights, dtype, panels, words, panel, per_word).copy()
    if kernel.pack:  # `pair_words` stores each two words as [2 halves, vectors, 2 columns, 2 words].
        pairs = packed[:, : words // 2 * 2].reshape(panels, words // 2, 2, panel // 4, 2, 2, per_word)
        packed[:, : words // 2 * 2] = pairs.transpose(0, 1, 5, 3, 2, 4, 6).reshape(panels, -1, panel, per_word)
    weight = in_order(packed.swapaxes(1, 2))
    assert not weight[:, dense.inputs :].any()
    return weight[:, : dense.inputs], lambda address: in_order(read(address, np.float32, panels, panel))[:, 0]


def pack(kernels, dtype, family=BERT, **fields):
    config = small_config(SPAN, family, **SIZES | fields)
    weights = lively_weights(config)
    return config, weights, EngineSession(kernels, config, as_arrays(weights), dtype, 3)


def dense_layers(session):
    for index in range(SIZES["num_layers"]):
        for part in PARTS:
            yield f"layers.{index}.{part}", getattr(session._model.layers[index], part)


@pytest.mark.parametrize("family", [BERT, MODERNBERT], ids=["plain", "gated"])
def test_floats_are_copied_and_bf16_is_rounded_to_nearest(kernels, family):
    for dtype, narrow, bits in ("FLOAT", torch.float32, torch.int32), ("BFLOAT16", torch.bfloat16, torch.int16):
        _, weights, session = pack(kernels, dtype, family)
        for module, dense in dense_layers(session):
            expected = weights[f"{module}.weight"].to(narrow).view(bits).numpy()
            weight, by_output = unpacked(kernels, dense, expected.dtype)
            assert np.array_equal(weight, expected)
            assert np.array_equal(by_output(dense.bias), weights.get(f"{module}.bias", np.zeros(len(weight))))


def test_int8_has_exactly_the_plain_integers_and_scales(kernels):
    config, weights, session = pack(kernels, "INT8")
    for module, dense in dense_layers(session):
        plain, (values, by_output) = rounded_weight(config, weights, module), unpacked(kernels, dense, np.int8)
        assert np.array_equal(values, plain.values) and np.array_equal(by_output(dense.scales), plain.scales)
        assert np.array_equal(by_output(dense.weight_sums), values.sum(1)) and dense.smoothing is None
    values, scales = quantization.round_table(weights[WORD_TABLE])
    assert np.array_equal(read(session._model.words, np.uint8, *values.shape), values + 128)
    assert np.array_equal(read(session._model.word_scales, np.float32, *scales.shape), scales)


@pytest.mark.parametrize(("family", "learned"), [(BERT, True), (MODERNBERT, False), (MODERNBERT, True)])
def test_a_rotation_or_learned_scales_can_move_only_a_tie(kernels, family, learned, monkeypatch):
    """PyTorch adds a rotation's terms in another order, and its exponential may differ in the last bit."""
    config, weights, session = pack(kernels, "INT8", family, quantization_aware=learned)
    monkeypatch.setattr(quantization, "_round", lambda levels: levels)
    for module, dense in dense_layers(session):
        exact, (values, by_output) = rounded_weight(config, weights, module), unpacked(kernels, dense, np.int8)
        assert np.abs(values - exact.values.numpy()).max() < 0.5 + 1e-4
        np.testing.assert_allclose(by_output(dense.scales), exact.scales, rtol=1e-6)
        assert np.array_equal(by_output(dense.weight_sums), values.sum(1))
        if learned:
            np.testing.assert_allclose(read(dense.smoothing, np.float32, dense.inputs), exact.smoothing, rtol=2e-7)


def test_rotary_angles_are_the_plain_ones_and_layers_share_them(kernels):
    config = small_config(SPAN, MODERNBERT, hidden_size=192, num_layers=4, max_positional_length=8192)
    session = EngineSession(kernels, config, as_arrays(lively_weights(config)), "FLOAT", 2)
    tables = {(config.theta(index), session._model.layers[index].angles) for index in range(4)}
    assert len(tables) == 2
    for theta, address in tables:
        np.testing.assert_allclose(read(address, np.float32, 8192, 64), rotary_angles(theta, 64, 8192), atol=1e-6)


@pytest.mark.parametrize("offset", [1, 4])
def test_weights_may_be_unaligned_views_of_a_mapped_file_that_then_changes(kernels, offset):
    config = small_config()
    weights, batch = as_arrays(lively_weights(config)), collate(random_examples(config, [9]))
    Path("weights").write_bytes(bytes(offset) + b"".join(array.tobytes() for array in weights.values()))
    floats = np.memmap("weights", np.float32, "r", offset)
    views = np.split(floats, np.cumsum([array.size for array in weights.values()]))
    mapped = {name: view.reshape(weights[name].shape) for name, view in zip(weights, views, strict=False)}
    ours, right = (EngineSession(kernels, config, arrays, "INT8", 2) for arrays in (mapped, weights))
    Path("weights").write_bytes(bytes(offset + floats.nbytes))
    assert np.array_equal(ours.infer(batch)["mlm"], right.infer(batch)["mlm"])


def test_a_tensor_of_the_wrong_size_is_not_read(kernels):
    config = small_config()
    weights = as_arrays(lively_weights(config))
    with pytest.raises(ValueError, match="reshape"):
        EngineSession(kernels, config, weights | {WORD_TABLE: weights[WORD_TABLE][:5]}, "FLOAT", 1)


@pytest.mark.parametrize("dtype", ["FLOAT", "BFLOAT16", "INT8"])
@pytest.mark.parametrize("name", [WORD_TABLE, "layers.1.ff_out.weight"])
def test_a_nan_among_the_weights_reaches_the_answer(kernels, dtype, name):
    config = small_config(SPAN)
    weights, batch = as_arrays(lively_weights(config)), collate(random_examples(config, [1]))
    weights[name][:, 3] = np.nan
    assert np.isnan(EngineSession(kernels, config, weights, dtype, 1).infer(batch)["start"]).all()
