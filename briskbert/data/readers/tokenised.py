"""Which of a corpus's files hold text, and which hold token ids already."""

from pathlib import Path

from briskbert.base.errors import InputError
from briskbert.base.text import COMPRESSED_SUFFIXES, read_head
from briskbert.data.readers.popart_rows import looks_like_rows
from briskbert.data.readers.tfrecord import looks_like_tfrecord


def file_kind(path: Path) -> str:
    """`text`, `rows`, `tfrecord`, or `index` for the offsets that Graphcore keeps beside a TFRecord."""
    head = read_head(path)
    if path.suffix == ".index" and path.with_suffix(".tfrecord").exists():
        return "index"
    kind = "tfrecord" if looks_like_tfrecord(head) else "rows" if looks_like_rows(head) else "text"
    if kind != "text" and path.suffix.lower() in COMPRESSED_SUFFIXES:
        raise InputError(
            f"{path}: tokenised rows are read in any order, so they cannot stay compressed. Decompress it."
        )
    return kind
