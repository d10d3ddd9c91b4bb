"""Records what a release writes and answers, for tests/test_released.py.

    python tests/released/record.py CHECKOUT tests/released/VERSION

CHECKOUT is a built checkout of that release. A folder that is recorded here is never edited afterwards.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

COMMON = "--config preset.yaml --cache-dir cache --dtype float --threads 1"
NEW = "--num-layers 1 --hidden-size 8 --attention-heads 2 --max-positional-length 32 --new-vocab-size 100"
RUNS = {
    "pretraining": f"{NEW} --input-files corpus.txt --validation-files corpus.txt",
    "classification": "--task classification --init-from pretraining --input-files reviews.csv --validation-split 0.25",
    "regression": "--task regression --init-from pretraining --input-files pairs.tsv --validation-files pairs.tsv",
    "squad": "--task squad --init-from pretraining --input-files questions.json --validation-files questions.json",
}
QUESTIONS = {
    "pretraining": "'The boat is [MASK].'",
    "classification": "--input-files reviews.csv --top 2",
    "regression": "--input-files pairs.tsv",
    "squad": "--input-files questions.json",
}
PRESET = """\
format_version: 1
extends: glue
task: pretraining
sequence_length: 32
batch_size: 4
optimizer:
  learning_rate: 2e-2
  lr_schedule: constant
  lr_warmup: 0
"""
INTERFACE = """
import inspect, json
import bert_app, bert_data, bert_model, bert_optimizer, bert_tf_loader, briskbert, utils
from briskbert.job import predictor

def parameters(function):
    return [[p.name, p.default is p.empty] for p in inspect.signature(function).parameters.values()]

found = {"briskbert:load": parameters(briskbert.load)}
for module in bert_app, bert_data, bert_model, bert_optimizer, bert_tf_loader, utils, predictor:
    for name, value in vars(module).items():
        if not name.startswith("_") and callable(value) and getattr(value, "__module__", "") == module.__name__:
            found[f"{module.__name__}:{name}"] = parameters(value)
            for method, function in vars(value).items() if inspect.isclass(value) else ():
                if inspect.isfunction(function) and not method.startswith("_"):
                    found[f"{module.__name__}:{name}.{method}"] = parameters(function)
print(json.dumps(found))
"""


def write_inputs(folder):
    things, words = ["boat", "town", "road", "train"], {"warm": "good", "cold": "bad", "wide": "good"}
    sentences = [[f"The {thing} is {word}." for word in words] for thing in things]
    reviews = [f"The {thing} is {word},{label}" for thing in things for word, label in words.items()]
    pairs = [f"The {a} is warm\tThe {b} is warm\t{1 + 3 * (a == b)}" for a in things[:3] for b in things[:3]]
    questions = [
        {
            "id": f"{thing}-{word}",
            "question": f"What is {word}?",
            "context": f"The {thing} is warm.",
            "answers": answers,
        }
        for thing in things
        for word, answers in (("warm", [{"text": thing, "answer_start": 4}]), ("cold", []))
    ]
    (folder / "corpus.txt").write_text("\n\n".join(map("\n".join, sentences)) + "\n")
    (folder / "reviews.csv").write_text("\n".join(["text,label", *reviews, ""]))
    (folder / "pairs.tsv").write_text("\n".join(["sentence1\tsentence2\tscore", *pairs, ""]))
    (folder / "questions.json").write_text(json.dumps(questions) + "\n")
    (folder / "preset.yaml").write_text(PRESET)


def record(checkout, folder):
    def python(*arguments, cwd=folder):
        environment = os.environ | {"PYTHONPATH": str(checkout), "COLUMNS": "1000"}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=cwd, env=environment, stdout=subprocess.PIPE, check=True
        )
        return done.stdout.decode()

    def briskbert(command, cwd=folder):
        return python(str(checkout / "bert.py"), *shlex.split(command), cwd=cwd)

    folder.mkdir()
    write_inputs(folder)
    runs = {}
    for name, flags in RUNS.items():
        train = f"{COMMON} {flags} --run-dir {name}"
        predict = f"predict --init-from {name} --dtype float {QUESTIONS[name]}"
        briskbert(f"{train} --training-steps 2")
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(folder, Path(scratch, "copy")))
            briskbert(f"{train} --training-steps 4 --resume", copy)
            losses = [json.loads(line)["loss"] for line in (copy / name / "metrics.jsonl").read_text().splitlines()]
        answers = [json.loads(line) for line in briskbert(predict).splitlines()]
        runs[name] = {"train": train, "losses": losses, "predict": predict, "answers": answers}
    shutil.rmtree(folder / "logs")
    flags = {}
    for command in "", "prepare", "predict", "convert", "inspect", "plot", "schedule", "sweep":
        lines = [line for line in briskbert(f"{command} --help").splitlines() if line.startswith("  -")]
        names = (word.rstrip(",") for line in lines for word in line.strip().split("  ")[0].split())
        flags[command] = " ".join(name for name in names if name.startswith("-"))
    content = {"libraries": {name: version(name) for name in ("tokenizers", "sentencex")}, "runs": runs}
    content |= {"flags": flags, "interface": json.loads(python("-c", INTERFACE))}
    (folder / "recorded.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    record(*(Path(argument).resolve() for argument in sys.argv[1:]))
