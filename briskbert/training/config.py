"""The layers of a run's options beyond the user's own. config/options.py lists them in order, and merges them."""

import logging
import math
from pathlib import Path

from briskbert.base.ownership import json_object
from briskbert.base.rounding import divide_up
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.catalog import Values, typed_values
from briskbert.config.declare import flag
from briskbert.config.defaults import CHANGED_DEFAULTS, migrated
from briskbert.config.options import Layer, Options
from briskbert.data.split import MANY_ROWS
from briskbert.serve.options import for_answering, head_for, own_options, own_task, stated_length, with_model
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, RERANKING, SPAN, Head
from briskbert.spec.model import ModelSpec
from briskbert.training.distillation import SavedTeacher, without_thresholds
from briskbert.training.recipe import RECIPE_KEYS
from briskbert.training.task_detection import goes_on_with_its_task, is_given_reranking

log = logging.getLogger(__name__)

_OF_ITS_HEAD = ("tag_level", "tag_scheme", "split_seed")  # These are defaults for training on, even with --task.
_AUTO_KEYS = ("learning_rate", "epochs", "sequence_length")
# What suits BERT-base: the size of its layers, its rate, and the fewest updates in which it learns a task.
_BASE_WEIGHTS, _BASE_RATE, _BASE_UPDATES = 85e6, 5e-5, 200
_MOST_UPDATES, _MOST_EPOCHS = 2000, 20  # A small table gets more epochs up to these.
_FITTED_SHARE = 0.4  # of those, for a head that starts from the data
_FEWEST_SEARCH_UPDATES = 20  # One epoch is enough to tune a search, if it has so many.
_MANY_LABELS, _MANY_CLASSES = 64, 16


def with_models(
    options: Options, checkpoint: Checkpoint | None, teacher: SavedTeacher | None = None, resumed: Values | None = None
) -> Options:
    """Adds the layers of the family, the task, the checkpoint and the teacher.

    A run that goes on gets its data's layer here too. It is what the run began with, whatever we would choose today.
    """
    if checkpoint and not options.trains:
        reranks = not options.task_is_given and is_given_reranking(options, checkpoint)
        return for_answering(options, checkpoint, not options.random_data, RERANKING if reranks else None)
    layers = {Layer.TEACHER: teacher.layer(options)} if teacher else {}
    task = teacher.options.run.task if teacher and not options.task_is_given else options.run.task
    if checkpoint:
        own, has_task = own_options(checkpoint), bool(teacher or options.task_is_given)
        if not has_task and is_given_reranking(options, checkpoint):
            task, has_task = RERANKING, True
            log.info(f"No --task, so {checkpoint.source} trains as the reranker that it is.")
        keys = {*_OF_ITS_HEAD, *["sequence_length"] * keeps_its_length(checkpoint, task)}
        keys |= {"value_activation", "long_texts"} if task == RERANKING and checkpoint.may_rerank else set()
        keys -= {"sequence_length"} if options.random_data else set()
        values = {key: own[key] for key in keys & own.keys()} if checkpoint.head == head_for(task) else {}
        if not has_task and goes_on_with_its_task(options, checkpoint):
            task, values = own_task(checkpoint), without_thresholds(own)
            log.info(f"No --task, so {checkpoint.source} goes on with its own, {task.lower()}.")
        keeps_length = keeps_its_length(checkpoint, task) and not options.random_data
        layers[Layer.CHECKPOINT] = (stated_length(checkpoint) if keeps_length else {}) | values
    if resumed is not None:
        keys = unset_keys(options, task, True) | CHANGED_DEFAULTS | RECIPE_KEYS
        layers[Layer.DATA] = {key: resumed[key] for key in keys & resumed.keys()}
    return with_model(options, checkpoint, task, layers)


def keeps_its_length(checkpoint: Checkpoint, task: str) -> bool:
    """A model that searches would lose by a shorter one, however short the texts are that it trains on."""
    return checkpoint.may_rerank if task == RERANKING else checkpoint.head == EMBEDDER == head_for(task)


def unset_keys(options: Options, task: str, has_checkpoint: bool) -> set[str]:
    """The hyperparameters that are chosen to suit the data, as no flag or preset sets them."""
    fine_tunes = options.trains and has_checkpoint and task != "PRETRAINING" and not options.random_data
    if not fine_tunes or options.is_2020:
        return set()
    optim, keys = options.optim, set(_AUTO_KEYS) - options.given
    if optim.optimizer not in ("ADAMW", "ADAM") or optim.lr_schedule_by_step or optim.lr_schedule_by_epoch:
        keys -= {"learning_rate"}
    return keys - {"epochs"} if options.run.training_steps else keys


def choices_of_run(folder: Path) -> Values:
    """The values that were chosen for a run, which it keeps when it resumes."""
    config = migrated(json_object(folder / "config.json"))
    keys = config.keys() & {*_AUTO_KEYS, *CHANGED_DEFAULTS, *RECIPE_KEYS}
    return typed_values({key: config[key] for key in keys}, str(folder / "config.json"))


def auto_hyperparameters(
    options: Options,
    keys: set[str],
    spec: ModelSpec,
    examples: int,
    length: int,
    gently: bool,
    fitted_on: Head | None = None,
) -> Values:
    """The data's layer.

    A smaller model takes a higher rate and more updates, the more so with many labels. With two, it would overfit.

    `length` is the one that the task chose for its texts. `gently` is for a model that has something to forget.
    If the head starts from the data, `fitted_on` is the one that the starting model had.
    """
    size = sum(tensor.size for tensor in spec.tensors.values() if tensor.layer is not None)
    smallness, per_epoch = min(15, math.sqrt(_BASE_WEIGHTS / size)), divide_up(examples, options.update_size)
    difficulty = min(1, math.log(max(2, len(spec.labels)), _MANY_LABELS)) if spec.labels else 1
    epochs, rate = options.run.epochs, _BASE_RATE * min(smallness, smallness ** (0.4 + 0.6 * difficulty))
    mines = spec.head == EMBEDDER and bool(options.fine_tuning.mine_negatives) and not options.distils
    if "epochs" in keys and fitted_on == EMBEDDER:  # which leaves the encoder little to learn
        has_many_classes = spec.head == CLASSIFIER and len(spec.labels) >= _MANY_CLASSES
        epochs = 2 if has_many_classes or examples >= MANY_ROWS else 3
    elif "epochs" in keys and (mines or (gently and options.run.task == RERANKING)):  # These soon overfit.
        epochs = min(epochs, divide_up(_FEWEST_SEARCH_UPDATES, per_epoch))
    elif "epochs" in keys and spec.head not in (SPAN, EMBEDDER):
        wanted = min(_MOST_UPDATES, _BASE_UPDATES * max(1, smallness * difficulty))
        epochs = max(epochs, math.ceil(min(_MOST_EPOCHS, wanted / per_epoch) * (_FITTED_SHARE if fitted_on else 1)))
    updates = options.run.training_steps or max(1, epochs * per_epoch)
    if spec.head == EMBEDDER:  # whose vectors are often good already
        rate /= 1 if mines else 2.5
    elif smallness > 2:  # a larger model may diverge above its usual rate
        rate *= min(1.5, max(0.5, (2000 / updates) ** 0.35))
    if gently:
        rate /= 4
    chosen = {"learning_rate": float(f"{rate:.0e}"), "epochs": epochs, "sequence_length": length}
    chosen = {key: value for key, value in chosen.items() if key in keys}
    if chosen:
        flags = " ".join(f"{flag(key)} {value:g}" for key, value in chosen.items())
        log.info(f"Chosen to suit this model and {examples:,} examples: {flags}.")
    return chosen
