"""A model as it was read, in our names, whatever its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from briskbert.base.errors import InputError
from briskbert.base.hub import ModelFiles
from briskbert.checkpoint.heads import head_of, other_head
from briskbert.config.bert_config import Head
from briskbert.config.options import OPTIONS
from briskbert.data.examples import digest_of
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.tokenizer_classes import OtherTokenizer
from briskbert.data.tokenizer_files import find_tokenizer
from briskbert.model.weights import POSITION_TABLE, WORD_TABLE, Weights, layer_of


@dataclass
class Checkpoint:
    source: str
    format: str
    weights: Weights  # under the file's own names until `translated`
    translate: Callable[[Weights, "Checkpoint"], Weights]  # to our names; it lists what it cannot place in `left`
    settings: dict[str, Any] = field(default_factory=dict)  # the fields of BertConfig that the checkpoint fixes
    tokenizer: Tokenizer | None = None
    stored_options: dict[str, Any] = field(default_factory=dict)
    assumed: dict[str, Any] = field(default_factory=dict)  # usual for its format, unless it or the user says otherwise
    left: list[str] = field(default_factory=list)
    stated: dict[str, Any] = field(default_factory=dict)  # its config.json
    digest: str = ""  # of a sample of each tensor, which tells two models apart
    other_tokenizer: OtherTokenizer | None = None

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(self.settings.get("labels", ()))

    @property
    def head(self) -> Head:
        return head_of(self.weights, self.stated)

    @property
    def other_head(self) -> str | None:
        return other_head(self.weights, self.stated, self.labels)

    def refuse_other_head(self) -> None:
        if self.other_head:
            raise InputError(
                f"{self.source}: this model {self.other_head}, which briskbert does not do. "
                "Run it in transformers, or train a new head on its encoder with --task."
            )

    def find_tokenizer(self, files: ModelFiles) -> None:
        """One that we cannot reproduce is refused only where it is needed."""
        try:
            self.tokenizer = find_tokenizer(files, self.stated.get("tokenizer_class") or "BertTokenizer")
        except OtherTokenizer as refusal:
            self.other_tokenizer = refusal

    def refuse_other_tokenizer(self) -> None:
        if self.other_tokenizer:
            raise self.other_tokenizer

    def translated(self) -> "Checkpoint":
        """In our names and in fp32, with the settings that the tensors' shapes give."""
        self.weights = {
            name: tensor.float().contiguous() for name, tensor in self.translate(self.weights, self).items()
        }
        for name in (WORD_TABLE, POSITION_TABLE, "embeddings.segment", "layers.0.ff_in.weight"):
            if name not in self.weights or self.weights[name].dim() != 2 or not self.weights[name].numel():
                found = f" It has {self.left[0]}." if self.left else ""
                raise InputError(
                    f"{self.source}: not a whole BERT, as it lacks the matrix {name}.{found} "
                    "If the names differ by a prefix, use --remap-prefix OLD=NEW."
                )
        rows, hidden = self.weights[WORD_TABLE].shape
        layers = 1 + max(layer for name in self.weights if (layer := layer_of(name)) is not None)
        OPTIONS["num_layers"].convert(layers, f"{self.source}, the number of layers")
        self.settings = {"num_layers": layers} | self.settings
        self.settings |= {
            "vocab_length": rows,
            "hidden_size": hidden,
            "ff_size": len(self.weights["layers.0.ff_in.weight"]),
            "max_positional_length": len(self.weights[POSITION_TABLE]),
            "segment_types": len(self.weights["embeddings.segment"]),
        }
        outputs = len(self.weights.get("classifier.weight", ()))
        if len(self.labels) != outputs:
            self.settings["labels"] = tuple(map(str, range(outputs)))
        tensors = (self.weights[name].flatten() for name in sorted(self.weights))
        self.digest = digest_of(*(tensor[:: 1 + len(tensor) // 1009].numpy() for tensor in tensors))
        return self
