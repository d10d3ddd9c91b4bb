"""`inspect` for data: set up as for training, then described instead of trained on."""

import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.printing import aligned
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.options import Options
from briskbert.data.corpus import file_kind
from briskbert.data.examples import sequences_in
from briskbert.data.labels.names import SeveralLabels
from briskbert.data.readers.layouts import Question
from briskbert.data.readers.popart_rows import guess_shape
from briskbert.data.retrieval.beir import data_files
from briskbert.data.tokenizer import GOOGLE_UNK_ID
from briskbert.serve.load import data_spec, starting_checkpoint
from briskbert.training.setup import Job, set_up
from briskbert.training.task_detection import label_columns_in, likely_task

log = logging.getLogger(__name__)

_SAMPLED = 5000


def describe_data(paths: Sequence[str], options_with: Callable[..., Options], shown: int) -> Iterator[str]:
    """`options_with` gives the user's options, with these values on top."""
    files, given = data_files(paths), options_with(input_files=tuple(paths))
    guesses = _guesses(files[0], given)
    guesses = [{key: value for key, value in guess.items() if key not in given.given} for guess in guesses]
    choices = [options_with(input_files=tuple(paths), no_validation=True, **guess) for guess in guesses]
    checkpoint = starting_checkpoint(choices[0])
    options = _first_that_reads(choices, checkpoint) if len(choices) > 1 else choices[0]
    if "task" in given.given and options is not choices[0] and label_columns_in(files[0], data_spec(given).reading):
        options = choices[0]  # the file has labels, and training for the task that was named would refuse them
    job = set_up(options, checkpoint)
    dataset, tokenizer = job.training or job.evaluation, job.tokenizer
    assert dataset is not None
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLED, dtype=int)).tolist()
    examples = sequences_in([dataset.example(index, 0) for index in indices])
    lengths, ids = np.array(list(map(len, examples))), np.concatenate([example.ids for example in examples])
    sampled = f" (of {len(indices):,} spread over the data)" if len(indices) < len(dataset) else ""
    unknown = np.count_nonzero(ids == (tokenizer.unk if tokenizer else GOOGLE_UNK_ID))
    facts = {
        "vocabulary": f"{tokenizer.source}, {len(tokenizer):,} tokens" if tokenizer else "none given; ids are shown",
        "examples": f"{len(dataset):,}",
        "lengths": f"least {lengths.min()}, median {np.median(lengths):.0f}, "
        f"95% within {np.percentile(lengths, 95):.0f}, most {lengths.max()}{sampled}",
        "sequence length": str(job.options.data.sequence_length),
        "unknown tokens": f"{unknown / len(ids):.2%}{sampled}",
    }
    yield f"{some_of(files, 3)}: data for --task {job.options.run.task.lower()}"
    yield from aligned(list((job.facts() | facts).items()))

    def words(tokens: Sequence[int]) -> str:
        return " ".join(
            tokenizer.tokens[token] if tokenizer and 0 <= token < len(tokenizer) else str(token) for token in tokens
        )

    for index in range(min(shown, len(dataset))):
        example = dataset.example(index, 0)
        yield ""
        yield f"Example {index + 1}"
        yield from aligned([("tokens", words(example.ids.tolist())), *job.task.describe_labels(example, words).items()])


def _guesses(file: Path, options: Options) -> list[dict[str, Any]]:
    """The options under which such a file may be meant to be read, the likeliest first."""
    if (kind := file_kind(file)) != "text":
        shape = guess_shape(np.fromfile(file, "<u4", 2**14)) if kind == "rows" else None
        return [{"sequence_length": shape[0] if shape else 512}]
    task = options.run.task
    if "task" not in options.given:
        task = likely_task(file, data_spec(options).reading, options.fine_tuning.label_column)
    if task == "CLASSIFICATION" and "task" not in options.given:
        return [{"task": task}, {"task": "REGRESSION"}, {"task": "MULTI_LABEL"}, {"task": task, "inference": True}]
    may_lack_labels = task not in ("PRETRAINING", "EMBEDDING", "RERANKING")
    return [{"task": task}, *[{"task": task, "inference": True}] * may_lack_labels]


def _has_several_labels(job: Job) -> bool:
    dataset = job.training or job.evaluation
    assert dataset is not None
    examples = (dataset.example(index, 0) for index in range(min(len(dataset), _SAMPLED)))
    is_in_columns = bool(job.task.stored_options().get("label_columns"))
    return is_in_columns or any(np.count_nonzero(example.labels["label"] > 0) > 1 for example in examples)


def _first_that_reads(choices: Sequence[Options], checkpoint: Checkpoint | None) -> Options:
    """Tried in silence. If none reads, the first, whose message is the likeliest to help."""
    refusal: InputError | None = None
    logging.disable(logging.WARNING)
    try:
        for options, following in itertools.pairwise([*choices, None]):
            assert options is not None
            if isinstance(refusal, Question) and not options.trains:
                return choices[0]
            try:
                job = set_up(options, checkpoint)
            except SeveralLabels:  # which would pass for numbers with decimal commas
                return next((choice for choice in choices if choice.run.task == "MULTI_LABEL"), choices[0])
            except InputError as error:
                refusal = refusal or error
                continue
            if options.run.task == "MULTI_LABEL" != choices[0].run.task and not _has_several_labels(job):
                continue  # a column of single labels, which classification has refused for a reason of its own
            labels = job.task.labels
            graded = len(labels) > 5 and any(re.fullmatch(r"-?\d*[.,]\d+", label) for label in labels)
            if not (graded and following and following.run.task == "REGRESSION"):
                break
        else:
            return choices[0]
    finally:
        logging.disable(logging.NOTSET)
    if refusal and not options.trains:
        log.warning(f"Training would refuse this: {refusal}")
    return options
