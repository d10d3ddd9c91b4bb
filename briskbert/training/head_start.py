"""Starting a classifier's head as logistic regression on the encoder's vectors, so that fine-tuning only refines it."""

import dataclasses
import logging
import math
import re
from contextlib import closing

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from briskbert.backends.session import check_finite, in_batches
from briskbert.backends.training import RunSpec, compile_session
from briskbert.base.log import Progress
from briskbert.data.examples import Array, Arrays, Concatenated, Dataset, Example, Listed
from briskbert.model.encoder import Encoder
from briskbert.model.objectives import Objective
from briskbert.model.pooling_layer import mean_of, pooling_layer
from briskbert.model.weights import Weights, as_tensors
from briskbert.ops.plain import Ops
from briskbert.serve.load import CheckedIds, runtime_of
from briskbert.spec.heads import EMBEDDER, LABEL, NO_HEAD, TANH, Dense, Embedding
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import RELATIVE_TABLE
from briskbert.training.recipe import has_pooling_layer
from briskbert.training.setup import Job

log = logging.getLogger(__name__)

_EXAMPLES_AT_ONCE = 64
_SPREAD = 0.5  # of what the head's first activation gets, over which it is nearly linear
# Texts that have the same tokens differ only by rounding, which must not be magnified.
_LEAST_SPREAD, _LEAST_LENGTH = 1e-4, 0.5
_FREEDOMS = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0)  # scikit-learn's C, for vectors of unit length
_ENOUGH_TRIED = 150  # examples, on which a penalty is judged
_SEARCH = {"maxiter": 100, "maxcor": 5, "ftol": 1e-4}
# A head that fits the rows as well as it can leaves the encoder no errors to learn from.
_LOOSENESS = 5


def label_words(name: str) -> str | None:
    """A name such as `card_not_working` or `LateDelivery` as a text. None for a number or a code."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[_\-./:>|]+", " ", name).split()
    letters = [word for word in words if not any(map(str.isdigit, word))]
    is_code = len(letters) < len(words) and len(letters) < 2  # such as `class 3`
    return None if is_code or not any(len(word) > 1 or not word.isascii() for word in letters) else " ".join(words)


def _named_examples(job: Job) -> list[Example]:
    """An example of each label whose name is words."""
    table, tokenizer, examples = job.table, job.tokenizer, []
    assert table is not None and table.labels is not None and tokenizer is not None
    for at, name in enumerate(() if table.paired else job.spec.labels):
        if words := label_words(name):
            example = tokenizer.template.frame(np.array(tokenizer.encode([words])[0][: table.room], int))
            label = np.arange(len(job.spec.labels)) == at if table.labels.ndim == 2 else np.array([at])
            example.labels["label"] = label.astype(table.labels.dtype)
            examples.append(example)
    return examples


def _vectors(job: Job, weights: Weights, dataset: Dataset, pools: bool) -> tuple[Array, Array]:
    """What the head reads, or the pooling layer if it `pools`, as [examples, hidden size]; and the labels."""
    spec = dataclasses.replace(job.spec, head=EMBEDDER, labels=(), embedding=Embedding((job.spec.classifier_pooling,)))
    spec = dataclasses.replace(spec, head=NO_HEAD, num_layers=spec.num_layers - 1) if pools else spec
    bias = weights[RELATIVE_TABLE].numpy() if spec.relative else None
    dtype = "AUTO" if job.options.hardware.dtype == "INT8" else job.options.hardware.dtype
    options = job.options.replace(inference=True, backend="pytorch", dtype=dtype, threads=torch.get_num_threads())
    run_spec = RunSpec(runtime_of(options), runtime_of(options), spec, {name: weights[name] for name in spec.tensors})
    vectors, labels = [], []
    with closing(compile_session(run_spec)) as session, closing(Progress(log, 0)) as progress:
        for batch, logits in in_batches(session.infer, dataset, _EXAMPLES_AT_ONCE):
            (found,) = logits.values()
            texts = np.split(found, batch.offsets[1:-1]) if pools else []
            vectors.append(np.stack([mean_of(spec, bias, tokens) for tokens in texts]) if pools else found)
            labels.append(batch.labels["label"].reshape(len(batch.examples), -1))
            done = min(len(dataset), len(vectors) * _EXAMPLES_AT_ONCE)
            progress.show(f"The encoder has read {done:,} of {len(dataset):,} examples", done / len(dataset))
    check_finite(vectors, str(job.options.start_name))
    return np.concatenate(vectors), np.concatenate(labels)


def _loss(objective: Objective, logits: Tensor, labels: Tensor) -> Tensor:
    return objective.measure(Ops(), logits, labels.flatten(), None)[0]  # type: ignore[arg-type]


class HeadStart:
    """It fits a new head, or the rows that a trained one has gained for new labels."""

    def __init__(self, job: Job, weights: Weights, folds: Array) -> None:
        """`folds` has a number below 4 for each example, which is the same for copies."""
        assert job.training is not None
        spec, count, self._objective = job.spec, len(job.training), job.task.objectives[0]
        names = CheckedIds.of(Listed(_named_examples(job)), spec, job.tokenizer, job.options)
        pools = has_pooling_layer(job.options, spec) and not job.keeps_head  # whose centre is yet to be found
        vectors, labels = _vectors(job, weights, Concatenated([job.training, names]), pools)
        self._below, vectors = ({}, vectors) if job.keeps_head else _layers_below(spec, vectors, count, pools)
        features = Encoder(Ops(), spec, weights | self._below).apply_steps(
            spec.steps(LABEL)[:-1], torch.from_numpy(vectors)
        )
        known = job.checkpoint.labels if job.checkpoint and job.keeps_head else ()
        is_new = torch.from_numpy(~np.isin(spec.labels, known))
        self._matrix, self._bias = weights["classifier.weight"] * ~is_new[:, None], weights["classifier.bias"].clone()
        # A new label gets no bias. If the rows are all its own, a bias would give it every other text too.
        self._free = torch.cat([is_new.expand(features.shape[1], -1), is_new[None] & (not known)])
        self._mean = features[:count].mean(0) * (not known)
        self._length = max(float((features[:count] - self._mean).norm(dim=1).mean()), _LEAST_LENGTH)
        self._features, self._labels = (features - self._mean) / self._length, torch.from_numpy(labels)
        self._freedom, self._names = self._choose(folds, np.arange(count, len(vectors)))
        named = f" and the names of {len(self._names):,} labels" if len(self._names) else ""
        subject = "The new labels start" if known else "The head starts"
        log.info(f"{subject} as logistic regression on {count:,} examples{named}, with C = {self._freedom:.3g}.")

    def _choose(self, folds: Array, names: Array) -> tuple[float, Array]:
        """The penalty, and the names if they help, by the loss on examples that a fit has not seen."""
        parts = [part for part in np.unique(folds) if part == 0 or np.count_nonzero(folds < part) < _ENOUGH_TRIED]
        fits: dict[int, Tensor] = {}

        def held_out_loss(freedom: float, further: Array) -> float:
            total = 0.0
            for part in parts:
                fits[part] = self._fit(np.append(np.flatnonzero(folds != part), further), freedom, fits.get(part))
                held = np.flatnonzero(folds == part)
                total += float(
                    _loss(self._objective, self._logits(fits[part], self._features[held]), self._labels[held])
                )
            return total

        best, least = _FREEDOMS[0], math.inf
        for freedom in _FREEDOMS:
            if (loss := held_out_loss(freedom, names)) >= least:
                break
            best, least = freedom, loss
        if len(names) and held_out_loss(best, names[:0]) < 0.99 * least:
            names = names[:0]
        return best / _LOOSENESS, names

    def _logits(self, fit: Tensor, features: Tensor) -> Tensor:
        fit = fit * self._free
        return torch.addmm(self._bias + fit[-1], features, fit[:-1] + self._length * self._matrix.T)

    def _fit(self, examples: Array, freedom: float, start: Tensor | None = None) -> Tensor:
        """[features + 1, labels], whose last row is the bias. That has the penalty too, as a label may have no rows."""
        from scipy.optimize import minimize

        features, labels = self._features[examples], self._labels[examples]
        start = torch.zeros(self._free.shape) if start is None else start

        def loss(point: Array) -> tuple[float, Array]:
            fit = torch.from_numpy(point).float().view_as(start).requires_grad_()
            total = _loss(self._objective, self._logits(fit, features), labels) + fit.square().sum() / (2 * freedom)
            return total.item(), torch.autograd.grad(total, fit)[0].flatten().double().numpy()

        with threadpool_limits(1, "blas"):  # whose threads would wait for the cores that PyTorch's hold
            found = minimize(loss, start.flatten().numpy(), jac=True, method="L-BFGS-B", options=_SEARCH).x
        return torch.from_numpy(found).float().view_as(start)

    def weights(self, examples: Array) -> Weights:
        """Of the head and any pooling layer, from the labels of these examples alone."""
        fit = self._fit(np.append(examples, self._names), self._freedom)
        matrix = (fit[:-1].T / self._length).contiguous()
        return self._below | {
            "classifier.weight": self._matrix + matrix,
            "classifier.bias": self._bias + fit[-1] - matrix @ self._mean,
        }


def _layers_below(spec: ModelSpec, vectors: Array, count: int, pools: bool) -> tuple[Weights, Array]:
    """Weights that pass the first `count` vectors on to the classifier nearly as they are, and what the head reads."""
    below: Arrays = {}
    if pools:
        centre = vectors[:count].mean(0) * spec.attention_bias
        below, vectors = pooling_layer(spec, centre), vectors - centre
        vectors = torch.layer_norm(torch.from_numpy(vectors), [spec.hidden_size], eps=1e-12).numpy()
    dense = next(step for step in spec.steps(LABEL) if isinstance(step, Dense))
    centre = vectors[:count].mean(0)
    gain = _SPREAD / max(float((vectors[:count] - centre).std()), _LEAST_SPREAD)
    below[f"{dense.name}.weight"] = gain * np.eye(spec.hidden_size, dtype=np.float32)
    if dense.bias:  # The other activations are linear only above zero.
        below[f"{dense.name}.bias"] = 2 * _SPREAD * (dense.activation != TANH) - gain * centre
    return as_tensors(below), vectors
