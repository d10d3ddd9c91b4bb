"""The small values that the operations take."""

from typing import NamedTuple

from torch import Tensor

from briskbert.spec.relative import RelativeKind


class Sequences(NamedTuple):
    """How T tokens divide into B sequences."""

    offsets: Tensor  # [B + 1]
    positions: Tensor  # [T], each token's place in its sequence
    longest: int


class Dropout(NamedTuple):
    """The mask is a hash of a token's key, the site and the column: it needs no state and no memory."""

    rate: float
    keys: Tensor  # [rows] int32
    site: int  # tells apart the places in the model that drop

    @property
    def threshold(self) -> int:
        """An element is kept if its 24 random bits reach this."""
        return round(self.rate * 2**24)

    @property
    def scale(self) -> float:
        """What a kept element is multiplied by."""
        return 1 / (1 - self.rate)


class Attention(NamedTuple):
    sequences: Sequences
    heads: int
    dropout: Dropout
    window: int | None = None  # A query sees only the keys that are at most so far away.
    relative_kind: RelativeKind | None = None

    def scale(self, head_size: int) -> float:
        """What the scores' products are multiplied by."""
        return float((head_size * (3 if self.relative_kind is RelativeKind.PRODUCTS else 1)) ** -0.5)


class Norm(NamedTuple):
    """The parameters and settings of layer_norm(dropout(x + bias) + residual)."""

    bias: Tensor | None
    dropout: Dropout | None
    gamma: Tensor
    beta: Tensor | None
    eps: float


class Activation(NamedTuple):
    name: str  # one of config.sections.ACTIVATIONS
    leak: float = 0.0


class AdamStep(NamedTuple):
    """x = m̂ / (√v̂ + eps) + decay · w, then w -= rate · x, times LAMB's trust ratio if `max_weight_norm` is not 0."""

    rate: float
    grad_scale: float  # undoes the loss scale and applies the clipping
    beta1: float
    beta2: float
    eps: float
    l2: float  # weight decay that joins the gradient
    decay: float  # weight decay that joins the update
    correction1: float  # 1 - beta1 ** step
    correction2: float
    max_weight_norm: float
    key: int  # seeds the stochastic rounding of 16-bit moments


class SgdStep(NamedTuple):
    """PopART's equations: v = momentum · v + (1 - dampening) · (g + l2 · w), then w -= rate · v."""

    rate: float
    grad_scale: float
    momentum: float
    dampening: float
    l2: float
