import logging
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel; those about threads ask for more

import pytest
import torch

from tests.helpers import SHARED, TASK_NAMES, TINY, Cli, run_for_fixture
from tests.topics import QUICK, encoder

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "hub" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def on_the_cpu(request, monkeypatch):
    """On a machine with a GPU too, as the tolerances are a CPU's. tests/test_gpu.py alone gets to see it."""
    if request.path.name != "test_gpu.py":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def cli(capfd):
    return Cli(capfd)


@pytest.fixture
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs ../shared/data")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    """Gives a model's name back if the hub or its cache serves it, and skips otherwise."""
    from briskbert.base.errors import InputError
    from briskbert.base.hub import ModelFiles

    def served(name):
        try:
            if ModelFiles(name).first("model.safetensors", "pytorch_model.bin"):
                return name
        except InputError:
            pass
        pytest.skip(f"needs {name} from the Hugging Face hub")

    return served


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """The run folder of a tiny model, pretrained on the sample corpus."""
    folder = tmp_path_factory.mktemp("pretrained")
    run_for_fixture(f"{TINY} --training-steps 20 --learning-rate 3e-3", folder / "run")
    return folder / "run"


@pytest.fixture(scope="session")
def fine_tuned(pretrained, tmp_path_factory):
    """Run folders by task, each after two steps on the sample data."""
    folder = tmp_path_factory.mktemp("fine-tuned")
    for task in "classification", "squad":
        short = "--training-steps 2 --max-examples 8 --sequence-length 48 --learning-rate 3e-3"
        run_for_fixture(f"--task {task} --init-from {pretrained} {short}", folder / task)
    return {"pretraining": pretrained, "classification": folder / "classification", "squad": folder / "squad"}


@pytest.fixture(scope="session")
def models(pretrained, tmp_path_factory):
    """A folder with a run of one step for each task, under the task's name."""
    folder = tmp_path_factory.mktemp("models")
    for task in TASK_NAMES:
        short = "--training-steps 1 --max-examples 16 --no-validation --sequence-length 48"
        run_for_fixture(f"--task {task} --init-from {pretrained} {short}", folder / task)
    return folder


@pytest.fixture(autouse=True)
def log_reaches_caplog():
    """A command that an earlier test ran has given the log a handler of its own."""
    logger = logging.getLogger("briskbert")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def topics(cli, tmp_path):
    """Trains a classifier from the tiny encoder of tests/topics.py."""
    start = encoder(tmp_path / "encoder")
    return lambda flags, task="classification": cli(f"--task {task} --init-from {start} {QUICK} {flags}")
