"""Label, tag or embed texts, answer questions or fill masks, as the model allows. Prints a line of JSON for each input.

  briskbert predict --init-from RUN "The capital of France is [MASK]."
  briskbert predict --init-from RUN --question "Who?" --context-file report.txt
  briskbert predict --init-from RUN --input-files rows.csv --output answered.csv

With no text and no file it reads standard input: on each line a text, two texts with a tab between, or a JSON object.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from briskbert.base.errors import InputError
from briskbert.base.files import find_files, to_json, user_path
from briskbert.base.text import well_formed
from briskbert.cli.common import MODEL_KEYS, start
from briskbert.config.flags import Parser, options_from
from briskbert.config.options import Options

log = logging.getLogger(__name__)

_KEYS = (
    *MODEL_KEYS,
    *("input_files", "max_examples", "batch_size", "text_columns", "header", "text_field"),
    *("encoding", "delimiter", "sheet"),
    *("doc_stride", "max_query_length", "max_answer_length", "null_threshold"),
    *("label_threshold", "long_texts", "pooling", "prompt", "prompt_name"),
    *("backend", "device", "dtype", "kernels", "threads"),
)


def main(arguments: Sequence[str]) -> None:
    parser = Parser("predict", __doc__, usage="%(prog)s --init-from MODEL [options] [TEXT ...]")
    parser.add_argument("texts", nargs="*", metavar="TEXT", help="Texts to fill or label.")
    parser.add_argument(
        "--text", "--question", action="append", default=[], help="A text or a question. May be repeated."
    )
    parser.add_argument("--text-pair", "--context", metavar="TEXT", help="The second text of a pair, or the context.")
    parser.add_argument(
        "--top", "--top-k", type=int, metavar="N", help="How many candidates to list. [5 words; 1 otherwise]"
    )
    parser.add_argument("--context-file", type=user_path, metavar="FILE", help="A document to use as the context.")
    parser.add_argument("--id-column", metavar="NAME", help="The column to give as `id`. [id, else the row's number]")
    parser.add_argument(
        "--output",
        "-o",
        type=user_path,
        metavar="FILE",
        help="A new .csv, .tsv, .xlsx, .parquet or .jsonl file for the rows and their answers; .npy for embeddings.",
    )
    parser.add_argument("--task", default=argparse.SUPPRESS, help="The head to use. [the model's own]")
    parser.add_options(_KEYS)
    parsed = parser.parse(arguments)
    options = options_from(parsed, inference=True).with_defaults({"log_level": "WARNING"})
    texts = [*parsed.texts, *parsed.text]
    _check(parsed, options, texts)
    start(options)
    if "log_level" not in options.given:  # how the input was read is always said
        for name in "briskbert.data.readers", __name__:
            logging.getLogger(name).setLevel(logging.INFO)

    from briskbert.base.allocator import keep_freed_pages
    from briskbert.config.checks import note_idle_predicting
    from briskbert.job.predictor import Predictor
    from briskbert.job.requests import Requests, not_a_file_name, read_document
    from briskbert.report.answers import VECTORS, check_output, write_answers, write_vectors

    if parsed.output:
        check_output(parsed.output)
    files = [] if texts else find_files(options.data.input_files)
    second = parsed.text_pair and well_formed(not_a_file_name(parsed.text_pair))
    second = read_document(parsed.context_file, options.data.encoding) if parsed.context_file else second
    predictor = Predictor(options)
    predictor.check_ready()
    note_idle_predicting(options, predictor.task.scopes)
    as_vectors = parsed.output is not None and parsed.output.suffix.lower() == VECTORS
    width = predictor.embedding_width() if as_vectors else 0
    if predictor.session.description["backend"] == "pytorch":
        keep_freed_pages()
    source = Requests(predictor.task, predictor.options, parsed.id_column, second)
    if not (texts or files) and sys.stdin.isatty():
        print("Type a text on each line, and Ctrl-D to end.", file=sys.stderr)
    requests = source.of_texts(texts) if texts else source.of_files(files) if files else source.of_input()
    waits = not (texts or files or parsed.output)  # whoever writes a line waits for its answer
    answered = predictor.stream(requests, parsed.top, 1 if waits else 256)
    if parsed.output:
        rows = write_vectors(parsed.output, answered, width) if as_vectors else write_answers(parsed.output, answered)
        log.info(f"Wrote {rows:,} rows to {parsed.output}.")
    else:
        for request, answer in answered:
            print(to_json({"id": request.id} | answer), flush=True)


def _check(parsed: argparse.Namespace, options: Options, texts: list[str]) -> None:
    if parsed.top is not None and parsed.top < 1:
        raise InputError(f"--top: must be at least 1, not {parsed.top}.")
    if parsed.text_pair is not None and parsed.context_file:
        raise InputError("--context and --context-file exclude each other. Keep one.")
    if parsed.text_pair is not None and not (texts or options.data.input_files):
        raise InputError("--context and --text-pair go with a first text. Add --question, --text or --input-files.")
    if texts and options.data.input_files and "input_files" in options.flagged:
        raise InputError("Texts and --input-files exclude each other. Give a document to ask in --context-file.")
    if texts and parsed.id_column:
        raise InputError("--id-column names a column of --input-files. Leave it out.")
