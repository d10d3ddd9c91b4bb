"""A task says what a model reads, what its loss is, and how it is scored."""

from briskbert.tasks.pretraining import Pretraining
from briskbert.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "PRETRAINING": Pretraining,
}
