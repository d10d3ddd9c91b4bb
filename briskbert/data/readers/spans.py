"""Spans of characters, as doccano, Prodigy and Label Studio export them."""

from typing import Any

from briskbert.base.errors import InputError
from briskbert.data.readers.cells import cell_text
from briskbert.data.readers.tagged import Span

SPAN_NAMES = ("spans", "entities", "label", "labels", "annotations", "ner")


def is_span(item: Any) -> bool:
    return isinstance(item, dict | list | tuple)


def studio_results(annotations: list[Any]) -> list[Any] | None:
    """The spans of a Label Studio task, from its ground truth or its first annotation. None if it has neither."""
    done = [each for each in annotations if isinstance(each, dict) and not each.get("was_cancelled")]
    if not done:
        return None
    results = max(done, key=lambda each: bool(each.get("ground_truth"))).get("result") or []
    values = [result.get("value") for result in results if isinstance(result, dict)]
    return [value for value in values if isinstance(value, dict) and "start" in value]  # not relations or choices


def _first_of(item: dict[str, Any], *keys: str) -> Any:
    return next((item[key] for key in keys if key in item), None)


def _compared(text: str) -> str:
    """Label Studio writes a line break in a span's text as two characters."""
    return "".join(text.replace("\\n", " ").split())


def _from_utf16(offset: int, text: str) -> int:
    return len(text.encode("utf-16-le")[: 2 * offset].decode("utf-16-le", "ignore"))


def parse_spans(items: list[Any], text: str, place: str) -> tuple[Span, ...]:
    spans = []
    for item in items:
        start = end = labels = quoted = None
        if isinstance(item, dict):
            start, end = _first_of(item, "start", "start_offset", "begin"), _first_of(item, "end", "end_offset")
            labels, quoted = _first_of(item, "label", "labels", "type", "entity", "tag"), item.get("text")
        elif isinstance(item, list | tuple) and len(item) == 3:
            start, end, labels = item
        labels = labels if isinstance(labels, list) else [labels]
        offsets = [cell_text(value) for value in (start, end)]
        if not all(offset.removeprefix("-").isdecimal() and len(offset) < 12 for offset in offsets) or not all(
            isinstance(label, str | int) and cell_text(label) for label in labels
        ):
            raise InputError(f"{place}: {cell_text(item)[:80]} is not a span. Give each a start, an end and a label.")
        start, end = _checked(int(offsets[0]), int(offsets[1]), quoted, text, place)
        spans += [Span(cell_text(label), start, end) for label in labels]
    return tuple(spans)


def _checked(start: int, end: int, quoted: Any, text: str, place: str) -> tuple[int, int]:
    """A browser counts an emoji as two characters. The span's own text, if it has one, shows which count was used."""
    if isinstance(quoted, str) and _compared(text[start:end]) != _compared(quoted):
        other = _from_utf16(start, text), _from_utf16(end, text)
        if start >= 0 and _compared(text[slice(*other)]) == _compared(quoted):
            return other
        if end <= len(text):
            raise InputError(
                f"{place}: the span {start} to {end} is {text[start:end][:40]!r} in the text, "
                f"but says {quoted[:40]!r}. Export it again, or name the text that it refers to in --text-columns."
            )
    if not 0 <= start < end <= len(text):
        raise InputError(
            f"{place}: the span {start} to {end} is empty or outside its text of {len(text):,} characters. Correct it."
        )
    return start, end
