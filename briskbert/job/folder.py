"""The run folder: which it is, the lock on it, and its final files."""

import itertools
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from briskbert.base.errors import InputError
from briskbert.base.files import atomic, user_path, write_json, write_text
from briskbert.checkpoint import huggingface, popart_onnx
from briskbert.config.options import Options, Values
from briskbert.config.presets import FORMAT_VERSION
from briskbert.graph.models import fixed_graph
from briskbert.job.setup import Job
from briskbert.model.weights import Weights
from briskbert.tasks.task import Results

log = logging.getLogger(__name__)

_MARKS_OF_A_RUN = ("config.json", "metrics.jsonl", "checkpoints", "model")


def chosen_folder(options: Options) -> Path | None:
    """The folder of --run-dir, unless it must be refused."""
    if not options.checkpoint.run_dir:
        return None
    folder = user_path(options.checkpoint.run_dir)
    if not options.checkpoint.resume and any((folder / name).exists() for name in _MARKS_OF_A_RUN):
        raise InputError(f"{folder}: it holds a run already. Add --resume to continue it, or choose another --run-dir.")
    return folder


def _stamped_folder(parent: Path) -> Path:
    stamp = time.strftime("%y-%m-%d-%H-%M-%S")
    for attempt in itertools.count(1):
        folder = parent / (stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            if folder.exists():  # another run started in the same second
                continue
            raise
        break
    return folder


@contextmanager
def locked_folder(options: Options) -> Iterator[Path]:
    folder = chosen_folder(options)
    try:
        folder = folder or _stamped_folder(user_path(options.checkpoint.checkpoint_dir))
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"{folder}: another run is using this folder. Wait for it, or choose another --run-dir."
        ) from None
    except OSError as error:
        place = folder or options.checkpoint.checkpoint_dir
        raise InputError(f"{place}: cannot write there ({error.strerror}). Choose another --run-dir.") from None
    with lock:
        yield folder


def write_config(folder: Path, options: Options) -> None:
    write_json(folder / "config.json", {"format_version": FORMAT_VERSION} | options.values())


def _stored_options(job: Job, results: Results | None) -> Values:
    stored = {"task": job.options.run.task} | job.task.stored_options() | (results.keep if results else {})
    return {key: value for key, value in stored.items() if value not in (None, ())}


def write_model(folder: Path, job: Job, weights: Weights, results: Results | None = None) -> None:
    """A Hugging Face folder, with the options that later use of the model needs."""
    huggingface.write(folder, job.config, weights, job.tokenizer, _stored_options(job, results))


def write_onnx(path: Path, job: Job, weights: Weights, results: Results | None = None) -> None:
    options, tokenizer = job.options, job.tokenizer and job.tokenizer.cropped(job.config.vocab_length)
    graph = fixed_graph(job.config, weights, 1, options.data.sequence_length, options.mask_tokens)
    try:
        popart_onnx.write(path, graph, huggingface.config_json(job.config, _stored_options(job, results)), tokenizer)
    except InputError as too_large:
        log.warning(str(too_large))


def write_final_model(folder: Path, job: Job, weights: Weights, results: Results | None, card: str) -> None:
    with atomic(folder / "model") as scratch:
        write_model(scratch, job, weights, results)
        write_text(scratch / "README.md", card)
    write_onnx(folder / "model.onnx", job, weights, results)
    log.info(f"The model is in {folder / 'model'}.")
    if job.tokenizer is None and not job.options.random_data:
        log.warning("The model has no vocabulary, as the data was tokenised already. --vocab-file stores one with it.")
    if job.config.no_cls_layer and job.config.predicts_words:
        log.warning("transformers has no MLM head without its dense layer: it opens this model's encoder only.")


def write_results(folder: Path, job: Job, results: Results) -> None:
    target = job.task.results_folder(folder)
    for name, content in results.files.items():
        write_json(target / name, content)
    if results.files:
        log.info(f"The predictions are in {target / next(iter(results.files))}.")
    job.task.announce(results, target)
