"""Masked language modelling, with or without next-sentence prediction."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.config.bert_config import Head
from briskbert.config.declare import Scope
from briskbert.config.options import Options
from briskbert.data.corpus import Corpus, prepare_corpus
from briskbert.data.examples import IGNORED, Concatenated, Dataset, Example, First, Listed, digest_of
from briskbert.data.masking import Masker
from briskbert.data.pairs import CorpusExamples
from briskbert.data.readers.documents import Paragraphs, corpus_columns
from briskbert.data.readers.formats import Reading, file_format
from briskbert.data.readers.popart_rows import PopartRows
from briskbert.data.readers.table import Table
from briskbert.data.readers.tfrecord import TfRecords
from briskbert.data.readers.tokenised import file_kind
from briskbert.data.tokenizer import Tokenizer
from briskbert.tasks.objectives import Kind, Objective, Tallies, Tally, softmax
from briskbert.tasks.task import Forward, Request, Results, Scorer, Task, Words

log = logging.getLogger(__name__)

_TOKENISED = {"rows": "2020 .bin rows", "tfrecord": "TFRecord"}
_VALIDATION_SEED = 0  # every run scores the same pairs and masks, so that their scores compare


def _text_field(options: Options) -> str:
    columns = options.fine_tuning.text_columns
    if len(columns) > 1:
        raise InputError("Pretraining reads one column of text. Name one in --text-columns, or add --task.")
    return columns[0] if columns else options.pretraining.text_field


def _mostly_chinese(corpus: Corpus, tokenizer: Tokenizer) -> bool:
    sample = corpus.tokens[:: 1 + len(corpus.tokens) // 10_000].tolist()
    return 2 * sum(bool(re.fullmatch("[\u3400-\u9fff]", tokenizer.tokens[token])) for token in sample) > len(sample)


@dataclass(frozen=True)
class _Slices:
    """A file that holds several maskings of one text: each epoch reads the next of its equal slices."""

    whole: Dataset
    slices: int

    def __len__(self) -> int:
        return len(self.whole) // self.slices

    def example(self, index: int, epoch: int) -> Example:
        return self.whole.example(epoch % self.slices * len(self) + index, epoch)

    def digest(self) -> str:
        return digest_of(self.whole.digest(), self.slices)


class Pretraining(Task):
    samples = ("corpus/train.txt", "corpus/validation.txt")
    best_score = ("mlm_loss", -1)
    answer_fields = ("text", "masks")

    def __init__(self, options: Options, known_labels: tuple[str, ...] = ()) -> None:
        super().__init__(options, known_labels)
        paired = options.pretraining.next_sentence
        self.head = Head.PRETRAINING if paired else Head.MASKED_LM
        self.objectives = tuple(Objective(name, Kind.CLASS) for name in (("mlm", "nsp") if paired else ("mlm",)))
        self.scopes.add(Scope.PRETRAINING)
        self._corpora: list[Corpus] = []

    @property
    def _field(self) -> str:
        return _text_field(self.options)

    @property
    def reading(self) -> Reading:
        return Reading.of(self.options, [self._field])

    def needs_tokenizer(self, files: Sequence[Path]) -> bool:
        return any(file_kind(file) == "text" and file.stat().st_size for file in files)

    def texts(self, files: Sequence[Path]) -> Iterator[str]:
        for file in files:
            if file_kind(file) == "text":
                yield from filter(None, Paragraphs(file, self._field, self.reading))

    def load(self, files: Sequence[Path], tokenizer: Tokenizer | None, options: Options) -> Dataset:
        kinds = {file: file_kind(file) for file in files}
        parts = [self._rows(file, kind, options) for file, kind in kinds.items() if kind in ("rows", "tfrecord")]
        if parts:
            log.info(f"{sum(map(len, parts)):,} tokenised examples, with the pairs and masks that their files hold.")
        texts = [file for file, kind in kinds.items() if kind == "text" and file.stat().st_size]
        if texts and tokenizer:
            parts.append(self._text(texts, tokenizer, options))
        if not sum(map(len, parts)):
            raise InputError(f"{some_of(files, 3)}: the corpus is empty. Give --input-files some text.")
        return First(Concatenated(parts), options.data.max_examples)

    def _rows(self, file: Path, kind: str, options: Options) -> Dataset:
        self.scopes.add(Scope.ROWS)
        length, slices = options.data.sequence_length, options.pretraining.duplication_factor
        rows = (
            PopartRows(file, length, options.pretraining.mask_tokens)
            if kind == "rows"
            else TfRecords(file, length, self.cache)
        )
        if len(rows) < slices:
            raise InputError(f"{file}: {len(rows)} rows cannot make {slices} slices. Lower --duplication-factor.")
        return _Slices(rows, slices)

    def _text(self, files: Sequence[Path], tokenizer: Tokenizer, options: Options) -> Dataset:
        self.scopes.add(Scope.TEXT)
        settings = dataclasses.replace(options.pretraining, text_field=_text_field(options))
        masker = Masker(tokenizer, settings.mlm_prob, options.mask_tokens, settings.whole_word_masking)
        corpus = prepare_corpus(files, tokenizer, settings, self.cache, Reading.of(options, [settings.text_field]))
        if (
            settings.whole_word_masking
            and options.trains
            and tokenizer.is_wordpiece
            and _mostly_chinese(corpus, tokenizer)
        ):
            log.warning(
                "No effect here: --whole-word-masking (BERT's tokenizer takes each Chinese character as a word)."
            )
        self._corpora.append(corpus)
        seed = options.run.seed if options.trains else _VALIDATION_SEED
        examples = CorpusExamples(
            corpus, tokenizer, masker, options.data.sequence_length, settings.next_sentence, seed, self.cache
        )
        pairs = ""
        if settings.next_sentence and options.trains:
            pairs = " In half of them, drawn anew each epoch, the second part gives way to a random one."
        log.info(f"{some_of(files, 3)}: {corpus}, all in {len(examples):,} examples.{pairs}")
        if settings.next_sentence and len(corpus.documents) == 2:
            log.warning(
                "The corpus is one document, so random pairs come from the same one. Blank lines part documents."
            )
        return examples

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        count = min(self.options.mask_tokens, len(example) - 1)
        example.masked = np.sort(rng.permutation(len(example) - 1)[:count]) + 1
        example.labels = {"mlm": rng.integers(vocab_length, size=count), "nsp": rng.integers(2, size=1)}

    def scorer(self, dataset: Dataset) -> Scorer:
        return _PretrainingScorer()

    def describe(self, files: Sequence[Path], dataset: Dataset) -> dict[str, str]:
        kinds = {file: file_kind(file) for file in files}
        formats = (
            _TOKENISED.get(kind) or file_format(file, self.reading) for file, kind in kinds.items() if kind != "index"
        )
        facts = {"format": ", ".join(dict.fromkeys(formats))}
        if self._corpora:
            facts |= {"text": str(self._corpora[0]), "truncated": "none: a long document makes several examples"}
        return facts

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        pairs = zip(example.masked.tolist(), example.labels["mlm"].tolist(), strict=True)
        facts = {"masked": ", ".join(f"{position}: {words([word])}" for position, word in pairs)}
        label = int(example.labels.get("nsp", [IGNORED])[0])
        return facts | ({} if label == IGNORED else {"second part": "random" if label else "follows the first"})

    def columns(self, tallies: Tallies) -> dict[str, Tally]:
        return {"MLM": tallies["mlm"], "NSP": tallies.get("nsp", Tally())}

    def request_columns(self, table: Table) -> list[int]:
        return corpus_columns(table, self._field)

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        examples = Listed([self._with_masks(request, tokenizer) for request in requests])
        rows = (row[: len(tokenizer)] for _, logits in forward(examples) for row in logits["mlm"])
        answers = []
        for request, example in zip(requests, examples.examples, strict=True):
            text, masks = "\t".join(request.texts), list[dict[str, float]]()
            for probabilities in (softmax(next(rows)) for _ in example.masked):
                best = np.argsort(-probabilities, kind="stable")[:top]
                masks.append({})
                for token in best.tolist():  # of two that read alike, such as `▁the` and `the`, the likelier
                    masks[-1].setdefault(tokenizer.text_of(token), float(probabilities[token]))
                text = text.replace(tokenizer.mask_token, tokenizer.text_of(int(best[0])).strip(), 1)
            answers.append({"text": text, "masks": masks})
        return answers

    def _with_masks(self, request: Request, tokenizer: Tokenizer) -> Example:
        example = tokenizer.template.frame(*(np.array(ids) for ids in tokenizer.encode(request.texts[:2])))
        mask = tokenizer.mask_token
        example.masked = np.flatnonzero(example.ids == tokenizer.ids[mask])
        longest = self.options.model.max_positional_length
        if not len(example.masked):
            raise InputError(f"{request.name}: it has no {mask} to fill. Put {mask} in the place of a word.")
        if len(example) > longest:
            raise InputError(f"{request.name}: {len(example):,} tokens, but the model takes {longest}. Shorten it.")
        return example


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


class _PretrainingScorer(Scorer):
    def finish(self, tallies: Tallies) -> Results:
        words = tallies["mlm"]
        scores = {
            "mlm_loss": words.mean_loss,
            "perplexity": perplexity(words.mean_loss),
            "mlm_accuracy": words.accuracy,
            "masked_tokens": words.count,
        }
        if "nsp" in tallies:
            scores |= {"nsp_loss": tallies["nsp"].mean_loss, "nsp_accuracy": tallies["nsp"].accuracy}
        return Results(scores)
