"""Search by words, which is the baseline of any model. Tantivy does it as Lucene does, with its index on disk."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.data.cache import Cache, Facts
from briskbert.data.examples import Array
from briskbert.data.ragged import Ragged
from briskbert.data.retrieval.collection import Collection, Corpus, Rankings

_WRITER_BYTES = 2**25
# Thai, kana and Chinese characters have no spaces between their words, so each character counts as one.
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")


def _spaced(text: str) -> str:
    return _UNSPACED.sub(r" \g<0> ", text)


class _Index:
    def __init__(self, corpus: Corpus, folder: str) -> None:
        import tantivy
        from tantivy import Filter

        analyzer = tantivy.TextAnalyzerBuilder(tantivy.Tokenizer.simple())
        for step in Filter.remove_long(40), Filter.lowercase(), Filter.stopword("english"), Filter.stemmer("english"):
            analyzer = analyzer.filter(step)
        schema = tantivy.SchemaBuilder()
        schema.add_text_field("text", tokenizer_name="words", index_option="freq")
        schema.add_integer_field("place", indexed=True, fast=True)
        self._analyzer, self._schema, self._corpus = analyzer.build(), schema.build(), corpus
        index = tantivy.Index(self._schema, folder)
        index.register_tokenizer("words", self._analyzer)
        index.config_reader("manual")
        writer = index.writer(_WRITER_BYTES, 1)  # One thread keeps the documents in their order.
        for place, text in enumerate(corpus.texts):
            writer.add_document(tantivy.Document(text=_spaced(text), place=place))
        writer.commit()
        writer.wait_merging_threads()
        index.reload()
        self._searcher = index.searcher()

    def search(self, text: str, depth: int, among: Sequence[int] | None) -> Array:
        from tantivy import Occur, Query

        words = self._analyzer.analyze(_spaced(text))
        clauses = [(Occur.Should, Query.term_query(self._schema, "text", word, "freq")) for word in words]
        if among is not None:
            chosen = Query.term_set_query(self._schema, "place", among)
            clauses.append((Occur.Must, Query.const_score_query(chosen, 0)))
        hits: list[Any] = self._searcher.search(Query.boolean_query(clauses), depth, count=False).hits
        places = self._searcher.fast_field_values("place", [address for _, address in hits])
        return self._corpus.best_first(np.array(places, np.int64), np.array([score for score, _ in hits]))


@dataclass(frozen=True)
class Bm25:
    """With `among_judged`, it only puts each query's own judged documents in order."""

    cache: Cache
    among_judged: bool = False

    def search(self, collection: Collection, depth: int, ceiling: float | None = None) -> Rankings:
        """It has no ceiling, as words in common say little of whether a document is relevant too."""

        def found(index: _Index) -> Iterator[Array]:
            for query in collection.queries:
                among = list(query.grades) if self.among_judged else None
                yield index.search(query.text, len(among) if among else depth + 1, among)

        def make(folder: Path) -> Facts:
            with tempfile.TemporaryDirectory(dir=folder) as scratch:
                Ragged.of(found(_Index(collection.corpus, scratch))).save(folder, "found")
            return {}

        key = [collection.digest, depth, self.among_judged, version("tantivy")]
        rankings = Ragged.load(self.cache.get("bm25", key, make), "found")
        return collection.without_queries((rankings[at] for at in range(len(rankings))), depth)
