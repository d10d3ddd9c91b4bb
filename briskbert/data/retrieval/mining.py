"""Hard negatives: the documents that a search ranks highly for a query, though nobody has called them relevant."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from briskbert.base.randomness import Stream, generator
from briskbert.data.held_out import fingerprint
from briskbert.data.pairs.rows import SCORED, TRIPLETS, GroupRows
from briskbert.data.retrieval.collection import DEPTH, Collection, Corpus, Retriever

Negatives = list[list[str]]  # the ids of each row's documents
_SPARE = 10  # candidates, as some may be copies of a relevant document


@dataclass(frozen=True)
class Mining:
    count: int  # for each row
    ceiling: float
    adds_random: bool  # whether each row also gets one from anywhere in the corpus
    seed: int

    def negatives(
        self, retriever: Retriever, collection: Collection, asked: Sequence[int | None], has_judged: bool
    ) -> Negatives:
        """`asked` has each row's query, or None if it is to have none. The rows of one query get different ones.

        With `has_judged`, the rows hold the documents that are known not to be relevant already.
        """
        corpus, rows, taken = collection.corpus, Counter(asked), Counter[int]()
        wanted = {at: min(max(DEPTH, self.count), self.count * count) for at, count in rows.items() if at is not None}
        queries = [collection.queries[at] for at in wanted]
        depth = max(wanted.values()) + min(DEPTH, max(len(query.grades) for query in queries)) + _SPARE
        found = retriever.search(dataclasses.replace(collection, queries=queries), depth, self.ceiling)
        known, candidates = dict[int, set[int]](), dict[int, list[int]]()
        for at, query, ranking in zip(wanted, queries, found, strict=True):
            judged = query.grades if has_judged else query.relevant
            texts = [query.text, *(corpus.texts[place] for place in judged if place < len(corpus))]
            known[at] = {fingerprint([text]) for text in ("", *texts)}
            candidates[at] = _new_ones(corpus, ranking.tolist(), known[at], wanted[at])

        def of_row(row: int, at: int) -> list[int]:
            own, start = candidates[at], taken[at]
            taken[at] += self.count
            hard = [own[(start + number) % len(own)] for number in range(min(self.count, len(own)))]
            drawn = generator(self.seed, Stream.NEGATIVES, row).integers(len(corpus), size=_SPARE * self.adds_random)
            return hard + _new_ones(corpus, drawn.tolist(), known[at], 1)

        chosen = ([] if at is None else of_row(row, at) for row, at in enumerate(asked))
        return [[corpus.ids[place] for place in places] for places in chosen]


def _new_ones(corpus: Corpus, places: Sequence[int], known: set[int], most: int) -> list[int]:
    """The first so many whose texts are not `known`, which they then are."""
    found: list[int] = []
    for place in places:
        if len(found) < most and (key := fingerprint([corpus.texts[place]])) not in known:
            known.add(key)
            found.append(place)
    return found


def with_negatives(rows: GroupRows, chosen: Sequence[int], corpus: Corpus, negatives: Negatives) -> GroupRows:
    """Just the chosen rows. Beside scored pairs, each negative is a pair of its own with a score of 0."""
    wanted = {identity for ids in negatives for identity in ids}
    texts = {identity: corpus.texts[place] for place, identity in enumerate(corpus.ids) if identity in wanted}
    longer = GroupRows(kind=SCORED if rows.kind == SCORED else TRIPLETS, columns=rows.columns, asks=rows.asks)
    for row, ids in zip(chosen, negatives, strict=True):
        own, mined, place = rows.texts[row], [texts[identity] for identity in ids], rows.places[row]
        longer.append(own if rows.kind == SCORED else (*own, *mined), rows.positives[row], rows.scores[row], place)
        for text in mined if rows.kind == SCORED else ():
            longer.append((own[0], text), 1, 0.0, place)
    return longer
