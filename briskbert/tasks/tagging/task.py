"""The tagging task."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.config.declare import Scope
from briskbert.data.cache import Facts
from briskbert.data.corpus import warn_of_unknown_ids
from briskbert.data.examples import IGNORED, Dataset, Example, digest_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.cells import folded
from briskbert.data.readers.columns import Wanted, text_columns
from briskbert.data.readers.conll import WORD_NAMES, Columns
from briskbert.data.readers.table import Table
from briskbert.data.readers.tagged import Tagged
from briskbert.data.readers.tagged_files import looks_like_conll, read_tagged, text_column
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.heads import TAGGER, Rows
from briskbert.tasks.classification.labels import label_key, label_names
from briskbert.tasks.objectives import ClassLoss
from briskbert.tasks.per_class import log_per_class
from briskbert.tasks.rows_task import RowsTask
from briskbert.tasks.tagging.schemes import are_entity_tags, iob2_labels, outputs_by_place, parts_of
from briskbert.tasks.tagging.scorer import Decoder, TaggedWindows, TagScorer, shown
from briskbert.tasks.tagging.texts import EncodedTexts, TextWindows
from briskbert.tasks.tagging.truth import Aligner, labels_in, marks_entities
from briskbert.tasks.task import NUMBERED, Forward, Request, Results, Scorer, Texts, Words, single_texts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaggedRows:
    sources: list[Tagged]

    @property
    def texts(self) -> Texts:
        return [(source.text,) for source in self.sources]


@dataclass(frozen=True)
class Tagging(RowsTask):
    found_labels: tuple[str, ...] = ()

    head = TAGGER
    objectives = (ClassLoss("tags", label_rows=Rows.TOKENS),)
    samples = ("entities/train.conll", "entities/dev.conll")
    answer_fields = ("entities",)
    texts_per_request = 1
    scopes = frozenset({Scope.LABELS, Scope.LABELLED})

    @property
    def labels(self) -> tuple[str, ...]:
        return self.found_labels or self.known_labels or iob2_labels(["ENTITY"])

    @property
    def _finds_entities(self) -> bool:
        return are_entity_tags(self.labels)

    @property
    def _types(self) -> list[str]:
        """Of entities, or the plain tags."""
        types = (parts_of(tag)[1] for tag in self.labels) if self._finds_entities else self.labels
        return list(filter(None, dict.fromkeys(types)))

    @property
    def usual_score(self) -> str:
        return "f1" if self._finds_entities else "accuracy"

    @property
    def score_names(self) -> tuple[str, ...]:
        return ("f1", "precision", "recall", "loss") if self._finds_entities else ("accuracy", "loss")

    def _read(self, path: Path) -> list[Tagged]:
        settings, tuning = self.settings, self.settings.fine_tuning
        if settings.requires_text_columns and len(tuning.text_columns) > 1:
            raise InputError("--text-columns: tagging reads one text. Name one column.")
        word = tuning.text_columns[0] if settings.requires_text_columns else None
        columns = Columns(word, tuning.label_column if settings.requires_label_column else None)
        return read_tagged(path, settings.reading, columns, settings.label_names)

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, TaggedRows]:
        sources = []
        for path in files:
            found = self._read(path)
            if not found or (needs_label and found[0].tags is None and found[0].spans is None):
                raise InputError(f"{path}: it has no texts with tags or spans. Name their column in --label-column.")
            sources += found
        return self, TaggedRows(sources)

    def _with_labels(self, sources: Sequence[Tagged], chooses: bool) -> Self:
        is_entities = marks_entities(sources)
        counts = Counter(cells := labels_in(sources, is_entities))
        known = set(map(label_key, self._types)) if is_entities == self._finds_entities else set()
        unknown = [name for name in counts if label_key(name) not in known]
        if chooses and (unknown or not self.known_labels):
            if len(counts) < 2 - is_entities:
                raise InputError(f"{sources[0].place()} and below: nothing is tagged. Name the right --label-column.")
            names = label_names(cells) if is_entities else tuple(sorted(counts))  # a plain tag's case may matter
            log.info(f"{len(names):,} {'types of entity' if is_entities else 'tags'}: {some_of(names, 12)}.")
            return dataclasses.replace(self, found_labels=iob2_labels(names) if is_entities else names)
        if unknown and len(unknown) == len(counts):
            raise InputError(
                f"{sources[0].place()} and below: the tags {some_of(unknown)} are none of the model's "
                f"({some_of(self._types, 10)}). Give data with its tags, or name the right --label-column."
            )
        if unknown:
            log.warning(f"The model has no tag for {some_of(unknown)}, so it is scored as missing each of those.")
        return self

    def encoded(self, texts: list[str], files: Sequence[Path], tokenizer: Tokenizer) -> EncodedTexts:
        def make(folder: Path) -> Facts:
            EncodedTexts.of(texts, tokenizer).save(folder)
            return {}

        key = [digest_of(*texts), tokenizer.fingerprint, version("tokenizers")]
        encoded = EncodedTexts.load(self.settings.cache.get("tagging", key, make))
        warn_of_unknown_ids(encoded.tokens.values, files, tokenizer)
        return encoded

    def _examples(
        self, rows: TaggedRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool
    ) -> tuple[Self, TaggedWindows]:
        task = self._with_labels(rows.sources, settings.trains or not (self.settings.trains or self.known_labels))
        sources = rows.sources[: settings.max_examples]
        texts = self.encoded([source.text for source in sources], settings.files, tokenizer)
        spellings = {label_key(name): name for name in task._types} | {name: name for name in task._types}
        aligner = Aligner(task._finds_entities, spellings)
        plain = {(place, tag): index for index, tag in enumerate(task.labels) for place in "SBIE"}
        outputs = outputs_by_place(task.labels) if task._finds_entities else plain
        truths = [aligner.truth(source, texts.words_in(row)) for row, source in enumerate(sources)]
        labels = Ragged.of(
            aligner.token_labels(source, truth, texts.words_in(row), len(texts.tokens[row]), outputs)
            for row, (source, truth) in enumerate(zip(sources, truths, strict=True))
        )
        aligner.report()
        task, length = task._with_length(texts.tokens.lengths + tokenizer.template.overhead(paired=False), settings)
        used = np.flatnonzero(texts.words.lengths) if skips else np.arange(len(sources))
        is_labelled = any(truth.entities is not None for truth in truths)
        return task, TaggedWindows(texts, used, tokenizer, length, labels if is_labelled else None, sources, truths)

    def _facts(self, rows: TaggedRows, dataset: TaggedWindows) -> dict[str, str]:
        counts = Counter(entity.label for row in dataset.rows for entity in dataset.truths[row].entities or ())
        spread = some_of([f"{name!r} {count:,}" for name, count in counts.most_common()], 50) or "none"
        return {"texts": f"{len(dataset.rows):,}", "entities" if self._finds_entities else "tags": spread}

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        example.labels = {"tags": rng.integers(len(self.labels), size=len(example))}

    def texts_of(self, dataset: Dataset) -> Texts:
        assert isinstance(dataset, TaggedWindows)
        return [(dataset.sources[row].text,) for row in dataset.rows]

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TaggedWindows)
        return TagScorer(dataset, self.labels)

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        pairs = zip(example.ids.tolist(), example.labels.get("tags", ()), strict=False)
        tagged = [
            f"{words([token])}/{self.labels[tag]}"
            for token, tag in pairs
            if tag != IGNORED and parts_of(self.labels[tag])[1]
        ]
        return {"tags": " ".join(tagged) or "(none)"} if example.labels else {}

    def announce(self, results: Results, folder: Path) -> None:
        log_per_class(results.scores)

    def read_requests(self, files: Sequence[Path], id_name: str | None = None) -> Iterator[Request]:
        for path in files:
            if looks_like_conll(path, self.reading):
                yield from (
                    Request(NUMBERED, (each.text,), each.place(), {"text": each.text}) for each in self._read(path)
                )
            else:
                yield from super().read_requests([path], id_name)

    def request_columns(self, table: Table) -> list[int]:
        if not self.settings.requires_text_columns and set(map(folded, table.names)).intersection(WORD_NAMES):
            return [text_column(table)]
        return text_columns(table, Wanted(self.settings.fine_tuning.text_columns, self.settings.requires_text_columns))

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        texts = single_texts(requests)
        encoded = EncodedTexts.of(texts, tokenizer)
        windows = TextWindows(encoded, np.arange(len(texts)), tokenizer, self.settings.sequence_length)
        decoder, words = Decoder(windows, self.labels), [encoded.words_in(row) for row in range(len(texts))]
        for batch, logits in forward(windows):
            decoder.add(batch, logits)
        return [
            {"entities": [shown(entity, its_words, text) | {"probability": p} for entity, p in found.items()]}
            for text, its_words, found in zip(texts, words, decoder.found(words), strict=True)
        ]
