"""A corpus, some queries, and what is known of which documents answer them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np

from briskbert.data.examples import Array, digest_of
from briskbert.data.held_out import fingerprint
from briskbert.data.pairs.rows import SCORED, GroupRows

DEPTH = 100  # of the rankings that are scored
Rankings = list[Array]  # for each query, the places of its best documents in the corpus, the best first


class Texts(Protocol):
    def __getitem__(self, place: int, /) -> str: ...

    def __iter__(self) -> Iterator[str]: ...


@dataclass(frozen=True, eq=False)
class Corpus:
    ids: Sequence[str]
    texts: Texts
    digest: str  # of both

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def tie_order(self) -> Array:
        """[documents]: of two with the same score, the one with the higher number is first. That is trec_eval's way."""
        return np.argsort(sorted(range(len(self)), key=self.ids.__getitem__))

    def best_first(self, places: Array, scores: Array) -> Array:
        return np.asarray(places[np.lexsort((self.tie_order[places], scores))[::-1]])


@dataclass
class Query:
    id: str
    text: str
    grades: dict[int, float] = field(default_factory=dict)  # by place. One past the corpus's end can never be found.
    itself: int | None = None  # the document that is this very query, which counts as no result

    @property
    def relevant(self) -> list[int]:
        return [place for place, grade in self.grades.items() if grade > 0]


@dataclass(frozen=True, eq=False)
class Collection:
    corpus: Corpus
    queries: Sequence[Query]

    @cached_property
    def digest(self) -> str:
        judged = ((each.text, each.grades, each.itself) for each in self.queries)
        return digest_of(self.corpus.digest, *judged)

    def without_queries(self, rankings: Iterable[Array], depth: int) -> Rankings:
        """From rankings that have a document to spare."""
        return [found[found != query.itself][:depth] for query, found in zip(self.queries, rankings, strict=True)]


class Retriever(Protocol):
    def search(self, collection: Collection, depth: int, ceiling: float | None = None) -> Rankings:
        """With a `ceiling`, it may leave out whatever reaches that share of a relevant document's score."""


@dataclass
class JudgedRows(GroupRows):
    """A row for each relevant document of a collection's queries."""

    collection: Collection | None = None
    queries: list[int] = field(default_factory=list)  # each row's place among the collection's


def collection_of(rows: GroupRows, chosen: Sequence[int]) -> tuple[Collection, list[int]]:
    """That of these rows, and each one's query. The corpus of a plain table is its passages, each of them once."""
    if isinstance(rows, JudgedRows) and rows.collection:
        whole, asked = rows.collection, [rows.queries[row] for row in chosen]
        if len(chosen) == len(rows.texts):  # As in trec_eval, a query with nothing to find then counts too.
            return whole, asked
        numbers = {query: number for number, query in enumerate(dict.fromkeys(asked))}
        return Collection(whole.corpus, [whole.queries[query] for query in numbers]), [numbers[at] for at in asked]
    queries, places, texts = dict[int, Query](), dict[int, int](), list[str]()
    keys = [fingerprint(rows.texts[row][:1]) for row in chosen]
    lowest = min(0, *(rows.scores[row] for row in chosen))
    for row, key in zip(chosen, keys, strict=True):
        anchor, *passages = rows.texts[row]
        grades = queries.setdefault(key, Query(rows.places[row].rpartition("/")[2], anchor)).grades
        for at, passage in enumerate(passages):
            if (place := places.setdefault(fingerprint([passage]), len(texts))) == len(texts):
                texts.append(passage)
            grade = rows.scores[row] - lowest if rows.kind == SCORED else float(at < rows.positives[row])
            grades[place] = max(grade, grades.get(place, 0))
    for key, query in queries.items():
        query.itself = None if places.get(key) in query.grades else places.get(key)
    numbers = {key: number for number, key in enumerate(queries)}
    corpus = Corpus([str(place) for place in range(len(texts))], texts, digest_of(*texts))
    return Collection(corpus, list(queries.values())), [numbers[key] for key in keys]
