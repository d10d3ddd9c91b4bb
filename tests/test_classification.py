import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sklearn import metrics

import briskbert
from briskbert.config.presets import shipped_presets
from briskbert.tasks import scores
from tests.helpers import SAMPLES, SHAPE, Outcome, in_new_process, in_transformers, of_answers, write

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


def test_class_scores_as_worked_out_on_paper():
    margins, labels = np.array([2.0, 1, -1, 1.5, -2, -3]), np.array([1, 1, 1, 0, 0, 0])
    two = scores.class_scores(labels, np.column_stack([np.zeros(6), margins]))
    assert two == pytest.approx({"accuracy": 4 / 6, "f1": 2 / 3, "matthews": 1 / 3, "auc": 7 / 9})
    labels, predicted = np.array([0, 0, 1, 2]), np.array([0, 1, 1, 1])
    three = scores.class_scores(labels, np.eye(3)[predicted])
    assert three["f1"] == pytest.approx((2 / 3 + 1 / 2 + 0) / 3) and three["accuracy"] == 0.5
    assert three["auc"] == pytest.approx((3 / 4 + 2 / 3 + 1 / 2) / 3)
    assert scores.confusion(labels, predicted, 3).tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 0]]
    assert scores.commonest_confusions(labels, predicted) == [[0, 1, 1], [2, 1, 1]]


def test_the_moving_auc_equals_scikit_learns():
    values, labels = np.random.default_rng(0).integers([[9], [2]], size=(2, 200))  # with ties
    assert scores.auc(values, labels == 1) == pytest.approx(metrics.roc_auc_score(labels, values))


def test_correlations_as_worked_out_on_paper():
    ours = scores.value_scores(np.array([1.0, 2, 3]), np.array([1.0, 5, 3]))
    assert ours == pytest.approx({"pearson": 0.5, "spearman": 0.5, "mse": 3})
    assert scores.value_scores(np.arange(3.0), np.ones(3))["pearson"] == 0


def test_a_table_is_learned_and_the_model_serves_everywhere(cli, monkeypatch):
    shape = "--num-layers 1 --hidden-size 64 --attention-heads 2 --epochs 200 --learning-rate 3e-3 --no-dropout"
    run = cli(f"--task classification --input-files {table()} --validation-files a.csv {shape} --lr-schedule constant")
    assert (
        run.scores["accuracy"] == 1
        and run.scores["confusion"] == (8 * np.eye(3)).tolist()
        and "true \\ predicted" in run.log
    )
    assert run.json("predictions.json")["warm-boat"] == "Summer"
    again = cli(f"--no-training --init-from {run.folder} --validation-files a.csv")
    assert of_answers(again.scores) == of_answers(run.scores)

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
        assert of_answers(scores) == of_answers(run.scores)


def test_the_moving_auc_forgets_old_examples(cli, pretrained):
    table(labels={"warm": "a", "cold": "b"})
    short, long = (
        fine_tune(cli, pretrained, f"--auc-window {size} --calibrate false").metrics[-1]["window_auc"]
        for size in (16, 1024)
    )
    assert short == 1 > long > 0.5


def test_one_class_for_everything_is_warned_of(cli, pretrained):
    write("a.csv", "text,label\n" + "".join(f"the boat {n},{'a' if n < 17 else 'b'}\n" for n in range(20)))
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


def test_scoring_again_uses_the_rows_that_were_held_out(cli, pretrained):
    run = fine_tune(cli, pretrained, f"--input-files {table()} --validation-split 0.25 --epochs 1 --seed 7")
    held = run.json("predictions.json")
    for mode in "--no-training", "--low-latency-inference":
        again = cli(f"--init-from {run.folder} --input-files a.csv --validation-split 0.25 {mode}")
        assert len(held) == 6 and again.json("predictions.json").keys() == held.keys()
        assert "not the rows that" not in again.log
    other = cli(f"--init-from {run.folder} --input-files a.csv --validation-split 0.25 --split-seed 8 --no-training")
    assert other.json("predictions.json").keys() != held.keys() and "not the rows that" in other.log
    on_all_rows = fine_tune(cli, pretrained, "--epochs 1").folder
    scored = cli(f"--init-from {on_all_rows} --input-files a.csv --validation-split 0.25 --no-training")
    assert "may have trained on these" in scored.log


def test_validation_texts_that_training_has_are_counted_and_so_are_unlabelled_rows(cli, pretrained):
    write("b.csv", "text,label\nThe BOAT is warm,Summer\na new text,winter\nanother,N/A\n")
    run = fine_tune(cli, pretrained, f"--input-files {table()} --validation-files b.csv --epochs 1")
    assert "1 of the 3 validation texts are also in the training part" in run.log
    assert (run.scores["examples"], run.scores["unlabelled"], len(run.json("predictions.json"))) == (2, 1, 3)


def test_a_classifier_without_a_task_goes_on_as_a_classifier(cli, fine_tuned):
    command = f"--init-from {fine_tuned['classification']} --training-steps 1 --input-files"
    run = cli(f"{command} {table()}")
    assert run.json("model/config.json")["id2label"] == dict(
        zip("01234", ["0", "1", "spring", "Summer", "winter"], strict=True)
    )
    cli.refuses(f"{command} {SAMPLES}/corpus/validation.txt", "tuned for classification", "--task pretraining")


@pytest.mark.slow
def test_ten_thousand_classes_report_in_little_memory(cli, pretrained):
    write("a.csv", "text,label\n" + "".join(f"item {row},c{row % 10_000}\n" for row in range(20_000)))
    command = f"--task classification --init-from {pretrained} --input-files a.csv --validation-split 0.01"
    in_new_process(f"{command} --training-steps 1 --run-dir run")
    run = Outcome("", "", Path("run"))
    assert run.json("summary.json")["peak_memory_gb"] < 1  # a table of every pair of classes would add 0.75
    assert (run.folder / "summary.json").stat().st_size < 10**6
    assert run.scores["examples"] == 200 and sum(count for _, _, count in run.scores["confused"]) >= 100
