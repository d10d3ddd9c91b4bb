"""The layers of options that a model brings: its family's, its task's and its checkpoint's."""

import logging

from briskbert.base.errors import InputError
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.config.catalog import OPTIONS, Values
from briskbert.config.declare import flag
from briskbert.config.defaults import task_layer
from briskbert.config.options import Layer, Layers, Options
from briskbert.data.labels.glue import LAYOUTS
from briskbert.families import FAMILIES
from briskbert.spec import heads
from briskbert.spec.family import Family

log = logging.getLogger(__name__)

_FIXED_BY_WEIGHTS = ("hidden_size", "ff_size", "attention_heads")
_OF_ITS_RUN = ("task", "validation_split", HELD_OUT)  # These are stored with a model, but are no defaults for its use.
_HEADS = {
    head.task: head
    for head in (heads.SPAN, heads.CLASSIFIER, heads.REGRESSOR, heads.MULTI_LABEL, heads.TAGGER, heads.EMBEDDER)
} | {"NER": heads.TAGGER, heads.RERANKING: heads.REGRESSOR}
_HEADS |= {name: heads.CLASSIFIER if layout.labels else heads.REGRESSOR for name, layout in LAYOUTS.items()}


def head_for(task: str, next_sentence: bool = True) -> heads.Head:
    return _HEADS.get(task) or (heads.PRETRAINING if next_sentence else heads.MASKED_LM)


def task_head(options: Options) -> heads.Head:
    return head_for(options.run.task, options.pretraining.next_sentence)


def own_task(checkpoint: Checkpoint) -> str:
    return str(checkpoint.stored_options.get("task") or checkpoint.head.task)


def own_options(checkpoint: Checkpoint) -> Values:
    return {key: value for key, value in checkpoint.stored_options.items() if key not in _OF_ITS_RUN}


def stated_length(checkpoint: Checkpoint) -> Values:
    """The length at which other libraries would cut a text for this model."""
    rows, tokenizer = checkpoint.settings["max_positional_length"], checkpoint.tokenizer
    return {"sequence_length": min(rows, (tokenizer and tokenizer.longest) or rows)}


def family_of(options: Options, checkpoint: Checkpoint | None) -> Family:
    asked = options.model.architecture
    if checkpoint is None:
        return FAMILIES[asked or "bert"]
    if "architecture" in options.flagged and asked not in (None, checkpoint.family.model_type):
        raise InputError(
            f"--architecture is {asked}, but {checkpoint.source} is a {checkpoint.family.title}. Leave the flag out."
        )
    return checkpoint.family


def for_answering(options: Options, checkpoint: Checkpoint, reads_texts: bool, task: str | None = None) -> Options:
    """For a model that is run as it is. `reads_texts` says that a user's texts will be answered or scored."""
    task = options.run.task if options.task_is_given else task or own_task(checkpoint)
    head, values = head_for(task, checkpoint.head != heads.MASKED_LM), Values()
    if reads_texts and (head == heads.EMBEDDER or (head.has_labels and head == checkpoint.head)):
        values |= stated_length(checkpoint)
    if head == checkpoint.head:
        values |= own_options(checkpoint)
    if checkpoint.head == heads.MASKED_LM:
        values["next_sentence"] = False
    return with_model(options, checkpoint, task, {Layer.CHECKPOINT: values})


def with_model(options: Options, checkpoint: Checkpoint | None, task: str, layers: Layers) -> Options:
    """Merges these layers with those of the model's family, its task and its sizes.

    What a preset says of a model is meant for one that starts at random, so it is dropped where this one differs.
    """
    family, preset = family_of(options, checkpoint), dict(options.layers[Layer.PRESET])
    usual = {key: value for key, value in family.usual.items() if key in OPTIONS} | family.option_defaults
    own, fixed = layers.get(Layer.CHECKPOINT, {}), Values()
    if checkpoint:
        fixed = _architecture(options, checkpoint)
        own = own | checkpoint.assumed | fixed
    if task == "PRETRAINING" and not family.offers(heads.PRETRAINING):
        usual["next_sentence"] = fixed["next_sentence"] = False
    preset = {key: value for key, value in preset.items() if fixed.get(key, value) == value}
    of_task = task_layer(preset | options.layers[Layer.FLAGS], task)
    layers = layers | {Layer.FAMILY: usual, Layer.TASK: of_task, Layer.CHECKPOINT: own, Layer.PRESET: preset}
    return fit_length(options.with_layers(layers), has_checkpoint=checkpoint is not None)


def _architecture(options: Options, checkpoint: Checkpoint) -> Values:
    """The checkpoint's sizes and settings, without those that the user may change and has changed."""
    settings, given = {key: value for key, value in checkpoint.settings.items() if key in OPTIONS}, options.given
    if "attention_heads" not in settings and "attention_heads" not in given:
        settings["attention_heads"] = checkpoint.usual_heads()
    for key, value in list(settings.items()):
        if options[key] in (value, None) or not (key in given or (key == "vocab_length" and options.is_2020)):
            continue
        if _may_override(key, value, options, checkpoint):
            say = log.warning if key == "num_layers" and not options.trains else log.info  # Its head needs them all.
            say(f"{flag(key)} {options[key]} takes the place of the checkpoint's {settings.pop(key)}.")
        else:
            log.info(f"The checkpoint's {key} of {value} takes the place of the preset's {options[key]}.")
    return settings


def _may_override(key: str, value: object, options: Options, checkpoint: Checkpoint) -> bool:
    if key in options.flagged and (key in _FIXED_BY_WEIGHTS or (key == "num_layers" and options[key] > value)):
        raise InputError(f"{flag(key)} is {options[key]}, but {checkpoint.source} has {value}. Leave the flag out.")
    if key == "vocab_length" and options.is_2020:  # 2020's presets crop the table to 30,400 rows.
        return bool(key in options.given or options[key] < value)
    return key in options.flagged or (key == "max_positional_length" and options[key] > value)


def fit_length(options: Options, has_checkpoint: bool) -> Options:
    """Make the sequence length and the model's positions agree."""
    length, rows = options.data.sequence_length, options.model.max_positional_length
    if length <= rows:
        return options
    asked = "sequence_length" in options.flagged or (
        "sequence_length" in options.given and options.run.task == "PRETRAINING"
    )
    if not asked:
        log.info(f"The model has {rows} positions, so the sequence length is {rows} instead of {length}.")
        return options.replace(sequence_length=rows)
    if "max_positional_length" in options.flagged or (has_checkpoint and not options.trains):
        raise InputError(
            f"--sequence-length {length} is more than the model's {rows} positions. Use --sequence-length {rows}, "
            f"or train with --max-positional-length {length}."
        )
    return options.replace(max_positional_length=length)
