"""The families with a term by relative position against transformers, at full reach, and their files as published."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

import briskbert
from briskbert.backends.engine.session import EngineSession
from briskbert.backends.training import Step
from briskbert.base.native import instruction_sets
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.data.examples import collate
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from briskbert.families import FAMILIES
from briskbert.spec.heads import CLASSIFIER, MASKED_LM, TAGGER
from briskbert.spec.relative import RelativeKind, RelativePositions
from tests.helpers import (
    as_stored,
    assert_same_logits,
    gradients,
    in_new_process,
    in_transformers,
    lively_weights,
    padded_inputs,
    random_examples,
    session_for,
    small_config,
    transformers_logits,
    write,
)
from tests.test_families import CLASSES, assert_same_gradients, publish

RELATIVE = [name for name, family in FAMILIES.items() if "relative" in family.usual]
each_relative = pytest.mark.parametrize("family", RELATIVE)
PUBLISHED = {"mpnet": {}, "deberta-v2": {"position_buckets": 256, "max_relative_positions": 512}}


def rows_for(relative, length):
    rows = relative.rows_by_distance(length)
    return np.pad(rows, length - 1 - len(rows) // 2, "edge")


@pytest.mark.parametrize("length", [1, 2, 91, 92, 93, 129, 512, 513, 5000])
def test_every_distance_has_transformers_row(length):
    ahead = torch.arange(1 - length, length)
    assert (
        rows_for(RelativePositions(RelativeKind.BIAS), length) == MPNetEncoder.relative_position_bucket(ahead)
    ).all()
    for buckets, distance in (256, 512), (256, 513), (8, 17), (10, 46), (32, 64), (256, 66), (128, 4096), (0, 20):
        theirs = make_log_bucket_position(-ahead, buckets, distance).long() if buckets else -ahead
        relative = RelativePositions(RelativeKind.PRODUCTS, buckets, distance)
        assert (rows_for(relative, length) == (theirs + relative.rows // 2).clamp(0, relative.rows - 1)).all()


@each_relative
@pytest.mark.parametrize("head", [pytest.param(h, marks=[pytest.mark.slow] * (h != TAGGER)) for h in CLASSES], ids=str)
def test_lengths_around_the_edges_of_the_buckets_and_past_the_last(cli, family, head):
    """The longest has every distance. The others end on either side of where the kinds of bucket change."""
    theirs = publish(family, head, max_position_embeddings=700, **PUBLISHED[family])
    model = as_stored(open_checkpoint("model"))
    examples = random_examples(model.spec, [8, 9, 91, 92, 129, 130, 513, 690])
    assert_same_gradients(theirs, model, examples, micro_batch_tokens=700)
    expected = transformers_logits(theirs, examples)
    for kernels, threads in zip(instruction_sets(), [1, 5] * 9, strict=False):
        session = EngineSession(kernels, model.spec, model.weights, "FLOAT", threads)
        assert_same_logits(session.infer(collate(examples)), expected)
        assert_same_logits(session.infer(collate(examples[-1:])), transformers_logits(theirs, examples[-1:]))
    cli("convert --init-from model --output a.onnx")
    graph = onnxruntime.InferenceSession("a.onnx")
    for inputs in map(padded_inputs, (examples[-1:], random_examples(model.spec, [1]))):
        ours = graph.run(None, {entry.name: inputs[entry.name].numpy() for entry in graph.get_inputs()})[0]
        np.testing.assert_allclose(ours, theirs(**inputs)[0].detach(), atol=1e-4)


@each_relative
def test_the_tables_dropout_follows_the_update_and_not_its_cut(family):
    config = small_config(CLASSIFIER, FAMILIES[family], dropout_prob=0.3)
    weights, examples = lively_weights(config), random_examples(config, [19, 3, 40, 7])
    whole, cut = (gradients(config, weights, examples, micro_batch_tokens=most)[1] for most in (200, 40))
    torch.testing.assert_close(whole, cut, atol=1e-5, rtol=1e-4)
    session = session_for(config, weights)
    first, second = (result.stats["label"].mean_loss for result in session.run(Step([examples] * 2, 0.0)))
    assert (first != second) == (config.relative_kind is RelativeKind.PRODUCTS)


@each_relative
def test_validation_projects_the_table_again_after_an_update(family):
    config = small_config(CLASSIFIER, FAMILIES[family])
    session, examples = session_for(config, lively_weights(config)), random_examples(config, [19, 3])
    for _ in range(2):
        session.run(Step([examples], 0.1))
        fresh = session_for(config, session.weights())
        assert_same_logits(session.infer(collate(examples)), fresh.infer(collate(examples)), 0)


@pytest.mark.slow
@each_relative
def test_every_stage_of_a_pipeline_trains_the_one_table(cli, family):
    publish(family, MASKED_LM, with_tokenizer=True)
    flags = "--task regression --init-from model --training-steps 3 --learning-rate 1e-2 --dtype float --batch-size 8"
    alone = cli(flags)
    in_new_process(f"{flags} --pipeline-stages 2 --recompute --run-dir two")
    lines = list(map(json.loads, Path("two/metrics.jsonl").read_text().splitlines()))
    for name in "loss", "grad_norm":
        assert [line[name] for line in lines] == pytest.approx([line[name] for line in alone.metrics], rel=1e-4)


def test_a_deberta_that_trains_on_longer_texts_keeps_its_buckets(cli):
    theirs = publish("deberta-v2", MASKED_LM, with_tokenizer=True)
    run = cli("--init-from model --sequence-length 150 --training-steps 1 --learning-rate 0 --batch-size 2")
    model = briskbert.load(run.folder, dtype="float")
    examples = random_examples(dataclasses.replace(model.spec, vocab_length=50), [150])
    expected = transformers_logits(theirs, examples)
    assert_same_logits(model.session.infer(collate(examples)), expected)
    assert_same_logits(transformers_logits(in_transformers(run.folder / "model"), examples), expected)


def change_config(**changes):
    content = json.loads(Path("model/config.json").read_text()) | changes
    Path("model/config.json").write_text(json.dumps({key: value for key, value in content.items() if value != ...}))


def assert_answers_like(theirs):
    model = briskbert.load("model", dtype="float")
    examples = random_examples(model.spec, [40, 7])
    assert_same_logits(model.session.infer(collate(examples)), transformers_logits(theirs, examples))


def test_a_deberta_as_microsoft_stores_it():
    theirs = publish("deberta-v2", CLASSIFIER, pooler_hidden_act="gelu")
    weights = safetensors.numpy.load_file("model/model.safetensors")
    unread = "position_embeddings.weight", "position_embeddings._weight", "word_embeddings._weight", "position_ids"
    names = (
        *(f"deberta.embeddings.{name}" for name in unread),
        "mask_predictions.dense.weight",
        "lm_predictions.lm_head.bias",
    )
    Path("model/model.safetensors").unlink()
    stored = weights | dict.fromkeys(names, np.ones((66, 36), np.float32))
    torch.save({name: torch.tensor(array) for name, array in stored.items()}, "model/pytorch_model.bin")
    change_config(pos_att_type="p2c|c2p", architectures=..., pooler_hidden_act=..., legacy=...)
    assert_answers_like(theirs)


def test_a_nomic_model_with_gpt2s_keys_alone_keeps_both_kinds_true(cli):
    rope = {"rope_type": "default", "rope_theta": 77.0}
    theirs = publish("nomic_bert", CLASSIFIER, hidden_act="gelu", layer_norm_eps=1e-2, rope_parameters=rope)
    gone = "hidden_size", "num_attention_heads", "num_hidden_layers", "hidden_act", "layer_norm_eps", "rope_parameters"
    own = {
        "n_embd": 36,
        "n_head": 3,
        "n_layer": 2,
        "layer_norm_epsilon": 1e-2,
        "rotary_emb_base": 77,
        "n_positions": 90,
    }
    change_config(
        **dict.fromkeys(gone, ...), **own, activation_function="geglu", prenorm=False, rotary_emb_fraction=1.0
    )
    weights = safetensors.numpy.load_file("model/model.safetensors")
    renamed = {name.replace("nomic_bert.", "bert."): array for name, array in weights.items()}
    safetensors.numpy.save_file(renamed, "model/model.safetensors")
    assert_answers_like(theirs)
    write("vocab.txt", "\n".join([*SPECIAL_TOKENS, "the"]))
    run = cli("--task regression --init-from model --vocab-file vocab.txt --num-layers 1 --training-steps 1")
    written = run.json("model/config.json")
    assert {key: written[key] for key in own} == own | {"n_layer": 1} and written["num_hidden_layers"] == 1
    cli.refuses("--task classification --init-from model --attention-bias true", "--attention-bias", "cannot state")


VARIANTS = {
    "deberta-v2": {
        "conv_kernel_size": 3,
        "share_att_key": False,
        "position_biased_input": ...,
        "relative_attention": ...,
        "norm_rel_ebd": "none",
        "pos_att_type": "c2p",
        "type_vocab_size": 2,
        "embedding_size": 20,
        "attention_head_size": 8,
        "position_buckets": 1,
        "max_relative_positions": "far",
    },
    "mpnet": {"relative_attention_num_buckets": 64},
    "nomic_bert": {
        **dict.fromkeys(["prenorm", "rotary_emb_interleaved", "qkv_proj_bias", "mlp_fc1_bias", "use_rms_norm"], True),
        "rotary_emb_fraction": 0.5,
        "rotary_scaling_factor": 2,
        "moe_every_n_layers": 2,
        "head_dim": 8,
    },
}


@pytest.mark.parametrize("family", VARIANTS)
def test_a_variant_is_refused_by_its_key(cli, family):
    publish(family, CLASSIFIER)
    sound = Path("model/config.json").read_text()
    for key, value in VARIANTS[family].items():
        Path("model/config.json").write_text(sound)
        change_config(**{key: value})
        cli.refuses("convert --init-from model --output copy", f"key {key}:")
