"""Which task a data file is for, where no --task says."""

import itertools
import re
from pathlib import Path

from briskbert.base.text import Lines
from briskbert.data.readers.cells import LABEL_NAMES, folded
from briskbert.data.readers.formats import Format, Reading, file_format
from briskbert.data.readers.header import names_columns
from briskbert.data.readers.records import read_records
from briskbert.data.readers.tokenised import file_kind


def likely_task(path: Path, reading: Reading, label_column: str | None = None) -> str:
    """PRETRAINING, SQUAD, or CLASSIFICATION for any other table."""
    kind = file_format(path, reading) if file_kind(path) == "text" else Format.TEXT
    if kind is Format.WORKBOOK:
        return "CLASSIFICATION"
    if kind is Format.WIKIEXTRACTOR or file_kind(path) != "text":
        return "PRETRAINING"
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
    if "paragraphs" in known or "qas" in known or {"question", "context"} <= known:
        return "SQUAD"
    labelled = known & (LABEL_NAMES | {folded(label_column or "label")})
    return "CLASSIFICATION" if labelled or kind is Format.DELIMITED else "PRETRAINING"
