"""A last layer whose first token holds the mean of all tokens, less a centre, and normalised.

transformers' classifiers read only the first token, where a sentence encoder has not learned to put its meaning. With
this layer they read the mean, and the model is still an ordinary one for every program. Its queries and keys are zero,
so it attends to all tokens alike. Its values are so large that the first token's own state hardly counts, yet small
enough for float16. Its feed-forward is zero. It is never trained.

A relative bias is added in every layer, so with one the mean is weighted, by each token's distance from the first.
"""

import numpy as np

from briskbert.data.examples import Array, Arrays
from briskbert.spec.model import ModelSpec
from briskbert.spec.relative import RelativeKind
from briskbert.spec.tensors import Role

_GAIN = 16  # of each of two products


def _qkv(width: int) -> Array:
    return _GAIN * np.eye(3 * width, width, -2 * width, np.float32)


def pooling_layer(spec: ModelSpec, centre: Array) -> Arrays:
    """The tensors of the last layer of `spec`. `centre` is [hidden size], and needs attention biases."""
    last, width = spec.num_layers - 1, spec.hidden_size
    tensors = (tensor for tensor in spec.tensors.values() if tensor.layer == last)
    weights = {tensor.name: np.full(tensor.shape, tensor.role is Role.NORM_WEIGHT, np.float32) for tensor in tensors}
    weights[f"layers.{last}.qkv.weight"] = _qkv(width)
    weights[f"layers.{last}.attention_out.weight"] = _GAIN * np.eye(width, dtype=np.float32)
    if spec.attention_bias:
        weights[f"layers.{last}.qkv.bias"][2 * width :] = -_GAIN * centre
    return weights


def mean_of(spec: ModelSpec, bias: Array | None, tokens: Array) -> Array:
    """What that layer takes of one sequence's states [length, hidden size], given the model's relative table."""
    weights = np.ones((len(tokens), spec.attention_heads), np.float32)
    if spec.relative and spec.relative.kind is RelativeKind.BIAS and bias is not None:
        rows = spec.relative.rows_by_distance(len(tokens))
        scores = bias[rows[np.minimum(len(rows) // 2 + np.arange(len(tokens)), len(rows) - 1)]]
        weights = np.exp(scores - scores.max(0))
    mean: Array = (tokens * np.repeat(weights / weights.sum(0), spec.head_size, 1)).sum(0)
    return mean


def centre_of(weights: Arrays, layer: int) -> Array | None:
    """None if that is an ordinary layer."""
    qkv = weights.get(f"layers.{layer}.qkv.weight")
    if qkv is None or not layer or qkv.ndim != 2 or not np.array_equal(qkv, _qkv(qkv.shape[1])):
        return None
    return -weights.get(f"layers.{layer}.qkv.bias", np.zeros(len(qkv), np.float32))[-qkv.shape[1] :] / _GAIN
