"""Records what a release writes and answers, for tests/test_released.py.

    python tests/released/record.py CHECKOUT tests/released/NAME

CHECKOUT is a built checkout of that release, and NAME its version. The files of a recorded release are never edited.
Two commits call themselves 0.1.0: the folder 0.1.0 is 88a49bc's, and the later one is named by its commit.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

COMMON = "--cache-dir cache --dtype float --threads 1"
NEW = "--num-layers 1 --hidden-size 8 --attention-heads 2 --max-positional-length 32 --new-vocab-size 100"
CORPUS = "--config preset.yaml --input-files corpus.txt --validation-files corpus.txt"
TUNE, SPLIT = "--config preset.yaml --init-from pretraining", "--validation-split 0.25"
NO_PRESET = "--init-from pretraining --batch-size 4 --lr-schedule constant --lr-warmup 0"
RUNS = {  # how each is trained, and what it is asked
    "pretraining": (f"{CORPUS} {NEW}", "'The boat is [MASK].'"),
    "modernbert": (
        f"{CORPUS} {NEW} --architecture modernbert --num-layers 2 --ff-size 8 --local-attention 4",
        "'The town is warm and the boat is [MASK].'",
    ),
    "squad": (
        f"{TUNE} --task squad --input-files questions.json --validation-files questions.json",
        "--input-files questions.json",
    ),
    "classification": (
        f"{TUNE} --task classification --input-files reviews.csv {SPLIT}",
        "--input-files reviews.csv --top 2",
    ),
    "regression": (
        f"{TUNE} --task regression --input-files pairs.tsv --validation-files pairs.tsv",
        "--input-files pairs.tsv",
    ),
    "multi_label": (
        f"{TUNE} --task multi_label --input-files topics.tsv --validation-files topics.tsv",
        "--input-files topics.tsv",
    ),
    "tagging": (f"{TUNE} --task tagging --input-files places.conll {SPLIT}", "'The boat is warm.' 'The road is wide'"),
    "embedding": (f"{TUNE} --task embedding --input-files triplets.tsv {SPLIT}", "'The boat is warm.' 'The road'"),
    "reranking": (f"{TUNE} --task reranking --input-files triplets.tsv {SPLIT}", "'The boat' --text-pair 'The road'"),
    "student": (
        f"{NO_PRESET} --teacher classification --input-files reviews.csv {SPLIT} --unlabelled-files corpus.txt",
        "--input-files reviews.csv --top 2",
    ),
    "long_texts": (
        f"{NO_PRESET} --task classification --input-files long.csv --validation-files long.csv --sequence-length 12",
        "--input-files long.csv --top 2",
    ),
}
CALLS = [  # a run, one of the model's methods that the manual shows, its arguments, and those that it names
    ["classification", "predict", [["The boat is warm", "The road is cold"]], {"top": 2}],
    ["classification", "predict", [[{"id": 7, "text": "The boat is warm"}]], {}],
    ["squad", "predict", [[["What is warm?", "The boat is warm."]]], {"top": 3}],
    ["classification", "logits", [[2, 20, 30, 3]], {}],
    ["pretraining", "logits", [], {"ids": [2, 20, 3, 4, 3], "segments": [0, 0, 0, 1, 1], "masked": [3]}],
    ["squad", "logits", [[2, 20, 3, 30, 3]], {}],
    ["tagging", "logits", [[2, 20, 30, 3]], {}],
    ["embedding", "logits", [[2, 20, 30, 3]], {}],
    ["embedding", "embed", [["The boat is warm", "The road"]], {}],
    ["embedding", "embed", [["warm"]], {"prompt": "The boat is ", "prompt_name": None}],
    ["embedding", "rank", ["The boat is warm", ["The road is cold", "The boat is warm.", "town"]], {}],
]
CALLER = """
import json, sys
import briskbert

calls = json.loads(sys.argv[1])
results = [getattr(briskbert.load(run, dtype="FLOAT"), name)(*given, **named) for run, name, given, named in calls]
print(json.dumps(results, default=lambda array: array.tolist()))
"""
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


def write_inputs(folder):
    things, words = ["boat", "town", "road", "train"], {"warm": "good", "cold": "bad", "wide": "good"}
    sentences = [[f"The {thing} is {word}." for word in words] for thing in things]
    reviews = [f"The {thing} is {word},{label}" for thing in things for word, label in words.items()]
    long = [f"The road is wide and the town is wide and the {review}" for review in reviews]
    reviews += [review.replace("The", "THE ") for review in reviews[:4]]  # copies, which a split may part
    topics = [
        f"The {thing} is {word}\t{';'.join(['travel'] * (thing != 'town') + ['weather'] * (word != 'wide'))}"
        for thing in things
        for word in words
    ]
    tags = {"boat": "B-VEHICLE", "train": "B-VEHICLE", "town": "B-PLACE", "road": "B-PLACE"}
    places = [f"The O\n{thing} {tags[thing]}\nis O\n{word} O\n. O\n" for thing in things for word in words]
    triplets = [
        f"The {thing} is {word}\t{word} {thing}\t{word} {things[at - 1]}"
        for at, thing in enumerate(things)
        for word in words
    ]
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
    (folder / "long.csv").write_text("\n".join(["text,label", *long, ""]))
    (folder / "topics.tsv").write_text("\n".join(["text\tlabels", *topics, ""]))
    (folder / "places.conll").write_text("\n".join(places + places[:4]))
    (folder / "triplets.tsv").write_text("\n".join(["anchor\tpositive\tnegative", *triplets, *triplets[:4], ""]))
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
    for name, (flags, questions) in RUNS.items():
        train = f"{COMMON} {flags} --run-dir {name}"
        predict = f"predict --init-from {name} --dtype float {questions}"
        briskbert(f"{train} --training-steps 2")
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(shutil.copytree(folder, Path(scratch, "copy")))
            briskbert(f"{train} --training-steps 4 --resume", copy)
            losses = [json.loads(line)["loss"] for line in (copy / name / "metrics.jsonl").read_text().splitlines()]
        answers = [json.loads(line) for line in briskbert(predict).splitlines()]
        runs[name] = {"train": train, "losses": losses, "predict": predict, "answers": answers}
    briskbert("convert --init-from classification --output serving.onnx")
    shutil.rmtree(folder / "logs")
    for entry in (folder / "cache").glob("*teacher-*"):  # whose key holds the release and this kind of machine
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()

    manual = " ".join(page.read_text() for page in [checkout / "README.md", *checkout.glob("docs/*.md")])
    documented, flags = set(re.findall(r"--[\w-]+", manual)), {}
    for command in "", "prepare", "predict", "convert", "inspect", "plot", "schedule", "sweep":
        lines = briskbert(f"{command} --help" + "-all" * (command in ("", "inspect"))).splitlines()
        offered = " ".join(line.strip().split("  ")[0] for line in lines if line.startswith("  -"))
        flags[command] = " ".join(name for name in re.findall(r"--[\w-]+", offered) if name in documented)
    results = json.loads(python("-c", CALLER, json.dumps(CALLS)))
    content = {"libraries": {name: version(name) for name in ("tokenizers", "sentencex")}, "runs": runs}
    content |= {"calls": [[*call, result] for call, result in zip(CALLS, results, strict=True)], "flags": flags}
    (folder / "recorded.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    record(*(Path(argument).resolve() for argument in sys.argv[1:]))
