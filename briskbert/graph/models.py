"""Whole graphs: the fixed-shape one of `model.onnx`, and the one for serving."""

import numpy as np

from briskbert.config.bert_config import BertConfig, Head
from briskbert.graph.builder import Builder
from briskbert.graph.layers import Layers
from briskbert.model.weights import Weights

POPART_OPSET, SERVING_OPSET = 11, 17


def fixed_graph(config: BertConfig, weights: Weights, rows: int, length: int, mask_slots: int) -> Builder:
    """Within PopART's rules: opset 11, static shapes, int32 inputs. docs/formats.md lists the inputs."""
    b = Builder(POPART_OPSET)
    layers = Layers(b, config, weights, (rows, length))
    ids, positions, segments, sequence_ids = (
        b.input(name, np.int32, [rows * length]) for name in ("indices", "positions", "segments", "sequence_ids")
    )
    x = layers.encoder(ids, positions, segments, layers.mask_by_sequence(sequence_ids))
    if config.predicts_words:
        masked = b.node("Gather", x, b.input("masked_slots", np.int32, [rows * mask_slots]))
        b.output("mlm", layers.decode_words(layers.transform_words(masked)), [rows * mask_slots, config.vocab_length])
    if config.pools:
        logits = layers.classify(b.node("Gather", x, b.input("first_slots", np.int32, [rows])))
        b.output("nsp" if config.predicts_words else "label", logits, [rows, len(config.labels) or 2])
    if config.head == Head.SPAN:
        for name, logits in zip(("start", "end"), layers.span(x), strict=True):
            b.output(name, logits, [rows, length])
    if config.head == Head.NONE:
        b.output("hidden", x, [rows * length, config.hidden_size])
    return b


def serving_graph(config: BertConfig, weights: Weights, layers_type: type[Layers] = Layers) -> Builder:
    """Any batch and length, with the names of transformers' inputs and outputs."""
    b = Builder(SERVING_OPSET)
    layers = layers_type(b, config, weights, None)
    tokens: list[int | str] = ["batch", "sequence"]
    ids, attended, segments = (
        b.input(name, np.int64, tokens) for name in ("input_ids", "attention_mask", "token_type_ids")
    )
    length = b.node("Gather", b.node("Shape", ids), layers.index(1))
    positions = b.node("Range", layers.index(0), length, layers.index(1))
    x = layers.encoder(ids, positions, segments, layers.mask(b.reshape(attended, 0, 1, 1, -1)))
    if config.predicts_words:
        name = "prediction_logits" if config.pools else "logits"
        b.output(name, layers.decode_words(layers.transform_words(x)), [*tokens, config.vocab_length])
    if config.pools:
        name = "seq_relationship_logits" if config.predicts_words else "logits"
        b.output(
            name, layers.classify(b.node("Gather", x, layers.index(0), axis=1)), ["batch", len(config.labels) or 2]
        )
    if config.head == Head.SPAN:
        for name, logits in zip(("start_logits", "end_logits"), layers.span(x), strict=True):
            b.output(name, logits, tokens)
    if config.head == Head.NONE:
        b.output("last_hidden_state", x, [*tokens, config.hidden_size])
    return b
