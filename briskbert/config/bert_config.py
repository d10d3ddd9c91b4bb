"""The architecture of one model: all that the PyTorch model, the ONNX graph and the engine are built from."""

import dataclasses
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from briskbert.base.errors import InputError
from briskbert.config.sections import ModelOptions

GOOGLE_VOCAB_LENGTH = 30522


class Head(StrEnum):
    PRETRAINING = "pretraining"  # masked tokens and the next sentence
    MASKED_LM = "masked_lm"
    SPAN = "span"  # a start and an end score for each token
    CLASSIFIER = "classifier"
    REGRESSOR = "regressor"
    NONE = "none"  # the encoder alone


@dataclass(frozen=True)
class BertConfig:
    """Fields that share a name with an option share its meaning."""

    head: Head = Head.PRETRAINING
    labels: tuple[str, ...] = ()  # the name of each output of a classifier or regressor
    vocab_length: int = GOOGLE_VOCAB_LENGTH
    hidden_size: int = 768
    ff_size: int = 3072
    num_layers: int = 12
    attention_heads: int = 12
    max_positional_length: int = 512
    segment_types: int = 2
    positional_embedding_init_fn: str = "DEFAULT"
    activation_type: str = "Gelu"
    relu_leak: float = 0.1
    layer_norm_eps: float = 1e-12
    dropout_prob: float = 0.1
    attn_dropout_prob: float = 0.1
    attention_bias: bool = True
    no_cls_layer: bool = False
    projection_bias: bool = True
    update_embedding_dict: bool = True
    quantization_aware: bool = False

    def __post_init__(self) -> None:
        if self.hidden_size % self.attention_heads:
            divisors = [heads for heads in range(1, 129) if self.hidden_size % heads == 0]
            usual = min(divisors, key=lambda heads: abs(self.hidden_size // heads - 64))
            raise InputError(
                f"--attention-heads {self.attention_heads} does not divide --hidden-size {self.hidden_size}. "
                f"Try --attention-heads {usual}."
            )

    @classmethod
    def from_options(cls, model: ModelOptions, head: Head, labels: tuple[str, ...] = (), **fields: Any) -> "BertConfig":
        dropout = 0.0 if model.no_dropout else model.dropout_prob
        attention_dropout = dropout if model.attn_dropout_prob is None else model.attn_dropout_prob
        shared = {key: value for key, value in dataclasses.asdict(model).items() if key in FIELDS}
        derived: dict[str, Any] = {
            "vocab_length": model.vocab_length or GOOGLE_VOCAB_LENGTH,
            "ff_size": model.ff_size or 4 * model.hidden_size,
            "dropout_prob": dropout,
            "attn_dropout_prob": 0.0 if model.no_dropout or model.no_attn_dropout else attention_dropout,
        }
        return cls(head, labels, **shared | derived | fields)

    @property
    def leak(self) -> float:
        """The slope below zero of either ReLU."""
        return self.relu_leak if self.activation_type == "LRelu" else 0.0

    @property
    def predicts_words(self) -> bool:
        return self.head in (Head.PRETRAINING, Head.MASKED_LM)

    @property
    def pools(self) -> bool:
        return self.head in (Head.PRETRAINING, Head.CLASSIFIER, Head.REGRESSOR)


FIELDS = frozenset(field.name for field in dataclasses.fields(BertConfig))
