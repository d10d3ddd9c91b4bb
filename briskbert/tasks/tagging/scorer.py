"""From each token's likeliest tag to entities, and their scores."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from briskbert.data.examples import Array, Batch
from briskbert.data.readers.tagged import Tagged
from briskbert.tasks.objectives import Tallies, softmax
from briskbert.tasks.per_class import per_class, precision_recall_f1
from briskbert.tasks.tagging.schemes import OUTSIDE, Entity, are_entity_tags, entities_of
from briskbert.tasks.tagging.texts import TextWindows
from briskbert.tasks.tagging.truth import Truth
from briskbert.tasks.task import Logits, Results, Scorer


@dataclass(frozen=True)
class TaggedWindows(TextWindows):
    sources: Sequence[Tagged] = ()
    truths: Sequence[Truth] = ()


class Decoder:
    """Sees a set's batches in order, and keeps two numbers for each token."""

    def __init__(self, windows: TextWindows, labels: Sequence[str]) -> None:
        self._windows, self._labels, self.finds_entities = windows, labels, are_entity_tags(labels)
        self._seen, self._best, self._probabilities = 0, list[Array](), list[Array]()

    def add(self, batch: Batch, logits: Logits) -> None:
        probabilities = softmax(logits["tags"][self._windows.tagged_rows(self._seen, batch.offsets)])
        self._best.append(probabilities.argmax(1))
        self._probabilities.append(probabilities.max(1))
        self._seen += len(batch.examples)

    def found(self, words_of_rows: Sequence[Array]) -> Iterator[dict[Entity, float]]:
        """For each text: its entities in these words, each with the mean probability of its tags."""
        ends = np.cumsum(self._windows.texts.tokens.lengths[self._windows.rows])[:-1]
        parts = (np.split(np.concatenate(part), ends) for part in (self._best, self._probabilities))
        for words, best, probabilities in zip(words_of_rows, *parts, strict=True):
            tags = [self._labels[best[token]] if token >= 0 else OUTSIDE for token in words[:, 0].tolist()]
            plain = (Entity(tag, at, at + 1) for at, tag in enumerate(tags) if words[at, 0] >= 0)
            entities = entities_of(tags) if self.finds_entities else plain
            yield {each: float(probabilities[words[each.start : each.end, 0]].mean()) for each in entities}


def shown(entity: Entity, words: Array, text: str) -> dict[str, Any]:
    start, end = int(words[entity.start, 1]), int(words[entity.end - 1, 2])
    return {"label": entity.label, "text": text[start:end], "start": start, "end": end}


def entity_scores(truths: Sequence[Sequence[Entity]], found: Sequence[Sequence[Entity]]) -> dict[str, Any]:
    """An entity is right if its type, its first word and its last word all are."""
    right = [set(truth).intersection(predicted) for truth, predicted in zip(truths, found, strict=True)]
    counts = [Counter(entity.label for text in texts for entity in text) for texts in (right, found, truths)]
    names = sorted(counts[1] | counts[2])
    by_type = per_class(names, *([count[name] for name in names] for count in counts))
    return precision_recall_f1(*(count.total() for count in counts)) | {"per_class": by_type}


class TagScorer(Scorer):
    reads_logits = True

    def __init__(self, windows: TaggedWindows, labels: Sequence[str]) -> None:
        self._windows, self._decoder = windows, Decoder(windows, labels)

    def add(self, batch: Batch, logits: Logits) -> None:
        self._decoder.add(batch, logits)

    def finish(self, tallies: Tallies) -> Results:
        rows, sources, truths = self._windows.rows.tolist(), self._windows.sources, self._windows.truths
        found = dict(zip(rows, self._decoder.found([truths[row].words for row in rows]), strict=True))
        predictions = {
            str(row): [
                shown(entity, truths[row].words, sources[row].text) | {"probability": p}
                for entity, p in entities.items()
            ]
            for row, entities in found.items()
        }
        results = Results({"examples": len(rows)}, {"predictions.json": predictions})
        if labelled := {row: entities for row in rows if (entities := truths[row].entities) is not None}:
            scores = entity_scores(list(labelled.values()), [list(found[row]) for row in labelled])
            if not self._decoder.finds_entities:
                scores = {"accuracy": scores["recall"], "per_class": scores["per_class"]}
            results.scores = {"examples": len(labelled)} | scores | {"loss": tallies["tags"].mean_loss}
            results.mistakes = [mistake for row in labelled for mistake in self._mistakes(row, found[row])]
        return results

    def _mistakes(self, row: int, found: dict[Entity, float]) -> Iterator[dict[str, Any]]:
        """A row for each stretch of words whose type differs. `truth` or `prediction` is empty where it has none."""
        text, truth = self._windows.sources[row].text, self._windows.truths[row]
        true = set(truth.entities or ())
        missed, extra = (
            {each[1:]: each for each in sorted(part)} for part in (true - found.keys(), found.keys() - true)
        )
        for stretch in sorted(missed.keys() | extra.keys()):
            words = shown(Entity("", *stretch), truth.words, text)
            yield {
                "id": str(row),
                "text": text[max(0, words["start"] - 100) : words["end"] + 100],
                "words": words["text"],
                "truth": missed[stretch].label if stretch in missed else None,
                "prediction": extra[stretch].label if stretch in extra else None,
                "probability": found[extra[stretch]] if stretch in extra else None,
            }
