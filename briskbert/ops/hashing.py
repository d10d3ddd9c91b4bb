"""Counter-based random bits in plain PyTorch, bit for bit those of custom_ops/random.h."""

import torch
from torch import Tensor

from briskbert.ops.settings import Dropout

_GOLDEN = 0x9E3779B9 - 2**32  # as int32, whose products wrap like C's unsigned ones


def _shifted(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (32 - by)) - 1)


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shifted(bits, 16)) * 0x7FEB352D
    return (bits ^ _shifted(bits, 15)) * (0x846CA68B - 2**32)


def random_bits(keys: Tensor, columns: int) -> Tensor:
    """[..., columns] int32 for keys [...]. The high bits are the well-mixed ones."""
    return _mix(keys[..., None] + torch.arange(columns, dtype=torch.int32, device=keys.device) * _GOLDEN)


def dropout_scales(dropout: Dropout, columns: int, heads: int = 1) -> Tensor:
    """[rows, heads, columns]: 0 where dropped, else 1 / (1 - rate)."""
    streams = _mix(torch.arange(heads, dtype=torch.int32) + (dropout.site + 1) * 4096)
    kept = _shifted(random_bits(_mix(dropout.keys[:, None] ^ streams), columns), 8) >= dropout.threshold
    return kept / (1 - dropout.rate)


def round_stochastically(values: Tensor, key: int) -> Tensor:
    """fp32 to bf16, right on average. To nearest, a moment that moves by a thousandth would never move."""
    device_key = torch.full((), key, dtype=torch.int64, device=values.device).to(torch.int32)  # no copy from the host
    noise = _shifted(random_bits(device_key, values.numel()), 16)
    return ((values.view(torch.int32) + noise.view_as(values)) >> 16).to(torch.int16).view(torch.bfloat16)
