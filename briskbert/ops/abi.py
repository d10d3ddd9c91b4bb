"""The C interface of custom_ops.so: its structs, and each kernel's arguments."""

import ctypes
from ctypes import POINTER, c_double, c_int64, c_void_p
from typing import Any

from briskbert.ops import settings

INTERFACE_VERSION = 8

# A letter for each argument: i is an int64 or an enum, d a double, and p a pointer.
SIGNATURES = {
    "adam_step": "iiippppp",
    "add_column_sums": "iiipp",
    "add_norm": "iiiidppppppppp",
    "add_norm_backward": "iiiipppppppppp",
    "attention": "ippppp",
    "attention_backward": "ipppppp",
    "bias_activation": "iiiidppp",
    "bias_activation_backward": "iiiidppppp",
    "cross_entropy": "iiippp",
    "cross_entropy_backward": "iiidppp",
    "dropout": "iiippp",
    "embed": "iiiippp",
    "embed_backward": "iiippp",
    "engine_forward": "pp",
    "float_product": "iipppp",
    "gated_activation": "iiiidpp",
    "gated_activation_backward": "iiiidppp",
    "int8_input_gradient": "iipppp",
    "int8_product": "iippppp",
    "pack_weight": "ippp",
    "panel_width": "p",
    "rotary": "iiiidpppp",
    "round_activated_rows": "iiiidppppp",
    "round_rows": "iiippp",
    "sgd_step": "ipppp",
    "squared_norm": "ipp",
    "weight_gradient": "iiiiiipppp",
}
C_TYPES = {"i": c_int64, "d": c_double, "p": c_void_p}
STRUCTS: list[Any] = []  # whose sizes are compared with the library's on loading


def _struct(name: str, *groups: tuple[Any, str]) -> Any:
    """Each group is a type and the names of the fields that have it, as in a line of C."""
    fields = [(field, kind) for kind, names in groups for field in names.split()]
    STRUCTS.append(type(name, (ctypes.Structure,), {"_fields_": fields}))
    return STRUCTS[-1]


Dropout = _struct("Dropout", (c_void_p, "keys"), (c_int64, "site threshold"), (c_double, "scale"))
Attention = _struct(
    "Attention", (c_int64, "sequences heads head_size precision hardware_dot window"), (c_void_p, "offsets")
)
Packed = _struct("Packed", (c_int64, "depth columns precision hardware_dot"), (c_void_p, "panels offset_sums steps"))
AdamStep = _struct("AdamStep", (c_double, " ".join(settings.AdamStep._fields[:-1])), (c_int64, "key"))
SgdStep = _struct("SgdStep", (c_double, " ".join(settings.SgdStep._fields)))

# The engine's, in dense.h and engine.h.
Dense = _struct(
    "Dense",
    (c_int64, "inputs outputs precision hardware_dot gated rotates"),
    (c_void_p, "packed bias input_factors steps weight_sums"),
)
Norm = _struct("Norm", (c_void_p, "gamma beta"))
Layer = _struct(
    "Layer",
    (Dense, "qkv attention_out ff_in ff_out"),
    (Norm, "after_attention after_feed_forward"),
    (c_int64, "window"),
    (c_void_p, "angles"),
)
HeadStep = _struct("HeadStep", (Dense, "dense"), (c_int64, "activation"), (Norm, "norm"))
HeadOutput = _struct("HeadOutput", (c_int64, "rows step_count width unit_length"), (POINTER(HeadStep), "steps"))
Model = _struct(
    "Model",
    (c_int64, "hidden embedding_width widest heads layer_count output_count"),
    (c_int64, "word_rows longest segment_rows padding_id pre_norm attends_in_bf16 activation"),
    (c_double, "leak eps"),
    (c_void_p, "words word_steps positions segments"),
    (Norm, "embedding_norm"),
    (Dense, "projection"),
    (POINTER(Layer), "layers"),
    (POINTER(HeadOutput), "outputs"),
    (c_int64, "pooling_count"),
    (POINTER(c_int64), "poolings"),
)
Request = _struct(
    "Request",
    (c_int64, "sequences tokens masked_count threads"),
    (c_void_p, "ids segments offsets masked"),
    (POINTER(c_void_p), "results"),
    (c_int64, "fault culprit"),
)
