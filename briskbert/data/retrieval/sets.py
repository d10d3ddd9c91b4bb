"""The examples that a search is scored on: queries and documents by themselves, or pairs of both for a reranker."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from briskbert.base.log import progress_bar
from briskbert.data.cache import Cache, Facts
from briskbert.data.examples import Array, Example, digest_of
from briskbert.data.labels.examples import TextExamples
from briskbert.data.pairs.rows import TextGroups, encode_after
from briskbert.data.pieces import pieces_of
from briskbert.data.ragged import Ragged
from briskbert.data.retrieval.collection import Collection, Corpus, Rankings
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import Tokenizer
from briskbert.spec.heads import PASSAGE, QUERY, Embedding

_BLOCK_CHARACTERS = 2**18


def _blocks(corpus: Corpus) -> Iterator[list[str]]:
    block, characters = [], 0
    with closing(progress_bar("Tokenising", len(corpus), " documents")) as bar:
        for text in corpus.texts:
            block.append(text)
            if (characters := characters + len(text) + 1) >= _BLOCK_CHARACTERS:
                yield block
                bar.update(len(block))
                block, characters = [], 0
    yield from filter(None, [block])


@dataclass(frozen=True)
class _OnDisk(Ragged):
    """Each row is read when it is asked for. The pages of a mapped file would stay in memory."""

    path: Path

    def __getitem__(self, row: int) -> Array:
        start, end = self.offsets[row : row + 2].tolist()
        return np.fromfile(self.path, "<i4", end - start, offset=4 * start)


def _documents(
    corpus: Corpus, embedding: Embedding, tokenizer: Tokenizer, length: int, in_pieces: bool, cache: Cache
) -> tuple[TextGroups, Array, str]:
    """An example for each document or piece, [documents + 1] where each document's begin, and a digest of both."""
    prompt, room = embedding.prompt(*PASSAGE), length - tokenizer.template.overhead(paired=False)
    encode = partial(encode_after, prompt, embedding, tokenizer)

    def parts_of(texts: list[str]) -> list[list[Array]]:
        if in_pieces:
            return [[piece.tokens for piece in pieces] for pieces in pieces_of(texts, encode, room, tokenizer)]
        whole = encode(texts)
        return [[tokenizer.cut(whole[at], room + 1)] for at in range(len(whole))]  # One more token shows the cut.

    def make(folder: Path) -> Facts:
        offsets, starts = [0], [0]
        with open(folder / "tokens.bin", "wb") as stream:
            for parts in itertools.chain.from_iterable(map(parts_of, _blocks(corpus))):
                starts.append(starts[-1] + len(parts))
                for tokens in parts:
                    stream.write(tokens.astype("<i4").tobytes())
                    offsets.append(offsets[-1] + len(tokens))
        for name, numbers in ("tokens-offsets.bin", offsets), ("starts.bin", starts):
            np.array(numbers, "<i8").tofile(folder / name)
        return {}

    cutting = room, tokenizer.cuts_left, in_pieces and version("sentencex")
    key = [corpus.digest, prompt, embedding.lower_case, tokenizer.fingerprint, version("tokenizers"), cutting]
    entry = cache.get("document-tokens", key, make)
    mapped, starts = Ragged.load(entry, "tokens"), entry.array("starts.bin", "<i8")
    tokens = _OnDisk(mapped.values, mapped.offsets, entry.folder / "tokens.bin")
    return TextGroups.of_texts(tokens, tokenizer, length), starts, digest_of(corpus.digest, entry.checksums, length)


@dataclass(frozen=True)
class SearchSet:
    """The queries come first, so that a scorer can search each block of documents and forget it."""

    collection: Collection
    queries: TextGroups
    documents: TextGroups
    starts: Array  # [documents + 1], into the examples of `documents`
    documents_digest: str

    @classmethod
    def of(cls, collection: Collection, embedding: Embedding, tokenizer: Tokenizer, settings: DataSpec) -> "SearchSet":
        """With the prompts and the lengths that `rank` would use."""
        of_queries, of_documents = map(settings.length_for, (embedding.query_length, embedding.document_length))
        texts = [query.text for query in collection.queries]
        tokens = encode_after(embedding.prompt(*QUERY), embedding, tokenizer, texts)
        in_pieces = settings.fine_tuning.long_texts == "windows"
        documents = _documents(collection.corpus, embedding, tokenizer, of_documents, in_pieces, settings.cache)
        return cls(collection, TextGroups.of_texts(tokens, tokenizer, of_queries), *documents)

    def __len__(self) -> int:
        return len(self.queries) + len(self.documents)

    def example(self, index: int, epoch: int) -> Example:
        if index < len(self.queries):
            return self.queries.example(index, epoch)
        return self.documents.example(index - len(self.queries), epoch)

    def digest(self) -> str:
        return digest_of(self.collection.digest, self.queries.digest(), self.documents_digest)


@dataclass(frozen=True)
class Picked(Ragged):
    """Rows of another, in any order. A passage that goes with many queries is then held only once."""

    picks: Array

    def __len__(self) -> int:
        return len(self.picks)

    def __getitem__(self, row: int) -> Array:
        return super().__getitem__(self.picks[row])

    @cached_property
    def lengths(self) -> Array:
        return np.asarray(np.diff(self.offsets)[self.picks])


@dataclass(frozen=True)
class Candidates:
    """What a reranker is given for each query: the first so many documents of a first stage's ranking."""

    collection: Collection
    rankings: Rankings
    count: int
    baselines: dict[str, Rankings]  # by the name of their scores


@dataclass(frozen=True)
class PairSet:
    """A reranker's pairs. Those of `candidates` are in the order of their queries and their rankings."""

    texts: list[tuple[str, ...]]
    examples: TextExamples
    candidates: Candidates | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def example(self, index: int, epoch: int) -> Example:
        return self.examples.example(index, epoch)

    def digest(self) -> str:
        examples, tokens = self.examples, self.examples.tokens
        assert isinstance(tokens, Picked)
        judged = self.candidates and self.candidates.collection.digest
        cutting = examples.length, examples.long_texts, examples.tokenizer.cuts_left
        return digest_of(tokens.values, tokens.offsets, tokens.picks, examples.labels, cutting, judged)
