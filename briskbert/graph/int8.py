"""The encoder's products in int8, with the engine's arithmetic: see `ops.quantization`."""

import numpy as np

from briskbert.graph.ops import OnnxOps
from briskbert.model.weights import rounded_weight
from briskbert.ops.quantization import INPUT_LEVELS, SMALLEST_STEP


class Int8Ops(OnnxOps):
    def product(self, x: str, weight: str) -> str:
        b, tensor = self.b, self.spec.tensors[weight]
        if tensor.layer is None:
            return super().product(x, weight)
        integers, steps, factors = (part.numpy() for part in rounded_weight(self.weights, tensor.module))
        b.initializers[weight] = integers.T.astype(np.int8)
        x = b.node("Mul", x, b.constant(factors))
        low = b.node("Min", b.node("ReduceMin", x, axes=[2]), b.constant(0))
        high = b.node("Max", b.node("ReduceMax", x, axes=[2]), b.constant(0))
        step = b.node(
            "Max", b.node("Div", b.node("Sub", high, low), b.constant(INPUT_LEVELS)), b.constant(SMALLEST_STEP)
        )
        levels = b.node(
            "QuantizeLinear", b.node("Div", b.node("Sub", x, low), step), b.constant(1), b.constant(0, np.uint8)
        )
        sums = b.cast(b.node("MatMulInteger", levels, weight), np.float32)
        unscaled = b.node("Add", b.node("Mul", sums, step), b.node("Mul", low, b.constant(integers.sum(1))))
        return b.node("Mul", unscaled, b.constant(steps))
