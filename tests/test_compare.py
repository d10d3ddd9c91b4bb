"""`compare`, and what `plot` says of the rows that it sets side by side."""

import json
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from scipy import stats
from sklearn import metrics

from briskbert.report.comparison import measures
from briskbert.report.history import read_history
from briskbert.report.plots import runs_figure
from briskbert.tasks import TASKS
from briskbert.tasks.classification.task import TableTask
from tests.helpers import FINE_TUNING_TASKS, SAMPLES, write
from tests.topics import TOPICS, tickets

POOR = "--head-start random --learning-rate 0"


def rows_of(truths, predictions):
    return [{"truth": truth, "prediction": ours} for truth, ours in zip(truths, predictions, strict=True)]


@pytest.mark.parametrize(("fixed", "broken"), [(5, 0), (12, 3), (20, 20), (0, 0), (40, 25)])
def test_the_p_value_of_accuracy_is_mcnemars(fixed, broken):
    first, second = "b" * fixed + "a" * broken + "ab" * 9, "a" * fixed + "b" * broken + "ab" * 9
    accuracy, _ = measures([rows_of("a" * len(first), answers) for answers in (first, second)])
    expected = stats.binomtest(fixed, fixed + broken).pvalue if fixed + broken else 1
    assert accuracy.p_value(1) == pytest.approx(expected, abs=0.01)


def test_several_labels_and_values_are_scored_as_scikit_learn_scores_them():
    rng = np.random.default_rng(0)
    truth, *answers = rng.random((3, 40, 4)) < 0.4
    named = [[[name for name, on in zip("abcd", row, strict=True) if on] for row in rows] for rows in (truth, *answers)]
    f1, exact = measures([rows_of(named[0], each) for each in named[1:]])
    assert f1.score(1) == pytest.approx(metrics.f1_score(truth, answers[1], average="macro"))
    assert exact.score(0) == pytest.approx(metrics.accuracy_score(truth, answers[0]))
    truth, *answers = rng.normal(size=(3, 12))
    (mse,) = measures([rows_of(truth.tolist(), each.tolist()) for each in answers])
    errors = [(each - truth) ** 2 for each in answers]
    test = stats.permutation_test(errors, lambda a, b: np.mean(a - b), permutation_type="samples")
    assert (mse.score(0), mse.p_value(1)) == pytest.approx((errors[0].mean(), test.pvalue), abs=0.015)


@pytest.mark.slow
def test_runs_are_compared_on_the_rows_that_they_share(cli, topics):
    tickets("a.csv", 60), (test := tickets("b.csv", 90, 1))[::-1][:70].to_csv("c.csv", index=False)
    old = topics(f"--input-files a.csv --validation-files b.csv {POOR} --run-dir old")
    new = topics("--input-files a.csv --validation-files c.csv --run-dir new")
    topics("--input-files a.csv --validation-files b.csv --seed 2 --run-dir other")
    out = cli("compare old new -o changed.csv").out
    before = np.array(list(old.json("predictions.json").values()))[20:]
    after = np.array(list(new.json("predictions.json").values()))[::-1]
    assert "same 70 rows, of the 90, 70" in out and "new is better than old" in out
    assert re.search(rf"old +{np.mean(before == test.label[20:]):.4f}", out) and f"{new.scores['f1']:.4f}" in out
    changed = pandas.read_csv("changed.csv").sort_values("id")
    assert (
        changed.text.tolist() == test.text[20:][before != after].tolist()
        and changed.new.tolist() == after[before != after].tolist()
    )
    assert "no more than noise" in cli("compare new other").out
    cli.refuses("compare old new -o changed.csv", "changed.csv")
    cli.refuses("compare old", "two or more")

    assert "different rows" in cli("plot old new").out and "rows" not in cli("plot old other").out
    figure = runs_figure([read_history(Path(name)) for name in ("old", "new")])
    assert "different rows" in figure.get_supxlabel()
    (curves,) = [axes.lines[1:] for axes in figure.axes if axes.get_title() == "Reliability"]
    np.testing.assert_allclose(curves[1].get_xydata(), np.array(new.scores["reliability"])[:, :2])
    write(
        "new/summary.json",
        json.dumps({key: value for key, value in new.json("summary.json").items() if key != "scored_rows"}),
    )
    assert "may have been" in cli("plot old new").out


def test_an_older_model_is_wrong_on_a_class_that_it_lacks(cli, topics):
    tickets("a.csv", 40, leaning=1, labels=TOPICS[:2]), tickets("b.csv", 60, leaning=1)
    test = tickets("c.csv", 30, 1, 1)
    test.assign(label=test.label.str.upper()).to_csv("c.csv", sep=";", index=False)
    topics("--input-files a.csv --run-dir old"), topics("--input-files b.csv --run-dir new")
    cli.refuses("compare old new", "old", "--input-files")
    assert "new has learned 60 of the 60" in cli("compare old new --input-files b.csv").log
    compared = cli("compare old new --input-files c.csv")
    assert "old lacks the class of 10 of the 30" in compared.log
    out = compared.out
    assert re.search(r"old +0.6667", out) and re.search(r"new +1.0000", out) and "changed for 10 rows" in out


@pytest.mark.parametrize("task", FINE_TUNING_TASKS)
def test_each_task_is_compared_or_refused(cli, models, task):
    model, kind = models / task, TASKS[task.upper()]
    if not issubclass(kind, TableTask):
        cli.refuses(f"compare {model} {model}/model --input-files {SAMPLES}/sentiment/dev.tsv", "classifiers")
        return
    table = f"{SAMPLES}/{kind.usual_sample}/dev.tsv"
    scored = cli(f"--no-training --init-from {model} --input-files {table} --dtype float")
    cli(f"--no-training --init-from {model} --input-files {table} --dtype float --run-dir again")
    out = cli(f"compare {model} {model}/model --input-files {table} --dtype float").out
    assert f"{scored.scores[kind.table_score]:.4f}" in out and "No answer changed" in out
    assert re.findall(r"\d+\.\d+", out) == re.findall(r"\d+\.\d+", cli(f"compare {scored.folder} again").out)
