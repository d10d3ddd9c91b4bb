"""All of a single text is read, unless a choice says otherwise."""

import json

import numpy as np
import pytest

import briskbert
from briskbert.tasks import TASKS
from briskbert.tasks.classification.task import TableTask
from tests.helpers import SHAPE, write

LABELS = {"CLASSIFICATION": ["a", "b"], "REGRESSION": [0.5, 2.5], "MULTI_LABEL": [["a"], ["b", "c"]]}
OF_TABLES = [task.head.task for task in dict.fromkeys(TASKS.values()) if issubclass(task, TableTask)]
TEXTS = ["the road is wide " * 8 + ending for ending in ("the boat is warm", "the town is cold")]


def trained(cli, pretrained, task, flags="", **columns):
    rows = [columns | {"text": text, "label": label} for text, label in zip(TEXTS, LABELS[task], strict=True)]
    write("a.jsonl", "".join(json.dumps(row) + "\n" for row in rows * 2))
    files = "--input-files a.jsonl --validation-files a.jsonl --sequence-length 16 --dtype float"
    return cli(f"--task {task} --init-from {pretrained} {files} --epochs 1 --batch-size 99 {flags}")


def answers(cli, run, flags=""):
    lines = cli(f"predict --init-from {run.folder} --input-files a.jsonl --dtype float {flags}").lines
    return [{key: value for key, value in line.items() if key != "id"} for line in lines[:2]]


@pytest.mark.parametrize("task", OF_TABLES)
def test_the_end_of_a_text_counts_unless_a_cut_is_chosen(cli, pretrained, task):
    whole = trained(cli, pretrained, task)
    cut = trained(cli, pretrained, task, "--long-texts cut --head-start random")  # Its texts are then all the same.
    assert whole.metrics[0]["samples"] > 8 and cut.metrics[0]["samples"] == whole.scores["examples"] == 4
    assert "are cut" not in whole.log and "4 of 4 rows are cut" in cut.log
    for first, second in answers(cli, whole), answers(cli, cut, "--long-texts windows"):
        assert first != second and "truncated" not in first
    for first, second in answers(cli, cut), answers(cli, whole, "--long-texts cut"):
        assert first == second and first["truncated"]


def test_a_text_is_the_mean_of_windows_that_cover_it(cli, pretrained):
    run = trained(cli, pretrained, "REGRESSION")
    model = briskbert.load(run.folder, dtype="FLOAT")
    (ids,) = model.tokenizer.encode([short := " ".join(["the", "is"] * 5 + ["the"] * 10)])
    frames = [model.tokenizer.template.frame(np.array(part)).ids for part in (ids[:14], ids[-14:])]
    assert len(ids) == 20
    expected = np.mean([model.logits(frame)["label"] for frame in frames])
    assert model.predict([short])[0]["value"] == pytest.approx(expected, abs=1e-6)
    scored = run.json("predictions.json")
    assert [answer["value"] for answer in model.predict(TEXTS)] == pytest.approx([scored["0"], scored["1"]], abs=1e-5)


def test_a_pair_is_cut_and_says_so(cli, pretrained):
    run = trained(cli, pretrained, "CLASSIFICATION", "--text-columns topic text", topic="the boat")
    assert run.metrics[0]["samples"] == 4 and all(answer["truncated"] for answer in answers(cli, run))


def test_a_models_own_positions_are_used_where_they_reach(cli):
    shape = f"{SHAPE} --architecture modernbert --max-positional-length 8192 --new-vocab-size 300 --batch-size 2"
    start = cli(f"{shape} --sequence-length 32 --training-steps 1").folder
    write("a.csv", "text,label\n" + "".join(f"{'the ' * 700}{label},{label}\n" for label in "ab"))
    run = cli(f"--task classification --init-from {start} --input-files a.csv --epochs 1")
    assert run.json("config.json")["sequence_length"] == 1024
    assert run.metrics[0]["samples"] == 2 and run.metrics[0]["tokens"] > 1400
