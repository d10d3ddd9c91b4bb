"""Embeddings: one vector for each text, such that like texts have like vectors."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from briskbert.base.errors import InputError, some_of
from briskbert.config.declare import Scope
from briskbert.data.cache import Facts
from briskbert.data.corpus import warn_of_unknown_ids
from briskbert.data.examples import Array, Batch, Dataset, Example, Logits, digest_of
from briskbert.data.pairs.columns import find_columns
from briskbert.data.pairs.layouts import LAYOUTS, Pairs, unnested
from briskbert.data.pairs.leftovers import NO_COLUMN
from briskbert.data.pairs.rows import PAIRS, SCORED, TEXTS, TRIPLETS, GroupRows, TextGroups, encode, kind_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.columns import Wanted, report_reading
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.table import Table, read_table
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.objectives import Losses, Objective
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Sequences
from briskbert.serve.processors.vectors import similarities, unit
from briskbert.spec.heads import EMBEDDER, PASSAGE, QUERY, Embedding
from briskbert.tasks.rows_task import RowsTask
from briskbert.tasks.scores import value_scores
from briskbert.tasks.task import Results, Scorer, Texts, Words

log = logging.getLogger(__name__)

SCALE = 20.0  # of similarities between -1 and 1, as in sentence-transformers
_CELLS_AT_ONCE = 2**24
_SCORES = {SCORED: ("spearman", "pearson"), TRIPLETS: ("accuracy",), PAIRS: ("recall_at_1",), TEXTS: ()}


@dataclass(frozen=True)
class _Comparing(Objective):
    """A loss that compares the vectors of an update's examples. Each example's rows follow one another."""

    width: int = 3  # an example's labels are its number of positives, its number of negatives, and its score
    embedding: Embedding = field(default_factory=Embedding, kw_only=True)
    ignored = np.float32("nan")  # only a process without examples has such a label
    spans_update = True

    def _similarities(self, some: Tensor, others: Tensor) -> Tensor:
        """[..., some, others], by the model's own measure. Only those that are as narrow as a cosine are scaled up."""
        kind, some, others = self.embedding.similarity, some.float(), others.float()
        scale = SCALE if kind == "cosine" or (self.embedding.unit_length and kind != "manhattan") else 1.0
        if kind == "cosine":
            some, others = functional.normalize(some, dim=-1), functional.normalize(others, dim=-1)
        if kind in ("cosine", "dot"):
            return scale * some @ others.mT
        return -scale * torch.cdist(some, others, 2 if kind == "euclidean" else 1, "donot_use_mm_for_euclid_dist")


class InBatchLoss(_Comparing):
    """Each anchor picks its positive among all positives and negatives (Henderson et al., 2017).

    An anchor with several positives has the mean of their losses, and they are not each other's negatives.
    """

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        if len(logits) == 1:
            return 0 * logits.sum(), labels.new_zeros((), dtype=torch.int64)
        positives, negatives, _ = labels.view(-1, self.width).long().T
        sizes, texts = 1 + positives + negatives, torch.arange(len(logits), device=labels.device)
        anchors = sizes.cumsum(0) - sizes
        # These are [examples, texts]. Masks take the place of a choice of columns, for which a GPU would have to wait.
        scores, after_anchor = self._similarities(logits[anchors], logits), texts - anchors[:, None]
        is_right = (after_anchor > 0) & (after_anchor <= positives[:, None])
        wrong = scores.masked_fill(is_right | (after_anchor == 0).any(0), torch.finfo(scores.dtype).min / 2)
        losses = functional.softplus(wrong.logsumexp(1, keepdim=True) - scores) * is_right
        best = scores.masked_fill(~is_right, -torch.inf).amax(1)
        return (losses.sum(1) / positives).sum(), (best > wrong.amax(1)).sum()


class CoSENTLoss(_Comparing):
    """CoSENT: of two pairs, the one with the higher score should be the more similar. Any scale will do."""

    right_or_wrong = False

    def measure(self, ops: Ops, logits: Tensor, labels: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor]:
        positives, negatives, scores = labels.view(-1, self.width).T
        sizes = (1 + positives + negatives).nan_to_num(1).long()
        last = sizes.cumsum(0) - 1
        similar = self._similarities(logits[last + 1 - sizes, None], logits[last, None]).flatten()
        excess = (similar[:, None] - similar).masked_fill(~(scores[:, None] < scores), -torch.inf)
        loss = functional.pad(excess.flatten(), (1, 0)).logsumexp(0)
        return len(scores) * loss, labels.new_zeros((), dtype=torch.int64)  # as the update's loss is a mean


def _nearest(kind: str, queries: Array, others: Array) -> list[int]:
    if kind == "manhattan":
        return [int(similarities(kind, query, others).argmax()) for query in queries]
    others, step = unit(others) if kind == "cosine" else others, max(1, _CELLS_AT_ONCE // len(others))
    # A query's own length does not change which text is nearest to it.
    penalties = np.square(others).sum(1) / 2 if kind == "euclidean" else 0
    blocks = (queries[start : start + step] @ others.T - penalties for start in range(0, len(queries), step))
    return [at for block in blocks for at in block.argmax(1).tolist()]


class VectorScorer(Scorer):
    """How well the vectors of a set agree with its pairs, triplets or scores, by the model's own similarity."""

    reads_logits = True

    def __init__(self, dataset: TextGroups, similarity: str) -> None:
        self._dataset, self._similarity, self._vectors = dataset, similarity, list[Array]()

    def add(self, batch: Batch, logits: Logits) -> None:
        if self._dataset.labels is not None:
            self._vectors.append(logits["embedding"])

    def finish(self, stats: Losses) -> Results:
        dataset, source = self._dataset, self._dataset.source
        if dataset.labels is None or source is None:
            return Results({})
        ends = np.cumsum(np.diff(dataset.starts)[dataset.rows])
        vectors = dict(zip(dataset.rows.tolist(), np.split(np.concatenate(self._vectors), ends[:-1]), strict=True))
        own = {row: similarities(self._similarity, each[0], each[1:]) for row, each in vectors.items()}
        scores: dict[str, Any]
        if source.kind == SCORED:
            correlations = value_scores(dataset.labels[dataset.rows], np.concatenate(list(own.values())))
            scores = {name: correlations[name] for name in ("spearman", "pearson")}
        else:
            parts = {row: np.split(each, [source.positives[row]]) for row, each in own.items()}
            right = sum(good.max() > bad.max() for good, bad in parts.values() if len(bad))
            right += self._found(source, vectors, [row for row, (_, bad) in parts.items() if not len(bad)])
            scores = {"accuracy" if source.kind == TRIPLETS else "recall_at_1": float(right / len(dataset))}
        return Results(scores)

    def _found(self, source: GroupRows, vectors: dict[int, Array], asked: list[int]) -> int:
        """How many anchors without negatives are nearest to a positive of theirs, among all positives of the set.

        A text that several rows share is right for each of their anchors.
        """
        if not asked:
            return 0
        places = [(row, at) for row in vectors for at in range(1, 1 + source.positives[row])]
        pairs = [(source.texts[row][0], source.texts[row][at]) for row, at in places]
        anchors = np.stack([vectors[row][0] for row in asked])
        positives = np.stack([vectors[row][at] for row, at in places])
        known, nearest = set(pairs), _nearest(self._similarity, anchors, positives)
        return sum((source.texts[row][0], pairs[at][1]) in known for row, at in zip(asked, nearest, strict=True))


@dataclass(frozen=True)
class Embeddings(RowsTask):
    # Validation may be of another kind than training, as when triplets train and scored pairs validate.
    trained_kind: str | None = None
    trained_columns: tuple[str, ...] = ()
    scored_kind: str = PAIRS

    head = EMBEDDER
    samples = ("triplets/train.tsv", "triplets/dev.tsv")
    scopes = frozenset({Scope.EMBEDDING, Scope.POOLING, Scope.LABELLED})

    @property
    def objectives(self) -> tuple[Objective, ...]:
        loss = CoSENTLoss if (self.trained_kind or self.scored_kind) == SCORED else InBatchLoss
        return (loss("embedding", embedding=self._compared),)

    @property
    def _compared(self) -> Embedding:
        """A run of release 0.1.0 goes on by the cosine, with which it began."""
        is_earlier = self.settings.resumes_earlier_release
        return dataclasses.replace(self.embedding, similarity="cosine") if is_earlier else self.embedding

    @property
    def score_names(self) -> tuple[str, ...]:
        return _SCORES[self.scored_kind] or _SCORES[PAIRS]

    @property
    def usual_score(self) -> str:
        return self.score_names[0]

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, GroupRows]:
        rows = GroupRows()
        for path in files:
            self._add_table(unnested(annotated(read_table(path, reading=self.processor.reading))), rows, needs_label)
        return self, rows

    def _add_table(self, table: Table, rows: GroupRows, needs_label: bool) -> None:
        """The flags describe the training files. They hold for validation files only where they fit."""
        settings, tuning, is_first = self.settings, self.settings.fine_tuning, self.trained_kind is None
        label = [tuning.label_column] if tuning.label_column else []
        has_none = label == [NO_COLUMN] and table.find(NO_COLUMN) is None
        asks = not settings.resumes_earlier_release  # whose digest of the data shows any other reading
        texts = Wanted(tuning.text_columns, settings.requires_text_columns and is_first)
        requires_label = settings.requires_label_column and is_first and not has_none
        verdict = Wanted(() if has_none else label, requires_label, "--label-column")
        all_match = has_none and (is_first or list(table.columns) == list(self.trained_columns))
        columns = find_columns(table, texts, verdict, all_match=all_match, asks=asks)
        if needs_label and not columns.positives:
            raise InputError(
                f"{table.path}: embeddings are learned from two texts that match, from those and negatives, or from "
                f"two and a score. This table has {some_of(table.columns, 12)}. Give each text of a pair a column of "
                "its own, and name both in --text-columns, where `translation.en` would reach into an object. A text "
                "and its class are for --task classification."
            )
        pairs = Pairs(table, columns, settings.label_names, tuning.positive_label, is_first, asks)
        layout = next(layout for layout in LAYOUTS if layout.fits(pairs))
        groups = layout.read(pairs)
        if not groups:
            raise InputError(f"{table.path}: no row has two texts that match. Give some, or name the --positive-label.")
        kind = kind_of(groups) if columns.positives else TEXTS
        judged = "" if columns.verdict is None else f", judged in {table.columns[columns.verdict]!r}"
        unread = [name for at, name in enumerate(table.columns) if at not in (*columns.texts, columns.verdict)]
        left = f". Not read: {some_of(unread, 12)}" if unread else ""
        report_reading(table, columns.texts, f"{judged}, as {kind}{left}")
        if is_first and not layout.reads_classes and (settings.label_names or tuning.positive_label):
            log.warning(f"No effect here: --label-names, --positive-label (nothing in {table.path} judges its pairs).")
        rows.add(table, groups, kind)

    def tokens(self, rows: GroupRows, count: int, files: Sequence[Path], tokenizer: Tokenizer) -> Ragged:
        embedding, sizes = self.embedding, list(map(len, rows.texts[:count]))
        prompts = [embedding.prompt()]
        if rows.kind in (PAIRS, TRIPLETS):  # as `rank` will put them
            prompts = [embedding.prompt(*QUERY), *[embedding.prompt(*PASSAGE)] * (max(sizes) - 1)]
        texts = [text for texts in rows.texts[:count] for text in texts]

        def make(folder: Path) -> Facts:
            own = [prompts[at % len(prompts)] for size in sizes for at in range(size)]
            encode(texts, own, embedding, tokenizer).save(folder, "tokens")
            return {}

        casing = embedding.lower_case and "all but special tokens"
        key = [digest_of(*texts), prompts, casing, tokenizer.fingerprint, version("tokenizers")]
        key += [digest_of(sizes)] if len(set(sizes)) > 1 else []
        tokens = Ragged.load(self.settings.cache.get("embedding", key, make), "tokens")
        warn_of_unknown_ids(tokens.values, files, tokenizer)
        return tokens

    def _examples(
        self, rows: GroupRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool
    ) -> tuple[Self, TextGroups]:
        count, labels = len(rows.texts[: settings.max_examples]), np.array(rows.scores, np.float32)
        if rows.kind == SCORED and settings.trains and len(set(labels[~np.isnan(labels)].tolist())) < 2:
            if (unjudged := np.isnan(labels)).any():
                raise InputError(
                    f"{rows.places[int(unjudged.argmax())]}: {unjudged.sum():,} of {len(labels):,} pairs have no "
                    "score, and no two scores differ. If an empty cell means no match, write no in it, and yes for "
                    f"each match. If all pairs match, even those without a score, add --label-column {NO_COLUMN}."
                )
            raise InputError(
                f"{rows.places[0]} and below: all pairs have one score. If they all match, add --label-column "
                f"{NO_COLUMN}. Otherwise, give each pair its own score."
            )
        usable = np.array(list(map(rows.is_usable, range(count))))
        if not usable.all():
            log.warning(
                f"{some_of(settings.files, 3)}: {np.count_nonzero(~usable):,} rows lack a text or a score, "
                f"and are skipped. The first is {rows.places[int(usable.argmin())]}."
            )
        tokens = self.tokens(rows, count, settings.files, tokenizer)
        task, length = self._with_length(tokens.lengths + tokenizer.template.overhead(paired=False), settings)
        task = dataclasses.replace(task, scored_kind=rows.kind)
        if settings.trains:
            task = dataclasses.replace(task, trained_kind=rows.kind, trained_columns=tuple(rows.columns))
        known = None if rows.kind == TEXTS else labels
        return task, TextGroups(tokens, rows.starts(count), np.flatnonzero(usable), tokenizer, length, known, rows)

    def _facts(self, rows: GroupRows, dataset: TextGroups) -> dict[str, str]:
        return {
            "columns": some_of(rows.columns, 20),
            "rows": f"{len(rows.texts):,} {rows.kind}",
            "truncated": f"{dataset.truncated:,} rows",
            "embedding": str(self.embedding),
        }

    def label_at_random(self, example: Example, vocab_length: int, rng: np.random.Generator) -> None:
        if self.settings.trains:
            example.others = [Example(rng.integers(vocab_length, size=len(example)), example.segments)]
            example.labels = {"embedding": np.array([1, 0, 0], np.float32)}

    def texts_of(self, dataset: Dataset) -> Texts:
        assert isinstance(dataset, TextGroups) and dataset.source is not None
        return [(text,) for row in dataset.rows for text in dataset.source.texts[row]]

    def scorer(self, dataset: Dataset) -> Scorer:
        assert isinstance(dataset, TextGroups)
        return VectorScorer(dataset, self._compared.similarity)

    def describe_labels(self, example: Example, words: Words) -> dict[str, str]:
        others = [words(other.ids.tolist()) for other in example.others]
        positives, _, score = example.labels.get("embedding", np.zeros(3))
        if self.scored_kind == SCORED:
            return {"second text": others[0], "score": f"{score:g}"}
        matching, negatives = others[: int(positives)], others[int(positives) :]
        named = {f"positive {at}" if positives > 1 else "positive": text for at, text in enumerate(matching, 1)}
        return named | {f"negative {at}": text for at, text in enumerate(negatives, 1)}
