"""Fill a mask, answer a question or label text, as the model's head allows. Prints a line of JSON for each input.

  briskbert predict --init-from RUN "The capital of France is [MASK]."
  briskbert predict --init-from RUN --question "Who?" --context "It was Ada."
  briskbert predict --init-from RUN --input-files rows.csv

With no text and no file it reads standard input: on each line a text, two texts with a tab between, or a JSON object.
"""

import argparse
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from briskbert.base.errors import InputError
from briskbert.base.files import find_files, to_json
from briskbert.base.text import Lines, parse_json, plain_suffix, well_formed
from briskbert.cli.common import MODEL_KEYS, start
from briskbert.config.flags import Parser, options_from

if TYPE_CHECKING:
    from briskbert.job.predictor import Predictor
    from briskbert.tasks.task import Request

_KEYS = (
    *MODEL_KEYS,
    *("task", "input_files", "max_examples", "batch_size", "text_columns", "header", "text_field"),
    *("doc_stride", "max_query_length", "max_answer_length", "null_threshold"),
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
    parser.add_options(_KEYS)
    parsed = parser.parse(arguments)
    options = options_from(parsed, inference=True).with_defaults({"log_level": "WARNING"})
    if parsed.top is not None and parsed.top < 1:
        raise InputError(f"--top: must be at least 1, not {parsed.top}.")
    if parsed.text_pair is not None and not (parsed.texts or parsed.text):
        raise InputError("--context and --text-pair go with a first text. Add --question or --text.")
    if options.data.input_files and "input_files" in options.flagged and (parsed.texts or parsed.text):
        raise InputError("Texts and --input-files exclude each other. Keep one.")
    start(options)

    from briskbert.job.predictor import Predictor

    predictor = Predictor(options)
    requests = _requests(parsed, predictor)
    from_input = not (
        parsed.texts or parsed.text or options.data.input_files
    )  # whoever writes a line waits for its answer
    while block := list(itertools.islice(requests, 1 if from_input else 256)):
        for request, answer in zip(block, predictor.answer(block, parsed.top), strict=True):
            print(to_json({"id": request.id} | answer), flush=True)


def _requests(parsed: argparse.Namespace, predictor: "Predictor") -> Iterator["Request"]:
    from briskbert.tasks.task import Request

    if texts := [*parsed.texts, *parsed.text]:
        second = [] if parsed.text_pair is None else [parsed.text_pair]
        return (Request(str(row), tuple(map(well_formed, [text, *second]))) for row, text in enumerate(texts))
    files = find_files(predictor.options.data.input_files)
    if not files:
        if sys.stdin.isatty():
            print("Type a text on each line, and Ctrl-D to end.", file=sys.stderr)
        return _from_lines((well_formed(line) for line in sys.stdin), "standard input", predictor)
    if all(plain_suffix(file) == ".txt" for file in files) and "text_columns" not in predictor.options.given:
        return _from_lines(itertools.chain.from_iterable(map(Lines, files)), str(files[0]), predictor)
    return predictor.task.read_requests(files)


def _from_lines(lines: Iterable[str], source: str, predictor: "Predictor") -> Iterator["Request"]:
    from briskbert.tasks.task import Request

    for row, line in enumerate(lines):
        line = line.removeprefix("\ufeff").strip()
        if line.startswith('{"'):
            record = parse_json(line, source, row + 1)
            fields = predictor.task.request_fields(record)
            if not all(isinstance(record.get(field), str) for field in fields):
                raise InputError(
                    f"{source}, line {row + 1}: expected text in {' and '.join(fields)}. Add those fields."
                )
            yield Request(str(record.get("id", row)), tuple(well_formed(record[field]) for field in fields))
        elif line:
            yield Request(str(row), tuple(line.split("\t", 1)))
