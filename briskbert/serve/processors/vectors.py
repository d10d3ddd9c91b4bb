"""A text gets a vector, and vectors are compared by the model's own similarity."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Amended, Array, Example
from briskbert.data.pairs.rows import TextGroups, encode_after
from briskbert.data.pieces import Piece, pieces_of
from briskbert.data.ragged import Ragged
from briskbert.data.readers.cells import cell_text, titled
from briskbert.data.readers.formats import Reading
from briskbert.data.retrieval.exact_search import unit
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import PIECES, Answer, Outputs, Processor, marked
from briskbert.serve.requests import Request
from briskbert.spec.heads import Embedding


def shortened(vectors: Array, dimensions: int | None, embedding: Embedding) -> Array:
    """Vectors of unit length get that length again."""
    if dimensions is None or dimensions >= vectors.shape[-1]:
        return vectors
    return unit(vectors[..., :dimensions]) if embedding.unit_length else vectors[..., :dimensions].copy()


def similarities(kind: str, query: Array, others: Array) -> Array:
    """[others]: higher is more alike."""
    if kind in ("cosine", "dot"):
        return np.asarray(unit(others) @ unit(query) if kind == "cosine" else others @ query)
    return -np.asarray(np.linalg.norm(others - query, 2 if kind == "euclidean" else 1, axis=1))


@dataclass(frozen=True)
class InPieces(Amended):
    """An example for each piece of each text."""

    whole: TextGroups
    pieces: list[list[Piece]]

    def example(self, index: int, epoch: int) -> Example:
        return self.whole.example(index, epoch)


class VectorProcessor(Processor):
    @property
    def in_pieces(self) -> bool:
        return self.settings.fine_tuning.long_texts == "windows"

    @property
    def gives_offsets(self) -> bool:
        return self.in_pieces

    @property
    def fields(self) -> tuple[str, ...]:
        return (PIECES if self.in_pieces else "embedding",)

    @property
    def reading(self) -> Reading:
        tuning = self.settings.fine_tuning
        return self.settings.reading.naming([*tuning.text_columns, tuning.label_column, "anchor"])

    def completed(self, request: Request) -> Request:
        """A document in BEIR's layout has its title before its text, as it has in training and in scores."""
        cells = {name.casefold(): cell for name, cell in request.row.items()}
        is_document = {"_id", "title"} <= cells.keys() and (request.text_column or "").casefold() == "text"
        if not is_document or self.settings.requires_text_columns or len(request.texts) != 1:
            return request
        return replace(request, texts=(titled(cell_text(cells["title"]), request.texts[0]),))

    def prompt(self, text: str | None = None, name: str | None = None) -> str:
        """The user's own, one of the model's by its name, or the model's default. The options may say which."""
        if text is None and name is None:
            text, name = self.settings.fine_tuning.prompt, self.settings.fine_tuning.prompt_name
        names = list(dict(self.embedding.prompts))
        if name is not None and name not in names:
            known = f"only {some_of(names)}" if names else "nor any other"
            raise InputError(f"The model has no prompt called {name!r}, {known}. Give the prompt's text instead.")
        return self.embedding.prompt(*filter(None, [name])) if text is None else text

    def encode_texts(self, texts: Sequence[str], prompt: str, length: int, tokenizer: Tokenizer) -> TextGroups:
        return TextGroups.of_texts(encode_after(prompt, self.embedding, tokenizer, texts), tokenizer, length)

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> TextGroups | InPieces:
        texts, length = [request.texts[0] for request in requests], self.settings.sequence_length
        if not self.in_pieces:
            return self.encode_texts(texts, self.prompt(), length, tokenizer)
        encode = partial(encode_after, self.prompt(), self.embedding, tokenizer)
        pieces = pieces_of(texts, encode, length - tokenizer.template.overhead(paired=False), tokenizer)
        tokens = Ragged.of(piece.tokens for its_pieces in pieces for piece in its_pieces)
        return InPieces(TextGroups.of_texts(tokens, tokenizer, length), pieces)

    def first_examples(self, examples: TextGroups | InPieces) -> Array:
        if isinstance(examples, TextGroups):
            return super().first_examples(examples)
        return np.cumsum([0, *map(len, examples.pieces[:-1])])

    def decode(
        self, requests: Sequence[Request], examples: TextGroups | InPieces, outputs: Outputs, top: int
    ) -> list[Answer]:
        vectors = np.concatenate([logits["embedding"] for _, logits in outputs])
        vectors = shortened(vectors, self.settings.fine_tuning.dimensions, self.embedding)
        rows = iter(vectors if self.raw else vectors.tolist())
        if isinstance(examples, TextGroups):
            return [marked({"embedding": vector}, cut) for vector, cut in zip(rows, examples.is_cut, strict=True)]

        def listed(text: str, pieces: list[Piece]) -> list[Answer]:
            return [{"start": at, "end": end, "text": text[at:end], "embedding": next(rows)} for at, end, _ in pieces]

        are_cut = np.logical_or.reduceat(examples.whole.is_cut, self.first_examples(examples))
        texts = zip(requests, examples.pieces, are_cut, strict=True)
        return [marked({PIECES: listed(request.texts[0], pieces)}, cut) for request, pieces, cut in texts]
