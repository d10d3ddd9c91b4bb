"""A model in each engine, set up as its own documentation recommends for latency."""

import platform
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

Feed = dict[str, np.ndarray]
Request = Callable[[], object]
DTYPES = {"fp32": "FLOAT", "bf16": "BFLOAT16", "int8": "INT8"}
ON_ARM = platform.machine() in ("aarch64", "arm64")


def feed_of(batch: int, length: int, seed: int = 0) -> Feed:
    ids = np.random.default_rng(seed).integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": (np.arange(length) > 9) + 0 * ids}


def write_onnx_runtime_models(model: Any, feed: Feed, folder: Path) -> None:
    """A model of transformers as plain.onnx, and from that as fp32.onnx and int8.onnx."""
    import onnx
    import torch
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    example = {name: torch.from_numpy(values) for name, values in feed.items()}
    axes = {name: {0: "batch", 1: "sequence"} for name in example}
    plain, config = folder / "plain.onnx", model.config
    torch.onnx.export(
        model, (), plain, kwargs=example, input_names=list(example), dynamic_axes=axes, opset_version=17, dynamo=False
    )
    fused = optimize_model(str(plain), "bert", num_heads=config.num_attention_heads, hidden_size=config.hidden_size)
    fused.save_model_to_file(str(folder / "fp32.onnx"))
    quantize_dynamic(
        folder / "fp32.onnx", folder / "int8.onnx", extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT}
    )


def write_models(name: str, folder: Path) -> None:
    """The same weights in every engine's format."""
    import nncf
    import openvino
    import transformers

    model = transformers.BertForQuestionAnswering.from_pretrained(name, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    write_onnx_runtime_models(model, feed_of(2, 128), folder)
    calibration = nncf.Dataset([feed_of(1, 128, seed) for seed in range(8)])
    plain = openvino.Core().read_model(folder / "plain.onnx")
    rounded = nncf.quantize(plain, calibration, subset_size=8, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(rounded, folder / "int8.xml")


@cache
def _loaded(load: Callable[..., Any], *arguments: Any, **settings: Any) -> Any:
    return load(*arguments, **settings)


def _briskbert(folder: Path, kind: str, feed: Feed) -> Request:
    import briskbert
    from briskbert.data.examples import Example, collate

    model = _loaded(briskbert.load, folder, dtype=DTYPES[kind], backend="engine")
    segments = feed["token_type_ids"] * (model.spec.segment_types > 1)
    batch = collate(list(map(Example, feed["input_ids"], segments)))
    return lambda: model.session.infer(batch)


def _pytorch(folder: Path, kind: str, feed: Feed) -> Request:
    import torch
    import transformers

    dtype = torch.bfloat16 if kind == "bf16" else torch.float32
    model = _loaded(transformers.AutoModelForQuestionAnswering.from_pretrained, folder, dtype=dtype)
    tensors = {name: torch.from_numpy(values) for name, values in feed.items()}

    def request() -> object:
        with torch.inference_mode():
            return model(**tensors)

    return request


def _onnx_runtime_session(folder: Path, kind: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if kind == "bf16":
        options.add_session_config_entry("mlas.enable_gemm_fastmath_arm64_bfloat16", "1")
    return onnxruntime.InferenceSession(folder / ("int8.onnx" if kind == "int8" else "fp32.onnx"), options)


def _onnx_runtime(folder: Path, kind: str, feed: Feed) -> Request:
    session = _loaded(_onnx_runtime_session, folder, kind)
    typed = {
        entry.name: feed[entry.name].astype(entry.type.removeprefix("tensor(")[:-1]) for entry in session.get_inputs()
    }
    return lambda: session.run(None, typed)


def _openvino(folder: Path, kind: str, feed: Feed) -> Request:
    import openvino

    core = openvino.Core()
    model = core.read_model(folder / ("int8.xml" if kind == "int8" else "plain.onnx"))
    model.reshape({name: list(values.shape) for name, values in feed.items()})  # it is quickest on fixed shapes
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "ENABLE_HYPER_THREADING": True}
    settings |= {"INFERENCE_PRECISION_HINT": "f32"} if kind == "fp32" else {}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(feed)


ENGINES: dict[str, tuple[Callable[[Path, str, Feed], Request], tuple[str, ...]]] = {
    "PyTorch": (_pytorch, ("fp32", "bf16")),
    "ONNX Runtime": (_onnx_runtime, ("fp32", *["bf16"] * ON_ARM, "int8")),
    "OpenVINO": (_openvino, ("fp32", "fp16" if ON_ARM else "bf16", "int8")),  # The second is its default type.
    "briskbert": (_briskbert, ("fp32", "bf16", "int8")),
}
