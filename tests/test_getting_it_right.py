"""What helps with a classifier: its report, class weights, long texts, chosen settings, and training from Python."""

import json
import logging
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from sklearn import metrics

import briskbert
import briskbert.cli
from briskbert.config.presets import shipped_presets
from briskbert.report.history import read_history
from briskbert.report.plots import runs_figure
from tests.helpers import FINE_TUNING_TASKS, SAMPLES, in_transformers

ROWS = [
    (f"=the {noun} was {word}", word)
    for noun in ("soup", "room", "film", "road")
    for word in ("good", "good", "good", "bad", "cold")
]
FRAME = pandas.DataFrame(ROWS, columns=["text", "label"])


@pytest.fixture
def train(cli, pretrained):
    FRAME.to_csv("a.csv", index=False)
    return lambda flags: cli(
        f"--task classification --init-from {pretrained} --input-files a.csv --dtype float {flags}"
    )


def test_the_report_and_the_mistakes(cli, train):
    run = train("--validation-files a.csv --training-steps 3 --learning-rate 1e-2")
    answers = briskbert.load(run.folder, dtype="FLOAT").predict(FRAME)
    found = FRAME.assign(prediction=[a["label"] for a in answers], probability=[a["probability"] for a in answers])
    expected = metrics.classification_report(found["label"], found["prediction"], output_dict=True, zero_division=0)
    for name, row in run.scores["per_class"].items():
        assert list(row.values()) == pytest.approx(list(expected[name].values()))
    wrong, written = found[found["label"] != found["prediction"]], pandas.read_csv(run.folder / "mistakes.csv")
    assert len(wrong) and written["probability"].is_monotonic_decreasing
    written = written.sort_values("id")
    assert (list(written["id"]), list(written["text"])) == (list(wrong.index), list("'" + wrong["text"]))
    assert (list(written["truth"]), list(written["prediction"])) == (list(wrong["label"]), list(wrong["prediction"]))
    assert list(written["probability"]) == pytest.approx(list(wrong["probability"]), abs=1e-5)
    assert sum(count for *_, count in run.scores["confused"]) == len(wrong) and "precision  recall" in run.log
    titles = [axes.get_title() for axes in runs_figure([read_history(run.folder)]).axes]
    assert {"By class", "Commonest confusions"} <= set(titles)


@pytest.mark.parametrize(("flag", "weights"), [("balanced", [5 / 3, 5 / 3, 5 / 9]), ("Bad=4 good=.5", [4, 1, 0.5])])
def test_class_weights(train, flag, weights):
    run = train(
        "--training-steps 1 --learning-rate 0 --no-dropout --micro-batch-tokens 30 --calibrate false "
        f"--class-weights {flag}"
    )
    inputs = transformers.AutoTokenizer.from_pretrained(run.folder / "model")(
        list(FRAME["text"]), padding=True, return_tensors="pt"
    )
    labels = torch.tensor([["bad", "cold", "good"].index(label) for label in FRAME["label"]])
    logits = in_transformers(run.folder / "model")(**inputs).logits
    loss = torch.nn.functional.cross_entropy(logits, labels, torch.tensor(weights), reduction="none").mean()
    assert run.losses == pytest.approx([loss.item()], rel=1e-5)


def test_the_best_score_can_be_chosen(cli, train, pretrained):
    run = train(
        "--validation-files a.csv --training-steps 8 --steps-per-validation 1 --learning-rate 0.1 --best-score loss"
    )
    losses = [json.loads(line)["loss"] for line in (run.folder / "validation.jsonl").read_text().splitlines()]
    assert run.json("summary.json")["best_step"] == 1 + np.argmin(losses)
    command = f"--task classification --init-from {pretrained} --input-files a.csv --validation-split 0.2"
    cli.refuses(f"{command} --best-score pearson", "pearson", "matthews")
    cli.refuses(f"{command} --class-weights bda=2", "'bda'", "bad")


@pytest.mark.parametrize("way", ["head", "tail", "both", "windows"])
def test_long_texts(cli, train, way):
    text = " ".join((SAMPLES / "corpus/train.txt").read_text().split()[:30])
    pandas.concat([FRAME, pandas.DataFrame({"text": [text, text[9:]], "label": "bad"})]).to_csv("a.csv", index=False)
    run = train(
        f"--validation-files a.csv --training-steps 4 --learning-rate 1e-2 "
        f"--batch-size 3 --sequence-length 18 --long-texts {way}"
    )
    model, tokenizer = (
        briskbert.load(run.folder, dtype="FLOAT"),
        transformers.AutoTokenizer.from_pretrained(run.folder / "model"),
    )
    first, *ids, last = tokenizer(text).input_ids
    count = -(-(len(ids) - 16) // 12)
    starts = [(len(ids) - 16) * window // count for window in range(count + 1)]
    parts = {
        "head": [ids[:16]],
        "tail": [ids[-16:]],
        "both": [ids[:4] + ids[-12:]],
        "windows": [ids[s : s + 16] for s in starts],
    }[way]
    logits = torch.tensor(np.mean([model.logits([first, *part, last])["label"][0] for part in parts], 0))
    assert model.predict(["a", text])[1]["probability"] == pytest.approx(float(logits.softmax(0).max()), abs=1e-6)
    assert way in ("both", "windows") or tokenizer(text, truncation=True).input_ids[1:-1] == parts[0]
    assert run.scores["examples"] == 22 and ("are cut" in run.log) == (way != "windows")
    answers = model.predict(pandas.read_csv("a.csv"))
    assert list(run.json("predictions.json").values()) == [answer["label"] for answer in answers]


def test_settings_are_chosen_without_a_preset_and_a_stored_run_keeps_its_own(cli, train, pretrained):
    pandas.concat([FRAME, pandas.DataFrame({"text": ["the river " * 70], "label": "bad"})]).to_csv("a.csv", index=False)
    run = train("--no-model-save")
    assert "--learning-rate 0.0003 --epochs 8 --sequence-length 256" in run.log and "are cut" not in run.log
    assert [run.json("config.json")[key] for key in ("learning_rate", "epochs", "sequence_length")] == [0.0003, 8, 256]
    assert train("--config glue --no-model-save").json("config.json")["learning_rate"] == 2e-5
    train(
        "--learning-rate 5e-5 --epochs 3 --sequence-length 128 --steps-per-save 2 --run-dir old"
    )  # the former defaults
    unbroken = Path("old/model/model.safetensors").read_bytes()
    shutil.rmtree("old/checkpoints/step-3")
    resumed = train("--run-dir old --resume")
    assert "Resuming after step 2" in resumed.log and resumed.weights == unbroken


@pytest.mark.parametrize(
    "data",
    [FRAME, ROWS, FRAME.to_dict("records"), FRAME.to_dict("list"), Path("a.csv"), ["a.csv"]],
    ids=lambda d: type(d).__name__,
)
@pytest.mark.slow
def test_training_from_python_is_the_command_lines(train, pretrained, data):
    expected = train("--training-steps 2 --validation-files a.csv")
    before = torch.get_num_threads(), signal.getsignal(signal.SIGINT), logging.getLogger("briskbert").handlers
    options = {"task": "classification", "init_from": pretrained, "training_steps": 2, "dtype": "float"}
    summaries = [
        briskbert.train(input_files=data, validation_files=data, threads=threads, **options) for threads in (2, 1)
    ]
    assert summaries[0]["run_dir"] != summaries[1]["run_dir"] and summaries[1]["scores"] == expected.scores
    assert Path(summaries[1]["run_dir"], "model/model.safetensors").read_bytes() == expected.weights
    assert before == (torch.get_num_threads(), signal.getsignal(signal.SIGINT), logging.getLogger("briskbert").handlers)


@pytest.mark.parametrize(
    ("task", "rows", "score"),
    [
        ("multi_label", [("good soup", {"a", "b"}), ("cold", []), ("a road", np.array(["b"]))], "micro_f1"),
        ("tagging", [(["Ada", "saw"], ["B-P", "O"])], "f1"),
        ("tagging", [("Ada saw", [(0, 3, "P")])], "f1"),
        ("embedding", [("a", "the"), ("cold", "warm")], "recall_at_1"),
        ("embedding", [("a", "the", np.float32(1)), ("cold", "warm", 0.5)], "spearman"),
    ],
)
def test_rows_of_each_task_from_python(pretrained, task, rows, score):
    summary = briskbert.train(task=task, init_from=pretrained, input_files=rows, validation_files=rows, epochs=1)
    assert score in summary["scores"]
    card = Path(summary["run_dir"], "model/README.md").read_text()
    exec(card.split("```python")[1].split("```")[0].replace("FOLDER", f"{summary['run_dir']}/model"))


def test_python_raises_and_names_the_row(pretrained):
    options = {"task": "regression", "init_from": pretrained}
    with pytest.raises(briskbert.InputError, match=r"^input_files, row 2: the label 'x'"):
        briskbert.train(input_files=[("a", 1), ("b", "x")], **options)
    for data in [], FRAME[:0], {"text": ["a"], "label": []}, [("a", 1), 7], 7:
        with pytest.raises(briskbert.InputError, match="input_files"):
            briskbert.train(input_files=data, **options)
    with pytest.raises(briskbert.InputError, match="Did you mean epochs"):
        briskbert.train(epoch=3)


def test_the_help_is_short_and_true(cli, capfd):
    texts = {}
    for flag in "--help", "--help-all":
        with pytest.raises(SystemExit):
            briskbert.cli.main([flag])
        texts[flag] = capfd.readouterr().out
    assert len(texts["--help"].splitlines()) <= 60 and "--task classification" in texts["--help"][:200]
    flags = {word for word in texts["--help"].split() if word.startswith("--")} - {"--help:"}
    assert flags <= set(texts["--help-all"].replace(",", " ").split()) and "--help-all" in flags


@pytest.mark.parametrize("task", FINE_TUNING_TASKS)
@pytest.mark.slow
def test_each_task_is_timed_in_the_engine(cli, pretrained, task):
    preset = task.replace("tagging", "ner")
    choice = f"--config {preset}" if preset in shipped_presets() else f"--task {task}"
    run = cli(f"{choice} --init-from {pretrained} --training-steps 2")
    timed = cli(f"--init-from {run.folder} --low-latency-inference --dtype int8").json("summary.json")
    assert timed["backend"] == "engine" and timed["fp32_scores"].keys() == run.scores.keys()
    for flags in "--training-steps 2", "--low-latency-inference --batches-per-step 2":
        assert cli(f"--task {task} --init-from {run.folder} --generated-data --batch-size 2 {flags}").metrics
    assert "head" in cli(f"inspect {run.folder}").out
    cli(f"plot {run.folder} --output a.png")
