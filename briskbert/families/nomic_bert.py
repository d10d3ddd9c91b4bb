"""NomicBERT (Nussbaum et al., 2024): BERT with rotary positions, a gated feed-forward, and no biases in its layers.

Nomic's own files have GPT-2's keys, which its code and TEI read. transformers reads BERT's, so both kinds are written.
"""

import dataclasses

from briskbert.families.bert import BERT
from briskbert.spec.family import Settings, positive_number, refuse_variants, rotary_theta, without
from briskbert.spec.heads import NEXT_SENTENCE
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import POSITION_TABLE

_THETA, _LONGEST = 1000.0, 2048
_ACTIVATIONS = {"swiglu": "Silu", "geglu": "GeluErf"}
_OFF = (
    *("prenorm", "use_rms_norm", "parallel_block", "causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"),
    *("rotary_emb_interleaved", "rotary_emb_scale_base", "rotary_scaling_factor", "moe_every_n_layers"),
)


def _read_config(content: Settings, place: str) -> Settings:
    def number(key: str, usual: float, whole: bool = True) -> float:
        return positive_number(content.get(key) or usual, key, place, whole)

    heads, width = number("num_attention_heads", number("n_head", 12)), number("hidden_size", number("n_embd", 768))
    followed: Settings = {
        "rotary_emb_fraction": (1,),
        "scale_attn_weights": (True,),
        "head_dim": (None, width // heads),
        "num_heads_kv": (None, heads),
    }
    followed |= {} if "hidden_act" in content else {"activation_function": tuple(_ACTIVATIONS)}
    refuse_variants(content, place, dict.fromkeys(_OFF, (False, None)) | followed)
    usual_theta = number("rope_theta", number("rotary_emb_base", _THETA, False), False)
    return {
        "attention_heads": heads,
        "activation_type": _ACTIVATIONS.get(str(content.get("activation_function")), "Silu"),
        "layer_norm_eps": number("layer_norm_epsilon", 1e-12, False),
        # Nothing but these limits the length, and the embedding models are meant for the greater one.
        "max_positional_length": max(number("max_position_embeddings", _LONGEST), number("n_positions", 1)),
        "global_theta": rotary_theta(content.get("rope_parameters"), content, usual_theta, "rope_theta", place),
    }


def _write_config(spec: ModelSpec, ids: dict[str, int | None]) -> Settings:
    gates = {ours: theirs for theirs, ours in _ACTIVATIONS.items()}
    return {
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.global_theta},
        "head_dim": spec.head_size,
        "n_embd": spec.hidden_size,
        "n_head": spec.attention_heads,
        "n_inner": spec.ff_size,
        "max_position_embeddings": spec.max_positional_length,
        "n_positions": spec.max_positional_length,
        "n_layer": spec.num_layers,
        "layer_norm_epsilon": spec.layer_norm_eps,
        "rotary_emb_base": spec.global_theta,
        "activation_function": gates.get(spec.activation_type),
    }


NOMIC_BERT = dataclasses.replace(
    BERT,
    model_type="nomic_bert",
    title="NomicBERT",
    class_prefix="NomicBert",
    config_keys=without(BERT.config_keys, "position_rows"),
    encoder_prefix="nomic_bert.",
    older_prefix="bert.",
    embeddings=without(BERT.embeddings, POSITION_TABLE) | {"embeddings.norm": "emb_ln"},
    layers="encoder.layers.",
    in_layer={
        "qkv": ("attn.Wqkv",),
        "attention_out": ("attn.out_proj",),
        "attention_norm": ("norm1",),
        "ff_in": ("mlp.fc12", "mlp.fc11"),  # The activation is applied to the second of Nomic's two.
        "ff_out": ("mlp.fc2",),
        "ff_norm": ("norm2",),
    },
    in_heads=without(BERT.in_heads, "nsp")
    | {"pooler": "nomic_bert.pooler.dense", "mlm.norm": "cls.predictions.transform.layer_norm"},
    lacks=(NEXT_SENTENCE,),
    usual={"gated": True, "attention_bias": False, "ff_bias": False, **_read_config({}, "")},
    option_defaults={"dropout_prob": 0.0},
    read_config=_read_config,
    write_config=_write_config,
)
