"""What each release wrote still opens, resumes and answers as it did, and what it offered is still there."""

import inspect
import json
import operator
import shutil
from importlib import import_module
from pathlib import Path

import pytest

import briskbert
from briskbert.config.resolve import make_options
from tests.helpers import ROOT, Outcome

RELEASE = ROOT / "tests/released/0.1.0"
RECORDED = json.loads((RELEASE / "recorded.json").read_text())


@pytest.fixture(autouse=True)
def released_files(scratch_folder):
    shutil.copytree(RELEASE, ".", dirs_exist_ok=True)


def near(value):
    """Other CPUs round differently."""
    if isinstance(value, dict):
        return {key: near(item) for key, item in value.items()}
    if isinstance(value, list):
        return [near(item) for item in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


@pytest.mark.parametrize("name", RECORDED["runs"])
def test_a_run_answers_and_resumes_as_it_did(cli, name):
    run = RECORDED["runs"][name]
    assert cli(run["predict"]).lines == near(run["answers"])
    assert "step-2 whole" in " ".join(cli(f"inspect {name}").out.split())
    resumed = cli(f"{run['train']} --training-steps 4 --resume")
    assert "Resuming after step 2" in resumed.log and resumed.losses == near(run["losses"])
    assert "Resuming after step 4" in cli(f"{run['train']} --training-steps 5 --resume").log


@pytest.mark.parametrize("name", RECORDED["runs"])
def test_a_runs_config_is_a_preset_that_repeats_it(cli, name):
    again = cli(f"--config {name}/config.json --run-dir again")
    assert again.losses == near(RECORDED["runs"][name]["losses"][:2])
    scores, recorded = again.scores, Outcome("", "", Path(name)).scores
    # An exponential, and a correlation of nearly equal predictions, magnify another CPU's rounding.
    for score in {"perplexity", "pearson"} & recorded.keys():
        assert scores.pop(score) == pytest.approx(recorded.pop(score), abs=5e-3)
    assert {name: scores[name] for name in recorded} == near(recorded)


@pytest.mark.parametrize("part", ["model", "model.onnx", "best", "checkpoints/step-2"])
def test_each_part_of_a_run_opens(part):
    answers = briskbert.load(f"classification/{part}", dtype="FLOAT").predict(["The boat is warm"], top=2)
    assert [{"id": "0"} | answers[0]] == near(RECORDED["runs"]["classification"]["answers"][:1])


def test_prepared_data_is_found_and_gives_the_same_losses(cli, monkeypatch):
    for module in "data.corpus", "job.vocabulary", "tasks.classification.task", "tasks.squad.task":
        monkeypatch.setattr(f"briskbert.{module}.version", RECORDED["libraries"].get)  # a cache's keys hold them
    entries = sorted(Path("cache").glob("[!.]*"))
    for run in RECORDED["runs"].values():
        fresh = cli(f"{run['train']}-again --training-steps 4")
        assert fresh.losses == near(run["losses"]) and "Tokenising" not in fresh.log and "Learning a" not in fresh.log
    assert sorted(Path("cache").glob("[!.]*")) == entries


def test_the_preset_means_what_it_meant():
    options = make_options("preset.yaml")
    assert [options[key] for key in ("task", "learning_rate", "epochs", "batch_size")] == ["PRETRAINING", 0.02, 3, 4]


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_every_flag_is_still_offered(command, capsys):
    with pytest.raises(SystemExit):
        import_module("briskbert.cli").main(
            [*command.split(), "--help-all" if command in ("", "inspect") else "--help"]
        )
    assert set(RECORDED["flags"][command].split()) <= set(capsys.readouterr().out.replace(",", " ").split())


@pytest.mark.parametrize("name", RECORDED["interface"])
def test_every_function_takes_the_arguments_that_it_took(name):
    module, attribute = name.split(":")
    parameters = inspect.signature(operator.attrgetter(attribute)(import_module(module))).parameters.values()
    now, before = [[p.name, p.default is p.empty] for p in parameters], RECORDED["interface"][name]
    assert now[: len(before)] == before and not any(required for _, required in now[len(before) :])
