"""MPNet (Song et al., 2020): RoBERTa without segments, whose attention adds a bias for each pair's distance."""

import dataclasses

from briskbert.families.roberta import ROBERTA
from briskbert.spec.family import Settings, refuse_variants, without
from briskbert.spec.relative import BIAS_ROWS, RelativeKind, RelativePositions
from briskbert.spec.tensors import RELATIVE_TABLE, SEGMENT_TABLE


def _read_config(content: Settings, place: str) -> Settings:
    refuse_variants(content, place, {"relative_attention_num_buckets": (BIAS_ROWS,)})
    return {}


MPNET = dataclasses.replace(
    ROBERTA,
    model_type="mpnet",
    title="MPNet",
    class_prefix="MPNet",
    tokenizer_class="MPNetTokenizer",
    # Its positions pass over the id 1, whatever pad_token_id says.
    config_keys=without(ROBERTA.config_keys, "segment_types", "padding_id"),
    encoder_prefix="mpnet.",
    embeddings=without(ROBERTA.embeddings, SEGMENT_TABLE),
    in_layer=ROBERTA.in_layer
    | {
        "qkv": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        "attention_out": ("attention.attn.o",),
        "attention_norm": ("attention.LayerNorm",),
    },
    other_modules={RELATIVE_TABLE: "encoder.relative_attention_bias"},
    usual=ROBERTA.usual | {"segment_types": 0, "relative": RelativePositions(RelativeKind.BIAS)},
    read_config=_read_config,
)
