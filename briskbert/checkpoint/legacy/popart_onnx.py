"""ONNX files with PopART's tensor names: those of 2020 and 2022 in every layout, and our own."""

import json
import logging
import math
import os
import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from briskbert.base.errors import InputError, first_line
from briskbert.base.files import atomic
from briskbert.base.hub import ModelFiles
from briskbert.base.json_text import parse_json, read_json_object
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.legacy.popart_names import our_name, swap_layout
from briskbert.checkpoint.model_config import BRISKBERT_KEY, parse_model_config
from briskbert.config.options import Values, typed_values
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.tokenizer_files import parse_tokenizer
from briskbert.graph.builder import Builder
from briskbert.model.weights import Weights

log = logging.getLogger(__name__)

_TOKENIZER_KEY, _SETTINGS_KEY = "tokenizer.json", "tokenizer_config.json"
_FLOATS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "<f4",
    onnx.TensorProto.FLOAT16: "<f2",
    onnx.TensorProto.DOUBLE: "<f8",
}
_WORDS = "Embedding/Embedding_Dict"
_SLICE = re.compile(r"/[sS]plit(\d+)")
# From a PHASED name, with its slice numbers taken out, to the default one. Each rule is applied in turn.
_PHASED = (
    (r"^BertModel/(Encoder/)?", ""),
    (r"^Embeddings/Token/weight$", _WORDS),
    (r"^Embeddings/Segment/weight$", "Embedding/Segment_Dict"),
    (r"^Embeddings/Position/weight$", "Embedding/Positional_Dict"),
    (r"^Embeddings/", "Embedding/"),
    (r"/(Norm|AttnAccum/AttnNorm|FFAccum/FFNorm)/", "/"),
    (r"/Dense/(W|B)(eight|ias)$", r"/\1"),
    (r"^NSP/Pool/", "NSP/Pool"),
    (r"^NSP/Classifier/", "NSP/Nsp"),
    (r"^(MLMSerialised/)?MLM/Projection/", "MLM/Projection"),
    (r"^Squad/Squad/", "Squad/Squad"),
)


def write(path: Path, graph: Builder, config_json: dict[str, Any], tokenizer: Tokenizer | None) -> None:
    """The file carries its configuration and its tokenizer, so that it opens by itself."""
    metadata = {BRISKBERT_KEY: json.dumps(config_json)} | (
        {_TOKENIZER_KEY: tokenizer.backend.to_str()} if tokenizer else {}
    )
    metadata |= {_SETTINGS_KEY: json.dumps(tokenizer.settings)} if tokenizer else {}
    with atomic(path) as scratch:
        graph.save(scratch, metadata)


def read(path: Path) -> Checkpoint | None:
    if path.is_dir() and (path / "model.onnx").is_file():
        path = path / "model.onnx"
    if path.suffix.lower() != ".onnx" or not path.is_file():
        return None
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        texts = [*(tensor.name for tensor in model.graph.initializer), *(entry.value for entry in model.metadata_props)]
        if not all(isinstance(text, str) for text in texts):  # protobuf gives bytes for what is not UTF-8
            raise DecodeError
    except DecodeError:
        raise InputError(f"{path}: damaged, cut short or not ONNX. Copy or download it again.") from None
    if any(tensor.data_type == onnx.TensorProto.INT8 for tensor in model.graph.initializer):
        raise InputError(f"{path}: its weights are rounded to int8. Start from the model that it was converted from.")
    _check_sharing(model.graph, path)
    checkpoint = Checkpoint(str(path), "PopART ONNX", {}, _translate)
    for tensor in model.graph.initializer:
        if tensor.data_type in _FLOATS and "___" not in tensor.name:
            checkpoint.weights[tensor.name] = read_tensor(tensor, path)
        else:  # the optimizer's state, or a shape
            checkpoint.left.append(tensor.name)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if BRISKBERT_KEY in metadata:
        checkpoint.settings, checkpoint.stored_options = parse_model_config(
            _json_object(metadata[BRISKBERT_KEY], path), path
        )
    else:
        checkpoint.settings = _settings_of_2020_run(path.with_name("config.json")) | _settings_in_graph(model.graph)
        checkpoint.assumed = {"layer_norm_eps": 1e-3}
    stored = metadata.get(_TOKENIZER_KEY)
    if stored:
        checkpoint.tokenizer = parse_tokenizer(stored, path, _json_object(metadata.get(_SETTINGS_KEY, "{}"), path))
    else:
        checkpoint.find_tokenizer(ModelFiles(path.parent))
    return checkpoint


def _json_object(text: str, path: Path) -> dict[str, Any]:
    content = parse_json(text, path)
    if not isinstance(content, dict):
        raise InputError(f"{path}: its metadata is damaged. Copy or download it again.")
    return content


def _check_sharing(graph: onnx.GraphProto, path: Path) -> None:
    """Tensors that overlap in an external file could fill any memory from a small one."""
    claimed: Counter[Path] = Counter()
    for tensor in graph.initializer:
        if tensor.data_type in _FLOATS and tensor.data_location == onnx.TensorProto.EXTERNAL:
            file = _external_file(tensor, path)
            claimed[file] += abs(math.prod(tensor.dims)) * np.dtype(_FLOATS[tensor.data_type]).itemsize
            if claimed[file] > file.stat().st_size:
                raise InputError(f"{file}: cut short before the end of {tensor.name}. Copy it again.")


def read_tensor(tensor: onnx.TensorProto, path: Path) -> Tensor:
    count, dtype = math.prod(tensor.dims), np.dtype(_FLOATS[tensor.data_type])
    try:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            values = np.frombuffer(_external_data(tensor, path, count * dtype.itemsize), dtype)
        elif tensor.HasField("raw_data"):
            values = np.frombuffer(tensor.raw_data, dtype)
        elif tensor.data_type == onnx.TensorProto.FLOAT16:
            # PopART packs two halves into each int32, where the ONNX standard puts one. The length tells which.
            words = np.array(tensor.int32_data, "<i4")
            values = words.view(dtype)[:count] if len(words) == (count + 1) // 2 else words.astype("<u2").view(dtype)
        else:
            values = np.array(tensor.float_data or tensor.double_data, dtype)
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a negative size")
        return torch.from_numpy(values.astype(np.float32).reshape(tensor.dims))
    except (ValueError, KeyError, OverflowError) as error:
        raise InputError(
            f"{path}: the tensor {tensor.name} is damaged ({first_line(error)}). Copy the file again."
        ) from None


def _external_file(tensor: onnx.TensorProto, path: Path) -> Path:
    named = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    location = Path(str(named).replace("\0", "")[:1000])
    # PopART stores the path that it was given: absolute, or from the trainer's working folder.
    file = path.parent / (location.name if location.is_absolute() else location)
    if not os.path.isfile(file) and os.path.isfile(path.parent / location.name):
        file = path.parent / location.name
    if not file.resolve().is_relative_to(path.parent.resolve()):
        raise InputError(
            f"{path}: the tensor {tensor.name} names the file {location}, outside its folder. Get a sound copy."
        )
    if not os.path.isfile(file):
        raise InputError(f"{path}: its weights are in {file}, which is missing. Copy that file too.")
    return file.resolve()


def _external_data(tensor: onnx.TensorProto, path: Path, size: int) -> bytes:
    file = _external_file(tensor, path)
    offset = next((int(entry.value) for entry in tensor.external_data if entry.key == "offset"), 0)
    if not 0 <= offset <= offset + size <= file.stat().st_size:
        raise InputError(f"{file}: cut short before the end of {tensor.name}. Copy it again.")
    with open(file, "rb") as stream:
        stream.seek(offset)
        return stream.read(size)


def _settings_of_2020_run(config_file: Path) -> Values:
    content = read_json_object(config_file) if config_file.is_file() else {}
    keys = ("attention_heads", "layer_norm_eps", "activation_type", "relu_leak")
    return typed_values(
        {key: content[key] for key in keys if key in content and "popart_dtype" in content}, str(config_file)
    )


def _settings_in_graph(graph: onnx.GraphProto) -> Values:
    norms = (node for node in graph.node if node.op_type == "GroupNormalization")
    found = [attribute.f for node in norms for attribute in node.attribute if attribute.name == "epsilon"]
    return {"layer_norm_eps": float(f"{found[0]:.6g}")} if found else {}


def _default_layout(tensors: Weights, hidden: int) -> Weights:
    """Under the default names, with slices joined."""
    slices: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)
    for name, tensor in tensors.items():
        number = _SLICE.search(name)
        name = _SLICE.sub("", name)
        for pattern, replacement in _PHASED:
            name = re.sub(pattern, replacement, name)
        slices[name].append((int(number[1]) if number else 0, tensor))
    joined = {}
    for name, numbered in slices.items():
        if sorted(number for number, _ in numbered) != list(range(len(numbered))):
            raise ValueError(f"a slice of {name} is missing")
        joined[name] = _join(name, [tensor for _, tensor in sorted(numbered, key=lambda entry: entry[0])], hidden)
    for name in [name for name in joined if re.search(r"Attention/Q(_Bias)?$", name)]:  # 2022's split_qkv
        parts = [joined.pop(name.replace("/Q", f"/{letter}")) for letter in "QKV"]
        joined[name.replace("/Q", "/QKV")] = torch.cat(parts, dim=-1)
    return joined


def _join(name: str, parts: list[Tensor], hidden: int) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if name == _WORDS:
        return torch.cat(parts, dim=int(parts[0].shape[1] != hidden))
    if name.endswith(("/QKV", "/QKV_Bias")):  # each slice has the queries, keys and values of its own heads
        return torch.cat([part.unflatten(-1, (3, -1)) for part in parts], dim=-1).flatten(-2)
    if name.endswith(("/FF/2/B", "/Out_Bias")):  # the slices' outputs are added up
        return torch.stack(parts).sum(0)
    return torch.cat(parts, dim=0 if name.endswith(("/Out", "/FF/2/W")) else -1)


def _translate(tensors: Weights, checkpoint: Checkpoint) -> Weights:
    if any(name.startswith("BertModel/") for name in tensors):
        log.warning(
            f"{checkpoint.source}: 2020's PHASED mode ran another model (ReLU on the MLM logits, and position and "
            "segment inputs swapped). The weights load, but their outputs will differ until they are trained further."
        )
    hidden = next((len(tensor) for name, tensor in tensors.items() if name.endswith("Gamma") and tensor.dim()), 0)
    try:
        tensors = _default_layout(tensors, hidden)
    except (ValueError, KeyError, IndexError, RuntimeError) as error:
        raise InputError(
            f"{checkpoint.source}: its slices do not fit together ({first_line(error)}). Get a whole copy."
        ) from None
    shape = tensors[_WORDS].shape if _WORDS in tensors else ()
    by_column = len(shape) == 2 and shape[0] == hidden and (shape[1] != hidden or "NSP/NspW" in tensors)
    weights = {}
    for name, tensor in tensors.items():
        if ours := our_name(name):
            weights[ours] = swap_layout(ours, tensor, by_column)
        else:
            checkpoint.left.append(name)
    found = {"attention_bias": any(name.endswith("qkv.bias") for name in weights)}
    if "nsp.weight" in weights or any(name.startswith("mlm.") for name in weights):
        found |= {"no_cls_layer": "mlm.transform.weight" not in weights, "projection_bias": "mlm.bias" in weights}
    checkpoint.settings = found | checkpoint.settings
    checkpoint.settings.pop("quantization_aware", None)  # a floating-point graph has no int8 scales
    return weights
