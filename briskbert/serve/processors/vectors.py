"""A text gets a vector, and vectors are compared by the model's own similarity."""

from collections.abc import Sequence

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.data.examples import Array
from briskbert.data.pairs.rows import TextGroups, encode
from briskbert.data.readers.formats import Reading
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import Answer, Outputs, Processor, marked
from briskbert.serve.requests import Request


def unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12))


def similarities(kind: str, query: Array, others: Array) -> Array:
    """[others]: higher is more alike."""
    if kind in ("cosine", "dot"):
        return np.asarray(unit(others) @ unit(query) if kind == "cosine" else others @ query)
    return -np.asarray(np.linalg.norm(others - query, 2 if kind == "euclidean" else 1, axis=1))


class VectorProcessor(Processor):
    fields = ("embedding",)

    @property
    def reading(self) -> Reading:
        tuning = self.settings.fine_tuning
        return self.settings.reading.naming([*tuning.text_columns, tuning.label_column, "anchor"])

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
        return TextGroups.of_texts(encode(texts, [prompt] * len(texts), self.embedding, tokenizer), tokenizer, length)

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> TextGroups:
        texts = [request.texts[0] for request in requests]
        return self.encode_texts(texts, self.prompt(), self.settings.sequence_length, tokenizer)

    def decode(self, requests: Sequence[Request], examples: TextGroups, outputs: Outputs, top: int) -> list[Answer]:
        vectors = np.concatenate([logits["embedding"] for _, logits in outputs])
        rows = zip(vectors if self.raw else vectors.tolist(), examples.is_cut, strict=True)
        return [marked({"embedding": vector}, cut) for vector, cut in rows]
