"""Hugging Face folders and hub models, which are also our own format."""

import logging
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from briskbert.base.errors import InputError, first_line
from briskbert.base.files import write_json
from briskbert.base.hub import ModelFiles
from briskbert.base.json_text import read_json_object
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.model_config import ACTIVATION_NAMES, BRISKBERT_KEY, FORMAT_VERSION, parse_model_config
from briskbert.checkpoint.names import from_transformers, to_transformers
from briskbert.checkpoint.torch_files import load_torch_file, state_dict_in
from briskbert.config.bert_config import BertConfig, Head
from briskbert.data.tokenizer import Tokenizer
from briskbert.model.weights import Weights, is_int8_scale

log = logging.getLogger(__name__)

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_SCALES_FILE = "int8_scales.safetensors"  # apart, as transformers has no place for them
MODEL_FILES = ("config.json", "model.safetensors", _SCALES_FILE, "vocab.txt", "tokenizer.json", "tokenizer_config.json")
_CLASSES = {
    Head.PRETRAINING: "BertForPreTraining",
    Head.MASKED_LM: "BertForMaskedLM",
    Head.SPAN: "BertForQuestionAnswering",
    Head.CLASSIFIER: "BertForSequenceClassification",
    Head.REGRESSOR: "BertForSequenceClassification",
    Head.NONE: "BertModel",
}
_TRAINING_KEYS = ("hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range")
_STALE_KEYS = (
    "dtype",
    "torch_dtype",
    "transformers_version",
    "_name_or_path",
    "auto_map",
    "quantization_config",
    "tokenizer_class",
)
_EXTRA_FIELDS = (
    "activation_type",
    "relu_leak",
    "attention_bias",
    "no_cls_layer",
    "projection_bias",
    "quantization_aware",
)


def load_safetensors(path: Path) -> Weights:
    try:
        return safetensors.torch.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: damaged or cut short ({first_line(error)}). Copy or download it again.") from None


def save_safetensors(tensors: Weights, path: Path) -> None:
    try:
        safetensors.torch.save_file(tensors, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:  # how the library reports a full disk
        raise OSError(f"{path}: {first_line(error)}") from None
    path.chmod(path.parent.stat().st_mode & 0o666)  # the library's temporary file is private to its owner


def read(files: ModelFiles, weights_file: Path | None = None) -> Checkpoint:
    config_file = files.first("config.json", "bert_config.json")
    stated = read_json_object(config_file) if config_file else {}
    settings, stored = parse_model_config(stated, config_file) if config_file else ({}, {})
    path = weights_file or files.first(*WEIGHT_FILES)
    if path is None:
        raise InputError(f"{files}: holds no model.safetensors or pytorch_model.bin. Choose one with PyTorch weights.")
    tensors: Weights = {}
    for shard in _shards(files, path):
        tensors |= (
            load_safetensors(shard) if shard.suffix == ".safetensors" else state_dict_in(load_torch_file(shard), shard)
        )
    if settings.get("quantization_aware") and (scales := files.first(_SCALES_FILE)):
        tensors |= load_safetensors(scales)
    checkpoint = Checkpoint(str(weights_file or files), "Hugging Face", tensors, _translate, settings, stated=stated)
    checkpoint.stored_options, checkpoint.assumed = stored, {"activation_type": "GeluErf"}
    checkpoint.find_tokenizer(files)
    return checkpoint


def _shards(files: ModelFiles, path: Path) -> list[Path]:
    if not path.name.endswith(".index.json"):
        return [path]
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{path}: it has no weight_map. Copy or download it again.")
    shards = {name: files.first(name) for name in sorted({str(name) for name in weight_map.values()})}
    for name, shard in shards.items():
        if shard is None:
            raise InputError(f"{files}: the shard {name} is missing. Copy or download the whole model.")
    return [shard for shard in shards.values() if shard]


def _translate(tensors: Weights, checkpoint: Checkpoint) -> Weights:
    scales = {name: tensor for name, tensor in tensors.items() if name.startswith("layers.") and is_int8_scale(name)}
    weights = from_transformers({name: t for name, t in tensors.items() if name not in scales}, checkpoint) | scales
    return {name: tensor for name, tensor in weights.items() if not _only_for_transformers(name, checkpoint.settings)}


def _only_for_transformers(name: str, settings: dict[str, Any]) -> bool:
    """The zero biases that `write` adds to a model without them."""
    if name.endswith(("qkv.bias", "attention_out.bias")):
        return not settings["attention_bias"]
    return name == "mlm.bias" and not settings.get("projection_bias", True)


def write(
    folder: Path,
    config: BertConfig,
    weights: Weights,
    tokenizer: Tokenizer | None,
    stored: dict[str, Any],
    source_config: dict[str, Any] | None = None,
) -> None:
    """`source_config` is the config.json of a model that is only being copied, whose other settings are kept."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = to_transformers(_zero_biases(config) | weights) | _leak_slopes(config)
    save_safetensors(tensors, folder / "model.safetensors")
    if config.quantization_aware:
        save_safetensors({name: t for name, t in weights.items() if is_int8_scale(name)}, folder / _SCALES_FILE)
    content, source_config = config_json(config, stored), source_config or {}
    if tokenizer is not None:
        content["pad_token_id"] = tokenizer.special_ids.get(tokenizer.settings.get("pad_token"))
        # transformers then cuts a text where training did.
        longest = stored.get("sequence_length") or (source_config and tokenizer.longest) or config.max_positional_length
        tokenizer.cropped(config.vocab_length).save(folder, min(longest, config.max_positional_length))
    kept = {key: value for key, value in source_config.items() if key in _TRAINING_KEYS or key not in content}
    write_json(folder / "config.json", content | {key: kept[key] for key in kept if key not in _STALE_KEYS})


def _zero_biases(config: BertConfig) -> Weights:
    sizes = {"mlm.bias": config.vocab_length} if config.predicts_words else {}
    for layer in range(config.num_layers):
        sizes |= {
            f"layers.{layer}.qkv.bias": 3 * config.hidden_size,
            f"layers.{layer}.attention_out.bias": config.hidden_size,
        }
    return {name: torch.zeros(size) for name, size in sizes.items()}


def _leak_slopes(config: BertConfig) -> Weights:
    """transformers' leaky_relu has a fixed slope, but its PReLU takes any."""
    if config.activation_type != "LRelu":
        return {}
    names = [
        f"bert.encoder.layer.{layer}.intermediate.intermediate_act_fn.weight" for layer in range(config.num_layers)
    ]
    if config.predicts_words and not config.no_cls_layer:
        names.append("cls.predictions.transform.transform_act_fn.weight")
    return {name: torch.tensor([config.relu_leak]) for name in names}


def config_json(config: BertConfig, stored: dict[str, Any]) -> dict[str, Any]:
    extra_fields = [
        field for field in _EXTRA_FIELDS if config.predicts_words or field not in ("no_cls_layer", "projection_bias")
    ]
    content: dict[str, Any] = {
        "architectures": [_CLASSES[config.head]],
        "model_type": "bert",
        "vocab_size": config.vocab_length,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.ff_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.attention_heads,
        "max_position_embeddings": config.max_positional_length,
        "type_vocab_size": config.segment_types,
        "hidden_act": ACTIVATION_NAMES[config.activation_type][0],
        "layer_norm_eps": config.layer_norm_eps,
        "hidden_dropout_prob": config.dropout_prob,
        "attention_probs_dropout_prob": config.attn_dropout_prob,
        "initializer_range": 0.02,
        "tie_word_embeddings": True,
        BRISKBERT_KEY: {
            "format_version": FORMAT_VERSION,
            "model": {f: getattr(config, f) for f in extra_fields},
            "options": stored,
        },
    }
    if config.labels:
        content |= {
            "id2label": dict(enumerate(config.labels)),
            "label2id": {label: index for index, label in enumerate(config.labels)},
            "problem_type": "regression" if config.head == Head.REGRESSOR else "single_label_classification",
        }
    return content
