"""The servers that are compared, and a load from wrk. Each listens on 127.0.0.1 alone, with its telemetry off."""

import base64
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
import venv
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import MINILM, ROOT, isolated
from benchmarks.serving_models import write_models
from briskbert.base.cores import usable_cores
from briskbert.base.files import atomic
from briskbert.data.examples import Array

FOLDER = ROOT / "build" / "serving"
MODELS, INFINITY, OPENVINO, LLAMA = (FOLDER / name for name in ("models", "infinity", "openvino", "llama"))
NAME, PATH = "minilm", "/v1/embeddings"
_QUIET = {"DO_NOT_TRACK": "1", "INFINITY_ANONYMOUS_USAGE_STATS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
_LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Contender:
    name: str
    is_int8: bool
    command: tuple[object, ...]  # without --host and --port
    batch_flag: str | None = None
    batch: int = 32
    variables: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        return f"{self.name}, {'int8' if self.is_int8 else 'float'}" + f", batch {self.batch}" * bool(self.batch_flag)


def ours(dtype: str) -> Contender:
    flags = "serve", "--init-from", f"{NAME}={MINILM}", "--device", "cpu", "--dtype", dtype
    return Contender("briskbert", dtype == "INT8", (sys.executable, "-m", "briskbert", *flags))


def install_peers() -> None:
    """Infinity needs older libraries than ours. llama.cpp comes from conda-forge, if there is a micromamba."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    if not MODELS.exists():
        with atomic(MODELS) as scratch:
            isolated(write_models, scratch)
    pip: list[str | Path] = [INFINITY / "bin/python", "-m", "pip", "install", "--quiet"]
    if not OPENVINO.exists():
        venv.create(INFINITY, with_pip=True)
        torch = f"torch=={version('torch').partition('+')[0]}"
        # BetterTransformer, its default, is gone from later releases of the first two. It also needs numpy 1.
        older = "optimum<1.25", "transformers<4.49", "pyarrow<22"
        subprocess.run([*pip, torch, "infinity-emb[server,torch,optimum,ct2]", *older], check=True)
        subprocess.run([*pip, "--no-deps", "--target", OPENVINO, "onnxruntime-openvino"], check=True)
    if not LLAMA.exists() and shutil.which("micromamba"):
        subprocess.run(["micromamba", "create", "-y", "-q", "-p", LLAMA, "-c", "conda-forge", "llama.cpp"], check=True)
    if LLAMA.exists() and not (MODELS / "q8_0.gguf").exists():
        files = MODELS / "f32.gguf", MODELS / "q8_0.gguf"
        subprocess.run([LLAMA / "bin/llama-quantize", *files, "q8_0"], check=True, capture_output=True)


def peers() -> list[Contender]:
    def infinity(name: str, folder: str, *flags: str, **variables: str) -> Contender:
        usual = "--served-model-name", NAME, "--url-prefix", "/v1", "--device", "cpu", "--log-level", "warning"
        command = (
            INFINITY / "bin/infinity_emb",
            "v2",
            "--model-id",
            MODELS / folder,
            *usual,
            "--no-model-warmup",
            *flags,
        )
        # What it converts stays in our build folder.
        variables |= {
            "HF_HUB_CACHE": str(FOLDER / "cache"),
            "INFINITY_HOME": str(FOLDER / "cache"),
            "HF_HUB_OFFLINE": "1",
        }
        is_int8 = "int8" in folder or "int8" in flags
        return Contender(f"Infinity on {name}", is_int8, command, "--batch-size", variables=tuple(variables.items()))

    def llama(kind: str) -> Contender:
        flags = "--embeddings", "--threads", usable_cores(), "--kv-unified", "--ubatch-size", 2048, "--cache-ram", 0
        command = LLAMA / "bin/llama-server", "--model", MODELS / f"{kind}.gguf", *flags, "--offline", "--log-disable"
        return Contender("llama.cpp", kind == "q8_0", command, "--parallel")

    onnx = "--engine", "optimum", "--pooling-method", "mean"
    as_it_is = *onnx, "--onnx-disable-optimize"
    return [
        infinity("PyTorch", "torch", "--engine", "torch", "--dtype", "float32"),
        infinity("PyTorch", "torch", "--engine", "torch", "--dtype", "int8", "--no-bettertransformer"),
        infinity("CTranslate2", "torch", "--engine", "ctranslate2", "--no-bettertransformer"),
        infinity("ONNX Runtime", "onnx", *onnx),
        infinity("ONNX Runtime", "onnx-int8", *as_it_is),
        infinity("ONNX Runtime, fused", "onnx-fused-int8", *as_it_is),
        infinity("OpenVINO", "onnx", *as_it_is, PYTHONPATH=str(OPENVINO)),
        infinity("OpenVINO", "onnx-int8", *as_it_is, PYTHONPATH=str(OPENVINO)),
        *(llama(kind) for kind in ("f32", "q8_0") if LLAMA.exists()),
    ]


def body_of(texts: Sequence[str]) -> str:
    """As OpenAI's client sends it."""
    return json.dumps({"model": NAME, "input": list(texts), "encoding_format": "base64"})


class Measured(NamedTuple):
    rate: float  # requests a second
    mean_ms: float
    p99_ms: float


@dataclass
class Running:
    process: "subprocess.Popen[bytes]"
    port: int
    start_seconds: float = field(init=False)

    def embed(self, texts: Sequence[str]) -> Array:
        request = urllib.request.Request(self.url, body_of(texts).encode(), {"content-type": "application/json"})
        with _LOOPBACK.open(request) as answer:
            return np.stack(
                [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.load(answer)["data"]]
            )

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}{PATH}"

    def megabytes(self, field: str = "VmHWM") -> float:
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024

    @contextmanager
    def awake(self) -> Iterator[None]:
        """It is stopped while others are measured, as an idle server may poll."""
        self.process.send_signal(signal.SIGCONT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGSTOP)

    def load(self, bodies: Path, clients: int, seconds: int) -> Measured:
        """Each client sends its next request as soon as it has an answer."""
        script = Path(__file__).with_name("serving.lua")
        command = [
            "wrk",
            "-t1",
            f"-c{clients}",
            f"-d{seconds}s",
            "--timeout",
            "60s",
            "-s",
            script,
            self.url,
            "--",
            bodies,
        ]
        with self.awake():
            rate, mean, p99, failed = json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])
            self.embed(["The next turn waits for whatever this one left in the queue. " * 3] * clients)
        assert not failed, f"{failed} requests failed"
        return Measured(rate, mean, p99)


@contextmanager
def started(contender: Contender) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    batch = [contender.batch_flag, contender.batch] if contender.batch_flag else []
    command = list(map(str, [*contender.command, *batch, "--host", "127.0.0.1", "--port", port]))
    variables, began = os.environ | _QUIET | dict(contender.variables), time.perf_counter()
    with (
        open(FOLDER / "log.txt", "ab") as log,
        subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            running = Running(process, port)
            with running.awake():
                while not _answers(running):
                    assert process.poll() is None, f"{contender} did not start. See {log.name}."
                    time.sleep(0.01)
                running.start_seconds = time.perf_counter() - began
            yield running
        finally:
            process.kill()


def _answers(running: Running) -> bool:
    try:
        return running.embed(["Is it ready?"]).size > 0
    except OSError:
        return False
