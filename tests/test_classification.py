import io
import json

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from sklearn import metrics

import briskbert
from briskbert.config.presets import shipped_presets
from briskbert.tasks.classification import scores
from tests.helpers import SHAPE, in_transformers, write

NOUNS = ["river", "town", "train", "boat", "water", "school", "market", "island"]
LABELS = {"warm": "Summer", "cold": "winter", "small": "spring"}


def table(name="a.csv", labels=LABELS):
    rows = [f"{word}-{noun},the {noun} is {word},{label}\n" for noun in NOUNS for word, label in labels.items()]
    return write(name, "id,text,label\n" + "".join(rows))


def fine_tune(cli, pretrained, flags="", task="classification"):
    return cli(
        f"--task {task} --init-from {pretrained} --input-files a.csv --epochs 25 --batch-size 8 --learning-rate "
        f"3e-3 --no-dropout {flags}"
    )


@pytest.mark.parametrize("classes", [2, 4])
def test_class_scores_equal_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(classes, size=200)
    logits = (rng.normal(size=(200, classes)) + np.eye(classes)[labels]).round()  # with ties
    predicted, probabilities = logits.argmax(1), scores.softmax(logits)
    assert scores.class_scores(labels, logits) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, predicted),
            "f1": metrics.f1_score(labels, predicted, average="binary" if classes == 2 else "macro"),
            "matthews": metrics.matthews_corrcoef(labels, predicted),
            "auc": metrics.roc_auc_score(
                labels, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr"
            ),
        }
    )
    assert (scores.confusion(labels, predicted, classes) == metrics.confusion_matrix(labels, predicted)).all()


def test_correlations_equal_scipys():
    one, other = np.random.default_rng(0).integers(9, size=(2, 100)).astype(float)
    ours = scores.value_scores(one, one + other)
    assert [ours["pearson"], ours["spearman"]] == pytest.approx(
        [scipy.stats.pearsonr(one, one + other)[0], scipy.stats.spearmanr(one, one + other)[0]]
    )
    assert scores.value_scores(one, np.ones(100))["pearson"] == 0


def test_a_table_is_learned_and_the_model_serves_everywhere(cli, monkeypatch):
    shape = "--num-layers 1 --hidden-size 64 --attention-heads 2 --epochs 200 --learning-rate 3e-3 --no-dropout"
    run = cli(f"--task classification --input-files {table()} --validation-files a.csv {shape} --lr-schedule constant")
    assert (
        run.scores["accuracy"] == 1
        and run.scores["confusion"] == (8 * np.eye(3)).tolist()
        and "true \\ predicted" in run.log
    )
    assert run.json("predictions.json")["warm-boat"] == "Summer"
    assert cli(f"--no-training --init-from {run.folder} --validation-files a.csv").scores == run.scores

    model, tokenizer = (
        in_transformers(run.folder / "model"),
        transformers.AutoTokenizer.from_pretrained(run.folder / "model"),
    )
    with torch.no_grad():
        theirs = model(**tokenizer("The Town is cold", return_tensors="pt")).logits[0].softmax(0)
    (line,) = cli(f"predict --init-from {run.folder} 'The Town is cold' --top 3 --dtype float").lines
    assert line["label"] == "winter"
    assert line["labels"] == pytest.approx({model.config.id2label[i]: float(p) for i, p in enumerate(theirs)}, abs=1e-5)

    assert [
        answer["label"] for answer in briskbert.load(run.folder).predict(["the boat is small", "the boat is warm"])
    ] == ["spring", "Summer"]
    assert {
        line["id"]: line["label"] for line in cli(f"predict --init-from {run.folder} --input-files a.csv").lines
    } == run.json("predictions.json")
    monkeypatch.setattr("sys.stdin", io.StringIO('the boat is small\n\n{"id": "x", "text": "the boat is cold"}\n'))
    assert [(line["id"], line["label"]) for line in cli(f"predict --init-from {run.folder}").lines] == [
        ("0", "spring"),
        ("1", None),
        ("x", "winter"),
    ]
    cli.refuses(f"predict --init-from {run.folder} one --text-pair two", "one text")

    assert "Starting fresh" not in fine_tune(cli, run.folder, "--epochs 1").log
    table(labels={"warm": "x", "cold": "y", "wet": "z"})
    assert "Starting fresh: classifier.weight" in fine_tune(cli, run.folder, "--epochs 1").log


def test_regression(cli, pretrained):
    table(labels={"warm": '"2,5"', "cold": "-1", "wet": '"0,5"'})
    run = fine_tune(cli, pretrained, "--validation-files a.csv --epochs 60", "regression")
    assert run.scores["pearson"] > 0.95 and run.json("predictions.json")["warm-boat"] == pytest.approx(2.5, abs=0.5)
    assert in_transformers(run.folder / "model").config.problem_type == "regression"
    (line,) = cli(f"predict --init-from {run.folder} 'the boat is warm'").lines
    assert line["value"] == pytest.approx(run.json("predictions.json")["warm-boat"], abs=0.05)


def test_the_best_weights_are_kept_and_training_stops_early(cli, pretrained):
    table(labels={"warm": "a", "cold": "b"})
    table("opposite.csv", {"warm": "b", "cold": "a"})  # so learning makes validation worse
    run = fine_tune(
        cli,
        pretrained,
        "--validation-files opposite.csv --steps-per-validation 1 --early-stopping 30 --keep-checkpoints 1",
    )
    history = [json.loads(line)["accuracy"] for line in (run.folder / "validation.jsonl").read_text().splitlines()]
    best = 1 + history.index(max(history))
    assert len(history) == len(run.metrics) == best + 30 < 50 and run.scores["accuracy"] == max(history) > history[-1]
    assert {path.name for path in (run.folder / "checkpoints").iterdir()} == {f"step-{best}", f"step-{best + 30}"}
    for model in run.folder, run.folder / "best":
        scores = cli(f"--inference --init-from {model} --input-files opposite.csv").scores
        assert scores == run.scores | {"loss": pytest.approx(run.scores["loss"])}  # its batches are of another size


def test_the_moving_auc_forgets_old_examples(cli, pretrained):
    table(labels={"warm": "a", "cold": "b"})
    short, long = (fine_tune(cli, pretrained, f"--auc-window {size}").metrics[-1]["window_auc"] for size in (16, 1024))
    assert short == 1 > long > 0.5


def test_one_class_for_everything_is_warned_of(cli, pretrained):
    write("a.csv", "text,label\n" + "the boat,a\n" * 17 + "the boat,b\n" * 3)
    run = fine_tune(cli, pretrained, "--validation-split 0.25 --epochs 3")
    assert (
        "only one class, 'a'" in run.log
        and run.scores["examples"] == 5
        and run.metrics[0]["samples"] + run.metrics[1]["samples"] == 15
    )


@pytest.mark.parametrize(
    "preset", [name for name in shipped_presets() if name.startswith(("glue", "squad")) and "inference" not in name]
)
def test_each_preset_runs_on_its_sample(cli, pretrained, preset):
    run = cli(f"--config {preset} --init-from {pretrained} --epochs 1")
    assert run.scores["examples"] == len(run.json("predictions.json")) > 5
    assert run.json("model/config.json")["hidden_size"] == 32


def test_without_a_checkpoint_it_warns_and_still_runs(cli):
    assert "weights start at random" in cli(f"--config glue_mrpc {SHAPE} --epochs 1").log


def test_filling_masks(cli, hub):
    model = hub("google/bert_uncased_L-2_H-128_A-2")
    (line,) = cli(f"predict --init-from {model} 'She [MASK] the door and went [MASK].' --top 3 --dtype float").lines
    tokenizer = briskbert.load(model).tokenizer
    ids = torch.tensor([tokenizer.backend.encode("She [MASK] the door and went [MASK].").ids])
    with torch.no_grad():
        best = transformers.BertForMaskedLM.from_pretrained(model)(ids).logits[ids == 103].softmax(1).topk(3)
    for ours, values, indices in zip(line["masks"], *best, strict=True):
        assert ours == pytest.approx(
            {tokenizer.tokens[i]: float(p) for i, p in zip(indices, values, strict=True)}, abs=1e-4
        )
    cli.refuses(f"predict --init-from {model} 'No gap here.'", "[MASK]")
