"""PyTorch's own GPU operations, with flash attention over unpadded tokens.

Of PyTorch's routes to attention, `varlen_attn` has no dropout, and `scaled_dot_product_attention` needs padding and
leaves its flash kernel when given a mask. The ATen operator under both has neither limit, so it is called directly.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from briskbert.ops.plain import Ops
from briskbert.ops.settings import Dropout, Sequences


class CudaOps(Ops):
    name = "cuda"
    queues_work = True
    cuts_by_padded_size = True

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors))).double().square()


class FlashOps(CudaOps):
    """For a 16-bit type, from compute capability 8.0."""

    name = "flash"
    cuts_by_padded_size = False

    def attention(
        self, qkv: Tensor, sequences: Sequences, heads: int, dropout: Dropout, window: int | None = None
    ) -> Tensor:
        head_size = qkv.shape[1] // (3 * heads)
        if head_size % 8 or head_size > 128:
            return super().attention(qkv, sequences, heads, dropout, window)
        query, key, value = qkv.unflatten(1, (3, heads, head_size)).unbind(1)  # each [T, heads, head size]
        offsets, longest = sequences.offsets.int(), sequences.longest
        context: Tensor = torch.ops.aten._flash_attention_forward(
            query,
            key,
            value,
            offsets,
            offsets,
            longest,
            longest,
            dropout.rate,
            False,
            False,
            window_size_left=window,
            window_size_right=window,
        )[0]
        return context.flatten(1)
