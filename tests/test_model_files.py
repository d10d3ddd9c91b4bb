"""Each key and file that changes an answer in transformers or sentence-transformers is followed, or refused by name."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

import briskbert
from briskbert.data.tokenizer_files import load_tokenizer
from briskbert.spec.heads import MASKED_LM
from tests import test_families
from tests.helpers import write
from tests.test_foreign_models import our_probability, publish, their_probability

QUERY, TEXTS = "the drug helps the drug", ["the drug", "helps schon the zolix drug helps the drug", "Zol [SEP] the"]
PAIRS = [(QUERY, text) for text in TEXTS]
ENCODER, GENERAL = "sentence_bert_config.json", "config_sentence_transformers.json"
SIGMOID, IDENTITY = "torch.nn.modules.activation.Sigmoid", "torch.nn.modules.linear.Identity"


def edit(name, **values):
    write(name, json.dumps((json.loads(Path(name).read_text()) if Path(name).exists() else {}) | values))


def ours(folder, **options):
    return briskbert.load(folder, dtype="FLOAT", threads=1, **options)


def scores(model, **arguments):
    return [entry["score"] for entry in sorted(model.rank(QUERY, TEXTS, **arguments), key=lambda each: each["index"])]


def embedder(kind="BertModel", *modules):
    """The folder `theirs`, whose weights keep the head of this kind."""
    publish(kind)
    parts = [Transformer("model"), Pooling(32, "cls"), *modules]
    SentenceTransformer(modules=parts).save("theirs", create_model_card=False)
    for name in "model.safetensors", "config.json":
        shutil.copy(Path("model", name), "theirs")


def cross_encoder(**settings):
    publish(num_labels=settings.pop("num_labels", 1))
    CrossEncoder("model", **settings).save("theirs", create_model_card=False)


def assert_embeds_and_ranks_alike(folder, original="theirs"):
    theirs, model = SentenceTransformer(original), ours(folder, long_texts="cut")
    np.testing.assert_allclose(model.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)
    wanted = theirs.similarity(theirs.encode_query([QUERY]), theirs.encode_document(TEXTS))[0]
    np.testing.assert_allclose(scores(model), wanted, atol=1e-4)


@pytest.mark.parametrize("kind", ["BertForPreTraining", "BertForMaskedLM"])
def test_modules_win_over_a_pretraining_head(cli, kind):
    embedder(kind, Dense(32, 8), Normalize())
    cli("convert --init-from theirs --output copy")
    assert_embeds_and_ranks_alike("theirs")
    assert_embeds_and_ranks_alike("theirs", "copy")
    masked = [cli(f"predict --init-from {name} 'the [MASK]'").lines for name in ("model", "theirs --task pretraining")]
    assert masked[0] == masked[1]


def test_a_classifier_with_modules_does_both():
    embedder("BertForSequenceClassification", Normalize())
    assert our_probability("theirs", QUERY) == their_probability("model", QUERY)
    wanted = SentenceTransformer("theirs").encode(TEXTS)
    np.testing.assert_allclose(ours("theirs", task="embedding").embed(TEXTS), wanted, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"query_length": 5, "document_length": 7},
        {"query_length": 5, "max_seq_length": 9, "processing_kwargs": {"text": {"max_length": 6, "padding": True}}},
        {"max_seq_length": 5, "document_length": 9},
        {"max_seq_length": 9, "tokenizer_args": {"model_max_length": 5}, "model_args": {"trust_remote_code": True}},
        {"processing_kwargs": {"common": {"max_length": 5}}},
        {"do_lower_case": True},
    ],
    ids=str,
)
def test_the_encoders_settings_hold_here_and_in_a_copy(cli, settings):
    embedder()
    edit("theirs/tokenizer_config.json", do_lower_case=False)
    edit(f"theirs/{ENCODER}", **settings)
    cli("convert --init-from theirs --output copy")
    assert_embeds_and_ranks_alike("theirs")
    assert_embeds_and_ranks_alike("theirs", "copy")


def test_the_encoders_settings_under_an_older_name():
    embedder()
    Path("theirs", ENCODER).unlink()
    edit("theirs/sentence_xlm-roberta_config.json", max_seq_length=5)
    assert_embeds_and_ranks_alike("theirs")


@pytest.mark.parametrize("default", [None, "query"])
def test_a_copy_names_the_prompts_that_we_rank_with(cli, default):
    embedder()
    edit(f"theirs/{GENERAL}", prompts={"query": "zol "} | ({} if default else {"passage": "schon "}))
    edit(f"theirs/{GENERAL}", default_prompt_name=default)
    cli("convert --init-from theirs --output copy")
    assert_embeds_and_ranks_alike("theirs", "copy")
    assert SentenceTransformer("copy").prompts["document"] == ("zol " if default else "schon ")


def test_other_ways_to_embed_are_refused_by_name(cli):
    embedder("BertForMaskedLM", Dense(32, 8), Normalize())
    shutil.copytree("theirs", "sound")
    pooler = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    for name, settings, words in (
        (ENCODER, {"modality_config": pooler}, "pooler_output"),
        (ENCODER, {"config_args": {"num_hidden_layers": 0}}, "num_hidden_layers"),
        (ENCODER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (ENCODER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (ENCODER, {"a_key_of_a_later_release": 1}, "a_key_of_a_later_release"),
        (GENERAL, {"model_type": "MultiVectorEncoder"}, "MultiVectorEncoder"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "Dense module on token_embeddings"),
        ("3_Normalize/config.json", {"module_output_name": "other"}, "Normalize module on other"),
    ):
        shutil.copytree("sound", "theirs", dirs_exist_ok=True)
        edit(f"theirs/{name}", **settings)
        cli.refuses("predict --init-from theirs --task embedding drug", words)
        with pytest.raises(briskbert.InputError, match=words):
            ours("theirs").rank(QUERY, TEXTS)
    SparseEncoder("model").save("splade", create_model_card=False)
    cli.refuses("predict --init-from splade --task embedding drug", "SpladePooling")
    assert "lacks the modules" in cli("convert --init-from splade --output copy").log


def test_a_setfit_classifier_gives_vectors_only_when_asked(cli):
    embedder("BertModel", Normalize())
    wanted = SentenceTransformer("theirs").encode(["drug"])[0]
    write("theirs/model_head.pkl", b"")
    for command in "predict drug", "convert --output copy":
        cli.refuses(f"{command} --init-from theirs", "SetFit", "--task embedding")
    (answer,) = cli("predict --init-from theirs --task embedding --dtype float drug").lines
    np.testing.assert_allclose(answer["embedding"], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "is_stated"),
    [
        ({}, False),
        ({"sbert_ce_default_activation_function": IDENTITY}, True),
        ({"sentence_transformers": {"activation_fn": SIGMOID}, "problem_type": "regression"}, True),
        (None, True),
    ],
    ids=["nothing", "identity", "sigmoid", "modules"],
)
def test_one_output_is_scored_as_by_both_libraries(cli, settings, is_stated):
    if settings is None:
        cross_encoder()
    else:
        publish(num_labels=1, folder="theirs", **settings)
    cli("convert --init-from theirs --output a.onnx")
    cli("convert --init-from a.onnx --output copy")
    wanted, inputs = CrossEncoder("theirs").predict(PAIRS), [{"text": a, "text_pair": b} for a, b in PAIRS]
    logits = CrossEncoder("theirs").predict(PAIRS, activation_fn=torch.nn.Identity())
    for folder in "theirs", "copy":
        answers = ours(folder).predict(PAIRS)
        assert [answer["value" if is_stated else "probability"] for answer in answers] == pytest.approx(
            wanted, abs=1e-5
        )
        assert scores(ours(folder)) == pytest.approx(wanted, abs=1e-5)
        assert scores(ours(folder, value_activation="identity")) == pytest.approx(logits, abs=1e-5)
    assert is_stated or [answer["value"] for answer in answers] == pytest.approx(logits, abs=1e-5)
    assert CrossEncoder("copy").predict(PAIRS) == pytest.approx(wanted, abs=1e-5)
    piped = [transformers.pipeline("text-classification", folder)(inputs) for folder in ("theirs", "copy")]
    assert [each["score"] for each in piped[1]] == pytest.approx([each["score"] for each in piped[0]], abs=1e-5)


def test_a_regressor_that_we_train_gives_its_plain_number_everywhere(cli):
    cross_encoder()
    edit("theirs/config.json", sentence_transformers={"activation_fn": SIGMOID})
    write("a.csv", "a,b,score\n" + "".join(f"{QUERY},{text},{at * 2}\n" for at, text in enumerate(TEXTS)))
    files = "--input-files a.csv --validation-files a.csv --text-columns a b --dtype float --threads 1"
    scored = cli(f"--init-from theirs {files} --no-training").json("predictions.json")
    assert list(scored.values()) == pytest.approx(CrossEncoder("theirs").predict(PAIRS), abs=1e-5)
    run = cli(f"--init-from theirs {files} --training-steps 1")
    folder, values = str(run.folder / "model"), list(run.json("predictions.json").values())
    assert ours(folder).predict(PAIRS) == [{"value": pytest.approx(value, abs=1e-5)} for value in values]
    assert CrossEncoder(folder).predict(PAIRS) == pytest.approx(values, abs=1e-5)
    piped = transformers.pipeline("text-classification", folder)([{"text": a, "text_pair": b} for a, b in PAIRS])
    assert [each["score"] for each in piped] == pytest.approx(values, abs=1e-5)


def test_other_cross_encoders_are_refused_by_name(cli):
    for settings, words in (
        ({"activation_fn": torch.nn.Tanh()}, "tanh"),
        ({"activation_fn": torch.nn.Sigmoid(), "num_labels": 3}, "sigmoid"),
        ({"prompts": {"query": "so "}, "default_prompt_name": "query"}, "'so '"),
    ):
        cross_encoder(**settings)
        cli.refuses("predict --init-from theirs drug --text-pair helps", words)
    score = Dense(32, 1, activation_function=None, module_output_name="scores")
    CrossEncoder(modules=[Transformer("model"), Pooling(32, "cls"), score]).save("modular", create_model_card=False)
    with pytest.raises(briskbert.InputError, match="CrossEncoder of the modules Transformer, Pooling, Dense"):
        ours("modular").rank(QUERY, TEXTS)


def test_adapters_and_quantised_or_uneven_models_are_refused_by_name(cli):
    for key in "quantization_config", "pruned_heads", "per_layer_config", "configuration_files":
        publish()
        edit("model/config.json", **{key: {"0": [1]}})
        cli.refuses("predict --init-from model drug", key)
    publish()
    tensors, name = load_file("model/model.safetensors"), "bert.encoder.layer.0.output.dense.weight"
    save_file(tensors | {name: (tensors[name] * 100).to(torch.int8)}, "model/model.safetensors")
    cli.refuses("predict --init-from model drug", "quantised", "int8")
    publish(files={"tokenizer_config.json": {"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}})
    cli.refuses("predict --init-from model drug", "fast_tokenizer_files")
    publish(folder="adapted", files={"adapter_config.json": {"peft_type": "LORA"}})
    cli.refuses("predict --init-from adapted drug", "PEFT", "merge_and_unload")
    publish(folder="coded", auto_map={"AutoModel": "mine.Model"})
    assert "code of its own" in cli("predict --init-from coded drug").log


def test_a_named_weights_file_and_split_special_tokens_are_followed(cli):
    publish(files={"tokenizer_config.json": {"split_special_tokens": True}})
    tensors = load_file("model/model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, "model/other.safetensors", {"format": "pt"})
    edit("model/config.json", transformers_weights="other.safetensors")
    cli("convert --init-from model --output copy")
    wanted = their_probability("model", TEXTS[2])
    assert our_probability("model", TEXTS[2]) == wanted and our_probability("copy", TEXTS[2]) == wanted
    assert their_probability("copy", TEXTS[2]) == wanted


@pytest.mark.parametrize("settings", [{"eos_token": "<mask>"}, {"model_specific_special_tokens": {"a_token": "e"}}])
def test_tokens_with_other_roles_are_used_as_by_transformers(settings):
    test_families.their_tokenizer("xlm-roberta").save_pretrained("model")
    before = transformers.AutoTokenizer.from_pretrained("model")("the river", "is cold").input_ids
    edit("model/tokenizer_config.json", **settings)
    wanted = transformers.AutoTokenizer.from_pretrained("model")("the river", "is cold").input_ids
    assert load_tokenizer("model").backend.encode("the river", "is cold").ids == wanted != before


@pytest.mark.parametrize(
    ("family", "settings"), [("modernbert", {"sliding_window": 2}), ("distilbert", {"num_attention_heads": 2})]
)
def test_a_settings_second_name_overrides_the_first(cli, family, settings):
    test_families.publish(family, MASKED_LM)
    edit("model/config.json", **settings)
    cli("convert --init-from model --output copy")
    ids = list(range(2, 22))
    for folder in "model", "copy":
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(folder)(torch.tensor([ids])).logits[0].detach()
        np.testing.assert_allclose(ours("model").logits(ids, masked=range(20))["mlm"], theirs, atol=1e-4)
