"""A task says what a model reads, what its loss is, and how it is scored."""

from briskbert.data.labels.glue import LAYOUTS
from briskbert.tasks.classification.classes import Classification
from briskbert.tasks.classification.multi_label import MultiLabel
from briskbert.tasks.classification.values import Regression
from briskbert.tasks.embedding import Embeddings
from briskbert.tasks.pretraining import Pretraining
from briskbert.tasks.reranking import Reranking
from briskbert.tasks.squad import Squad
from briskbert.tasks.tagging import Tagging
from briskbert.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "PRETRAINING": Pretraining,
    "SQUAD": Squad,
    "CLASSIFICATION": Classification,
    "REGRESSION": Regression,
    "MULTI_LABEL": MultiLabel,
    "TAGGING": Tagging,
    "NER": Tagging,
    "EMBEDDING": Embeddings,
    "RERANKING": Reranking,
    **{name: Classification if layout.labels else Regression for name, layout in LAYOUTS.items()},
}
