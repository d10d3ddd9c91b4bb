"""A model's config.json or bert_config.json, as transformers, Google, NVIDIA and we write it."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError
from briskbert.base.hub import ModelFiles
from briskbert.base.json_text import read_json_object
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.bert_config import FIELDS
from briskbert.config.options import OPTIONS, Values, typed_values

FORMAT_VERSION = 1
BRISKBERT_KEY = "briskbert"
HELD_OUT = "held_out_digest"  # stored among the options: which rows --validation-split kept from training
ACTIVATION_NAMES = {  # we write the first
    "Gelu": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
    "GeluErf": ("gelu", "gelu_python", "bias_gelu"),
    "SGelu": ("quick_gelu",),
    "LRelu": ("prelu", "leaky_relu"),
    "Relu": ("relu",),
}
# A stranger's model may set no other option: some name files to write, or a script to run.
_STORED_OPTIONS = (
    *("task", "sequence_length", "text_columns", "label_column"),
    *("max_query_length", "max_answer_length", "doc_stride", "null_threshold", "split_seed"),
)
_KEYS = {
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "attention_heads",
    "layer_norm_eps": "layer_norm_eps",
}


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
    """The fields of BertConfig that shapes do not give, and the options stored with the model.

    `gelu` is what the file's writer means by that word: Google's is the tanh form.
    """
    kind, positions = content.get("model_type", "bert"), content.get("position_embedding_type") or "absolute"
    if kind != "bert" or positions != "absolute" or content.get("is_decoder"):
        what = f"a {kind} model" if kind != "bert" else "a decoder, or has relative positions"
        raise InputError(f"{path}: this is {what}, not BERT. Choose a checkpoint whose model_type is bert.")
    extension = content.get(BRISKBERT_KEY) or {}
    if not isinstance(extension, dict) or extension.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path}: written by a newer briskbert. Upgrade to open it.")
    if not all(isinstance(extension.get(key, {}), dict) for key in ("model", "options")):
        raise InputError(f"{path}: its key {BRISKBERT_KEY} is damaged. Get a sound copy.")
    settings: Values = {"layer_norm_eps": 1e-12} | _activation(content.get("hidden_act", "gelu"), gelu, path)
    for theirs, ours in _KEYS.items():
        if content.get(theirs) is not None:
            settings[ours] = OPTIONS[ours].convert(content[theirs], f"{path}, key {theirs}")
    settings |= _only(FIELDS, typed_values(extension.get("model", {}), str(path))) | _labels(content.get("id2label"))
    options = dict(extension.get("options", {}))
    held_out = {HELD_OUT: str(options.pop(HELD_OUT))} if HELD_OUT in options else {}
    return settings, _only(_STORED_OPTIONS, typed_values(options, str(path))) | held_out


def _only(keys: Collection[str], values: Values) -> Values:
    return {key: value for key, value in values.items() if key in keys}


def _activation(name: Any, gelu: str, path: Path) -> Values:
    for ours, theirs in ACTIVATION_NAMES.items():
        if name in theirs:
            return {"activation_type": gelu if name == "gelu" else ours} | (
                {"relu_leak": 0.01} if name == "leaky_relu" else {}
            )
    raise InputError(f"{path}: the activation {name!r} is not one that briskbert has. Choose a GELU or ReLU model.")


def _labels(by_id: Any) -> Values:
    if not isinstance(by_id, dict) or set(by_id) != set(map(str, range(len(by_id)))):
        return {}
    # transformers calls labels that were never named LABEL_0, LABEL_1 and so on.
    return {"labels": tuple(re.sub(r"^LABEL_(?=\d+$)", "", str(by_id[str(index)])) for index in range(len(by_id)))}
