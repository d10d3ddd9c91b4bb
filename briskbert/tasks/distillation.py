"""Learning a teacher's outputs, for any task but pretraining: how the teacher reads an example, and what is learned."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from briskbert.base.errors import InputError
from briskbert.data.examples import IGNORED, Amended, Array, Dataset, Example, Logits
from briskbert.data.labels.examples import TableRows, TextExamples
from briskbert.data.pairs.rows import GroupRows, TextGroups
from briskbert.data.ragged import Ragged
from briskbert.data.readers.squad import Question
from briskbert.data.retrieval.sets import PairSet, SearchSet
from briskbert.data.tagging.texts import TextWindows
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.windows import EncodedQuestions, Windows
from briskbert.model.objectives import Losses, LossStats, Objective
from briskbert.ops.plain import Ops, padded
from briskbert.ops.settings import Sequences
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, MULTI_LABEL, REGRESSOR, SPAN, TAGGER, VECTOR, Head, Rows
from briskbert.spec.model import ModelSpec
from briskbert.tasks.task import LossSpec, Task, Texts

PREFIX = "teacher's "  # of an objective's name, before that of the logits
_NEVER = -1e6  # the logit of padding. Infinity would make the divergence NaN.


@dataclass(frozen=True)
class SoftLoss(Objective):
    """Its labels are a teacher's outputs, laid end to end. NaN stands where there is nothing to learn."""

    temperature: float = 1.0
    ignored = np.float32("nan")

    @property
    def logits_name(self) -> str:
        return self.name.removeprefix(PREFIX)

    def _divergence(self, student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
        """Of [rows, choices]: the summed Kullback-Leibler divergence, and how many rows make the teacher's choice.

        The temperature's square keeps the gradient's size what it is at a temperature of 1 (Hinton et al., 2015).
        """
        known, teacher = ~teacher[:, 0].isnan(), teacher.nan_to_num()
        ours, theirs = ((logits / self.temperature).log_softmax(1) for logits in (student.float(), teacher))
        divergences = (theirs.exp() * (theirs - ours)).sum(1)
        agreed = known & (student.argmax(1) == teacher.argmax(1))
        return self.temperature**2 * (divergences * known).sum(), agreed.sum()


class SoftClassLoss(SoftLoss):
    """Over each row's columns."""

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self._divergence(logits, labels.view(logits.shape))


class SoftBinaryLoss(SoftLoss):
    """Each column is a choice of its own, between its logit and 0."""

    def counted(self, labels: Array) -> Array:
        return ~np.isnan(labels)

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self._divergence(*(functional.pad(each.reshape(-1, 1), (0, 1)) for each in (logits, labels)))


class SoftPositionLoss(SoftLoss):
    """Over each sequence's tokens."""

    def count(self, examples: Sequence[Example]) -> int:
        return sum(self.name in example.labels and not np.isnan(example.labels[self.name][0]) for example in examples)

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        return self._divergence(*(padded(each, sequences, _NEVER)[0] for each in (logits, labels)))


class SquaredDistance(SoftLoss):
    """Between two numbers, or two vectors."""

    right_or_wrong = False

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        errors = torch.where(labels.isnan(), 0.0, logits.flatten() - labels)
        return errors.square().sum(), labels.new_zeros((), dtype=torch.int64)


@dataclass(frozen=True)
class DistillationLoss(LossSpec):
    """Each part is a mean over the examples of an update that have it."""

    task: Task
    soft: list[SoftLoss]
    teachers_share: float
    labelled_share: float  # of the training set. Without it, a few labelled rows would outweigh all the others.

    @property
    def objectives(self) -> tuple[Objective, ...]:
        of_labels = (1 - self.teachers_share) * self.labelled_share
        hard = self.task.objectives if of_labels else ()
        return (
            *(dataclasses.replace(objective, factor=of_labels) for objective in hard),
            *(dataclasses.replace(objective, factor=self.teachers_share) for objective in self.soft),
        )

    def columns(self, stats: Losses) -> dict[str, LossStats]:
        """The whole loss, and how often the student agrees with the teacher."""
        taught = sum((stats[objective.name] for objective in self.soft), LossStats())
        return {"": dataclasses.replace(taught, loss=self.loss(stats) * taught.count)}


class Teacher(Protocol):
    name: str
    spec: ModelSpec
    tokenizer: Tokenizer
    task: Any  # with the teacher's own length, prompts and way with long texts

    def outputs(self, dataset: Dataset) -> tuple[Logits, Array]:
        """Each output's rows for the whole set, and [examples + 1] offsets into them."""


@dataclass(frozen=True)
class WithTeacherLogits(Amended):
    """A set whose examples also have the teacher's outputs as labels."""

    outputs: Logits
    starts: Array  # [examples]: each one's first row of the outputs
    ends: Array

    def example(self, index: int, epoch: int) -> Example:
        example = self.whole.example(index, epoch)
        for name, rows in self.outputs.items():
            targets = np.array(rows[self.starts[index] : self.ends[index]])
            if name == "tags":  # the teacher has learned only the tag of each word's first token
                targets[example.labels[name] == IGNORED] = np.nan
            example.labels[PREFIX + name] = targets.reshape(-1)
        return example


@dataclass(frozen=True)
class WithoutLabels(Amended):
    """A set whose examples add nothing to these objectives."""

    objectives: Sequence[Objective]

    def example(self, index: int, epoch: int) -> Example:
        example = self.whole.example(index, epoch)
        for objective in self.objectives:
            rows = len(example) if objective.label_rows is Rows.TOKENS else 1
            example.labels[objective.name] = np.full(rows * objective.width, objective.ignored)
        return example


@dataclass(frozen=True)
class DistillationTask(ABC):
    task: Any  # the student's, as its files settled it
    tokenizer: Tokenizer
    teacher: Teacher

    learns_labels = True  # beside the teacher's outputs

    def check(self) -> None:  # noqa: B027
        """Refuse a teacher that cannot read the student's examples."""

    @abstractmethod
    def losses(self, temperature: float) -> list[SoftLoss]: ...

    @abstractmethod
    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        """The student's, of texts without labels."""

    def for_teacher(self, dataset: Any) -> Any:
        """The same rows and labels, as the teacher reads them."""
        return dataset

    def taught(self, dataset: Any) -> Dataset:
        outputs, offsets = self.teacher.outputs(self.for_teacher(dataset))
        return WithTeacherLogits(dataset, outputs, offsets[:-1], offsets[1:])


class TableDistillation(DistillationTask):
    """The teacher reads each row with its own tokenizer and length."""

    def check(self) -> None:
        ours, theirs = self.task.processor.texts_per_request, self.teacher.task.processor.texts_per_request
        if ours and theirs and ours != theirs:
            raise InputError(
                f"{self.teacher.name}: the teacher reads {theirs} texts for each row, but the data has {ours}. "
                "Name as many in --text-columns."
            )

    def losses(self, temperature: float) -> list[SoftLoss]:
        kinds: dict[Head, type[SoftLoss]] = {
            CLASSIFIER: SoftClassLoss,
            MULTI_LABEL: SoftBinaryLoss,
            REGRESSOR: SquaredDistance,
        }
        return [kinds[self.task.head](PREFIX + "label", width=len(self.task.labels), temperature=temperature)]

    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        settings, rows = self.task.settings, TableRows(list(texts))
        tokens, paired = self.task.tokens(files, rows.texts, self.tokenizer), len(texts[0]) == 2
        cutting = settings.sequence_length, settings.fine_tuning.long_texts
        return TextExamples(tokens, paired, np.arange(len(texts)), None, self.tokenizer, *cutting, rows)

    def for_teacher(self, dataset: TextExamples) -> TextExamples:
        assert dataset.source is not None
        theirs, tokenizer = self.teacher.task.settings, self.teacher.tokenizer
        tokens = self.task.tokens([], dataset.source.texts[: len(dataset.tokens) // 2], tokenizer)
        cutting = {"length": theirs.sequence_length, "long_texts": theirs.fine_tuning.long_texts}
        return dataclasses.replace(dataset, tokens=tokens, tokenizer=tokenizer, **cutting)

    def taught(self, dataset: TextExamples) -> Dataset:
        """Each of the student's windows learns the answer to its whole row."""
        theirs = self.for_teacher(dataset)
        by_row = theirs.by_row(self.teacher.outputs(theirs)[0]["label"], self.task.processor.joined)
        rows = np.repeat(np.arange(len(dataset.rows)), np.diff(dataset.starts))
        return WithTeacherLogits(dataset, {"label": by_row}, rows, rows + 1)


class RerankingDistillation(DistillationTask):
    """The teacher reads each pair with its own tokenizer and length."""

    def losses(self, temperature: float) -> list[SoftLoss]:
        return [SoftBinaryLoss(PREFIX + "label", temperature=temperature)]

    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        pairs: PairSet = self.task.pairs(texts, None, self.tokenizer, self.task.settings.sequence_length, trains=True)
        return pairs

    def for_teacher(self, dataset: PairSet) -> PairSet:
        own, tokenizer, length = dataset.examples, self.teacher.tokenizer, self.teacher.task.settings.sequence_length
        theirs: PairSet = self.task.pairs(dataset.texts, own.labels, tokenizer, length, trains=not own.in_windows)
        return dataclasses.replace(theirs, candidates=dataset.candidates)


class EmbeddingDistillation(DistillationTask):
    """Each text of a row is an example of its own, and learns the teacher's vector (Reimers and Gurevych, 2020)."""

    learns_labels = False

    def losses(self, temperature: float) -> list[SoftLoss]:
        return [SquaredDistance(PREFIX + "embedding", width=self.teacher.spec.width_of(VECTOR))]

    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        rows = GroupRows(list(texts))
        tokens = self.task.tokens(rows, len(texts), files, self.tokenizer)
        return TextGroups.of_texts(tokens, self.tokenizer, self.task.settings.sequence_length, rows)

    def for_teacher(self, dataset: Any) -> Any:
        task, tokenizer = self.teacher.task, self.teacher.tokenizer
        if isinstance(dataset, SearchSet):
            return SearchSet.of(dataset.collection, task.embedding, tokenizer, task.settings)
        tokens = task.tokens(dataset.source, len(dataset.starts) - 1, [], tokenizer)
        return dataclasses.replace(dataset, tokens=tokens, tokenizer=tokenizer, length=task.settings.sequence_length)

    def taught(self, dataset: TextGroups) -> Dataset:
        outputs, offsets = self.teacher.outputs(self.for_teacher(dataset).apart())
        return WithTeacherLogits(dataset.apart(), outputs, offsets[:-1], offsets[1:])


class _TokenDistillation(DistillationTask):
    """The teacher answers for each token, so it reads the student's own windows."""

    def check(self) -> None:
        def reading(tokenizer: Tokenizer) -> tuple[object, ...]:
            specials = [part.tolist() for part in (*tokenizer.template.single, *tokenizer.template.pair)]
            return tokenizer.tokens, tokenizer.lower_case, tokenizer.strips_accents, specials

        teacher, length = self.teacher, self.task.settings.sequence_length
        if reading(self.tokenizer) != reading(teacher.tokenizer):
            raise InputError(
                f"{teacher.name}: {self.task.head.purpose} is taught token by token, but the teacher's tokens are not "
                f"the student's ({self.tokenizer.source}). Choose a student with the same vocabulary and casing, or "
                "leave out --init-from and give --num-layers."
            )
        if length > (longest := teacher.spec.max_positional_length):
            raise InputError(f"{teacher.name}: the teacher takes {longest} tokens. Use --sequence-length {longest}.")


class TaggingDistillation(_TokenDistillation):
    def losses(self, temperature: float) -> list[SoftLoss]:
        return [SoftClassLoss(PREFIX + "tags", 1.0, Rows.TOKENS, len(self.task.labels), temperature)]

    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        """Their labels only mark where each word starts."""
        encoded = self.task.encoded([text for (text,) in texts], files, self.tokenizer)
        marks = np.full(len(encoded.tokens.values), IGNORED, np.int32)
        marks[encoded.words.values[::3] + np.repeat(encoded.tokens.offsets[:-1], encoded.words.lengths // 3)] = 0
        used, length = np.flatnonzero(encoded.words.lengths), self.task.settings.sequence_length
        return TextWindows(encoded, used, self.tokenizer, length, Ragged(marks, encoded.tokens.offsets))


class SquadDistillation(_TokenDistillation):
    def losses(self, temperature: float) -> list[SoftLoss]:
        return [SoftPositionLoss(PREFIX + name, 0.5, Rows.TOKENS, 1, temperature) for name in ("start", "end")]

    def examples(self, texts: Texts, files: Sequence[Path]) -> Dataset:
        questions = [Question("", question.strip(), context) for question, context in texts]
        settings = dataclasses.replace(self.task.settings, trains=False)  # which keeps questions without an answer
        return Windows(EncodedQuestions.of(questions, self.tokenizer)[0], self.tokenizer, settings)

    def for_teacher(self, dataset: Windows) -> Windows:
        return dataset.framed_by(self.teacher.tokenizer)  # only one of the two may number the segments


DISTILLATION_TASKS: dict[Head, type[DistillationTask]] = {
    CLASSIFIER: TableDistillation,
    MULTI_LABEL: TableDistillation,
    REGRESSOR: TableDistillation,
    EMBEDDER: EmbeddingDistillation,
    TAGGER: TaggingDistillation,
    SPAN: SquadDistillation,
}
