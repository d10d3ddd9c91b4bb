"""No command replaces or deletes a file that briskbert did not write."""

import shutil
from pathlib import Path

import pytest

from briskbert.cli import main
from tests.helpers import ROOT, TINY, write

TRAIN = f"{TINY} --task classification --max-examples 16 --steps-per-save 1 --keep-checkpoints 1 --profile"
OUR_NAMES = [
    *("config.json", "summary.json", "metrics.jsonl", "validation.jsonl", "predictions.json", "trace.json"),
    *("model.onnx", "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"),
    *("model/config.json", "model/README.md", "model/vocab.txt", "model/my_net.py", "checkpoints/step-3/notes.txt"),
]
OTHER_NAMES = ["plot.png", "results.json", "answers.csv", "rows.bin", "schedule.json", "nbest_predictions.json"]


def fill(folder, names):
    """Gives a check that the files are still as they were."""
    files = {write(Path(folder, name), f'{{"mine": "{name}"}}\n'): f'{{"mine": "{name}"}}\n' for name in names}
    return lambda: {path: path.is_file() and path.read_text() for path in files} == files


def test_every_writing_command_leaves_a_folder_of_the_users_files_unchanged(cli, fine_tuned):
    unchanged, model = fill("project", OUR_NAMES + OTHER_NAMES), fine_tuned["classification"]
    before = sorted(Path("project").rglob("*"))
    for command in (
        f"{TRAIN} --run-dir project",
        f"{TRAIN} --run-dir project --resume",
        f"--init-from {model} --no-training --run-dir project",
        f"--init-from {fine_tuned['squad']} --no-training --squad-results-dir project",
        f"convert --init-from {model} --output project",
        f"convert --init-from {model} --output project/model",
        f"convert --init-from {model} --output project/model.onnx",
        f"predict --init-from {model} hello --output project/answers.csv",
        f"plot {model} --output project/plot.png",
        f"prepare {TINY} --output-file project/rows.bin",
        "schedule linear --parameters 0 1 --output-path project/schedule.json",
        "schedule linear --parameters 0 1 --plot project/plot.png",
        f"sweep validate --checkpoints {model} --output-dir project",
    ):
        assert "project/" in cli.refuses(command).replace("project:", "project/"), command
        assert unchanged() and sorted(Path("project").rglob("*")) == before, command
    cli(f"{TRAIN} --training-steps 1 --log-dir project --cache-dir project --checkpoint-dir project")
    assert unchanged()


@pytest.mark.parametrize("name", OUR_NAMES)
def test_one_file_of_the_users_survives_a_new_run_and_a_resume(name):
    for folder, steps in ("new", 0), ("resumed", 1):
        command = f"{TRAIN} --run-dir {folder} --resume --log-level error --training-steps".split()
        assert not steps or main([*command, "1"]) == 0
        unchanged = fill(folder, [name])
        assert main([*command, "4"]) == (0 if steps and name == "model/my_net.py" else 2) and unchanged()


def test_pruning_spares_what_the_user_put_among_the_checkpoints(cli):
    command = f"{TRAIN} --keep-best false --no-validation --run-dir run --resume --training-steps"
    cli(f"{command} 1")
    unchanged = fill("run/checkpoints", ["step-1/notes.txt", "step-0/model.safetensors", "step-old/a", "notes.txt"])
    cli(f"{command} 4")
    assert unchanged() and not Path("run/checkpoints/step-3").exists()


@pytest.mark.parametrize("release", [False, True])
def test_a_finished_model_is_never_trained_over(cli, fine_tuned, release):
    shutil.copytree(ROOT / "tests/released/0.1.0/classification" if release else fine_tuned["classification"], "run")
    shutil.rmtree("run/checkpoints")
    weights = Path("run/model/model.safetensors").read_bytes()
    for flags in "", "--resume":
        cli.refuses(f"{TRAIN} --run-dir run {flags}", "finished model", "--init-from")
    assert Path("run/model/model.safetensors").read_bytes() == weights


def test_our_own_plot_and_schedule_are_replaced(cli):
    for end in 1, 2:
        cli(f"schedule linear --parameters {end} 0 --end 4 --output-path a.json --plot a.svg")
    assert "2.0" in Path("a.json").read_text()
