"""Which task a data file is for, where no --task says."""

import itertools
import re
from pathlib import Path

from briskbert.base.text import Lines
from briskbert.data.readers.cells import LABEL_NAMES, folded
from briskbert.data.readers.conll import WORD_NAMES
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.data.readers.header import names_columns
from briskbert.data.readers.records import read_records
from briskbert.data.readers.tagged_files import looks_like_conll
from briskbert.data.readers.tokenised import file_kind
from briskbert.tasks.classification.label_sets import LIST_NAMES
from briskbert.tasks.embedding.rows import ANCHOR_NAMES


def likely_task(path: Path, reading: Reading, label_column: str | None = None) -> str:
    """By its layout and its columns' names. CLASSIFICATION stands for any other table."""
    kind = file_format(path, reading) if file_kind(path) == "text" else Format.TEXT
    if kind is Format.WORKBOOK:
        return "CLASSIFICATION"
    if kind is Format.WIKIEXTRACTOR or file_kind(path) != "text":
        return "PRETRAINING"
    if looks_like_conll(path, reading):
        return "TAGGING"
    lines: list[str] = []
    if kind is Format.PARQUET:
        names = [name for _, record in itertools.islice(read_records(path, kind, reading), 1) for name in record]
    else:
        lines = list(itertools.islice(Lines(path, 2**12, True, reading.encoding), 200))
        is_json = kind in (Format.JSON, Format.JSON_LINES)
        names = (
            re.findall(r'"([^"]+)"\s*[:,\]]', "".join(lines)) if is_json else re.split("[\t,;|]", "".join(lines[:1]))
        )
        if kind is Format.TEXT and not (len(names) > 1 and names_columns(names, reading)):
            return "PRETRAINING"
    known = set(map(folded, names))
    has_tags = _has_tags(known, "".join(lines))  # whose words, such as "question", may be among the names
    if "paragraphs" in known or "qas" in known or ({"question", "context"} <= known and not has_tags):
        return "SQUAD"
    if has_tags:
        return "TAGGING"
    if known & set(ANCHOR_NAMES) and known & {"positive", "pos", "passage", "document"} and not known & LABEL_NAMES:
        return "EMBEDDING"
    labelled = known & (LABEL_NAMES | {*LIST_NAMES, folded(label_column or "label")})
    has_switches = "text" not in known and re.search(r'"\s*:\s*(true|false|[01])\s*[,}]', "".join(lines))
    return "CLASSIFICATION" if labelled or has_switches or kind is Format.DELIMITED else "PRETRAINING"


def _has_tags(names: set[str], start: str) -> bool:
    """By the names of its fields, or by a list of spans near the start of the file."""
    if names & {"nertags", "spans"} or {"annotations", "result"} <= names:
        return True
    has_words = (
        bool(names & set(WORD_NAMES) and names & {"ner", "tags", "tag", "labels", "upos"}) and "text" not in names
    )
    return has_words or re.search(r'"(labels?|entities)"\s*:\s*\[\s*[\[{]', start) is not None
