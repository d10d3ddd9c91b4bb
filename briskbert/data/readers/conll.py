"""A word on each row: CoNLL's columns, CoNLL-U, and the same saved from a spreadsheet."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from briskbert.base import limits
from briskbert.base.errors import InputError, some_of
from briskbert.base.text import whole_lines
from briskbert.data.readers.cells import Row, folded
from briskbert.data.readers.formats import Reading
from briskbert.data.readers.tagged import Tagged

log = logging.getLogger(__name__)

SUFFIXES = (".conll", ".conllu", ".conll2003", ".iob", ".iob2", ".bio", ".bioes", ".bmes")
WORD_NAMES = ("tokens", "words", "token", "word", "form")
TAG_NAMES = ("nertags", "nertag", "ner", "tags", "tag", "labels", "label", "entity", "upos", "postags", "pos")
ENTITY_TAG = re.compile(r"([BIESLU])[-_](\S.*)", re.IGNORECASE)  # its place, and its type
_SENTENCE_NAMES = ("sentence", "sentenceid", "sentid", "sentenceidx", "sentencenumber", "sentenceno", "sent")
_UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_MOST_TITLE_ROWS = 5


@dataclass(frozen=True)
class Columns:
    """As the user names them."""

    word: str | None = None
    tag: str | None = None


def rows_of_text(path: Path, reading: Reading) -> list[Row]:
    """Cut at tabs if most lines have one, as a word may then hold a space. Quotes are words here."""
    lines = [line.rstrip("\n") for line in whole_lines(path, encoding=reading.encoding)]
    filled = [line for line in lines if line.strip() and not line.startswith("#")]
    delimiter = reading.delimiter or ("\t" if 2 * sum("\t" in line.strip() for line in filled) > len(filled) else None)
    cut = re.compile(re.escape(delimiter) if delimiter else "[ \t]+").split
    rows = [[cell.strip(" ") for cell in cut(line.strip(" "), limits.COLUMNS)] for line in lines]
    return list(enumerate(rows, start=1))


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((at + 1 for at, cell in enumerate(cells) if cell), default=0)]


def _header(rows: Sequence[Row], columns: Columns, stated: bool | None) -> int | None:
    """Its index, if one of the first rows names a column of words and another column."""
    filled = list(itertools.islice((at for at, (_, cells) in enumerate(rows) if cells), _MOST_TITLE_ROWS + 1))
    words, tags = {*WORD_NAMES, "text", folded(columns.word or "word")}, {*TAG_NAMES, folded(columns.tag or "tag")}
    for at in filled if stated is not False else ():
        names = {folded(cell) for cell in rows[at][1] if not cell.isdecimal()}
        if names & words and names & tags:
            return at
    return filled[0] if stated and filled else None


def _without_comments(rows: list[Row]) -> list[Row]:
    """A word may begin with # too. Its row looks like the others: it has their width, and ends in a known tag."""
    plain = [cells for _, cells in rows if cells and not cells[0].startswith("#")]
    widths, last_cells = {len(cells) for cells in plain}, {cells[-1] for cells in plain}
    kept: list[Row] = []
    for number, cells in rows:
        is_word = cells and len(cells) in widths and (cells[-1] in last_cells or ENTITY_TAG.fullmatch(cells[-1]))
        if cells and cells[0].startswith("-DOCSTART-"):
            kept.append((number, []))
        elif not cells or not cells[0].startswith("#") or is_word or (kept and kept[-1][1]):
            kept.append((number, cells))
    return kept


def _find(names: Sequence[str], wanted: str, width: int, path: Path, flag: str) -> int:
    if folded(wanted) in names and not wanted.isdecimal():
        return names.index(folded(wanted))
    if wanted.isdecimal() and 1 <= int(wanted) <= width:
        return int(wanted) - 1
    known = f", or one of {some_of(names, 12)}" if names else ""
    raise InputError(f"{path}: there is no column {wanted!r}. Give {flag} a number from 1 to {width}{known}.")


def _named(names: Sequence[str], known: Sequence[str]) -> int | None:
    return next((names.index(name) for name in known if name in names), None)


def _columns(
    rows: Sequence[list[str]], names: Sequence[str], width: int, columns: Columns, path: Path
) -> tuple[int, int | None]:
    """Those of the words and of the tags."""
    word, tag = _named(names, (*WORD_NAMES, "text")), _named(names, TAG_NAMES)
    if columns.word:
        word = _find(names, columns.word, width, path, "--text-columns")
    elif word is None:
        word = int(width > 2 and all(cells[0].isdecimal() for cells in rows))  # after a word's number
    if columns.tag:
        return word, _find(names, columns.tag, width, path, "--label-column")
    if tag is not None or word == width - 1:
        return word, tag
    whole = [cells for cells in rows if len(cells) == width]
    tagged = [at for at in range(word + 1, width) if any(ENTITY_TAG.fullmatch(cells[at]) for cells in whole)]
    if len(tagged) > 1:
        log.warning(f"{path}: the columns {some_of([at + 1 for at in tagged])} have entities. --label-column chooses.")
    return word, tagged[-1] if tagged else width - 1


def read_sentences(path: Path, rows: list[Row], unit: str, columns: Columns, header: bool | None) -> list[Tagged]:
    """A sentence ends where a column of sentence numbers changes or, without one, at an empty row."""
    rows, names = [(number, _trimmed(cells)) for number, cells in rows], list[str]()
    if (at := _header(rows, columns, header)) is not None:
        names, rows = list(map(folded, rows[at][1])), [row for row in rows[at + 1 :] if row[1] != rows[at][1]]
    rows = _without_comments(rows)
    filled = [cells for _, cells in rows if cells]
    if not filled:
        raise InputError(f"{path}: it has no words. Give a word and its tag on each line.")
    width = len(names) or Counter(map(len, filled)).most_common(1)[0][0]
    if not names and width == len(_UNIVERSAL) and all(cells[0][:1].isdecimal() for cells in filled):
        # A contraction such as 3-4 repeats its words, and a node such as 8.1 is not in the text.
        names, rows = list(_UNIVERSAL), [row for row in rows if not row[1] or row[1][0].isdecimal()]
    word, tag = _columns(filled, names, width, columns, path)
    group = _named(names, _SENTENCE_NAMES)
    sentences: list[list[Row]] = [[]]
    current = ""
    for number, cells in rows:
        is_short = len(cells) <= max(word, tag or 0) or not cells[word] or (tag is not None and not cells[tag])
        if cells and (is_short or (len(cells) != width and not names) or len(cells) > width):
            raise InputError(
                f"{path}, {unit} {number}: {' '.join(cells)[:60]!r} has {sum(map(bool, cells))} cells, "
                f"where the other rows have {width}. Give each word its tag, or remove the row."
            )
        name = cells[group] if group is not None and group < len(cells) and cells[group] else current
        if name != current or (not cells and group is None):
            sentences.append([])
        sentences[-1] += [(number, cells)] if cells else []
        current = name
    shown = f"the words in column {word + 1} and " + ("no tags" if tag is None else f"the tags in column {tag + 1}")
    log.info(f"{path}: {sum(map(bool, sentences)):,} sentences, with {shown}.")
    return [_sentence(sentence, word, tag, f"{path}, {unit}") for sentence in sentences if sentence]


def _sentence(rows: list[Row], word: int, tag: int | None, source: str) -> Tagged:
    words, numbers = tuple(cells[word] for _, cells in rows), tuple(number for number, _ in rows)
    tags = None if tag is None else tuple(cells[tag] for _, cells in rows)
    limits.check_text(text := " ".join(words), f"{source} {numbers[0]}")
    return Tagged(text, source, numbers[0], words, tags, numbers)
