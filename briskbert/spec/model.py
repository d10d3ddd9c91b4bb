"""One model: all that the PyTorch model, the ONNX graph and the engine are built from."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from briskbert.base.errors import InputError
from briskbert.spec.family import Family
from briskbert.spec.heads import (
    EMBEDDER,
    FIRST_TOKEN,
    LABEL,
    PRETRAINING,
    Dense,
    Embedding,
    Head,
    Output,
    Rows,
    Steps,
    TiedDecoder,
)
from briskbert.spec.relative import RelativeKind, RelativePositions
from briskbert.spec.tensors import WORD_TABLE, Role, TensorSpec, tensors_of

GOOGLE_VOCAB_LENGTH = 30522
USUAL_LEAK = 0.01  # of transformers' leaky_relu


@dataclass(frozen=True)
class ModelSpec:
    """Fields that share a name with an option share its meaning. The defaults are BERT-base's."""

    family: Family
    head: Head = PRETRAINING
    labels: tuple[str, ...] = ()  # the name of each output, for a head that has labels
    embedding: Embedding = dataclasses.field(default_factory=Embedding)  # for the head that makes them
    vocab_length: int = GOOGLE_VOCAB_LENGTH
    hidden_size: int = 768
    embedding_size: int | None = None  # if it is not the hidden size
    ff_size: int = 3072
    num_layers: int = 12
    attention_heads: int = 12
    max_positional_length: int = 512  # the most tokens in a sequence
    # If set, positions count from the row after this id's. A token with this id takes that row, and is not counted.
    padding_id: int | None = None
    segment_types: int = 2  # 0 for no table
    positional_embedding_init_fn: str = "DEFAULT"
    activation_type: str = "Gelu"
    relu_leak: float = 0.1
    layer_norm_eps: float = 1e-12
    dropout_prob: float = 0.1
    attn_dropout_prob: float = 0.1
    drops_attention_output: bool = True
    attention_bias: bool = True
    no_cls_layer: bool = False
    projection_bias: bool = True
    update_embedding_dict: bool = True
    quantization_aware: bool = False
    # A pre-norm block reads the norm of the sum of all blocks before it. Otherwise the norm follows each addition.
    pre_norm: bool = False
    gated: bool = False  # whether the feed-forward's activation is multiplied by a second product
    ff_bias: bool = True
    norm_bias: bool = True
    local_layers: tuple[bool, ...] = (False,)  # which layers attend within a window, as a pattern that repeats
    local_attention: int = 128  # a local query sees the keys that are at most half of this away
    global_theta: float | None = None  # of rotary positions, which take the place of the position table
    local_theta: float | None = None
    relative: RelativePositions | None = None  # Its products take the place of the position table too.
    # For a family whose config.json describes its heads.
    head_activation: str = "GeluErf"
    head_bias: bool = True
    classifier_pooling: str = "cls"

    def __post_init__(self) -> None:
        if self.hidden_size % self.attention_heads:
            divisors = [heads for heads in range(1, 129) if self.hidden_size % heads == 0]
            usual = min(divisors, key=lambda heads: abs(self.hidden_size // heads - 64))
            raise InputError(
                f"--attention-heads {self.attention_heads} does not divide --hidden-size {self.hidden_size}. "
                f"Try --attention-heads {usual}."
            )
        if self.has_rotary_positions and self.head_size % 2:
            raise InputError(
                f"--hidden-size {self.hidden_size} over --attention-heads {self.attention_heads} is odd, and rotary "
                "positions turn a head's components in pairs. Choose sizes with an even quotient, such as 64."
            )
        if not self.family.offers(self.head):
            raise InputError(f"{self.family.title} has no head for {self.head.purpose}. Add --next-sentence false.")
        if not self.family.is_original and (option := self._unstated_option()):
            raise InputError(
                f"{option}: a {self.family.title} folder cannot state it, so other programs would run the model "
                "wrongly. Leave it out."
            )

    def _unstated_option(self) -> str | None:
        if self.no_cls_layer and self.predicts_words:
            return "--no-cls-layer"
        if self.attention_bias and not self.family.may_have("attention_bias"):
            return "--attention-bias"
        if self.activation_type == "LRelu" and self.relu_leak != USUAL_LEAK:
            return f"--activation-type LRelu with --relu-leak {self.relu_leak}"
        if "layer_norm_eps" not in self.family.config_keys and self.layer_norm_eps != ModelSpec.layer_norm_eps:
            return f"--layer-norm-eps {self.layer_norm_eps}"
        return None

    def beyond(self, followed: frozenset[str]) -> str | None:
        """The first field that is not among those that a back end follows, and that differs from BERT's."""
        fields = (field for field in dataclasses.fields(self) if field.name not in followed)
        return next((field.name for field in fields if getattr(self, field.name) != _default_of(field)), None)

    @cached_property
    def tensors(self) -> dict[str, TensorSpec]:
        return {tensor.name: tensor for tensor in tensors_of(self)}

    def steps(self, output: Output) -> Steps:
        return self.family.steps.get(output.name, output.steps)(self)

    def width_of(self, output: Output) -> int:
        """The number of its columns."""
        for step in reversed(self.steps(output)):
            if isinstance(step, Dense | TiedDecoder):
                return step.outputs if isinstance(step, Dense) else self.vocab_length
        return self.width_read(output)

    def width_read(self, output: Output) -> int:
        """The number of columns that its first step gets."""
        return self.hidden_size * (len(self.pooling) if output.rows is Rows.FIRST else 1)

    @property
    def pooling(self) -> tuple[str, ...]:
        """How a sequence's tokens become its one row."""
        if self.head == EMBEDDER:
            return self.embedding.pooling
        return (self.classifier_pooling,) if LABEL in self.head.outputs else FIRST_TOKEN

    @property
    def pools(self) -> bool:
        return self.pooling != FIRST_TOKEN

    @property
    def is_original(self) -> bool:
        return self.family.is_original and self.head.is_original

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def first_position(self) -> int:
        return 0 if self.padding_id is None else self.padding_id + 1

    @property
    def position_rows(self) -> int:
        has_table = not self.has_rotary_positions and self.relative_kind is not RelativeKind.PRODUCTS
        return has_table * (self.first_position + self.max_positional_length)

    @property
    def relative_kind(self) -> RelativeKind | None:
        return self.relative.kind if self.relative else None

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.attention_heads

    @property
    def has_rotary_positions(self) -> bool:
        return self.global_theta is not None

    def is_local(self, layer: int) -> bool:
        return self.local_layers[layer % len(self.local_layers)]

    def window(self, layer: int) -> int | None:
        """How far away a key may be."""
        return self.local_attention // 2 if self.is_local(layer) else None

    def theta(self, layer: int) -> float | None:
        return self.local_theta if self.is_local(layer) else self.global_theta

    @property
    def rounds_word_table(self) -> bool:
        """In int8. A model that predicts words multiplies with its table, and keeps it in floats."""
        return not self.predicts_words

    def stored_bytes(self, in_int8: bool) -> int:
        """Of the weights, in an ONNX file."""

        def size(tensor: TensorSpec) -> int:
            is_table = tensor.name == WORD_TABLE and self.rounds_word_table
            is_rounded = in_int8 and (is_table or (tensor.role is Role.MATRIX and tensor.layer is not None))
            return tensor.size + 4 * tensor.shape[0] if is_rounded else 4 * tensor.size  # with a step for each row

        return sum(size(tensor) for tensor in self.tensors.values() if tensor.role is not Role.INT8_SCALE)

    @property
    def rotates_for_int8(self) -> bool:
        """See ops/quantization.py."""
        return self.gated

    @property
    def predicts_words(self) -> bool:
        return self.head.reads(Rows.MASKED)

    def leak(self, activation: str) -> float:
        """The slope below zero of either ReLU."""
        return self.relu_leak if activation == "LRelu" else 0.0


def _default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


FIELDS = frozenset(field.name for field in dataclasses.fields(ModelSpec))
# The fields in which original BERTs differ from each other, and which every back end follows.
OF_EVERY_MODEL = frozenset(
    {
        *("family", "head", "labels", "vocab_length", "hidden_size", "ff_size", "num_layers", "attention_heads"),
        *("max_positional_length", "positional_embedding_init_fn", "activation_type", "relu_leak", "layer_norm_eps"),
        *("dropout_prob", "attn_dropout_prob", "attention_bias", "no_cls_layer", "projection_bias"),
        "update_embedding_dict",
    }
)
