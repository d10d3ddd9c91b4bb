"""sentence-transformers in each of its back ends: `export FOLDER MODEL TEXTS`, or `serve FOLDER NAME TEXTS`.

It runs in an environment of its own, as its ONNX and OpenVINO back ends need transformers 4. A server encodes all
texts for each line that it reads, and prints the seconds.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

# Each one's back end, and its file.
BACK_ENDS = {
    "PyTorch": ("torch", None),
    "ONNX": ("onnx", "onnx/model_O3.onnx"),
    "ONNX int8": ("onnx", "onnx/model_int8.onnx"),
    "OpenVINO": ("openvino", "openvino/openvino_model.xml"),
    "OpenVINO int8": ("openvino", "openvino/openvino_model_int8.xml"),
}


def export(folder: Path, name: str, texts: list[str]) -> None:
    import nncf
    import openvino
    import sentence_transformers
    import torch

    library: Any = sentence_transformers
    library.SentenceTransformer(name).save(str(folder))
    model = library.SentenceTransformer(str(folder), backend="onnx")
    library.export_optimized_onnx_model(model, "O3", str(folder))
    instructions = "avx512_vnni" if torch.cpu._is_vnni_supported() else "avx2"
    library.export_dynamic_quantized_onnx_model(model, instructions, str(folder), file_suffix="int8")
    library.SentenceTransformer(str(folder), backend="openvino").save_pretrained(str(folder))
    # Its own export of OpenVINO in int8 does the same, on texts that it downloads.
    samples = nncf.Dataset([dict(model.tokenizer([text], return_tensors="np")) for text in texts[:300]])
    plain = openvino.Core().read_model(folder / "openvino/openvino_model.xml")
    rounded = nncf.quantize(plain, samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(rounded, folder / "openvino/openvino_model_int8.xml")


def serve(folder: Path, name: str, texts: list[str]) -> None:
    from sentence_transformers import SentenceTransformer

    backend: Any = BACK_ENDS[name][0]
    settings = {"file_name": file} if (file := BACK_ENDS[name][1]) else {}
    model = SentenceTransformer(str(folder), device="cpu", backend=backend, model_kwargs=settings)
    model.encode(texts[:256])
    for _ in sys.stdin:
        started = time.perf_counter()
        model.encode(texts)
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    action, place, chosen, file_name = sys.argv[1:]
    {"export": export, "serve": serve}[action](Path(place), chosen, json.loads(Path(file_name).read_text()))
