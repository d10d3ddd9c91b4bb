"""Classes that a model never trained on: it is asked how near a text is to each name, or whether it implies each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Array
from briskbert.data.retrieval.exact_search import unit
from briskbert.serve.encoded import ONE_VECTOR, Overrides
from briskbert.serve.processors.base import ERROR, TRUNCATED, Answer, marked, softmax
from briskbert.serve.ranking import Question, requests_for
from briskbert.serve.requests import Request

MOST_LABELS, LONGEST_LABEL = 1000, 1000
_COSINE_SCALE = 20  # Most embedding models were trained with a softmax over this multiple of their cosines.


@dataclass(frozen=True)
class Candidates:
    labels: tuple[str, ...]
    template: str | None = None  # in which `{}` stands for a label
    multi_label: bool = False  # whether each label is judged by itself

    def __post_init__(self) -> None:
        if not 0 < len(self.labels) <= MOST_LABELS:
            raise InputError(f"There are {len(self.labels):,} candidate labels. Give 1 to {MOST_LABELS:,}.")
        if not all(label.strip() and len(label) <= LONGEST_LABEL for label in self.labels):
            raise InputError(f"A candidate label is empty, or has over {LONGEST_LABEL:,} characters. Give each a name.")
        if repeated := [label for label, count in Counter(self.labels).items() if count > 1]:
            raise InputError(f"The candidate label {repeated[0]!r} is there twice. Give each once.")
        if self.template is not None and (self.template.count("{}") != 1 or len(self.template) > LONGEST_LABEL):
            raise InputError('The hypothesis template must be short and have one `{}`, as in "This is about {}.".')

    @classmethod
    def of(
        cls, labels: str | Sequence[str], template: str | None = None, multi_label: bool | None = None
    ) -> "Candidates":
        """One text holds the labels with commas between, as in transformers."""
        names = [name.strip() for name in labels.split(",") if name.strip()] if isinstance(labels, str) else labels
        return cls(tuple(names), template, bool(multi_label))


class ZeroShot(ABC):
    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self.fields = ("labels", "probabilities") if candidates.multi_label else ("label", "probability", "labels")

    @abstractmethod
    def _questions(self, requests: Sequence[Request]) -> list[Question]: ...

    @abstractmethod
    def _probabilities(self, answers: Sequence[Sequence[Answer]]) -> tuple[Array, Sequence[bool]]:
        """[texts, labels], and whether each text was cut."""

    def questions(self, requests: Sequence[Request]) -> list[Question]:
        singles = [request for request in requests if len(request.texts) == 1]
        return self._questions(singles) if singles else []

    def answers(
        self, requests: Sequence[Request], answers: Sequence[Sequence[Answer]], top: int | None
    ) -> list[Answer]:
        """From the model's answers to `questions`."""
        rows = zip(*self._probabilities(answers), strict=True) if answers else iter(())
        shown = (marked(self._answer(row, top), is_cut) for row, is_cut in rows)
        problem = "candidate labels are for one text, and this is a pair. Join them into one."
        return [
            next(shown)
            if len(request.texts) == 1
            else dict.fromkeys(self.fields) | {ERROR: f"{request.name}: {problem}"}
            for request in requests
        ]

    def _answer(self, row: Array, top: int | None) -> Answer:
        """In the shape of a trained classifier's."""
        ordered = [(self.candidates.labels[index], float(row[index])) for index in np.argsort(-row, kind="stable")]
        if self.candidates.multi_label:
            return {"labels": [name for name, share in ordered if share >= 0.5], "probabilities": dict(ordered[:top])}
        return {"label": ordered[0][0], "probability": ordered[0][1], "labels": dict(ordered[:top])}


class ByLikeness(ZeroShot):
    """An embedding model reads each text once, and each label once for all texts."""

    def __init__(self, candidates: Candidates) -> None:
        if candidates.multi_label or len(candidates.labels) < 2:
            asked = (
                "judge each by itself (multi_label)"
                if candidates.multi_label
                else f"judge {candidates.labels[0]!r} alone"
            )
            raise InputError(
                f"An embedding model can only say which of several labels is nearest, and cannot {asked}. Give two or "
                "more, of which one applies, or choose an NLI model."
            )
        super().__init__(candidates)
        self._label_vectors: Array | None = None

    def _questions(self, requests: Sequence[Request]) -> list[Question]:
        if self._label_vectors is not None:
            return [(requests, ONE_VECTOR)]
        template = self.candidates.template or "{}"
        names = [template.replace("{}", label.replace("_", " ")) for label in self.candidates.labels]
        return [(requests, ONE_VECTOR), (requests_for(names), ONE_VECTOR)]

    def _probabilities(self, answers: Sequence[Sequence[Answer]]) -> tuple[Array, Sequence[bool]]:
        texts, *labels = ([unit(each["embedding"]) for each in part] for part in answers)
        self._label_vectors = np.stack(labels[0]) if labels else self._label_vectors
        # A product of whole matrices would round a text's cosines by its place among the others.
        cosines = np.stack([(self._label_vectors * text).sum(1) for text in texts])
        return softmax(_COSINE_SCALE * cosines), [TRUNCATED in each for each in answers[0]]


class ByEntailment(ZeroShot):
    """An NLI model reads each text beside a sentence for each label, as in transformers' pipeline."""

    def __init__(self, candidates: Candidates, outputs: Sequence[str], entailment: int) -> None:
        super().__init__(candidates)
        denials = [index for index, name in enumerate(outputs) if name.lower().startswith("contradict")]
        self._no_and_yes = [denials[0] if denials else -1 if entailment == 0 else 0, entailment]
        template = candidates.template or "This example is {}."
        self._hypotheses = [template.replace("{}", label) for label in candidates.labels]

    def _questions(self, requests: Sequence[Request]) -> list[Question]:
        pairs = [
            Request(request.id, (request.texts[0], hypothesis), request.place)
            for request in requests
            for hypothesis in self._hypotheses
        ]
        return [(pairs, Overrides(raw=True))]

    def _probabilities(self, answers: Sequence[Sequence[Answer]]) -> tuple[Array, Sequence[bool]]:
        count = len(self._hypotheses)
        logits = np.stack([each["logits"][self._no_and_yes] for each in answers[0]]).reshape(-1, count, 2)
        is_cut = np.array([TRUNCATED in each for each in answers[0]]).reshape(-1, count).max(1).tolist()
        return softmax(logits)[..., 1] if self.candidates.multi_label or count == 1 else softmax(logits[..., 1]), is_cut


def entailment_index(outputs: Sequence[str], source: str) -> int:
    """The class of an NLI model that says that the first text implies the second."""
    for index, name in enumerate(outputs):
        if name.lower().startswith("entail"):
            return index
    raise InputError(
        f"{source}: none of its classes ({some_of(list(map(repr, outputs)), 6)}) is entailment, so it cannot judge "
        "candidate labels. Choose an embedding model or an NLI model, or name that class in --positive-label."
    )
