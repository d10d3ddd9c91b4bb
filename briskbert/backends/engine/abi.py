"""The C interface of libengine.so. The fields are explained in custom_ops/dense.h and custom_ops/engine.h."""

from ctypes import POINTER, c_double, c_int64, c_void_p

from briskbert.base.native import MicroKernel, struct

SIGNATURES = {"engine_arena_bytes": "pp", "engine_pack": "ppii", "engine_forward": "pp"}

Dense = struct(
    "Dense",
    (c_int64, "inputs outputs"),
    (POINTER(MicroKernel), "kernel"),
    (c_int64, "gated rotates"),
    (c_void_p, "weights bias balance clip smoothing scales weight_sums"),
)
Norm = struct("Norm", (c_void_p, "gamma beta"))
Layer = struct(
    "Layer",
    (Dense, "qkv attention_out ff_in ff_out"),
    (Norm, "after_attention after_feed_forward"),
    (c_int64, "window"),
    (c_double, "theta"),
    (c_void_p, "angles relative"),
)
HeadLayer = struct("HeadLayer", (Dense, "dense"), (c_int64, "activation"), (Norm, "norm"))
HeadOutput = struct("HeadOutput", (c_int64, "rows layer_count width unit_length"), (POINTER(HeadLayer), "layers"))
Model = struct(
    "Model",
    (c_int64, "hidden embedding_width widest heads layer_count output_count"),
    (c_int64, "word_rows position_rows segment_rows longest padding_id"),
    (c_int64, "pre_norm quantizes_words activation"),
    (c_double, "leak eps"),
    (POINTER(MicroKernel), "attention"),
    (c_void_p, "words word_scales positions segments"),
    (Norm, "embedding_norm"),
    (Dense, "projection"),
    (POINTER(Layer), "layers"),
    (POINTER(HeadOutput), "outputs"),
    (c_int64, "pooling_count"),
    (POINTER(c_int64), "poolings"),
    (c_int64, "relative_kind relative_rows reach"),
    (POINTER(c_int64), "buckets"),
    (c_void_p, "relative_table"),
    (Norm, "relative_norm"),
)
Request = struct(
    "Request",
    (c_int64, "sequences tokens masked_count cores threads groups parts"),
    (c_void_p, "ids segments offsets masked"),
    (POINTER(c_void_p), "results"),
    (c_int64, "fault culprit"),
)
STRUCTS = Dense, Norm, Layer, HeadLayer, HeadOutput, Model, Request
