"""Every tensor of a model, with its shape and its role."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING

from briskbert.spec.heads import Dense, Output, TiedDecoder
from briskbert.spec.relative import RelativeKind

if TYPE_CHECKING:
    from briskbert.spec.model import ModelSpec

WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE = "embeddings.word", "embeddings.position", "embeddings.segment"
RELATIVE_TABLE, RELATIVE_NORM = "relative.table", "relative.norm"  # which every layer reads: see relative.py
TABLES = WORD_TABLE, POSITION_TABLE, SEGMENT_TABLE, RELATIVE_TABLE
PROJECTION = "embeddings.projection"  # from narrow embeddings to the encoder's width
FINAL_NORM = "final_norm"  # of a pre-norm encoder
SCALES = ("balance", "clip")  # of a matrix that trains for int8: see ops/quantization.py


class Role(Enum):
    TABLE = "table"  # [rows, width]
    MATRIX = "matrix"  # [outputs, inputs]
    BIAS = "bias"
    NORM_WEIGHT = "norm weight"
    NORM_BIAS = "norm bias"
    INT8_SCALE = "int8 scale"


class Block(Enum):
    EMBEDDINGS = "embeddings"
    RELATIVE = "relative positions"
    ATTENTION = "attention"
    FEED_FORWARD = "feed-forward"
    FINAL_NORM = "final norm"
    HEAD = "head"
    DECODER = "decoder"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    role: Role
    block: Block
    module: str  # such as layers.3.qkv
    layer: int | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def in_encoder(self) -> bool:
        return self.block not in (Block.HEAD, Block.DECODER)

    @property
    def part(self) -> str:
        """The name that messages give its group: `embeddings`, `layers`, `pooler`, `mlm` and so on."""
        return self.module.partition(".")[0]


def _dense(
    module: str, inputs: int, outputs: int, block: Block, layer: int | None = None, bias: bool = True
) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{module}.weight", (outputs, inputs), Role.MATRIX, block, module, layer)
    if bias:
        yield TensorSpec(f"{module}.bias", (outputs,), Role.BIAS, block, module, layer)


def _norm(spec: "ModelSpec", module: str, width: int, block: Block, layer: int | None = None) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{module}.weight", (width,), Role.NORM_WEIGHT, block, module, layer)
    if spec.norm_bias:
        yield TensorSpec(f"{module}.bias", (width,), Role.NORM_BIAS, block, module, layer)


def _embeddings(spec: "ModelSpec") -> Iterator[TensorSpec]:
    width = spec.embedding_width
    tables = {WORD_TABLE: spec.vocab_length, POSITION_TABLE: spec.position_rows, SEGMENT_TABLE: spec.segment_types}
    for name, rows in tables.items():
        if rows:
            yield TensorSpec(name, (rows, width), Role.TABLE, Block.EMBEDDINGS, name)
    yield from _norm(spec, "embeddings.norm", width, Block.EMBEDDINGS)
    if width != spec.hidden_size:
        yield from _dense(PROJECTION, width, spec.hidden_size, Block.EMBEDDINGS)


def _relative(spec: "ModelSpec") -> Iterator[TensorSpec]:
    if spec.relative:
        has_products = spec.relative.kind is RelativeKind.PRODUCTS
        shape = spec.relative.rows, spec.hidden_size if has_products else spec.attention_heads
        yield TensorSpec(RELATIVE_TABLE, shape, Role.TABLE, Block.RELATIVE, RELATIVE_TABLE)
        yield from _norm(spec, RELATIVE_NORM, spec.hidden_size, Block.RELATIVE) if has_products else ()


def _layer(spec: "ModelSpec", layer: int) -> Iterator[TensorSpec]:
    hidden, inner = spec.hidden_size, 2 * spec.ff_size if spec.gated else spec.ff_size

    def dense(part: str, inputs: int, outputs: int, block: Block, bias: bool) -> Iterator[TensorSpec]:
        module = f"layers.{layer}.{part}"
        yield from _dense(module, inputs, outputs, block, layer, bias)
        if spec.quantization_aware:
            for scale, size in zip(SCALES, (inputs, outputs), strict=True):
                yield TensorSpec(f"{module}.{scale}", (size,), Role.INT8_SCALE, block, module, layer)

    def norm(part: str, block: Block) -> Iterator[TensorSpec]:
        return _norm(spec, f"layers.{layer}.{part}", hidden, block, layer)

    if spec.pre_norm and layer:  # the first reads the embeddings' norm
        yield from norm("attention_norm", Block.ATTENTION)
    yield from dense("qkv", hidden, 3 * hidden, Block.ATTENTION, spec.attention_bias)
    yield from dense("attention_out", hidden, hidden, Block.ATTENTION, spec.attention_bias)
    yield from norm("ff_norm", Block.FEED_FORWARD) if spec.pre_norm else norm("attention_norm", Block.ATTENTION)
    yield from dense("ff_in", hidden, inner, Block.FEED_FORWARD, spec.ff_bias)
    yield from dense("ff_out", spec.ff_size, hidden, Block.FEED_FORWARD, spec.ff_bias)
    if not spec.pre_norm:
        yield from norm("ff_norm", Block.FEED_FORWARD)


def _head(spec: "ModelSpec", output: Output) -> Iterator[TensorSpec]:
    width = spec.width_read(output)
    for step in spec.steps(output):
        if isinstance(step, Dense):
            yield from _dense(step.name, width, step.outputs, Block.HEAD, bias=step.bias)
            width = step.outputs
            if step.norm:
                yield from _norm(spec, step.norm, width, Block.HEAD)
        elif isinstance(step, TiedDecoder) and step.bias:
            yield TensorSpec(step.bias, (spec.vocab_length,), Role.BIAS, Block.DECODER, step.bias)


def tensors_of(spec: "ModelSpec") -> Iterator[TensorSpec]:
    """In the order of their use."""
    yield from _embeddings(spec)
    yield from _relative(spec)
    for layer in range(spec.num_layers):
        yield from _layer(spec, layer)
    if spec.pre_norm:
        yield from _norm(spec, FINAL_NORM, spec.hidden_size, Block.FINAL_NORM)
    for output in spec.head.outputs:
        yield from _head(spec, output)
