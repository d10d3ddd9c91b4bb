"""Answer over HTTP, in the protocols of OpenAI, Cohere and Hugging Face. A browser gets a page to try the models on.

  briskbert serve --init-from RUN sentence-transformers/all-MiniLM-L6-v2
  curl localhost:8080/v1/embeddings -d '{"input": "The soup was excellent."}'

It listens on this machine alone, unless it is given a --host and a key.
"""

import argparse
import dataclasses
import gc
import logging
import os
import re
from collections.abc import Sequence
from functools import partial

from briskbert.backends.announce import announce
from briskbert.base.errors import InputError
from briskbert.base.process import keep_freed_pages
from briskbert.cli.common import DEVICE_HELP, DEVICE_KEYS, MODEL_KEYS, start
from briskbert.config.checks import note_idle
from briskbert.config.flags import Parser, options_from
from briskbert.config.options import Options
from briskbert.serve.model import Model
from briskbert.serve.processors import ANSWER_KEYS, PROCESSORS
from briskbert.server import listener
from briskbert.server.access import Access, host_of, is_loopback
from briskbert.server.app import App
from briskbert.server.limits import Limits
from briskbert.server.models import Models, Served, named_sources
from briskbert.server.scheduler import Scheduler
from briskbert.spec.heads import CLASSIFIER

log = logging.getLogger("briskbert.server")

KEY_VARIABLE = "BRISKBERT_API_KEY"
_KEYS = {*MODEL_KEYS, *ANSWER_KEYS, *DEVICE_KEYS, "positive_label", "text_columns"} - {"init_from"}
_LIMITS = {
    "max_body_bytes": "The most bytes in a request.",
    "max_texts": "The most texts in a request.",
    "max_text_characters": "The most characters in a text.",
    "max_requests": "The most requests that are open at once.",
    "max_queue": "The most texts that wait.",
}


def main(arguments: Sequence[str]) -> None:
    parsed = _parser().parse(arguments)
    options = options_from(parsed, inference=True)
    start(options)
    entries = parsed.models or list(filter(None, [options.start_name]))
    if not entries:
        raise InputError("No model is named. Give --init-from one or more run folders, checkpoints or hub names.")
    sources = named_sources(entries)
    with listener.bound_socket(parsed.host, parsed.port) as bound:
        access = _access(parsed, is_loopback(bound.getsockname()[0]))
        models = _open_models(parsed, sources)
        limits = Limits(**{key: getattr(parsed, key) for key in _LIMITS})
        app = App(models, Scheduler(models.all, parsed.max_batch_tokens), limits, access)
        url = listener.listen(bound)
        _log_no_texts()
        gc.freeze()  # A full collection would otherwise go over all that was imported, in the middle of some request.
        listener.run(app, bound, lambda: log.info(f"Serving {', '.join(sources)} at {url}"))
    log.info("Stopped.")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**16:
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 65535, not {text!r}")
    return int(text)


def _parser() -> Parser:
    parser = Parser("serve", __doc__, usage="%(prog)s --init-from MODEL [MODEL ...] [options]")
    add, add_list = parser.add_argument, partial(parser.add_argument, nargs="+", action="extend", default=[])
    models = "Run folders, checkpoints or hub names. NAME=MODEL gives one another name."
    add_list("--init-from", dest="models", metavar="MODEL", help=models)
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen. [127.0.0.1]")
    add("--port", type=_port, default=8080, metavar="N", help="0 takes a free one. [8080]")
    add("--api-key", metavar="KEY", help=f"What clients must send. [the variable {KEY_VARIABLE}]")
    add("--no-api-key", action="store_true", help="Let anyone ask, also from other machines.")
    add_list("--allow-host", metavar="NAME", help="Further names by which clients reach this server.")
    add_list("--allow-origin", metavar="URL", help="Other sites whose pages may ask.")
    for field in dataclasses.fields(Limits):
        meaning = f"{_LIMITS[field.name]} [{field.default}]"
        add(f"--{field.name.replace('_', '-')}", type=_positive, default=field.default, metavar="N", help=meaning)
    add("--max-batch-tokens", type=_positive, metavar="N", help="The most tokens in the model at once. [by the device]")
    add("--task", default=argparse.SUPPRESS, metavar="NAME", help="The head to use. [each model's own]")
    parser.add_options(_KEYS)
    parser.shorten_help(DEVICE_HELP)
    return parser


def _access(parsed: argparse.Namespace, is_local: bool) -> Access:
    key = os.environ.get(KEY_VARIABLE) if parsed.api_key is None else parsed.api_key
    if key is not None and not re.fullmatch(r"[!-~]+", key := key.strip()):
        raise InputError(
            f"The key in {KEY_VARIABLE if parsed.api_key is None else '--api-key'} is empty, or has a space or a "
            "character outside ASCII. Make one with `openssl rand -hex 24`."
        )
    if key and parsed.no_api_key:
        raise InputError(f"--no-api-key contradicts the key in --api-key or {KEY_VARIABLE}. Keep one.")
    if not (is_local or key or parsed.no_api_key):
        raise InputError(
            f"On --host {parsed.host}, other machines can reach the server. Set a key in {KEY_VARIABLE} or --api-key, "
            "or add --no-api-key to let anyone ask."
        )
    origins = frozenset(origin.lower().rstrip("/") for origin in parsed.allow_origin)
    if wrong := [
        origin for origin in origins if not re.fullmatch(r"\*|[a-z-]+://[!-.0-~]+", origin) or "*" in origin[1:]
    ]:
        raise InputError(f"--allow-origin {wrong[0]}: give a scheme and a host alone, such as https://example.com.")
    if wrong := [name for name in parsed.allow_host if not re.fullmatch(r"[\w.:\[\]-]+", name)]:
        raise InputError(f"--allow-host {wrong[0]}: give a whole name alone, such as models.example.com.")
    hosts = frozenset(map(host_of, parsed.allow_host))
    checked = hosts | {parsed.host.lower()} if is_local or hosts else None
    return Access(key.encode() if key else None, checked, origins)


def _open_models(parsed: argparse.Namespace, sources: dict[str, str]) -> Models:
    served = []
    for name, source in sources.items():
        options: Options = options_from(parsed, inference=True, init_from=source)
        served.append(Served(name, source, Model(options)))
        served[-1].warm_up()
        log.info(f"{name} is a model for {served[-1].purpose}.")
        announce(served[-1].model.session.description, served[-1].model.spec, trains=False)
    used = {key for each in served for key in PROCESSORS[each.head][1]}
    used |= {"positive_label" for each in served if each.head == CLASSIFIER}
    note_idle(sorted(options.flagged & {*ANSWER_KEYS, "positive_label"} - used))
    device = served[0].model.session.description
    if device["backend"] == "pytorch":
        keep_freed_pages()
    if device["device"] == "cpu":  # The model needs the cores, and the workers already tokenise side by side.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return Models(served)


def _log_no_texts() -> None:
    """From here on only the server's own lines are logged, as a reader's warnings quote what it reads."""
    everything = logging.getLogger("briskbert")
    log.setLevel(everything.level)
    everything.setLevel(logging.CRITICAL + 1)
