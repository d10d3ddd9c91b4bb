"""A model as its files hold it, in our names whatever its format, and a whole model in memory."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from briskbert.base.errors import InputError
from briskbert.base.hub import ModelFiles
from briskbert.checkpoint.heads import FOLLOWED, VALUE_ACTIVATION, head_of, other_head, stated_activation
from briskbert.config.catalog import OPTIONS
from briskbert.data.examples import Arrays, digest_of
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.tokenizer_classes import OtherTokenizer
from briskbert.data.tokenizer_files import find_tokenizer
from briskbert.families.bert import BERT
from briskbert.spec.family import Family
from briskbert.spec.heads import EMBEDDER, REGRESSOR, RERANKING, Head
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import POSITION_TABLE, PROJECTION, SEGMENT_TABLE, WORD_TABLE

log = logging.getLogger(__name__)


@dataclass
class Checkpoint:
    source: str
    format: str
    weights: Arrays  # under the file's own names until `translated`
    translate: Callable[[Arrays, "Checkpoint"], Arrays]  # to our names; it lists what it cannot place in `left`
    settings: dict[str, Any] = field(default_factory=dict)  # the fields of ModelSpec that the checkpoint fixes
    tokenizer: Tokenizer | None = None
    stored_options: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # usual for its format, unless it or the user says otherwise
    left: list[str] = field(default_factory=list)
    stated: dict[str, Any] = field(default_factory=dict)  # its config.json
    digest: str = ""  # of a sample of each tensor, which tells two models apart
    other_tokenizer: OtherTokenizer | None = None
    other_embedding: str | None = None  # how it makes embeddings, if we cannot
    other_use: str | None = None  # how the files beside its weights say that it answers, if we cannot
    activation: str | None = None  # of its logits, by those files
    is_local: bool = True  # or else `source` is its name on the hub

    @property
    def family(self) -> Family:
        family: Family = self.settings.get("family", BERT)
        return family

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.settings.get("labels", ()))

    @property
    def head(self) -> Head:
        """An embedding model's weights may still hold the head that it was pretrained with."""
        head = head_of(self.weights, self.stated)
        return EMBEDDER if "embedding" in self.settings and not head.is_fine_tuned else head

    @property
    def other_head(self) -> str | None:
        return self.other_use or other_head(self.weights, self.stated, self.labels)

    def refuse_other_head(self) -> None:
        if self.other_head:
            raise InputError(
                f"{self.source}: this model {self.other_head}, so briskbert cannot run it. "
                "Run it in the library that wrote it, or train a new head on its encoder with --task."
            )

    def refuse_other_embedding(self) -> None:
        if self.other_embedding:
            raise InputError(
                f"{self.source}: this model {self.other_embedding}, which briskbert does not do. "
                "Run it in sentence-transformers, or give --pooling to use its encoder alone."
            )

    def find_tokenizer(self, files: ModelFiles) -> None:
        """One that we cannot reproduce is refused only where it is needed."""
        try:
            self.tokenizer = find_tokenizer(files, self.stated.get("tokenizer_class") or self.family.tokenizer_class)
        except OtherTokenizer as refusal:
            self.other_tokenizer = refusal

    def refuse_other_tokenizer(self) -> None:
        if self.other_tokenizer:
            raise self.other_tokenizer

    def translated(self) -> "Checkpoint":
        """In our names and in fp32, with the settings that the tensors' shapes give."""
        weights = self.translate(self.weights, self)
        for name, tensor in weights.items():
            if tensor.dtype.kind != "f":
                raise InputError(
                    f"{self.source}: its weights are quantised ({name} is {tensor.dtype}). "
                    "Start from the model that it was made from; --dtype int8 rounds that one."
                )
        self.weights = {name: np.require(tensor, np.float32, ["C", "A"]) for name, tensor in weights.items()}
        self._follow_activation()
        self.settings = {"num_layers": self._layers()} | self.settings | self._sizes()
        outputs = len(self.weights.get("classifier.weight", self.weights.get("tagger.weight", ())))
        if len(self.labels) != outputs:
            self.settings["labels"] = tuple(map(str, range(outputs)))
        tensors = (self.weights[name].ravel() for name in sorted(self.weights))
        self.digest = digest_of(*(tensor[:: 1 + len(tensor) // 1009] for tensor in tensors))
        return self

    @property
    def may_rerank(self) -> bool:
        """Whether it has one output, and nothing says that this is fitted to values."""
        is_regression = self.stated.get("problem_type") == REGRESSOR.problem_type
        return self.head == REGRESSOR and self.stored_options.get("task", RERANKING) == RERANKING and not is_regression

    def release_weights(self) -> None:
        """For an owner that has taken what it needs. Their names and shapes stay, as they tell which head it has."""
        self.weights = {name: np.broadcast_to(np.float32(0), tensor.shape) for name, tensor in self.weights.items()}

    def _follow_activation(self) -> None:
        # A regressor that we trained gives its plain output, though it may have keys of the model that it came from.
        is_plain = self.stored_options.get("task") not in (None, RERANKING)
        stated = "identity" if is_plain else stated_activation(self.stated)
        activation = self.activation or stated
        if activation is None or self.head not in FOLLOWED:
            return
        if activation not in FOLLOWED[self.head]:
            self.other_use = f"takes its logits for {self.head.purpose} through the activation {activation}"
        elif self.head == REGRESSOR:
            self.stored_options[VALUE_ACTIVATION] = activation

    def _matrix(self, name: str) -> tuple[int, ...]:
        if name not in self.weights or self.weights[name].ndim != 2 or not self.weights[name].size:
            found = f" It has {self.left[0]}." if self.left else ""
            raise InputError(
                f"{self.source}: not a whole {self.family.title}, as it lacks the matrix {name}.{found} "
                "If the names differ by a prefix, use --remap-prefix OLD=NEW."
            )
        return self.weights[name].shape

    def _layers(self) -> int:
        numbers = (int(name.split(".")[1]) for name in self.weights if name.startswith("layers."))
        return int(OPTIONS["num_layers"].convert(1 + max(numbers, default=0), f"{self.source}, the number of layers"))

    def _sizes(self) -> dict[str, int]:
        words, width = self._matrix(WORD_TABLE)
        segments = self._matrix(SEGMENT_TABLE)[0] if SEGMENT_TABLE in self.family.embeddings else 0
        inner, hidden = self._matrix("layers.0.ff_in.weight")
        if POSITION_TABLE in self.family.embeddings:
            longest = self._matrix(POSITION_TABLE)[0] - 1 - self.settings.get("padding_id", -1)
        else:
            longest = self.settings["max_positional_length"]
        if longest < 1:
            raise InputError(f"{self.source}: its pad_token_id leaves no row of the position table. Get a sound copy.")
        ff_size = max(1, inner // 2) if self.settings.get("gated") else inner
        sizes = {"vocab_length": words, "hidden_size": hidden, "ff_size": ff_size}
        sizes |= {"max_positional_length": longest, "segment_types": segments}
        return sizes | ({"embedding_size": width} if PROJECTION in self.family.embeddings else {})

    def usual_heads(self) -> int:
        """For a checkpoint that does not say how many it has."""
        hidden = int(self.settings["hidden_size"])
        if hidden % 64:
            raise InputError(f"{self.source}: it does not say how many attention heads it has. Give --attention-heads.")
        log.warning(
            f"{self.source} does not say how many heads it has. Taking {hidden // 64}; --attention-heads sets it."
        )
        return hidden // 64


@dataclass(frozen=True)
class LoadedModel:
    """What is loaded to be run, and what is written."""

    spec: ModelSpec
    weights: Arrays
    tokenizer: Tokenizer | None = None
    stored_options: dict[str, Any] = field(default_factory=dict)  # that later use of the model needs
    other_settings: dict[str, Any] = field(default_factory=dict)  # of the config.json that it came with
