"""The forward pass, written once over a set of operations: `ops.plain.Ops` computes, and `graph.ops` writes ONNX.

T tokens in B sequences, M of them masked; H is the hidden size.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from briskbert.ops.settings import Activation, Attention, Dropout, Norm
from briskbert.spec.heads import TANH, Dense, Drop, Output, Steps, TiedDecoder, UnitLength
from briskbert.spec.model import ModelSpec
from briskbert.spec.relative import RelativeKind
from briskbert.spec.tensors import (
    FINAL_NORM,
    POSITION_TABLE,
    PROJECTION,
    RELATIVE_NORM,
    RELATIVE_TABLE,
    SCALES,
    SEGMENT_TABLE,
    WORD_TABLE,
)

Value = Any  # a tensor, or the name of one in a graph
# Dropout's sites: the embeddings, a head's first dropout, three for each layer, and then a head's others.
_EMBEDDING_SITE, _HEAD_SITE, _FIRST_LAYER_SITE, _SITES_IN_A_LAYER = 0, 1, 2, 3


@dataclass(frozen=True)
class Inputs:
    ids: Value  # [T]
    segments: Value  # [T]
    positions: Value  # [T], each token's place in its sequence
    sequences: Any  # which tokens attend to which, in the form that `ops.attention` takes
    masked: Value = None  # [M]
    keys: Value = None  # [T], which fix each token's dropout


@dataclass
class Encoder:
    ops: Any
    spec: ModelSpec
    weights: Mapping[str, Value]
    training: bool = False

    def embed(self, inputs: Inputs) -> Value:
        """[T, H]"""
        ops, spec, weights = self.ops, self.spec, self.weights
        words = weights[WORD_TABLE] if spec.update_embedding_dict else ops.detach(weights[WORD_TABLE])
        positions = inputs.positions
        if spec.padding_id is not None:
            positions = ops.positions_after_padding(inputs.ids, positions, spec.padding_id)
        tables, indices = [words], [inputs.ids]
        if spec.position_rows:
            tables, indices = [*tables, weights[POSITION_TABLE]], [*indices, positions]
        if spec.segment_types:
            tables, indices = [*tables, weights[SEGMENT_TABLE]], [*indices, inputs.segments]
        rounds = spec.rounds_word_table and f"layers.0.qkv.{SCALES[0]}" in weights  # as in `_product`
        x = self._norm("embeddings.norm", (ops.quantized_embed if rounds else ops.embed)(tables, indices))
        x = ops.dropout(x, self._dropout(spec.dropout_prob, inputs.keys, _EMBEDDING_SITE))
        return x if spec.embedding_width == spec.hidden_size else self._dense(PROJECTION, x)

    def relative_table(self, layer: int, rows: Value, keys: Value = None) -> Value:
        """What a layer's attention reads of these rows: [rows, heads] of a bias, or [rows, 3H] for products."""
        x = self.ops.look_up(self.weights[RELATIVE_TABLE], rows)
        if self.spec.relative_kind is RelativeKind.BIAS:
            return x
        dropout = self._dropout(self.spec.dropout_prob, keys, self._site(layer))
        return self._dense(f"layers.{layer}.qkv", self.ops.dropout(self._norm(RELATIVE_NORM, x), dropout))

    def attend(self, x: Value, inputs: Inputs, layer: int, rows: Value = None, relative: Value = None) -> Value:
        """[T, H] to [T, H], or to just `rows` of it. `relative` is the layer's table, as `ops.attention` takes it."""
        ops, spec, keys, site = self.ops, self.spec, inputs.keys, self._site(layer)
        norm, module = f"layers.{layer}.attention_norm", f"layers.{layer}.attention_out"
        qkv = self._dense(f"layers.{layer}.qkv", self._stream_norm(norm, x) if spec.pre_norm and layer else x)
        if theta := spec.theta(layer):
            qkv = ops.rotary(qkv, inputs.sequences, spec.attention_heads, theta)
        dropout = self._dropout(spec.attn_dropout_prob, keys, site)
        settings = Attention(inputs.sequences, spec.attention_heads, dropout, spec.window(layer), spec.relative_kind)
        context = ops.attention(qkv, settings, relative)
        if rows is not None:
            x, context, keys = (ops.select(value, rows) for value in (x, context, keys))
        if spec.pre_norm:
            dropout = self._dropout(spec.attn_dropout_prob, keys, site + 1)
            return ops.add_to_stream(x, ops.dropout(self._dense(module, context), dropout))
        dropout = self._dropout(spec.dropout_prob if spec.drops_attention_output else 0.0, keys, site + 1)
        return self._norm(norm, self._product(module, context), self.weights.get(f"{module}.bias"), dropout, x)

    def feed_forward(self, x: Value, keys: Value, layer: int) -> Value:
        ops, spec, weights = self.ops, self.spec, self.weights
        norm, first, second = (f"layers.{layer}.{part}" for part in ("ff_norm", "ff_in", "ff_out"))
        activation = Activation(spec.activation_type, spec.leak(spec.activation_type))
        dropout = self._dropout(spec.dropout_prob, keys, self._site(layer) + 2)
        source = self._stream_norm(norm, x) if spec.pre_norm else x
        if spec.gated:
            inner = ops.gated_activation(self._dense(first, source), activation)
        elif spec.pre_norm or spec.quantization_aware or not spec.ff_bias:
            inner = self._activated(first, source, spec.activation_type)
        else:
            product, bias = self._product(first, x), weights[f"{first}.bias"]
            y = ops.activated_linear(product, bias, activation, weights[f"{second}.weight"])
            return self._norm(norm, y, weights[f"{second}.bias"], dropout, x)
        if spec.pre_norm:
            return ops.add_to_stream(x, self._dense(second, ops.dropout(inner, dropout)))
        return self._norm(norm, self._product(second, inner), weights.get(f"{second}.bias"), dropout, x)

    def finish(self, x: Value) -> Value:
        """What the head reads of the last layer's result."""
        return self._stream_norm(FINAL_NORM, x) if self.spec.pre_norm else x

    def apply_steps(self, steps: Steps, x: Value, keys: Value = None) -> Value:
        """The rows that an output reads, through its steps."""
        ops, sites = self.ops, itertools.chain([_HEAD_SITE], itertools.count(self._site(self.spec.num_layers)))
        for step in steps:
            match step:
                case Drop(rate):
                    x = ops.dropout(x, self._dropout(rate, keys, next(sites)))
                case TiedDecoder(bias):
                    x = ops.linear(x, self.weights[WORD_TABLE], self.weights[bias] if bias else None)
                case UnitLength():
                    x = ops.unit_length(x)
                case Dense(name, _, activation, norm):
                    x = self._activated(name, x, activation) if activation else self._dense(name, x)
                    x = self._norm(norm, x) if norm else x
        return x

    def logits(self, output: Output, x: Value, keys: Value = None) -> dict[str, Value]:
        """By name, from the rows that the output reads."""
        y = self.apply_steps(self.spec.steps(output), x, keys)
        return dict(zip(output.names, self.ops.columns(y, len(output.names)) if output.columns else [y], strict=True))

    def _site(self, layer: int) -> int:
        return _FIRST_LAYER_SITE + _SITES_IN_A_LAYER * layer

    def _dropout(self, rate: float, keys: Value, site: int) -> Dropout:
        return Dropout(rate if self.training else 0.0, keys, site)

    def _product(self, module: str, x: Value, bias: Value = None) -> Value:
        weight, scales = self.weights[f"{module}.weight"], [self.weights.get(f"{module}.{scale}") for scale in SCALES]
        if scales[0] is None:
            return self.ops.linear(x, weight, bias)
        return self.ops.quantized_linear(x, weight, bias, *scales, self.spec.rotates_for_int8)

    def _dense(self, module: str, x: Value) -> Value:
        return self._product(module, x, self.weights.get(f"{module}.bias"))

    def _activated(self, module: str, x: Value, name: str) -> Value:
        """A bias is left to the operation after the product, which adds it in the same pass over memory."""
        if name == TANH:
            return self.ops.tanh(self._dense(module, x))
        activation = Activation(name, self.spec.leak(name))
        return self.ops.bias_activation(self._product(module, x), self.weights.get(f"{module}.bias"), activation)

    def _norm(
        self, module: str, x: Value, bias: Value = None, dropout: Dropout | None = None, residual: Value = None
    ) -> Value:
        gamma, beta = self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias")
        return self.ops.add_norm(x, residual, Norm(bias, dropout, gamma, beta, self.spec.layer_norm_eps))

    def _stream_norm(self, module: str, stream: Value) -> Value:
        gamma, beta = self.weights[f"{module}.weight"], self.weights.get(f"{module}.bias")
        return self.ops.stream_norm(stream, gamma, beta, self.spec.layer_norm_eps)
