"""SQuAD files: the nested original, and one question for each record as Hugging Face writes them."""

import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from briskbert.base.errors import InputError, some_of
from briskbert.base.limits import check_text
from briskbert.base.text import json_lines, parse_json, well_formed, whole_lines

log = logging.getLogger(__name__)

_NEAR = 16  # characters; offsets counted in bytes or over CRLF drift by about this much


@dataclass(frozen=True)
class Answer:
    text: str
    start: int | None  # in characters of the context


@dataclass
class Question:
    id: str
    text: str
    context: str
    answers: list[Answer] | None = None  # empty if it cannot be answered; None if the file does not say


def read_questions(files: Sequence[Path], most: int | None = None) -> list[Question]:
    questions: list[Question] = []
    for path in files:
        records = list(_records(path))
        # An empty list means "no answer exists" only in a file that gives answers. A file to predict on has none.
        labelled = any(_answers(record, place) for record, place in records)
        questions += [
            _question(record, place, row, labelled) for row, (record, place) in enumerate(records, len(questions))
        ]
    if not questions:
        raise InputError(f"{some_of(files, 3)}: there are no questions. Give a SQuAD file.")
    _make_ids_unique(questions[:most])
    return questions[:most]


def _records(path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Each question with its context, and its place for messages."""
    lines = whole_lines(path)
    first_two = list(itertools.islice((line for line in lines if line.strip()), 2))
    if len(first_two) == 2 and _is_object(first_two[0]):
        for record in json_lines(lines):
            yield from _flattened(record, lines.place)
    elif first_two:
        yield from _flattened(parse_json("".join(lines), path), str(path))


def _is_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _flattened(node: Any, place: str, context: Any = None, item: str = "item") -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(node, list):
        for number, child in enumerate(node, start=1):
            yield from _flattened(child, f"{place}, {item} {number}", context)
        return
    if isinstance(node, dict):
        context = node.get("context", context)
        for key, name in ("data", "article"), ("paragraphs", "paragraph"), ("qas", "question"):
            if isinstance(node.get(key), list):
                yield from _flattened(node[key], place, context, name)
                return
        if isinstance(node.get("question"), str) and isinstance(context, str):
            check_text(max(context, node["question"], key=len), place)
            yield node | {"context": context}, place
            return
    found = f"the fields {some_of(list(node), 8)}" if isinstance(node, dict) and node else repr(node)[:40]
    raise InputError(f'{place}: expected a "question" and its "context" as text, but found {found}. Give a SQuAD file.')


def _answers(record: dict[str, Any], place: str) -> list[Answer]:
    given = record.get("answers") or record.get("answer") or []
    try:
        if isinstance(given, dict) and isinstance(given["text"], list):  # by column, as Hugging Face has it
            starts = given.get("answer_start") or [None] * len(given["text"])
            given = [{"text": text, "answer_start": start} for text, start in zip(given["text"], starts, strict=True)]
        items = [
            item if isinstance(item, dict) else {"text": item}
            for item in (given if isinstance(given, list) else [given])
        ]
        starts = [None if item.get("answer_start") in (None, "") else int(item["answer_start"]) for item in items]
        texts = ["" if item["text"] is None else well_formed(str(item["text"])) for item in items]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            f'{place}: an answer needs a "text" and a whole number as "answer_start". Correct it.'
        ) from None
    return [Answer(text, start) for text, start in zip(texts, starts, strict=True) if text.strip()]


def _question(record: dict[str, Any], place: str, row: int, labelled: bool) -> Question:
    impossible = str(record.get("is_impossible")).lower() in ("true", "1")
    answers: list[Answer] | None = [] if impossible else _answers(record, place)
    if not (answers or impossible) and not (labelled and "answers" in record and "is_impossible" not in record):
        answers = None
    identity = next((record[key] for key in ("id", "qid", "question_id") if record.get(key) is not None), row)
    return Question(str(identity), well_formed(record["question"]).strip(), well_formed(record["context"]), answers)


def _make_ids_unique(questions: list[Question]) -> None:
    seen: Counter[str] = Counter()
    for question in questions:
        seen[question.id] += 1
        if seen[question.id] > 1:
            question.id += f"#{seen[question.id]}"
    if repeated := [identity for identity, count in seen.items() if count > 1]:
        log.warning(f"{len(repeated):,} question ids repeat ({some_of(repeated)}). Later ones get #2, #3 and so on.")


def locate(answer: Answer, context: str) -> tuple[int, int, bool] | None:
    """The answer's characters in the context, and whether they had to be looked for. None if that is not certain."""
    text = answer.text.strip()
    stated = None if answer.start is None else answer.start + answer.text.index(text)
    if stated is not None and stated >= 0 and context.startswith(text, stated):
        return stated, stated + len(text), False
    pattern = r"\s+".join(map(re.escape, text.split()))
    matches = list(re.finditer(pattern, context, re.IGNORECASE))
    matches = [match for match in matches if not _inside_word(match, context)] or matches
    if len(matches) > 1 and stated is not None:
        matches = [match for match in matches if abs(match.start() - stated) <= _NEAR] or matches
    if len(matches) > 1:
        matches = [match for match in matches if match.start() == stated] or [m for m in matches if m[0] == text]
    return (*matches[0].span(), True) if len(matches) == 1 else None


def _inside_word(match: re.Match[str], context: str) -> bool:
    neighbours = context[max(0, match.start() - 1) : match.start()] + context[match.end() : match.end() + 1]
    return any(character.isascii() and character.isalnum() for character in neighbours)
