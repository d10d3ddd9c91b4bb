"""A model's config.json or bert_config.json, as transformers, Google, NVIDIA and we write it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError
from briskbert.base.hub import ModelFiles
from briskbert.base.text import read_json_object
from briskbert.checkpoint.checkpoint import Checkpoint, LoadedModel
from briskbert.checkpoint.heads import ACTIVATION_KEYS, VALUE_ACTIVATION, activation_keys
from briskbert.config.catalog import OPTIONS, Values, typed_values
from briskbert.data.tokenizer_classes import ROLES
from briskbert.families import FAMILIES
from briskbert.families.bert import BERT
from briskbert.spec.family import Family
from briskbert.spec.heads import REGRESSOR, RERANKING
from briskbert.spec.model import FIELDS, USUAL_LEAK
from briskbert.spec.tensors import POSITION_TABLE

FORMAT_VERSION = 1
BRISKBERT_KEY = "briskbert"
HELD_OUT = "held_out_digest"  # stored among the options: which rows --validation-split kept from training
ACTIVATION_NAMES = {  # we write the first
    "Gelu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "GeluErf": ("gelu", "gelu_python", "bias_gelu"),
    "SGelu": ("quick_gelu",),
    "LRelu": ("prelu", "leaky_relu"),
    "Relu": ("relu",),
    "Silu": ("silu", "swish"),
}
# A stranger's model may set no other option: some name files to write, or a script to run.
_STORED_OPTIONS = (
    *("task", "sequence_length", "text_columns", "label_column"),
    *("max_query_length", "max_answer_length", "doc_stride", "null_threshold", "split_seed"),
    *("label_threshold", "label_columns", "label_separator", "long_texts"),
    *("validation_split", "positive_label", "tag_level", "tag_scheme", "answer_threshold"),
)
_OF_WORDS_HEAD = ("no_cls_layer", "projection_bias")
_EXTRA_FIELDS = ("activation_type", "relu_leak", "attention_bias", *_OF_WORDS_HEAD, "quantization_aware")
# Of the files that a model came in, or of the head that it had then.
_STALE_KEYS = (
    *("dtype", "torch_dtype", "transformers_version", "_name_or_path", "auto_map", "quantization_config"),
    *("tokenizer_class", "id2label", "label2id", "num_labels", "_num_labels", "problem_type", *ACTIVATION_KEYS),
    *("custom_pipelines", "transformers_weights"),
    *("sliding_window", "hidden_size", "num_attention_heads", "num_hidden_layers"),  # second names for what we state
)
# Keys under which transformers runs another model than the tensors suggest, each with what it means and a remedy.
_REFUSED_KEYS = {
    "quantization_config": "its weights are quantised. Start from the model that it was made from",
    "pruned_heads": "some attention heads are pruned. Start from the model that it was made from",
    "per_layer_config": "its layers have settings of their own. Choose a model whose layers are alike",
    "configuration_files": "its settings depend on transformers' version. Save it again with transformers",
}
_ACTIVATION_FIELDS = ("activation_type", "head_activation")
_DROPOUTS = ("dropout_prob", "attn_dropout_prob")
# The other fields follow from shapes, or from options.
_STATED_FIELDS = ("num_layers", "attention_heads", "layer_norm_eps", "max_positional_length")
_SWITCHES = ("attention_bias", "projection_bias", "ff_bias", "norm_bias", "head_bias")


def with_files_beside(checkpoint: Checkpoint, folders: Sequence[Path], gelu: str) -> Checkpoint:
    """Complete a checkpoint from the first configuration and the first vocabulary in these folders."""
    places = [ModelFiles(folder) for folder in folders]
    configs = (path for files in places for name in ("bert_config.json", "config.json") if (path := files.first(name)))
    for path in configs:
        content = read_json_object(path)
        if "num_attention_heads" in content:  # a trainer's own settings may have the same file name
            settings, checkpoint.stored_options = parse_model_config(content, path, gelu)
            checkpoint.settings, checkpoint.stated = settings | checkpoint.settings, content
            break
    checkpoint.assumed = {"activation_type": gelu, "layer_norm_eps": 1e-12}
    for files in places:
        if not (checkpoint.tokenizer or checkpoint.other_tokenizer):
            checkpoint.find_tokenizer(files)
    return checkpoint


def parse_model_config(content: dict[str, Any], path: Path, gelu: str = "GeluErf") -> tuple[Values, Values]:
    """The fields of ModelSpec that shapes do not give, and the options stored with the model.

    `gelu` is what the file's writer means by that word: Google's is the tanh form.
    """
    family = _family(content, path)
    extension = content.get(BRISKBERT_KEY) or {}
    if not isinstance(extension, dict) or extension.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer briskbert. Upgrade to open it.")
    if not all(isinstance(extension.get(key, {}), dict) for key in ("model", "options")):
        raise InputError(f"{path}: its key {BRISKBERT_KEY} is damaged. Get a sound copy.")
    keys, extras = family.config_keys, _only(FIELDS, typed_values(extension.get("model", {}), str(path)))
    settings: Values = {"family": family, "layer_norm_eps": 1e-12} | family.usual
    settings |= family.read_config(content, str(path))
    settings |= {ours: bool(content[keys[ours]]) for ours in _SWITCHES if keys.get(ours) in content}
    for ours in _ACTIVATION_FIELDS:
        activation = content.get(keys.get(ours, ""), "gelu")
        if activation == "prelu" and "relu_leak" not in extras:  # ours has one slope, which it states
            raise InputError(f"{path}: its activation, PReLU, has learned slopes. Choose a GELU, ReLU or SiLU model.")
        if ours in keys and (keys[ours] in content or ours not in settings):
            settings |= _activation(ours, activation, gelu, path)
    for ours in _STATED_FIELDS:
        # For these two, BERT's name overrides a family's own.
        common = BERT.config_keys[ours] if ours in ("num_layers", "attention_heads") else None
        for key in keys.get(ours), common:
            if key and content.get(key) is not None:
                settings[ours] = OPTIONS[ours].convert(content[key], f"{path}, key {key}")
    if "padding_id" in keys:
        settings["padding_id"] = padding_id = content.get(keys["padding_id"], settings["padding_id"])
        if type(padding_id) is not int or padding_id < 0:
            raise InputError(f"{path}, key {keys['padding_id']}: {padding_id!r} is not a token's id. Get a sound copy.")
    settings |= extras | _labels(content.get("id2label"))
    options = dict(extension.get("options", {}))
    held_out = {HELD_OUT: str(options.pop(HELD_OUT))} if HELD_OUT in options else {}
    return settings, _only(_STORED_OPTIONS, typed_values(options, str(path))) | held_out


def stated_dropouts(checkpoint: Checkpoint) -> Values:
    """For a copy of the model. Training takes its rates from the options."""
    rates = {ours: checkpoint.stated.get(checkpoint.family.config_keys[ours]) for ours in _DROPOUTS}
    return {ours: rate for ours, rate in rates.items() if isinstance(rate, int | float) and 0 <= rate < 1}


def _family(content: dict[str, Any], path: Path) -> Family:
    kind = str(content.get("model_type", BERT.model_type))
    if kind not in FAMILIES:
        raise InputError(
            f"{path}: this is a {kind} model, which briskbert does not run. "
            f"Choose a checkpoint whose model_type is one of {', '.join(FAMILIES)}."
        )
    if key := next(filter(content.get, _REFUSED_KEYS), None):
        raise InputError(f"{path}, key {key}: {_REFUSED_KEYS[key]}.")
    reads_key = POSITION_TABLE in FAMILIES[kind].embeddings and "relative" not in FAMILIES[kind].usual
    is_relative = reads_key and content.get("position_embedding_type") not in (None, "absolute")
    if content.get("is_decoder") or content.get("is_causal") or is_relative:
        raise InputError(f"{path}: this is a decoder, or has relative positions. Choose a plain {kind} encoder.")
    return FAMILIES[kind]


def _only(keys: Collection[str], values: Values) -> Values:
    return {key: value for key, value in values.items() if key in keys}


def _activation(field: str, name: Any, gelu: str, path: Path) -> Values:
    for ours, theirs in ACTIVATION_NAMES.items():
        if name in theirs:
            leak = {"relu_leak": USUAL_LEAK} if name == "leaky_relu" else {}
            return {field: gelu if name == "gelu" else ours, **leak}
    raise InputError(
        f"{path}: the activation {name!r} is not one that briskbert has. Choose a GELU, ReLU or SiLU model."
    )


def _labels(by_id: Any) -> Values:
    if not isinstance(by_id, dict) or set(by_id) != set(map(str, range(len(by_id)))):
        return {}
    # transformers calls labels that were never named LABEL_0, LABEL_1 and so on.
    return {"labels": tuple(re.sub(r"^LABEL_(?=\d+$)", "", str(by_id[str(index)])) for index in range(len(by_id)))}


def published_config(model: LoadedModel) -> dict[str, Any]:
    """The config.json to write. It tells other programs what follows a single output, and a copy keeps its source's."""
    content, stored, source = config_json(model), model.stored_options, model.other_settings
    if model.spec.head != REGRESSOR:
        return content
    is_copy = bool(source) and "task" not in stored
    reranks = stored.get("task") == RERANKING
    if reranks or (is_copy and source.get("problem_type") != REGRESSOR.problem_type):
        del content["problem_type"]
    activation = stored.get(VALUE_ACTIVATION) if is_copy or reranks else "identity"
    return content | (activation_keys(activation) if activation else {})


def config_json(model: LoadedModel) -> dict[str, Any]:
    """With the other settings of the config.json that the model came with. A resumed run knows its teacher by this."""
    spec, family, tokenizer = model.spec, model.spec.family, model.tokenizer
    extras = [field for field in _EXTRA_FIELDS if spec.predicts_words or field not in _OF_WORDS_HEAD]
    content: dict[str, Any] = {"architectures": [family.class_prefix + spec.head.class_suffix]}
    content |= {"model_type": family.model_type, "tie_word_embeddings": True}
    ids = {role: tokenizer.special_ids.get(tokenizer.settings.get(role)) for role in ROLES} if tokenizer else {}
    if ids:
        content["pad_token_id"] = ids["pad_token"]
    content |= {theirs: getattr(spec, ours) for ours, theirs in family.config_keys.items()}
    content |= family.write_config(spec, ids)
    for key in (family.config_keys[ours] for ours in _ACTIVATION_FIELDS if ours in family.config_keys):
        is_leaky = content[key] == "LRelu" and not family.is_original
        content[key] = "leaky_relu" if is_leaky else ACTIVATION_NAMES[content[key]][0]
    content[BRISKBERT_KEY] = {
        "format_version": FORMAT_VERSION,
        "model": {field: getattr(spec, field) for field in extras},
        "options": {key: value for key, value in model.stored_options.items() if key != VALUE_ACTIVATION},
    }
    if spec.labels:
        content["id2label"] = dict(enumerate(spec.labels))
        content["label2id"] = {label: index for index, label in enumerate(spec.labels)}
    if spec.head.problem_type:
        content["problem_type"] = spec.head.problem_type
    others = {"initializer_range": 0.02} | model.other_settings
    return content | {key: value for key, value in others.items() if key not in (*content, *_STALE_KEYS)}
