"""The graph for serving: any batch and length, with the names of transformers' inputs and outputs."""

from collections.abc import Sequence

import numpy as np

from briskbert.graph.builder import Builder
from briskbert.graph.ops import OnnxOps
from briskbert.model.encoder import Inputs
from briskbert.model.weights import Weights, rounded_weight
from briskbert.ops.quantization import GROUP, INPUT_LEVELS, SMALLEST_SCALE, hadamard, round_table
from briskbert.spec.heads import EMBEDDER, Rows
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import WORD_TABLE

_OPSET = 17


class Int8Ops(OnnxOps):
    """The encoder's products in int8, with the engine's arithmetic: see `ops.quantization`."""

    def embed(self, tables: Sequence[str], indices: Sequence[str]) -> str:
        if not self.spec.rounds_word_table:
            return super().embed(tables, indices)
        b, (integers, steps), steps_name = self.b, round_table(self.weights[WORD_TABLE]), f"{WORD_TABLE}.steps"
        b.initializers |= {WORD_TABLE: integers.numpy().astype(np.int8), steps_name: steps.numpy()}
        rows = b.cast(b.node("Gather", WORD_TABLE, indices[0]), np.float32)
        return self.add_rows(b.node("Mul", rows, b.node("Gather", steps_name, indices[0])), tables[1:], indices[1:])

    def product(self, x: str, weight: str) -> str:
        b, tensor = self.b, self.spec.tensors[weight]
        if tensor.layer is None:
            return super().product(x, weight)
        integers, steps, factors = (part.numpy() for part in rounded_weight(self.spec, self.weights, tensor.module))
        b.initializers[weight] = integers.T.astype(np.int8)
        x = b.node("Mul", x, b.constant(factors))
        x = self._rotated(x, len(factors)) if self.spec.rotates_for_int8 and len(factors) >= GROUP else x
        low = b.node("Min", b.node("ReduceMin", x, axes=[2]), b.constant(0))
        high = b.node("Max", b.node("ReduceMax", x, axes=[2]), b.constant(0))
        step = b.node("Div", b.node("Sub", high, low), b.constant(INPUT_LEVELS))
        step = b.node("Max", step, b.constant(SMALLEST_SCALE))
        scaled = b.node("Div", b.node("Sub", x, low), step)
        levels = b.node("QuantizeLinear", scaled, b.constant(1), b.constant(0, np.uint8))
        sums = b.cast(b.node("MatMulInteger", levels, weight), np.float32)
        unscaled = b.node("Add", b.node("Mul", sums, step), b.node("Mul", low, b.constant(integers.sum(1))))
        return b.node("Mul", unscaled, b.constant(steps))

    def _rotated(self, x: str, width: int) -> str:
        b, rest = self.b, list[str]()
        if width % GROUP:
            x, *rest = b.nodes("Split", [x, b.constant([width - width % GROUP, width % GROUP], np.int64)], 2, axis=2)
        groups = b.node("MatMul", b.reshape(x, 0, 0, -1, GROUP), b.constant(hadamard().numpy() / GROUP**0.5))
        return b.node("Concat", b.reshape(groups, 0, 0, -1), *rest, axis=2)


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
    b.prune()
    return b
