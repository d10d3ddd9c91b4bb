"""Choosing the kernels, and checking them on this device before they are trusted."""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from briskbert.base.errors import InputError, first_line
from briskbert.ops.cpu import CpuInt8Ops, CpuOps
from briskbert.ops.functions import KernelOps
from briskbert.ops.gpu.flash import CudaOps, FlashOps
from briskbert.ops.int8 import LEVELS, NARROW_LEVELS, PlainInt8Ops
from briskbert.ops.library import Library, Unavailable, instruction_sets
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Activation, AdamStep, Dropout, Sequences

log = logging.getLogger(__name__)


def select_ops(name: str, dtype: torch.dtype) -> Ops:
    """For `--kernels name`. Kernels that fail their check give way to the next, down to plain PyTorch."""
    if name == "reference":
        return Ops(dtype)
    try:
        candidates = [
            Library(choice) for choice in (instruction_sets() if name == "auto" else dict.fromkeys([name, "portable"]))
        ]
    except Unavailable as reason:
        if name != "auto":
            raise InputError(f"--kernels {name}: {reason}. Use --kernels auto.") from None
        log.warning(f"Running on the plain PyTorch ops, which are slower: {reason}.")
        return Ops(dtype)
    portable = CpuOps(candidates[-1], dtype)
    for kernels in candidates[:-1]:
        ops = CpuOps(kernels, dtype)
        if agree(ops, portable):
            return ops
        log.warning(f"The {ops.name} kernels disagree with the portable ones on this CPU, so they are not used.")
    return portable


def select_int8_ops(name: str) -> Ops:
    """Activations are bf16 on every CPU, as that halves their traffic. Only the layers' products are in integers."""
    ops = select_ops(name, torch.bfloat16)
    ops.int8 = PlainInt8Ops(ops.dtype)
    if isinstance(ops, CpuOps):
        native = CpuInt8Ops(ops.library, ops.dtype)
        if agree(native, PlainInt8Ops(ops.dtype, LEVELS if ops.library.has_dot(torch.int8) else NARROW_LEVELS)):
            ops.int8 = native
        else:
            log.warning(f"The {ops.name} int8 kernels disagree with plain PyTorch on this CPU, so they are not used.")
    return ops


def select_cuda_ops(dtype: torch.dtype, device: torch.device) -> Ops:
    """From compute capability 8.0. What fails on this GPU, or disagrees with the CPU, gives way to the next."""
    routes = {"triton": _triton_ops, **({} if dtype == torch.float32 else {"flash": FlashOps})}
    for name, route in routes.items():
        try:
            ops = route(dtype)
            with _without_tf32():
                if agree(ops, Ops(), device):
                    return ops
            reason = "they disagree with plain PyTorch"
        except Exception as error:  # Triton, its C compiler and the driver each have errors of their own
            reason = first_line(error)
            if isinstance(error, subprocess.CalledProcessError):
                reason = "Triton's C compiler failed. It needs Python's headers, as in the package python3-dev"
        log.warning(f"The {name} kernels are not used, so the run is slower: {reason}.")
    return CudaOps(dtype)


def uses_tf32() -> bool:
    """Whether a GPU rounds the inputs of fp32 products to 10 bits, as some container images and callers ask."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@contextmanager
def _without_tf32() -> Iterator[None]:
    if not uses_tf32():
        yield
        return
    torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = True


def _triton_ops(dtype: torch.dtype) -> Ops:
    from briskbert.ops.gpu.kernels import TritonOps  # Triton comes only with PyTorch's CUDA builds for Linux

    return TritonOps(dtype)


def agree(one: Ops, other: Ops, device: torch.device | None = None) -> bool:
    """`one` runs on the device, and `other` on the CPU."""
    tolerance = 1e-4 if one.dtype == torch.float32 else 5e-2
    rate = 0.2 if isinstance(one, KernelOps) else 0.0  # PyTorch's own dropout on a GPU has other masks
    width = 32 if device else 38  # with partial vectors on a CPU
    pairs = zip(_exercise(one, width, rate, device), _exercise(other, width, rate, None), strict=True)
    return all(bool((a.cpu() - b).abs().max() <= tolerance * (1 + b.abs().max())) for a, b in pairs)


@torch.enable_grad()
def _exercise(ops: Ops, width: int, rate: float, device: torch.device | None) -> list[Tensor]:
    """Every operation, forward and backward. On the CPU that takes a millisecond."""
    generator = torch.Generator().manual_seed(0)
    shapes = (23, width), (3 * width, width), (3 * width,), (width,), (width,), (width,)
    table, weight, qkv_bias, bias, gamma, beta = parameters = [
        (0.3 * torch.randn(shape, generator=generator)).to(device).requires_grad_() for shape in shapes
    ]
    tokens = torch.arange(22, device=device)
    sequences = Sequences(torch.tensor([0, 19, 22], device=device), tokens % 19, 19)
    dropout = Dropout(rate, tokens.int(), 0)
    x = ops.dropout(ops.embed([table], [tokens]), dropout)
    context = ops.attention(ops.linear(x, weight, qkv_bias), sequences, 2, dropout)
    y = ops.add_norm(ops.bias_activation(context, bias, Activation("Gelu")), bias, dropout, x, gamma, beta, 1e-5)
    small = ops.activated_linear(y, bias, Activation("GeluErf"), weight)
    turned = ops.rotary(ops.linear(y, weight), sequences, 1, 100.0)
    stream = ops.add_to_stream(x, ops.attention(turned, sequences, 2, dropout, window=5))
    gated = ops.gated_activation(ops.stream_norm(stream, gamma, None, 1e-5), Activation("GeluErf"))
    loss = (
        gated.float().square().mean()
        + ops.cross_entropy(ops.linear(y, table), tokens)[0]
        + small.float().square().mean()
    )
    loss.backward()
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    results = [loss.detach(), ops.squared_norms(gradients), *(gradient.clone() for gradient in gradients)]
    step = AdamStep(0.1, 1.0, 0.9, 0.999, 0.1, 0.0, 0.01, 0.1, 0.001, 0.0, 0)
    ops.adam_step(table.detach(), gradients[0], table.new_zeros(shapes[0]), table.new_zeros(shapes[0]), step)
    return [*results, table.detach()]
