"""What a cell or a column looks like, the lists that a cell may hold, and the column names that briskbert knows."""

import ast
import csv
import itertools
import json
import math
import re
import reprlib
import statistics
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from briskbert.base.text import well_formed

Row = tuple[int, list[str]]  # the line on which it starts, and its cells

PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("texta", "textb"),
    ("text1", "text2"),
    ("text", "textpair"),
    ("1string", "2string"),
)
SURE_TEXT_NAMES = frozenset(
    {"text", "sentence", "review", "reviewtext", "content", "comment", "body", "message", "tweet", "document"}
)
TEXT_NAMES = SURE_TEXT_NAMES.union(
    *PAIR_NAMES, {"feedback", "query", "utterance", "description", "context", "passage", "abstract", "headline"}
)
SURE_LABEL_NAMES = frozenset({"label", "labels", "goldlabel"})
LABEL_NAMES = SURE_LABEL_NAMES | {
    *("class", "category", "target", "sentiment", "intent", "topic", "tag", "y"),
    *("score", "rating", "stars", "quality", "isduplicate"),
}
LIST_NAMES = ("labels", "tags", "categories", "topics", "classes", "genres", "emotions", "intents", "targets", "cats")
ID_NAMES = frozenset({"id", "idx", "index", "uid", "guid", "exampleid"})
METADATA_NAMES = frozenset(  # of columns that say where a row is from
    {
        *("url", "link", "permalink", "file", "filename", "path", "source", "dataset", "split", "fold", "subset"),
        *("author", "user", "username", "email", "annotator", "rater", "reviewer", "lang", "language", "locale"),
        *("meta", "metadata", "note", "notes", "comments", "remarks"),
        *("date", "time", "timestamp", "year", "createdat", "createdutc", "updatedat"),
    }
)
KNOWN_NAMES = TEXT_NAMES | LABEL_NAMES | ID_NAMES
_SPREADSHEET_ERRORS = "#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"
MISSING_MARKS = frozenset(  # in lower case
    {"", "n/a", "n.a.", "<na>", "nan", "null", "(null)", "\\n", "na", "none", "-", "?", *_SPREADSHEET_ERRORS}
)

_YES = ("1", "true", "yes", "y", "x", "✓", "✔", "checked", "wahr", "vrai", "ja", "oui", "sí", "si", "verdadero")
_NO = ("0", "false", "no", "n", "unchecked", "falsch", "faux", "nein", "non", "falso")
_SWITCHES = dict.fromkeys(_YES, True) | dict.fromkeys(_NO, False)

_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_DATE = re.compile(
    r"(\w{3},? )?(\d{1,4}[-./]\d\d?[-./]\d{1,4}|\d\d?[- ]\w{3,9}[- ]\d{2,4}|\w{3,9} \d\d?,? \d{4}|\w{3} \d\d?(?= \d+:))"
    r"([T ,]+\d\d?:\d\d[\d:.+ -]*([A-Za-z]{1,4}[\d:+ -]*){0,2})?"
)
_STRUCTURE = reprlib.Repr()
_STRUCTURE.maxlevel = 2
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")  # Thai, Lao, Japanese and Chinese
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"""({_QUOTED}|[\])}}]|[\w.+-]++)(\s++(?=['"\[({{\w.+-]))?""", re.DOTALL)
_OPENING = re.compile(r"[\[({]|(array|set|frozenset)\(")
_NESTED_OR_QUOTED = re.compile(r"""(^|,)\s*([\[({'"]|np\.\w|(array|list)\()""")
_POSTGRES_ITEM = r'(?:"(?:[^"\\]|\\.)*+"|[^"{},\\]++)'
_POSTGRES = re.compile(rf"\{{{_POSTGRES_ITEM}(?:,{_POSTGRES_ITEM})*+\}}", re.DOTALL)
_LISTED_NUMBER = re.compile(r"[-+]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,3})?")
_CONSTANTS = {"True": True, "False": False, "np.True_": True, "np.False_": False}
_CONSTANTS_OF_NOTHING = ("None", "nan", "np.nan", "NULL")


def titled(title: str, text: str) -> str:
    """As Tevatron and BEIR join them."""
    return text if title.casefold() in MISSING_MARKS else f"{title} {text}"


def folded(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        return well_formed(value).strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | list | dict):  # a structure is only shown in messages; its reader takes the value
        return _STRUCTURE.repr(value) if not isinstance(value, bool) else str(value).lower()
    return str(value)


def is_number(cell: str) -> bool:
    return len(cell) < 40 and _NUMBER.fullmatch(cell) is not None


def switch(cell: str) -> bool | None:
    """What a cell such as `1`, `1.0`, `TRUE` or `no` says. None if it is neither a yes nor a no."""
    return _SWITCHES.get(re.sub(r"(?<=^[01])([.,]0*)?(e[-+]?0+)?$", "", cell.casefold()))


def is_date(cell: str) -> bool:
    return len(cell) < 50 and _DATE.fullmatch(cell) is not None


def word_count(cell: str) -> int:
    return max(len(cell[:1000].split()), len(UNSPACED_SCRIPT.findall(cell[:1000])) // 2)


class Column:
    """The evidence of a column's filled cells."""

    def __init__(self, cells: Sequence[str]) -> None:
        self.cells = [cell for cell in cells if cell.casefold() not in MISSING_MARKS]
        self.counts = Counter(self.cells)

    @cached_property
    def is_numbers(self) -> bool:
        return bool(self.cells) and all(map(is_number, self.counts))

    @cached_property
    def is_dates(self) -> bool:
        return 2 * sum(count for cell, count in self.counts.items() if is_date(cell)) > len(self.cells)

    @property
    def repeats(self) -> bool:
        """As labels do: most cells have a value that another has too."""
        return 2 * sum(count for count in self.counts.values() if count > 1) > len(self.cells)

    @cached_property
    def mean_words(self) -> float:
        return statistics.fmean(map(word_count, self.cells)) if self.cells else 0.0


def columns_of(rows: Sequence[Row], width: int) -> list[Column]:
    return [Column([cells[at].strip() for _, cells in rows if at < len(cells)]) for at in range(width)]


def same_names(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row repeats a header, in any letter case."""
    pairs = itertools.zip_longest(cells, names, fillvalue="")
    return all(cell == name or (len(cell) <= 2 * len(name) and folded(cell) == folded(name)) for cell, name in pairs)


def filled_rows(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if any(map(str.strip, row[1]))]


def usual_width(rows: Sequence[Row]) -> tuple[int, float]:
    """The commonest number of cells, and the share of rows that have it."""
    counts = Counter(len(cells) for _, cells in rows)
    width = max(counts, key=lambda width: (counts[width], width), default=0)
    return width, counts[width] / max(1, len(rows))


def as_structure(value: Any) -> list[Any] | dict[Any, Any] | None:
    """None for a cell that holds neither. A tuple, a set and an array come as lists."""
    if isinstance(value, list | dict):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if not (_OPENING.match(text) and text.endswith(("]", ")", "}"))):
        return None
    for parse in json.loads, _bare_list, _printed, _postgres_array:
        try:
            if isinstance(found := parse(text), list | dict):
                return found
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError, csv.Error):
            continue
    return None


def as_list(value: Any) -> list[Any] | None:
    """None for a cell that holds no list. `{}` is an empty one, as PostgreSQL writes it."""
    found = as_structure(value)
    return found if isinstance(found, list) else [] if found == {} else None


def as_records(mapping: dict[Any, Any]) -> list[dict[Any, Any]] | None:
    """Hugging Face's data sets store a list of objects as an object of lists. None for any other object."""
    columns = list(mapping.values())
    if all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(mapping, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _bare_item(text: str) -> Any:
    if _LISTED_NUMBER.fullmatch(text) and not re.match(r"0\d", text):  # 007 is a name
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return None if text in _CONSTANTS_OF_NOTHING else _CONSTANTS.get(text, text)


def _bare_list(text: str) -> list[Any] | None:
    """`[food, good service]`, or NumPy's `[1. 0. 1.]`, in which `...` would stand for items that are left out."""
    inside = text[1:-1]
    if text[0] + text[-1] != "[]" or _NESTED_OR_QUOTED.search(inside) or "[" in inside or "]" in inside:
        return None
    is_array = all(part == "..." or not isinstance(_bare_item(part), str) for part in inside.split())
    items = inside.split() if is_array else [item.strip() for item in inside.split(",")]
    return None if "..." in items else [_bare_item(item) for item in items if item]


def _printed(text: str) -> Any:
    """NumPy leaves out the commas, and without them Python would join its strings into one."""
    with_commas = _TOKEN.sub(lambda match: match[1] + ("," if match[2] else ""), text)
    if text[0] == "(" and not re.fullmatch(r"\(\s*\)|.*,.*", text, re.DOTALL):  # a remark in brackets
        return None
    return _value_of(ast.parse(with_commas, mode="eval").body)


def _value_of(node: ast.expr) -> Any:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return list(map(_value_of, items))
        case ast.Dict(keys, values) if None not in keys:
            return {_value_of(key): _value_of(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(ast.Name("array" | "list" | "set" | "frozenset") | ast.Attribute(ast.Name("np")), arguments):
            (inside,) = arguments or [ast.List([])]
            return _value_of(inside)
        case ast.Name() | ast.Attribute() if ast.unparse(node) in (*_CONSTANTS, *_CONSTANTS_OF_NOTHING):
            return _CONSTANTS.get(ast.unparse(node))
    value = ast.literal_eval(node)
    if not isinstance(value, str | int | float | None):
        raise ValueError(value)
    return value


def _postgres_array(text: str) -> list[Any] | None:
    """`{food,"good service"}`"""
    if not _POSTGRES.fullmatch(text) or re.search(r"[{,]\s*'|:\s", text):
        return None
    return [_bare_item(item.strip()) for item in next(csv.reader([text[1:-1]], escapechar="\\"))]
