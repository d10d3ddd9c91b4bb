"""A head that starts from the data, and the layer through which it reads the mean."""

import shutil

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch
import transformers
from sklearn.linear_model import LogisticRegression

import briskbert
from briskbert.families import FAMILIES
from briskbert.spec.heads import EMBEDDER, MASKED_LM
from briskbert.training import recipe
from briskbert.training.head_start import label_words
from tests.helpers import FINE_TUNING_TASKS, in_transformers, write
from tests.topics import QUICK, TOPICS, encoder, tickets

UNTRAINED = "--learning-rate 0 --calibrate false"


def layers_of(run):
    return transformers.AutoConfig.from_pretrained(run.folder / "model").num_hidden_layers


def probabilities(model, texts, **options):
    answers = briskbert.load(model, **{"dtype": "float"} | options).predict(texts, top=3)
    return np.array([[answer["labels"][topic] for topic in TOPICS] for answer in answers])


@pytest.mark.parametrize("family", FAMILIES)
def test_an_untrained_head_is_as_good_as_logistic_regression_and_runs_everywhere(cli, tmp_path, family):
    start, rows, test = encoder(tmp_path / "start", FAMILIES[family]), tickets("a.csv", 60), tickets("b.csv", 300, 1)
    files = "--input-files a.csv --validation-files b.csv"
    run = cli(f"--task classification --init-from {start} {files} {QUICK} {UNTRAINED}")
    embed = briskbert.load(start, dtype="float").embed
    theirs = LogisticRegression().fit(embed(rows.text), rows.label).score(embed(test.text), test.label)
    assert run.scores["accuracy"] > theirs - 0.04 > 0.6 and "the names of 3 labels" in run.log

    texts, model = [*test.text[:4], "ba", "pa la " * 12], briskbert.load(run.folder)
    ids = [model.tokenizer.template.frame(np.array(each)).ids for each in model.tokenizer.encode(texts)]
    mask = np.arange(max(map(len, ids))) < np.array(list(map(len, ids)))[:, None]
    padded = np.zeros(mask.shape, np.int64)
    padded[mask] = np.concatenate(ids)
    with torch.no_grad():
        expected = in_transformers(run.folder / "model")(torch.tensor(padded), torch.tensor(mask)).logits.softmax(1)
    np.testing.assert_allclose(probabilities(run.folder, texts), expected, atol=2e-5)
    np.testing.assert_allclose(probabilities(run.folder, texts, dtype="int8"), expected, atol=0.05)
    cli(f"convert --init-from {run.folder} --output a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    feed = {"input_ids": padded, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * padded}
    (logits,) = session.run(None, {each.name: feed[each.name] for each in session.get_inputs()})
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), expected, atol=2e-5)


def test_a_label_without_rows_is_known_by_its_name(topics):
    """Its one row is held out in a fold, which must then find it by the name alone."""
    frame = tickets("a.csv", 40, leaning=1, labels=TOPICS[:2])
    frame.loc[40] = "pa pb pc pd", "parcel"
    frame.to_csv("a.csv", index=False)
    assert topics("--input-files a.csv --folds 2").json("predictions.json")["40"] == "parcel"


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *[("card_not_working", "card not working"), ("LateDelivery", "Late Delivery"), ("a/b-test", "a b test")],
        *[("退款", "退款"), ("3ds card check", "3ds card check")],
        *[(code, None) for code in ("7", "-1", "LABEL_3", "B", "C12", "4.5")],
    ],
)
def test_only_names_that_are_words_are_used(name, words):
    assert label_words(name) == words


def test_names_that_mislead_are_left_out(topics):
    tickets("a.csv", 12, leaning=1, labels=[*TOPICS[1:], TOPICS[0]])
    run = topics(f"--input-files a.csv {UNTRAINED}")
    assert "logistic regression on 12 examples, with" in run.log


@pytest.mark.parametrize("files", ["a.csv b.csv", "b.csv"])
def test_an_added_class_is_learned_and_spares_the_others(cli, topics, files):
    tickets("a.csv", 60, leaning=0.9, labels=TOPICS[:2])
    tickets("b.csv", 36, 1, 0.9)[2::3].to_csv("b.csv", index=False)
    first, test = topics("--input-files a.csv"), tickets("c.csv", 90, 2, 0.9)
    run = cli(f"--init-from {first.folder} --input-files {files} {QUICK}")
    found = probabilities(run.folder, test.text)[np.arange(90), np.arange(90) % 3].reshape(-1, 3)
    assert (found.mean(0) > 0.75).all() and "Trial" not in run.log


def test_several_labels_start_from_the_data_too(topics):
    for name, seed in ("a.csv", 0), ("b.csv", 1):
        frame = tickets(name, 90, seed)
        frame["label"] = [";".join(topic for topic in TOPICS if text.count(f" {topic[0]}") > 1) for text in frame.text]
        frame.to_csv(name, index=False)
    files = "--input-files a.csv --validation-files b.csv --learning-rate 0 --empty-labels negative"
    fitted, random = (topics(f"{files} --head-start {start}", "multi_label") for start in ("data", "random"))
    assert fitted.scores["f1"] > 0.75 > random.scores["f1"]


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ("", "data"),
        ("--config glue", "random"),
        ("--config glue --head-start data", "data"),
        ("--config own.yaml", "data"),
    ],
)
def test_a_preset_that_states_a_recipe_keeps_it(topics, flags, start):
    tickets("a.csv", 30), write("own.yaml", "batch_size: 8")
    run = topics(f"--input-files a.csv --calibrate false {flags}")
    assert run.json("config.json")["head_start"] == start and layers_of(run) == 1 + (start == "data")


@pytest.mark.parametrize(
    ("head", "limit", "start"),
    [
        (EMBEDDER, "_MANY_EXAMPLES", "data"),
        (MASKED_LM, "_MANY_EXAMPLES", "random"),
        (EMBEDDER, "_MOST_LOGITS", "random"),
    ],
    ids=str,
)
def test_only_a_sentence_encoder_starts_from_many_rows(cli, monkeypatch, tmp_path, head, limit, start):
    monkeypatch.setattr(recipe, limit, 30)
    tickets("a.csv", 30)
    model = encoder(tmp_path / "start", head=head)
    run = cli(f"--task classification --init-from {model} --input-files a.csv {QUICK} {UNTRAINED}")
    assert run.json("config.json")["head_start"] == start


@pytest.mark.parametrize("words", [1, 3, 6, 7])
def test_texts_that_are_all_unknown_words_get_the_shares_of_the_classes(topics, words):
    write("a.csv", "text,label\n" + "".join(f"{f'x{row} ' * words},{'ab'[row % 5 == 0]}\n" for row in range(35)))
    run = topics(f"--input-files a.csv {UNTRAINED}")
    (answer,) = briskbert.load(run.folder).predict(["y " * words])
    assert answer["label"] == "a" and 0.5 < answer["probability"] < 0.9


def test_pairs_start_at_random_and_the_first_token_can_be_read(cli, topics, tmp_path):
    tickets("a.csv", 30).assign(text_pair="ba").to_csv("pairs.csv", index=False)
    assert topics("--input-files pairs.csv --calibrate false").json("config.json")["head_start"] == "random"
    first = topics(f"--input-files a.csv --pooling cls {UNTRAINED}")
    assert layers_of(first) == 1 and "logistic regression" in first.log
    cli.refuses(f"--task classification --init-from {tmp_path}/encoder --input-files a.csv --pooling max", "--pooling")


def test_the_pooling_layer_stays_as_it_is_for_further_training_and_for_a_student(cli, topics):
    def pooling(run):
        weights = safetensors.numpy.load(run.weights)
        return {name: tensor.tobytes() for name, tensor in weights.items() if ".layer.1." in name}

    tickets("a.csv", 30)
    first = topics("--input-files a.csv --calibrate false --learning-rate 0.01")
    further = cli(f"--init-from {first.folder} --input-files a.csv {QUICK} --learning-rate 0.01 --head-start data")
    student = cli(f"--teacher {first.folder} --input-files a.csv {QUICK} --learning-rate 0.01")
    assert pooling(first) == pooling(further) == pooling(student) != {} and further.weights != first.weights
    assert layers_of(further) == layers_of(student) == 2 and "No effect here: --head-start" in further.log


@pytest.mark.parametrize("task", FINE_TUNING_TASKS)
def test_only_a_head_that_reads_one_vector_keeps_the_pooling_layer(cli, topics, task):
    tickets("a.csv", 30)
    first = topics(f"--input-files a.csv {UNTRAINED}")
    run = cli(
        f"--task {task} --init-from {first.folder} --training-steps 1 --max-examples 8 --no-validation "
        "--max-query-length 8 --calibrate false"
    )
    assert layers_of(run) == (2 if task in ("classification", "regression", "multi_label", "reranking") else 1)


@pytest.mark.parametrize("flags", ["", "--num-layers 1 --validation-files b.csv --steps-per-validation 1"])
def test_a_run_resumes_to_the_same_bits_and_its_config_repeats_it(cli, topics, flags):
    tickets("a.csv", 90), tickets("b.csv", 60, 1)
    flags += " --input-files a.csv --batch-size 32 --steps-per-save 1 --keep-checkpoints 0 --keep-best false"
    whole = topics(flags)
    shutil.copytree(whole.folder, "cut")
    shutil.rmtree("cut/checkpoints/step-3"), shutil.rmtree("cut/checkpoints/step-2")
    resumed = topics(f"{flags} --run-dir cut --resume")
    assert "Trial" not in resumed.log and "Resuming after step 1" in resumed.log
    assert whole.json("summary.json")["calibration"]["temperature"] != 1
    assert whole.weights == resumed.weights == cli(f"--config {whole.folder}/config.json --run-dir again").weights
