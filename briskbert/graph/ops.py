"""The operations of `ops.plain.Ops` as ONNX nodes. Activations are [batch, sequence, H].

A value is the name of a node's result. A weight goes by our name for it, and enters the graph when it is first used.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from briskbert.graph.builder import Builder
from briskbert.model.encoder import Encoder, Inputs
from briskbert.model.weights import Weights
from briskbert.ops.plain import frequencies
from briskbert.ops.settings import Activation, Attention, Dropout
from briskbert.spec.model import ModelSpec
from briskbert.spec.relative import RelativeKind
from briskbert.spec.tensors import WORD_TABLE, Role

MASKED_SCORE = -10000.0  # softmax gives exactly 0 there, and FLOAT16 holds it


class OnnxOps:
    def __init__(self, builder: Builder, spec: ModelSpec, weights: Weights) -> None:
        self.b, self.spec, self.weights = builder, spec, weights
        self.rows_and_length = (0, 0)  # in a Reshape, 0 keeps a dimension
        self.tokens: tuple[int, ...] = (0, 0)  # an activation's dimensions before its last
        self._by_length: dict[object, Any] = {}  # nodes that follow from the length alone, which the layers share

    def encoder(self, training: bool = False) -> Encoder:
        names = {name: name for name, tensor in self.spec.tensors.items() if tensor.role is not Role.INT8_SCALE}
        return Encoder(self, self.spec, names, training)

    def encode(self, inputs: Inputs) -> str:
        encoder = self.encoder()
        with self.b.scope("Embedding"):
            x: str = encoder.embed(inputs)
        # The whole relative table is projected, which depends on no input, so a runtime does that once.
        rows = self.b.constant(np.arange(self.spec.relative.rows)[None], np.int64) if self.spec.relative else None
        for layer in range(self.spec.num_layers):
            with self.b.scope(f"Layer{layer}"):
                relative = encoder.relative_table(layer, rows) if rows else None
                x = encoder.feed_forward(encoder.attend(x, inputs, layer, None, relative), None, layer)
        finished: str = encoder.finish(x)
        return finished

    def stored(self, name: str) -> tuple[str, Tensor]:
        """A weight's name and layout in the graph, where a matrix is [in, out]."""
        tensor = self.weights[name]
        return name, tensor.T if self.spec.tensors[name].role is Role.MATRIX else tensor

    def weight(self, name: str) -> str:
        stored_name, tensor = self.stored(name)
        self.b.initializers[stored_name] = tensor.numpy().astype(self.b.dtype, copy=False)
        return stored_name

    def word_table(self, by_column: bool) -> str:
        table = self.weight(WORD_TABLE)
        return self.b.node("Transpose", table, perm=[1, 0]) if by_column else table

    def index(self, value: int) -> str:
        return self.b.constant(value, np.int64)

    def mask(self, attended: str) -> str:
        """What is added to the scores, from 1 where a key is attended and 0 elsewhere."""
        b = self.b
        return b.node("Mul", b.node("Sub", b.constant(1), b.cast(attended, b.dtype)), b.constant(MASKED_SCORE))

    def matmul(self, x: str, matrix: str, module: str) -> str:
        return self.b.node("MatMul", x, matrix)

    def product(self, x: str, weight: str) -> str:
        if weight == WORD_TABLE:
            return self.matmul(x, self.word_table(by_column=True), "decoder")
        return self.matmul(x, self.weight(weight), self.spec.tensors[weight].module)

    def add_bias(self, x: str, bias: str | None) -> str:
        return self.b.node("Add", x, self.weight(bias)) if bias else x

    def add_rows(self, x: str, tables: Sequence[str], indices: Sequence[str]) -> str:
        for table, index in zip(tables, indices, strict=True):
            x = self.b.node("Add", x, self.b.node("Gather", self.weight(table), index))
        return x

    def norm(self, x: str, gamma: str, beta: str, eps: float) -> str:
        return self.b.node("LayerNormalization", x, gamma, beta, epsilon=eps)

    def activation(self, x: str, activation: Activation) -> str:
        b, kind = self.b, activation.name

        def times(value: str, factor: float) -> str:
            return b.node("Mul", value, b.constant(factor))

        if kind == "Relu":
            return b.node("Relu", x)
        if kind == "LRelu":
            return b.node("Add", times(b.node("Relu", x), 1 - activation.leak), times(x, activation.leak))
        if kind in ("SGelu", "Silu"):
            return b.node("Mul", x, b.node("Sigmoid", x if kind == "Silu" else times(x, 1.702)))
        if kind == "GeluErf":
            gate = b.node("Erf", b.node("Div", x, b.constant(math.sqrt(2))))
        else:
            cubic = times(b.node("Pow", x, b.constant(3)), 0.044715)
            gate = b.node("Tanh", times(b.node("Add", x, cubic), math.sqrt(2 / math.pi)))
        return times(b.node("Mul", x, b.node("Add", gate, b.constant(1))), 0.5)

    # The operations that the encoder calls.

    def embed(self, tables: Sequence[str], indices: Sequence[str]) -> str:
        words = self.b.node("Gather", self.word_table(by_column=False), indices[0])
        return self.add_rows(words, tables[1:], indices[1:])

    def look_up(self, table: str, rows: str) -> str:
        return self.b.node("Gather", self.weight(table), rows)

    def positions_after_padding(self, ids: str, positions: str, padding_id: int) -> str:
        b, padding = self.b, self.index(padding_id)
        counted = b.cast(b.node("Not", b.node("Equal", ids, padding)), np.int64)
        return b.node("Add", b.node("Mul", b.node("CumSum", counted, self.index(1)), counted), padding)

    def linear(self, x: str, weight: str, bias: str | None = None) -> str:
        return self.add_bias(self.product(x, weight), bias)

    def columns(self, x: str, count: int) -> list[str]:
        """Each [rows, length]."""
        return [self.b.reshape(part, *self.rows_and_length) for part in self.b.split(x, count, len(self.tokens))]

    def pool(self, x: str, attended: str, poolings: Sequence[str]) -> str:
        """[batch, sequence, H] to [batch, H for each pooling]. Padding comes last in a row."""
        b, along = self.b, self.b.constant([1], np.int64)
        real = b.reshape(b.cast(attended, b.dtype), 0, 0, 1)
        places = b.node("Mul", b.node("CumSum", real, self.index(1)), real)  # from 1, and 0 for padding

        def total(rows: str) -> str:
            return b.node("ReduceSum", rows, along, keepdims=0)

        def pooled(pooling: str) -> str:
            if pooling == "cls":
                return b.node("Gather", x, self.index(0), axis=1)
            if pooling == "max":
                return b.node("ReduceMax", b.node("Add", x, self.mask(real)), axes=[1], keepdims=0)
            weights = places if pooling == "weightedmean" else real
            if pooling == "lasttoken":
                weights = b.cast(b.node("Equal", places, b.node("ReduceMax", places, axes=[1])), b.dtype)
            divisor = b.node("Sqrt", total(weights)) if pooling == "mean_sqrt_len_tokens" else total(weights)
            return b.node("Div", total(b.node("Mul", x, weights)), divisor)

        return b.node("Concat", *map(pooled, poolings), axis=1)

    def unit_length(self, x: str) -> str:
        b = self.b
        return b.node("Div", x, b.node("Max", b.node("ReduceL2", x, axes=[1]), b.constant(1e-12)))

    def tanh(self, x: str) -> str:
        return self.b.node("Tanh", x)

    def detach(self, x: str) -> str:
        return x

    def dropout(self, x: str, dropout: Dropout | None) -> str:
        return self.b.node("Dropout", x, ratio=float(dropout.rate)) if dropout and dropout.rate else x

    def bias_activation(self, x: str, bias: str | None, activation: Activation) -> str:
        return self.activation(self.add_bias(x, bias), activation)

    def activated_linear(self, x: str, bias: str, activation: Activation, weight: str) -> str:
        return self.linear(self.bias_activation(x, bias, activation), weight)

    def add_norm(self, x: str, residual: str | None, norm: Any) -> str:
        bias, dropout, gamma, beta, eps = norm  # This `Norm` holds the parameters' names.
        x = self.dropout(self.add_bias(x, bias), dropout)
        return self.stream_norm(self.b.node("Add", x, residual) if residual else x, gamma, beta, eps)

    def gated_activation(self, x: str, activation: Activation) -> str:
        first, second = self.b.split(x, 2, len(self.tokens))
        return self.b.node("Mul", self.activation(first, activation), second)

    def add_to_stream(self, stream: str, x: str) -> str:
        return self.b.node("Add", stream, x)

    def stream_norm(self, stream: str, gamma: str, beta: str | None, eps: float) -> str:
        scale = self.weight(gamma)
        shift = self.weight(beta) if beta else self.b.constant(np.zeros(self.spec.tensors[gamma].shape))
        return self.norm(stream, scale, shift, eps)

    def _length(self, x: str) -> str:
        return self.b.node("Gather", self.b.node("Shape", x), self.index(1))

    def _places(self, x: str) -> str:
        """[sequence] in floats: 0, 1, 2 and so on."""
        return self.b.cast(self.b.node("Range", self.index(0), self._length(x), self.index(1)), self.b.dtype)

    def rotary(self, qkv: str, mask: str, heads: int, theta: float) -> str:
        b, size = self.b, self.spec.head_size
        if ("angles", theta) not in self._by_length:
            angles = b.node("Mul", b.reshape(self._places(qkv), -1, 1, 1), b.constant(frequencies(theta, size).numpy()))
            self._by_length["angles", theta] = b.node("Cos", angles), b.node("Sin", angles)
        cosines, sines = self._by_length["angles", theta]  # each [sequence, 1, size / 2]

        def turned(part: str) -> str:
            low, high = b.split(b.reshape(part, 0, 0, heads, size), 2, 3)
            new_low = b.node("Sub", b.node("Mul", low, cosines), b.node("Mul", high, sines))
            new_high = b.node("Add", b.node("Mul", high, cosines), b.node("Mul", low, sines))
            return b.reshape(b.node("Concat", new_low, new_high, axis=3), 0, 0, -1)

        queries, keys, values = b.split(qkv, 3, 2)
        return b.node("Concat", turned(queries), turned(keys), values, axis=2)

    def _within_window(self, qkv: str, mask: str, window: int) -> str:
        b = self.b
        if ("mask", window) not in self._by_length:
            places = self._places(qkv)
            distances = b.node("Abs", b.node("Sub", b.reshape(places, -1, 1), places))
            near = b.node("LessOrEqual", distances, b.constant(window))
            self._by_length["mask", window] = b.node("Add", mask, self.mask(near))
        return str(self._by_length["mask", window])

    def _relative_rows(self, ahead: str) -> str:
        """The table's row for each key that is so far ahead of its query."""
        assert self.spec.relative
        b, rows = self.b, self.spec.relative.rows_by_distance(self.spec.max_positional_length)
        places = b.node(
            "Clip", b.node("Add", ahead, self.index(len(rows) // 2)), self.index(0), self.index(len(rows) - 1)
        )
        return b.node("Gather", b.constant(rows, np.int64), places)

    def _with_bias(self, qkv: str, mask: str, table: str) -> str:
        b = self.b
        if ("bias", mask) not in self._by_length:
            places = b.node("Range", self.index(0), self._length(qkv), self.index(1))
            rows = self._relative_rows(b.node("Sub", places, b.reshape(places, -1, 1)))
            bias = b.node("Gather", b.node("Transpose", table, perm=[0, 2, 1]), rows, axis=2)
            self._by_length["bias", mask] = b.node("Add", mask, bias)
        return str(self._by_length["bias", mask])

    def _relative_products(self, qkv: str, query: str, key: str, table: str) -> str:
        """Each token is multiplied with 2L distances. Read as rows of 2L - 1, the results then line up by the other."""
        b, heads = self.b, self.spec.attention_heads
        if "products" not in self._by_length:
            length, one = self._length(qkv), self.index(1)
            ahead = b.node("Range", b.node("Sub", one, length), b.node("Add", length, one), one)
            both = self._relative_rows(ahead), self._relative_rows(b.node("Neg", ahead))
            self._by_length["products"] = b.reshape(length, 1), *both
        length, for_queries, for_keys = self._by_length["products"]

        def ints(*values: int) -> str:
            return b.constant(values, np.int64)

        def products(tokens: str, part: str, rows: str) -> str:
            by_head = b.node("Transpose", b.reshape(part, 0, 0, heads, -1), perm=[0, 2, 1, 3])
            band = b.node("Transpose", b.node("Gather", by_head, rows, axis=2), perm=[0, 1, 3, 2])
            flat = b.reshape(b.node("MatMul", tokens, band), 0, 0, -1)
            flat = b.node("Slice", flat, b.node("Sub", length, ints(1)), ints(-1), ints(2))
            shifted = b.node("Reshape", flat, b.node("Concat", ints(0, 0), length, ints(-1), axis=0))
            return b.node("Slice", shifted, ints(0), length, ints(3))

        of_queries, of_keys, _ = b.split(table, 3, 2)
        by_key = products(b.node("Transpose", key, perm=[0, 1, 3, 2]), of_queries, for_keys)
        return b.node("Add", products(query, of_keys, for_queries), b.node("Transpose", by_key, perm=[0, 1, 3, 2]))

    def attention(self, qkv: str, settings: Attention, relative: str = "") -> str:
        """Here `sequences` is the padding's mask, and `relative` is the whole table [1, rows, columns]."""
        b, hidden = self.b, self.spec.hidden_size
        padding, heads, dropout, window, relative_kind = settings
        mask = str(padding) if window is None else self._within_window(qkv, str(padding), window)
        mask = self._with_bias(qkv, mask, relative) if relative_kind is RelativeKind.BIAS else mask
        orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
        query, key, value = (
            b.node("Transpose", b.reshape(part, *self.rows_and_length, heads, hidden // heads), perm=order)
            for part, order in zip(b.split(qkv, 3, len(self.tokens)), orders, strict=True)
        )
        scores = b.node("MatMul", query, key)
        if relative_kind is RelativeKind.PRODUCTS:
            scores = b.node("Add", scores, self._relative_products(qkv, query, key, relative))
        scores = b.node("Add", b.node("Mul", scores, b.constant(settings.scale(hidden // heads))), mask)
        context = b.node("MatMul", self.dropout(b.node("Softmax", scores, axis=3), dropout), value)
        return b.reshape(b.node("Transpose", context, perm=[0, 2, 1, 3]), *self.tokens, hidden)
