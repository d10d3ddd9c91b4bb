"""The device, the compute type, the kernels and the cut: chosen from options and hardware, never from a timing."""

import logging

import torch

from briskbert.backends.pytorch.gpus import has_usable_gpu, why_gpu_is_unusable
from briskbert.backends.training import RunSpec
from briskbert.base.errors import InputError
from briskbert.base.machine import may_use, memory_gb
from briskbert.base.native import Operands, has_bf16_kernels, has_engine
from briskbert.config.sections import DeviceOptions
from briskbert.ops.cpu import CpuOps
from briskbert.ops.plain import CudaOps, Ops
from briskbert.ops.select import select_cuda_ops, select_int8_ops, select_ops
from briskbert.spec.relative import RelativeKind
from briskbert.spec.tensors import WORD_TABLE

log = logging.getLogger(__name__)

DTYPES = {"FLOAT": torch.float32, "BFLOAT16": torch.bfloat16, "FLOAT16": torch.float16}


def choose_device(asked: DeviceOptions) -> torch.device:
    if asked.device == "cuda" and not has_usable_gpu():
        reason = why_gpu_is_unusable() or "PyTorch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        raise InputError(f"--device cuda: {reason} --device cpu runs without one.")
    return torch.device("cuda" if asked.device != "cpu" and has_usable_gpu() else "cpu")


def _cpu_has_bf16() -> bool:
    """PyTorch's own ops need AVX-512 BF16. Our kernels also have it on Arm."""
    if torch.cpu._is_avx512_bf16_supported() and may_use("avx512"):
        return True
    return has_engine() and has_bf16_kernels()


def choose_dtype(asked: str, device: torch.device) -> str:
    if asked == "INT8":
        if device.type == "cuda":
            raise InputError("--dtype INT8 trains on CPUs alone. Leave it out to use the GPU, or add --device cpu.")
        return asked
    if device.type == "cuda":
        native, has_bf16 = ["FLOAT", "FLOAT16"], torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native, has_bf16 = ["FLOAT"], _cpu_has_bf16()
    if has_bf16:
        native.insert(0, "BFLOAT16")
    if asked not in ("AUTO", *native):
        log.warning(f"This {device.type.upper()} only emulates {asked}, so the run uses {native[0]}, which is faster.")
    return asked if asked in native else native[0]


def choose_ops(run_spec: RunSpec, device: torch.device, dtype_name: str) -> Ops:
    kernels = run_spec.runtime.hardware.kernels
    if dtype_name == "INT8":
        return select_int8_ops(kernels)
    dtype = DTYPES[dtype_name]
    if device.type == "cpu":
        return select_ops(kernels, dtype)
    if kernels not in ("auto", "reference"):
        log.warning(f"No effect here: --kernels {kernels} (for CPUs).")
    uses_triton = kernels != "reference" and torch.cuda.get_device_capability(device) >= (8, 0)
    return select_cuda_ops(dtype, device) if uses_triton else CudaOps(dtype)


def choose_kept_tokens(run_spec: RunSpec, device: torch.device) -> int:
    """For a loss over the whole update: the tokens whose activations a quarter of a CPU's memory holds.

    A GPU's micro-batch fills its memory already, and a user who sets the cut or recomputes wants to save some.
    """
    runtime, spec = run_spec.runtime, run_spec.spec
    if device.type != "cpu" or run_spec.world.everyone.size > 1:
        return 0
    if runtime.recomputes or runtime.hardware.micro_batch_tokens or spec.quantization_aware:
        return 0
    floats = spec.num_layers * (8 * spec.hidden_size + (3 if spec.gated else 2) * spec.ff_size)
    return int(memory_gb() * 2**30 / 4 / (4 * floats))


def choose_micro_batch_tokens(run_spec: RunSpec, device: torch.device, ops: Ops) -> int:
    """On a CPU, enough rows for matrix products to run at full rate. On a GPU, what half of the free memory holds.

    A token of BERT-base keeps 0.6 MB of fp32 activations for the backward pass, so its 2,048 tokens take 1.2 GB.
    """
    runtime, spec, dtype = run_spec.runtime, run_spec.spec, ops.dtype
    if runtime.hardware.micro_batch_tokens:
        return runtime.hardware.micro_batch_tokens
    if device.type == "cpu":
        # Without BF16, an int8 run multiplies with the word table in fp32, whose copies take some of the room.
        has_bf16 = isinstance(ops, CpuOps) and ops.library.has_instruction(Operands.BFLOAT16)
        of_base = 1408 if ops.int8 and spec.predicts_words and not has_bf16 else 2048
        of_base *= 2 if spec.relative_kind is RelativeKind.PRODUCTS else 1  # Each micro-batch projects their table.
        most = 4096 if runtime.trains else 2048  # Forward passes alone gain nothing from more.
        return max(min(most, of_base * 768 // spec.hidden_size), 64 * torch.get_num_threads())
    free, total = torch.cuda.mem_get_info(device)
    # In eighths of the card, so that a little more or less held elsewhere changes neither the cut nor its rounding.
    memory = max(1, round(8 * (free + torch.cuda.memory_reserved(device)) / total)) * total // 8
    encoder = sum(tensor.size for tensor in spec.tensors.values() if tensor.layer is not None)
    weights = 20 * (spec.tensors[WORD_TABLE].size + encoder)  # with gradients, moments and a copy in 16 bits
    layer = 24 * spec.hidden_size + (6 if spec.gated else 4) * spec.ff_size
    if spec.quantization_aware:  # rounding keeps fp32 copies of each product's input and weight
        layer, weights = layer + 160 * spec.hidden_size // dtype.itemsize, weights + 16 * encoder
    kept = layer + spec.num_layers * spec.hidden_size if runtime.recomputes else spec.num_layers * layer
    per_token = kept * dtype.itemsize + 2 * spec.vocab_length
    return max(512, (memory - weights // run_spec.world.stages.size) // 2 // per_token // 512 * 512)
