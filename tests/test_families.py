"""Each family and head against transformers, from a tiny random model that transformers wrote."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

import briskbert
from briskbert.backends.engine.session import EngineSession
from briskbert.base.native import instruction_sets
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.names import to_transformers
from briskbert.data.examples import collate
from briskbert.families import FAMILIES
from briskbert.model.encoder import Encoder
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, MASKED_LM, MULTI_LABEL, PRETRAINING, REGRESSOR, SPAN, TAGGER
from tests.helpers import (
    HEADS,
    SAMPLES,
    as_stored,
    assert_same_logits,
    gradients,
    in_new_process,
    in_transformers,
    padded_inputs,
    random_examples,
    transformers_logits,
    without_padding_rows,
    write,
)
from tests.nomic_span import NomicBertForQuestionAnswering

transformers.AutoModelForQuestionAnswering.register(transformers.NomicBertConfig, NomicBertForQuestionAnswering, True)

SIZES = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}
RATES = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.15}
LIKE_ROBERTA = SIZES | RATES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
CONFIGS = {
    "bert": SIZES | RATES,
    "roberta": LIKE_ROBERTA,
    "xlm-roberta": LIKE_ROBERTA | {"hidden_act": "relu"},  # which its heads do not follow
    "camembert": LIKE_ROBERTA,
    "distilbert": {"dim": 36, "hidden_dim": 50, "n_layers": 2, "n_heads": 3, "attention_dropout": 0.15},
    "electra": SIZES | RATES | {"embedding_size": 20, "hidden_act": "gelu_new"},
    "modernbert": SIZES
    | {"num_hidden_layers": 3, "global_attn_every_n_layers": 2, "local_attention": 12, "classifier_pooling": "mean"}
    | dict.fromkeys(["embedding_dropout", "mlp_dropout", "classifier_dropout"], 0.1)
    | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 0)
    | {"attention_dropout": 0.15, "intermediate_size": 70},
    "mpnet": SIZES | RATES,
    "deberta-v2": SIZES
    | RATES
    | {"relative_attention": True, "share_att_key": True, "position_biased_input": False, "norm_rel_ebd": "layer_norm"}
    | {"pos_att_type": ["p2c", "c2p"], "position_buckets": 16, "pooler_hidden_act": "relu"},
    "nomic_bert": SIZES | RATES | {"intermediate_size": 70},
}
CLASSES = {
    MASKED_LM: ("AutoModelForMaskedLM", {}),
    SPAN: ("AutoModelForQuestionAnswering", {}),
    CLASSIFIER: ("AutoModelForSequenceClassification", {"num_labels": 3}),
    REGRESSOR: ("AutoModelForSequenceClassification", {"num_labels": 1}),
    MULTI_LABEL: ("AutoModelForSequenceClassification", {"num_labels": 3, "problem_type": MULTI_LABEL.problem_type}),
    TAGGER: ("AutoModelForTokenClassification", {"num_labels": 3}),
}
TEXT = "The river's  water is cold, naïve 東京 and 🙂 Привет!"
each_family = pytest.mark.parametrize("family", FAMILIES)
each_head = pytest.mark.parametrize("head", CLASSES, ids=str)


def their_tokenizer(family):
    """Of the family's class, learned from the sample corpus."""
    if family == "modernbert":  # which has no class of its own
        learned = their_tokenizer("roberta")
        return transformers.PreTrainedTokenizerFast(
            tokenizer_object=learned.backend_tokenizer,
            model_input_names=["input_ids", "attention_mask"],
            **learned.special_tokens_map,
        )
    kind = getattr(transformers, FAMILIES[family].tokenizer_class)
    start = (
        {"vocab": {token: at for at, token in enumerate(["<s>", "<pad>", "</s>", "[UNK]"])}}
        if family == "mpnet"
        else {}
    )
    return kind(**start).train_new_from_iterator([(SAMPLES / "corpus/train.txt").read_text()], 400, show_progress=False)


def publish(family, head, with_tokenizer=False, **settings):
    torch.manual_seed(0)
    kind, labels = CLASSES[head]
    settings = {"vocab_size": 97, "max_position_embeddings": 66} | CONFIGS[family] | labels | settings
    if with_tokenizer:
        tokenizer = their_tokenizer(family)
        tokenizer.save_pretrained("model")
        settings |= {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, kind).from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():  # no zero bias and no unit gamma, which would hide a fault
        parameter.data = 0.2 * torch.randn_like(parameter) + name.lower().endswith("norm.weight")
    model.save_pretrained("model")
    return without_padding_rows(model.eval())


def examples_for(spec):
    examples = random_examples(spec, [19, 3, spec.max_positional_length, 1])
    examples[0].ids[[4, 5, 18]] = spec.padding_id or 0  # which a user's text may hold
    return examples


def their_loss(model, head, examples):
    """One example at a time, as transformers' span loss also counts padding."""
    losses, weights = [], [len(example.masked) if head is MASKED_LM else 1 for example in examples]
    for example in examples:
        names = {"start_positions": "start", "end_positions": "end"} if head is SPAN else {"labels": "label"}
        labels = {theirs: torch.from_numpy(example.labels[ours]) for theirs, ours in names.items()}
        if head is MASKED_LM:
            labels = {"labels": torch.full((1, len(example)), -100)}
            labels["labels"][0, example.masked] = torch.from_numpy(example.labels["mlm"])
        if head is MULTI_LABEL:
            labels = {"labels": labels["labels"][None].float()}
        if head is TAGGER:
            tags = torch.from_numpy(example.labels["tags"])
            labels, weights[len(losses)] = {"labels": tags.masked_fill(tags < 0, -100)[None]}, int((tags >= 0).sum())
        losses.append(model(**padded_inputs([example]), **labels).loss)
    return sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) / sum(weights)


@each_family
@each_head
def test_the_loss_and_every_gradient(family, head):
    theirs = publish(family, head)
    model = as_stored(open_checkpoint("model"))
    assert (model.spec.family.model_type, model.spec.head) == (family, head)
    assert_same_gradients(theirs, model, examples_for(model.spec), micro_batch_tokens=30)


def assert_same_gradients(theirs, model, examples, **values):
    spec = dataclasses.replace(model.spec, dropout_prob=0, attn_dropout_prob=0)
    loss = their_loss(theirs, spec.head, examples)
    loss.backward()
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters(remove_duplicate=False)}
    expected = revert_weight_conversion(theirs, expected)  # to the names in its files
    for kernels in "reference", "auto":
        result, ours = gradients(spec, model.weights, examples, kernels, **values)
        assert np.mean([term.mean_loss for term in result.stats.values()]) == pytest.approx(loss.item(), rel=1e-5)
        ours = to_transformers(spec.family, ours)
        assert sum(each.numel() for each in ours.values()) == theirs.num_parameters()  # a tied one has two names
        torch.testing.assert_close(ours, {name: expected[name] for name in ours}, rtol=1e-4, atol=1e-5)


@each_family
@each_head
def test_dropout_has_the_same_places_and_rates(family, head, monkeypatch):
    theirs, their_rates, our_rates = publish(family, head).train(), [], []
    model, real = as_stored(open_checkpoint("model")), Encoder._dropout
    examples = random_examples(model.spec, [5])
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: their_rates.append(p) or x)
    theirs(**padded_inputs(examples))
    monkeypatch.setattr(Encoder, "_dropout", lambda *values: our_rates.append(values[1]) or real(*values))
    gradients(model.spec, model.weights, examples)
    assert list(filter(None, our_rates)) == list(filter(None, their_rates))


@each_family
@each_head
def test_the_engine(family, head):
    theirs = publish(family, head)
    model = as_stored(open_checkpoint("model"))
    examples = examples_for(model.spec)
    expected = transformers_logits(theirs, examples)
    for kernels in instruction_sets():
        full, rounded = (
            EngineSession(kernels, model.spec, model.weights, dtype, 2).infer(collate(examples))
            for dtype in ("FLOAT", "INT8")
        )
        assert_same_logits(full, expected)
        for name, logits in full.items():
            assert 0 < np.linalg.norm(rounded[name] - logits) < 0.1 * max(1, np.linalg.norm(logits))


@pytest.mark.slow
@each_family
@each_head
def test_a_round_trip_through_our_folder_and_onnx(cli, family, head):
    theirs = publish(family, head)
    cli("convert --init-from model --output copy")
    cli("convert --init-from copy --output float.onnx")
    cli("convert --init-from copy --output int8.onnx --dtype int8")
    cli("convert --init-from float.onnx --output back")
    examples = examples_for(as_stored(open_checkpoint("model")).spec)
    expected, inputs = transformers_logits(theirs, examples), padded_inputs(examples)
    for source in "copy", "float.onnx", "back":
        assert_same_logits(briskbert.load(source, dtype="FLOAT").session.infer(collate(examples)), expected)
    assert_same_logits(transformers_logits(in_transformers("back"), examples), expected, tolerance=1e-5)
    for path, tolerance in ("float.onnx", 1e-4), ("int8.onnx", 0.8 if FAMILIES[family].usual.get("gated") else 0.4):
        graph, session = onnx.load(path).graph, onnxruntime.InferenceSession(path)
        read = {*(name for node in graph.node for name in node.input), *(output.name for output in graph.output)}
        assert all(read.intersection(node.output) for node in graph.node)
        outputs = session.run(None, {entry.name: inputs[entry.name].numpy() for entry in session.get_inputs()})
        for output, ours in zip(session.get_outputs(), outputs, strict=True):
            real = inputs["attention_mask"].bool() if "sequence" in output.shape else ...
            wanted = theirs(**inputs)[output.name]
            torch.testing.assert_close(torch.from_numpy(ours)[real], wanted[real], atol=tolerance, rtol=0)


@each_family
@pytest.mark.slow
def test_pretraining_goes_on_and_its_model_fine_tunes(cli, family):
    publish(family, MASKED_LM, with_tokenizer=True)
    short = "--training-steps 2 --batch-size 4 --max-examples 8"
    pretrained = cli(f"--init-from model {short} --whole-word-masking")
    assert "Starting fresh" not in pretrained.log or family == "bert"  # which gains a next-sentence head
    runs = {task: cli(f"--task {task} --init-from {pretrained.folder} {short}") for task in ("squad", "classification")}
    assert type(in_transformers(runs["squad"].folder / "model")).__name__.endswith("ForQuestionAnswering")

    folder = runs["classification"].folder / "model"
    tokenizer, source = map(transformers.AutoTokenizer.from_pretrained, (folder, "model"))
    pair, wanted = tokenizer(TEXT, TEXT[::-1]), source(TEXT, TEXT[::-1])
    assert pair == wanted or (family == "deberta-v2" and pair.input_ids == wanted.input_ids)  # which reads no segments
    cli(f"convert --init-from {folder} --output served.onnx")
    for text in TEXT, TEXT * 9:
        logits = in_transformers(folder)(**tokenizer(text, truncation=True, return_tensors="pt")).logits.detach()
        for served in folder, "served.onnx":
            (answer,) = briskbert.load(served, dtype="FLOAT", long_texts="cut").predict([text])
            assert answer["probability"] == pytest.approx(float(logits.softmax(1).max()), abs=1e-5)


def test_each_family_and_head_is_listed():
    assert CONFIGS.keys() == FAMILIES.keys() and set(CLASSES) == set(HEADS) - {PRETRAINING, EMBEDDER}


@pytest.mark.slow
@each_family
def test_several_processes_give_the_same_losses(cli, family):
    publish(family, MASKED_LM, with_tokenizer=True)
    flags = "--task classification --init-from model --training-steps 3 --learning-rate 1e-2 --dtype float"
    alone = cli(f"{flags} --batch-size 8")
    in_new_process(f"{flags} --batch-size 4 --replication-factor 2 --run-dir two")
    losses = [json.loads(line)["loss"] for line in Path("two/metrics.jsonl").read_text().splitlines()]
    assert losses == pytest.approx(alone.losses, rel=1e-4)


def test_a_longer_position_table_keeps_the_rows_before_the_first_position(cli):
    source = publish("roberta", MASKED_LM, with_tokenizer=True)
    theirs, first = source.roberta.embeddings.position_embeddings.weight, source.config.pad_token_id + 1
    run = cli("--init-from model --sequence-length 100 --training-steps 1 --learning-rate 0")
    ours = in_transformers(run.folder / "model").roberta.embeddings.position_embeddings.weight
    assert torch.equal(ours, torch.cat([theirs, theirs[first : 2 * first + 100 - 66]]))


def test_an_older_folder_with_only_a_vocabulary_and_merges(cli):
    publish("roberta", CLASSIFIER, with_tokenizer=True)
    expected = transformers.AutoTokenizer.from_pretrained("model")(TEXT, add_special_tokens=False).input_ids
    tokenizers.Tokenizer.from_file("model/tokenizer.json").model.save("model")
    for name in "tokenizer.json", "tokenizer_config.json":
        Path("model", name).unlink()
    write("model/special_tokens_map.json", json.dumps({"bos_token": {"content": "<s>", "lstrip": False}}))
    cli("convert --init-from model --output copy")
    assert transformers.AutoTokenizer.from_pretrained("copy")(TEXT, add_special_tokens=False).input_ids == expected
    assert open_checkpoint("model").tokenizer.encode([TEXT]) == [expected]


def test_an_electra_discriminator_fine_tunes_and_answers_nothing(cli):
    publish("electra", MASKED_LM, with_tokenizer=True)
    transformers.ElectraForPreTraining(transformers.AutoConfig.from_pretrained("model")).save_pretrained("model")
    cli.refuses("predict --init-from model 'the [MASK]'", "without a head")
    assert "discriminator_predictions" in cli("--task classification --init-from model --training-steps 1").log


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("--next-sentence true", "RoBERTa has no head"),
        ("--no-cls-layer", "cannot state it"),
        ("--backend popart", "RoBERTa"),
        ("convert --to popart --output a.onnx", "original BERT"),
    ],
)
def test_what_only_bert_does_is_refused_by_name(cli, command, words):
    publish("roberta", MASKED_LM, with_tokenizer=True)
    cli.refuses(f"{command} --init-from model", words)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "nomic_bert"])  # which has none
def test_another_head_is_refused_in_each_family(cli, family):
    config = transformers.AutoConfig.for_model(family, vocab_size=97, **CONFIGS[family])
    transformers.AutoModelForMultipleChoice.from_config(config).save_pretrained("model")
    cli.refuses("convert --init-from model --output copy", "chooses among")


def test_another_family_is_refused_by_name(cli):
    write("model/config.json", json.dumps({"model_type": "albert"}))
    write("model/model.safetensors", b"")
    cli.refuses("--init-from model", "albert", "xlm-roberta")
