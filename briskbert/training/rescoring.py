"""Several models' answers for one labelled table, of which some may not know every label."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.files import find_files
from briskbert.config.options import Options
from briskbert.data.held_out import fingerprint
from briskbert.data.labels.examples import TextExamples
from briskbert.data.labels.names import label_key
from briskbert.serve.encoded import Overrides
from briskbert.serve.model import Model
from briskbert.serve.processors.base import ERROR
from briskbert.serve.requests import Request
from briskbert.spec.heads import CLASSIFIER, LABEL, MULTI_LABEL, RERANKING
from briskbert.tasks.classification.task import TableTask
from briskbert.training.held_out import learned_by
from briskbert.training.settings import task_of

log = logging.getLogger(__name__)


def rescored(options: Options, names: Sequence[str]) -> list[list[dict[str, Any]]]:
    """For each model, the rows of --input-files as a run stores them. They have the answers that `predict` gives."""
    models = [Model(options.replace(init_from=name)) for name in names]
    for name, model in zip(names, models, strict=True):
        model.check_ready()
        if LABEL not in model.spec.head.outputs or model.options.run.task == RERANKING:
            raise InputError(
                f"{name}: `compare` takes classifiers and regressors. Score this model with --no-training."
            )
        if model.spec.head != models[0].spec.head:
            purposes = f"it is for {model.spec.head.purpose}, and {names[0]} for {models[0].spec.head.purpose}"
            raise InputError(f"{name}: {purposes}. Compare models of one task.")
    rows = _labelled_rows(models)
    for name, model in zip(names, models, strict=True):
        _warn_of_unfair_rows(name, model, rows)
    return [_answered(model, rows) for model in models]


def _warn_of_unfair_rows(name: str, model: Model, rows: Sequence[dict[str, Any]]) -> None:
    learned, known = learned_by(name), set(map(label_key, model.spec.labels))
    if count := sum(fingerprint(_texts(row)) in learned for row in rows):
        log.warning(f"{name} has learned {count:,} of the {len(rows):,} rows, which flatters its score.")
    if count := sum(isinstance(row["truth"], str) and label_key(row["truth"]) not in known for row in rows):
        log.warning(f"{name} lacks the class of {count:,} of the {len(rows):,} rows, so it is wrong on those.")


def _texts(row: dict[str, Any]) -> tuple[str, ...]:
    return tuple(row[key] for key in ("text", "text_pair") if key in row)


def _labelled_rows(models: Sequence[Model]) -> list[dict[str, Any]]:
    """Read as the first model would read them if it had the labels of all."""
    first = models[0]
    labels = list(first.spec.labels)
    for model in models[1:] if first.spec.head in (CLASSIFIER, MULTI_LABEL) else ():
        known = set(map(label_key, labels))
        labels += [label for label in model.spec.labels if label_key(label) not in known]
    task = task_of(first.options, tuple(labels))
    settings = dataclasses.replace(task.settings, files=tuple(find_files(first.options.data.input_files)))
    prepared = task.read(None, settings, lambda texts: first.tokenizer)
    task, table = prepared.task, prepared.scoring
    assert isinstance(task, TableTask) and isinstance(table, TextExamples) and table.source is not None
    truths = {} if table.labels is None else task.truths(table.labels[table.rows])
    if not truths:
        raise InputError(f"{settings.files[0]}: no row has a label. Name their column in --label-column.")
    ids, rows = table.source.identities(), []
    for at, truth in truths.items():
        row = table.rows[at]
        unknown = [labels[label] for label in np.flatnonzero(table.labels[row] < 0)] if isinstance(truth, list) else []  # type: ignore[index]
        texts = dict(zip(("text", "text_pair"), table.source.texts[row], strict=False))
        rows.append({"id": ids[row]} | texts | {"truth": truth, "unknown": set(map(label_key, unknown))})
    return rows


def _answered(model: Model, rows: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    requests = [Request(row["id"], _texts(row)) for row in rows]
    found = []
    for row, answer in zip(rows, model.answers(requests, Overrides()), strict=True):
        if ERROR in answer:
            raise InputError(f"{model.options.start_name}: {answer[ERROR]}")
        ours = answer[model.processor.fields[0]]
        ours = [label for label in ours if label_key(label) not in row["unknown"]] if isinstance(ours, list) else ours
        found.append(row | {"prediction": ours})
    return found
