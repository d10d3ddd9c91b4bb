"""Search by a saved embedding model: a run's starting model when it mines negatives, or a reranker's --first-stage."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from briskbert.base.errors import InputError
from briskbert.config.catalog import Values
from briskbert.config.options import Options
from briskbert.data.examples import Array
from briskbert.data.retrieval.collection import Collection, Rankings
from briskbert.data.retrieval.exact_search import ExactSearch, similarity_table
from briskbert.data.retrieval.sets import SearchSet
from briskbert.serve.load import data_spec
from briskbert.spec.heads import EMBEDDER, RERANKING
from briskbert.training.saved_model import SavedModel

# With these, the starting model is opened as the run itself opens it.
_OF_THE_START = ("pooling", "vocab_file", "do_lower_case", "strip_accents", "remove_prefix", "remap_prefix")


class ModelRetriever:
    """It opens its model only if it is asked to search."""

    def __init__(self, run: Options, name: str | None, values: Values) -> None:
        self._run, self._name, self._values = run, name, values
        self._searched: str | None = None  # the digest of the documents that it last searched

    @cached_property
    def _model(self) -> SavedModel:
        if self._name is None:
            raise InputError("--mine-negatives searches with the starting model. Name one in --init-from.")
        dtype = "AUTO" if self._run.hardware.dtype == "INT8" else self._run.hardware.dtype  # as the run scores
        model = SavedModel(self._name, self._run, "retriever", self._values | {"dtype": dtype})
        if model.spec.head != EMBEDDER:
            model.checkpoint.refuse_other_embedding()
            raise InputError(f"{self._name}: it is no embedding model. Choose one, or leave out --first-stage.")
        return model

    def _set(self, collection: Collection) -> SearchSet:
        model = self._model
        return SearchSet.of(collection, model.spec.embedding, model.tokenizer, data_spec(model.options, model.cache))

    def vectors(self, dataset: SearchSet) -> Iterator[Array]:
        """Those of the queries, and then those of the documents, which the cache keeps for any other queries."""
        return (self._model.outputs(part)[0]["embedding"] for part in (dataset.queries, dataset.documents))

    def has_vectors_of(self, dataset: SearchSet) -> bool:
        return self._searched == dataset.documents_digest

    def search(self, collection: Collection, depth: int, ceiling: float | None = None) -> Rankings:
        dataset, similarity, corpus = self._set(collection), self._model.spec.embedding.similarity, collection.corpus
        (queries, documents), self._searched = self.vectors(dataset), dataset.documents_digest

        def lowest_relevant(query: int) -> float:
            places = (place for place in collection.queries[query].relevant if place < len(corpus))
            pieces = (documents[dataset.starts[place] : dataset.starts[place + 1]] for place in places)
            return min(float(similarity_table(similarity, queries[query, None], each).max()) for each in pieces)

        ceilings = None
        if ceiling is not None:  # A score may be below 0, so the share is taken of its size.
            lowest = np.array(list(map(lowest_relevant, range(len(queries)))))
            ceilings = lowest - (1 - ceiling) * np.abs(lowest)
        search = ExactSearch(similarity, queries, corpus, depth + 1, dataset.starts, ceilings)
        search.add(documents)
        return collection.without_queries(search.rankings(), depth)


def retriever_of(options: Options) -> ModelRetriever | None:
    """None where BM25 searches, or nothing does."""
    prompts = {key: options[key] for key in ("query_prompt", "document_prompt")}
    if options.run.task == RERANKING:
        name = options.fine_tuning.first_stage
        return ModelRetriever(options, name, prompts) if name and name.lower() != "bm25" else None
    if options.distils:
        return None
    given = {key: options[key] for key in options.given & {*_OF_THE_START, "sequence_length", "long_texts"}}
    return ModelRetriever(options, options.start_name, given | prompts | {"task": "EMBEDDING"})
