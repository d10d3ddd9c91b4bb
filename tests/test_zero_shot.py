"""Candidate labels, beside transformers' pipeline and sentence-transformers' cosines."""

import io

import numpy as np
import pandas
import pytest
from scipy.special import softmax
from sentence_transformers import SentenceTransformer
from transformers import pipeline

import briskbert
from tests.helpers import write
from tests.server.running import serving
from tests.test_model_files import TEXTS, embedder, ours, publish

LABELS = ["the drug", "helps", "schon"]


@pytest.mark.parametrize(
    "outputs", ["contradiction neutral entailment", "ENTAILMENT NEUTRAL CONTRADICTION", "entailment not_entailment"]
)
@pytest.mark.parametrize(
    "settings", [{}, {"multi_label": True}, {"hypothesis_template": "the {} helps"}, {"labels": ["helps"]}], ids=str
)
def test_an_nli_model_gives_the_pipelines_answers(outputs, settings):
    names = dict(enumerate(outputs.split()))
    publish(id2label=names, label2id={name: at for at, name in names.items()})
    labels, others = settings.get("labels", LABELS), {key: settings[key] for key in settings.keys() - {"labels"}}
    theirs = pipeline("zero-shot-classification", "model")(TEXTS, candidate_labels=labels, **others)
    for answer, expected in zip(ours("model").classify(TEXTS, labels, **others), theirs, strict=True):
        scores = answer.get("probabilities", answer["labels"])
        assert list(scores) == expected["labels"] and list(scores.values()) == pytest.approx(
            expected["scores"], abs=1e-5
        )


def test_an_embedding_model_takes_the_nearest_name(cli):
    embedder()
    theirs = SentenceTransformer("theirs")
    expected = softmax(20 * theirs.similarity(theirs.encode(TEXTS), theirs.encode(LABELS)).numpy(), 1)
    names = [label.replace(" ", "_") for label in LABELS]
    answers = ours("theirs").classify(TEXTS, names)
    np.testing.assert_allclose([[each["labels"][name] for name in names] for each in answers], expected, atol=1e-4)
    assert [each["label"] for each in answers] == [names[at] for at in expected.argmax(1)]
    pandas.DataFrame({"text": [*TEXTS, ""], "id": range(len(TEXTS) + 1)}).to_csv("rows.csv", index=False)
    write("labels.txt", "\ufeff" + "\r\n\r\n".join(names))
    command = "predict --init-from theirs --dtype float --input-files rows.csv --candidate-labels"
    printed = [{"id": str(at)} | each for at, each in enumerate([*answers, dict.fromkeys(answers[0])])]
    for given in " ".join(names), ",".join(names), "labels.txt":
        assert cli(f"{command} {given}").lines == printed
    cli(f"{command} labels.txt --output out.csv")
    assert pandas.read_csv("out.csv")["label"].tolist()[:-1] == [each["label"] for each in answers]


def test_what_cannot_be_judged_is_refused(cli, monkeypatch):
    embedder()
    publish(id2label={0: "keep", 1: "toss"})
    for flags, words in (
        ("model a --candidate-labels a b", "--positive-label"),
        ("theirs a --candidate-labels a", "two or more"),
        ("theirs a --candidate-labels a b --multi-label", "NLI"),
        ("theirs a --candidate-labels a a", "twice"),
        ("theirs a --candidate-labels a b --hypothesis-template about", "{}"),
        ("theirs a --candidate-labels a b --output a.npy", "vectors"),
        ("theirs a --candidate-labels absent.txt", "absent.txt"),
        ("theirs a --multi-label", "--candidate-labels"),
    ):
        cli.refuses(f"predict --init-from {flags}", words)
    monkeypatch.setattr("sys.stdin", io.StringIO())
    cli.refuses("predict --init-from theirs --candidate-labels a b 'The text.'", "before it")
    assert cli("predict --init-from model a --candidate-labels a b --positive-label keep").lines[0]["label"]
    single, pair = ours("theirs").classify(["a", ("a", "b")], LABELS)
    assert single["label"] and "a pair" in pair["error"]
    with pytest.raises(briskbert.InputError, match="not a text"):
        ours("theirs").classify("a", [1, 2])


def test_the_server_judges_with_an_nli_model():
    publish(id2label=dict(enumerate(["contradiction", "neutral", "entailment"])))
    expected = ours("model").classify(TEXTS, LABELS, multi_label=True)
    with serving("--init-from model --dtype float") as server:
        found = server("/answer", inputs=TEXTS, candidate_labels=LABELS, multi_label=True)
        assert found == [{"id": str(at)} | each for at, each in enumerate(expected)]
        server.refuses("/answer", {"inputs": ["a"] * 2000, "candidate_labels": LABELS}, 422, "6,000 pairs")
