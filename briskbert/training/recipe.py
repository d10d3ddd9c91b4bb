"""The choices that are a classifier's own: how its head starts, what it reads, and which rows calibrate it."""

import dataclasses

from briskbert.backends import choose_backend
from briskbert.base.errors import InputError
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.options import Layer, Options
from briskbert.data.examples import Array
from briskbert.data.labels.examples import TextExamples
from briskbert.model.pooling_layer import centre_of
from briskbert.serve.load import runtime_of
from briskbert.serve.options import task_head
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, LABEL, MULTI_LABEL
from briskbert.spec.model import ModelSpec

CLASSIFIERS = CLASSIFIER, MULTI_LABEL
RECIPE_KEYS = {"head_start", "pooling", "calibrate", "validation_split"}  # which a resumed run keeps
_STATE_A_RECIPE = {"learning_rate", "epochs", "training_steps", "lr_schedule_by_step", "lr_schedule_by_epoch"}
# From so many examples on, a plain encoder's random head soon learns its task, and that model answers more quickly.
# A sentence encoder still gains, so its limit is that of the fit, which holds every vector and logit at once.
_MANY_EXAMPLES, _MOST_EXAMPLES = 20_000, 200_000
_MOST_LABELS, _MOST_LOGITS = 2000, 40_000_000


def _follows_a_recipe(options: Options) -> bool:
    return options.is_2020 or not _STATE_A_RECIPE.isdisjoint(options.layers[Layer.PRESET])


def _pools_by_itself(spec: ModelSpec) -> bool:
    return "classifier_pooling" in spec.family.config_keys


def has_pooling_layer(options: Options, spec: ModelSpec) -> bool:
    """Of a model in training."""
    reads_mean = options.trains and LABEL in spec.head.outputs and options.fine_tuning.pooling == "mean"
    return reads_mean and not _pools_by_itself(spec)


def without_pooling_layer(checkpoint: Checkpoint) -> tuple[Checkpoint, Array | None]:
    """And that layer's centre, if it had one. It belongs to a classifier's head, and any other head would be misled."""
    last = checkpoint.settings["num_layers"] - 1
    if (centre := centre_of(checkpoint.weights, last)) is None:
        return checkpoint, None
    weights = {name: tensor for name, tensor in checkpoint.weights.items() if not name.startswith(f"layers.{last}.")}
    return dataclasses.replace(checkpoint, weights=weights, settings=checkpoint.settings | {"num_layers": last}), centre


def with_pooling(options: Options, spec: ModelSpec) -> ModelSpec:
    pooling = options.fine_tuning.pooling
    if not (pooling and options.trains and LABEL in spec.head.outputs):
        return spec
    if pooling == "max":
        raise InputError("--pooling max is for embeddings. Choose mean or cls.")
    if _pools_by_itself(spec):
        return dataclasses.replace(spec, classifier_pooling=pooling)
    return dataclasses.replace(spec, num_layers=spec.num_layers + has_pooling_layer(options, spec))


def head_start(options: Options, spec: ModelSpec, table: TextExamples, checkpoint: Checkpoint | None) -> str:
    """For new labels. A pair's class is not in the mean of its tokens until the encoder has learned the task."""
    most = _MOST_EXAMPLES if checkpoint and checkpoint.head == EMBEDDER else _MANY_EXAMPLES
    is_small = len(table) < min(most, _MOST_LOGITS / len(spec.labels)) and len(spec.labels) <= _MOST_LABELS
    suits = checkpoint and is_small and not (table.paired or _follows_a_recipe(options) or runs_on_ipus(options, spec))
    return options.fine_tuning.head_start or ("data" if suits else "random")


def runs_on_ipus(options: Options, spec: ModelSpec) -> bool:
    return choose_backend(runtime_of(options), spec) == "popart"


def wants_unseen_rows(options: Options) -> bool:
    """Whether a run without validation data goes to some length to have rows that its model has not learned."""
    tuning, head = options.fine_tuning, task_head(options)
    has_target = tuning.target_accuracy and head == CLASSIFIER
    makes_a_model = options.start_name and not options.checkpoint.no_model_save
    return head in CLASSIFIERS and not options.distils and bool(has_target or (tuning.calibrate and makes_a_model))


def is_our_classifier(checkpoint: Checkpoint | None) -> bool:
    return checkpoint is not None and checkpoint.head in CLASSIFIERS and "task" in checkpoint.stored_options


def may_hold_rows_out(options: Options, checkpoint: Checkpoint | None) -> bool:
    """A large table spares some rows for that, unless the user or a preset has said what to train on.

    A classifier that trains further may have learned those rows, so it has trials on its new ones.
    """
    is_settled = "validation_split" in options.given or options.fine_tuning.folds or _follows_a_recipe(options)
    has_its_own = options.for_validation().data.validation_files or options.validation.no_validation
    return wants_unseen_rows(options) and not (is_settled or has_its_own or is_our_classifier(checkpoint))
