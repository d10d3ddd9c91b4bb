import pytest

from briskbert.backends.engine import threads


@pytest.fixture(autouse=True)
def every_thread_takes_part(monkeypatch):
    """These models are so small that the engine would leave them to one thread."""
    monkeypatch.setattr(threads, "BARRIER_INSTRUCTIONS", 1)
