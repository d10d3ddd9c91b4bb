"""The C interface of custom_ops.so: its structs, and each kernel's arguments."""

from ctypes import POINTER, c_double, c_int64, c_void_p

from briskbert.base.native import MicroKernel, struct
from briskbert.ops import settings

# A letter for each argument: i is an int64 or an enum, d a double, and p a pointer.
SIGNATURES = {
    "adam_step": "ipiippppp",
    "add_column_sums": "iiipp",
    "add_norm": "iiiidppppppppp",
    "add_norm_backward": "iiiipppppppppp",
    "attention": "ipipppp",
    "attention_backward": "ipipppppp",
    "bias_activation": "iiiidppp",
    "bias_activation_backward": "iiiidppppp",
    "cross_entropy": "iiippp",
    "cross_entropy_backward": "iiidppp",
    "decay_rows": "ppipdp",
    "dropout": "iiippp",
    "embed": "iiiippp",
    "embed_backward": "iiippp",
    "float_product": "iipppp",
    "gated_activation": "iiiidpp",
    "gated_activation_backward": "iiiidppp",
    "int8_input_gradient": "iipppp",
    "int8_product": "iippppp",
    "pack_weight": "ippp",
    "rotary": "iiiidpppp",
    "round_activated_rows": "iiiidippppp",
    "round_rows": "iiiippp",
    "sgd_step": "ipppp",
    "squared_norm": "ippp",
    "weight_gradient": "ipiiipppp",
}

Dropout = struct("Dropout", (c_void_p, "keys"), (c_int64, "site threshold"), (c_double, "scale"))
Attention = struct(
    "Attention",
    (c_int64, "sequences heads head_size"),
    (POINTER(MicroKernel), "kernel"),
    (c_int64, "window"),
    (c_void_p, "offsets"),
    (c_int64, "relative_kind reach"),
    (c_void_p, "relative"),
)
Packed = struct(
    "Packed", (c_int64, "depth columns"), (POINTER(MicroKernel), "kernel"), (c_void_p, "panels offset_sums scales")
)
TableRows = struct("TableRows", (c_int64, "count width"), (c_void_p, "indices"))
AdamStep = struct("AdamStep", (c_double, " ".join(settings.AdamStep._fields[:-1])), (c_int64, "key"))
SgdStep = struct("SgdStep", (c_double, " ".join(settings.SgdStep._fields)))
STRUCTS = Dropout, Attention, Packed, TableRows, AdamStep, SgdStep
