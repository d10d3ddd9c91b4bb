"""A family of encoders: how transformers names its classes, settings and tensors, and where it differs from BERT."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from briskbert.base.errors import InputError
from briskbert.spec.heads import Head, Output, StepsOf
from briskbert.spec.tensors import TABLES, TensorSpec

if TYPE_CHECKING:
    from briskbert.spec.model import ModelSpec

Settings = dict[str, Any]
USUAL_STD = 0.02


@dataclass(frozen=True)
class Family:
    model_type: str  # as config.json states it
    title: str
    class_prefix: str
    tokenizer_class: str  # unless the model's files name another
    config_keys: dict[str, str]  # from the attributes of ModelSpec to the keys of config.json
    # From our modules to theirs.
    encoder_prefix: str
    embeddings: dict[str, str]  # below `encoder_prefix`
    layers: str  # below `encoder_prefix`, and followed by the layer's number
    in_layer: dict[str, tuple[str, ...]]  # one of ours may stack several of theirs
    in_heads: dict[str, str]
    decoder: str  # where a checkpoint may repeat the word table and the bias of `mlm`
    # The differences.
    steps: dict[str, StepsOf] = field(default_factory=dict)  # by the name of an output
    lacks: tuple[Output, ...] = ()
    usual: dict[str, Any] = field(default_factory=dict)  # fields of ModelSpec, unless config.json states them
    other_modules: dict[str, str] = field(default_factory=dict)  # further modules below `encoder_prefix`
    older_prefix: str = ""  # which the publisher's own code has in place of `encoder_prefix`
    unread: tuple[str, ...] = ()  # how the names there begin that published files hold, and the model does not use
    option_defaults: Settings = field(default_factory=dict)  # in place of BERT's, beside those of `usual`
    initial_std: Callable[[TensorSpec, "ModelSpec"], float] = lambda tensor, spec: USUAL_STD  # of a matrix or table
    # For what is more than one key's value: from a config.json and its place to fields of ModelSpec, and back, given
    # the special tokens' ids by role.
    read_config: Callable[[Settings, str], Settings] = lambda content, place: {}
    write_config: Callable[["ModelSpec", dict[str, int | None]], Settings] = lambda spec, ids: {}

    @property
    def beside_layers(self) -> dict[str, str]:
        return self.embeddings | self.other_modules

    @property
    def is_original(self) -> bool:
        """PopART, the 2020 interface and their variants of the model cover this family alone."""
        return self.model_type == "bert"

    def offers(self, head: Head) -> bool:
        return not any(output in self.lacks for output in head.outputs)

    def may_have(self, switch: str) -> bool:
        """Whether its models can have the biases of this field of ModelSpec."""
        return switch in self.config_keys or bool(self.usual.get(switch, True))

    def their_names(self, name: str) -> tuple[str, ...]:
        """transformers' names for one of our tensors. It has none for an int8 scale or an embedder's layer."""
        module, _, kind = (f"{name}.weight" if name in TABLES else name).rpartition(".")
        if kind not in ("weight", "bias"):
            return ()
        if module in self.beside_layers:
            return (f"{self.encoder_prefix}{self.beside_layers[module]}.{kind}",)
        if module.startswith("layers."):
            layer, _, part = module.removeprefix("layers.").partition(".")
            prefix = f"{self.encoder_prefix}{self.layers}{layer}"
            return tuple(f"{prefix}.{each}.{kind}" for each in self.in_layer.get(part, ()))
        return (f"{self.in_heads[module]}.{kind}",) if module in self.in_heads else ()


def without(names: dict[str, str], *absent: str) -> dict[str, str]:
    return {ours: theirs for ours, theirs in names.items() if ours not in absent}


def positive_number(value: Any, key: str, place: str, whole: bool = True) -> Any:
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < 10**15:
        raise InputError(f"{place}, key {key}: {value!r} is not a positive number. Get a sound copy.")
    return value


def refuse_variants(content: Settings, place: str, followed: dict[str, tuple[Any, ...]]) -> None:
    """`followed` has the values of each key of a config.json that briskbert computes. A key may be missing."""
    for key, values in followed.items():
        if key in content and content[key] not in values:
            usual = " or ".join(map(json.dumps, values))
            raise InputError(
                f"{place}, key {key}: briskbert does not compute the variant with {json.dumps(content[key])}. "
                f"Choose a model that has {usual} there."
            )


def rotary_theta(parameters: Any, content: Settings, otherwise: Any, key: str, place: str) -> float:
    """transformers 5 states it in `parameters`, where release 4 had `key` and `rope_scaling`."""
    parts = parameters or {}, content.get("rope_scaling") or {}
    if not all(isinstance(part, dict) for part in parts):
        raise InputError(f"{place}: its rope_parameters are damaged. Get a sound copy.")
    own = parts[0] | parts[1]
    if (method := own.get("rope_type", own.get("type", "default"))) != "default":
        raise InputError(f"{place}: its rotary positions are scaled by {method}. Choose a model with plain ones.")
    return float(positive_number(own.get("rope_theta", otherwise), key, place, whole=False))
