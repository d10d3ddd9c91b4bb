"""Answering apart from training: without PyTorch, in copies of a model, and beside a run."""

import copy
import json
import pickle
import shutil
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import briskbert
from briskbert.families import FAMILIES
from briskbert.serve.processors import PROCESSORS, processor_class
from briskbert.spec.heads import MASKED_LM
from briskbert.training.loop import TrainingLoop
from tests.helpers import HEADS, ROOT, TASK_NAMES, write
from tests.test_families import publish

TEXTS = ["the [MASK] was good", "a [MASK] day"]
BACKENDS = ["engine", "pytorch"]


def inputs_for(task):
    return [("who", text) for text in TEXTS] if task in ("squad", "regression", "reranking") else TEXTS


def test_every_head_has_a_processor():
    assert set(HEADS) <= set(PROCESSORS) and all(processor_class(head).fields for head in PROCESSORS)


def test_every_task_and_family_answers_without_the_libraries_that_train(models):
    asked = {str(models / task): inputs_for(task) for task in TASK_NAMES}
    for family in FAMILIES:
        mask = publish(family, MASKED_LM, with_tokenizer=True) and briskbert.load("model").tokenizer.mask_token
        asked[str(Path("model").rename(family).absolute())] = [f"the {mask}"]
    script = """
import json, sys
import briskbert, briskbert.cli.predict
answers = [briskbert.load(name).predict(inputs) for name, inputs in json.loads(sys.argv[1]).items()]
print(json.dumps([answers, [name for name in sys.modules if "." not in name]]))
"""
    answers, modules = json.loads(subprocess.check_output([sys.executable, "-c", script, json.dumps(asked)], cwd=ROOT))
    assert answers == [briskbert.load(name).predict(inputs) for name, inputs in asked.items()]
    assert "tokenizers" in modules and not {"torch", "onnx", "sklearn", "scipy", "tensorboard"} & set(modules)


def test_the_light_install_asks_for_the_same_versions():
    full, light = (tomllib.loads((ROOT / path).read_text()) for path in ("pyproject.toml", "light/pyproject.toml"))
    assert set(light["project"]["dependencies"]) < set(full["project"]["dependencies"])
    assert light["project"]["optional-dependencies"].items() < full["project"]["optional-dependencies"].items()


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_pickle_and_a_copy_give_the_same_answers_from_any_folder(models, monkeypatch, task):
    shutil.copytree(models / task / "model", "here")
    model = briskbert.load("here", dtype="int8", sequence_length=40)
    pickled, expected = pickle.dumps(model), model.predict(inputs_for(task))
    monkeypatch.chdir(models)
    assert len(pickled) < 1000 and expected != briskbert.load(models / task, dtype="float").predict(inputs_for(task))
    for other in pickle.loads(pickled), copy.copy(model), copy.deepcopy(model):
        assert other.predict(inputs_for(task)) == expected and other.options.data.sequence_length == 40


@pytest.mark.parametrize("backend", BACKENDS)
def test_files_that_change_leave_a_model_as_it_was_and_its_pickle_refused(models, backend):
    file = shutil.copytree(models / "embedding/model", Path("here")) / "model.safetensors"
    model = briskbert.load("here", backend=backend)
    pickled, expected = pickle.dumps(model), model.embed(TEXTS)
    weights = safetensors.numpy.load(file.read_bytes())
    next(tensor for name, tensor in weights.items() if name.endswith("1.output.dense.weight"))[17, 5] += 1
    with open(file, "r+b") as stream:  # In place, which a mapping of the file would show.
        stream.write(safetensors.numpy.save(weights, {"format": "pt"}))
    np.testing.assert_array_equal(model.embed(TEXTS), expected)
    for reopen in lambda: pickle.loads(pickled), lambda: model.logits([2, 9, 3]):
        with pytest.raises(briskbert.InputError, match="no longer holds the model"):
            reopen()


def test_a_bad_request_costs_only_its_own_answer(cli, models):
    texts = [TEXTS[0], "nothing to fill", "[MASK] " * 600, TEXTS[1]]
    model = briskbert.load(models / "pretraining")
    first, unmasked, long, last = model.predict(texts)
    assert [first, last] == model.predict(TEXTS) and "no [MASK]" in unmasked["error"] and "Shorten" in long["error"]
    write("a.txt", "\n".join(texts))
    outcome = cli(f"predict --init-from {models}/pretraining --input-files a.txt --output a.jsonl", status=2)
    rows = [json.loads(line) for line in Path("a.jsonl").read_text().splitlines()]
    assert [bool(row.get("error")) for row in rows] == [False, True, True, False] and "2 of 4 rows" in outcome.log
    with pytest.raises(briskbert.InputError, match="to fill"):
        model.predict(texts[1:2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_model_answers_while_another_thread_trains(models, monkeypatch, backend):
    training, answered, step = threading.Event(), threading.Event(), TrainingLoop._step

    def held_step(*arguments):
        training.set()
        assert answered.wait(60)
        return step(*arguments)

    monkeypatch.setattr(TrainingLoop, "_step", held_step)
    folder = models / "classification"
    expected = briskbert.load(folder, backend=backend).predict(TEXTS)
    with ThreadPoolExecutor() as pool:
        run = pool.submit(briskbert.train, task="classification", init_from=folder, training_steps=1, max_examples=8)
        assert training.wait(60) and briskbert.load(folder, backend=backend).predict(TEXTS) == expected
        answered.set()
        assert run.result()["finished"]


def test_a_good_row_is_answered_after_any_number_of_bad_ones(cli, models):
    write("a.txt", "nothing to fill\n" * 600 + TEXTS[0])
    *bad, good = cli(f"predict --init-from {models}/pretraining --input-files a.txt", status=2).lines
    assert len(bad) == 600 and all("error" in row for row in bad) and good["masks"]


@pytest.mark.parametrize("task", TASK_NAMES)
def test_a_task_that_does_not_fit_the_outputs_is_refused(models, task):
    """Another task may only read the same outputs in another way, or pool the encoder's."""
    fitting = {"classification": {"multi_label"}, "multi_label": {"classification"}}
    fitting |= {"regression": {"multi_label", "reranking"}, "reranking": {"multi_label", "regression"}}
    for other in set(TASK_NAMES) - {task, "embedding"} - fitting.get(task, set()):
        with pytest.raises(briskbert.InputError, match=str(models / task)):
            briskbert.load(models / task, task=other).check_ready()


def test_a_runs_own_options_leave_answering_to_the_engine(models):
    model = briskbert.load(models / "tagging", config=str(models / "tagging/config.json"))
    assert model.session.description["backend"] == "engine"
