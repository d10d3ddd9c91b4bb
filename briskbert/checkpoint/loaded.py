"""A whole model in memory: what is loaded to be run, and what is written."""

from dataclasses import dataclass, field
from typing import Any

from briskbert.data.tokenizer import Tokenizer
from briskbert.model.weights import Weights
from briskbert.spec.model import ModelSpec


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    weights: Weights
    tokenizer: Tokenizer | None = None
    stored_options: dict[str, Any] = field(default_factory=dict)  # that later use of the model needs
    other_settings: dict[str, Any] = field(default_factory=dict)  # of the config.json that it came with
