"""Which task a data file is for, where no --task says. Pretraining is the default, so labels in it are a question."""

import itertools
import logging
import re
from pathlib import Path

from briskbert.base.errors import InputError, some_of
from briskbert.base.text import Lines
from briskbert.checkpoint.checkpoint import Checkpoint
from briskbert.config.options import Options
from briskbert.data.corpus import file_kind
from briskbert.data.pairs.columns import find_columns
from briskbert.data.pairs.layouts import has_pairs, unnested
from briskbert.data.pairs.names import says_match
from briskbert.data.readers.cells import LABEL_NAMES, LIST_NAMES, folded, switch
from briskbert.data.readers.columns import Wanted
from briskbert.data.readers.exports import annotated
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.data.readers.header import names_columns
from briskbert.data.readers.layouts import Kind, kinds_of, question, stem
from briskbert.data.readers.table import Table, first_rows
from briskbert.data.retrieval.beir import data_files, is_qrels
from briskbert.data.tagging.layouts import is_tagged
from briskbert.serve.load import data_spec
from briskbert.serve.options import own_task
from briskbert.spec.heads import EMBEDDER

log = logging.getLogger(__name__)

_GRIDS = (Format.DELIMITED, Format.WORKBOOK)
_TARGET_NAMES = (
    *LABEL_NAMES,
    *LIST_NAMES,
    *("ner_tags", "spans", "entities", "answers", "qas", "paragraphs", "positive", "pos", "negative", "neg"),
)


def likely_task(path: Path, reading: Reading, label_column: str | None = None) -> str:
    """By its layout. CLASSIFICATION stands for any other table."""
    if is_qrels(path):
        return "EMBEDDING"
    if file_kind(path) != "text" or (kind := file_format(path, reading)) is Format.WIKIEXTRACTOR:
        return "PRETRAINING"
    tagged = kind is not Format.FASTTEXT and is_tagged(path, reading)
    if kind is Format.TEXT and (tagged or not _is_a_table(path, reading)):
        return "TAGGING" if tagged else "PRETRAINING"
    try:
        table = annotated(first_rows(path, reading))
    except InputError:  # the task's own reader will say what is wrong
        return "TAGGING" if tagged else "CLASSIFICATION"
    names = set(map(folded, table.names))
    if names & {"paragraphs", "qas"} or ("question" in names and ("context" in names or (tagged and table.tool))):
        return "SQUAD"
    if tagged:
        return "TAGGING"
    if has_pairs(table) or {"corpus", "relevantdocs"} <= names:
        return "EMBEDDING"
    return "CLASSIFICATION" if kind in _GRIDS or _label_columns(table, label_column) else "PRETRAINING"


def _is_a_table(path: Path, reading: Reading) -> bool:
    """Of a file whose name does not say so: it has a header, or as many tabs inside each of its first lines."""
    lines = list(itertools.islice(filter(None, map(str.strip, Lines(path, 2**12, True, reading.encoding))), 20))
    names, tabs = re.split("[\t,;|]", "".join(lines[:1])), {line.count("\t") for line in lines}
    return (len(names) > 1 and names_columns(names, reading)) or (len(tabs) == 1 and 0 not in tabs and len(lines) > 2)


def label_columns_in(path: Path, reading: Reading, label_column: str | None = None) -> list[str]:
    """The columns that hold labels, tags or a text's partners. A corpus has none."""
    if file_kind(path) != "text" or (kind := file_format(path, reading)) is Format.WIKIEXTRACTOR:
        return []
    if kind is not Format.TEXT:
        return _label_columns(annotated(first_rows(path, reading)), label_column)
    try:
        return _label_columns(first_rows(path, reading), label_column) if _is_a_table(path, reading) else []
    except InputError:  # so it is plain text after all
        return []


def _label_columns(table: Table, label_column: str | None) -> list[str]:
    kinds = kinds_of(table)
    stems = set(map(stem, [*_TARGET_NAMES, label_column or "label"]))
    found = [
        at
        for at, kind in enumerate(kinds)
        if at in table.answers or (kind is not Kind.EMPTY and stem(table.names[at]) in stems)
    ]
    # Without such a name, any column may be one that a classifier would take. The records of a published corpus often
    # have several fields of numbers and categories, so there it must be the only one, or hold a yes or a no.
    others = [at for at, kind in enumerate(kinds) if kind in (Kind.SWITCHES, Kind.CATEGORIES, Kind.NUMBERS, Kind.LISTS)]
    varied = [at for at in others if len(table.evidence[at].counts) > 1]
    if table.kind not in _GRIDS:
        varied = [at for at in varied if table.evidence[at].repeats and (others == [at] or kinds[at] is Kind.SWITCHES)]
    return [table.columns[at] for at in found or (varied if {Kind.PROSE, Kind.WORDS} & set(kinds) else [])]


_FILES_SEEN = 10
_CONTENTS = {"TAGGING": "tags", "SQUAD": "questions and answers", "EMBEDDING": "pairs of texts"}


def check_pretraining_is_meant(options: Options, checkpoint: Checkpoint | None) -> None:
    if not options.trains or options.run.task != "PRETRAINING":
        return
    asks = not ("task" in options.given or options.random_data or options.is_2020)
    if asks and "text_field" not in options.given:  # which only a corpus has
        for file in data_files(options.data.input_files)[:_FILES_SEEN]:
            _refuse_labels(file, options)
    if checkpoint and checkpoint.head.task != "PRETRAINING":
        fact = f"it is tuned for {checkpoint.head.purpose}, which training on masked words would undo"
        if asks:
            readings = {
                "and data of that task to train it further": f"--task {checkpoint.head.task.lower()}",
                "to train on masked words all the same": "--task pretraining",
            }
            raise question(checkpoint.source, f"{fact}, and no --task is given", readings)
        log.warning(f"{checkpoint.source} is tuned for {checkpoint.head.purpose}. Pretraining leaves that behind.")


def _refuse_labels(file: Path, options: Options) -> None:
    reading, named = data_spec(options).reading, options.fine_tuning.label_column
    task = likely_task(file, reading, named)
    if task in _CONTENTS:
        contents, flag = _CONTENTS[task], f"--task {task.lower()}"
    elif columns := label_columns_in(file, reading, named):
        contents = f"labels in {some_of(list(map(repr, columns)))}"
        flag = "--task classification, regression, multi_label or embedding"
    else:
        return
    readings = {"to learn them": flag, "to learn only the text, by masked words": "--task pretraining"}
    raise question(file, f"it has {contents}, and no --task is given", readings)


def is_given_reranking(options: Options, checkpoint: Checkpoint) -> bool:
    """Whether a model that may be a reranker gets the data of embeddings, or pairs with a yes or a no."""
    scored = () if options.trains else options.for_validation().data.validation_files
    asks = checkpoint.may_rerank and not options.random_data
    if not (files := data_files(scored or options.data.input_files) if asks else []):
        return False
    tuning, reading = options.fine_tuning, data_spec(options).reading
    if (task := likely_task(files[0], reading, tuning.label_column)) != "CLASSIFICATION":
        return task == "EMBEDDING"
    try:
        table = unnested(annotated(first_rows(files[0], reading)))
        label = Wanted([tuning.label_column] if tuning.label_column else [])
        verdict = find_columns(table, Wanted(tuning.text_columns), label, all_match=False, asks=False).verdict
    except InputError:  # The model's usual task will say what is wrong.
        return False
    cells = () if verdict is None else table.evidence[verdict].counts
    return bool(cells) and all(switch(cell) is not None or says_match(cell) is not None for cell in cells)


def goes_on_with_its_task(options: Options, checkpoint: Checkpoint) -> bool:
    """Whether a fine-tuned model is given data of its task, and not a corpus."""
    has_none = options.random_data or own_task(checkpoint) == "PRETRAINING"
    files = [] if has_none else data_files(options.data.input_files)
    label = options.fine_tuning.label_column or checkpoint.stored_options.get("label_column")
    task = likely_task(files[0], data_spec(options).reading, label) if files else "PRETRAINING"
    if task == "PRETRAINING" or (checkpoint.head == EMBEDDER and task != "EMBEDDING"):
        return False
    checkpoint.refuse_other_head()
    return True
