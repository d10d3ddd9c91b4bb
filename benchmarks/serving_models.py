"""Writes a sentence-transformers folder's model in the forms that the peer servers read."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy
from huggingface_hub import hf_hub_download, snapshot_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.common import MINILM

ONNX_FOLDERS = "onnx", "onnx-int8", "onnx-fused-int8"


def write_models(folder: Path) -> None:
    """Infinity takes whichever ONNX file a folder has, so each gets a folder of its own."""
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    shutil.copytree(snapshot_download(MINILM, allow_patterns=wanted), folder / "torch")
    for name in ONNX_FOLDERS:
        shutil.copytree(folder / "torch", folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
    plain, fused = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), folder / "fused.onnx"
    shutil.copy(plain, folder / "onnx/model.onnx")
    quantize_dynamic(folder / "onnx/model.onnx", folder / "onnx-int8/model.onnx", weight_type=QuantType.QInt8)
    optimize_model(str(folder / "onnx/model.onnx"), "bert", opt_level=0).save_model_to_file(str(fused))
    settings = {"weight_type": QuantType.QInt8, "extra_options": {"DefaultTensorType": 1}}
    quantize_dynamic(fused, folder / "onnx-fused-int8/model.onnx", **settings)
    _write_gguf(folder / "torch", folder / "f32.gguf")


def _write_gguf(source: Path, target: Path) -> None:
    config, writer = json.loads((source / "config.json").read_text()), gguf.GGUFWriter(target, "bert")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_tokenizer_model("bert")
    # llama.cpp marks the start of a word, where WordPiece marks the pieces that go on with one.
    pieces = (source / "vocab.txt").read_text().splitlines()
    is_special = [len(piece) > 2 and piece[0] + piece[-1] == "[]" for piece in pieces]
    marked = (piece[2:] if piece.startswith("##") else f"▁{piece}" for piece in pieces)
    writer.add_token_list(
        [piece if special else word for piece, word, special in zip(pieces, marked, is_special, strict=True)]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in safetensors.numpy.load_file(source / "model.safetensors").items():
        if not name.startswith("pooler") and "position_ids" not in name:
            writer.add_tensor(str(names.get_name(name, (".weight", ".bias"))), tensor.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
