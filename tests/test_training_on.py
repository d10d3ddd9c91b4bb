"""Training a model further keeps what it knew, and no task or setting is changed behind the user's back."""

import json
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch

from briskbert.config.presets import shipped_presets
from briskbert.config.resolve import make_options
from briskbert.data.readers.layouts import Question
from briskbert.spec import heads
from briskbert.tasks import TASKS
from briskbert.training.config import unset_keys
from briskbert.training.task_detection import check_pretraining_is_meant
from tests.helpers import SAMPLES, SHAPE, TINY, write

TUNED = [task.head for task in dict.fromkeys(TASKS.values()) if isinstance(task.head, heads.Head)]
WITH_NAMED_LABELS = [head.task for head in TUNED if head.has_labels and head != heads.REGRESSOR]


def data(task, name, labels):
    def record(number, label):
        text = f"the boat is warm {number}"
        if task == "TAGGING":
            return {"text": text, "spans": [{"start": 4, "end": 8, "label": label}]}
        return {"text": text} | (
            {"labels": [label] if number else labels} if task == "MULTI_LABEL" else {"label": label}
        )

    return write(name, "".join(json.dumps(record(*row)) + "\n" for row in enumerate(labels * 3)))


def head_rows(run):
    tensors = safetensors.torch.load_file(run.folder / "model/model.safetensors")
    rows = torch.cat([tensors["classifier.weight"], tensors["classifier.bias"][:, None]], 1)
    return dict(zip(run.json("model/config.json")["id2label"].values(), rows, strict=True))


@pytest.mark.parametrize("task", WITH_NAMED_LABELS)
def test_new_labels_are_added_and_the_old_rows_are_kept(cli, pretrained, task):
    week1, week2 = data(task, "1.jsonl", ["parcel", "billing", "login"]), data(task, "2.jsonl", ["parcel", "alarm"])
    first = cli(f"--task {task} --init-from {pretrained} --input-files {week1} --training-steps 2 --lr-warmup 0")
    for flags in "", f"--task {task}":
        command = f"{flags} --init-from {first.folder} --input-files {week2} --validation-files {week1} --epochs 1"
        second = cli(f"{command} --learning-rate 0 --calibrate false")
        before, after = head_rows(first), head_rows(second)
        assert list(after)[: len(before)] == list(before) and all(after[name].equal(before[name]) for name in before)
        assert after.keys() - before.keys() in ({"alarm"}, {"B-alarm", "I-alarm"})
        (warning,) = [line for line in second.log.splitlines() if "WARNING" in line and "no example" in line]
        assert "billing" in warning and "login" in warning and "Starting fresh" not in second.log


def test_a_model_that_knows_its_labels_gets_a_lower_rate_than_a_new_head(cli, pretrained):
    def trained(start, labels):
        files = data("CLASSIFICATION", "a.jsonl", labels)
        return cli(f"--task classification --init-from {start} --input-files {files} --training-steps 1")

    first = trained(pretrained, ["a", "b", "c"])
    runs = first, trained(first.folder, ["a", "b"]), trained(first.folder, ["x", "y", "z"])
    fresh, same, other = (run.json("config.json")["learning_rate"] for run in runs)
    assert fresh == other and same == pytest.approx(fresh / 4, rel=0.3)


@pytest.mark.slow
def test_the_classes_that_new_rows_lack_are_still_predicted(cli, hub):
    topics = {
        "fruit": "apples pears plums bananas grapes cherries peaches melons",
        "animal": "dogs cats horses cows sheep goats rabbits foxes",
        "city": "Paris London Rome Madrid Berlin Vienna Oslo Tokyo",
        "sport": "football tennis golf rugby hockey cricket boxing skiing",
    }

    def table(name, form, *labels):
        rows = [f"{form.format(word)},{label}\n" for label in labels for word in topics[label].split()]
        return write(name, "text,label\n" + "".join(rows))

    start = f"--task classification --init-from {hub('sentence-transformers/all-MiniLM-L6-v2')}"
    first = cli(f"{start} --input-files {table('1.csv', 'I like {}.', 'fruit', 'animal', 'city')}")
    files = table("2.csv", "We love {}.", "fruit", "sport"), table("3.csv", "They like {}.", *topics)
    scores = cli(f"--init-from {first.folder} --input-files {files[0]} --validation-files {files[1]}").scores
    assert {name: figures["recall"] >= 0.75 for name, figures in scores["per_class"].items()} == dict.fromkeys(
        topics, True
    )


@pytest.mark.parametrize("head", [head for head in TUNED if head.task != "PRETRAINING"], ids=str)
def test_labels_or_a_tuned_model_without_a_task_are_a_question(cli, pretrained, head):
    sample = SAMPLES / TASKS[head.task](None).usual_sample / "train.tsv" if head.problem_type else None
    sample = sample or SAMPLES / TASKS[head.task].samples[0]
    cli.refuses(
        f"--init-from {pretrained} --input-files {sample}", sample.name, head.task.lower(), "--task pretraining"
    )
    tuned = cli(f"--task {head.task} --init-from {pretrained} --training-steps 1 --max-examples 8 --no-validation")
    corpus = f"--init-from {tuned.folder} --input-files {SAMPLES}/corpus/validation.txt --training-steps 1"
    cli.refuses(corpus, f"tuned for {head.purpose}", f"--task {head.task.lower()}", "--task pretraining")
    assert "Pretraining leaves that behind" in cli(f"{corpus} --task pretraining").log


def test_a_labelled_table_is_a_corpus_once_the_user_says_so(cli):
    rows = [f"{row},The boat is warm. The road is number {row}.,{'ab'[row % 2]}\n" for row in range(20)]
    write("a.csv", "id,text,label\n" + "".join(rows))
    write("b.csv", "id,text\n" + "".join(row[:-3] + "\n" for row in rows))
    command = f"{TINY} --training-steps 1 --input-files"
    cli.refuses(f"{command} a.csv", "a.csv", "'label'")
    for files in "b.csv", "a.csv --text-field text", "a.csv --task pretraining --run-dir run":
        assert cli(f"{command} {files}").json("config.json")["task"] == "PRETRAINING"
    assert "Resuming after step 1" in cli(f"{command} a.csv --training-steps 2 --run-dir run --resume").log


ROWS = [
    {"id": row, "text": f"The boat number {row} is warm and the road is wide. It rains a lot.", "label": row % 2}
    | {"title": f"The long title of {row}", "url": f"http://example.org/{row}", "price": row * 1.37}
    | {"team": ["red", "blue"][row % 2], "priority": ["high", "low", "usual"][row % 3]}
    for row in range(30)
]


@pytest.mark.parametrize(
    ("name", "header", "line", "is_labelled"),
    [
        ("a.txt", "", "{text}", False),
        ("a.csv", "title,text", "{title},{text}", False),
        ("a.jsonl", "", '{{"id": {id}, "url": "{url}", "title": "{title}", "text": "{text}"}}', False),
        ("a.jsonl", "", '{{"text": "{text}", "meta": {{"source": "{team}"}}}}', False),
        ("a.tsv", "", "{text}\t{label}", True),
        ("a.txt", "", "{text}\t{label}", True),
        ("a.txt", "text\tlabel", "{text}\t{label}", True),
        ("a.txt", "", "__label__{label} {text}", True),
        ("a.csv", "id,text,team", "{id},{text},{team}", True),
        ("a.csv", "text,team,priority", "{text},{team},{priority}", True),
        ("a.csv", "text,price", "{text},{price:.2f}", True),
    ],
)
def test_a_corpus_is_told_from_labelled_data(name, header, line, is_labelled):
    write(name, "\n".join([header, *(line.format(**row) for row in ROWS)]).lstrip())
    with pytest.raises(Question, match="--task classification") if is_labelled else nullcontext():
        check_pretraining_is_meant(make_options(input_files=name), None)


def test_a_preset_switches_off_only_the_choices_that_it_states(cli, pretrained):
    def chosen(preset):
        flags = f"--config {write('p.json', json.dumps(preset))}" if preset else ""
        config = cli(f"{flags} --task regression --init-from {pretrained} --max-examples 4 --no-model-save").json(
            "config.json"
        )
        return config["learning_rate"], config["epochs"]

    rate, epochs = chosen(None)
    assert rate > 5e-5 and epochs > 3 and chosen({"log_level": "ERROR"}) == (rate, epochs)
    assert chosen({"learning_rate": 2e-5}) == (2e-5, epochs)


@pytest.mark.parametrize("name", shipped_presets())
def test_a_shipped_preset_states_its_recipe(name):
    options = make_options(name, input_files="a")
    assert unset_keys(options, options.run.task, has_checkpoint=True) == (
        {"sequence_length"} if name == "embedding" else set()
    )
    assert options.fine_tuning.long_texts == ("cut" if name.startswith("glue") else None)


def test_2020_leaves_nothing_to_choose():
    options = make_options(defaults="2020", task="MRPC")
    assert not unset_keys(options, options.run.task, has_checkpoint=True) and options.fine_tuning.long_texts == "cut"


def test_only_2020s_lines_show_an_accuracy_for_a_regression(cli):
    command = f"{SHAPE} --task regression --training-steps 1 --batches-per-step 1 --vocab-length 600"
    assert "Accuracy:" not in cli(command).log and "Accuracy:" in cli(f"{command} --defaults 2020").log
