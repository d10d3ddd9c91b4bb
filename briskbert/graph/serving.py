"""The graph for serving: any batch and length, with the names of transformers' inputs and outputs."""

import numpy as np

from briskbert.graph.builder import Builder
from briskbert.graph.ops import OnnxOps
from briskbert.model.encoder import Inputs
from briskbert.model.weights import Weights
from briskbert.spec.heads import EMBEDDER, Rows
from briskbert.spec.model import ModelSpec

_OPSET = 17


def serving_graph(spec: ModelSpec, weights: Weights, ops_type: type[OnnxOps] = OnnxOps) -> Builder:
    b = Builder(_OPSET)
    ops = ops_type(b, spec, weights)
    tokens: list[int | str] = ["batch", "sequence"]
    ids, attended = (b.input(name, np.int64, tokens) for name in ("input_ids", "attention_mask"))
    if spec.segment_types > 1 or spec.family.is_original:
        segments = b.input("token_type_ids", np.int64, tokens)
    else:  # the model's tokenizer gives none
        segments = ops.index(0) if spec.segment_types else ""
    length = b.node("Gather", b.node("Shape", ids), ops.index(1))
    positions = b.node("Range", ops.index(0), length, ops.index(1))
    x = ops.encode(Inputs(ids, segments, positions, ops.mask(b.reshape(attended, 0, 1, 1, -1))))
    if spec.head == EMBEDDER:  # as transformers gives it for the same folder
        b.output("last_hidden_state", x, [*tokens, spec.hidden_size])
    served_names = iter(spec.head.served_names)
    for output in spec.head.outputs:
        rows, shape = x, tokens  # masked words are predicted at every token, as in transformers
        if output.rows is Rows.FIRST:
            rows, shape = ops.pool(x, attended, spec.pooling), tokens[:1]
        for logits in ops.encoder().logits(output, rows).values():
            b.output(next(served_names), logits, shape if output.columns else [*shape, spec.width_of(output)])
    return b
