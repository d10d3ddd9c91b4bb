"""From options to a job: its task, data and starting model. Bad input shows here, before any training."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from briskbert.base.errors import InputError
from briskbert.base.files import find_files, shipped
from briskbert.base.machine import memory_gb
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.fitting import fit_weights, silence_spare_rows
from briskbert.checkpoint.model_config import HELD_OUT
from briskbert.checkpoint.names import their_names
from briskbert.config.bert_config import BertConfig, Head
from briskbert.config.defaults import task_defaults
from briskbert.config.options import Options
from briskbert.data.examples import Dataset, Shard
from briskbert.data.readers.formats import Reading
from briskbert.data.tokenizer import Tokenizer
from briskbert.job.architecture import adopt_architecture, fit_length
from briskbert.job.file_kinds import likely_task
from briskbert.job.vocabulary import CheckedIds, choose_tokenizer, word_table_rows
from briskbert.model.weights import Weights, initial_weights, part_of, weight_shapes
from briskbert.parallel.world import World
from briskbert.tasks import TASKS
from briskbert.tasks.generated import Generated, Unscored
from briskbert.tasks.task import Scorer, Task

log = logging.getLogger(__name__)

_TASK_OF_HEAD = {Head.SPAN: "SQUAD", Head.CLASSIFIER: "CLASSIFICATION", Head.REGRESSOR: "REGRESSION"}


@dataclass
class Job:
    options: Options  # with all that the checkpoint and the data settled
    task: Task
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer | None
    config: BertConfig
    training_files: list[Path]
    evaluation_files: list[Path]
    training: Dataset | None
    evaluation: CheckedIds | None  # for validation or inference
    world: World = field(default_factory=World)

    def scorer(self) -> Scorer:
        assert self.evaluation is not None
        unscored = self.options.random_data or self.options.validation.no_validation
        return Unscored() if unscored else self.task.scorer(self.evaluation.whole)


def starting_checkpoint(options: Options) -> Checkpoint | None:
    sources = options.checkpoint
    older = sources.tf_checkpoint or sources.onnx_checkpoint
    if older and options.random_data:
        log.info(f"With random data, {older} is not loaded. --init-from would load it.")
        return None
    name = sources.init_from or older
    return open_checkpoint(name, sources.remove_prefix, sources.remap_prefix) if name else None


def settle_options(options: Options, checkpoint: Checkpoint | None, reads_texts: bool = False) -> Options:
    """`reads_texts` where a user's texts will be answered or scored, at the length that the model states."""
    if checkpoint is None:
        return fit_length(options, has_checkpoint=False)
    stored = {key: value for key, value in checkpoint.stored_options.items() if key not in ("task", HELD_OUT)}
    if "task" not in options.given:
        its_task = checkpoint.stored_options.get("task") or _TASK_OF_HEAD.get(checkpoint.head, "PRETRAINING")
        if not options.trains:
            options = options.with_defaults(task_defaults(options.run.defaults, its_task))
        elif its_task != "PRETRAINING" and _goes_on_with_its_task(options, checkpoint):
            log.info(f"No --task, so {checkpoint.source} goes on with its own, {its_task.lower()}.")
            stored.pop("null_threshold", None)  # which is searched again
            options = options.with_defaults(task_defaults(options.run.defaults, its_task, training=True) | stored)
    if not options.trains and checkpoint.head == Head.MASKED_LM:
        options = options.with_defaults({"next_sentence": False})
    if not options.trains and checkpoint.head == TASKS[options.run.task](options).head:
        if reads_texts and checkpoint.head in (Head.CLASSIFIER, Head.REGRESSOR):
            rows, stated = checkpoint.settings["max_positional_length"], checkpoint.tokenizer
            stored.setdefault("sequence_length", min(rows, (stated and stated.longest) or rows))
        options = options.with_defaults(stored)
    return fit_length(adopt_architecture(options, checkpoint), has_checkpoint=True)


def _goes_on_with_its_task(options: Options, checkpoint: Checkpoint) -> bool:
    """Whether a fine-tuned model is given data of its task, and not a corpus."""
    files = find_files(options.data.input_files) if not options.random_data else []
    label = options.fine_tuning.label_column or checkpoint.stored_options.get("label_column")
    if files and likely_task(files[0], Reading.of(options), label) != "PRETRAINING":
        checkpoint.refuse_other_head()
        return True
    log.warning(f"No --task, so this is pretraining, and the fine-tuned head of {checkpoint.source} is left behind.")
    return False


def _files(options: Options, samples: tuple[str, str]) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those to score."""
    if options.random_data:
        return [], []
    inputs, held_out = options.data.input_files, options.for_validation().data.validation_files
    if not inputs and (options.trains or not held_out):
        inputs, usual = ((str(shipped("sample_data") / name),) for name in samples)
        held_out = held_out or usual
        shortened = ", and the preset is shortened to suit it" if options.data.sample_config else ""
        log.info(f"No --input-files, so this run uses the sample data{shortened}.")
    elif options.run.inference and inputs:
        held_out = options.data.validation_files or inputs
    if not options.trains:
        return [], find_files(held_out or inputs)
    if options.validation.no_validation or (options.as_in_2020 and options.checkpoint.no_model_save):
        return find_files(inputs), []
    if options.as_in_2020 and not held_out:  # which validated on the training files
        held_out = inputs
    return find_files(inputs), find_files(held_out)


def set_up(options: Options, checkpoint: Checkpoint | None) -> Job:
    if options.as_in_2020:
        log.info("This is a 2020 configuration: each option that it leaves out takes its 2020 default.")
    options = settle_options(options, checkpoint, reads_texts=not options.random_data)
    if checkpoint and not options.trains and not options.random_data:
        checkpoint.refuse_other_head()
    task_type = TASKS[options.run.task]
    same_head = checkpoint is not None and checkpoint.head == task_type(options).head and not checkpoint.other_head
    task = task_type(options, checkpoint.labels if checkpoint and same_head else ())
    BertConfig.from_options(options.model, task.head)  # an impossible shape is refused before any data is read

    training_files, evaluation_files = _files(options, task.samples)
    tokenizer = choose_tokenizer(task, checkpoint, training_files or evaluation_files)
    rows = word_table_rows(options, tokenizer, checkpoint)
    scoring = options if options.run.inference else fit_length(options.for_validation(), has_checkpoint=True)

    def generated(phase: Options) -> Dataset:
        count = phase.data.max_examples or phase.update_size * phase.run.batches_per_step
        return Generated(task, count, phase.data.sequence_length, rows, phase.run.seed)

    training = evaluation = None
    if options.trains:
        training = task.load(training_files, tokenizer, options) if training_files else generated(options)
        if options.data.mpi_size > 1:
            training = Shard(training, options.data.mpi_rank, options.data.mpi_size)
    if evaluation_files:
        evaluation = task.load(evaluation_files, tokenizer, scoring)
    elif not options.trains:
        evaluation = generated(scoring)
    elif training_files and not options.validation.no_validation:
        evaluation = task.held_out()

    if checkpoint and not options.trains:
        _check_split(task, checkpoint)

    segment_types = checkpoint.settings["segment_types"] if checkpoint else 2
    config = BertConfig.from_options(
        options.model, task.head, task.labels, vocab_length=rows, segment_types=segment_types
    )
    sets = [
        None if part is None else CheckedIds.of(part, config, tokenizer, options) for part in (training, evaluation)
    ]
    for dataset in filter(None, sets):
        dataset.example(0, 0)  # ids from another vocabulary show at once
    options = options.replace(
        ff_size=config.ff_size, vocab_length=rows, do_lower_case=tokenizer.lower_case if tokenizer else None
    )
    return Job(options, task, checkpoint, tokenizer, config, training_files, evaluation_files, sets[0], sets[1])


def _check_split(task: Task, checkpoint: Checkpoint) -> None:
    now, before = task.stored_options().get(HELD_OUT), checkpoint.stored_options.get(HELD_OUT)
    if now and before and now != before:
        log.warning(
            f"These are not the rows that {checkpoint.source} held out, so it may have trained on some of them. "
            "Give the same files, --validation-split and --max-examples as in its training."
        )
    elif now and not before:
        log.warning(f"{checkpoint.source} has no record of held-out rows, so it may have trained on these.")
    elif before and not now and not task.options.for_validation().data.validation_files:
        log.info(
            "Every row is scored. For the rows that training held out of its own files, add its --validation-split."
        )


def starting_weights(job: Job) -> Weights:
    options, config = job.options, job.config
    if (size := 4 * sum(map(math.prod, weight_shapes(config).values())) / 2**30) > memory_gb():
        raise InputError(
            f"The model's weights alone take {size:,.0f} GB, and this machine has {memory_gb():,.0f}. "
            "Lower --hidden-size, --num-layers or --vocab-length."
        )
    scores_as_it_is = job.evaluation is not None and not (options.random_data or options.validation.no_validation)
    scores_as_it_is &= not options.trains or not (options.run.training_steps or options.run.epochs)
    if job.checkpoint is None:
        if scores_as_it_is or not (config.predicts_words or options.random_data):
            log.warning("There is no --init-from, so the weights start at random and the scores will be poor.")
        weights = initial_weights(config, options.run.seed)
    else:
        fitted = fit_weights(job.checkpoint, config, options.run.seed)
        weights = fitted.weights
        if scores_as_it_is or (options.optim.fq_tune_only and config.quantization_aware):
            refuse_untrained(job.checkpoint, fitted.fresh)
    if job.tokenizer and not options.random_data:
        silence_spare_rows(weights, len(job.tokenizer))
    return weights


def refuse_untrained(checkpoint: Checkpoint, fresh: list[str]) -> None:
    untrained = [name for name in fresh if name.endswith(".weight")]
    if untrained:
        name = untrained[-1]
        raise InputError(
            f"{checkpoint.source}: it has no trained {part_of(name)} head ({their_names(name)[0]}) for this task, "
            "so its "
            "answers would be random. Fine-tune it first, or choose a checkpoint that is fine-tuned."
        )
