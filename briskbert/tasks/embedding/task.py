"""The embedding task."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.config.declare import Scope
from briskbert.data.cache import Facts
from briskbert.data.corpus import warn_of_unknown_ids
from briskbert.data.examples import Array, Dataset, Example, digest_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.columns import Wanted, report_reading, text_columns
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.table import Table, read_table
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.embedding import PASSAGE, QUERY
from briskbert.spec.heads import EMBEDDER
from briskbert.tasks.classification.labels import parse_numbers
from briskbert.tasks.classification.rows import TableRows, single_labels
from briskbert.tasks.embedding.losses import InBatchLoss, OrderLoss
from briskbert.tasks.embedding.rows import TextGroups, encode, find_columns
from briskbert.tasks.embedding.scorer import VectorScorer
from briskbert.tasks.objectives import Objective
from briskbert.tasks.rows_task import RowsTask
from briskbert.tasks.task import CUT, Forward, Request, Scorer, Texts, Words, single_texts

log = logging.getLogger(__name__)

_SCORES = {"scored pairs": ("spearman", "pearson"), "triplets": ("accuracy",), "pairs": ("recall_at_1",), "texts": ()}


@dataclass
class GroupRows(TableRows):
    kind: str = ""  # a key of _SCORES


@dataclass(frozen=True)
class Embeddings(RowsTask):
    # Validation may be of another kind than training, as when triplets train and scored pairs validate.
    trained_kind: str | None = None
    scored_kind: str = "pairs"

    head = EMBEDDER
    samples = ("triplets/train.tsv", "triplets/dev.tsv")
    answer_fields = ("embedding",)
    texts_per_request = 1
    scopes = frozenset({Scope.EMBEDDING, Scope.LABELLED})

    @property
    def objectives(self) -> tuple[Objective, ...]:
        is_scored = (self.trained_kind or self.scored_kind) == "scored pairs"
        return (OrderLoss("embedding") if is_scored else InBatchLoss("embedding"),)

    @property
    def score_names(self) -> tuple[str, ...]:
        return _SCORES[self.scored_kind] or _SCORES["pairs"]

    @property
    def usual_score(self) -> str:
        return self.score_names[0]

    @property
    def reading(self) -> Reading:
        tuning = self.settings.fine_tuning
        return self.settings.reading.naming([*tuning.text_columns, tuning.label_column, "anchor"])

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, GroupRows]:
        settings, rows, is_first = self.settings, GroupRows(), self.trained_kind is None
        texts = Wanted(settings.fine_tuning.text_columns, settings.requires_text_columns and is_first)
        score = Wanted(
            list(filter(None, [settings.fine_tuning.label_column])),
            settings.requires_label_column and is_first,
            "--label-column",
        )
        for path in files:
            table = read_table(path, reading=self.reading)
            columns, label = find_columns(table, texts, score)
            if (len(columns) < 2 and needs_label) or (label is not None and len(columns) != 2):
                raise InputError(
                    f"{path}: embeddings are learned from two texts that match, from those and negatives, or from two "
                    f"and a score. This table has {some_of(table.columns, 12)}. Name the texts in --text-columns."
                )
            kind = "scored pairs" if label is not None else {1: "texts", 2: "pairs"}.get(len(columns), "triplets")
            if rows.tables and (kind, len(columns)) != (rows.kind, len(rows.texts[0])):
                raise InputError(
                    f"{path}: it has {kind}, unlike {rows.tables[0].path}. Give files with the same columns."
                )
            scored = "" if label is None else f" and the score in {table.columns[label]!r}"
            report_reading(table, columns, f"{scored}, as {kind}")
            rows.add(table, columns, single_labels(table, label, ()))
            rows.kind = kind
        return self, rows

    def tokens(self, rows: GroupRows, count: int, files: Sequence[Path], tokenizer: Tokenizer) -> Ragged:
        embedding, size = self.embedding, len(rows.texts[0])
        prompts = [embedding.prompt()]
        if rows.kind in ("pairs", "triplets"):  # as `rank` will put them
            prompts = [embedding.prompt(*QUERY), *[embedding.prompt(*PASSAGE)] * (size - 1)]
        texts = [text for texts in rows.texts[:count] for text in texts]

        def make(folder: Path) -> Facts:
            encode(texts, prompts, embedding, tokenizer).save(folder, "tokens")
            return {}

        key = [digest_of(*texts), prompts, embedding.lower_case, tokenizer.fingerprint, version("tokenizers")]
        tokens = Ragged.load(self.settings.cache.get("embedding", key, make), "tokens")
        warn_of_unknown_ids(tokens.values, files, tokenizer)
        return tokens

    def _examples(
        self, rows: GroupRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool
    ) -> tuple[Self, TextGroups]:
        count, labels = len(rows.texts[: settings.max_examples]), np.zeros(len(rows.texts), np.float32)
        if rows.kind == "scored pairs":
            labels = parse_numbers(
                [{"true": "1", "false": "0"}.get(cell.lower(), cell) for cell in rows.labels], rows.place
            )
            if settings.trains and len(set(labels[~np.isnan(labels)].tolist())) < 2:
                raise InputError(
                    f"{rows.place(0)} and below: all pairs have one score. Remove that column, if they match."
                )
        usable = ~np.isnan(labels[:count]) & np.array([all(map(str.strip, texts)) for texts in rows.texts[:count]])
        if not usable.all():
            log.warning(
                f"{some_of(settings.files, 3)}: {np.count_nonzero(~usable):,} rows lack a text or a score, "
                f"and are skipped. The first is {rows.place(int(usable.argmin()))}."
            )
        tokens = self.tokens(rows, count, settings.files, tokenizer)
        task, length = self._with_length(tokens.lengths + tokenizer.template.overhead(paired=False), settings)
        task = dataclasses.replace(
            task, scored_kind=rows.kind, trained_kind=rows.kind if settings.trains else self.trained_kind
        )
        known = None if rows.kind == "texts" else labels
        return task, TextGroups(tokens, len(rows.texts[0]), np.flatnonzero(usable), tokenizer, length, known, rows)

    def _facts(self, rows: GroupRows, dataset: TextGroups) -> dict[str, str]:
        return {
            "columns": some_of(rows.tables[0].columns, 20),
            "rows": f"{len(rows.texts):,} {rows.kind}",
            "truncated": f"{dataset.truncated:,} rows",
            "embedding": str(self.embedding),
        }

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        if self.settings.trains:
            example.others = [Example(rng.integers(vocab_length, size=len(example)), example.segments)]
            example.labels = {"embedding": np.zeros(1, np.float32)}

    def texts_of(self, dataset: Dataset) -> Texts:
        assert isinstance(dataset, TextGroups) and dataset.source is not None
        return [(text,) for row in dataset.rows for text in dataset.source.texts[row]]

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TextGroups)
        return VectorScorer(dataset, self.scored_kind == "scored pairs")

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        others = [words(other.ids.tolist()) for other in example.others]
        if self.scored_kind == "scored pairs":
            return {"second text": others[0], "score": f"{example.labels['embedding'][0]:g}"}
        return {f"negative {at}" if at else "positive": text for at, text in enumerate(others)}

    def request_columns(self, table: Table) -> list[int]:
        return text_columns(table, Wanted(self.settings.fine_tuning.text_columns, self.settings.requires_text_columns))

    def prompt(self, text: str | None, name: str | None) -> str:
        """The user's own, one of the model's by its name, or the model's default."""
        names = list(dict(self.embedding.prompts))
        if name is not None and name not in names:
            known = f"only {some_of(names)}" if names else "nor any other"
            raise InputError(f"The model has no prompt called {name!r}, {known}. Give the prompt's text instead.")
        return self.embedding.prompt(*filter(None, [name])) if text is None else text

    def vectors(self, texts: Sequence[str], prompt: str, tokenizer: Tokenizer, forward: Forward) -> tuple[Array, Array]:
        """[texts, width], and whether each text was cut."""
        tokens = encode(texts, [prompt], self.embedding, tokenizer)
        examples = TextGroups(tokens, 1, np.arange(len(texts)), tokenizer, self.settings.sequence_length)
        return np.concatenate([logits["embedding"] for _, logits in forward(examples)]), examples.is_cut

    def predict(
        self, requests: Sequence[Request], tokenizer: Tokenizer, forward: Forward, top: int
    ) -> list[dict[str, Any]]:
        tuning = self.settings.fine_tuning
        vectors, is_cut = self.vectors(
            single_texts(requests), self.prompt(tuning.prompt, tuning.prompt_name), tokenizer, forward
        )
        return [{"embedding": vector, CUT: cut} for vector, cut in zip(vectors.tolist(), is_cut, strict=True)]
