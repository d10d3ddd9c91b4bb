"""Each mask in a text gets its likeliest words."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskbert.base.errors import InputError
from briskbert.data.examples import Example, Listed
from briskbert.data.readers.documents import corpus_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import Answer, Outputs, Processor, softmax
from briskbert.serve.requests import Request


def text_field(settings: DataSpec) -> str:
    columns = settings.fine_tuning.text_columns
    if len(columns) > 1:
        raise InputError("Pretraining reads one column of text. Name one in --text-columns, or add --task.")
    return columns[0] if columns else settings.pretraining.text_field


def _with_masks(request: Request, tokenizer: Tokenizer) -> Example:
    example = tokenizer.template.frame(*(np.array(ids) for ids in tokenizer.encode(request.texts[:2])))
    example.masked = np.flatnonzero(example.ids == tokenizer.ids[tokenizer.mask_token])
    return example


@dataclass(frozen=True)
class _MaskedTexts(Listed):
    tokenizer: Tokenizer


class MaskProcessor(Processor):
    fields = ("text", "masks")
    usual_top = 5
    texts_per_request = None

    @property
    def reading(self) -> Reading:
        return self.settings.reading.naming([text_field(self.settings)])

    def request_columns(self, table: Table) -> list[int]:
        return corpus_columns(table, text_field(self.settings))

    def problems(self, requests: Sequence[Request], tokenizer: Tokenizer) -> list[str | None]:
        def problem(example: Example) -> str | None:
            if not len(example.masked):
                return f"it has no {tokenizer.mask_token} to fill. Put {tokenizer.mask_token} in the place of a word."
            if len(example) > self.settings.longest:
                return f"{len(example):,} tokens, but the model takes {self.settings.longest}. Shorten it."
            return None

        return [problem(_with_masks(request, tokenizer)) for request in requests]

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> _MaskedTexts:
        return _MaskedTexts([_with_masks(request, tokenizer) for request in requests], tokenizer)

    def decode(self, requests: Sequence[Request], examples: _MaskedTexts, outputs: Outputs, top: int) -> list[Answer]:
        tokenizer, answers = examples.tokenizer, list[Answer]()
        rows = (row[: len(tokenizer)] for _, logits in outputs for row in logits["mlm"])
        allowed = np.array(self.targets) if self.targets else np.arange(len(tokenizer))
        for request, example in zip(requests, examples.examples, strict=True):
            masks = []
            for probabilities in (softmax(next(rows)) for _ in example.masked):
                best = allowed[np.argsort(-probabilities[allowed], kind="stable")[:top]]
                masks.append(dict(zip(best.tolist(), probabilities[best].tolist(), strict=True)))
            answers.append({"masks": masks} if self.raw else _in_words("\t".join(request.texts), masks, tokenizer))
        return answers


def _in_words(text: str, masks: list[dict[int, float]], tokenizer: Tokenizer) -> Answer:
    listed = list[dict[str, float]]()
    for candidates in masks:
        listed.append({})
        # Of two that read alike, such as `▁the` and `the`, the likelier is listed.
        for token, probability in candidates.items():
            listed[-1].setdefault(tokenizer.text_of(token), probability)
        text = text.replace(tokenizer.mask_token, next(iter(listed[-1])).strip(), 1)
    return {"text": text, "masks": listed}
