"""A folder in BEIR's layout: `corpus` and `queries` as tables, and a table of judgements for each split in `qrels`."""

import dataclasses
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from briskbert.base.errors import InputError, some_of
from briskbert.base.files import find_files, user_path
from briskbert.data.cache import Cache, Facts, fingerprint
from briskbert.data.examples import Array
from briskbert.data.labels.names import parse_numbers
from briskbert.data.pairs.passages import text_of
from briskbert.data.pairs.rows import PAIRS
from briskbert.data.readers.cells import folded, is_number
from briskbert.data.readers.formats import Reading, reading_key
from briskbert.data.readers.layouts import Layout
from briskbert.data.readers.table import Table, read_blocks, read_table
from briskbert.data.retrieval.collection import Collection, Corpus, JudgedRows, Query

log = logging.getLogger(__name__)

LAYOUT = Layout(
    "BEIR's folder",
    "`corpus.jsonl` with `_id`, `title` and `text`, `queries.jsonl` with `_id` and `text`, and `qrels/train.tsv`, "
    "`dev.tsv` or `test.tsv` with `query-id`, `corpus-id` and `score`. Each may be any kind of table.",
)
TRAINING, SCORING = ("train",), ("dev", "validation", "test")  # The first split that a folder has is taken.
_QUERY_ID, _DOCUMENT_ID = ("query-id", "qid"), ("corpus-id", "doc-id", "docno", "document-id", "pid")
_GRADE, _ID = ("score", "relevance", "rel", "grade", "label"), ("_id", "id")
_TEXT = "text", "contents", "content", "body", "query", "question", "passage", "document"
_MOST_MISSING = 0.1  # of the relevant documents. Some published sets lack a few.


def _called(folder: Path, name: str) -> list[Path]:
    """Whatever their letter case and their endings."""
    return sorted(child for child in folder.iterdir() if child.name.lower().partition(".")[0] == name)


def _one(folder: Path, name: str) -> Path:
    """A file, or a folder of its parts."""
    found = _called(folder, name)
    if len(found) != 1:
        fact = f"has {some_of([path.name for path in found])}. Keep one" if found else f"lacks {name}.jsonl. Add it"
        raise InputError(f"{folder}: it is in BEIR's layout, but {fact}.")
    return found[0]


def is_qrels(path: Path) -> bool:
    return path.absolute().parent.name.lower() == "qrels"


def data_files(patterns: Sequence[str], splits: Sequence[str] = (*TRAINING, *SCORING)) -> list[Path]:
    """As `find_files`, but a folder in BEIR's layout stands for the judgements of one of these splits."""

    def meant(pattern: str) -> str:
        folder = user_path(pattern)
        qrels = [path for path in _called(folder, "qrels") if path.is_dir()] if folder.is_dir() else []
        if not qrels:
            return pattern
        split = next((split for split in splits if _called(qrels[0], split)), None)
        if split is None:
            held = some_of(sorted(path.name for path in qrels[0].iterdir())) or "nothing"
            wanted = " or ".join(f"{split}.tsv" for split in splits)
            raise InputError(f"{qrels[0]}: it has {held}, but no {wanted}. Name the file of judgements itself.")
        return str(_one(qrels[0], split))

    return find_files(list(map(meant, patterns)))


def _column(table: Table, names: Sequence[str]) -> int:
    headings = list(map(folded, table.names))
    found = next((name for name in map(folded, names) if name in headings), None)
    if found is None:
        raise InputError(
            f"{table.path}: BEIR's layout needs a column {names[0]!r}, and it has {some_of(table.columns, 12)}. "
            "Name the columns in the first row."
        )
    return headings.index(found)


def _records(path: Path, reading: Reading, own_ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each id once, with its title and text."""
    seen: dict[str, int] = {}
    reading = reading.naming([*_ID, *own_ids, *_TEXT])
    for table in (table for file in find_files([str(path)]) for table in read_blocks(file, reading)):
        ids, texts = table.cells(_column(table, (*_ID, *own_ids))), table.prose(_column(table, _TEXT))
        titles = [""] * len(ids) if (at := table.find("title")) is None else table.cells(at)
        for row in table.example_rows:
            text = text_of({"title": titles[row], "text": texts[row]}, table.place(row)).strip()
            if not ids[row] or seen.get(ids[row], hash(text)) != hash(text):
                fact = f"another text has the id {ids[row]!r} too" if ids[row] else "the text has no id"
                raise InputError(f"{table.place(row)}: {fact}. Give each text an id of its own.")
            if ids[row] not in seen:
                seen[ids[row]] = hash(text)
                yield ids[row], text


@dataclass(frozen=True)
class _StoredTexts:
    """They stay on disk, so a corpus of any size takes little memory."""

    path: Path
    offsets: Array  # [texts + 1], in bytes

    def __getitem__(self, place: int) -> str:
        with open(self.path, "rb") as stream:
            stream.seek(self.offsets[place])
            return stream.read(self.offsets[place + 1] - self.offsets[place]).decode()

    def __iter__(self) -> Iterator[str]:
        with open(self.path, "rb") as stream:
            yield from (stream.read(size).decode() for size in np.diff(self.offsets))


def _corpus(path: Path, reading: Reading, cache: Cache) -> Corpus:
    def make(folder: Path) -> Facts:
        ids, offsets, digest = [], [0], hashlib.sha256()
        with open(folder / "texts.bin", "wb") as stream:
            for identity, text in _records(path, reading, _DOCUMENT_ID):
                ids.append(identity)
                offsets.append(offsets[-1] + stream.write(text.encode()))
                digest.update(repr((identity, text)).encode())
        np.array(offsets, "<i8").tofile(folder / "offsets.bin")
        (folder / "ids.json").write_text(json.dumps(ids))
        return {"digest": digest.hexdigest()}

    files = find_files([str(path)])
    entry = cache.get("documents", [fingerprint(files), reading_key(files, reading)], make)
    texts = _StoredTexts(entry.folder / "texts.bin", entry.array("offsets.bin", "<i8"))
    return Corpus(json.loads((entry.folder / "ids.json").read_text()), texts, entry.facts["digest"])


def _judgements(path: Path, reading: Reading) -> Iterator[tuple[str, str, float, str]]:
    """Each is a query's id, a document's id, a grade and a place. Without a header they are in that order.

    TREC's own files have spaces between their columns, and an unused column after the first.
    """
    table = read_table(path, reading.naming([*_QUERY_ID, *_DOCUMENT_ID, *_GRADE]))
    rows = [table.rows[row][1] for row in table.example_rows]
    rows, width = ([row[0].split() for row in rows], 4) if len(table.names) == 1 else (rows, len(table.names))
    if table.has_header and len(table.names) > 1:
        columns = [_column(table, names) for names in (_QUERY_ID, _DOCUMENT_ID)]
        # Two ids alone say that the document is relevant.
        rows, columns = [[*row, "1"] for row in rows], [*columns, -1 if width == 2 else _column(table, _GRADE)]
    elif width in (3, 4) and not table.has_header and all(len(row) == width for row in rows):
        columns = [0, -2, -1]
    else:
        raise InputError(f"{path}: it needs the columns query-id, corpus-id and score. Name them in the first row.")
    places = list(map(table.place, table.example_rows))
    cells = [[row[at] for at in columns] for row in rows]
    for (query, document, grade), place in zip(cells, places, strict=True):
        if not (query and document and is_number(grade)):
            raise InputError(f"{place}: a judgement needs two ids and a number. Complete it, or remove it.")
    grades = parse_numbers([grade for *_, grade in cells], places.__getitem__).tolist()
    return ((row[0], row[1], grade, place) for row, grade, place in zip(cells, grades, places, strict=True))


def read_beir(files: Sequence[Path], reading: Reading, cache: Cache) -> JudgedRows:
    """From the files of judgements in one folder."""
    if other := next((file for file in files if file.resolve().parent != files[0].resolve().parent), None):
        raise InputError(f"{files[0]} and {other}: a folder in BEIR's layout goes with no other data. Give one.")
    folder = files[0].parent.parent if files[0].parent.name else Path("..")
    corpus_file, queries_file = _one(folder, "corpus"), _one(folder, "queries")
    texts, corpus = dict(_records(queries_file, reading, _QUERY_ID)), _corpus(corpus_file, reading, cache)
    places, queries = {identity: place for place, identity in enumerate(corpus.ids)}, dict[str, Query]()
    rows, missing = JudgedRows(kind=PAIRS, columns=("query-id", "corpus-id", "score")), list[tuple[str, str]]()
    asked = list[str]()
    judgements = itertools.chain.from_iterable(_judgements(file, reading) for file in files)
    for query_id, document_id, grade, place in judgements:
        if not texts.get(query_id):
            raise InputError(f"{place}: {queries_file} has no text for {query_id!r}. Add it, or remove the judgement.")
        query = queries.setdefault(query_id, Query(query_id, texts[query_id]))
        document = places.setdefault(document_id, len(places))
        if query.grades.get(document, grade) != grade:
            raise InputError(f"{place}: this query and document have another score further up. Keep one.")
        if grade > 0 and document >= len(corpus):
            missing.append((place, document_id))
        elif grade > 0 and document not in query.grades and (text := corpus.texts[document]):
            rows.append((query.text, text), 1, 0.0, place)
            asked.append(query_id)
        query.grades[document] = grade
    _check_relevant(files[0], corpus_file, len(asked), missing)
    for query in queries.values():  # As in ArguAna, where each query is a document of the corpus.
        own = places.get(query.id, len(corpus))
        if own < len(corpus) and own not in query.relevant and corpus.texts[own].endswith(query.text):
            query.itself = own
    log.info(f"{some_of(files, 3)}: {len(queries):,} queries, over the {len(corpus):,} documents of {corpus_file}.")
    numbers = {query_id: number for number, query_id in enumerate(queries)}
    collection = Collection(corpus, list(queries.values()))
    return dataclasses.replace(rows, collection=collection, queries=[numbers[query_id] for query_id in asked])


def _check_relevant(qrels: Path, corpus: Path, found: int, missing: list[tuple[str, str]]) -> None:
    if missing:
        (place, identity), total = missing[0], found + len(missing)
        fact = f"{place}: {corpus} lacks {len(missing):,} of the {total:,} relevant documents, such as {identity!r}"
        if len(missing) > _MOST_MISSING * total:
            raise InputError(f"{fact}. Check that both files have the same ids, and the columns their right names.")
        log.warning(f"{fact}. They count as not found.")
    if not found:
        raise InputError(f"{qrels}: no document is relevant. Give those that answer a query a score above 0.")
