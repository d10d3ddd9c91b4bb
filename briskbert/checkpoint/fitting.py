"""Strict loading: every tensor of the model and of the checkpoint is accounted for."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from briskbert.base.errors import InputError, some_of
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.names import their_names
from briskbert.config.bert_config import BertConfig
from briskbert.model.weights import (
    POSITION_TABLE,
    WORD_TABLE,
    Weights,
    in_encoder,
    initial_value,
    is_int8_scale,
    part_of,
    weight_shapes,
)

log = logging.getLogger(__name__)

_NEVER = -1e4  # a decoder bias under which softmax gives exactly 0, here and in any program that opens the model


@dataclass
class Fitted:
    weights: Weights
    fresh: list[str]


def fit_weights(checkpoint: Checkpoint, config: BertConfig, seed: int, keep_other_head: bool = False) -> Fitted:
    """The model's weights from the checkpoint, which gives its own up. Only heads may start fresh."""
    source, offered = checkpoint.source, checkpoint.weights
    left = list(checkpoint.left)
    # A classifier of other labels, even if it has as many; or a head that did something else with these tensors.
    unfit = ["classifier"] if config.labels != checkpoint.labels else []
    unfit += ["classifier", "span"] if checkpoint.other_head and not keep_other_head else []
    left += [name for name in offered if part_of(name) in unfit]
    offered = {name: tensor for name, tensor in offered.items() if part_of(name) not in unfit}
    weights, fresh = {}, []
    for name, shape in weight_shapes(config).items():
        if name in offered:
            weights[name] = _checked(_resized(name, offered[name], shape), name, shape, source)
        elif _may_start_fresh(name, offered, checkpoint):
            weights[name] = initial_value(name, shape, config, seed)
            fresh.append(name)
        else:
            raise InputError(
                f"{source}: the tensor {_both_names(name)} is missing. Get a whole copy of the checkpoint."
            )
    left += [name for name in offered if name not in weights]
    log.info(f"Loaded {len(weights) - len(fresh)} tensors from {source} ({checkpoint.format}).")
    if fresh:
        log.info(f"Starting fresh: {some_of(fresh, 12)}.")
    if left:
        log.info(f"Left in the checkpoint: {some_of(left, 12)}.")
    checkpoint.weights = {name: torch.empty(tensor.shape, device="meta") for name, tensor in checkpoint.weights.items()}
    return Fitted(weights, fresh)


def silence_spare_rows(weights: Weights, tokens: int) -> None:
    """A word table may have more rows than the vocabulary has tokens. Those ids are never predicted."""
    if "mlm.bias" in weights:
        weights["mlm.bias"][tokens:] = _NEVER


def _both_names(name: str) -> str:
    return f"{name} ({their_names(name)[0]})" if their_names(name) else name


def _may_start_fresh(name: str, offered: Weights, checkpoint: Checkpoint) -> bool:
    if is_int8_scale(name):
        return not checkpoint.settings.get("quantization_aware")
    if name.endswith(("qkv.bias", "attention_out.bias")):
        return not checkpoint.settings.get("attention_bias", True)
    if name.startswith("mlm.") and (checkpoint.settings.get("no_cls_layer") or name == "mlm.bias"):
        return True
    return not in_encoder(name) and not any(part_of(other) == part_of(name) for other in offered)


def _resized(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    rows = shape[0]
    if name not in (WORD_TABLE, POSITION_TABLE, "mlm.bias") or tensor.shape[1:] != shape[1:] or tensor.shape == shape:
        return tensor
    if name != "mlm.bias":
        log.info(f"{name} goes from {len(tensor):,} to {rows:,} rows.")
    if name == POSITION_TABLE:  # copies keep the learned likeness of neighbouring positions, which random rows lack
        return tensor[torch.arange(rows) % len(tensor)]
    return torch.cat([tensor[:rows], tensor.new_zeros(max(0, rows - len(tensor)), *shape[1:])])


def _checked(tensor: Tensor, name: str, shape: tuple[int, ...], source: str) -> Tensor:
    if tensor.shape != shape:
        raise InputError(
            f"{source}: {_both_names(name)} has the shape {list(tensor.shape)}, where the model needs {list(shape)}. "
            "Leave the architecture's options to the checkpoint, or get a sound copy."
        )
    if not tensor.sum().isfinite():
        raise InputError(f"{source}: {_both_names(name)} holds NaN or infinity. Use an earlier checkpoint.")
    return tensor
