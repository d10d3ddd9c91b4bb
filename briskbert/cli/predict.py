"""Label, tag or embed texts, answer questions or fill masks, as the model allows. Prints a line of JSON for each input.

  briskbert predict --init-from RUN "The capital of France is [MASK]."
  briskbert predict --init-from RUN --question "Who?" --context-file report.txt
  briskbert predict --init-from RUN --input-files rows.csv --output answered.csv

With no text and no file it reads standard input: on each line a text, two texts with a tab between, or a JSON object.
"""

import argparse
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from briskbert.backends.announce import announce
from briskbert.base.errors import InputError
from briskbert.base.files import find_files, user_path
from briskbert.base.process import keep_freed_pages
from briskbert.base.text import well_formed
from briskbert.base.version import __version__
from briskbert.cli.common import DEVICE_HELP, DEVICE_KEYS, MODEL_KEYS, start
from briskbert.config.checks import note_idle
from briskbert.config.declare import flag
from briskbert.config.flags import Parser, options_from
from briskbert.config.options import Layer, Options
from briskbert.data.examples import digest_of
from briskbert.serve.bulk import BLOCK_REQUESTS, Answering, Blocks, InputShare, OutputJob, Settings, print_answers
from briskbert.serve.inputs import Requests, not_a_file_name, read_document
from briskbert.serve.model import Model
from briskbert.serve.output import writer_for
from briskbert.serve.output.answer_rows import AnswerRows
from briskbert.serve.output.partial import PartialOutput
from briskbert.serve.output.rows import Row, Writer
from briskbert.serve.output.vectors import Vectors
from briskbert.serve.processors import ANSWER_KEYS, idle_keys
from briskbert.serve.processors.base import PIECES
from briskbert.serve.requests import Request
from briskbert.serve.zero_shot import Candidates
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, REGRESSOR, TAGGER

log = logging.getLogger(__name__)

_KEYS = (
    *MODEL_KEYS,
    *("input_files", "max_examples", "text_columns", "header", "text_field"),
    *("encoding", "delimiter", "sheet"),
    *ANSWER_KEYS,
    *DEVICE_KEYS,
    *("positive_label", "disable_progress_bar"),
)
# These say how the input is read, and how far the job is.
_ALWAYS_HEARD = "backends.announce", "data.readers", "data.tagging", "serve.bulk", "serve.output"
_HELP = {
    "--init-from MODEL": "A run folder, checkpoint, file or hub name.",
    "--input-files FILE ...": "Tables or text files, folders or globs.",
    "--text-columns NAME ...": "The columns of text, by name or by number from 1. [detected]",
    "--label-threshold X": "The least probability at which one of several labels applies. [the model's]",
    "--sequence-length N": "The most tokens that the model reads at once. [the model's]",
    "--long-texts WAY": "What is read of a longer text: windows, head, tail or both. Windows get a vector each.",
    "--dimensions N": "Keep only the first so many numbers of each vector.",
    "--prompt TEXT": "What an embedding model puts before each text. [the model's]",
    **DEVICE_HELP,
}


def main(arguments: Sequence[str]) -> None:
    parsed = _parser().parse(arguments)
    options = options_from(parsed, inference=True).with_values(Layer.DEFAULTS, log_level="WARNING")
    parsed.texts += parsed.text
    _check(parsed, options, parsed.texts)
    start(options)

    loggers = [] if "log_level" in options.given else [logging.getLogger(f"briskbert.{name}") for name in _ALWAYS_HEARD]
    for logger in loggers:
        logger.setLevel(logging.INFO)
    try:
        _predict(options, parsed)
    finally:
        for logger in loggers:
            logger.setLevel(logging.NOTSET)


def _parser() -> Parser:
    parser = Parser("predict", __doc__, usage="%(prog)s --init-from MODEL [options] [TEXT ...]")
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="Texts to fill or label.")
    formats = "A new .csv, .tsv, .xlsx, .parquet or .jsonl file for the rows and answers; .npy for vectors."
    add("--output", "-o", type=user_path, metavar="FILE", help=formats)
    # Under the option's own key, this would be about a run folder.
    add("--resume", dest="resumes", action="store_true", help="Go on with an --output that was stopped.")
    add("--documents", action="store_true", help="Each file is one text, and its id is its path.")
    add("--id-column", metavar="NAME", help="The column to give as `id`. [id, else the row's number]")
    add("--question", "--text", dest="text", action="append", default=[], metavar="TEXT", help="May be repeated.")
    add("--context", "--text-pair", dest="text_pair", metavar="TEXT", help="The questions' context, or a second text.")
    add("--context-file", type=user_path, metavar="FILE", help="A document to use as the context.")
    add("--top", type=int, metavar="N", help="How many candidates to list. [5 words; 1 otherwise]")
    labels = "Classes for an embedding or NLI model to choose from: names, or a .txt file with one on each line."
    add("--candidate-labels", nargs="+", metavar="NAME", help=labels)
    add("--hypothesis-template", metavar="TEXT", help="A sentence in which {} stands for each of those.")
    add("--multi-label", action="store_true", help="An NLI model judges each of those by itself.")
    rows = "Give each of a tagger's entities a row. [text]"
    add("--one-row-per", type=str.lower, choices=("text", "entity"), default="text", metavar="entity", help=rows)
    add("--redact", action="store_true", help="Replace each of a tagger's entities in the text by its type.")
    add("--batch-size", default=argparse.SUPPRESS, metavar="N", help="How many texts are answered at once. [32]")
    add("--task", default=argparse.SUPPRESS, metavar="NAME", help="The head to use. [the model's own]")
    parser.add_options(_KEYS)
    parser.shorten_help(_HELP)
    return parser


def _check(parsed: argparse.Namespace, options: Options, texts: list[str]) -> None:
    files, has_context = options.data.input_files, parsed.text_pair is not None or parsed.context_file
    if parsed.top is not None and parsed.top < 1:
        raise InputError(f"--top: must be at least 1, not {parsed.top}.")
    if parsed.text_pair is not None and parsed.context_file:
        raise InputError("--context and --context-file exclude each other. Keep one.")
    if parsed.text_pair is not None and not (texts or files):
        raise InputError("--context and --text-pair go with a first text. Add --question, --text or --input-files.")
    if parsed.documents and not files:
        raise InputError("--documents reads each file as one text. Name the files or their folder in --input-files.")
    if parsed.documents and parsed.id_column:
        raise InputError("With --documents, the id is the file's path. Leave out --id-column.")
    if parsed.documents and texts and has_context:
        raise InputError("With --documents, each file is the context. Leave out --context and --context-file.")
    if texts and files and "input_files" in options.flagged and not parsed.documents:
        raise InputError(
            "Texts and --input-files exclude each other. Give a document to ask in --context-file, or add --documents."
        )
    if texts and parsed.id_column:
        raise InputError("--id-column names a column of --input-files. Leave it out.")
    if (parsed.hypothesis_template is not None or parsed.multi_label) and not parsed.candidate_labels:
        raise InputError("--hypothesis-template and --multi-label go with --candidate-labels. Add those.")
    if parsed.resumes and not parsed.output:
        raise InputError("--resume goes on with a file. Name it in --output.")
    if parsed.redact and parsed.one_row_per == "entity":
        raise InputError("--redact hides the entities that --one-row-per entity lists. Keep one.")


def _predict(options: Options, asked: argparse.Namespace) -> None:
    """Opens the output, the model and the input, in that order, so that the cheapest refusal comes first."""
    files = find_files(options.data.input_files) if asked.documents or not asked.texts else []
    if asked.output is None:
        _answer(options, asked, files, None)
        return
    ours = Path(f"{asked.output}.partial").resolve()  # which a resumed job finds if it writes into its input's folder
    files = [file for file in files if file.resolve() != ours] or files
    with PartialOutput(writer_for(asked.output, files), asked.resumes) as output:
        _answer(options, asked, files, output)


def _answer(options: Options, asked: argparse.Namespace, files: list[Path], output: PartialOutput | None) -> None:
    second = asked.text_pair and well_formed(not_a_file_name(asked.text_pair))
    second = read_document(asked.context_file, options.data.encoding) if asked.context_file else second
    candidates, model = _candidates(asked, options.data.encoding), Model(_with_its_prompt(options))
    model.check_ready()
    zero_shot = model.zero_shot(candidates) if candidates else None
    if not zero_shot:
        model.check_prompt("Add --prompt-name query or --prompt-name document, or --prompt '' for neither.")
    reader = model.reader(zero_shot)
    note_idle(
        sorted(
            idle_keys(options.flagged, model.spec.head)
            | (options.flagged & {"answer_threshold"} if zero_shot else set())
        )
    )
    if "positive_label" in options.flagged and not (zero_shot and model.spec.head == CLASSIFIER):
        log.warning("No effect here: --positive-label (for an NLI model's entailment, with --candidate-labels).")
    rows = AnswerRows(asked.one_row_per == "entity", asked.redact, PIECES in reader.fields)
    if (rows.by_entity or rows.redacts) and model.spec.head != TAGGER:
        raise InputError(
            f"{'--redact' if rows.redacts else '--one-row-per entity'} needs a tagger, but this is a model for "
            f"{model.spec.head.purpose}. Leave it out, or choose another --init-from."
        )
    if asked.top and not zero_shot and model.spec.head in (TAGGER, EMBEDDER, REGRESSOR):
        log.warning("No effect here: --top (for classes, labels, answers and masked words).")
    if output and isinstance(output.writer, Vectors):
        if zero_shot:
            raise InputError(f"{asked.output}: such a file holds vectors, and no labels. Choose .csv or .jsonl.")
        if rows.by_piece:
            raise InputError(f"{asked.output}: it has no place for the pieces' ids. Choose .parquet or .jsonl.")
        model.embedding_width()  # This refuses a model that makes no vectors.
    if output and model.spec.head == EMBEDDER and not zero_shot:
        output.writer.width = model.embedding_width()
    if model.session.description["backend"] == "pytorch":
        keep_freed_pages()
    if files or "log_level" in options.given:
        announce(model.session.description, model.spec, trains=False)
    requests = partial(_requests, Requests(reader, model.options, asked.id_column, second), asked, files)
    if output and output.writer.has_limits and files and not asked.documents:
        _check_ahead(requests, rows, output.writer)
    answering = Answering(model, asked.top, zero_shot)
    share = InputShare(files, reader.reading, options.data.max_examples)
    if output:
        OutputJob(output, Blocks(requests()), _settings(model, asked, candidates)).run(answering, rows, share)
    else:  # whoever writes a line to standard input may be waiting for its answer
        blocks = Blocks(requests(), BLOCK_REQUESTS if files or asked.texts else 1)
        print_answers(blocks, answering, rows, share if files and not sys.stdout.isatty() else None)
    if answering.counts.failed.count:
        raise InputError(answering.counts.failures)
    if zero_shot and not (answering.counts.total or files):
        raise InputError("There is no text, as --candidate-labels takes all that follows it. Give the texts before it.")


def _with_its_prompt(options: Options) -> Options:
    """All texts get one prompt, so a flag for queries or for documents also says which kind they are."""
    tuning = options.fine_tuning
    given = [name for name in ("query", "document") if options[f"{name}_prompt"] is not None]
    if len(given) != 1 or tuning.prompt is not None or tuning.prompt_name:
        return options
    return options.with_values(Layer.DEFAULTS, prompt_name=given[0])


def _candidates(asked: argparse.Namespace, encoding: str | None) -> Candidates | None:
    if not (given := asked.candidate_labels):
        return None
    labels: str | list[str] = list(map(well_formed, given)) if len(given) > 1 else well_formed(given[0])
    if len(given) > 1 and (files := [label for label in given if label.lower().endswith(".txt")]):
        raise InputError(f"--candidate-labels takes names or one file, but has {files[0]} beside others. Keep either.")
    if isinstance(labels, str) and labels.lower().endswith(".txt"):
        labels = [line.strip() for line in read_document(user_path(labels), encoding).splitlines() if line.strip()]
    template = asked.hypothesis_template and well_formed(asked.hypothesis_template)
    return Candidates.of(labels, template, asked.multi_label)


def _requests(source: Requests, asked: argparse.Namespace, files: list[Path]) -> Iterator[Request]:
    if asked.documents:
        return source.of_documents(files, asked.texts)
    if asked.texts:
        return source.of_texts(asked.texts)
    if files:  # a folder or a glob may find one file today and two tomorrow, and the columns should not change
        return source.of_files(files, len(files) > 1 or not user_path(source.options.data.input_files[0]).is_file())
    if sys.stdin.isatty():
        print("Type a text on each line, and Ctrl-D to end.", file=sys.stderr)
    return source.of_input()


def _check_ahead(requests: Callable[[], Iterator[Request]], rows: AnswerRows, writer: Writer) -> None:
    """By a silent reading of the input. Any trouble with the input itself is reported when its turn comes."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        ahead = (request for block in Blocks(requests()) for request in block)
        writer.check(Row(rows.cells(request), {}, request.place) for request in ahead)
    finally:
        logging.disable(before)


def _settings(model: Model, asked: argparse.Namespace, candidates: Candidates | None) -> Settings:
    options, device = model.options, model.session.description
    # The options that say how to read the input show in the rows, which are compared themselves.
    fixed = {flag(key): options[key] for key in ("sequence_length", *ANSWER_KEYS)} | {"--dtype": device["dtype"]}
    fixed |= {flag(key): getattr(asked, key) for key in ("top", "one_row_per", "redact", "documents")}
    fixed |= {"choice of candidate labels": digest_of(candidates)} if candidates else {}
    rounding = {flag(key): device.get(key) for key in ("backend", "device", "kernels")}
    rounding |= {"--batch-size": options.update_size, "release of briskbert": __version__}
    if device["backend"] == "pytorch":  # the engine's sums do not depend on its threads
        rounding["--threads"] = device.get("threads")
    return Settings({"model": model.digest} | fixed, rounding)
