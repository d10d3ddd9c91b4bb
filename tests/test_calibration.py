"""True probabilities, and thresholds that keep their promise."""

import json

import numpy as np
import pandas
import pytest
import safetensors.numpy
from scipy import special, stats
from sklearn import calibration, metrics

import briskbert
from briskbert.data import split
from briskbert.tasks.calibration import (
    Calibration,
    best_label_threshold,
    class_scale,
    cross_fitted,
    fewest_rows_for,
    label_scale_and_shift,
    sure_threshold,
)
from briskbert.tasks.scores import reliability
from briskbert.training import fold_plan
from tests.helpers import in_transformers
from tests.topics import TOPICS, tickets

OVERFIT = "--epochs 12 --learning-rate 0.02 --no-dropout"


def top(logits):
    return special.softmax(logits, 1).max(1)


def answers_to(frame, model, **options):
    found = pandas.DataFrame(briskbert.load(model, dtype="float", **options).predict(frame.text))
    return found.assign(is_right=found.label == frame.label)


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_a_known_temperature_is_found(temperature):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 5))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    assert class_scale(logits * temperature, logits.argmax(1) == truth, top) == pytest.approx(1 / temperature, rel=0.08)
    shares = np.where(rng.random(logits.shape) < 0.2, -1, rng.random(logits.shape) < special.expit(logits))
    found = label_scale_and_shift(temperature * (logits + 1), shares, True)
    assert found == pytest.approx((1 / temperature, -1), rel=0.08)
    assert label_scale_and_shift(logits + 1, shares, False)[1] == 0


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.eye(5)[:4]
    assert 0.7 < top(logits * class_scale(logits, np.ones(4), top)).mean() < 0.98


def test_the_error_and_its_curve_are_scikit_learns():
    rng = np.random.default_rng(1)
    probabilities = rng.random(500)
    are_right = rng.random(500) < probabilities**2
    right, expected = calibration.calibration_curve(are_right, probabilities, n_bins=15)
    found, counts = reliability(probabilities, are_right), np.histogram(probabilities, 15, (0, 1))[0]
    np.testing.assert_allclose(found["reliability"], np.column_stack([expected, right, counts]))
    assert found["ece"] == pytest.approx(np.average(np.abs(right - expected), weights=counts))


@pytest.mark.parametrize("average", ["macro", "micro"])
def test_the_threshold_of_labels_is_the_best_one(average):
    rng = np.random.default_rng(2)
    probabilities = rng.random((30, 4)).round(2) ** np.arange(1, 5)
    truth = rng.random((30, 4)) < probabilities
    f1 = {step / 100: metrics.f1_score(truth, probabilities >= step / 100, average=average) for step in range(1, 100)}
    assert f1[best_label_threshold(probabilities, truth, average == "micro")] == pytest.approx(max(f1.values()))


def test_no_row_is_scored_under_a_choice_that_it_had_a_part_in():
    is_labelled = np.arange(23) % 4 > 0
    final, fair = cross_fitted(
        lambda rows: Calibration(sum(2**row for row in rows.tolist())), np.arange(23), is_labelled
    )
    assert final.scale == sum(2**row for row in np.flatnonzero(is_labelled).tolist())
    assert not any(int(fair.scale[row, 0]) >> row & 1 for row in range(23))


def test_a_threshold_keeps_its_promise_on_new_rows():
    """Where a probability p is right with the chance p, the answers from t on have the accuracy (1 + t) / 2."""
    rng, kept = np.random.default_rng(3), []
    for _ in range(200):
        probabilities = rng.uniform(0.5, 1, 600)
        if threshold := sure_threshold(probabilities, rng.random(600) < probabilities, 0.9):
            kept.append((1 + threshold) / 2)
    assert len(kept) > 190 and np.mean(np.array(kept) >= 0.9) > 0.88 and np.mean(kept) < 0.935


def test_the_fewest_rows_are_those_of_wilsons_bound():
    for target in 0.5, 0.9, 0.95, 0.99:
        rows = fewest_rows_for(target)
        assert stats.binomtest(rows, rows, alternative="greater").proportion_ci(method="wilson").low >= target
        assert sure_threshold(np.full(rows, 0.999), np.ones(rows), target) == 0.999
        assert sure_threshold(np.full(rows - 1, 0.999), np.ones(rows - 1), target) is None


@pytest.mark.parametrize("rows", ["", "--validation-files b.csv"])
def test_the_probabilities_of_an_overfitted_model_become_true(topics, rows):
    tickets("a.csv", 200, leaning=0.25), tickets("b.csv", 300, 1, 0.25)
    test = tickets("c.csv", 1000, 2, 0.25)
    plain, run = (topics(f"--input-files a.csv {rows} {OVERFIT} --calibrate {on}") for on in ("false", "true"))
    before, after = answers_to(test, plain.folder), answers_to(test, run.folder)
    assert before.label.equals(after.label) and plain.losses == run.losses and ("Trial" in run.log) == (not rows)
    errors = [reliability(each.probability.to_numpy(), each.is_right.to_numpy())["ece"] for each in (before, after)]
    assert errors[1] < 0.1 < errors[0]
    temperature = run.json("summary.json")["calibration"]["temperature"]
    heads = [in_transformers(each.folder / "model").classifier.weight.detach() for each in (plain, run)]
    np.testing.assert_allclose(heads[0] / temperature, heads[1], rtol=1e-5)
    assert next(run.folder.glob("checkpoints/*/model.safetensors")).read_bytes() == run.weights
    if rows:
        assert run.scores["ece"] < 0.1 < plain.scores["ece"] and run.scores["loss"] < plain.scores["loss"]
        assert "probability of at least" in run.log and run.scores["coverage"][0]["answered"] == 1


def test_a_few_validation_rows_do_not_choose_the_temperature(topics):
    tickets("a.csv", 90), tickets("b.csv", 6, 1)
    alone, validated = topics("--input-files a.csv"), topics("--input-files a.csv --validation-files b.csv")
    assert alone.weights == validated.weights and validated.scores["examples"] == 6


def test_a_large_table_spares_some_rows_instead_of_training_twice(cli, topics, monkeypatch):
    monkeypatch.setattr(split, "MANY_ROWS", 600), monkeypatch.setattr(fold_plan, "MANY_ROWS", 600)
    tickets("a.csv", 600)
    run = topics("--input-files a.csv")
    assert run.scores["examples"] == run.json("summary.json")["calibration"]["rows"] == 60 and "Trial" not in run.log
    assert run.json("config.json")["validation_split"] == 0.1
    assert topics(f"--input-files a.csv --run-dir {run.folder} --resume").weights == run.weights
    for flags in "--validation-split 0", "--config glue":
        whole = topics(f"--input-files a.csv {flags}")
        assert "over 600 examples" in whole.log and "are not calibrated" in whole.log
    assert topics("--input-files a.csv --validation-split 0 --target-accuracy 0.7").scores["examples"] == 600


def test_answers_below_the_stored_threshold_are_unsure(cli, topics):
    tickets("a.csv", 450)
    test = tickets("b.csv", 1000, 1)
    run = topics("--input-files a.csv --target-accuracy 0.9")
    found, threshold = answers_to(test, run.folder), run.json("summary.json")["target"]["answer_threshold"]
    assert found.unsure.equals(found.probability < threshold) and threshold == run.scores["answer_threshold"]
    assert found.is_right.mean() < 0.85 and found.is_right[~found.unsure].mean() > 0.9 and found.unsure.mean() < 0.7
    assert run.scores["answered"] == pytest.approx(1 - found.unsure.mean(), abs=0.1) and "The model answers" in run.log
    assert cli(f"predict --init-from {run.folder} 'billing login parcel' ''").lines[0]["unsure"] is True
    cli(f"predict --init-from {run.folder} --input-files b.csv --output c.csv --dtype float")
    assert pandas.read_csv("c.csv").unsure.equals(found.unsure)
    assert not answers_to(test, run.folder, answer_threshold=0.01).unsure.any()
    scored = cli(f"--no-training --init-from {run.folder} --input-files b.csv --dtype float").scores
    assert scored["answered_accuracy"] == pytest.approx(found.is_right[~found.unsure].mean())
    for start in "--init-from", "--teacher":  # The promise was about another model.
        other = cli(f"{start} {run.folder} --input-files a.csv --training-steps 1 --calibrate false")
        assert "unsure" not in answers_to(test[:1], other.folder)


def test_a_model_that_is_always_right_is_still_unsure_of_a_stranger(topics):
    tickets("a.csv", 90, leaning=1)
    model = briskbert.load(topics("--input-files a.csv --target-accuracy 0.9").folder)
    assert [answer["unsure"] for answer in model.predict(["ba bb bc", "ba la pa bb lb pb"])] == [False, True]


def test_too_few_rows_store_no_threshold(topics):
    test = tickets("a.csv", 30, leaning=1)
    pandas.concat([test] * 8).to_csv("a.csv", index=False)  # Copies are no further evidence.
    run = topics("--input-files a.csv --target-accuracy 0.95")
    assert "WARNING The 30 different rows that test the model cannot support --target-accuracy 0.95" in run.log
    assert "unsure" not in answers_to(test, run.folder)


def test_several_labels_are_scored_without_the_luck_of_their_threshold(cli, topics):
    rng = np.random.default_rng(0)
    for name, seed in ("a.csv", 0), ("b.csv", 1):
        frame = tickets(name, 60, seed, 0.2)
        frame["label"] += np.where(rng.random(60) < 0.3, ";urgent", "")
        frame.to_csv(name, index=False)
    run = topics("--input-files a.csv --validation-files b.csv", "multi_label")
    again = cli(f"--no-training --init-from {run.folder} --input-files b.csv --dtype float")
    assert run.scores["f1"] < again.scores["f1"] and run.scores["label_threshold"] == again.scores["label_threshold"]
    unscored = topics("--input-files a.csv", "multi_label")
    stored = json.loads((unscored.folder / "model/config.json").read_text())["briskbert"]["options"]
    plain = topics("--input-files a.csv --calibrate false", "multi_label")
    found, biases = (
        unscored.json("summary.json")["calibration"],
        [safetensors.numpy.load(each.weights)["classifier.bias"] for each in (plain, unscored)],
    )
    np.testing.assert_allclose(biases[0] / found["temperature"] + found["shift"], biases[1], atol=1e-5)
    assert stored["label_threshold"] < 0.5 and len(biases[0]) == len(TOPICS) + 1


def test_of_very_many_classes_a_few_logits_give_the_same_calibration(topics, monkeypatch):
    frame = tickets("a.csv", 900)
    frame["label"] += [f" {row % 50}" for row in range(900)]
    frame.to_csv("a.csv", index=False)
    exact = topics("--input-files a.csv --validation-split 0.3")
    monkeypatch.setattr("briskbert.tasks.scores.MOST_RANKED_CLASSES", 100)
    monkeypatch.setattr("briskbert.tasks.classification.classes._MOST_KEPT", 60)
    rough = topics("--input-files a.csv --validation-split 0.3")
    assert "auc" not in rough.scores and rough.scores["ece"] == pytest.approx(exact.scores["ece"], abs=0.002)
    assert rough.json("summary.json")["calibration"] == pytest.approx(
        exact.json("summary.json")["calibration"], rel=0.03
    )
