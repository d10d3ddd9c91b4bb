"""A classifier of texts with scikit-learn's interface."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

import briskbert
from briskbert.data.examples import Array
from briskbert.serve.encoded import Overrides
from briskbert.serve.model import Model
from briskbert.serve.processors.base import softmax
from briskbert.serve.python_inputs import checked_text
from briskbert.serve.requests import Request

_COLUMNS = "text", "text_pair"
_OF_THE_HARDWARE = "device", "dtype", "kernels", "threads"


class TextClassifier(ClassifierMixin, BaseEstimator):
    """Fine-tunes `init_from` on texts, or on pairs in two columns. A setting that is None is chosen to suit the data.

    `options` holds any other key of a preset. A fitted estimator holds its model's files, so it needs no folder.
    """

    def __init__(
        self,
        init_from: str | os.PathLike[str] = "sentence-transformers/all-MiniLM-L6-v2",
        *,
        learning_rate: float | None = None,
        epochs: int | None = None,
        batch_size: int | None = None,
        class_weight: str | Mapping[Any, float] | None = None,
        random_state: int | np.random.RandomState | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.init_from, self.learning_rate, self.epochs, self.batch_size = init_from, learning_rate, epochs, batch_size
        self.class_weight, self.random_state, self.options = class_weight, random_state, options

    def fit(self, X: Any, y: Any) -> Self:
        texts, y = _rows(X), column_or_1d(y, warn=True)
        check_consistent_length(texts, y)
        check_classification_targets(y)
        classes, indices = np.unique(y, return_inverse=True)
        names, columns = _names(classes), _COLUMNS[: len(texts[0]) if texts else 1]
        rows = [dict(zip(columns, row, strict=True), label=names[at]) for row, at in zip(texts, indices, strict=True)]
        reading = {"text_columns": columns, "label_column": "label", "exact_labels": True, "missing_labels": [""]}
        with tempfile.TemporaryDirectory(prefix="briskbert-") as folder:
            places = {key: Path(folder, key) for key in ("run_dir", "log_dir", "cache_dir")}
            options: dict[str, Any] = {"log_level": "WARNING"} | places | self._given(classes, names) | reading
            summary = briskbert.train(task="classification", input_files=rows, **options)
            if not summary["finished"]:
                raise KeyboardInterrupt
            self._files = {path.name: path.read_bytes() for path in Path(summary["run_dir"], "model").iterdir()}
        self.classes_, self.summary_, self._names, self._texts_per_row = classes, summary, names, len(columns)
        self._model: Model | None = None
        return self

    def _given(self, classes: Array, names: list[str]) -> dict[str, Any]:
        given = {key: getattr(self, key) for key in ("init_from", "learning_rate", "epochs", "batch_size")}
        given["seed"], weights = self.random_state, self.class_weight
        if isinstance(self.random_state, np.random.RandomState):
            given["seed"] = self.random_state.randint(2**31)
        if isinstance(weights, Mapping):
            by_class = dict(zip(classes.tolist(), names, strict=True))
            given["class_weights"] = [f"{by_class.get(label, label)}={weight}" for label, weight in weights.items()]
        elif weights is not None:
            given["class_weights"] = [weights]
        # A grid of settings often holds numpy's numbers.
        plain = {key: value.item() if isinstance(value, np.generic) else value for key, value in given.items()}
        return dict(self.options or {}) | {key: value for key, value in plain.items() if value is not None}

    def predict_proba(self, X: Any) -> Array:
        """[rows, classes], in the order of `classes_`."""
        model, texts = self._loaded(), _rows(X)
        if texts and len(texts[0]) != self._texts_per_row:
            raise ValueError(f"X has {len(texts[0])} texts in each row, but `fit` had {self._texts_per_row}.")
        answers = model.answers([Request(str(at), row) for at, row in enumerate(texts)], Overrides(raw=True))
        outputs = [model.spec.labels.index(name) for name in self._names]  # The starting model may know further ones.
        return softmax(np.array([answer["logits"][outputs] for answer in answers]).reshape(-1, len(outputs)))

    def predict(self, X: Any) -> Array:
        best = self.predict_proba(X).argmax(1)
        return np.asarray(self.classes_[best])

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the model to a new folder, which `predict`, `serve` and transformers open."""
        check_is_fitted(self)
        Path(folder).mkdir(parents=True)
        for name, content in self._files.items():
            Path(folder, name).write_bytes(content)

    def _loaded(self) -> Model:
        check_is_fitted(self)
        if self._model is None:
            hardware = {key: value for key, value in (self.options or {}).items() if key in _OF_THE_HARDWARE}
            with tempfile.TemporaryDirectory(prefix="briskbert-") as folder:
                self.save(Path(folder, "model"))
                self._model = briskbert.load(Path(folder, "model"), **hardware)
        return self._model

    def __getstate__(self) -> dict[str, Any]:
        """A loaded model's own pickle would name its folder, which is gone."""
        return dict(super().__getstate__()) | {"_model": None}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = tags.input_tags.one_d_array = tags.input_tags.allow_nan = True
        return tags


def _rows(X: Any) -> list[tuple[str, ...]]:
    """A missing text is an empty one. Training passes over it, and its answer is what the model says of no words."""
    cells = np.asarray(X, object)
    if cells.ndim not in (1, 2) or cells.shape[1:] not in ((), (1,), (2,)):
        raise ValueError(
            f"X has the shape {cells.shape}. Give a list of texts, or a table of one or two columns of text."
        )

    def text(cell: Any, row: int) -> str:
        is_missing = not isinstance(cell, str) and (cell is None or str(cell) in ("nan", "<NA>"))
        try:
            return "" if is_missing else checked_text(cell, f"X, row {row}")
        except briskbert.InputError as error:
            raise ValueError(str(error)) from None

    return [
        tuple(text(cell, at) for cell in row) for at, row in enumerate(cells[:, None] if cells.ndim == 1 else cells)
    ]


def _names(classes: Array) -> list[str]:
    """Each class's own, unless a table's reader would take two for the same, or one for none."""
    names = [" ".join(str(label).split()) for label in classes.tolist()]
    return names if len(set(names) - {""}) == len(names) else [str(at) for at in range(len(names))]
