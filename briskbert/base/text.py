"""The one place where a user's file becomes text: compression, encoding and line ends."""

import bz2
import codecs
import gzip
import importlib
import io
import json
import logging
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from briskbert.base import limits
from briskbert.base.errors import InputError, first_line

log = logging.getLogger(__name__)

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_HEAD_BYTES = 8192
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTAINERS = {b"%PDF-": "a PDF", b"PK\x03\x04": "a zip archive or an Office document", b"PAR1": "a Parquet file"}
_CONTROL_BYTES = bytes([*range(8), *range(14, 26), *range(28, 32)])
_UNDECODED = re.compile("[\udc80-\udcff]")  # how `surrogateescape` carries bytes that are not UTF-8
_UNDECODED_WORD = re.compile("[\udcc0-\udcff]{4}")
_DECODED_NON_ASCII = re.compile("[^\x00-\x7f\udc80-\udcff]")


def plain_suffix(path: Path) -> str:
    """The lower-case suffix under any compression: `.csv` for `a.CSV.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path).suffix.lower()


def _decompressor(raw: io.BufferedReader) -> Any:
    head = raw.peek(10)
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open(raw)
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open(raw)
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(raw)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return _zstd().open(raw)
    return raw


def _zstd() -> Any:
    return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")


@contextmanager
def open_bytes(path: Path) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The file's content, decompressed if its first bytes say so, and the raw file, whose position shows progress."""
    try:
        with open(path, "rb") as raw, _decompressor(raw) as content:
            yield cast(IO[bytes], content), raw
    except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, _zstd().ZstdError) as error:
        raise InputError(f"{path}: damaged or cut short ({first_line(error)}). Copy or download it again.") from None


def read_head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    with open_bytes(path) as (content, _):
        return content.read(size)


def check_content_size(path: Path, most: int) -> None:
    """Before a file is read into memory. A compressed one is unpacked to count it, and nothing is kept."""
    with open_bytes(path) as (content, raw):
        size = path.stat().st_size if content is raw else 0
        while content is not raw and size <= most and (block := content.read(2**22)):
            size += len(block)
    limits.check_size(path, size, most)


def text_encoding(head: bytes) -> str | None:
    """The Unicode encoding of a file that starts so, or None if it is not text."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if head.startswith(tuple(_CONTAINERS)):
        return None
    for high_bytes, low_bytes, encoding in (head[1::2], head[::2], "utf-16-le"), (head[::2], head[1::2], "utf-16-be"):
        if high_bytes.count(0) > len(high_bytes) / 2 and low_bytes == low_bytes.translate(None, _CONTROL_BYTES):
            return encoding
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    return None if controls > max(2, len(head) // 100) else "utf-8-sig"


class Lines:
    """The lines of a text file, each ending in a line feed as `open` gives them, whatever the file's encoding.

    A line of more than `longest` characters is refused or, with `in_parts`, comes in parts that end at spaces.
    """

    def __init__(self, path: Path, longest: int = limits.RECORD_CHARACTERS, in_parts: bool = False) -> None:
        self.path = path
        self.number = 0
        self.longest, self._in_parts = longest, in_parts
        self._raw: IO[bytes] | None = None
        self._legacy: bool | None = None  # settled by the first line that is not ASCII

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"

    @property
    def bytes_read(self) -> int:
        return self._raw.tell() if self._raw and not self._raw.closed else self.path.stat().st_size

    def __iter__(self) -> Iterator[str]:
        head = read_head(self.path)
        encoding = text_encoding(head)
        if encoding is None:
            kind = next((name for mark, name in _CONTAINERS.items() if head.startswith(mark)), "a binary file")
            raise InputError(f"{self.path}: this is {kind}, not text. Save its content as UTF-8 text.")
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        with open_bytes(self.path) as (content, self._raw):
            try:
                for line in self._split(io.TextIOWrapper(content, encoding, errors)):
                    yield line if line.isascii() else self._mend(line)
            except UnicodeError:
                raise InputError(
                    f"{self.path}: not valid {encoding} after line {self.number}. Save it as UTF-8."
                ) from None

    def _split(self, stream: IO[str]) -> Iterator[str]:
        self.number, begun, rest = 0, False, ""
        while part := stream.readline(self.longest):
            self.number += not begun
            begun = not part.endswith("\n")
            line, rest = rest + part, ""
            if begun and len(part) == self.longest:
                if not self._in_parts:
                    raise InputError(f"{self.place}: longer than the limit of {self.longest:,} characters. Split it.")
                if (space := line.rfind(" ", 1, -1)) > 0:
                    line, rest = line[:space], line[space:]
            yield line
        if rest:
            yield rest

    def _mend(self, line: str) -> str:
        """Read the line as Windows-1252 if the whole file is; refuse a mixture, and other scripts' code pages."""
        legacy = _UNDECODED.search(line) is not None
        if legacy and (self._legacy is False or _DECODED_NON_ASCII.search(line) or _UNDECODED_WORD.search(line)):
            raise self._unknown_encoding()
        if self._legacy is None:
            self._legacy = legacy
            if legacy:
                log.warning(f"{self.place}: not UTF-8, so the file is read as Windows-1252.")
        if not self._legacy:
            return line.removeprefix("\ufeff")  # left where files were joined end to end
        if not legacy:
            raise self._unknown_encoding()
        try:
            return line.encode("utf-8", "surrogateescape").decode("cp1252")
        except UnicodeError:
            raise self._unknown_encoding() from None

    def _unknown_encoding(self) -> InputError:
        return InputError(
            f"{self.place}: the file is neither UTF-8 nor Windows-1252 throughout. Save it as UTF-8 "
            "(iconv -f ENCODING -t utf-8, or iconv -c -f utf-8 -t utf-8 to drop stray bytes)."
        )


def whole_lines(path: Path, most: int = limits.WHOLE_FILE_BYTES) -> Lines:
    """Of a file that is held in memory, and so may not exceed so many bytes."""
    check_content_size(path, most)
    return Lines(path, most + 1)


def read_text(path: Path, most: int = limits.SETTINGS_BYTES) -> str:
    return "".join(whole_lines(path, most))


def _containers_in(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, dict | list)]


def parse_json(text: str, path: Path | str, line: int = 1) -> Any:
    """`text` as JSON; it begins on that line of that file."""
    try:
        value = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON ({error.msg}). Correct it there.") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{path}, line {line}: the JSON is nested too deeply or holds a huge number. Simplify it."
        ) from None
    limits.check_nesting(value, _containers_in, f"{path}, line {line}")
    return value


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object in curly braces. Check that this is the right file.")
    return value


def json_lines(lines: Lines) -> Iterator[dict[str, Any]]:
    """One object for each line that is not blank."""
    for line in lines:
        if line.strip():
            record = parse_json(line.rstrip("\n"), lines.path, lines.number)
            if not isinstance(record, dict):
                raise InputError(f"{lines.place}: expected a JSON object in curly braces. Put one on each line.")
            yield record


_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def well_formed(text: str) -> str:
    """JSON can escape half of an emoji, which no encoder accepts: put U+FFFD in its place."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)
