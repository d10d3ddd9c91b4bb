"""Passages in order of how well they suit a query: what a model is asked for that, and the scores from its answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from briskbert.data.examples import Array
from briskbert.serve.encoded import Overrides
from briskbert.serve.processors.base import PIECES, TRUNCATED, Answer, Processor, marked, sigmoid, softmax
from briskbert.serve.processors.vectors import similarities
from briskbert.serve.requests import Request

Question = tuple[Sequence[Request], Overrides]


class Ranking(ABC):
    questions: list[Question]

    @abstractmethod
    def scored(self, answers: Sequence[Sequence[Answer]], scale: str | None = None) -> list[Answer]:
        """Each passage's `score`, from the answers to `questions`. A long one has that of its best piece.

        The `scale` is `identity` for a cross-encoder's logit, `sigmoid` for a probability, or None for the model's own.
        """

    def ranked(self, answers: Sequence[Sequence[Answer]], scale: str | None = None) -> list[Answer]:
        """The best passage first, each with its `index`."""
        scored = [{"index": index} | each for index, each in enumerate(self.scored(answers, scale))]
        return sorted(scored, key=lambda each: -each["score"])


def requests_for(texts: Sequence[str], first: Sequence[str] = ()) -> list[Request]:
    return [Request(str(row), (*first, text)) for row, text in enumerate(texts)]


class ByVectors(Ranking):
    def __init__(self, query: Question, passages: Question, similarity: str) -> None:
        self.questions, self._similarity = [query, passages], similarity

    def scored(self, answers: Sequence[Sequence[Answer]], scale: str | None = None) -> list[Answer]:
        (query,), passages = answers
        pieces = [passage.get(PIECES, [passage]) for passage in passages]
        vectors = np.array([each["embedding"] for own in pieces for each in own], np.float32)
        vectors = vectors.reshape(-1, len(query["embedding"]))
        # As in `embed`, an empty text has zeros. The model's own vector for it is fairly near to every query.
        requests = zip(self.questions[1][0], pieces, strict=True)
        vectors[[request.is_empty for request, own in requests for _ in own]] = 0
        scores = iter(similarities(self._similarity, query["embedding"], vectors))

        def of_best(own: Sequence[Answer]) -> Answer:
            score, piece = max(((next(scores), each) for each in own), key=lambda pair: pair[0])
            return {"score": float(score)} | ({key: piece[key] for key in ("start", "end")} if len(own) > 1 else {})

        are_cut = (TRUNCATED in query or TRUNCATED in passage for passage in passages)
        return list(map(marked, map(of_best, pieces), are_cut))


class ByPairs(Ranking):
    """A cross-encoder with one output, or a classifier whose class `positive` marks a good passage."""

    def __init__(self, query: str, passages: Sequence[str], processor: Processor, positive: int | None) -> None:
        long_texts = processor.settings.fine_tuning.long_texts or "windows"
        self.questions = [(requests_for(passages, [query]), Overrides(raw=True).reading(long_texts))]
        # As in sentence-transformers, one output goes through the sigmoid unless the model says otherwise.
        self._scale = processor.settings.fine_tuning.value_activation if positive is None else None
        self._positive = positive

    def scored(self, answers: Sequence[Sequence[Answer]], scale: str | None = None) -> list[Answer]:
        best = (max(self._score(logits, scale) for logits in each["windows"]) for each in answers[0])
        return [marked({"score": score}, TRUNCATED in each) for score, each in zip(best, answers[0], strict=True)]

    def _score(self, logits: Array, scale: str | None) -> float:
        if (scale or self._scale) == "identity":
            return float(logits[self._positive or 0])
        return float(
            sigmoid(logits.astype(np.float64))[0] if self._positive is None else softmax(logits)[self._positive]
        )
