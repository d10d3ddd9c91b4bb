"""A model's tensors by name: their shapes, their starting values and their roles."""

import math
import re
import zlib

import torch
from torch import Tensor

from briskbert.base.randomness import Stream, random_key
from briskbert.config.bert_config import BertConfig
from briskbert.model.bert import Bert
from briskbert.ops.plain import Ops
from briskbert.ops.quantization import SCALES, RoundedWeight, round_weight

Weights = dict[str, Tensor]  # fp32 on the CPU, under the names of `Bert`'s parameters; matrices are [out, in]
WORD_TABLE, POSITION_TABLE = "embeddings.word", "embeddings.position"
_STD = 0.02


def weight_shapes(config: BertConfig) -> dict[str, tuple[int, ...]]:
    return {name: tuple(parameter.shape) for name, parameter in Bert(Ops(), config).named_parameters()}


def build_model(ops: Ops, config: BertConfig, weights: Weights) -> Bert:
    """A model whose parameters are these very tensors. A pipeline's stage leaves out the others, which stay empty."""
    model = Bert(ops, config)
    model.load_state_dict(weights, assign=True, strict=False)
    return model


def part_of(name: str) -> str:
    """`embeddings`, `layers.3`, `pooler`, `mlm` and so on."""
    return ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])


def layer_of(name: str) -> int | None:
    match = re.match(r"layers\.(\d+)\.", name)
    return int(match[1]) if match else None


def in_encoder(name: str) -> bool:
    return name.startswith(("embeddings.", "layers."))


def is_int8_scale(name: str) -> bool:
    return name.rpartition(".")[2] in SCALES


def rounded_weight(weights: Weights, module: str) -> RoundedWeight:
    """A layer's weight in int8, under its learned scales if it has any."""
    return round_weight(weights[f"{module}.weight"], *(weights.get(f"{module}.{scale}") for scale in SCALES))


def initial_value(name: str, shape: tuple[int, ...], config: BertConfig, seed: int) -> Tensor:
    """Each tensor has a random stream of its own, so its values do not depend on which others start fresh."""
    if len(shape) == 1:
        return torch.ones(shape) if name.endswith("norm.weight") else torch.zeros(shape)
    if name == POSITION_TABLE and config.positional_embedding_init_fn != "DEFAULT":
        return _sinusoids(config.positional_embedding_init_fn, *shape).float()
    generator = torch.Generator().manual_seed(random_key(seed, Stream.WEIGHTS, zlib.crc32(name.encode())) >> 1)
    within_two_std = math.erf(2 / math.sqrt(2))  # a normal cut there, by inverting its distribution function
    return (
        torch.empty(shape)
        .uniform_(-within_two_std, within_two_std, generator=generator)
        .erfinv_()
        .mul_(_STD * math.sqrt(2))
    )


def initial_weights(config: BertConfig, seed: int) -> Weights:
    return {name: initial_value(name, shape, config, seed) for name, shape in weight_shapes(config).items()}


def _sinusoids(kind: str, length: int, hidden: int) -> Tensor:
    positions = torch.arange(length, dtype=torch.float64)[:, None]
    if kind == "SIMPLIFIED":
        return _STD / 0.707 * torch.cos(8 * math.pi * positions * torch.arange(hidden) / hidden)
    half = hidden // 2
    angles = positions * 10000 ** (-torch.arange(half, dtype=torch.float64) / max(1, half - 1))
    return torch.cat([angles.sin(), angles.cos(), torch.zeros(length, hidden % 2)], dim=1)
