"""From options to a job, in steps that runs can share: the models, the data, and the hyperparameters that suit both.

Bad input shows here, before any training.
"""

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.files import find_files, shipped
from briskbert.base.machine import memory_gb
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.checkpoint.fitting import fit_weights, refuse_untrained, silence_spare_rows
from briskbert.config.catalog import Values
from briskbert.config.declare import Scope
from briskbert.config.options import Layer, Options
from briskbert.data.cache import Facts, fingerprint
from briskbert.data.corpus import empty_corpus
from briskbert.data.examples import Array, Shard
from briskbert.data.labels.examples import TextExamples
from briskbert.data.readers.formats import reading_key
from briskbert.data.retrieval import beir
from briskbert.data.tokenizer import Tokenizer
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from briskbert.data.vocabulary import learn_tokens, learned_tokenizer, share_of_marks
from briskbert.model.pooling_layer import pooling_layer
from briskbert.model.weights import Weights, as_arrays, as_tensors, initial_value, initial_weights
from briskbert.parallel.world import World
from briskbert.serve.load import CheckedIds, data_spec, given_tokenizer, model_spec, word_table_rows
from briskbert.serve.options import fit_length, task_head
from briskbert.spec.heads import EMBEDDER, LABEL
from briskbert.spec.model import GOOGLE_VOCAB_LENGTH, ModelSpec
from briskbert.tasks.generated import Generated, Unscored
from briskbert.tasks.pairs_task import PairsTask
from briskbert.tasks.task import LossSpec, Prepared, Scorer, Task
from briskbert.training.config import auto_hyperparameters, keeps_its_length, unset_keys, with_models
from briskbert.training.distillation import Distillation, SavedTeacher, students_embedding, with_teacher
from briskbert.training.held_out import (
    HELD_OUT_FILE,
    check_scored_rows,
    held_out_before,
    held_out_by_teacher,
    learned_by,
)
from briskbert.training.mined import NEGATIVES_FILE
from briskbert.training.recipe import (
    CLASSIFIERS,
    has_pooling_layer,
    head_start,
    may_hold_rows_out,
    with_pooling,
    without_pooling_layer,
)
from briskbert.training.retriever import retriever_of
from briskbert.training.settings import task_of
from briskbert.training.task_detection import check_pretraining_is_meant

log = logging.getLogger(__name__)
_MEANINGFUL_MARKS = 0.05  # for each letter


@dataclass(frozen=True)
class Start:
    """The models that a run starts from, and its options with their layers."""

    options: Options
    checkpoint: Checkpoint | None
    teacher: SavedTeacher | None
    tokenizer: Tokenizer | None  # None if it is yet to be learned, or the data needs none
    resumed: Values | None
    centre: Array | None = None  # of the pooling layer that the checkpoint came with


@dataclass
class Job:
    options: Options
    task: Task
    checkpoint: Checkpoint | None
    tokenizer: Tokenizer | None
    spec: ModelSpec
    training_files: list[Path]
    evaluation_files: list[Path]
    training: CheckedIds | None
    evaluation: CheckedIds | None  # for validation or inference
    facts: Callable[[], dict[str, str]]  # for `inspect`
    scopes: frozenset[Scope]  # of the options that the task and its files give an effect
    auto_keys: set[str]  # of the hyperparameters that are chosen to suit the data
    distillation: Distillation | None = None
    centre: Array | None = None
    keeps_head: bool = False  # whether the checkpoint has a head for these labels, or for some of them
    starts_from_data: bool = False  # whether the head, or its part for new labels, is yet to be fitted
    learned: frozenset[int] = frozenset()  # the fingerprints of the rows that the head has trained on before
    world: World = field(default_factory=World)

    @property
    def table(self) -> TextExamples | None:
        """The training set, if it is all of a table's labelled rows and nothing else."""
        whole = self.training and self.training.whole
        return whole if isinstance(whole, TextExamples) else None

    @property
    def loss_spec(self) -> LossSpec:
        return self.distillation.loss_spec if self.distillation else self.task

    def scorer(self) -> Scorer:
        assert self.evaluation is not None
        unscored = self.options.random_data or self.options.validation.no_validation
        return Unscored() if unscored else self.task.scorer(self.evaluation.whole)


def _files(options: Options, task: Task) -> tuple[list[Path], list[Path]]:
    """The files to train on, and those to score."""
    if options.random_data:
        return [], []
    inputs, held_out = options.data.input_files, options.for_validation().data.validation_files
    has_unlabelled = options.distils and options.distillation.unlabelled_files
    if not inputs and not has_unlabelled and (options.trains or not held_out):
        inputs, usual = ((str(shipped("sample_data") / name),) for name in task.samples)
        held_out = held_out or usual
        shortened = ", and the preset is shortened to suit it" if options.data.sample_config else ""
        log.info(f"No --input-files, so this run uses the sample data{shortened}.")
    elif options.run.inference and inputs:
        held_out = options.data.validation_files or inputs

    def found(patterns: Sequence[str], splits: Sequence[str]) -> list[Path]:
        return beir.data_files(patterns, splits) if isinstance(task, PairsTask) else find_files(patterns)

    if not options.trains:
        return [], found(held_out or inputs, beir.SCORING)
    if options.is_2020:  # It validated the saved model, and on the training files unless it was given others.
        held_out = () if options.checkpoint.no_model_save else held_out or inputs
    return found(inputs, beir.TRAINING), found(() if options.validation.no_validation else held_out, beir.SCORING)


def set_up(options: Options, checkpoint: Checkpoint | None, resumed: Values | None = None) -> Job:
    """`resumed` are the values that were chosen for a run that goes on."""
    return with_hyperparameters(read_data(load_start(options, checkpoint, resumed)))


def load_start(options: Options, checkpoint: Checkpoint | None, resumed: Values | None = None) -> Start:
    if options.is_2020:
        log.info("This is a 2020 configuration: each option that it leaves out takes its 2020 default.")
    teacher = SavedTeacher(options, _is_of_earlier_release(resumed)) if options.distils else None
    checkpoint, centre = without_pooling_layer(checkpoint) if checkpoint and options.trains else (checkpoint, None)
    options = with_models(options, checkpoint, teacher, resumed)
    if centre is not None and LABEL in task_head(options).outputs:
        options = options.with_values(Layer.CHECKPOINT, pooling="mean")
    if resumed is None:
        check_pretraining_is_meant(options, checkpoint)
    if checkpoint and not options.trains and not options.random_data:
        checkpoint.refuse_other_head()
    model_spec(options, task_head(options), checkpoint)  # An impossible model is refused before any data is read.
    if options.random_data and "vocab_file" not in options.flagged:  # Such a run needs none of a preset's files.
        tokenizer = checkpoint.tokenizer if checkpoint else None
    else:
        tokenizer = given_tokenizer(options, checkpoint)
    return Start(options, checkpoint, teacher, tokenizer, resumed, centre)


def _is_of_earlier_release(resumed: Values | None) -> bool:
    return resumed is not None and HELD_OUT_FILE not in resumed


def _task(start: Start) -> Task:
    """With the labels that its model knows, and the rows that earlier runs held out."""
    options, checkpoint, teacher = start.options, start.checkpoint, start.teacher
    knows_labels = checkpoint and checkpoint.head == task_head(options) and not checkpoint.other_head
    labels = teacher.spec.labels if teacher else checkpoint.labels if checkpoint and knows_labels else ()
    task = task_of(options, labels, checkpoint)
    if teacher and start.resumed is None:
        held_out = held_out_by_teacher(options, teacher.name, teacher.stored_options)
    else:
        held_out = held_out_before(options, checkpoint, start.resumed)
    if isinstance(task, PairsTask):
        task = replace(task, retriever=retriever_of(options), negatives=(start.resumed or {}).get(NEGATIVES_FILE))
    earlier = _is_of_earlier_release(start.resumed)
    return replace(task, settings=replace(task.settings, held_out=held_out, resumes_earlier_release=earlier))


def _read_sets(start: Start, task: Task, files: tuple[list[Path], list[Path]], may_lengthen: bool) -> Prepared:
    options, checkpoint, tokenizer = start.options, start.checkpoint, start.tokenizer
    scoring = options if options.run.inference else fit_length(options.for_validation(), has_checkpoint=True)
    if options.random_data:
        sized = options if options.trains else scoring
        count = sized.data.max_examples or sized.update_size * sized.run.batches_per_step
        rows = word_table_rows(options, tokenizer, checkpoint)
        generated = Generated(task, count, sized.data.sequence_length, rows, options.run.seed)
        return Prepared(task, tokenizer, *((generated, None) if options.trains else (None, generated)))
    learn = partial(learned_vocabulary, options, task, checkpoint, files[0] or files[1])
    if not any(files):  # A teacher labels all of the data.
        return Prepared(task, tokenizer or learn(lambda: iter(())), None, None)
    may_hold_out = start.resumed is None and may_hold_rows_out(options, checkpoint)
    to_train = (
        replace(task.settings, files=tuple(files[0]), may_lengthen=may_lengthen, may_hold_out=may_hold_out)
        if files[0]
        else None
    )
    to_score = replace(data_spec(scoring, task.settings.cache), files=tuple(files[1])) if files[1] else None
    return task.read(to_train, to_score, lambda texts: tokenizer or (texts and learn(texts)))


def read_data(start: Start) -> Job:
    """It leaves `start` as it is, so that other data can be read for the same models."""
    options, checkpoint, task = start.options, start.checkpoint, _task(start)
    auto_keys = set() if start.resumed is not None else unset_keys(options, options.run.task, checkpoint is not None)
    has_own_length = checkpoint is not None and keeps_its_length(checkpoint, options.run.task)
    files = _files(options, task)
    prepared = _read_sets(start, task, files, "sequence_length" in auto_keys and not has_own_length)
    tokenizer, rows = prepared.tokenizer, word_table_rows(options, prepared.tokenizer, checkpoint)
    if checkpoint and not options.trains:
        check_scored_rows(options, prepared.task, checkpoint)
    spec = model_spec(options, task.head, checkpoint, labels=prepared.task.labels, vocab_length=rows)
    distillation = None
    if start.teacher:
        spec = replace(spec, embedding=students_embedding(spec, start.teacher)) if spec.head == EMBEDDER else spec
        prepared, distillation = with_teacher(options, prepared, start.teacher)
    task, (training, evaluation) = prepared.task, _checked_sets(options, prepared, spec)
    if evaluation:
        log.debug(f"The best checkpoint is picked by {task.best_score[0]}.")  # This refuses an unknown score.
    options = options.replace(
        ff_size=spec.ff_size, vocab_length=rows, do_lower_case=tokenizer.lower_case if tokenizer else None
    )
    fresh_bias = "mlm.bias" in spec.tensors and (
        start.resumed is not None or not (checkpoint and "mlm.bias" in checkpoint.weights)
    )
    of_model = {
        Scope.POSITION_TABLE: spec.position_rows > 0,
        Scope.LONG_TEXTS: Scope.TABLE in task.scopes,
        Scope.LOCAL_LAYERS: any(spec.local_layers),
        Scope.FRESH_DECODER: fresh_bias and training is not None and Scope.TEXT in prepared.scopes,
    }
    scopes = task.scopes | prepared.scopes | {scope for scope, holds in of_model.items() if holds}
    sets = *files, training, evaluation
    job = Job(
        options, task, checkpoint, tokenizer, spec, *sets, prepared.facts, scopes, auto_keys, distillation, start.centre
    )
    return _with_head(job, start.resumed is not None)


def _with_head(job: Job, resumes: bool) -> Job:
    """With the choices that suit a table's head, which join the data's layer."""
    options, checkpoint, spec = job.options, job.checkpoint, job.spec
    if job.table is not None:
        known = set(checkpoint.labels if checkpoint and not checkpoint.other_head else ())
        job.keeps_head = bool(known) and known <= set(spec.labels)
        has_new_labels = spec.head in CLASSIFIERS and (not job.keeps_head or known != set(spec.labels))
        chosen: Values = (
            {"head_start": head_start(options, spec, job.table, checkpoint)} if has_new_labels and not resumes else {}
        )
        job.starts_from_data = chosen.get("head_start") == "data"
        chosen |= {"pooling": "mean"} if job.starts_from_data and not job.keeps_head else {}
        chosen |= {"validation_split": share} if (share := job.task.settings.validation_split) else {}
        chosen |= {"calibrate": False} if options.optim.fq_tune_only and spec.quantization_aware else {}
        options = options.with_values(Layer.DATA, **chosen)
        held = {Scope.FOLDS: True, Scope.NEW_HEAD: has_new_labels or resumes, Scope.SPLIT: options.fine_tuning.folds}
        job.scopes |= {scope for scope, holds in held.items() if holds}
        job.learned = learned_by(checkpoint.source) if checkpoint and job.keeps_head and not resumes else frozenset()
    return replace(job, options=options, spec=with_pooling(options, spec))


def encoder_of(job: Job) -> ModelSpec:
    """Its model without any pooling layer."""
    return replace(job.spec, num_layers=job.spec.num_layers - has_pooling_layer(job.options, job.spec))


def with_hyperparameters(job: Job) -> Job:
    """Adds the data's layer."""
    options, checkpoint, spec = job.options, job.checkpoint, encoder_of(job)
    if job.training and job.auto_keys:
        # A model that knows its labels has something to forget. A student has its teacher to relearn them from.
        knows = checkpoint and not (options.distils or checkpoint.other_head) and checkpoint.head == spec.head
        gently = bool(checkpoint and knows and spec.head.has_labels and set(checkpoint.labels) <= set(spec.labels))
        length = job.task.settings.sequence_length
        fitted_on = checkpoint.head if checkpoint and job.starts_from_data else None
        chosen = auto_hyperparameters(options, job.auto_keys, spec, len(job.training), length, gently, fitted_on)
        options = options.with_values(Layer.DATA, **chosen)
    return replace(job, options=options)


def _checked_sets(options: Options, prepared: Prepared, spec: ModelSpec) -> list[CheckedIds | None]:
    """The one to train on, and the one to score."""
    training, scoring = prepared.training, prepared.scoring
    if training is not None and options.data.mpi_size > 1:
        training = Shard(training, options.data.mpi_rank, options.data.mpi_size)
    if options.trains and options.validation.no_validation:
        scoring = None
    sets = [
        None if part is None else CheckedIds.of(part, spec, prepared.tokenizer, options) for part in (training, scoring)
    ]
    for dataset in filter(None, sets):
        dataset.example(0, 0)  # ids from another vocabulary show at once
    return sets


def starting_weights(job: Job) -> Weights:
    options, spec = job.options, encoder_of(job)
    if (size := 4 * sum(tensor.size for tensor in spec.tensors.values()) / 2**30) > memory_gb():
        raise InputError(
            f"The model's weights alone take {size:,.0f} GB, and this machine has {memory_gb():,.0f}. "
            "Lower --hidden-size, --num-layers or --vocab-length."
        )
    scores_as_it_is = job.evaluation is not None and not (options.random_data or options.validation.no_validation)
    scores_as_it_is &= not options.trains or not (options.run.training_steps or options.run.epochs)
    if job.checkpoint is None:
        if scores_as_it_is or not (spec.predicts_words or options.random_data):
            log.warning("There is no --init-from, so the weights start at random and the scores will be poor.")
        weights, fresh, new_labels = as_arrays(initial_weights(spec, options.run.seed)), list(spec.tensors), []
    else:
        fitted = fit_weights(job.checkpoint, spec, lambda tensor: initial_value(tensor, spec, options.run.seed).numpy())
        weights, fresh, new_labels = dict(fitted.weights), [tensor.name for tensor in fitted.fresh], fitted.new_labels
        if scores_as_it_is or (options.optim.fq_tune_only and spec.quantization_aware):
            refuse_untrained(job.checkpoint, fitted.fresh)
    for name, value in job.task.starting_values(spec).items():
        if name in fresh:
            weights[name] = value
        elif new_labels:
            weights[name][new_labels] = value[new_labels]
    if has_pooling_layer(options, spec):
        weights |= pooling_layer(job.spec, np.zeros(spec.hidden_size) if job.centre is None else job.centre)
    if job.tokenizer and not options.random_data:
        silence_spare_rows(weights, len(job.tokenizer))
    return as_tensors(weights, copy=job.checkpoint is not None)  # Training leaves the checkpoint's own as they are.


def learned_vocabulary(
    options: Options,
    task: Task,
    checkpoint: Checkpoint | None,
    files: Sequence[Path],
    texts: Callable[[], Iterator[str]],
) -> Tokenizer:
    if checkpoint:
        checkpoint.refuse_other_tokenizer()
        raise InputError(
            f"{checkpoint.source}: it comes without a vocabulary. Give its tokenizer's file in --vocab-file."
        )
    exact_size = options.model.vocab_length or options.data.new_vocab_size
    size, lower_case = exact_size or GOOGLE_VOCAB_LENGTH, options.data.do_lower_case is not False
    strips = options.data.strip_accents

    def make(folder: Path) -> Facts:
        log.info(f"Learning a vocabulary of up to {size:,} tokens from {some_of(files, 3)}.")
        tokens = learn_tokens(texts, sum(file.stat().st_size for file in files), size, lower_case, strips)
        if len(tokens) <= len(SPECIAL_TOKENS):
            raise empty_corpus(files)
        return {"tokens": tokens, "marks": share_of_marks(itertools.islice(texts(), 1000))}

    columns = options.pretraining.text_field, options.fine_tuning.text_columns, options.fine_tuning.header
    key = [fingerprint(files), size, lower_case, options.run.task, columns, version("tokenizers")]
    key += reading_key(files, task.processor.reading) + ([] if strips is None else [strips])
    facts = task.settings.cache.get("vocabulary", key, make).facts
    tokens = facts["tokens"]
    if lower_case and strips is None and facts.get("marks", 0) > _MEANINGFUL_MARKS:
        log.warning(
            f"{some_of(files, 3)}: lower-casing also strips its many accents or vowel marks, so different words merge. "
            "--strip-accents false keeps them."
        )
    unused = [f"[unused{index}]" for index in range((exact_size or 0) - len(tokens))]
    filling = f", and {len(unused):,} unused ones" if unused else ""
    log.info(f"The learned vocabulary has {len(tokens):,} tokens{filling}.")
    return learned_tokenizer(tokens + unused, lower_case, strips)
