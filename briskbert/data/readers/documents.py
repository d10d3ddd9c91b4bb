"""Corpus files as a stream of paragraphs: plain text, JSON lines, and WikiExtractor's two forms."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError, some_of
from briskbert.base.text import Lines, json_lines, parse_json, plain_suffix, well_formed, whole_lines

DOCUMENT_END = ""  # no paragraph is empty, so this can mark the end of a document
_LONGEST_PARAGRAPH = 2**18  # characters read at once; some corpora are a single line
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_PART = re.compile(rf".{{1,{_LONGEST_PARAGRAPH}}}(?: |$)|.{{{_LONGEST_PARAGRAPH}}}", re.DOTALL)
_DOC_TAG = re.compile(r'<doc\s+\w+="[^>]*>|</doc>')


def corpus_format(path: Path) -> str:
    first = next((line.strip() for line in Lines(path, _LONGEST_PARAGRAPH, in_parts=True) if line.strip()), "")
    if first.startswith("<doc ") and _DOC_TAG.match(first):
        return "WikiExtractor"
    if plain_suffix(path) in _JSON_SUFFIXES:
        return "JSON array" if first.startswith("[") else "JSON lines"
    return "JSON lines" if _opens_object(first) else "text"


def _opens_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return re.match(r'\{\s*"[^"]+"\s*:', line) is not None


class Paragraphs:
    """A file's paragraphs, with DOCUMENT_END after each document."""

    def __init__(self, path: Path, text_field: str = "text") -> None:
        self.format = corpus_format(path)
        if self.format == "JSON array":
            self.lines = whole_lines(path)
        else:
            self.lines = Lines(path) if self.format == "JSON lines" else Lines(path, _LONGEST_PARAGRAPH, in_parts=True)
        self._field = text_field

    def __iter__(self) -> Iterator[str]:
        if self.format == "text":
            yield from (line.strip() for line in self.lines)
        elif self.format == "WikiExtractor":
            yield from self._tagged()
        elif self.format == "JSON lines":
            for record in json_lines(self.lines):
                yield from self._document(record, self.lines.place)
        else:
            for number, record in enumerate(parse_json("".join(self.lines), self.lines.path), start=1):
                yield from self._document(record, f"{self.lines.path}, item {number}")
        yield DOCUMENT_END

    def _tagged(self) -> Iterator[str]:
        for line in self.lines:
            text = line.strip()
            if text == "</doc>":
                yield DOCUMENT_END
            elif text and not text.startswith("<doc "):
                yield from _filled([html.unescape(text)])

    def _document(self, record: Any, place: str) -> Iterator[str]:
        if isinstance(record, dict) and self._field not in record:
            raise InputError(
                f"{place}: there is no field {self._field!r}, only {some_of(list(record), 8) or 'an empty object'}. "
                "Name the one with the text in --text-field."
            )
        text = record[self._field] if isinstance(record, dict) else record
        if isinstance(text, list) and all(isinstance(part, str) for part in text):
            text = "\n".join(text)
        if not isinstance(text, str | None):
            raise InputError(f"{place}: the field {self._field!r} is not text. Name the right one in --text-field.")
        if text and isinstance(record, dict) and "curid=" in str(record.get("url")):  # WikiExtractor escapes HTML
            text = html.unescape(text)
        yield from _filled(well_formed(text or "").splitlines())
        yield DOCUMENT_END


def _filled(lines: Iterable[str]) -> Iterator[str]:
    """Those that hold text, a very long one in parts."""
    for line in map(str.strip, lines):
        yield from _PART.findall(line) if len(line) > _LONGEST_PARAGRAPH else filter(None, [line])
