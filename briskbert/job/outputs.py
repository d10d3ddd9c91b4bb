"""The files that a run leaves: its options, its model and its predictions."""

import logging
from pathlib import Path

from briskbert.base.errors import InputError
from briskbert.base.files import write_json, write_text
from briskbert.base.ownership import owned, write_owned_json
from briskbert.checkpoint import huggingface
from briskbert.checkpoint.legacy import popart_onnx
from briskbert.config.options import Options, Values
from briskbert.config.presets import FORMAT_VERSION
from briskbert.graph.models import fixed_graph
from briskbert.job.setup import Job
from briskbert.model.weights import Weights
from briskbert.tasks.task import Results

log = logging.getLogger(__name__)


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
        with owned(path.parent, path.name) as scratch:
            popart_onnx.write(
                scratch, graph, huggingface.config_json(job.config, _stored_options(job, results)), tokenizer
            )
    except InputError as refusal:  # it is too large for ONNX, or a file of the user's has appeared there
        log.warning(f"{path} is not written: {refusal}")


def write_final_model(folder: Path, job: Job, weights: Weights, results: Results | None, card: str) -> None:
    with owned(folder, "model") as scratch:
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
        write_owned_json(target, name, content, "--run-dir" if target == folder else "--squad-results-dir")
    if results.files:
        log.info(f"The predictions are in {target / next(iter(results.files))}.")
    job.task.announce(results, target)
