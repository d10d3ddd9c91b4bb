"""Pretraining TFRecords as Google and Graphcore write them, plain or packed."""

import os
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from google.protobuf.message import DecodeError

from briskbert.base.errors import InputError, some_of
from briskbert.base.files import checksum
from briskbert.base.protobuf import masked_crc32c, message_classes
from briskbert.data.cache import Cache, Facts, fingerprint
from briskbert.data.examples import IGNORED, Array, Example

_HEADER = struct.Struct("<QI")  # the record's length, and a checksum of that length
_LARGEST_RECORD = 2**24


@cache
def _example_class() -> Any:
    return message_classes(
        {
            "Example": [(1, "Features", "features")],
            "Features": [(1, "Entry*", "feature")],
            "Entry": [(1, "string", "key"), (2, "Feature", "value")],
            "Feature": [(2, "Floats", "floats"), (3, "Integers", "integers")],
            "Floats": [(1, "float*", "value")],
            "Integers": [(1, "int64*", "value")],
        }
    )["Example"]


def looks_like_tfrecord(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == masked_crc32c(head[:8])


def _read_record(stream: IO[bytes]) -> bytes:
    header = stream.read(_HEADER.size)
    if not looks_like_tfrecord(header) or (length := _HEADER.unpack(header)[0]) > _LARGEST_RECORD:
        raise ValueError("its header is damaged or cut short")
    data = stream.read(length)
    if stream.read(4) != struct.pack("<I", masked_crc32c(data)):
        raise ValueError("its checksum is wrong or it is cut short")
    return data


def _features(record: bytes) -> dict[str, Array]:
    entries = _example_class().FromString(record).features.feature
    return {entry.key: np.array(entry.value.integers.value or entry.value.floats.value) for entry in entries}


def _plain(features: dict[str, Array]) -> Iterator[Example]:
    length = np.count_nonzero(features["input_mask"])
    weights = features.get("masked_lm_weights", features["masked_lm_ids"]) > 0
    labels = {
        "mlm": features["masked_lm_ids"][weights],
        "nsp": features.get("next_sentence_labels", np.array([IGNORED])),
    }
    yield Example(
        features["input_ids"][:length],
        features["segment_ids"][:length],
        labels,
        features["masked_lm_positions"][weights],
    )


def _packed(features: dict[str, Array]) -> Iterator[Example]:
    """The input mask numbers a row's sequences from 1. Their [CLS] tokens and next-sentence labels stand at the end."""
    owners, positions = features["packed_input_mask"], features["packed_position_ids"]
    masked = features["packed_masked_lm_positions"]
    next_sentence = np.where(
        features["packed_next_sentence_mask"] > 0, features["packed_next_sentence_labels"], IGNORED
    )
    for owner in np.unique(owners[owners > 0]):
        slots = np.flatnonzero(owners == owner)
        slots = slots[np.argsort(positions[slots])]
        if (positions[slots] != np.arange(len(slots))).any():
            raise ValueError(f"the positions of its sequence {owner} have gaps")
        in_sequence = (features["packed_masked_lm_mask"] > 0) & (owners[masked] == owner)
        from_end = slots[0] - len(owners)
        label = next_sentence[from_end if from_end >= -len(next_sentence) else int(owner) - 1]
        labels = {"mlm": features["packed_masked_lm_ids"][in_sequence], "nsp": np.array([label])}
        yield Example(
            features["packed_input_ids"][slots],
            features["packed_segment_ids"][slots],
            labels,
            positions[masked[in_sequence]],
        )


def _check(example: Example) -> Example:
    arrays = example.ids, example.segments, example.masked, example.labels["mlm"]
    if any(array.size and (array.dtype.kind != "i" or array.min() < 0) for array in arrays):
        raise ValueError("it has a negative or fractional id")
    example.masked, example.labels["mlm"] = example.masked.astype(np.int64), example.labels["mlm"].astype(np.int64)
    if not 0 < len(example) == len(example.segments) or example.masked.max(initial=0) >= len(example):
        raise ValueError("its features disagree in length")
    if (
        example.labels["nsp"].dtype.kind != "i"
        or example.labels["nsp"].tolist() not in ([IGNORED], [0], [1])
        or example.segments.max() > 1
    ):
        raise ValueError("a segment or its next-sentence label is not 0 or 1")
    return example


class TfRecords:
    """One example for each sequence. The cached index holds a record's offset and the sequence's place in it."""

    def __init__(self, path: Path, length: int, cache: Cache) -> None:
        self.path = path
        entry = cache.get("tfrecord", fingerprint([path]), self._make_index)
        self._index = entry.array("index.bin", "<i8").reshape(-1, 2)
        if entry.facts["longest"] > length:
            raise InputError(
                f"{path}: it has sequences of {entry.facts['longest']} tokens, but --sequence-length is {length}. "
                f"Use --sequence-length {entry.facts['longest']} or more."
            )

    def __len__(self) -> int:
        return len(self._index)

    def digest(self) -> str:
        return checksum(self.path)

    def example(self, index: int, epoch: int) -> Example:
        offset, place = self._index[index].tolist()
        with open(self.path, "rb") as stream:
            stream.seek(offset)
            return self._examples(stream)[place]

    def _examples(self, stream: IO[bytes]) -> list[Example]:
        place = f"{self.path}, record at byte {stream.tell():,}"
        features: dict[str, Array] = {}
        try:
            features = _features(_read_record(stream))
            return [_check(example) for example in (_packed if "packed_input_ids" in features else _plain)(features)]
        except KeyError as error:
            raise InputError(
                f"{place}: no feature {error}, only {some_of(sorted(features), 9)}. Give BERT pretraining records."
            ) from None
        except (ValueError, IndexError, DecodeError) as error:
            raise InputError(f"{place}: {error}. Copy or write the file again.") from None

    def _make_index(self, folder: Path) -> Facts:
        longest = 0
        with open(self.path, "rb") as stream, open(folder / "index.bin", "wb") as index:
            while (offset := stream.tell()) < os.fstat(stream.fileno()).st_size:
                for place, example in enumerate(self._examples(stream)):
                    index.write(struct.pack("<qq", offset, place))
                    longest = max(longest, len(example))
        return {"longest": longest}
