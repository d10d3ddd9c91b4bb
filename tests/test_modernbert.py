"""What ModernBERT and its recipe add. tests/test_families.py holds each of its heads to transformers."""

import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
import transformers

import briskbert
from briskbert.backends.engine.session import EngineSession
from briskbert.base.native import instruction_sets
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.names import to_transformers
from briskbert.config.resolve import make_options
from briskbert.data.examples import collate
from briskbert.model.weights import as_arrays
from briskbert.optim.schedules import Schedules
from briskbert.spec.heads import CLASSIFIER, MASKED_LM, SPAN
from tests.helpers import (
    FINE_TUNING_TASKS,
    KERNELS,
    SAMPLES,
    TINY,
    as_stored,
    assert_same_logits,
    gradients,
    in_new_process,
    in_transformers,
    lively_weights,
    padded_inputs,
    random_examples,
    session_for,
    transformers_logits,
    write,
)
from tests.test_families import publish, their_loss

MODERN = f"--config pretrain_modern_tiny {TINY} --steps-per-log 1"
ALL_BIASES = dict.fromkeys(["attention_bias", "mlp_bias", "norm_bias", "classifier_bias"], True)


def without_dropout():
    model = as_stored(open_checkpoint("model"))
    return dataclasses.replace(model.spec, dropout_prob=0, attn_dropout_prob=0), model.weights


def edit_config(*removed, **changes):
    content = json.loads(Path("model/config.json").read_text())
    write("model/config.json", json.dumps({key: content[key] for key in content.keys() - set(removed)} | changes))


@pytest.mark.parametrize("kernels", KERNELS)
def test_every_gradient_below_at_and_above_the_window_in_any_cut(kernels):
    theirs = publish("modernbert", MASKED_LM, local_attention=128, max_position_embeddings=256)
    spec, weights = without_dropout()
    examples = random_examples(spec, [20, 64, 65, 66, 128, 129, 130, 256])
    loss = their_loss(theirs, MASKED_LM, examples)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    for tokens in 1, 300, 1000:
        result, ours = gradients(spec, weights, examples, kernels, micro_batch_tokens=tokens)
        assert result.stats["mlm"].mean_loss == pytest.approx(loss.item(), rel=1e-5)
        torch.testing.assert_close(to_transformers(spec.family, ours), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (CLASSIFIER, ALL_BIASES | {"classifier_pooling": "cls", "classifier_activation": "relu"}),
        (MASKED_LM, {"decoder_bias": False, "hidden_activation": "gelu_new", "norm_eps": 0.01}),
        (SPAN, {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"], "local_attention": 5}),
        (SPAN, {"global_rope_theta": 50.0, "local_rope_theta": 7.0, "num_hidden_layers": 1}),
    ],
)
def test_each_setting_of_its_config_is_followed_and_written_again(cli, head, settings):
    theirs = publish("modernbert", head, **settings)
    cli("convert --init-from model --output served.onnx")
    cli("convert --init-from served.onnx --output back")
    examples = random_examples(as_stored(open_checkpoint("model")).spec, [40, 3])
    expected = transformers_logits(theirs, examples)
    for backend in "engine", "pytorch":
        assert_same_logits(
            briskbert.load("model", dtype="FLOAT", backend=backend).session.infer(collate(examples)), expected
        )
    assert_same_logits(transformers_logits(in_transformers("back"), examples), expected, tolerance=1e-5)
    inputs = padded_inputs(examples[:1])
    served = onnxruntime.InferenceSession("served.onnx").run(
        None, {n: inputs[n].numpy() for n in ("input_ids", "attention_mask")}
    )
    np.testing.assert_allclose(served[0], theirs(**inputs)[0].detach(), atol=1e-4)


def test_the_keys_of_release_4_are_read():
    publish("modernbert", SPAN)
    edit_config("layer_types", "rope_parameters", global_rope_theta=5e4, local_rope_theta=None)
    edit_config(global_attn_every_n_layers=2, position_embedding_type="sans_pos")
    spec = as_stored(open_checkpoint("model")).spec
    assert [(spec.window(layer), spec.theta(layer)) for layer in range(3)] == [(None, 5e4), (6, 5e4), (None, 5e4)]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "scaled by yarn"),
        ({"rope_parameters": {"full_attention": {"rope_type": "linear"}}}, "scaled by linear"),
        ({"rope_parameters": [1]}, "rope_parameters"),
        ({"layer_types": ["chunked_attention"]}, "layer_types"),
        ({"local_attention": -1}, "local_attention"),
        ({"classifier_pooling": "max"}, "classifier_pooling"),
        ({"hidden_activation": "mish"}, "'mish'"),
        ({"is_causal": True}, "decoder"),
        ({"num_attention_heads": 4}, "rotary"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(cli, changes, words):
    publish("modernbert", CLASSIFIER)
    edit_config(**changes)
    cli.refuses("convert --init-from model --output copy", words)


def test_a_decoder_that_is_not_the_word_table_answers_nothing(cli):
    publish("modernbert", MASKED_LM, with_tokenizer=True, tie_word_embeddings=False)
    cli.refuses("predict --init-from model 'the <mask>'", "without a head")


def wide_model(**fields):
    """Wide enough to rotate, with columns left over after the last whole group."""
    publish("modernbert", SPAN, hidden_size=144, intermediate_size=200, num_hidden_layers=2)
    spec = dataclasses.replace(without_dropout()[0], **fields)
    weights = {name: tensor / 3 if tensor.dim() == 2 else tensor for name, tensor in lively_weights(spec).items()}
    return spec, weights, collate(random_examples(spec, [60, 9]))


def error(ours, right):
    return np.linalg.norm(ours["start"] - right["start"]) / np.linalg.norm(right["start"])


@pytest.mark.parametrize("kernels", instruction_sets())
def test_int8_is_what_quantisation_aware_training_imitates(kernels):
    spec, weights, batch = wide_model(quantization_aware=True)
    imitated = session_for(spec, weights, "reference", inference=True).infer(batch)
    rounded, full = (EngineSession(kernels, spec, as_arrays(weights), t, 2).infer(batch) for t in ("INT8", "FLOAT"))
    assert error(rounded, imitated) < 0.3 * error(rounded, full)


def test_a_model_from_scratch_opens_in_transformers(cli):
    run = cli(f"{MODERN} --training-steps 30")
    assert run.losses[-1] < run.losses[0] - 0.1 and "No effect" not in run.log
    folder, text = run.folder / "model", "The water of the [MASK] is cold, and it runs to the sea."
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    assert "token_type_ids" not in inputs
    best = transformers.pipeline("fill-mask", str(folder))(text)[0]
    (answer,) = briskbert.load(folder, dtype="FLOAT").predict(text, top=1)
    assert answer["masks"] == [pytest.approx({best["token_str"]: best["score"]}, abs=1e-5)]
    for task in FINE_TUNING_TASKS:
        assert cli(f"--task {task} --init-from {folder} --training-steps 2 --dtype int8").scores["examples"]


def test_the_architecture_alone_gives_the_base_model(cli):
    config = cli("--architecture modernbert --generated-data --inference --max-examples 1 --hidden-size 24").json(
        "config.json"
    )
    shape = [config[key] for key in ("num_layers", "ff_size", "dropout_prob", "next_sentence", "max_positional_length")]
    assert shape == [22, 36, 0, False, 8192]


def test_options_that_do_not_fit_the_family(cli, pretrained):
    cli.refuses(f"--architecture modernbert --init-from {pretrained}", "is a BERT")
    cli.refuses(f"{MODERN} --backend popart", "ModernBERT")
    cli.refuses(f"{MODERN} --next-sentence true", "ModernBERT has no head")
    idle = "--local-attention 4 --word-frequency-bias --lr-decay 0.5"
    log = cli(f"--init-from {pretrained} {idle} --sequence-length 48 --training-steps 1").log
    assert all(f"No effect here: {flag}" in log for flag in idle.split() if flag.startswith("--"))
    assert (
        "No effect here: --positional"
        in cli(f"{MODERN} --positional-embedding-init-fn transformer --training-steps 1").log
    )


def test_the_decoder_starts_from_the_word_frequencies(cli):
    corpus = write("corpus.txt", "Red red red fish blue fish red red red.\n" * 50)
    run = cli(f"{MODERN} --input-files {corpus} --training-steps 1 --learning-rate 0")
    tokens = (run.folder / "model/vocab.txt").read_text().split()
    bias = safetensors.torch.load(run.weights)["decoder.bias"]
    shares = {
        word: math.exp(bias[tokens.index(word)] - bias[tokens.index("blue")]) for word in ("red", "fish", "[PAD]")
    }
    assert shares == pytest.approx({"red": 300.5 / 50.5, "fish": 100.5 / 50.5, "[PAD]": 0.5 / 50.5}, rel=1e-4)


def test_the_rates_of_warm_up_stable_and_decay():
    options = make_options(learning_rate=1, lr_schedule="wsd", lr_warmup=0.2, lr_decay=0.4).optim
    rates = list(map(Schedules(options, 10, 10).learning_rate, range(10)))
    assert rates == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.5, 1 - 0.5**0.5, 1 - 0.75**0.5])


@pytest.mark.slow
def test_a_finished_run_made_longer_equals_one_that_was_planned_so(cli):
    command = f"{MODERN} --steps-per-save 1 --keep-checkpoints 1 --lr-decay 0.3"
    whole = cli(f"{command} --training-steps 20 --lr-warmup 0.1")
    cli(f"{command} --training-steps 10 --lr-warmup 0.2 --run-dir run --resume")
    assert sorted(path.name for path in Path("run/checkpoints").glob("step-*")) == ["step-10", "step-7"]
    longer = cli(f"{command} --training-steps 20 --lr-warmup 0.2 --run-dir run --resume")
    assert "Resuming after step 7" in longer.log and "WARNING" not in longer.log
    assert (longer.weights, longer.losses) == (whole.weights, whole.losses)
    Path("run/checkpoints/step-14/model.safetensors").write_bytes(b"")
    last = cli(f"{command} --training-steps 30 --lr-warmup 0.2 --run-dir run --resume")
    assert "returns to its peak" in last.log and "Resuming after step 20" in last.log


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--pipeline-stages 2", "--replication-factor 2 --batch-size 4 --recompute"])
def test_other_layouts_train_alike_and_can_be_made_longer(cli, layout):
    command = f"{MODERN} --dtype float --lr-warmup 0 --lr-decay 0.5 --input-files {SAMPLES / 'corpus/train.txt'}"
    for steps in 4, 6:
        in_new_process(f"{command} {layout} --training-steps {steps} --run-dir two --resume")
    losses = [json.loads(line)["loss"] for line in Path("two/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(cli(f"{command} --training-steps 6").losses, rel=1e-4)
