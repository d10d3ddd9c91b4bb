"""ModernBERT (Warner et al., 2024): pre-norm, rotary positions, a gated feed-forward, and mostly local attention."""

import math

from briskbert.base.errors import InputError
from briskbert.spec.family import USUAL_STD, Family, Settings, positive_number, rotary_theta
from briskbert.spec.heads import LABEL, NEXT_SENTENCE, START_AND_END, TAGS, WORDS, Dense, Drop, Steps, TiedDecoder
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import FINAL_NORM, Role, TensorSpec

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_THETAS = {_GLOBAL: ("global_rope_theta", 160_000.0), _LOCAL: ("local_rope_theta", 10_000.0)}
_GLOBAL_EVERY, _BASE_WIDTH = 3, 768


def _transform(spec: ModelSpec) -> Dense:
    """Every head starts with it, so fine-tuning goes on from the pretrained one."""
    return Dense("head.dense", spec.hidden_size, spec.head_activation, norm="head.norm", bias=spec.head_bias)


def _word_steps(spec: ModelSpec) -> Steps:
    return _transform(spec), TiedDecoder("mlm.bias" if spec.projection_bias else None)


def _label_steps(spec: ModelSpec) -> Steps:
    return _transform(spec), Drop(spec.dropout_prob), Dense("classifier", len(spec.labels))


def _span_steps(spec: ModelSpec) -> Steps:
    return _transform(spec), Drop(spec.dropout_prob), Dense("span", 2)


def _tag_steps(spec: ModelSpec) -> Steps:
    return _transform(spec), Drop(spec.dropout_prob), Dense("tagger", len(spec.labels))


def _initial_std(tensor: TensorSpec, spec: ModelSpec) -> float:
    """The base model's values. A narrower model's matrices start larger, so that their outputs have the same size."""
    if tensor.role is Role.TABLE:
        return USUAL_STD
    std = USUAL_STD * math.sqrt(_BASE_WIDTH / spec.hidden_size)
    adds_to_stream = tensor.module.endswith(("attention_out", "ff_out"))
    return std / math.sqrt(2 * spec.num_layers) if adds_to_stream else std


def _theta(content: Settings, kind: str, place: str) -> float:
    """In release 4 of transformers, a local theta of null meant the global one."""
    (key, usual), parameters = _THETAS[kind], content.get("rope_parameters")
    stated = content.get(key, usual)
    stated = _theta(content, _GLOBAL, place) if stated is None and kind == _LOCAL else stated
    return rotary_theta(
        parameters.get(kind) if isinstance(parameters, dict) else parameters, content, stated, key, place
    )


def _local_layers(content: Settings, place: str) -> tuple[bool, ...]:
    kinds = content.get("layer_types")
    if kinds is None:
        every = positive_number(
            content.get("global_attn_every_n_layers", _GLOBAL_EVERY), "global_attn_every_n_layers", place
        )
        return tuple(layer > 0 for layer in range(min(every, 1000)))
    if not isinstance(kinds, list) or not kinds or any(kind not in (_GLOBAL, _LOCAL) for kind in kinds):
        raise InputError(f"{place}, key layer_types: each must be {_GLOBAL} or {_LOCAL}. Get a sound copy.")
    return tuple(kind == _LOCAL for kind in kinds)


def _read_config(content: Settings, place: str) -> Settings:
    pooling = content.get("classifier_pooling", "cls")
    if pooling not in ("cls", "mean"):
        raise InputError(f"{place}, key classifier_pooling: {pooling!r} is neither cls nor mean. Get a sound copy.")
    window = positive_number(content.get("local_attention", 128), "local_attention", place)
    if content.get("sliding_window") is not None:  # which is half the window, and overrides it
        window = 2 * positive_number(content["sliding_window"], "sliding_window", place)
    return {
        "local_layers": _local_layers(content, place),
        "local_attention": window,
        "global_theta": _theta(content, _GLOBAL, place),
        "local_theta": _theta(content, _LOCAL, place),
        "classifier_pooling": pooling,
    }


def _write_config(spec: ModelSpec, ids: dict[str, int | None]) -> Settings:
    """For releases 4 and 5 of transformers. Both would take the base model's ids for any that is left out."""
    local = [spec.is_local(layer) for layer in range(spec.num_layers)]
    every = [*local[1:], False].index(False) + 1
    thetas = {_GLOBAL: spec.global_theta, _LOCAL: spec.local_theta}
    roles = {"pad": "pad_token", "cls": "cls_token", "bos": "cls_token", "sep": "sep_token", "eos": "sep_token"}
    return {
        "layer_types": [_LOCAL if is_local else _GLOBAL for is_local in local],
        "rope_parameters": {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()},
        "global_attn_every_n_layers": every,
        **{_THETAS[kind][0]: theta for kind, theta in thetas.items()},
        **{f"{name}_token_id": ids.get(role) for name, role in roles.items()},
    }


MODERNBERT = Family(
    model_type="modernbert",
    title="ModernBERT",
    class_prefix="ModernBert",
    tokenizer_class="PreTrainedTokenizerFast",
    config_keys={
        "vocab_length": "vocab_size",
        "hidden_size": "hidden_size",
        "ff_size": "intermediate_size",
        "num_layers": "num_hidden_layers",
        "attention_heads": "num_attention_heads",
        "max_positional_length": "max_position_embeddings",
        "activation_type": "hidden_activation",
        "head_activation": "classifier_activation",
        "layer_norm_eps": "norm_eps",
        "dropout_prob": "mlp_dropout",
        "attn_dropout_prob": "attention_dropout",
        "attention_bias": "attention_bias",
        "ff_bias": "mlp_bias",
        "norm_bias": "norm_bias",
        "head_bias": "classifier_bias",
        "projection_bias": "decoder_bias",
        "local_attention": "local_attention",
        "classifier_pooling": "classifier_pooling",
    },
    encoder_prefix="model.",
    embeddings={"embeddings.word": "embeddings.tok_embeddings", "embeddings.norm": "embeddings.norm"},
    layers="layers.",
    in_layer={
        "attention_norm": ("attn_norm",),
        "qkv": ("attn.Wqkv",),
        "attention_out": ("attn.Wo",),
        "ff_norm": ("mlp_norm",),
        "ff_in": ("mlp.Wi",),
        "ff_out": ("mlp.Wo",),
    },
    other_modules={FINAL_NORM: "final_norm"},
    in_heads={
        "head.dense": "head.dense",
        "head.norm": "head.norm",
        "mlm": "decoder",
        "classifier": "classifier",
        "span": "classifier",
        "tagger": "classifier",
    },
    decoder="decoder",
    steps={WORDS.name: _word_steps, LABEL.name: _label_steps, START_AND_END.name: _span_steps, TAGS.name: _tag_steps},
    lacks=(NEXT_SENTENCE,),
    usual={
        "pre_norm": True,
        "gated": True,
        "segment_types": 0,
        "max_positional_length": 8192,
        "layer_norm_eps": 1e-5,
        "activation_type": "GeluErf",
        "attention_bias": False,
        "ff_bias": False,
        "norm_bias": False,
        "head_bias": False,
        **_read_config({"classifier_pooling": "mean"}, ""),
    },
    option_defaults={"num_layers": 22, "dropout_prob": 0.0},
    initial_std=_initial_std,
    read_config=_read_config,
    write_config=_write_config,
)
