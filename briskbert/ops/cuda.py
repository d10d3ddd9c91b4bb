"""The operations on a GPU: flash attention over unpadded tokens, and element-wise chains compiled into one kernel each.

Of PyTorch's routes to attention, `varlen_attn` has no dropout, and `scaled_dot_product_attention` needs padding and
leaves its flash kernel when given a mask. The ATen operator under both has neither limit, so it is called directly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from briskbert.ops.plain import Ops
from briskbert.ops.settings import Dropout, Sequences

_CHAINS = ("bias_activation", "add_norm", "cross_entropy")


class CudaOps(Ops):
    queues_work = True

    def __init__(self, dtype: torch.dtype, flash: bool, compiler: Callable[..., Any] | None) -> None:
        """`flash` needs a 16-bit type and compute capability 8.0. `compiler` is torch.compile, or None."""
        super().__init__(dtype)
        self.flash = flash
        self.name = "+".join(["cuda", *["flash"] * flash, *["compiled"] * bool(compiler)])
        if compiler:
            for chain in _CHAINS:
                setattr(self, chain, compiler(getattr(self, chain), dynamic=True))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Tensor cores want sizes in eights, which a vocabulary of 30,522 is not."""
        outputs, spare = len(weight), -len(weight) % 8
        if not spare or x.dtype == torch.float32:
            return super().linear(x, weight, bias)
        bias = None if bias is None else functional.pad(bias, (0, spare))
        return super().linear(x, functional.pad(weight.to(x.dtype), (0, 0, 0, spare)), bias)[:, :outputs]

    def attention(self, qkv: Tensor, bias: Tensor | None, sequences: Sequences, heads: int, dropout: Dropout) -> Tensor:
        head_size = qkv.shape[1] // (3 * heads)
        if not self.flash or head_size % 8 or head_size > 128:
            return super().attention(qkv, bias, sequences, heads, dropout)
        biased = qkv if bias is None else qkv + bias.to(qkv.dtype)
        query, key, value = biased.unflatten(1, (3, heads, head_size)).unbind(1)  # each [T, heads, head size]
        offsets, longest = sequences.offsets.int(), sequences.longest
        context: Tensor = torch.ops.aten._flash_attention_forward(
            query, key, value, offsets, offsets, longest, longest, dropout.rate, False, False
        )[0]
        return context.flatten(1)

    def squared_norms(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.stack(torch._foreach_norm(list(tensors))).double().square()
