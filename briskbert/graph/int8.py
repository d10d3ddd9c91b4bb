"""The encoder's products in int8, with the engine's arithmetic: see `ops.quantization`."""

import numpy as np

from briskbert.checkpoint.legacy.popart_names import popart_name
from briskbert.graph.layers import Layers
from briskbert.model.weights import in_encoder, rounded_weight
from briskbert.ops.quantization import INPUT_LEVELS, SMALLEST_STEP


class Int8Layers(Layers):
    def product(self, x: str, module: str) -> str:
        if not in_encoder(module):
            return super().product(x, module)
        b, name = self.b, popart_name(f"{module}.weight")
        integers, steps, factors = (part.numpy() for part in rounded_weight(self.weights, module))
        b.initializers[name] = integers.T.astype(np.int8)
        x = b.node("Mul", x, b.constant(factors))
        low = b.node("Min", b.node("ReduceMin", x, axes=[2]), b.constant(0))
        high = b.node("Max", b.node("ReduceMax", x, axes=[2]), b.constant(0))
        step = b.node(
            "Max", b.node("Div", b.node("Sub", high, low), b.constant(INPUT_LEVELS)), b.constant(SMALLEST_STEP)
        )
        levels = b.node(
            "QuantizeLinear", b.node("Div", b.node("Sub", x, low), step), b.constant(1), b.constant(0, np.uint8)
        )
        sums = b.cast(b.node("MatMulInteger", levels, name), np.float32)
        unscaled = b.node("Add", b.node("Mul", sums, step), b.node("Mul", low, b.constant(integers.sum(1))))
        return b.node("Mul", unscaled, b.constant(steps))
