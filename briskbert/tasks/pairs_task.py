"""What embeddings and reranking share: texts that belong together, from tables or BEIR's folders, and their mining."""

import dataclasses
import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.config.declare import Scope
from briskbert.data.cache import Facts
from briskbert.data.corpus import warn_of_unknown_ids
from briskbert.data.examples import Array, Dataset, digest_of
from briskbert.data.pairs.columns import find_columns
from briskbert.data.pairs.layouts import LAYOUTS, Pairs, unnested
from briskbert.data.pairs.leftovers import NO_COLUMN
from briskbert.data.pairs.rows import SCORED, TEXTS, GroupRows, encode, kind_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.cells import folded
from briskbert.data.readers.columns import Wanted, report_reading
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.table import Table, read_table
from briskbert.data.retrieval.beir import is_qrels, read_beir
from briskbert.data.retrieval.bm25 import Bm25
from briskbert.data.retrieval.collection import JudgedRows, Retriever, collection_of
from briskbert.data.retrieval.mining import Mining, Negatives, with_negatives
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.heads import Embedding
from briskbert.tasks.rows_task import RowsTask
from briskbert.tasks.task import Prepared, Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Chosen:
    """The rows that a set will use. They become examples once any are held out and their negatives are mined."""

    source: GroupRows
    rows: Array
    settings: DataSpec  # with the length that was chosen
    count: int  # of the source's first rows, among which these are
    truncated = 0  # as no text has been cut yet

    @property
    def length(self) -> int:
        return self.settings.sequence_length

    @property
    def labels(self) -> Array | None:
        """[all rows]: each pair's score, or zeros."""
        return None if self.source.kind == TEXTS else np.array(self.source.scores, np.float32)


@dataclass(frozen=True)
class PairsTask(RowsTask):
    # Validation may be of another kind than training, as when triplets train and scored pairs validate.
    trained_kind: str | None = None
    trained_columns: tuple[str, ...] = ()
    retriever: Retriever | None = None  # the model that searches, where BM25 does not
    # Those that were mined for each training row. A resumed run is given its own, as its starting model is gone.
    negatives: Negatives | None = field(default=None, repr=False)

    samples = ("triplets/train.tsv", "triplets/dev.tsv")
    learned_from: ClassVar[str]  # It begins the sentence that says which data the task needs.

    @abstractmethod
    def _lengths(self, chosen: Chosen, tokenizer: Tokenizer) -> Array:
        """Those of the sequences that its rows would make, in tokens."""

    @abstractmethod
    def _mining(self, rows: GroupRows) -> Mining | None: ...

    @abstractmethod
    def _set(self, chosen: Chosen, tokenizer: Tokenizer, trains: bool) -> tuple[Self, Dataset]: ...

    @abstractmethod
    def _scopes(self, prepared: Prepared) -> dict[Scope, bool]:
        """Whether the options of each scope had an effect."""

    def read(self, training: DataSpec | None, scoring: DataSpec | None, vocabulary: Vocabulary) -> Prepared:
        prepared: Any = super().read(training, scoring, vocabulary)
        task, tokenizer, trained, scored = prepared.task, prepared.tokenizer, None, None
        if prepared.training:
            task, chosen = task._with_negatives(prepared.training)
            task, trained = task._set(chosen, tokenizer, trains=True)
        if prepared.scoring:
            task, scored = task._set(prepared.scoring, tokenizer, trains=False)
        facts = partial(task._facts, (prepared.training or prepared.scoring).source, trained or scored)
        prepared = Prepared(task, tokenizer, trained, scored, facts, prepared.scopes)
        held = {scope for scope, holds in task._scopes(prepared).items() if holds}
        return dataclasses.replace(prepared, scopes=prepared.scopes | held)

    def read_rows(self, files: Sequence[Path], needs_label: bool) -> tuple[Self, GroupRows]:
        if any(map(is_qrels, files)):
            return self, read_beir(files, self.settings.reading, self.settings.cache)
        rows, tuning = GroupRows(), self.settings.fine_tuning
        reading = self.settings.reading.naming([*tuning.text_columns, tuning.label_column, "anchor"])
        for path in files:
            self._add_table(unnested(annotated(read_table(path, reading))), rows, needs_label)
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
                f"{table.path}: {self.learned_from} from two texts that match, from those and negatives, or from "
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
        rows.asks |= asks and folded(table.names[columns.anchor]) in ("query", "question")
        rows.add(table, groups, kind)

    def _cached_tokens(
        self,
        texts: Sequence[str],
        prompts: Sequence[str],
        sizes: Sequence[int],
        embedding: Embedding,
        files: Sequence[Path],
        tokenizer: Tokenizer,
    ) -> Ragged:
        """The texts are in rows of these `sizes`, in each of which the `prompts` take turns."""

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

    def _examples(self, rows: GroupRows, settings: DataSpec, tokenizer: Tokenizer, skips: bool) -> tuple[Self, Chosen]:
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
        task, chosen = self, Chosen(rows, np.flatnonzero(usable), settings, count)
        if settings.trains:
            task = dataclasses.replace(task, trained_kind=rows.kind, trained_columns=tuple(rows.columns))
        if settings.trains and settings.may_lengthen:
            task, length = task._with_length(task._lengths(chosen, tokenizer), settings)
            chosen = dataclasses.replace(chosen, settings=dataclasses.replace(settings, sequence_length=length))
        return task, chosen

    def _with_negatives(self, chosen: Chosen) -> tuple[Self, Chosen]:
        source, rows, files = chosen.source, chosen.rows.tolist(), some_of(chosen.settings.files, 3)
        if (mining := self._mining(source)) is None:
            return dataclasses.replace(self, negatives=None), chosen
        if source.kind == SCORED and not {source.scores[row] for row in rows} <= {0, 1}:
            raise InputError(
                f"{files}: its pairs have graded scores, so it is not known what a mined negative would score. "
                "Leave out --mine-negatives, or give only the pairs that match."
            )
        collection, queries = collection_of(source, rows)
        corpus, negatives = collection.corpus, self.negatives
        if negatives is None:
            log.info(f"Mining negatives among {len(corpus):,} passages, {mining.count} for each positive.")
            has_positive = (source.kind != SCORED or source.scores[row] for row in rows)
            asked = [query if has else None for query, has in zip(queries, has_positive, strict=True)]
            retriever, has_judged = self.retriever or Bm25(self.settings.cache), not isinstance(source, JudgedRows)
            negatives = mining.negatives(retriever, collection, asked, has_judged)
            if few := sum(len(ids) < mining.count for ids in negatives) - asked.count(None):
                advice = "a higher --mining-ceiling" if self.retriever else "an embedding model in --first-stage"
                log.warning(
                    f"{files}: {few:,} of {len(rows):,} rows found fewer negatives than that, and there are "
                    f"{sum(map(len, negatives)):,} in all. More passages, or {advice}, would give more."
                )
        elif len(negatives) != len(rows) or not set(corpus.ids).issuperset(each for ids in negatives for each in ids):
            raise InputError(
                f"{files}: this is not the data that the run mined its negatives for. "
                "Resume with the run's own files, or start a new run from it with --init-from."
            )
        longer = with_negatives(source, rows, corpus, negatives)
        chosen = Chosen(longer, np.arange(len(longer.texts)), chosen.settings, len(longer.texts))
        return dataclasses.replace(self, negatives=negatives), chosen

    def _facts(self, rows: GroupRows, dataset: Any) -> dict[str, str]:
        return {"columns": some_of(rows.columns, 20), "rows": f"{len(rows.texts):,} {rows.kind}"}
