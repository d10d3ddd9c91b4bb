"""Several labels for a row."""

import csv
import json

import numpy as np
import pandas
import pytest
import safetensors.numpy
import transformers
from sklearn import metrics

import briskbert
from tests.helpers import SAMPLES, write

NAMES = ["food", "price", "service"]
with open(SAMPLES / "topics/train.tsv") as stream:
    ROWS = [
        (text, sorted(filter(None, cell.split(";")))) for text, cell in list(csv.reader(stream, delimiter="\t"))[1:]
    ]
TEXTS, TRUTH = [text for text, _ in ROWS], np.array([[name in labels for name in NAMES] for _, labels in ROWS])


def frame(change, name="labels"):
    return pandas.DataFrame({"text": TEXTS, name: [change(labels) for _, labels in ROWS]})


def switches(yes, no):
    return pandas.DataFrame(
        {"id": range(7, 7 + len(ROWS)), "comment": TEXTS} | dict(zip(NAMES, np.where(TRUTH.T, yes, no), strict=True))
    )


def numbered(labels):
    return [NAMES.index(name) for name in labels]


NAMED = f"--label-names {' '.join(NAMES)}"
FORMS = {
    "lists.jsonl": (frame(list).to_json(orient="records", lines=True), ""),
    "python.csv": (frame(list).to_csv(), ""),
    "numpy.csv": (frame(np.array, "tags").to_csv(index=False), ""),
    "commas.csv": (frame(", ".join, "Topics").to_csv(index=False), ""),
    "semicolons.csv": ("Export of May;\n\n" + frame(";".join).to_csv(index=False, sep=";"), ""),
    "bars.csv": (frame(lambda labels: "|".join(labels) or "none", "what it is about").to_csv(index=False), ""),
    "case.csv": (frame(";".join).to_csv(index=False).replace("food;price", "Food; PRICE;", 1), ""),
    "spaces.csv": (frame(" ".join).to_csv(index=False), "--label-separator space"),
    "ones.csv": (switches(1, 0).to_csv(index=False), ""),
    "floats.csv": (switches(1.0, 0.0).to_csv(index=False), ""),
    "exponents.csv": (switches("1.00E+00", "0.00E+00").iloc[:, ::-1].to_csv(index=False), ""),
    "crosses.csv": (switches("X", "").to_csv(index=False), ""),
    "true.jsonl": (switches(True, False).to_json(orient="records", lines=True), ""),
    "named.csv": (switches(1, 0).assign(checked=1).to_csv(index=False), f"--label-columns {' '.join(NAMES)}"),
    "numbers.tsv": (frame(lambda labels: ",".join(map(str, numbered(labels)))).to_csv(index=False, sep="\t"), NAMED),
    "vectors.jsonl": (
        frame(lambda labels: [int(n in labels) for n in NAMES]).to_json(orient="records", lines=True),
        NAMED,
    ),
}


@pytest.fixture
def train(cli, pretrained):
    return lambda flags="": cli(f"--task multi_label --init-from {pretrained} --training-steps 1 --dtype float {flags}")


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.slow
def test_each_form_trains_like_a_clean_file(cli, train, name):
    content, flags = FORMS[name]
    run = train(f"--input-files {write(name, content)} --validation-files {name} {flags}")
    clean = train(f"--input-files {SAMPLES}/topics/train.tsv --validation-files {SAMPLES}/topics/train.tsv")
    assert (run.weights, run.scores) == (clean.weights, clean.scores)
    assert len(cli(f"predict --init-from {run.folder} --input-files {name}").lines) == len(ROWS)
    if not flags:
        assert "--task multi_label" in cli(f"inspect {name}").out


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (frame(" ".join).to_csv(index=False), ["line 4", "--label-separator space"]),
        (
            frame(";".join).to_csv(index=False).replace("food;price", "food|price", 1),
            ["line 4", "Part them with ';'"],
        ),
        (switches(1, 0).to_csv(index=False).replace("1,0,0", "1,maybe,0", 1), ["line 2", "'price' has 'maybe'"]),
    ],
)
def test_a_doubtful_cell_is_refused(cli, pretrained, content, words):
    cli.refuses(f"--task multi_label --init-from {pretrained} --input-files {write('a.csv', content)}", "a.csv", *words)


@pytest.mark.parametrize("weights", ["", "--class-weights balanced"])
def test_the_bias_starts_at_the_labels_odds(train, weights):
    run = train(f"--learning-rate 0 --head-start random --calibrate false {weights}")
    bias = safetensors.numpy.load(run.weights)["classifier.bias"]
    assert 1 / (1 + np.exp(-bias)) == pytest.approx([0.5] * 3 if weights else TRUTH.mean(0), abs=0.01)


def test_the_threshold_is_searched_stored_and_used(cli, train):
    files = f"--input-files {SAMPLES}/topics/train.tsv"
    recipe = "--training-steps 12 --learning-rate 5e-3 --calibrate false"
    run = train(f"{files} --validation-files {SAMPLES}/topics/train.tsv {recipe}")
    answers = briskbert.load(run.folder, dtype="FLOAT").predict(TEXTS)
    probabilities = np.array([[answer["probabilities"][name] for name in NAMES] for answer in answers])
    predicted = probabilities >= run.scores["label_threshold"]
    assert [sorted(answer["labels"]) for answer in answers] == [np.array(NAMES)[row].tolist() for row in predicted]
    best = max(metrics.f1_score(TRUTH, probabilities >= step / 100, average="macro") for step in range(1, 100))
    scored = cli(f"--init-from {run.folder} --no-training {files} --dtype float").scores
    assert scored["f1"] == pytest.approx(best) == metrics.f1_score(TRUTH, predicted, average="macro")
    assert scored["micro_f1"] == pytest.approx(metrics.f1_score(TRUTH, predicted, average="micro"))
    assert len(pandas.read_csv(run.folder / "mistakes.csv")) == (predicted != TRUTH).any(1).sum()
    theirs = transformers.pipeline("text-classification", str(run.folder / "model"), top_k=None)(TEXTS[:1])[0]
    assert {entry["label"]: entry["score"] for entry in theirs} == pytest.approx(answers[0]["probabilities"], abs=1e-5)
    assert cli(f"predict --init-from {run.folder} --label-threshold 0.999 soup").lines[0]["labels"] == []
    cli(f"predict --init-from {run.folder} {files} --output a.parquet --dtype float")
    written = pandas.read_parquet("a.parquet")
    assert list(map(list, written["predicted_labels"])) == [answer["labels"] for answer in answers]
    assert json.loads(written["probabilities"][0]).keys() == set(NAMES)
