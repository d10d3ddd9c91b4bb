"""Learning from the model of --teacher. Its outputs on the labelled rows and the raw texts are kept in the cache."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.base.files import find_files
from briskbert.base.native import has_engine
from briskbert.base.text import plain_suffix
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.config.options import Layer, Options
from briskbert.data.examples import Array, Concatenated, Dataset, Logits
from briskbert.data.held_out import fingerprint
from briskbert.data.labels.examples import TextExamples
from briskbert.serve.inputs import Requests
from briskbert.serve.options import head_for
from briskbert.serve.processors.base import sigmoid
from briskbert.serve.requests import Request
from briskbert.spec.heads import EMBEDDER, REGRESSOR, RERANKING, VECTOR, Dense, Embedding
from briskbert.spec.model import ModelSpec
from briskbert.tasks.classification.task import TableTask
from briskbert.tasks.distillation import (
    DISTILLATION_TASKS,
    DistillationLoss,
    DistillationTask,
    RerankingDistillation,
    WithoutLabels,
)
from briskbert.tasks.reranking import Reranking
from briskbert.tasks.task import Prepared, Task, Texts
from briskbert.training.held_out import teachers_share
from briskbert.training.saved_model import SavedModel
from briskbert.training.settings import task_of

log = logging.getLogger(__name__)


class SavedTeacher(SavedModel):
    def __init__(self, student: Options, resumes_earlier_release: bool = False) -> None:
        """It runs in the student's --dtype."""
        hardware = student.hardware
        native = has_engine() and hardware.kernels != "reference"
        dtype = hardware.dtype if native or hardware.dtype != "INT8" else "AUTO"
        super().__init__(str(student.distillation.teacher), student, "teacher", {"dtype": dtype})
        if self.spec.head not in DISTILLATION_TASKS:
            self.checkpoint.refuse_other_embedding()
            raise InputError(f"{self.name}: the teacher is not fine-tuned for a task. Fine-tune it first.")
        self.task = task_of(self.options, self.spec.labels, self.checkpoint)
        # A reranker's student learns the plain output. So did a run of release 0.1.0, which goes on with it.
        reranks = (student if student.task_is_given else self.options).run.task == RERANKING
        self._teaches_values = self.spec.head == REGRESSOR and not (reranks or resumes_earlier_release)

    def layer(self, options: Options) -> Values:
        """The student's defaults: the teacher's task, columns and lengths, and the share of rows that it held out."""
        if options.task_is_given and head_for(options.run.task) != self.spec.head:
            raise InputError(
                f"{self.name}: the teacher is a model for {self.spec.head.purpose}, but the task is "
                f"{options.run.task.lower()}. Choose another --teacher, or leave out --task."
            )
        values = {key: value for key, value in self.stored_options.items() if key not in (HELD_OUT, "answer_threshold")}
        values |= teachers_share(options, self.name, self.stored_options) | {"task": self.options.run.task}
        is_given = "validation_split" in options.given
        share = options.fine_tuning.validation_split if is_given else values.get("validation_split")
        return without_thresholds(values) if share or options.for_validation().data.validation_files else values

    def outputs(self, dataset: Dataset) -> tuple[Logits, Array]:
        outputs, offsets = super().outputs(dataset)
        if self._teaches_values and self.options.fine_tuning.value_activation == "sigmoid":
            outputs["label"] = self._values(dataset, outputs["label"])
        return outputs, offsets

    def _values(self, dataset: Dataset, logits: Array) -> Array:
        """[examples, 1]: what `predict` gives for each one's row, which is on the scale of any labels."""
        assert isinstance(dataset, TextExamples) and isinstance(self.task, TableTask)
        values = sigmoid(dataset.by_row(logits, self.task.processor.joined))
        return np.repeat(values, np.diff(dataset.starts), axis=0)


def without_thresholds(values: Values) -> Values:
    """For a run that searches them again."""
    return {key: value for key, value in values.items() if not key.endswith("_threshold")}


@dataclass(frozen=True)
class Distillation:
    teacher: SavedTeacher
    task: DistillationTask
    loss_spec: DistillationLoss
    unlabelled_files: list[Path]
    labelled: Dataset | None  # both without the teacher's outputs
    unlabelled: Dataset | None


def with_teacher(options: Options, prepared: Prepared, teacher: SavedTeacher) -> tuple[Prepared, Distillation]:
    task, labelled, asked = prepared.task, prepared.training, options.distillation
    assert prepared.tokenizer is not None
    if task.head == EMBEDDER:  # which is scored as it will be used
        task = dataclasses.replace(task, embedding=_compared_as(task.embedding, teacher))
    _check_labels(task, teacher)
    kind = RerankingDistillation if isinstance(task, Reranking) else DISTILLATION_TASKS[task.head]
    distilling = kind(task, prepared.tokenizer, teacher)
    distilling.check()
    held_out = task.stored_options().get(HELD_OUT)
    if held_out and held_out != teacher.stored_options.get(HELD_OUT):
        log.warning(f"{teacher.name} did not hold these rows out. If it trained on them, both scores are flattered.")
    files = find_files(asked.unlabelled_files)
    texts = _new_texts(options, prepared, files)
    unlabelled = distilling.examples(texts, files) if texts else None
    if cut := getattr(unlabelled, "truncated", 0):
        log.warning(
            f"{some_of(files, 3)}: {cut:,} of {len(texts):,} texts are cut to --sequence-length "
            f"{task.settings.sequence_length}."
        )
    if not (labelled or unlabelled):
        raise InputError(f"{some_of(files, 3)}: there is no text left to train on. Give --unlabelled-files some.")
    has_labels = labelled is not None and distilling.learns_labels
    if labelled and not has_labels:
        log.info("The student learns the teacher's vector of each text, and not which texts belong together.")
    parts = [distilling.taught(labelled)] if labelled else []
    if unlabelled:
        parts.append(WithoutLabels(distilling.taught(unlabelled), task.objectives if distilling.learns_labels else ()))
    training = Concatenated(parts)
    shares = (asked.teacher_weight, len(parts[0]) / len(training)) if has_labels else (1.0, 0.0)
    loss_spec = DistillationLoss(task, distilling.losses(asked.teacher_temperature), *shares)
    has_soft_labels = isinstance(task, Reranking) or task.head not in (REGRESSOR, EMBEDDER)
    effects = {Scope.TEACHER_AND_LABELS: has_labels, Scope.SOFT_LABELS: has_soft_labels}
    scopes = prepared.scopes | {scope for scope, holds in effects.items() if holds}
    distillation = Distillation(teacher, distilling, loss_spec, files, labelled, unlabelled)
    return dataclasses.replace(prepared, task=task, training=training, scopes=scopes), distillation


def _check_labels(task: Task, teacher: SavedTeacher) -> None:
    ours, theirs = task.labels, teacher.spec.labels
    if ours != theirs:
        raise InputError(
            f"{teacher.name}: the teacher's labels ({some_of(theirs, 6)}) are not the data's, which has "
            f"{some_of([label for label in ours if label not in theirs] or ours, 6)}. Choose a teacher that was "
            "trained on these labels, or give the texts in --unlabelled-files to learn the teacher's own."
        )


def _new_texts(options: Options, prepared: Prepared, files: list[Path]) -> Texts:
    """Without empty ones, copies of the labelled or the validation data, and those that the teacher held out."""
    if not files:
        return []
    task = prepared.task
    count, texts = task.processor.texts_per_request, list[tuple[str, ...]]()
    for request in (request for file in files for request in _requests(task, options, file)):
        if task.head == EMBEDDER:  # which learns each text of a pair by itself
            texts += [(text,) for text in request.texts if text.strip()]
        elif not request.is_empty:
            count = count or len(request.texts)
            if len(request.texts) != count:
                raise InputError(
                    f"{request.name}: {len(request.texts)} texts, where the model reads {count} for each row. "
                    "Give a table with the columns of the labelled data."
                )
            texts.append(request.texts)
    known = [text for dataset in (prepared.training, prepared.scoring) if dataset for text in task.texts_of(dataset)]
    if task.settings.resumes_earlier_release:  # whose run goes on with the texts that it had
        exact = set(known)
        new = [text for text in texts if text not in exact]
    else:
        copies, held_out = set(map(fingerprint, known)), task.settings.held_out
        new = [text for text in texts if fingerprint(text) not in copies and not held_out.has(text)]
    repeats, new = len(texts) - len(new), new[: options.data.max_examples]
    left_out = f" {repeats:,} more are in the labelled data or are held out, and are left out." if repeats else ""
    log.info(f"{some_of(files, 3)}: {len(new):,} texts without labels.{left_out}")
    return new


def _requests(task: Task, options: Options, file: Path) -> Iterator[Request]:
    """The flags that say how to read the labelled table do not make a table of a .txt file."""
    if plain_suffix(file) == ".txt":
        reading = dataclasses.replace(task.settings.reading, delimiter=None, header=None)
        task = dataclasses.replace(task, settings=dataclasses.replace(task.settings, reading=reading))
        options = dataclasses.replace(options, layers=options.layers | {Layer.FLAGS: {}})
    limits.check_size(file, file.stat().st_size, limits.WHOLE_FILE_BYTES)
    characters = 0  # as the file may be compressed
    for request in Requests(task.processor, options).of_file(file):
        characters += len(request.texts[0]) + 1
        limits.check_size(file, characters, limits.WHOLE_FILE_BYTES)
        is_a_line = request.table is None and plain_suffix(file) in (".txt", "")  # whose outer spaces mean nothing
        yield dataclasses.replace(request, texts=tuple(map(str.strip, request.texts))) if is_a_line else request


def students_embedding(student: ModelSpec, teacher: SavedTeacher) -> Embedding:
    """With the teacher's width, length and similarity, so that the two models' vectors can be compared."""
    ours, width = student.embedding, teacher.spec.width_of(VECTOR)
    if student.width_of(VECTOR) != width:
        if ours.layers:
            raise InputError(
                f"{teacher.name}: the teacher's vectors have {width} numbers, but the student ends in a dense layer of "
                f"{ours.layers[-1].outputs}. Choose a student without one."
            )
        ours = dataclasses.replace(ours, layers=(Dense("embedder.0", width),))
    return _compared_as(ours, teacher)


def _compared_as(ours: Embedding, teacher: SavedTeacher) -> Embedding:
    theirs = teacher.spec.embedding
    return dataclasses.replace(ours, unit_length=theirs.unit_length, similarity=theirs.similarity)
