"""Each operation in plain PyTorch: its definition, and the twin that the kernels are tested against.

Parameters are fp32. Activations have the compute type, and sums that need range are taken in fp32.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from briskbert.data.examples import IGNORED
from briskbert.ops.quantization import rotated, round_inputs, round_table, round_weight
from briskbert.ops.settings import Activation, AdamStep, Attention, Dropout, Norm, Sequences, SgdStep
from briskbert.spec.relative import RelativeKind

_GOLDEN = 0x9E3779B9 - 2**32  # as int32, whose products wrap like C's unsigned ones


def frequencies(theta: float, head_size: int) -> Tensor:
    """Returns [head_size / 2] angles: how far each pair of components rotates from one position to the next."""
    return 1.0 / theta ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)


def rotary_angles(theta: float, head_size: int, positions: int, device: torch.device | None = None) -> Tensor:
    """Returns [at least `positions`, head_size] in fp32: each position's cosines, and then its sines."""
    return _angles(theta, head_size, 1 << (max(positions, 128) - 1).bit_length(), device)


@cache  # It is never evicted, as a CUDA graph keeps the address
def _angles(theta: float, head_size: int, positions: int, device: torch.device | None) -> Tensor:
    """The angles are fp32 throughout, as in transformers. At position 8,000 that rounds an angle by 0.0005."""
    angles = torch.arange(positions, dtype=torch.float32)[:, None] * frequencies(theta, head_size)
    return torch.cat([angles.cos(), angles.sin()], 1).to(device)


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


def padded(x: Tensor, sequences: Sequences, fill: float = 0.0) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """[T, ...] as [B, longest, ...], and the index that takes the real tokens back out."""
    lengths = sequences.offsets.diff()
    owners = torch.repeat_interleave(lengths, output_size=len(x))
    index = owners, sequences.positions
    return x.new_full((len(lengths), sequences.longest, *x.shape[1:]), fill).index_put(index, x), index


def _relative_products(query: Tensor, key: Tensor, relative: Tensor, pairs: Tensor) -> Tensor:
    """[B, heads, queries, keys]: each query times the key of the pair's row, and each key times its query."""
    batch, heads, *_ = query.shape
    of_queries, of_keys, _ = relative.unflatten(1, (3, heads, -1)).permute(1, 2, 3, 0)  # each [heads, d, rows]
    pairs = pairs.expand(batch, heads, -1, -1)
    return (query @ of_keys).gather(3, pairs) + (key @ of_queries).gather(3, pairs.mT).mT


class Ops:
    name = "reference"
    queues_work = False  # whether reading a value back would stall a device
    cuts_by_padded_size = False  # whether a micro-batch's memory follows from its longest sequence

    def __init__(self, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype
        self.int8: Ops | None = None  # what the encoder's layers train on instead, under --dtype INT8

    def embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        """[T, H]: the sum of one row from each table."""
        rows = [functional.embedding(index, table) for table, index in zip(tables, indices, strict=True)]
        return sum(rows[1:], rows[0]).to(self.dtype)

    def look_up(self, table: Tensor, rows: Tensor) -> Tensor:
        return self.embed([table], [rows])

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """[T, out] for a weight [out, in], in x's type."""
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    def quantized_linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, balance: Tensor, clip: Tensor, rotates: bool = False
    ) -> Tensor:
        """The product as int8 inference will round it, with scales that train."""
        rounded = round_weight(weight, balance, clip, rotates)
        balanced = x * rounded.smoothing
        y = (round_inputs(rotated(balanced) if rotates else balanced) @ rounded.values.T * rounded.scales).to(x.dtype)
        return y if bias is None else (y + bias).to(x.dtype)

    def quantized_embed(self, tables: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
        """With the rows of the first table as int8 inference will round them."""
        integers, steps = round_table(self.embed(tables[:1], indices[:1]).float())
        words = (integers * steps).to(self.dtype)
        return words + self.embed(tables[1:], indices[1:]) if tables[1:] else words

    def positions_after_padding(self, ids: Tensor, positions: Tensor, padding_id: int) -> Tensor:
        """[T]: from `padding_id` + 1 up. A token with that id has that position, and is not counted."""
        is_padding = ids == padding_id
        before = is_padding.cumsum(0) - is_padding.long()  # in all sequences so far
        starts = torch.arange(len(ids), device=ids.device) - positions
        return torch.where(is_padding, padding_id, padding_id + 1 + positions - (before - before[starts]))

    def select(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def pool(self, x: Tensor, sequences: Sequences, poolings: Sequence[str]) -> Tensor:
        """[T, H] to [B, H for each pooling], in fp32."""
        x, offsets = x.float(), sequences.offsets
        lengths = offsets.diff()[:, None]

        def reduced(rows: Tensor, how: str) -> Tensor:
            return torch.segment_reduce(rows, how, offsets=offsets, unsafe=True)

        def pooled(pooling: str) -> Tensor:
            match pooling:
                case "cls" | "lasttoken":
                    return self.select(x, offsets[:-1] if pooling == "cls" else offsets[1:] - 1)
                case "max":
                    return reduced(x, "max")
                case "weightedmean":
                    return reduced(x * (sequences.positions[:, None] + 1), "sum") / (lengths * (lengths + 1) / 2)
            return reduced(x, "sum") / (lengths if pooling == "mean" else lengths.sqrt())

        return torch.cat([pooled(pooling) for pooling in poolings], 1)

    def unit_length(self, x: Tensor) -> Tensor:
        return functional.normalize(x)

    def columns(self, x: Tensor, count: int) -> Sequence[Tensor]:
        return x.unbind(1)

    def tanh(self, x: Tensor) -> Tensor:
        return x.tanh()

    def detach(self, x: Tensor) -> Tensor:
        return x.detach()

    def dropout(self, x: Tensor, dropout: Dropout) -> Tensor:
        if not dropout.rate:
            return x
        if x.is_cuda:
            return functional.dropout(x, dropout.rate)
        return (x * dropout_scales(dropout, x.shape[1])[:, 0]).to(x.dtype)

    def bias_activation(self, x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        y = x.float() if bias is None else x + bias
        match activation.name:
            case "Gelu":
                y = functional.gelu(y, approximate="tanh")
            case "GeluErf":
                y = functional.gelu(y)
            case "SGelu":
                y = y * torch.sigmoid(1.702 * y)
            case "Silu":
                y = functional.silu(y)
            case _:
                y = functional.leaky_relu(y, activation.leak)
        return y.to(x.dtype)

    def gated_activation(self, x: Tensor, activation: Activation) -> Tensor:
        """[T, 2F] to [T, F]: the activation of the first half, times the second."""
        first, second = x.float().chunk(2, 1)
        return (self.bias_activation(first, None, activation) * second).to(x.dtype)

    def activated_linear(self, x: Tensor, bias: Tensor, activation: Activation, weight: Tensor) -> Tensor:
        """activation(x + bias) · weightᵀ. As one operation, it need not store what lies between the two."""
        return self.linear(self.bias_activation(x, bias, activation), weight)

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: Norm) -> Tensor:
        """layer_norm(dropout(x + bias) + residual)"""
        bias, dropout, gamma, beta, eps = norm
        y = x.float() if bias is None else x + bias
        if dropout is not None:
            y = self.dropout(y, dropout)
        if residual is not None:
            y = y + residual
        return functional.layer_norm(y, gamma.shape, gamma, beta, eps).to(x.dtype)

    def add_to_stream(self, stream: Tensor, x: Tensor) -> Tensor:
        """A pre-norm model's sum of all blocks so far. It is fp32, as a few channels grow to tens of thousands."""
        return stream.float() + x

    def stream_norm(self, stream: Tensor, gamma: Tensor, beta: Tensor | None, eps: float) -> Tensor:
        """From that sum, in the compute type."""
        return functional.layer_norm(stream, gamma.shape, gamma, beta, eps).to(self.dtype)

    def rotary(self, qkv: Tensor, sequences: Sequences, heads: int, theta: float) -> Tensor:
        """Turns components i and i + d / 2 of each query and key, by the token's position times theta^(-2i / d)."""
        size = qkv.shape[1] // (3 * heads)
        angles = rotary_angles(theta, size, sequences.longest, qkv.device)[sequences.positions]
        cosines, sines = angles[:, None].chunk(2, 2)  # each [T, 1, d / 2]
        turning, values = qkv.split([2 * heads * size, heads * size], 1)
        low, high = turning.unflatten(1, (-1, size)).chunk(2, 2)
        turned = torch.cat([low * cosines - high * sines, high * cosines + low * sines], 2)
        return torch.cat([turned.flatten(1).to(qkv.dtype), values], 1)

    def attention(self, qkv: Tensor, settings: Attention, relative: Tensor | None = None) -> Tensor:
        """[T, H] from [T, 3H], whose columns are all queries, all keys, then all values.

        `relative` has the row `longest - 1 + key - query` for a pair: a bias for each head, or the columns of qkv.
        """
        sequences, heads, dropout, window, relative_kind = settings
        rows, index = padded(qkv, sequences)
        query, key, value = rows.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)  # each [B, heads, longest, d]
        places = torch.arange(sequences.longest, device=qkv.device)
        real = places < sequences.offsets.diff()[:, None, None, None]
        if window is not None:
            distances = (places[:, None] - places).abs()
            real = (real & (distances <= window)) | (distances == 0)  # padding sees itself, or its softmax is NaN
        scale, term = settings.scale(query.shape[-1]), None
        if relative is not None:
            pairs = sequences.longest - 1 + places - places[:, None]  # [queries, keys]
            is_bias = relative_kind is RelativeKind.BIAS
            term = relative.T[:, pairs] if is_bias else scale * _relative_products(query, key, relative, pairs)
        if qkv.is_cuda or not dropout.rate:
            mask = real if term is None else torch.where(real, term, -torch.inf)
            context = functional.scaled_dot_product_attention(query, key, value, mask, dropout.rate, scale=scale)
        else:
            scores = (query @ key.mT).float() * scale + (0 if term is None else term)
            scales, _ = padded(dropout_scales(dropout, sequences.longest, heads), sequences)
            context = (scores.masked_fill(~real, -torch.inf).softmax(-1) * scales.transpose(1, 2)).to(qkv.dtype) @ value
        return context.transpose(1, 2)[index].flatten(1)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss of [rows, classes], and how many rows are right. The backward pass may overwrite `logits`."""
        loss = functional.cross_entropy(logits.float(), labels, ignore_index=IGNORED, reduction="sum")
        return loss, (logits.argmax(1) == labels).sum()

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        """[tensors] fp64. PyTorch's fp32 `norm` of a word table is off in the third digit on a CPU; `sum` is not."""
        return torch.stack([tensor.square().sum() for tensor in tensors]).double()

    def adam_step(self, weight: Tensor, grad: Tensor, m: Tensor, v: Tensor, step: AdamStep) -> None:
        """Updates `weight`, `m` and `v`, and zeroes `grad`."""
        g = grad.mul_(step.grad_scale).add_(weight, alpha=step.l2)
        first = m.float().mul_(step.beta1).add_(g, alpha=1 - step.beta1)
        second = v.float().mul_(step.beta2).addcmul_(g, g, value=1 - step.beta2)
        x = (
            (first / step.correction1)
            .div_((second / step.correction2).sqrt_().add_(step.eps))
            .add_(weight, alpha=step.decay)
        )
        if step.max_weight_norm:
            weight_norm, x_norm = self.squared_norms([weight, x]).sqrt()
            x *= torch.where(weight_norm * x_norm > 0, weight_norm.clamp(max=step.max_weight_norm) / x_norm, 1.0)
        weight.sub_(x, alpha=step.rate)
        for stored, moment, key in (m, first, step.key), (v, second, step.key + 1):
            if stored.dtype != torch.float32:
                stored.copy_(round_stochastically(moment, key))
        grad.zero_()

    def sgd_step(self, weight: Tensor, grad: Tensor, velocity: Tensor, step: SgdStep) -> None:
        """Updates `weight` and `velocity`, and zeroes `grad`."""
        g = grad.mul_(step.grad_scale).add_(weight, alpha=step.l2)
        weight.sub_(velocity.mul_(step.momentum).add_(g, alpha=1 - step.dampening), alpha=step.rate)
        grad.zero_()


class CudaOps(Ops):
    """PyTorch's own operations on a GPU, whose attention pads each sequence to the longest."""

    name = "cuda"
    queues_work = True
    cuts_by_padded_size = True

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors))).double().square()
