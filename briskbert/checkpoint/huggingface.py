"""Hugging Face folders and hub models, which are also our own format."""

import dataclasses
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.files import write_json
from briskbert.base.hub import ModelFiles
from briskbert.base.text import read_json_object
from briskbert.checkpoint import sentence_folder
from briskbert.checkpoint.checkpoint import Checkpoint, LoadedModel
from briskbert.checkpoint.heads import head_of
from briskbert.checkpoint.model_config import parse_model_config, published_config
from briskbert.checkpoint.names import from_transformers, to_transformers
from briskbert.checkpoint.tensor_files import load_safetensors, load_tensors, save_safetensors
from briskbert.data.examples import Arrays
from briskbert.spec.heads import EMBEDDER
from briskbert.spec.model import ModelSpec
from briskbert.spec.tensors import SCALES, Role

log = logging.getLogger(__name__)

WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILE = "adapter_config.json"
_SCALES_FILE = "int8_scales.safetensors"  # apart, as transformers has no place for them
MODEL_FILES = (
    "config.json",
    "model.safetensors",
    _SCALES_FILE,
    "vocab.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    *sentence_folder.FILES,
)


def read(files: ModelFiles, weights_file: Path | None = None) -> Checkpoint:
    config_file = files.first("config.json", "bert_config.json")  # first, as it settles the commit of a hub model
    if weights_file is None and files.first(ADAPTER_FILE):
        raise InputError(
            f"{files}: it has a PEFT adapter ({ADAPTER_FILE}), which briskbert does not apply. Merge it into the "
            "weights with peft's merge_and_unload, and save the model in a new folder."
        )
    stated = read_json_object(config_file) if config_file else {}
    settings, stored = parse_model_config(stated, config_file) if config_file else ({}, {})
    if code := stated.get("auto_map") or stated.get("custom_pipelines"):
        log.warning(
            f"{files} names code of its own ({some_of(list(code) if isinstance(code, dict) else [code], 3)} in "
            "auto_map or custom_pipelines), which is never run. It is taken as the stock model, as transformers takes "
            "it without trust_remote_code."
        )
    named = [str(stated["transformers_weights"])] if stated.get("transformers_weights") else WEIGHT_FILES
    path = weights_file or files.first(*named)
    if path is None:
        raise InputError(f"{files}: holds no {' or '.join(named[::2])}. Choose one with PyTorch weights.")
    tensors: Arrays = {}
    for shard in _shards(files, path):
        tensors |= load_tensors(shard)
    if settings.get("quantization_aware") and (scales := files.first(_SCALES_FILE)):
        tensors |= load_safetensors(scales)
    translate = partial(_translate, files)
    checkpoint = Checkpoint(str(weights_file or files), "Hugging Face", tensors, translate, settings, stated=stated)
    checkpoint.stored_options, checkpoint.assumed = stored, {"activation_type": "GeluErf"}
    checkpoint.is_local = files.is_local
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


def _translate(files: ModelFiles, tensors: Arrays, checkpoint: Checkpoint) -> Arrays:
    scales = {name: tensor for name, tensor in tensors.items() if name.startswith("layers.") and name.endswith(SCALES)}
    weights = from_transformers({name: t for name, t in tensors.items() if name not in scales}, checkpoint) | scales
    weights |= sentence_folder.read(files, checkpoint, head_of(weights, checkpoint.stated))
    return {name: tensor for name, tensor in weights.items() if not _only_for_transformers(name, checkpoint.settings)}


def _only_for_transformers(name: str, settings: dict[str, Any]) -> bool:
    """The zero biases that `write` adds to a model without them."""
    if name.endswith(("qkv.bias", "attention_out.bias")):
        return not settings["attention_bias"]
    return name == "mlm.bias" and not settings.get("projection_bias", True)


def write(folder: Path, model: LoadedModel) -> None:
    spec, tokenizer = model.spec, model.tokenizer
    weights = {name: np.ascontiguousarray(array) for name, array in model.weights.items()}
    folder.mkdir(parents=True, exist_ok=True)
    tensors = to_transformers(spec.family, _zero_biases(spec) | weights) | _leak_slopes(spec)
    save_safetensors(tensors, folder / "model.safetensors")
    if spec.quantization_aware:
        scales = {name: weights[name] for name, tensor in spec.tensors.items() if tensor.role is Role.INT8_SCALE}
        save_safetensors(scales, folder / _SCALES_FILE)
    # transformers then cuts a text where training did.
    trained_length = model.stored_options.get("sequence_length") or (tokenizer and tokenizer.longest)
    longest = min(trained_length or spec.max_positional_length, spec.max_positional_length)
    if tokenizer is not None:
        long_texts = model.stored_options.get("long_texts")
        tokenizer.cropped(spec.vocab_length).save(folder, longest, long_texts, spec.segment_types > 0)
    if spec.head == EMBEDDER:
        sentence_folder.write(folder, spec, weights, longest)
    write_json(folder / "config.json", published_config(model))


def _zero_biases(spec: ModelSpec) -> Arrays:
    """transformers' models have their family's biases, unless their config.json has a switch for it."""
    switches = [key for key in ("attention_bias", "projection_bias") if key not in spec.family.config_keys]
    unstated: dict[str, Any] = {key: spec.family.may_have(key) for key in switches}
    whole = dataclasses.replace(spec, **unstated)
    return {
        name: np.zeros(tensor.shape, np.float32) for name, tensor in whole.tensors.items() if name not in spec.tensors
    }


def _leak_slopes(spec: ModelSpec) -> Arrays:
    """transformers' leaky_relu has a fixed slope, but its PReLU takes any."""
    if spec.activation_type != "LRelu" or not spec.family.is_original:
        return {}
    names = [f"bert.encoder.layer.{layer}.intermediate.intermediate_act_fn.weight" for layer in range(spec.num_layers)]
    if spec.predicts_words and not spec.no_cls_layer:
        names.append("cls.predictions.transform.transform_act_fn.weight")
    return {name: np.array([spec.relu_leak], np.float32) for name in names}
