"""From each token's likeliest tag to entities. A file may give a tagger words, and not whole texts."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from briskbert.base.errors import InputError
from briskbert.data.examples import Array, Batch, Logits
from briskbert.data.readers.cells import folded
from briskbert.data.readers.columns import id_column, report_reading
from briskbert.data.readers.table import Table
from briskbert.data.tagging.conll import read_sentences
from briskbert.data.tagging.layouts import grid_of_tables, is_tagged, sentences_in, shows_sentences
from briskbert.data.tagging.tables import TextTable
from briskbert.data.tagging.tag_set import TagSet
from briskbert.data.tagging.tagged import Choices, Tagged
from briskbert.data.tagging.tags import OUTSIDE, Entity, entities_of
from briskbert.data.tagging.texts import EncodedTexts, TextWindows
from briskbert.data.tagging.word_rows import WORD_NAMES
from briskbert.data.tokenizer import Tokenizer
from briskbert.serve.processors.base import Answer, Outputs, Processor, softmax
from briskbert.serve.requests import NUMBERED, Request


def sentence_requests(sentences: Iterable[Tagged], id_name: str | None) -> Iterator[Request]:
    for each in sentences:
        if id_name:
            raise InputError(f"{each.place()}: a sentence of several rows has no one id. Leave out --id-column.")
        yield Request(NUMBERED, (each.text,), each.place(), {"text": each.text}, number=each.number)


def word_list_requests(blocks: Iterable[Table], name: str, choices: Choices, id_name: str | None) -> Iterator[Request]:
    """The column `name` holds lists of words. Each row gets the text that they make, into which the offsets count."""
    for count, block in enumerate(blocks):
        names, ids = block.unique_names, id_column(block, id_name)
        column, key = names.index(name), "text" if "text" not in names else f"{name}_text"
        if not count:
            report_reading(block, [column], ", as lists of words", counted=False)
        for row, each in enumerate(TextTable(block, choices).texts(column, range(len(block.rows)))):
            identity = NUMBERED if ids is None else block.rows[row][1][ids] or None
            cells = dict(zip(names, block.values[row], strict=True)) | {key: each.text}
            yield Request(identity, (each.text,), each.place(), cells, key, block, each.number)


class TagCollector:
    """Sees a set's batches in order, and keeps two numbers for each token."""

    def __init__(self, windows: TextWindows, tag_set: TagSet) -> None:
        self._windows, self._tag_set = windows, tag_set
        self._seen, self._best, self._probabilities = 0, list[Array](), list[Array]()

    def add(self, batch: Batch, logits: Logits) -> None:
        probabilities = softmax(logits["tags"][self._windows.tagged_rows(self._seen, batch.offsets)])
        self._best.append(probabilities.argmax(1))
        self._probabilities.append(probabilities.max(1))
        self._seen += len(batch.examples)

    def found(self, words_of_rows: Sequence[Array]) -> Iterator[dict[Entity, float]]:
        """For each text: its entities among these words, in characters, each with the mean probability of its tags."""
        cuts = np.cumsum(self._windows.texts.tokens.lengths[self._windows.rows])[:-1]
        parts = (np.split(np.concatenate(part), cuts) for part in (self._best, self._probabilities))
        for words, best, probabilities in zip(words_of_rows, *parts, strict=True):
            tokens, starts, ends = words.T.tolist()
            tags = [self._tag_set.labels[best[token]] if token >= 0 else OUTSIDE for token in tokens]
            plain = (Entity(tag, at, at + 1) for at, tag in enumerate(tags) if tokens[at] >= 0)
            found = {}
            for label, first, after in entities_of(tags) if self._tag_set.finds_entities else plain:
                last = max(tokens[after - 1] + 1, tokens[after] if after < len(tokens) else len(best))
                read = slice(tokens[first], last) if self._tag_set.by_tokens else tokens[first:after]
                if filled := [at for at in range(first, after) if starts[at] < ends[at]]:
                    found[Entity(label, starts[filled[0]], ends[filled[-1]])] = float(probabilities[read].mean())
            yield found


def shown(found: dict[Entity, float], text: str) -> list[dict[str, Any]]:
    return [
        {"label": label, "text": text[start:end], "start": start, "end": end, "probability": probability}
        for (label, start, end), probability in found.items()
    ]


class TagProcessor(Processor):
    fields = ("entities",)
    gives_offsets = True

    @cached_property
    def tag_set(self) -> TagSet:
        tuning = self.settings.fine_tuning
        return TagSet(self.labels, tuning.tag_scheme, tuning.tag_level == "tokens", bool(tuning.exact_labels))

    def reads_as_table(self, path: Path) -> bool:
        return is_tagged(path, self.reading)  # CoNLL-2003's train.txt is such a file.

    def read_requests(self, path: Path, id_name: str | None = None) -> Iterator[Request]:
        sentences = sentences_in(path, self.reading, self.choices)
        return super().read_requests(path, id_name) if sentences is None else sentence_requests(sentences, id_name)

    @property
    def choices(self) -> Choices:
        settings, tuning = self.settings, self.settings.fine_tuning
        if settings.requires_text_columns and len(tuning.text_columns) > 1:
            raise InputError("--text-columns: tagging reads one text. Name one column.")
        word = tuning.text_columns[0] if settings.requires_text_columns else None
        tag = tuning.label_column if settings.requires_label_column else None
        return Choices(word, tag, settings.label_names, tuning.span_offsets, tuning.word_spacing == "spaces")

    def requests_in(self, blocks: Iterable[Table], id_name: str | None = None) -> Iterator[Request]:
        """One for each sentence where the rows are words, and else one for each row."""
        blocks, choices = iter(blocks), self.choices
        first = next(blocks)
        blocks, table = itertools.chain([first], blocks), TextTable(first, choices)
        if "paragraphs" in table.names and table.has_tagged_words:
            found = (each for block in blocks for each in TextTable(block, choices).read_paragraphs(reads_tags=False))
            return sentence_requests(found, id_name)
        if shows_sentences(grid_of_tables([first]), choices):
            return sentence_requests(read_sentences(grid_of_tables(blocks), choices, reads_tags=False), id_name)
        lists = [at for at in range(len(first.names)) if table.holds_words(at)]
        if lists and "data" not in table.names and (column := self.request_columns(first)[0]) in lists:
            return word_list_requests(blocks, first.unique_names[column], choices, id_name)
        return super().requests_in(blocks, id_name)

    def request_columns(self, table: Table) -> list[int]:
        if not self.settings.requires_text_columns and not set(map(folded, table.names)).isdisjoint(WORD_NAMES):
            return [TextTable(table, self.choices).text()]
        return super().request_columns(table)

    def encode(self, requests: Sequence[Request], tokenizer: Tokenizer) -> TextWindows:
        encoded = EncodedTexts.of([request.texts[0] for request in requests], tokenizer, self.tag_set.by_tokens)
        return TextWindows(encoded, np.arange(len(requests)), tokenizer, self.settings.sequence_length)

    def first_examples(self, examples: TextWindows) -> Array:
        return examples.starts[:-1]

    def decode(self, requests: Sequence[Request], examples: TextWindows, outputs: Outputs, top: int) -> list[Answer]:
        collector = TagCollector(examples, self.tag_set)
        for batch, logits in outputs:
            collector.add(batch, logits)
        found = collector.found([examples.texts.words_in(row) for row in examples.rows])
        return [{"entities": shown(each, request.texts[0])} for request, each in zip(requests, found, strict=True)]
