"""Compile every Triton kernel for real GPUs, without one. The interpreter accepts more than the compiler does."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from briskbert.ops.gpu.kernels import TritonOps
from briskbert.ops.settings import Activation, Attention, Dropout, Norm, Sequences
from briskbert.spec.relative import RelativeKind

LEAST_SHARED_MEMORY = 99 * 1024  # of any GPU from compute capability 8.0
CASES = (90, torch.bfloat16, 64, "Gelu"), (86, torch.float16, 128, "GeluErf"), (80, torch.float32, 128, "Silu")


def launch_each_kernel(dtype, head_size, activation):
    ops, width, tokens = TritonOps(dtype), 8 * head_size, torch.arange(96)
    ops.kernels.add_weight_gradient = lambda *_: None  # cuBLAS's
    table, weight, vector = (
        torch.ones(shape, requires_grad=True) for shape in [(99, width), (3 * width, width), width]
    )
    dropout, sequences = Dropout(0.1, tokens.int(), 0), Sequences(torch.tensor([0, 96]), tokens, 96)
    settings = Attention(sequences, 8, dropout)
    x = ops.dropout(ops.embed([table, table], [tokens, tokens]), dropout)
    y = ops.bias_activation(ops.attention(ops.linear(x, weight), settings), vector, Activation(activation))
    y = ops.add_norm(y, x, Norm(vector, dropout, vector, vector, 1e-5))
    turned = ops.rotary(ops.linear(y, weight), sequences, 8, 1e4)
    stream = ops.add_to_stream(y, ops.attention(turned, settings._replace(window=64)))
    for kind, heads in (RelativeKind.BIAS, 8), (RelativeKind.PRODUCTS, width // 64):
        relative = torch.ones(191, heads if kind is RelativeKind.BIAS else 3 * width, dtype=dtype)
        stream = stream + ops.attention(turned, Attention(sequences, heads, dropout, None, kind), relative)
    y = ops.bias_activation(ops.stream_norm(stream, vector, None, 1e-5), None, Activation(activation))
    y = ops.gated_activation(torch.cat([y, y], 1), Activation(activation))
    ops.cross_entropy(ops.linear(y, table, torch.ones(99, requires_grad=True)), tokens)[0].backward()


def main():
    run, needs = JITFunction.run, {}

    def only_compile(kernel, *arguments, grid, warmup, **settings):
        compiled = run(kernel, *arguments, grid=grid, warmup=True, **settings)
        key = compiled.name, compiled.metadata.target.arch
        needs[key] = max(needs.get(key, 0), compiled.metadata.shared)

    JITFunction.run = only_compile
    for capability, *case in CASES:
        driver = SimpleNamespace(
            get_current_device=lambda own=capability: own,
            get_current_stream=lambda _: 0,
            get_current_target=lambda own=capability: GPUTarget("cuda", own, 32),
        )
        triton.runtime.driver.set_active(driver)
        launch_each_kernel(*case)
    if excess := {kernel: size for kernel, size in needs.items() if size > LEAST_SHARED_MEMORY}:
        sys.exit(f"Too much shared memory for some GPUs: {excess}")
    print(f"{len(needs) // len(CASES)} Triton kernels compile, with at most {max(needs.values()):,} bytes shared.")


if __name__ == "__main__":
    main()
