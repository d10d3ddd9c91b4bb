"""DeBERTa-v2 and v3 (He et al., 2021 and 2023): BERT's layers, whose attention alone knows the positions.

Both, and mDeBERTa, have the type `deberta-v2`. The type `deberta` is the first version, which is another model.
"""

import dataclasses

from briskbert.base.errors import InputError
from briskbert.families.bert import BERT
from briskbert.spec.family import Settings, positive_number, refuse_variants, without
from briskbert.spec.heads import LABEL, NEXT_SENTENCE, Dense, Drop, Steps
from briskbert.spec.model import ModelSpec
from briskbert.spec.relative import RelativeKind, RelativePositions
from briskbert.spec.tensors import POSITION_TABLE, RELATIVE_NORM, RELATIVE_TABLE, SEGMENT_TABLE

# Every published v3 model has these. The second of each pair is what transformers takes if the key is missing.
_SWITCHES = {
    "relative_attention": (True, False),
    "share_att_key": (True, False),
    "position_biased_input": (False, True),
    "norm_rel_ebd": ("layer_norm", "none"),
    "pos_att_type": (["c2p", "p2c"], None),
    "type_vocab_size": (0, 0),
}
_USUAL = RelativePositions(RelativeKind.PRODUCTS, 256, 512)


def _label_steps(spec: ModelSpec) -> Steps:
    pooler = Dense("pooler", spec.hidden_size, spec.head_activation)
    return pooler, Drop(spec.dropout_prob), Dense("classifier", len(spec.labels))


def _read_config(content: Settings, place: str) -> Settings:
    stated = {key: missing for key, (_, missing) in _SWITCHES.items()} | content
    terms = stated["pos_att_type"]
    if isinstance(terms := terms.lower().split("|") if isinstance(terms, str) else terms, list):
        stated["pos_att_type"] = sorted(str(term).strip() for term in terms)
    width = positive_number(stated.get("hidden_size", 1536), "hidden_size", place)
    heads = positive_number(stated.get("num_attention_heads", 24), "num_attention_heads", place)
    sizes = {"conv_kernel_size": (0,), "embedding_size": (width,), "attention_head_size": (width // heads,)}
    refuse_variants(stated, place, {key: (ours,) for key, (ours, _) in _SWITCHES.items()} | sizes)

    def number(key: str, otherwise: int) -> int:
        return otherwise if stated.get(key, 0) in (0, -1) else int(positive_number(stated[key], key, place))

    distance = number("max_relative_positions", number("max_position_embeddings", _USUAL.distance))
    buckets = number("position_buckets", 0)
    if buckets == 1 or (buckets and distance - 1 in (0, buckets // 2)):  # Its logarithms would divide by zero.
        raise InputError(f"{place}, key position_buckets: {buckets} do not fit {distance} positions. Get a sound copy.")
    return {"relative": RelativePositions(RelativeKind.PRODUCTS, buckets, distance)}


def _write_config(spec: ModelSpec, ids: dict[str, int | None]) -> Settings:
    """The buckets' distance is stated, so that it stays when the model is trained on longer texts."""
    relative = spec.relative or _USUAL
    return {key: ours for key, (ours, _) in _SWITCHES.items()} | {
        "position_buckets": relative.buckets or -1,
        "max_relative_positions": relative.distance,
        "pooler_hidden_size": spec.hidden_size,
        "legacy": True,  # which gives the head for masked words BERT's names
    }


DEBERTA_V2 = dataclasses.replace(
    BERT,
    model_type="deberta-v2",
    title="DeBERTa",
    class_prefix="DebertaV2",
    tokenizer_class="DebertaV2Tokenizer",
    config_keys=without(BERT.config_keys, "position_rows", "segment_types")
    | {"max_positional_length": "max_position_embeddings", "head_activation": "pooler_hidden_act"},
    encoder_prefix="deberta.",
    embeddings=without(BERT.embeddings, POSITION_TABLE, SEGMENT_TABLE),
    in_layer=BERT.in_layer | {"qkv": tuple(f"attention.self.{part}_proj" for part in ("query", "key", "value"))},
    other_modules={RELATIVE_TABLE: "encoder.rel_embeddings", RELATIVE_NORM: "encoder.LayerNorm"},
    # Microsoft's files keep a position table, and what remains of sharing the word table with a generator.
    unread=("embeddings.position_embeddings.", "embeddings.word_embeddings._weight"),
    in_heads=without(BERT.in_heads, "nsp") | {"pooler": "pooler.dense"},
    steps={LABEL.name: _label_steps},
    lacks=(NEXT_SENTENCE,),
    usual={"relative": _USUAL, "segment_types": 0, "layer_norm_eps": 1e-7, "max_positional_length": 512},
    read_config=_read_config,
    write_config=_write_config,
)
