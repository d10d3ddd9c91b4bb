"""Which columns of a table hold the texts, the label and the id."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from briskbert.base.errors import InputError, some_of
from briskbert.data.readers.table import Table, folded

_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("texta", "textb"),
    ("text1", "text2"),
    ("text", "textpair"),
    ("1string", "2string"),
)
_TEXTS = ("text", "sentence", "review", "reviewtext", "content", "comment", "body", "message", "tweet", "document")
_SURE_LABELS = ("label", "labels", "goldlabel")
_LIKELY_LABELS = (
    *("class", "category", "target", "sentiment", "intent", "topic", "tag", "y"),
    *("score", "rating", "stars", "quality", "isduplicate"),
)
_IDS = ("id", "idx", "index", "uid", "guid", "exampleid")
LABEL_NAMES = frozenset({*_SURE_LABELS, *_LIKELY_LABELS})
KNOWN_NAMES = frozenset({*(name for pair in _PAIRS for name in pair), *_TEXTS, *LABEL_NAMES, *_IDS})


@dataclass(frozen=True)
class Wanted:
    """Column names that are `required` by a flag, or else only preferred: a training file's, a model's or GLUE's."""

    names: Sequence[str] = ()
    required: bool = False

    def find(self, table: Table, flag: str) -> list[int]:
        if self.required:
            return [table.require(name, flag) for name in self.names]
        found = [
            column
            for name in self.names
            if name in table.columns or not name.isdecimal()
            if (column := table.find(name)) is not None
        ]
        return found if len(found) == len(self.names) else []


@dataclass(frozen=True)
class Columns:
    texts: list[int]
    label: int | None
    id: int | None


def known_text_names(names: Sequence[str]) -> list[str]:
    """Those of `names` that plainly hold the text, or none."""
    by_fold = {folded(name): name for name in names}
    pair = next((pair for pair in _PAIRS if set(pair) <= set(by_fold)), ())
    singles = ["text"] if "text" in by_fold else [name for name in _TEXTS if name in by_fold]
    return [by_fold[name] for name in pair or (singles if len(singles) == 1 else [])]


def choose_columns(table: Table, texts: Wanted, label: Wanted, needs_label: bool) -> Columns:
    def named(names: Sequence[str]) -> list[int]:
        return [column for column, name in enumerate(table.columns) if folded(name) in names]

    labels = label.find(table, "--label-column") or named(_SURE_LABELS) or named(_LIKELY_LABELS)
    chosen = texts.find(table, "--text-columns") or [
        table.columns.index(name) for name in known_text_names(table.columns)
    ]
    others = [
        column
        for column in range(len(table.columns))
        if column not in labels + named(_IDS) and any(table.cells(column))
    ]
    chosen = chosen or _wordy(table, others)
    if not 1 <= len(chosen) <= 2:
        raise _unclear(table, "text", "--text-columns")
    if label.required and labels[0] in chosen:
        raise InputError(
            f"{table.path}: {table.columns[labels[0]]!r} cannot be both the text and the label. Name another."
        )
    labels = [column for column in labels if column not in chosen]
    if not labels and needs_label:
        labels = [column for column in others if column not in chosen and not _counts_rows(table.cells(column))]
    if needs_label and len(labels) != 1:
        raise _unclear(table, "label", "--label-column")
    ids = [column for column in named(_IDS) if len(set(table.cells(column)) - {""}) == len(table.rows)]
    return Columns(chosen, labels[0] if len(labels) == 1 else None, ids[0] if ids else None)


def _wordy(table: Table, columns: list[int]) -> list[int]:
    """The columns that read as text: mostly distinct, and several words or a run of non-Latin letters long."""

    def is_text(cells: list[str]) -> bool:
        words = statistics.fmean(
            len(cell.split()) if cell.isascii() else max(len(cell.split()), len(cell) / 4) for cell in cells
        )
        return words >= 2 and (words >= 4 or len(set(cells)) > len(cells) / 2)

    return columns if len(columns) == 1 else [column for column in columns if is_text(table.cells(column)[:1000])]


def _counts_rows(cells: list[str]) -> bool:
    return len(cells) > 2 and any(cells == [str(row + first) for row in range(len(cells))] for first in (0, 1))


def _unclear(table: Table, what: str, flag: str) -> InputError:
    return InputError(
        f"{table.path}: the {what} column is not plain among {some_of(table.columns, 12)}. Name it in {flag}."
    )
