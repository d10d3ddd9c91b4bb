"""Each back end follows every field of a model's spec, or refuses it. None may ignore one."""

import dataclasses

import numpy as np
import onnxruntime
import pytest

from briskbert.backends.engine import session as engine
from briskbert.backends.popart import session as popart
from briskbert.data.examples import collate
from briskbert.families import FAMILIES
from briskbert.graph.serving import serving_graph
from briskbert.model.weights import as_arrays
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, MASKED_LM, TAGGER, Embedding
from briskbert.spec.model import FIELDS, OF_EVERY_MODEL, ModelSpec
from briskbert.spec.relative import RelativeKind, RelativePositions
from tests.helpers import (
    assert_same_logits,
    lively_weights,
    padded_inputs,
    random_examples,
    session_for,
    small_config,
)

MODERN, LOCAL = {"family": FAMILIES["modernbert"]}, {"local_layers": (True,), "local_attention": 6}
BIAS, PRODUCTS = RelativePositions(RelativeKind.BIAS), RelativePositions(RelativeKind.PRODUCTS, 8, 20)
# A field, another value for it, and what else a BERT classifier needs so that it matters.
CHANGES = [
    ("family", FAMILIES["distilbert"], {}),
    ("head", TAGGER, {}),
    ("labels", ("a", "b"), {}),
    ("embedding", Embedding(("max",), unit_length=True), {"head": EMBEDDER}),
    ("vocab_length", 99, {"head": MASKED_LM}),
    ("hidden_size", 48, {}),
    ("embedding_size", 20, {}),
    ("ff_size", 23, {}),
    ("num_layers", 1, {}),
    ("attention_heads", 2, {}),
    ("max_positional_length", 50, {}),
    ("padding_id", 3, {}),
    ("segment_types", 3, {}),
    ("activation_type", "Silu", {}),
    ("relu_leak", 0.4, {"activation_type": "LRelu"}),
    ("layer_norm_eps", 0.1, {}),
    ("attention_bias", False, {}),
    ("no_cls_layer", True, {"head": MASKED_LM}),
    ("projection_bias", False, {"head": MASKED_LM}),
    ("pre_norm", True, {}),
    ("gated", True, {}),
    ("ff_bias", False, {}),
    ("norm_bias", False, {"relative": PRODUCTS}),
    ("local_layers", (False, True), {"local_attention": 6}),
    ("local_attention", 10, LOCAL),
    ("global_theta", 50.0, {}),
    ("local_theta", 7.0, LOCAL | {"global_theta": 50.0}),
    ("relative", BIAS, {}),
    ("relative", BIAS, LOCAL),
    ("relative", PRODUCTS, LOCAL),
    ("relative", dataclasses.replace(PRODUCTS, distance=9), {"relative": PRODUCTS}),
    ("head_activation", "Relu", MODERN),
    ("head_bias", True, MODERN),
    ("classifier_pooling", "mean", {}),
]
# These change how a model trains, and not what it then answers in floats.
OF_TRAINING = {
    *("positional_embedding_init_fn", "dropout_prob", "attn_dropout_prob", "drops_attention_output"),
    *("update_embedding_dict", "quantization_aware"),
}


def test_each_field_is_listed():
    assert {field for field, _, _ in CHANGES} | OF_TRAINING == FIELDS


@pytest.mark.parametrize(("field", "value", "others"), CHANGES, ids=[field for field, _, _ in CHANGES])
def test_a_changed_field_is_followed_or_refused(tmp_path, field, value, others):
    before = small_config(**{"head": CLASSIFIER} | others)
    spec = dataclasses.replace(before, **{field: value})
    weights, examples = lively_weights(spec), random_examples(before, [33])
    batch = collate(examples)
    expected, unchanged = (
        session_for(each, lively_weights(each), "reference", inference=True).infer(batch) for each in (spec, before)
    )
    (logits,), (earlier,) = expected.values(), unchanged.values()
    assert logits.shape != earlier.shape or np.abs(logits - earlier).max() > 1e-3
    assert_same_logits(session_for(spec, weights, inference=True).infer(batch), expected)
    assert engine.unsupported(spec) is None
    assert_same_logits(engine.EngineSession("portable", spec, as_arrays(weights), "FLOAT", 1).infer(batch), expected)

    serving_graph(spec, weights).save(tmp_path / "a.onnx", {})
    graph, inputs = onnxruntime.InferenceSession(tmp_path / "a.onnx"), padded_inputs(examples)
    found = graph.run(None, {entry.name: inputs[entry.name].numpy() for entry in graph.get_inputs()})[-1][0]
    found = found[examples[0].masked] if spec.head == MASKED_LM else found
    np.testing.assert_allclose(found.reshape(logits.shape), logits, atol=1e-4)
    # tests/popart_backend compares those that PopART follows with PyTorch.
    assert field in OF_EVERY_MODEL | {"segment_types"} or popart.unsupported(spec)


@pytest.mark.parametrize("backend", [engine, popart])
def test_a_new_field_is_refused_until_a_back_end_lists_it(backend):
    extended = dataclasses.make_dataclass("Extended", [("alibi", bool, False)], bases=(ModelSpec,), frozen=True)
    assert backend.unsupported(extended(FAMILIES["bert"])) is None
    assert "alibi" in backend.unsupported(extended(FAMILIES["bert"], alibi=True))
