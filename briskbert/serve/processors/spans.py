"""From start and end logits to answers, which are slices of the original text."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from briskbert.base.errors import InputError
from briskbert.base.text import well_formed
from briskbert.config.sections import FineTuningOptions
from briskbert.data.examples import Array, Batch, Logits
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.squad import Question, is_nested, question_columns, question_records
from briskbert.data.readers.table import Table
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.windows import EncodedQuestions, Windows
from briskbert.serve.processors.base import Answer, Outputs, Processor, marked
from briskbert.serve.requests import NUMBERED, Request

_ALWAYS_ABSTAIN = 1e6  # the null odds of a question whose context has no tokens


@dataclass(frozen=True)
class Span:
    text: str
    start_logit: float
    end_logit: float
    start: int | None = None  # in characters of the context; None for the null answer

    @property
    def score(self) -> float:
        return self.start_logit + self.end_logit


@dataclass
class Candidates:
    """One question's best spans, the best first, and the lowest score that a window gives to the null answer."""

    spans: list[Span] = field(default_factory=list)
    null: Span = field(default_factory=lambda: Span("", math.inf, math.inf))

    @property
    def best(self) -> Span:
        return self.spans[0] if self.spans else self.null

    @property
    def null_odds(self) -> float:
        return self.null.score - self.spans[0].score if self.spans else _ALWAYS_ABSTAIN

    def chosen(self, threshold: float | None) -> Span:
        return self.null if threshold is not None and self.null_odds > threshold else self.best

    def ranked(self, with_null: bool) -> list[dict[str, Any]]:
        candidates = [*self.spans, self.null] if with_null or not self.spans else self.spans
        spans = sorted(candidates, key=lambda span: -span.score)
        weights = [math.exp(span.score - spans[0].score) for span in spans]
        return [
            {
                "text": s.text,
                "probability": w / sum(weights),
                "start_logit": s.start_logit,
                "end_logit": s.end_logit,
                "start": s.start,
            }
            for s, w in zip(spans, weights, strict=True)
        ]


def best_spans(start: Array, end: Array, longest: int, most: int) -> list[tuple[int, int]]:
    """The highest sums start[i] + end[j] with i <= j < i + longest, the best first."""
    if not len(start):
        return []
    width = min(longest, len(start))
    scores = (start[:, None] + sliding_window_view(np.concatenate([end, np.full(width - 1, -np.inf)]), width)).ravel()
    top = np.sort(np.argpartition(-scores, min(most, len(scores)) - 1)[:most])
    top = top[np.argsort(-scores[top], kind="stable")]
    return [(index // width, index // width + index % width) for index in top.tolist() if scores[index] > -np.inf]


class SpanCollector:
    """Takes the logits of every window in order. `contexts` has one for each question."""

    def __init__(self, contexts: Sequence[str], windows: Windows, options: FineTuningOptions) -> None:
        self.candidates = [Candidates() for _ in contexts]
        self._contexts, self._windows, self._options = contexts, windows, options
        self._seen = 0

    def add(self, batch: Batch, logits: Logits) -> None:
        for offset in batch.offsets[:-1].tolist():
            window = self._windows.window(self._seen)
            self._seen += 1
            found = self.candidates[window.question]
            null = Span("", float(logits["start"][offset]), float(logits["end"][offset]))
            found.null = min(found.null, null, key=lambda span: span.score)

            inside = slice(offset + window.position, offset + window.position + window.count)
            start, end = logits["start"][inside], logits["end"][inside]
            characters = self._windows.encoded.characters[window.context].reshape(-1, 2)[window.first :]
            context, spans = self._contexts[window.question], list(found.spans)
            for first, last in best_spans(start, end, self._options.max_answer_length, self._options.n_best_size):
                text = context[characters[first, 0] : characters[last, 1]]  # a token may be or hold a space
                begin = int(characters[first, 0]) + len(text) - len(text.lstrip())
                if text.strip():
                    spans.append(Span(text.strip(), float(start[first]), float(end[last]), begin))
            by_text: dict[str, Span] = {}
            for span in sorted(spans, key=lambda span: -span.score):
                by_text.setdefault(span.text, span)
            found.spans = list(by_text.values())[: self._options.n_best_size]


class SpanProcessor(Processor):
    fields = ("answer", "probability", "start", "end")
    texts_per_request = 2
    gives_offsets = True

    def requests_in(self, blocks: Iterable[Table], id_name: str | None = None) -> Iterator[Request]:
        blocks = iter(blocks)
        first = next(blocks)
        blocks = itertools.chain([first], blocks)
        if not is_nested(annotated(first, every_row=True)):
            id_field = next((name for name in ("id", "qid", "question_id") if name in first.names), None)
            yield from super().requests_in(blocks, id_name or id_field)
            return
        for table in blocks:
            for _, record, place in question_records(table, ()):
                if id_name and id_name not in record:
                    raise InputError(f"{place}: there is no field {id_name!r}. Name another in --id-column.")
                identity = str(record.get(id_name or "id", record.get("qid", NUMBERED)))
                texts = well_formed(record["question"]), well_formed(record["context"])
                yield Request(identity, texts, place, record, "context")

    def request_columns(self, table: Table) -> list[int]:
        return question_columns(table, self.settings.fine_tuning.text_columns)

    def _wrong_count(self, count: int) -> str:
        return "this model answers questions, so it needs two texts. Give --question, and --context or --context-file."

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> Windows:
        questions = [Question(str(request.id), request.texts[0].strip(), request.texts[1]) for request in requests]
        return Windows(EncodedQuestions.of(questions, tokenizer)[0], tokenizer, self.settings)

    def first_examples(self, examples: Windows) -> Array:
        return np.asarray(np.cumsum(examples.counts) - examples.counts)

    def decode(self, requests: Sequence[Request], examples: Windows, outputs: Outputs, top: int) -> list[Answer]:
        collector = SpanCollector([request.texts[1] for request in requests], examples, self.settings.fine_tuning)
        for batch, logits in outputs:
            collector.add(batch, logits)
        threshold, answers = self.settings.fine_tuning.null_threshold, []
        for found, length in zip(collector.candidates, examples.encoded.questions.lengths, strict=True):
            span, ranked = found.chosen(threshold), found.ranked(with_null=threshold is not None or self.is_published)
            # A published model does not say whether it learned to abstain. If it did, all of its spans may be unlikely.
            ranked = [entry for entry in ranked if entry["text"]] if threshold is None and found.spans else ranked
            probability = next(entry["probability"] for entry in ranked if entry["text"] == span.text)
            end = None if span.start is None else span.start + len(span.text)
            answer = {"answer": span.text, "probability": probability, "start": span.start, "end": end}
            answer |= {"n_best": ranked[:top]} if top > 1 else {}
            answers.append(marked(answer, length > examples.longest_question))
        return answers
