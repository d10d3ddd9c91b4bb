"""What a file says about each text, laid onto the text's words and tokens."""

import itertools
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from briskbert.base.errors import InputError, did_you_mean, some_of
from briskbert.data.examples import IGNORED, Array
from briskbert.data.readers.tagged import Tagged
from briskbert.tasks.classification.labels import label_key
from briskbert.tasks.tagging.schemes import OUTSIDE, Entity, are_entity_tags, entities_of, has_prefix, parts_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Truth:
    """A text is scored on the file's words or, for spans, on ours. With plain tags, each word is an entity."""

    words: Array  # [words, 3]: the first token, or -1 if the tokenizer drops the word; the start; the end
    entities: list[Entity] | None  # in words. None if the text is unlabelled


def marks_entities(texts: Sequence[Tagged]) -> bool:
    """Or else the tags are plain ones. A tag that fits neither is refused."""
    counts = Counter(tag for text in texts for tag in text.tags or ())
    if not counts:
        return True
    prefixed = sum(count for tag, count in counts.items() if has_prefix(tag))
    bare = {tag: count for tag, count in counts.items() if not has_prefix(tag) and parts_of(tag)[0] != OUTSIDE}
    if all(tag.lstrip("-").isdecimal() for tag in counts):
        first = next(text for text in texts if text.tags)
        raise InputError(
            f"{first.place()}: the tags are numbers. Say what they mean in --label-names, as in O B-PER I-PER."
        )
    is_entities = are_entity_tags(counts) or prefixed > sum(bare.values())
    for text in texts if (is_entities and prefixed and bare) or "" in counts else ():
        for word, tag in enumerate(text.tags or ()):
            if tag in bare:
                advice = did_you_mean(tag, counts.keys() - bare.keys()) or " Correct it."
                raise InputError(f"{text.place(word)}: {tag!r} is not a tag such as O, B-PER or I-PER.{advice}")
    return is_entities


def labels_in(texts: Sequence[Tagged], is_entities: bool) -> list[str]:
    """The type of each entity's word or span, or each plain tag."""
    tags = [tag for text in texts for tag in text.tags or ()]
    types = [label for tag in tags if (label := parts_of(tag)[1])] if is_entities else tags
    return types + [span.label for text in texts for span in text.spans or ()]


class Aligner:
    """`names` gives the one spelling of each label, by its key."""

    def __init__(self, is_entities: bool, names: dict[str, str]) -> None:
        self._is_entities, self._names = is_entities, names
        self._cutting: list[str] = []
        self._overlapping: list[str] = []
        self._blank: list[str] = []

    def _name(self, label: str) -> str:
        if label not in self._names:
            self._names[label] = self._names.get(label_key(label), label)
        return self._names[label]

    def truth(self, text: Tagged, words: Array) -> Truth:
        """`words` are ours."""
        if text.tags is None:
            return Truth(words, None if text.spans is None else self._from_spans(text, words))
        if self._is_entities:
            parts = (parts_of(tag) for tag in text.tags)
            entities = entities_of([f"{place}-{self._name(label)}" if label else OUTSIDE for place, label in parts])
        else:
            entities = [Entity(self._name(tag), at, at + 1) for at, tag in enumerate(text.tags)]
        lengths = np.array([len(word) for word in text.words], np.int64)
        ends = np.cumsum(lengths + 1) - 1
        following = np.concatenate([words, [[-1, len(text.text) + 1, 0]]])[
            words[:, 2].searchsorted(ends - lengths, "right")
        ]
        tokens = np.where(following[:, 1] < ends, following[:, 0], -1)
        return Truth(np.stack([tokens, ends - lengths, ends], 1), entities)

    def _from_spans(self, text: Tagged, words: Array) -> list[Entity]:
        entities = []
        for label, start, end in text.spans or ():
            first, after = int(words[:, 2].searchsorted(start, "right")), int(words[:, 1].searchsorted(end))
            if first >= after:
                self._blank.append(text.place())
                continue
            if words[first, 1] < start or words[after - 1, 2] > end:
                self._cutting.append(f"{text.text[start:end][:40]!r} in {text.place()}")
            entities.append(Entity(self._name(label), first, after))
        return list(dict.fromkeys(entities))

    def token_labels(
        self, text: Tagged, truth: Truth, words: Array, tokens: int, outputs: dict[tuple[str, str], int]
    ) -> Array:
        """[tokens]. Each of our words gets a label, as `predict` reads each. One word of the file may be several."""
        labels = np.full(tokens, IGNORED)
        if truth.entities is None:
            return labels
        by_word, taken = np.full(len(words), outputs.get((OUTSIDE, ""), IGNORED)), np.zeros(len(words), bool)
        for entity in sorted(truth.entities, key=lambda each: each.start - each.end):  # the longer of two is learned
            start, end = truth.words[entity.start, 1], truth.words[entity.end - 1, 2]
            first, after = words[:, 2].searchsorted(start, "right"), words[:, 1].searchsorted(end)
            if taken[first:after].any():
                self._overlapping.append(text.place())
            elif first < after:
                places = "S" if after - first == 1 else itertools.chain("B", "I" * (after - first - 2), "E")
                by_word[first:after] = [outputs.get((place, entity.label), IGNORED) for place in places]
                taken[first:after] = True
        labels[words[:, 0]] = by_word
        return labels

    def report(self) -> None:
        fates = {
            "cut through a word, and are widened to whole words": self._cutting,
            "overlap a longer or an earlier one. They are scored, but cannot be learned": self._overlapping,
            "hold no word, and are left out": self._blank,
        }
        for fate, places in fates.items():
            if places:
                log.warning(f"{len(places):,} spans {fate}: {some_of(places, 3)}.")
