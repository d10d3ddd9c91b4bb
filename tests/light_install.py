"""For tests/install.sh. The full install runs `train`, and the light one then runs `answer` in the same folder."""

import json
import subprocess
import sys
import urllib.request
from importlib.util import find_spec
from pathlib import Path

import briskbert


def command(*arguments):
    return subprocess.run([Path(sys.executable).with_name("briskbert"), *arguments], capture_output=True, text=True)


def answers(task):
    reads_pairs = task in ("SQUAD", "REGRESSION", "RERANKING")
    texts = ["--question", "Who?", "--context", "Ada did."] if reads_pairs else ["Ada went to [MASK]."]
    done = command("predict", "--init-from", task, *texts)
    assert done.returncode == 0 and "error" not in json.loads(done.stdout), done
    return done.stdout


def train():
    from briskbert.tasks import TASKS

    tasks = {task: name for name, task in reversed(TASKS.items())}.values()
    for task in tasks:
        short = {"training_steps": 2, "max_examples": 16, "no_validation": True, "log_level": "ERROR"}
        briskbert.train(task=task, init_from="wheel", run_dir=task, **short)
    Path("answers.json").write_text(json.dumps({task: answers(task) for task in tasks}))


def answer():
    assert not any(map(find_spec, ("torch", "onnx", "scipy")))
    expected = json.loads(Path("answers.json").read_text())
    assert len(expected) > 1 and {task: answers(task) for task in expected} == expected
    assert briskbert.load("EMBEDDING", dtype="int8").embed(["Hello."]).any()
    Path("rows.csv").write_text("text\nThe soup was cold.\n")
    assert not command("predict", "--init-from", "TAGGING", "--input-files", "rows.csv", "-o", "out.csv").returncode
    serving = [Path(sys.executable).with_name("briskbert"), "serve", "--init-from", *expected, "--port", "0"]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if "Serving" in line).split()[-1]
            local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            answered = json.load(local.open(f"{url}/models/TAGGING/answer", b'{"inputs": "Ada went to [MASK]."}'))
            assert answered == [json.loads(expected["TAGGING"])] and b"<textarea" in local.open(url).read()
        finally:
            server.terminate()
    for needs_more in (
        "--config pretrain_tiny",
        "predict --init-from TAGGING --backend pytorch Hello",
        "predict --init-from CLASSIFICATION/model.onnx Hello",
        "convert --init-from TAGGING --output out.onnx",
        *("inspect rows.csv", "plot TAGGING", "prepare", "sweep latency"),
    ):
        done = command(*needs_more.split())
        assert done.returncode == 2 and "pip install ." in done.stderr and "Traceback" not in done.stderr, done


{"train": train, "answer": answer}[sys.argv[1]]()
