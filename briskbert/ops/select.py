"""Chooses the kernels, and checks them on this device. Absent ones give way, and broken ones stop the run."""

import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from torch import Tensor

from briskbert.base.errors import InputError, RunError, whole_reason
from briskbert.base.native import Operands, Unavailable, chosen_instruction_set, next_instruction_set
from briskbert.ops.cpu import CpuInt8Ops, CpuOps
from briskbert.ops.functions import KernelOps
from briskbert.ops.int8 import LEVELS, NARROW_LEVELS, PlainInt8Ops
from briskbert.ops.library import Library
from briskbert.ops.plain import CudaOps, Ops
from briskbert.ops.settings import Activation, AdamStep, Attention, Dropout, Norm, Sequences
from briskbert.spec.relative import RelativeKind

log = logging.getLogger(__name__)


def select_ops(name: str, dtype: torch.dtype) -> Ops:
    """Returns the operations on a CPU for `--kernels name`."""
    if name == "reference":
        return Ops(dtype)
    try:
        ops = CpuOps(Library(chosen_instruction_set(name)), dtype)
    except Unavailable as reason:
        if name != "auto":
            raise InputError(f"--kernels {name}: {reason}. Use --kernels auto.") from None
        log.warning(f"Running on the plain PyTorch ops, which are slower: {reason}.")
        return Ops(dtype)
    if ops.name != "portable" and not agree(ops, CpuOps(Library("portable"), dtype)):
        raise _broken(ops.name, "they disagree with the portable ones on this CPU", next_instruction_set(ops.name))
    return ops


def select_int8_ops(name: str) -> Ops:
    """Activations are bf16 on every CPU, as that halves their traffic. Only the layers' products are in integers."""
    ops = select_ops(name, torch.bfloat16)
    ops.int8 = PlainInt8Ops(ops.dtype)
    if isinstance(ops, CpuOps):
        ops.int8 = CpuInt8Ops(ops.library, ops.dtype)
        levels = LEVELS if ops.library.has_instruction(Operands.INT8) else NARROW_LEVELS
        if not agree(ops.int8, PlainInt8Ops(ops.dtype, levels)):
            other = next_instruction_set(ops.name)
            raise _broken(f"{ops.name} int8", "they disagree with plain PyTorch on this CPU", other)
    return ops


def select_cuda_ops(dtype: torch.dtype, device: torch.device) -> Ops:
    """Returns the operations on a GPU of compute capability 8.0 or later."""
    if find_spec("triton") is None:  # It comes with PyTorch's CUDA builds for Linux.
        log.warning("Running on the plain PyTorch ops, which are slower: Triton is not installed.")
        return CudaOps(dtype)
    try:
        from briskbert.ops.gpu.kernels import TritonOps

        with _without_tf32():
            agrees = agree(ops := TritonOps(dtype), Ops(), device)
    except subprocess.CalledProcessError as error:
        raise _broken("Triton", "their C compiler needs Python's headers, as in the package python3-dev") from error
    except Exception as error:  # Triton and the driver each have errors of their own.
        raise _broken("Triton", whole_reason(error)) from error
    if not agrees:
        raise _broken("Triton", "they disagree with plain PyTorch on this GPU")
    return ops


def check_relative(ops: Ops, kind: RelativeKind, device: torch.device) -> None:
    """Only a model that has this term waits for the check, which on a GPU compiles further kernels."""
    if not isinstance(ops, KernelOps):
        return
    try:
        agrees = _alike(_relative_attention(ops, kind, device), _relative_attention(Ops(), kind, None), ops.dtype)
    except Exception as error:  # Triton and the driver each have errors of their own.
        raise _broken(ops.name, whole_reason(error)) from error
    if not agrees:
        raise _broken(ops.name, "their attention by relative position disagrees with plain PyTorch's")


def _broken(name: str, cause: str, other: str = "reference") -> RunError:
    return RunError(f"The {name} kernels failed their check: {cause}. --kernels {other} runs without them.")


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


def agree(one: Ops, other: Ops, device: torch.device | None = None) -> bool:
    """`one` runs on the device, and `other` on the CPU."""
    width = 32 if device else 38  # On a CPU, that leaves a partial vector.
    return _alike(_exercise(one, width, device), _exercise(other, width, None), one.dtype)


def _alike(results: list[Tensor], right: list[Tensor], dtype: torch.dtype) -> bool:
    tolerance, pairs = 1e-4 if dtype == torch.float32 else 5e-2, zip(results, right, strict=True)
    return all(bool((a.cpu() - b).abs().max() <= tolerance * (1 + b.abs().max())) for a, b in pairs)


@torch.enable_grad()
def _relative_attention(ops: Ops, kind: RelativeKind, device: torch.device | None) -> list[Tensor]:
    generator, tokens = torch.Generator().manual_seed(0), torch.arange(53, device=device)
    shapes = (53, 96), (99, 2 if kind is RelativeKind.BIAS else 96)
    qkv, table = (torch.randn(shape, generator=generator).to(device, ops.dtype).requires_grad_() for shape in shapes)
    sequences = Sequences(torch.tensor([0, 50, 53], device=device), tokens % 50, 50)
    context = ops.attention(qkv, Attention(sequences, 2, Dropout(0.2, tokens.int(), 0), None, kind), table)
    return [context.detach(), *torch.autograd.grad(context.float().square().sum(), [qkv, table])]


@torch.enable_grad()
def _exercise(ops: Ops, width: int, device: torch.device | None) -> list[Tensor]:
    """Every operation, forward and backward. On the CPU that takes a millisecond."""
    generator = torch.Generator().manual_seed(0)
    shapes = (23, width), (3 * width, width), (3 * width,), (width,), (width,), (width,)
    table, weight, qkv_bias, bias, gamma, beta = parameters = [
        (0.3 * torch.randn(shape, generator=generator)).to(device).requires_grad_() for shape in shapes
    ]
    tokens = torch.arange(22, device=device)
    sequences = Sequences(torch.tensor([0, 19, 22], device=device), tokens % 19, 19)
    dropout = Dropout(0.2, tokens.int(), 0)
    x = ops.dropout(ops.embed([table], [tokens]), dropout)
    context = ops.attention(ops.linear(x, weight, qkv_bias), Attention(sequences, 2, dropout))
    y = ops.add_norm(ops.bias_activation(context, bias, Activation("Gelu")), x, Norm(bias, dropout, gamma, beta, 1e-5))
    small = ops.activated_linear(y, bias, Activation("GeluErf"), weight)
    turned = ops.rotary(ops.linear(y, weight), sequences, 1, 100.0)
    stream = ops.add_to_stream(x, ops.attention(turned, Attention(sequences, 2, dropout, window=5)))
    gated = ops.gated_activation(ops.stream_norm(stream, gamma, None, 1e-5), Activation("GeluErf"))
    class_loss, _ = ops.cross_entropy(ops.linear(y, table), tokens)
    loss = gated.float().square().mean() + class_loss + small.float().square().mean()
    loss.backward()
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    results = [loss.detach(), ops.squared_norms(gradients), *(gradient.clone() for gradient in gradients)]
    step = AdamStep(0.1, 1.0, 0.9, 0.999, 0.1, 0.0, 0.01, 0.1, 0.001, 0.0, 0)
    ops.adam_step(table.detach(), gradients[0], table.new_zeros(shapes[0]), table.new_zeros(shapes[0]), step)
    return [*results, table.detach()]
