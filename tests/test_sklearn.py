"""The estimator, in scikit-learn's own tools."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from transformers import pipeline

from briskbert.sklearn import TextClassifier
from tests.test_foreign_models import publish

TEXTS = ["the drug", "helps", "zol the zol"] * 8


@pytest.fixture
def estimator():
    publish("BertModel")
    options = {"dtype": "float", "no_dropout": True}
    return TextClassifier("model", learning_rate=3e-3, epochs=15, batch_size=8, options=options)


@pytest.mark.parametrize(
    "classes", [[10, 9, -1], ["N/A", "a, b", "A, b"], [True, False, True], ["", " ", "x"]], ids=str
)
def test_labels_come_back_as_they_were_given(estimator, classes):
    labels = np.array(classes * 8)
    predicted = estimator.fit(TEXTS, labels).predict(TEXTS)
    assert predicted.dtype == labels.dtype and predicted.tolist() == labels.tolist()
    assert estimator.classes_.tolist() == sorted(set(classes)) and estimator.predict([]).shape == (0,)


def test_a_pickle_needs_no_folder_and_the_model_opens_in_transformers(estimator):
    fitted = estimator.fit(pandas.Series([*TEXTS, None]), [2, 10, 1] * 8 + [1])
    shutil.rmtree("model")
    expected = fitted.predict_proba([*TEXTS[:3], np.nan])
    assert not list(Path().iterdir()) and np.allclose(expected.sum(1), 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba([*TEXTS[:3], ""]), expected)
    fitted.save("saved")
    for row, scores in zip(expected, pipeline("text-classification", "saved")(TEXTS[:3], top_k=None), strict=False):
        assert {int(each["label"]): each["score"] for each in scores} == pytest.approx(
            dict(zip([1, 2, 10], row, strict=True)), abs=1e-4
        )
    with pytest.raises(FileExistsError):
        fitted.save("saved")
    with pytest.raises(NotFittedError):
        clone(fitted).predict(TEXTS)


@pytest.mark.slow
def test_in_a_pipeline_a_search_and_cross_validation(estimator):
    frame, labels = pandas.DataFrame({"body": TEXTS, "other": 1}), ["a", "b", "c"] * 8
    steps = make_pipeline(FunctionTransformer(lambda table: table[["body"]]), estimator)
    assert cross_val_score(steps, frame, labels, cv=2).tolist() == [1, 1]
    search = GridSearchCV(estimator, {"learning_rate": np.array([1e-9, 3e-3])}, cv=2, scoring="neg_log_loss")
    assert search.fit(TEXTS, labels).best_params_ == {"learning_rate": 3e-3}


def test_pairs_weights_and_bad_input(estimator):
    pairs, labels = [("a", text) for text in ["same"] * 24], [0, 1] * 12
    assert estimator.set_params(class_weight={1: 9}).fit(pairs, labels).predict_proba(pairs[:1])[0, 1] > 0.75
    for wrong, words in (["a"], "`fit` had 2"), ("a", "shape"), ([["a", "b", "c"]], "shape"), ([[1, 2]], "not a text"):
        with pytest.raises(ValueError, match=words):
            estimator.predict(wrong)
    for wrong in [0.5, 1.5] * 12, labels[1:], [[0, 1]] * 24:
        with pytest.raises(ValueError):
            estimator.fit(pairs, wrong)
