"""Describes a model to the engine, which packs it in custom_ops/packing.cpp."""

from ctypes import c_int64, pointer
from typing import Any

from briskbert.backends.engine import abi
from briskbert.base.native import Kernels, Operands
from briskbert.config.sections import ACTIVATIONS
from briskbert.spec.heads import POOLINGS, TANH, Dense, Output, Rows, TiedDecoder, UnitLength
from briskbert.spec.model import OF_EVERY_MODEL, ModelSpec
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

# The fields of ModelSpec that `describe` follows. The engine refuses a model in which any other differs from BERT's.
FOLLOWED = OF_EVERY_MODEL | {
    *("embedding", "embedding_size", "padding_id", "segment_types", "quantization_aware", "pre_norm", "gated"),
    *("ff_bias", "norm_bias", "local_layers", "local_attention", "global_theta", "local_theta", "relative"),
    *("head_activation", "head_bias", "classifier_pooling"),
    "drops_attention_output",  # which matters only in training
}
_HEAD_ACTIVATIONS = {None: -1, TANH: -2} | {name: number for number, name in enumerate(ACTIVATIONS)}


def dense_kernel(dtype: str, kernels: Kernels) -> Any:
    return kernels.quickest(Operands[dtype], *[Operands.GROUPED_INT8] * (dtype == "INT8"))


def _attention_kernel(spec: ModelSpec, dtype: str, kernels: Kernels) -> Any:
    """The narrow types attend in 16 bits where that is quicker. Quantisation-aware training imitates fp32."""
    narrow = [Operands.BFLOAT16] if kernels.has_instruction(Operands.BFLOAT16) else [Operands.INT16] * (dtype == "INT8")
    return kernels.quickest(Operands.FLOAT, *(() if dtype == "FLOAT" or spec.quantization_aware else narrow))


def describe(spec: ModelSpec, addresses: dict[str, int], dtype: str, kernels: Kernels) -> Any:
    """Builds the engine's `Model`. `addresses` has the fp32 data of each of the spec's tensors."""
    float_kernel, kernel = pointer(dense_kernel("FLOAT", kernels)), pointer(dense_kernel(dtype, kernels))

    def norm(module: str | None) -> Any:
        return abi.Norm(addresses[f"{module}.weight"], addresses.get(f"{module}.bias")) if module else abi.Norm()

    def float_dense(weight: str, bias: str | None) -> Any:
        outputs, inputs = spec.tensors[weight].shape
        return abi.Dense(inputs, outputs, float_kernel, weights=addresses[weight], bias=addresses.get(bias or ""))

    def encoder_dense(module: str, gated: bool = False) -> Any:
        dense = float_dense(f"{module}.weight", f"{module}.bias")
        dense.kernel, dense.rotates = kernel, spec.rotates_for_int8
        dense.gated, dense.outputs = gated, dense.outputs // 2 if gated else dense.outputs
        dense.balance, dense.clip = (addresses.get(f"{module}.{scale}") for scale in SCALES)
        return dense

    def layer(index: int) -> Any:
        name, window = f"layers.{index}", spec.window(index)
        following = f"layers.{index + 1}.attention_norm" if index + 1 < spec.num_layers else FINAL_NORM
        norms = (f"{name}.ff_norm", following) if spec.pre_norm else (f"{name}.attention_norm", f"{name}.ff_norm")
        return abi.Layer(
            encoder_dense(f"{name}.qkv"),
            encoder_dense(f"{name}.attention_out"),
            encoder_dense(f"{name}.ff_in", spec.gated),
            encoder_dense(f"{name}.ff_out"),
            *map(norm, norms),
            window=-1 if window is None else window,
            theta=spec.theta(index) or 0,
        )

    def head_output(output: Output) -> Any:
        layers = []
        for step in spec.steps(output):
            if isinstance(step, Dense):
                dense = float_dense(f"{step.name}.weight", f"{step.name}.bias")
                layers.append(abi.HeadLayer(dense, _HEAD_ACTIVATIONS[step.activation], norm(step.norm)))
            elif isinstance(step, TiedDecoder):
                layers.append(abi.HeadLayer(float_dense(WORD_TABLE, step.bias), _HEAD_ACTIVATIONS[None]))
        shape = list(Rows).index(output.rows), len(layers), spec.width_of(output), UnitLength() in spec.steps(output)
        return abi.HeadOutput(*shape, (abi.HeadLayer * len(layers))(*layers))

    outputs = spec.head.outputs
    poolings = [POOLINGS.index(pooling) for pooling in spec.pooling if spec.pools]
    widths = [step.outputs for output in outputs for step in spec.steps(output)[:-1] if isinstance(step, Dense)]
    projects = spec.embedding_width != spec.hidden_size
    buckets = spec.relative.rows_by_distance(spec.max_positional_length).tolist() if spec.relative else []
    return abi.Model(
        hidden=spec.hidden_size,
        embedding_width=spec.embedding_width,
        widest=max(spec.hidden_size * len(spec.pooling), spec.embedding_width, *widths),
        heads=spec.attention_heads,
        layer_count=spec.num_layers,
        output_count=len(outputs),
        word_rows=spec.vocab_length,
        position_rows=spec.position_rows,
        segment_rows=max(1, spec.segment_types),
        longest=spec.max_positional_length,
        padding_id=spec.first_position - 1,
        pre_norm=spec.pre_norm,
        quantizes_words=dtype == "INT8" and spec.rounds_word_table,
        activation=ACTIVATIONS.index(spec.activation_type),
        leak=spec.relu_leak,
        eps=spec.layer_norm_eps,
        attention=pointer(_attention_kernel(spec, dtype, kernels)),
        words=addresses[WORD_TABLE],
        positions=addresses.get(POSITION_TABLE),
        segments=addresses.get(SEGMENT_TABLE),
        embedding_norm=norm("embeddings.norm"),
        projection=float_dense(f"{PROJECTION}.weight", f"{PROJECTION}.bias") if projects else abi.Dense(),
        layers=(abi.Layer * spec.num_layers)(*map(layer, range(spec.num_layers))),
        outputs=(abi.HeadOutput * len(outputs))(*map(head_output, outputs)),
        pooling_count=len(poolings),
        poolings=(c_int64 * len(poolings))(*poolings),
        relative_kind=spec.relative_kind or 0,
        relative_rows=spec.relative.rows if spec.relative else 0,
        reach=len(buckets) // 2,
        buckets=(c_int64 * len(buckets))(*buckets),
        relative_table=addresses.get(RELATIVE_TABLE),
        relative_norm=norm(RELATIVE_NORM if spec.relative_kind is RelativeKind.PRODUCTS else None),
    )
