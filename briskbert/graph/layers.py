"""BERT's layers as ONNX nodes. Activations are [rows x length, H] with fixed shapes, else [batch, sequence, H]."""

import math

import numpy as np

from briskbert.checkpoint.legacy.popart_names import popart_name, swap_layout
from briskbert.config.bert_config import BertConfig, Head
from briskbert.graph.builder import Builder
from briskbert.model.weights import POSITION_TABLE, WORD_TABLE, Weights

MASKED_SCORE = -10000.0  # softmax gives exactly 0 there, and FLOAT16 holds it


class Layers:
    def __init__(self, builder: Builder, config: BertConfig, weights: Weights, shape: tuple[int, int] | None) -> None:
        self.b, self.config, self.weights, self.shape = builder, config, weights, shape
        self.words_by_column = config.predicts_words and shape is not None

    def weight(self, name: str) -> str:
        array = swap_layout(name, self.weights[name], self.words_by_column).numpy()
        self.b.initializers[popart_name(name)] = array.astype(self.b.dtype, copy=False)
        return popart_name(name)

    def matmul(self, x: str, matrix: str, module: str) -> str:
        return self.b.node("MatMul", x, matrix)

    def product(self, x: str, module: str) -> str:
        return self.matmul(x, self.weight(f"{module}.weight"), module)

    def dense(self, x: str, module: str) -> str:
        y = self.product(x, module)
        return self.b.node("Add", y, self.weight(f"{module}.bias")) if f"{module}.bias" in self.weights else y

    def dropout(self, x: str, rate: float) -> str:
        """Only a training graph has any."""
        return x

    def norm(self, x: str, module: str) -> str:
        b, eps = self.b, self.config.layer_norm_eps
        gamma, beta = self.weight(f"{module}.weight"), self.weight(f"{module}.bias")
        if b.opset >= 17:
            return b.node("LayerNormalization", x, gamma, beta, epsilon=eps)
        centred = b.node("Sub", x, b.node("ReduceMean", x, axes=[1]))
        variance = b.node("ReduceMean", b.node("Mul", centred, centred), axes=[1])
        unit = b.node("Div", centred, b.node("Sqrt", b.node("Add", variance, b.constant(eps))))
        return b.node("Add", b.node("Mul", unit, gamma), beta)

    def activation(self, x: str) -> str:
        b, kind = self.b, self.config.activation_type

        def times(value: str, factor: float) -> str:
            return b.node("Mul", value, b.constant(factor))

        if kind == "Relu":
            return b.node("Relu", x)
        if kind == "LRelu":
            return b.node("Add", times(b.node("Relu", x), 1 - self.config.relu_leak), times(x, self.config.relu_leak))
        if kind == "SGelu":
            return b.node("Mul", x, b.node("Sigmoid", times(x, 1.702)))
        if kind == "GeluErf":
            gate = b.node("Erf", b.node("Div", x, b.constant(math.sqrt(2))))
        else:
            cubic = times(b.node("Pow", x, b.constant(3)), 0.044715)
            gate = b.node("Tanh", times(b.node("Add", x, cubic), math.sqrt(2 / math.pi)))
        return times(b.node("Mul", x, b.node("Add", gate, b.constant(1))), 0.5)

    def look_up_words(self, ids: str) -> str:
        table = self.weight(WORD_TABLE)
        return self.b.node(
            "Gather", self.b.node("Transpose", table, perm=[1, 0]) if self.words_by_column else table, ids
        )

    def add_positions(self, words: str, positions: str) -> str:
        return self.b.node("Add", words, self.b.node("Gather", self.weight(POSITION_TABLE), positions))

    def embeddings(self, words_and_positions: str, segments: str) -> str:
        x = self.b.node("Add", words_and_positions, self.b.node("Gather", self.weight("embeddings.segment"), segments))
        return self.dropout(self.norm(x, "embeddings.norm"), self.config.dropout_prob)

    def mask(self, attended: str) -> str:
        """What is added to the scores, from 1 where a key is attended and 0 elsewhere."""
        b = self.b
        return b.node("Mul", b.node("Sub", b.constant(1), b.cast(attended, b.dtype)), b.constant(MASKED_SCORE))

    def mask_by_sequence(self, sequence_ids: str) -> str:
        """[rows, 1, length, length]: a token attends to those that have its sequence's number."""
        assert self.shape is not None
        rows, length = self.shape
        queries, keys = (
            self.b.reshape(sequence_ids, rows, 1, length, 1),
            self.b.reshape(sequence_ids, rows, 1, 1, length),
        )
        return self.mask(self.b.node("Equal", queries, keys))

    def attention(self, x: str, mask: str, index: int) -> str:
        b, config, name = self.b, self.config, f"layers.{index}"
        size = config.hidden_size // config.attention_heads
        rows, length = self.shape or (0, 0)  # in a Reshape, 0 keeps a dimension
        parts = b.split(self.dense(x, f"{name}.qkv"), 3, axis=1 if self.shape else 2)
        query, key, value = (
            b.node("Transpose", b.reshape(part, rows, length, config.attention_heads, size), perm=order)
            for part, order in zip(parts, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        scores = b.node("Add", b.node("Mul", b.node("MatMul", query, key), b.constant(size**-0.5)), mask)
        context = b.node("MatMul", self.dropout(b.node("Softmax", scores, axis=3), config.attn_dropout_prob), value)
        tokens = [rows * length] if self.shape else [0, 0]
        context = b.reshape(b.node("Transpose", context, perm=[0, 2, 1, 3]), *tokens, config.hidden_size)
        attended = self.dropout(self.dense(context, f"{name}.attention_out"), config.dropout_prob)
        return self.norm(b.node("Add", attended, x), f"{name}.attention_norm")

    def feed_forward(self, x: str, index: int) -> str:
        b, config, name = self.b, self.config, f"layers.{index}"
        fed = self.dense(self.activation(self.dense(x, f"{name}.ff_in")), f"{name}.ff_out")
        return self.norm(b.node("Add", self.dropout(fed, config.dropout_prob), x), f"{name}.ff_norm")

    def encoder(self, ids: str, positions: str, segments: str, mask: str) -> str:
        with self.b.scope("Embedding"):
            x = self.embeddings(self.add_positions(self.look_up_words(ids), positions), segments)
        for index in range(self.config.num_layers):
            with self.b.scope(f"Layer{index}"):
                x = self.feed_forward(self.attention(x, mask, index), index)
        return x

    def transform_words(self, x: str) -> str:
        return x if self.config.no_cls_layer else self.norm(self.activation(self.dense(x, "mlm.transform")), "mlm.norm")

    def decode_words(self, x: str) -> str:
        b, table = self.b, self.weight(WORD_TABLE)
        logits = self.matmul(x, table if self.words_by_column else b.node("Transpose", table, perm=[1, 0]), "decoder")
        return b.node("Add", logits, self.weight("mlm.bias")) if self.config.projection_bias else logits

    def classify(self, first_tokens: str) -> str:
        """Next-sentence or label logits."""
        pooled = self.b.node("Tanh", self.dense(first_tokens, "pooler"))
        if self.config.head == Head.PRETRAINING:
            return self.dense(pooled, "nsp")
        return self.dense(self.dropout(pooled, self.config.dropout_prob), "classifier")

    def span(self, x: str) -> list[str]:
        """Start and end logits, each [rows, length]."""
        parts = self.b.split(self.dense(x, "span"), 2, axis=1 if self.shape else 2)
        return [self.b.reshape(part, *(self.shape or (0, 0))) for part in parts]

    def index(self, value: int) -> str:
        return self.b.constant(value, np.int64)
