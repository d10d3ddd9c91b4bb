"""Writing a model in another format."""

import logging
from pathlib import Path

import torch

from briskbert.backends.popart.fixed_graph import fixed_graph
from briskbert.base.cores import thread_count
from briskbert.base.errors import InputError
from briskbert.base.files import atomic, refuse_existing
from briskbert.checkpoint import huggingface, onnx_file
from briskbert.checkpoint.checkpoint import LoadedModel
from briskbert.config.options import Options
from briskbert.graph.ops import OnnxOps
from briskbert.graph.serving import Int8Ops, serving_graph
from briskbert.model.weights import as_tensors
from briskbert.serve.load import open_model
from briskbert.spec.heads import EMBEDDER

log = logging.getLogger(__name__)


def _write(path: Path, to: str, model: LoadedModel, options: Options) -> None:
    spec, asked = model.spec, options.hardware.dtype
    if to == "huggingface":
        with atomic(path) as scratch:
            huggingface.write(scratch, model)
    elif to == "onnx":
        int8 = asked == "INT8" or (asked == "AUTO" and spec.quantization_aware)
        log.info(f"The graph's encoder computes in {'int8' if int8 else 'fp32'}.")
        onnx_file.write(path, serving_graph(spec, as_tensors(model.weights), Int8Ops if int8 else OnnxOps), model)
    elif not spec.family.is_original:
        raise InputError(f"--to popart is for the original BERT, and this is {spec.family.title}. Use --to onnx.")
    elif not spec.is_original:
        raise InputError(f"--to popart has no head for {spec.head.purpose}. Use --to onnx.")
    else:
        rows, length = options.run.batch_size if "batch_size" in options.given else 1, options.data.sequence_length
        onnx_file.write(path, fixed_graph(spec, as_tensors(model.weights), rows, length, options.mask_tokens), model)


def _refuse_occupied(output: Path, to: str) -> None:
    is_empty_folder = output.is_dir() and not output.is_symlink() and not any(output.iterdir())
    if not (is_empty_folder and to == "huggingface"):
        refuse_existing(output, "--output")


def convert(options: Options, output: Path, to: str | None = None) -> None:
    to = to or ("onnx" if output.suffix.lower() == ".onnx" else "huggingface")
    if (to == "huggingface") == (output.suffix.lower() in (".onnx", ".pt", ".bin", ".safetensors", ".ckpt", ".pb")):
        wanted = "a folder" if to == "huggingface" else "an .onnx file"
        raise InputError(f"{output}: --to {to} writes {wanted}. Name one in --output, or choose another --to.")
    if options.hardware.dtype not in ("AUTO", "FLOAT", "INT8" if to == "onnx" else ""):
        raise InputError(
            f"--dtype {options.hardware.dtype}: convert writes FLOAT, or INT8 with --to onnx. Choose one of those."
        )
    _refuse_occupied(output, to)
    torch.set_num_threads(thread_count(options.hardware.threads))
    options, checkpoint, model = open_model(options)
    _refuse_occupied(output, to)  # again, as a download may have taken long
    _write(output.absolute(), to, model, options)
    log.info(f"Wrote {output} ({to}).")
    if model.spec.head != EMBEDDER and (checkpoint.other_embedding or "embedding" in checkpoint.settings):
        log.warning(f"The copy lacks the modules of {checkpoint.source}, so it does not make that model's embeddings.")
    if model.tokenizer is None:
        log.warning("The model has no vocabulary. --vocab-file stores one with it.")
