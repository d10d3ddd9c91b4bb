"""Cross-validation, its suspects, and the sweep of learning rates."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest

from briskbert.data.split import folds_of, groups_of, strata_of
from briskbert.tasks import TASKS
from briskbert.tasks.classification.task import TableTask
from briskbert.training import rehearsal
from briskbert.training.loop import TrainingLoop
from tests.helpers import FINE_TUNING_TASKS
from tests.topics import QUICK, TOPICS, tickets


@pytest.mark.parametrize("seed", range(5))
def test_folds_keep_copies_together_and_each_label_in_its_share(seed):
    rng = np.random.default_rng(seed)
    labels, count = rng.geometric(0.3, 200), int(rng.integers(2, 8))
    texts = [(f"text {row}",) for row in range(200)] + [("TEXT  0",), ("text 1",)]
    labels = np.append(labels, labels[:2])
    folds = folds_of(groups_of(texts, 0.2), strata_of(labels, 0.2), count, seed)
    assert folds[200:].tolist() == folds[:2].tolist()
    assert all(np.ptp(np.bincount(folds[:200][labels[:200] == label], minlength=count)) <= 1 for label in set(labels))
    order = rng.permutation(202)
    shuffled = folds_of(groups_of([texts[at] for at in order], 0.2), strata_of(labels[order], 0.2), count, seed)
    assert shuffled.tolist() == folds[order].tolist()


def test_each_fold_is_a_run_on_the_other_rows_and_the_model_learns_all(topics):
    frame, recipe = (
        tickets("a.csv", 90),
        "--head-start random --pooling mean --learning-rate 0.02 --epochs 3 --calibrate false",
    )
    run = topics(f"--input-files a.csv --folds 3 {recipe}")
    labels = frame.label.map(TOPICS.index).to_numpy()
    folds, expected = folds_of(groups_of(list(zip(frame.text)), 0.2), strata_of(labels, 0.2), 3, 1984), {}
    for fold in range(3):
        frame[folds != fold].to_csv("kept.csv", index=False), frame[folds == fold].to_csv("held.csv", index_label="id")
        expected |= topics(f"--input-files kept.csv --validation-files held.csv {recipe}").json("predictions.json")
    assert run.json("predictions.json") == expected and run.weights == topics(f"--input-files a.csv {recipe}").weights
    accuracy = np.mean([expected[str(row)] == label for row, label in enumerate(frame.label)])
    low, high = run.json("summary.json")["intervals"]["accuracy"]
    assert (
        low < run.scores["accuracy"] == accuracy < high
        and "cross-validated" in (run.folder / "model/README.md").read_text()
    )


def test_a_fitted_head_knows_nothing_of_its_folds_labels(topics):
    frame = tickets("a.csv", 45, leaning=0)
    frame.assign(label=frame.label.map(TOPICS.index)).to_csv("a.csv", index=False)
    assert topics("--input-files a.csv --folds 5").scores["accuracy"] < 0.5


def test_changed_labels_are_the_first_suspects(topics):
    frame = tickets("a.csv", 120, leaning=0.9)
    changed = list(range(5, 120, 10))
    frame.loc[changed, "label"] = [TOPICS[(row + 1) % 3] for row in changed]
    frame.to_csv("a.csv", index=False)
    tickets("b.csv", 60, 1, 0.9)
    run = topics("--input-files a.csv --validation-files b.csv --folds 4")
    suspects = pandas.read_csv(run.folder / "suspects.csv")
    assert list(suspects) == ["id", "text", "label", "predicted_label", "probability", "place"]
    assert sorted(suspects.id[:12]) == changed and suspects.text.tolist() == frame.text[suspects.id].tolist()
    assert (
        suspects.place[0] == f"a.csv, line {suspects.id[0] + 2}"
        and suspects.predicted_label[0] == TOPICS[suspects.id[0] % 3]
    )
    crossed = run.json("summary.json")["cross_validation"]
    assert (crossed["folds"], crossed["scores"]["examples"], run.scores["examples"]) == (4, 120, 60)


@pytest.mark.parametrize("task", FINE_TUNING_TASKS)
def test_each_task_has_folds_or_says_that_it_has_none(cli, pretrained, task):
    run = cli(
        f"--task {task} --init-from {pretrained} --training-steps 1 --max-examples 12 --no-validation --folds 2 "
        "--sequence-length 48"
    )
    if issubclass(TASKS[task.upper()], TableTask):
        assert run.scores["examples"] == 12 and {"label", "predicted_label"} < set(
            pandas.read_csv(run.folder / "suspects.csv")
        )
    else:
        assert "No effect here: --folds" in run.log


def test_too_few_rows_for_the_folds_are_refused(cli, pretrained):
    tickets("a.csv", 4)
    cli.refuses(
        f"--task classification --init-from {pretrained} --input-files a.csv --folds 5",
        "a.csv",
        "4 different",
        "--folds",
    )


def test_a_model_that_trains_further_is_tested_only_on_rows_that_are_new_to_it(cli, topics):
    tickets("a.csv", 60), tickets("b.csv", 60, 1), tickets("c.csv", 21, 2)
    first = topics("--input-files a.csv")
    second = cli(f"--init-from {first.folder} --input-files a.csv b.csv {QUICK}")
    third = cli(f"--init-from {second.folder} --input-files a.csv b.csv c.csv --folds 3 {QUICK}")
    assert second.json("summary.json")["calibration"]["rows"] == 60
    assert list(third.json("predictions.json")) == list(map(str, range(120, 141))) and "learned 120 of" in third.log
    assert "calibration" not in third.json("summary.json")
    shutil.copytree(first.folder / "model", "copied")  # which has no record of its rows
    assert "Trial" not in cli(f"--init-from copied --input-files a.csv {QUICK}").log
    assert "no record" in cli(f"--init-from copied --input-files a.csv --folds 2 {QUICK}").log
    again = f"--init-from {first.folder} --input-files a.csv {QUICK}"
    assert "calibration" not in cli(again).json("summary.json")
    cli.refuses(f"{again} --folds 2", "has learned every row")
    assert "has learned 6 of the validation" in cli(f"{again} --validation-split 0.1").log


def test_a_stopped_job_does_not_repeat_its_finished_folds(cli, topics, monkeypatch, tmp_path):
    tickets("a.csv", 60)
    whole, calls, run = topics("--input-files a.csv --folds 4"), Counter(), TrainingLoop.run

    def interrupted(self, *arguments):
        calls["run"] += 1
        if calls["run"] == 3:
            raise KeyboardInterrupt
        run(self, *arguments)

    monkeypatch.setattr(TrainingLoop, "run", interrupted)
    cli(f"--task classification --init-from {tmp_path}/encoder {QUICK} --input-files a.csv --folds 4 --run-dir cut", 1)
    resumed = topics("--input-files a.csv --folds 4 --run-dir cut --resume")
    assert calls["run"] == 3 + 2 + 1 and (resumed.weights, resumed.scores) == (whole.weights, whole.scores)
    assert not Path("cut", rehearsal.FINISHED_FOLDS).exists()
    assert topics("--input-files a.csv --folds 4 --run-dir cut --resume").scores == whole.scores


def test_a_sweep_picks_the_best_rate_from_one_reading(cli, topics, tmp_path):
    tickets("a.csv", 90, leaning=0.8)
    flags = "--input-files a.csv --folds 2 --head-start random --pooling mean --epochs 4"
    command = f"sweep --task classification --init-from {tmp_path}/encoder {QUICK} {flags}"
    swept = cli(f"{command} --learning-rate 1e-7 0.02 1e-6")
    assert swept.log.count("Loaded") == swept.log.count("a.csv (CSV") == 1 and swept.log.count("Fold ") == 6
    alone, table = topics(f"{flags} --learning-rate 0.02"), json.loads(Path("sweep/results.json").read_text())
    assert list(table) == ["1e-07", "0.02", "1e-06"] and table["0.02"]["accuracy"] == alone.scores["accuracy"]
    assert Path("sweep/best/model/model.safetensors").read_bytes() == alone.weights and "The best is 0.02" in swept.out
    assert cli(f"{command} --learning-rate 1e-7 0.02 1e-6 --resume --run-dir sweep/best").out == swept.out
    cli.refuses(f"{command} --learning-rate 0.1 fast", "--learning-rate", "fast")


def test_another_task_picks_its_rate_by_validation(cli, pretrained):
    command = (
        f"sweep --task tagging --init-from {pretrained} --training-steps 3 --max-examples 8 --learning-rate 1e-9 0.01"
    )
    assert "The best is 0.01" in cli(f"{command} --best-score loss").out
    cli.refuses(f"{command} --no-validation --output-dir other", "--validation-files")


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--replication-factor 2 --batch-size 32 --shard-optimizer", "--pipeline-stages 2"])
def test_two_processes_give_the_folds_of_one(topics, flags):
    tickets("a.csv", 150)
    command = "--input-files a.csv --folds 3 --target-accuracy 0.8 --no-dropout --adam-eps 1e-4"
    one, two = topics(command), topics(f"{command} {flags}")
    assert two.json("summary.json")["processes"] == 2 and two.json("predictions.json") == one.json("predictions.json")
    assert two.losses == pytest.approx(one.losses, rel=1e-3)
    assert two.scores["answer_threshold"] == pytest.approx(one.scores["answer_threshold"], rel=1e-3)
