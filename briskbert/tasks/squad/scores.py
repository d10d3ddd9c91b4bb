"""Exact match and F1, with the values that the official SQuAD 1.1 and 2.0 scripts give."""

import re
import statistics
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from briskbert.data.readers.squad import Question

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _match(prediction: str, question: Question, may_abstain: bool) -> tuple[float, float]:
    """Exact match and F1 against the closest of the answers."""
    guess, truths = _words(prediction), [_words(answer.text) for answer in question.answers or []]
    if may_abstain:  # 2.0 drops answers that normalise to nothing, and counts nothing against nothing as right
        truths = [truth for truth in truths if truth] or [[]]

    def f1(truth: list[str]) -> float:
        shared = (Counter(guess) & Counter(truth)).total()
        return 2 * shared / (len(guess) + len(truth)) if shared else float(may_abstain and guess == truth)

    return float(guess in truths), max(map(f1, truths))


def score_answers(
    questions: Sequence[Question],
    predictions: dict[str, str],
    null_odds: dict[str, float] | None = None,
    threshold: float = 0.0,
) -> dict[str, float]:
    """From 0 to 100. With `null_odds`, a question whose odds are above `threshold` counts as left unanswered."""
    may_abstain = any(not question.answers for question in questions)
    groups: dict[str, list[tuple[float, float]]] = {"": []}
    for question in questions:
        if question.id not in predictions:
            match = 0.0, 0.0
        elif null_odds and null_odds[question.id] > threshold:
            match = float(not question.answers), float(not question.answers)
        else:
            match = _match(predictions[question.id], question, may_abstain)
        groups[""].append(match)
        if may_abstain:
            groups.setdefault("has_answer_" if question.answers else "no_answer_", []).append(match)
    return {
        prefix + name: 100 * statistics.fmean(match[column] for match in matches)
        for prefix, matches in groups.items()
        for column, name in enumerate(("exact_match", "f1"))
    }


@dataclass(frozen=True)
class BestThreshold:
    score: float
    last_answered: float  # the null odds of the last question worth answering, which the official script reports
    threshold: float  # halfway from there to the next, so that rounding moves no question across it


def search_thresholds(
    questions: Sequence[Question], predictions: dict[str, str], null_odds: dict[str, float]
) -> tuple[BestThreshold, BestThreshold]:
    """For exact match and for F1: answer the questions in order of their null odds, and stop where the score peaks."""
    ordered = sorted(questions, key=lambda question: null_odds[question.id])
    odds = [null_odds[question.id] for question in ordered]
    gains = [
        _match(predictions[q.id], q, may_abstain=True) if q.answers else (-float(bool(predictions[q.id])),) * 2
        for q in ordered
    ]

    def search(column: int) -> BestThreshold:
        points = float(sum(not question.answers for question in ordered))
        best = BestThreshold(100 * points / len(ordered), odds[0] - 1, odds[0] - 1)
        for gain, here, following in zip(gains, odds, [*odds[1:], odds[-1] + 2], strict=True):
            points += gain[column]
            if following > here and 100 * points / len(ordered) > best.score:  # no threshold parts equal odds
                best = BestThreshold(100 * points / len(ordered), here, (here + following) / 2)
        return best

    return search(0), search(1)
