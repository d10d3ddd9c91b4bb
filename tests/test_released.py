"""What each release wrote still opens, resumes and answers as it did, and what its manual shows is still there."""

import inspect
import json
import operator
import shutil
from importlib import import_module, metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import briskbert
from briskbert.cli import main
from briskbert.config.flags import Parser
from briskbert.config.resolve import make_options
from briskbert.tasks import TASKS
from tests.helpers import ROOT, Outcome

RECORDED = {
    path.parent.name: json.loads(path.read_text()) for path in sorted(ROOT.glob("tests/released/*/recorded.json"))
}
RUNS = [(release, name) for release, recorded in RECORDED.items() for name in recorded["runs"]]
# Graphcore's names, each with its arguments in their order.
NAMES_OF_2020 = {
    "bert:main": "args",
    "bert:bert_config_from_args": "args",
    "bert:setup_logger": "log_level",
    "bert:Iteration": "args batches_per_step steps_per_epoch writer recording_steps",
    "bert:set_library_seeds": "seed",
    "bert:bert_pretrained_initialisers": "config args",
    "bert:bert_add_inputs": "args model",
    "bert:get_bert_dataset": "model args inputs embedding_dict positional_dict merge_both_embeddings",
    "utils:parse_bert_args": "args_string",
    "utils:get_validation_args": "args",
    "utils:load_initializers_from_onnx": "model_path",
    "utils:save_model_statistics": "model_path writer i",
    "bert_model:get_model": "config mode block initializers",
    "bert_model:Bert": "config builder initializers execution_mode",
    "bert_model:Bert.build_graph": "self indices positions segments masks",
    "bert_optimizer:Schedule": "mode schedule param default_value",
    "bert_optimizer:BaseOptimizerFactory": "args iteration tensors",
    "bert_optimizer:ScheduledOptimizerFactory": "args iteration tensors",
    "bert_optimizer:ScheduledOptimizerFactory.create": "self",
    "bert_optimizer:ScheduledOptimizerFactory.should_update": "self iteration",
    "bert_optimizer:ScheduledOptimizerFactory.update_and_create": "self iteration",
    "bert_tf_loader:get_tf_mapping": "config task",
    "bert_tf_loader:load_initializers_from_tf": "file_path is_checkpoint config task",
    "bert_tf_loader:load_model_from_tf": "file_path is_checkpoint config indices positions segments task builder",
    "bert_data:tokenization.FullTokenizer": "vocab_file do_lower_case",
    "bert_data:get_pretraining_dataset": "tensor_shapes input_files sequence_length mask_tokens vocab_length "
    "batch_size batches_per_step replication_factor accumulation_factor duplication_factor shuffle generated_data "
    "epochs_to_cache start_data_at_epoch",
    "bert_data:get_squad_dataset": "tensor_shapes input_file output_dir sequence_length vocab_file vocab_length "
    "batch_size batches_per_step embedding_dict positional_dict merge_both_embeddings replication_factor "
    "accumulation_factor shuffle is_training overwrite_cache no_drop_remainder evaluate_script generated_data "
    "do_lower_case max_pipeline_stage seed mpi_size mpi_rank is_distributed",
}


def config_of(release, name):
    return json.loads((ROOT / "tests/released" / release / name / "config.json").read_text())


def with_each(part):
    return [(release, item) for release, recorded in RECORDED.items() for item in recorded.get(part, ())]


@pytest.fixture
def recorded(release, scratch_folder, monkeypatch):
    """The release's files are in the working folder, and the libraries have the versions that its caches' keys hold."""
    shutil.copytree(ROOT / "tests/released" / release, ".", dirs_exist_ok=True)
    versions, installed = RECORDED[release]["libraries"], metadata.distribution
    monkeypatch.setattr(
        metadata,
        "distribution",
        lambda name: SimpleNamespace(version=versions[name]) if name in versions else installed(name),
    )
    return RECORDED[release]


def near(value):
    """Other CPUs round differently."""
    if isinstance(value, dict):
        return {key: near(item) for key, item in value.items()}
    if isinstance(value, list):
        return [near(item) for item in value]
    return pytest.approx(value, abs=1e-5) if isinstance(value, float) else value


def assert_same_answers(answers, recorded):
    """An answer may gain a field."""
    assert [{key: answer[key] for key in old} for answer, old in zip(answers, recorded, strict=True)] == near(recorded)


def assert_same_scores(outcome, name):
    scores, recorded = outcome.scores, Outcome("", "", Path(name)).scores
    # An exponential, and a correlation of nearly equal predictions, magnify another CPU's rounding.
    for score in {"perplexity", "pearson"} & recorded.keys():
        assert scores.pop(score) == pytest.approx(recorded.pop(score), abs=5e-3)
    assert_same_answers([scores], [recorded])


def test_every_task_is_recorded():
    """No release has had reranking yet. record.py has a run for it, which the next one will keep."""
    assert {TASKS[config_of(*run)["task"]] for run in RUNS} == set(TASKS.values()) - {TASKS["RERANKING"]}


@pytest.mark.parametrize("release, name", RUNS)
def test_a_run_answers_and_resumes_as_it_did(cli, recorded, name):
    run = recorded["runs"][name]
    shutil.rmtree("cache")  # so that today's readers must find the examples that the run had
    as_it_read = " --long-texts cut" * (name == "long_texts")  # A model that states no way now reads in windows.
    assert_same_answers(cli(run["predict"] + as_it_read).lines, run["answers"])
    assert "step-2 whole" in " ".join(cli(f"inspect {name}").out.split())
    cli(f"{run['train']} --training-steps 3 --resume")
    resumed = cli(f"{run['train']} --training-steps 4 --resume")
    assert "Resuming after step 3" in resumed.log and resumed.losses == near(run["losses"])
    assert not as_it_read or resumed.json("config.json")["long_texts"] == "cut"


@pytest.mark.parametrize("release, name", [run for run in RUNS if config_of(*run)["validation_split"]])
def test_a_model_is_scored_again_on_the_rows_that_its_run_held_out(cli, release, recorded, name):
    config = config_of(release, name)
    data = f"--input-files {config['input_files'][0]} --validation-split {config['validation_split']}"
    model = f"--init-from {name} --task {config['task']} --no-training --batch-size 4 --dtype float"
    assert_same_scores(cli(f"{model} {data} --cache-dir cache"), name)


@pytest.mark.parametrize("release, name", RUNS)
def test_a_runs_config_is_a_preset_that_repeats_it_from_the_prepared_data(cli, release, recorded, name):
    config, entries = config_of(release, name), set(Path("cache").glob("[!.]*"))
    again = cli(f"--config {name}/config.json --run-dir again")
    assert "Tokenising" not in again.log and "Learning a" not in again.log
    assert {path for path in Path("cache").glob("[!.]*") if not path.name.startswith(("teacher", "bm25"))} == entries
    if "long_texts" in config and config["task"] in ("CLASSIFICATION", "REGRESSION", "MULTI_LABEL"):
        config["long_texts"] = config["long_texts"] or "cut"  # which was the default
    assert {key: again.json("config.json")[key] for key in config} == config | {"run_dir": "again"}
    if not config["validation_split"]:  # a new run draws its own split
        assert again.losses == near(recorded["runs"][name]["losses"][:2])
        assert_same_scores(again, name)


@pytest.mark.parametrize("release", RECORDED)
def test_each_form_of_a_model_opens(recorded):
    first = recorded["runs"]["classification"]["answers"][:1]
    parts = [f"classification/{part}" for part in ("model", "model.onnx", "best", "checkpoints/step-2")]
    for path in *parts, *Path().glob("*.onnx"):
        (answer,) = briskbert.load(path, dtype="FLOAT").predict(["The boat is warm"], top=2)
        assert_same_answers([{"id": "0"} | answer], first)


@pytest.mark.parametrize("release", RECORDED)
def test_the_preset_means_what_it_meant(recorded):
    options = make_options("preset.yaml")
    assert [options[key] for key in ("task", "learning_rate", "epochs", "batch_size")] == ["PRETRAINING", 0.02, 3, 4]


@pytest.mark.parametrize("release, call", with_each("calls"))
def test_a_models_methods_give_what_they_gave(recorded, call):
    run, method, given, named, before = call
    result = getattr(briskbert.load(run, dtype="FLOAT"), method)(*given, **named)
    if isinstance(result, list):
        assert_same_answers(result, before)
    else:
        assert json.loads(json.dumps(result, default=np.ndarray.tolist)) == near(before)


@pytest.mark.parametrize("release", ["4e6752e"])
def test_the_package_trains_and_raises_as_the_manual_shows(recorded):
    options = {"task": "regression", "init_from": "pretraining", "training_steps": 2, "dtype": "float"}
    files = {"input_files": "pairs.tsv", "validation_files": ["pairs.tsv"]}
    summary = briskbert.train(config="preset.yaml", **options, **files)
    before = json.loads(Path("regression/summary.json").read_text())
    assert summary["finished"] and summary.keys() >= before.keys()
    assert summary["scores"]["mse"] == near(before["scores"]["mse"])
    with pytest.raises(briskbert.InputError):
        briskbert.load(summary["run_dir"], threads=1).predict([None])
    with pytest.raises(briskbert.RunError):
        briskbert.train("preset.yaml", **options, **files, learning_rate=1e30)


@pytest.mark.parametrize("release, command", with_each("flags"))
def test_every_flag_of_the_manual_is_still_taken(release, command, monkeypatch):
    def stop(parser, *_):
        raise SystemExit(set(parser._option_string_actions))

    monkeypatch.setattr(Parser, "parse_known_args", stop)
    with pytest.raises(SystemExit) as stopped:
        main([*command.split(), "--help"])
    assert set(RECORDED[release]["flags"][command].split()) <= stopped.value.code


@pytest.mark.parametrize("name", NAMES_OF_2020)
def test_each_name_of_2020_takes_the_arguments_that_it_took(name):
    module, attribute = name.split(":")
    function = operator.attrgetter(attribute)(import_module(module))
    assert list(inspect.signature(function).parameters) == NAMES_OF_2020[name].split()
