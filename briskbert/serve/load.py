"""From options to a model in memory, and to what its data and its back end need. `Options` goes no further down."""

import dataclasses
import itertools
import logging
import unicodedata
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.files import find_files, user_path
from briskbert.base.text import read_text
from briskbert.checkpoint.checkpoint import Checkpoint, LoadedModel
from briskbert.checkpoint.detect import open_checkpoint
from briskbert.checkpoint.fitting import load_model
from briskbert.checkpoint.heads import stated_class
from briskbert.config.declare import flag
from briskbert.config.options import Options
from briskbert.data.cache import Cache
from briskbert.data.examples import IGNORED, Amended, Dataset, Example
from briskbert.data.readers.cells import as_list, cell_text
from briskbert.data.readers.formats import Reading
from briskbert.data.settings import DataSpec
from briskbert.data.tokenizer import GOOGLE_UNK_ID, Tokenizer
from briskbert.data.tokenizer_files import load_tokenizer
from briskbert.serve.options import family_of, for_answering, task_head
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, REGRESSOR, RERANKING, VECTOR, Embedding, Head
from briskbert.spec.model import FIELDS, GOOGLE_VOCAB_LENGTH, ModelSpec
from briskbert.spec.runtime import IpuSettings, Runtime

log = logging.getLogger(__name__)
_MOST_PADDING_ROWS = 1024  # tables are padded to multiples of 8 to 1,024; a wider gap means another vocabulary


def starting_checkpoint(options: Options) -> Checkpoint | None:
    sources = options.checkpoint
    older = sources.tf_checkpoint or sources.onnx_checkpoint
    if older and options.random_data:
        log.info(f"With random data, {older} is not loaded. --init-from would load it.")
        return None
    name = options.start_name or (options.distillation.teacher if options.distils else None)
    return open_checkpoint(name, sources.remove_prefix, sources.remap_prefix) if name else None


def open_model(options: Options, serving: bool = False) -> tuple[Options, Checkpoint, LoadedModel]:
    """Gives the options with the model's layers, the checkpoint without its weights, and the model with them.

    A model that is `serving` has the head of any --task. It may still give logits where its head or its tokenizer would
    make its answers wrong.
    """
    checkpoint = starting_checkpoint(options)
    if checkpoint is None:
        raise InputError("No model is named. Give --init-from a run folder, a checkpoint or a hub name.")
    task = options.run.task if serving and options.task_is_given else None
    # An embedding model may come with a head for masked words, or with SetFit's classifier. The task says which.
    if task == "PRETRAINING":
        checkpoint.settings.pop("embedding", None)
    elif task == "EMBEDDING":
        checkpoint.other_use = None
    if not (serving and stated_class(checkpoint.stated) == CLASSIFIER.class_suffix):
        checkpoint.refuse_other_head()
    options = for_answering(options, checkpoint, reads_texts=serving)
    tokenizer = given_tokenizer(options, checkpoint)
    if tokenizer is None and not serving:
        checkpoint.refuse_other_tokenizer()
    head = task_head(options) if task else checkpoint.head
    labels = (checkpoint.labels or ("0",)) if head.has_labels else ()
    if task and checkpoint.head.has_labels and head == (REGRESSOR if len(labels) > 1 else CLASSIFIER):
        outputs = f"{len(labels)} outputs" if len(labels) > 1 else "one output"
        raise InputError(f"{checkpoint.source}: a model with {outputs} is not for {head.purpose}. Leave out --task.")
    rows = word_table_rows(options, tokenizer, checkpoint)
    spec = model_spec(options, head, checkpoint, labels=labels, vocab_length=rows)
    model = load_model(checkpoint, spec, tokenizer)
    checkpoint.release_weights()
    return options, checkpoint, model


def data_spec(options: Options, cache: Cache | None = None) -> DataSpec:
    data, tuning = options.data, options.fine_tuning
    stride_of_2020 = 128 if data.sequence_length >= 384 else 64
    return DataSpec(
        task=options.run.task,
        trains=options.trains,
        reading=Reading.of(data, tuning.header),
        cache=cache or Cache.of(data),
        pretraining=options.pretraining,
        fine_tuning=tuning,
        seed=options.run.seed,
        max_examples=data.max_examples,
        sequence_length=data.sequence_length,
        longest=options.model.max_positional_length,
        mask_tokens=options.mask_tokens,
        doc_stride=tuning.doc_stride or (stride_of_2020 if options.is_2020 else None),
        validation_split=0.0 if options.for_validation().data.validation_files else tuning.validation_split,
        requires_text_columns="text_columns" in options.given and bool(tuning.text_columns),
        requires_label_column="label_column" in options.given and bool(tuning.label_column),
        requires_label_columns="label_columns" in options.given and bool(tuning.label_columns),
        partly_labelled=options.distils and _share_a_file(data.input_files, options.distillation.unlabelled_files),
        label_names=_label_names(tuning.label_names),
        best_score=options.validation.best_score,
        task_is_given=options.task_is_given,
        length_is_given="sequence_length" in options.given,
    )


def _share_a_file(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    ours, theirs = ({path.resolve() for path in find_files(names)} if names else set() for names in (first, second))
    return not ours.isdisjoint(theirs)


def _label_names(given: tuple[str, ...]) -> tuple[str, ...]:
    """One entry is a file, or the names with commas between."""
    if len(given) == 1 and "," not in given[0]:
        lines = [line.strip() for line in read_text(user_path(given[0])).strip().splitlines()]
        given = tuple(map(cell_text, as_list("".join(lines)) or lines))
    elif len(given) == 1:
        given = tuple(name.strip() for name in given[0].split(","))
    if "" in given or len(set(given)) < len(given):
        raise InputError("--label-names: a name is empty, or is there twice. Give each label's name once, in order.")
    return given


def embedding_of(options: Options, checkpoint: Checkpoint | None) -> Embedding:
    embedding: Embedding = checkpoint.settings.get("embedding", Embedding()) if checkpoint else Embedding()
    pooling = options.fine_tuning.pooling
    if checkpoint and not pooling and options.run.task == "EMBEDDING":
        checkpoint.refuse_other_embedding()
    if options.run.task == "EMBEDDING":
        embedding = embedding.with_prompts(options.fine_tuning.query_prompt, options.fine_tuning.document_prompt)
    return dataclasses.replace(embedding, pooling=(pooling,)) if pooling else embedding


def model_spec(options: Options, head: Head, checkpoint: Checkpoint | None = None, **fields: Any) -> ModelSpec:
    """What no option states comes from the checkpoint, or from the family."""
    model = options.model
    dropout = 0.0 if model.no_dropout else model.dropout_prob
    attention_dropout = dropout if model.attn_dropout_prob is None else model.attn_dropout_prob
    family = family_of(options, checkpoint)
    values: dict[str, Any] = {"family": family} | family.usual | (checkpoint.settings if checkpoint else {})
    values |= {key: value for key, value in dataclasses.asdict(model).items() if key in FIELDS}
    values |= {
        "head": head,
        "labels": (),
        "embedding": embedding_of(options, checkpoint),
        "vocab_length": model.vocab_length or GOOGLE_VOCAB_LENGTH,
        "ff_size": model.ff_size or (3 * model.hidden_size // 2 if values.get("gated") else 4 * model.hidden_size),
        "dropout_prob": dropout,
        "attn_dropout_prob": 0.0 if model.no_dropout or model.no_attn_dropout else attention_dropout,
    }
    spec, tuning = ModelSpec(**values | fields), options.fine_tuning
    for key, sizes in ("dimensions", [tuning.dimensions or 0]), ("matryoshka_dimensions", tuning.matryoshka_dimensions):
        if head == EMBEDDER and max(sizes, default=0) > (width := spec.width_of(VECTOR)):
            raise InputError(f"{flag(key)} {max(sizes)}: the model's vectors have {width} numbers. Give fewer.")
    return spec


def runtime_of(options: Options) -> Runtime:
    run, optim = options.run, options.optim
    has_loss_scale = optim.loss_scaling != 1 or optim.ls_schedule_by_step or optim.ls_schedule_by_epoch
    ipu = IpuSettings(
        placement=options.placement,
        popart=options.popart,
        synthetic_data=options.data.synthetic_data,
        validates=not options.validation.no_validation,
        waives_optimizer_state=options.checkpoint.no_load_optim,
        picks_loss_scale=not has_loss_scale and "loss_scaling" not in options.flagged,
        fills_short_steps=not options.is_2020,
        matmul_chip="ipu1" if options.is_2020 else None,
    )
    hardware = options.hardware
    has_other_loss = options.distils or (options.trains and run.task == RERANKING)  # than those that PopART has
    if has_other_loss and hardware.backend == "auto":
        hardware = dataclasses.replace(hardware, backend="pytorch")
    return Runtime(
        hardware=hardware,
        optim=optim,
        ipu=ipu,
        trains=options.trains,
        seed=run.seed,
        batch_size=run.batch_size,
        accumulation=run.gradient_accumulation_factor if options.trains else 1,
        replicas=run.replication_factor,
        batches_per_step=run.batches_per_step,
        sequence_length=options.data.sequence_length,
        mask_tokens=options.mask_tokens,
        low_latency=run.low_latency_inference,
        recomputes=options.trains and (options.parallel.recompute or options.placement.execution_mode == "PHASED"),
        shards_optimizer=bool(options.parallel.replicated_weight_sharding),
        profiles=options.report.profile,
    )


def given_tokenizer(options: Options, checkpoint: Checkpoint | None) -> Tokenizer | None:
    """That of --vocab-file, or else the checkpoint's."""
    stored = checkpoint.tokenizer if checkpoint else None
    tokenizer = load_tokenizer(options.data.vocab_file) if options.data.vocab_file else stored
    if tokenizer and stored and tokenizer is not stored:
        tokenizer = _beside_checkpoints(tokenizer, stored)
    if tokenizer is None:
        return None
    tokenizer = tokenizer.with_casing(options.data.do_lower_case).with_accents(options.data.strip_accents)
    if tokenizer.is_wordpiece and tokenizer.strips_accents and options.data.strip_accents is None:
        others = itertools.filterfalse(str.isascii, tokenizer.tokens)
        marked = [token for token in others if "Mn" in map(unicodedata.category, unicodedata.normalize("NFD", token))]
        if len(marked) > len(tokenizer) / 100:
            log.warning(
                f"{tokenizer.source} has {len(marked):,} tokens with accents or marks, such as {some_of(marked, 3)}, "
                "which are never used while those are stripped. --strip-accents false keeps them."
            )
    return tokenizer


def _beside_checkpoints(given: Tokenizer, stored: Tokenizer) -> Tokenizer:
    """A given vocabulary may fill unused slots or add tokens, but may not move any word."""
    if given.tokens == stored.tokens:
        return stored  # which also knows its casing
    for index, (ours, theirs) in enumerate(zip(given.tokens, stored.tokens, strict=False)):
        if ours != theirs and stored.is_word[index]:
            raise InputError(
                f"{given.source}, line {index + 1}: {ours!r}, but the checkpoint was trained with {theirs!r} there. "
                "The vocabulary does not fit it: leave out --vocab-file."
            )
    return given


def word_table_rows(options: Options, tokenizer: Tokenizer | None, checkpoint: Checkpoint | None) -> int:
    rows = options.model.vocab_length or (len(tokenizer) if tokenizer else GOOGLE_VOCAB_LENGTH)
    if tokenizer is None or len(tokenizer) == rows:
        return rows
    asked = options.crops_vocabulary
    too_few = rows - len(tokenizer) >= _MOST_PADDING_ROWS and checkpoint and tokenizer is not checkpoint.tokenizer
    if checkpoint and not asked and (len(tokenizer) > rows or too_few):
        raise InputError(
            f"{tokenizer.source} has {len(tokenizer):,} tokens, "
            f"but {checkpoint.source} has {rows:,} embedding rows, so the "
            "vocabulary does not fit. Give the checkpoint's own in --vocab-file, "
            "or resize the table with --vocab-length."
        )
    if len(tokenizer) > rows:
        tokenizer.cropped(rows)  # which refuses what cannot be cut
        log.warning(f"The word table has {rows:,} rows, so the last {len(tokenizer) - rows:,} tokens become [UNK].")
    return rows


@dataclasses.dataclass(frozen=True)
class CheckedIds(Amended):
    """A set whose ids all have a row. Where the table was cropped on purpose, higher ids become [UNK]."""

    spec: ModelSpec
    unk: int | None  # None if no crop was asked for

    @classmethod
    def of(cls, dataset: Dataset, spec: ModelSpec, tokenizer: Tokenizer | None, options: Options) -> "CheckedIds":
        cropped = options.crops_vocabulary
        unk = min(tokenizer.unk if tokenizer else GOOGLE_UNK_ID, spec.vocab_length - 1)
        return cls(dataset, spec, unk if cropped else None)

    def example(self, index: int, epoch: int) -> Example:
        example = self.whole.example(index, epoch)
        for sequence in example, *example.others:
            self._check(sequence, index)
        return example

    def _check(self, example: Example, index: int) -> None:
        rows = self.spec.vocab_length
        words = example.labels.get("mlm", example.ids)
        highest = max(example.ids.max(), words.max(initial=0))
        if highest >= rows:
            if self.unk is None:
                raise InputError(
                    f"Example {index + 1:,} of the data has the id {highest:,}, but the word table has {rows:,} rows. "
                    "Give the vocabulary that the files were made with in --vocab-file, or set --vocab-length."
                )
            if "mlm" in example.labels:
                example.labels["mlm"] = np.where(words < rows, words, IGNORED)
            example.ids = np.where(example.ids < rows, example.ids, self.unk)
        if self.spec.segment_types < 2:
            example.segments = np.zeros_like(example.segments)
