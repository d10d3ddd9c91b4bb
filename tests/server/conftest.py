import pytest

import briskbert
from tests.helpers import TASK_NAMES
from tests.server.running import serving


@pytest.fixture(scope="session")
def server(models):
    """One model for each task, under the task's name. The batches are small, so that most requests span several."""
    with serving(f"--init-from {' '.join(TASK_NAMES)} --threads 2 --max-batch-tokens 128", cwd=models) as running:
        yield running
    assert "Traceback" not in running.log and "ERROR" not in running.log


@pytest.fixture(scope="session")
def loaded(models):
    return {task: briskbert.load(models / task, device="cpu") for task in TASK_NAMES}
