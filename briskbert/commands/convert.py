"""Writing a model in another format."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch

from briskbert.base.errors import InputError
from briskbert.base.files import atomic, refuse_existing
from briskbert.base.machine import thread_count
from briskbert.checkpoint import huggingface
from briskbert.checkpoint.legacy import popart_onnx
from briskbert.config.options import Options
from briskbert.graph.builder import Builder
from briskbert.graph.int8 import Int8Layers
from briskbert.graph.layers import Layers
from briskbert.graph.models import fixed_graph, serving_graph
from briskbert.job.saved_model import SavedModel, open_model

log = logging.getLogger(__name__)


def _hugging_face(path: Path, model: SavedModel) -> None:
    with atomic(path) as scratch:
        huggingface.write(
            scratch,
            model.config,
            model.weights,
            model.tokenizer,
            model.checkpoint.stored_options,
            model.checkpoint.stated,
        )


def _onnx(path: Path, model: SavedModel, graph: Builder) -> None:
    popart_onnx.write(
        path, graph, huggingface.config_json(model.config, model.checkpoint.stored_options), model.tokenizer
    )


def _serving(path: Path, model: SavedModel) -> None:
    asked = model.options.hardware.dtype
    int8 = asked == "INT8" or (asked == "AUTO" and model.config.quantization_aware)
    log.info(f"The graph's encoder computes in {'int8' if int8 else 'fp32'}.")
    _onnx(path, model, serving_graph(model.config, model.weights, Int8Layers if int8 else Layers))


def _popart(path: Path, model: SavedModel) -> None:
    options = model.options
    rows = options.run.batch_size if "batch_size" in options.given else 1
    _onnx(
        path, model, fixed_graph(model.config, model.weights, rows, options.data.sequence_length, options.mask_tokens)
    )


WRITERS: dict[str, Callable[[Path, SavedModel], None]] = {
    "huggingface": _hugging_face,
    "onnx": _serving,
    "popart": _popart,
}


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
    model = open_model(options)
    _refuse_occupied(output, to)  # again, as a download may have taken long
    WRITERS[to](output.absolute(), model)
    log.info(f"Wrote {output} ({to}).")
    if model.tokenizer is None:
        log.warning("The model has no vocabulary. --vocab-file stores one with it.")
