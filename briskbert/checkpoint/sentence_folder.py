"""The files that sentence-transformers adds to a Hugging Face folder."""

import dataclasses
from pathlib import Path
from typing import Any

import torch

from briskbert.base.errors import InputError
from briskbert.base.files import write_json
from briskbert.base.hub import ModelFiles
from briskbert.base.json_text import parse_json, read_json_object
from briskbert.base.text import read_text
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.tensor_files import load_tensors, save_safetensors
from briskbert.config.catalog import OPTIONS
from briskbert.model.weights import Weights
from briskbert.spec.embedding import POOLINGS, SIMILARITIES, Embedding
from briskbert.spec.heads import TANH, Dense
from briskbert.spec.model import ModelSpec

_MOST_LAYERS = 3
_MODULES, _ENCODER, _GENERAL = "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"
_LAYER_FILES = "config.json", "model.safetensors"
FILES = (
    *(_MODULES, _ENCODER, _GENERAL, "1_Pooling/config.json"),
    *(f"{2 + layer}_Dense/{name}" for layer in range(_MOST_LAYERS) for name in _LAYER_FILES),
)
# Folders before release 6 have a switch for each pooling.
_SWITCHES = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")
_ACTIVATIONS = {
    None: "torch.nn.modules.linear.Identity",
    TANH: "torch.nn.modules.activation.Tanh",
    "Relu": "torch.nn.modules.activation.ReLU",
    "GeluErf": "torch.nn.modules.activation.GELU",
}


class _Unsupported(Exception):
    """Completes "This model …"."""


def read(files: ModelFiles, checkpoint: Checkpoint) -> Weights:
    """Completes the checkpoint's settings, and gives the weights of any dense layers."""
    listing = files.first(_MODULES)
    if listing is None:
        return {}
    try:
        return _read(files, parse_json(read_text(listing), listing), checkpoint)
    except _Unsupported as reason:
        checkpoint.settings.pop("embedding", None)
        checkpoint.other_embedding = str(reason)
        return {}
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{files}: its {_MODULES}, or a file that it lists, is damaged ({error!r}). Get a sound copy."
        ) from None


def _settings(files: ModelFiles, name: str, folder: str | None = None) -> dict[str, Any]:
    """A module's own folder must have them."""
    path = files.first(name, folder=folder or "")
    if path is None and folder:
        raise InputError(f"{files}: {folder}/{name} is missing. Copy or download the whole model.")
    return read_json_object(path) if path else {}


def _read(files: ModelFiles, modules: Any, checkpoint: Checkpoint) -> Weights:
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    unit_length, count = kinds[-1:] == ["Normalize"], kinds.count("Dense")
    is_theirs = all(module["type"].startswith("sentence_transformers.") for module in modules)
    usual = ["Transformer", "Pooling", *["Dense"] * min(count, _MOST_LAYERS), *["Normalize"] * unit_length]
    if kinds != usual or not is_theirs:
        raise _Unsupported(f"makes its embeddings with the modules {', '.join(kinds)}")
    pooling, weights, layers = _settings(files, "config.json", modules[1]["path"]), Weights(), []
    for number, module in enumerate(modules[2 : 2 + count]):
        layer, tensors = _layer(files, module["path"], f"embedder.{number}")
        layers.append(layer)
        weights |= tensors
    encoder, general = _settings(files, _ENCODER), _settings(files, _GENERAL)
    stated = {
        "pooling": _poolings(pooling),
        "layers": [dataclasses.astuple(layer)[1:3] for layer in layers],
        "unit_length": unit_length,
        "prompts": list((general.get("prompts") or {}).items()),
        "default_prompt_name": general.get("default_prompt_name"),
        "pools_prompt": pooling.get("include_prompt", True),
        "lower_case": encoder.get("do_lower_case", False),
        "similarity": general.get("similarity_fn_name") or "cosine",
    }
    checkpoint.settings["embedding"] = parse_embedding(stated, files)
    if general.get("truncate_dim"):
        raise _Unsupported("cuts its embeddings short (truncate_dim)")
    if length := encoder.get("max_seq_length"):
        place = f"{files}/{_ENCODER}, key max_seq_length"
        checkpoint.stored_options["sequence_length"] = OPTIONS["sequence_length"].convert(length, place)
    return weights


def _poolings(settings: dict[str, Any]) -> list[str]:
    if stated := settings.get("pooling_mode"):
        return [stated] if isinstance(stated, str) else stated
    chosen = [name for name, switch in zip(POOLINGS, _SWITCHES, strict=True) if settings.get(f"pooling_mode_{switch}")]
    return chosen or ["mean"]


def _layer(files: ModelFiles, folder: str, name: str) -> tuple[Dense, Weights]:
    settings = _settings(files, "config.json", folder)
    theirs = settings.get("activation_function", _ACTIVATIONS[TANH])
    known = [ours for ours, path in _ACTIVATIONS.items() if path == theirs]
    if not known or settings.get("use_residual"):
        raise _Unsupported(f"has a dense layer with {'a residual' if known else theirs}")
    path = files.first("model.safetensors", "pytorch_model.bin", folder=folder)
    if path is None:
        raise InputError(f"{files}: the weights in {folder} are missing. Copy or download the whole model.")
    tensors = load_tensors(path)
    weight = tensors["linear.weight"]
    bias = tensors.get("linear.bias", torch.zeros(len(weight)))
    return Dense(name, len(weight), known[0]), {f"{name}.weight": weight, f"{name}.bias": bias}


def stated_embedding(embedding: Embedding) -> dict[str, Any]:
    """As JSON, for a format that has no place for the files above."""
    return dataclasses.asdict(embedding) | {"layers": [(step.outputs, step.activation) for step in embedding.layers]}


def parse_embedding(stated: Any, place: object) -> Embedding:
    try:
        layers = [Dense(f"embedder.{at}", int(size), kind) for at, (size, kind) in enumerate(stated["layers"])]
        prompts = tuple((str(name), text or "") for name, text in stated["prompts"])
        embedding = Embedding(
            **stated | {"pooling": tuple(stated["pooling"]), "layers": tuple(layers), "prompts": prompts}
        )
        is_sound = (
            0 < len(embedding.pooling) <= len(POOLINGS)
            and set(embedding.pooling) <= set(POOLINGS)
            and embedding.similarity in SIMILARITIES
            and embedding.default_prompt_name in (None, *dict(prompts))
            and all(isinstance(text, str) for _, text in prompts)
            and all(layer.activation in _ACTIVATIONS for layer in layers)
        )
    except (KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise InputError(f"{place}: its pooling, prompts or similarity are damaged or unknown. Get a sound copy.")
    return embedding


def write(folder: Path, spec: ModelSpec, weights: Weights, longest: int) -> None:
    """In the form that every release of sentence-transformers reads, unless the poolings need the newer one."""
    embedding, width = spec.embedding, spec.hidden_size * len(spec.pooling)
    kinds = ["Transformer", "Pooling", *["Dense"] * len(embedding.layers), *["Normalize"] * embedding.unit_length]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    write_json(folder / _MODULES, modules)
    write_json(folder / _ENCODER, {"max_seq_length": longest, "do_lower_case": embedding.lower_case})
    prompts = {"prompts": dict(embedding.prompts), "default_prompt_name": embedding.default_prompt_name}
    write_json(folder / _GENERAL, prompts | {"similarity_fn_name": embedding.similarity})
    pooling: dict[str, Any] = {"pooling_mode": embedding.pooling}
    if list(embedding.pooling) == [name for name in POOLINGS if name in embedding.pooling]:
        switches = zip(POOLINGS, _SWITCHES, strict=True)
        pooling = {f"pooling_mode_{switch}": name in embedding.pooling for name, switch in switches}
    pooling |= {"word_embedding_dimension": spec.hidden_size, "include_prompt": embedding.pools_prompt}
    write_json(folder / "1_Pooling/config.json", pooling)
    for at, layer in enumerate(embedding.layers, start=2):
        settings = {"in_features": width, "out_features": layer.outputs, "bias": True}
        write_json(
            folder / f"{at}_Dense/config.json", settings | {"activation_function": _ACTIVATIONS[layer.activation]}
        )
        tensors = {f"linear.{kind}": weights[f"{layer.name}.{kind}"] for kind in ("weight", "bias")}
        save_safetensors(tensors, folder / f"{at}_Dense/model.safetensors")
        width = layer.outputs
