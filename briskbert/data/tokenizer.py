"""A tokenizer: the library's own object, the settings that came with it, and what training needs to know of it."""

import copy
import hashlib
import itertools
import json
import logging
import re
import string
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import models, normalizers

from briskbert.base.errors import InputError
from briskbert.base.files import write_json, write_text
from briskbert.data.examples import Array, Example
from briskbert.data.tokenizer_classes import (
    BERT_SWITCHES,
    ROLES,
    SPECIAL_TOKENS,
    WORDPIECE,
    OtherTokenizer,
    Settings,
    class_named,
    parts_of,
)

log = logging.getLogger(__name__)

GOOGLE_UNK_ID = 100
PLACEHOLDER = re.compile(r"\[.+\]|<.+>")  # in a WordPiece vocabulary: [MASK], [unused7], <S>
_WORD_MARKS = {"ByteLevel": ("Ġ", "Ċ", "ĉ"), "Metaspace": ("▁",)}  # white space, as each splitter writes it


@dataclass(frozen=True)
class Template:
    """Where the special tokens go: `[CLS] A [SEP] B [SEP]` for BERT, and `<s> A </s></s> B </s>` for RoBERTa."""

    single: tuple[Array, ...]  # the ids before and after the text
    pair: tuple[Array, ...]  # before, between and after
    second_segment: int  # the segment number of B and of what follows it
    between_in_first: int  # how many of the tokens between the texts are still in segment 0

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer, word: str, has_segments: bool) -> "Template":
        """Read off the tokenizer's own encoding of `word`, alone and as a pair. Raises ValueError if none fits."""
        text = np.array(backend.encode(word, add_special_tokens=False).ids)
        single, pair = backend.encode(word), backend.encode(word, word)
        around_one, around_two = _special_runs(single), _special_runs(pair)
        if (len(around_one), len(around_two)) != (2, 3) or not (len(around_one[0]) and len(around_two[0])):
            raise ValueError("it does not begin a sequence with a special token, or does not separate a pair")
        segments = pair.type_ids if has_segments else [0] * len(pair)
        in_first = min(segments.count(0) - len(around_two[0]) - len(text), len(around_two[1]))
        template = cls(around_one, around_two, segments[-1], in_first)
        framed = template.frame(text, text)
        if in_first < 0 or (framed.ids.tolist(), framed.segments.tolist()) != (pair.ids, segments):
            raise ValueError(f"it lays a pair out as {pair.tokens} with the segments {segments}")
        return template

    def overhead(self, paired: bool) -> int:
        """The number of special tokens."""
        return sum(map(len, self.pair if paired else self.single))

    def second_starts_at(self, first_length: int) -> int:
        return len(self.pair[0]) + first_length + len(self.pair[1])

    def frame(self, first: Array, second: Array | None = None) -> Example:
        if second is None:
            parts = [self.single[0], first, self.single[1]]
        else:
            parts = [self.pair[0], first, self.pair[1], second, self.pair[2]]
        ids = np.concatenate(parts, dtype=np.int64, casting="unsafe")
        segments = np.zeros(len(ids), np.int64)
        if second is not None:
            segments[len(self.pair[0]) + len(first) + self.between_in_first :] = self.second_segment
        return Example(ids, segments)


def _special_runs(encoding: tokenizers.Encoding) -> tuple[Array, ...]:
    """The ids that stand before, between and after the texts."""
    runs: list[list[int]] = [[]]
    marked = zip(encoding.special_tokens_mask, encoding.ids, strict=True)
    for is_special, run in itertools.groupby(marked, lambda token: token[0]):
        if is_special:
            runs[-1] += [token for _, token in run]
        else:
            runs.append([])
    return tuple(np.array(run, np.int64) for run in runs)


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        settings: Settings,
        source: str,
        tokens: Sequence[str],
        learned: bool = False,
    ) -> None:
        """`settings` name the class and the special tokens. `tokens` are in the order of their ids."""
        self.backend, self.settings, self.source, self.tokens = backend, settings, source, list(tokens)
        self._learned = learned
        special = [settings[role] for role in ROLES if role in settings]
        self.special_ids = {token: at for token in special if (at := backend.token_to_id(token)) is not None}
        self.unk = self.special_ids.get(settings.get("unk_token"), -1)  # a byte-level vocabulary needs none
        self.is_wordpiece = isinstance(backend.model, models.WordPiece)
        self.cuts_left = str(settings.get("truncation_side")).lower() == "left"
        longest = settings.get("model_max_length")
        self.longest: int | None = longest if isinstance(longest, int) and longest > 4 else None
        try:
            word = next(token for token in ("a", *self.tokens) if self.encode([token])[0])
            self.template = Template.of(backend, word, "token_type_ids" in settings["model_input_names"])
        except Exception as error:  # the library raises the base class
            raise OtherTokenizer(source, f"its tokenizer is unusual ({error})") from None
        backend.encode_special_tokens = bool(settings.get("split_special_tokens"))  # [SEP] in a text is then plain text

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    @property
    def mask_token(self) -> str:
        if "mask_token" not in self.settings:
            raise InputError(
                f"{self.source}: the vocabulary has no [MASK]. Add it, or use a masked model's vocabulary."
            )
        return str(self.settings["mask_token"])

    def _normalised(self, text: str) -> str:
        return self.backend.normalizer.normalize_str(text) if self.backend.normalizer else text

    @property
    def lower_case(self) -> bool:
        return "A" not in self._normalised("A")

    @property
    def strips_accents(self) -> bool:
        return self._normalised("é").endswith("e")

    def with_casing(self, lower_case: bool | None) -> "Tokenizer":
        """Under the casing that a flag asks for, with a warning if it contradicts the vocabulary."""
        if lower_case in (None, self.lower_case):
            return self
        changed = self._switched("do_lower_case", lower_case)
        if changed is not self:
            harm = "its capitalised tokens will never be used" if lower_case else "capitalised words will become [UNK]"
            log.warning(
                f"--do-lower-case {str(lower_case).lower()} contradicts {self.source}, which is "
                f"{'uncased' if self.lower_case else 'cased'}: {harm}. Leave the flag out to follow the vocabulary."
            )
        return changed

    @cached_property
    def in_lower_case(self) -> "Tokenizer":
        """With sentence-transformers' do_lower_case, which leaves a special token such as [SEP] whole."""
        backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return Tokenizer(backend, self.settings, self.source, self.tokens)

    def with_accents(self, strip: bool | None) -> "Tokenizer":
        return self if strip in (None, self.strips_accents) else self._switched("strip_accents", strip)

    def _switched(self, key: str, value: bool | None) -> "Tokenizer":
        if not isinstance(self.backend.normalizer, normalizers.BertNormalizer):
            log.warning(f"No effect here: --{key.replace('_', '-')} ({self.source} has no such switch).")
            return self
        content = json.loads(self.backend.to_str())
        content["normalizer"][BERT_SWITCHES[key]] = value
        return self._rebuilt(content, self.settings | {key: value}, self.tokens)

    def cropped(self, rows: int) -> "Tokenizer":
        """With only the tokens that a word table of so many rows holds."""
        if rows >= len(self):
            return self
        if not self.is_wordpiece or max(self.special_ids.values(), default=0) >= rows:
            raise InputError(f"--vocab-length {rows} cuts off special tokens or merges of {self.source}. Leave it out.")
        content = json.loads(self.backend.to_str())
        content["model"]["vocab"] = {token: at for token, at in content["model"]["vocab"].items() if at < rows}
        content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] < rows]
        settings = {key: value for key, value in self.settings.items() if not key.endswith("_special_tokens")}
        return self._rebuilt(content, settings, self.tokens[:rows])

    def _rebuilt(self, content: Settings, settings: Settings, tokens: Sequence[str]) -> "Tokenizer":
        return Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(content)), settings, self.source, tokens)

    @property
    def _is_berts(self) -> bool:
        is_wordpiece_class = class_named(self.settings["tokenizer_class"], self.source) is WORDPIECE
        return is_wordpiece_class and set(self.special_ids) <= set(SPECIAL_TOKENS)

    @cached_property
    def fingerprint(self) -> str:
        """For the keys of prepared data. BERT's own is stated as release 0.1.0 did, so that its entries are found."""
        splits = self.backend.encode_special_tokens
        if splits or not self._is_berts:
            return hashlib.sha256((self.backend.to_str() + "split" * splits).encode()).hexdigest()
        added = sorted(self.backend.get_added_tokens_decoder().items())
        details = {
            "strip_accents": self.settings["strip_accents"],
            "split_chinese": self.settings["tokenize_chinese_chars"],
            "added": () if self._learned else [token for _, token in added if token.content not in SPECIAL_TOKENS],
        }
        return hashlib.sha256(repr((self.tokens, self.lower_case, details)).encode()).hexdigest()

    @cached_property
    def is_word(self) -> Array:
        """[tokens] bool: not a special token or a placeholder."""
        if self.is_wordpiece:
            is_word = np.array([bool(token) and not PLACEHOLDER.fullmatch(token) for token in self.tokens])
        else:
            is_word = np.ones(len(self), bool)
            is_word[[at for at, token in self.backend.get_added_tokens_decoder().items() if token.special]] = False
        is_word[np.concatenate([list(self.special_ids.values()), *self.template.pair]).astype(int)] = False
        return is_word

    @cached_property
    def continues_word(self) -> Array:
        """[tokens] bool. WordPiece marks such a piece, as with `##`. The others mark the space before a word."""
        if prefix := getattr(self.backend.model, "continuing_subword_prefix", None):
            return np.array([token.startswith(prefix) and token != prefix for token in self.tokens])
        marks = [mark for part in parts_of(self.backend.pre_tokenizer) for mark in _WORD_MARKS.get(part["type"], ())]
        starts = (*marks, *string.punctuation)
        return np.array([bool(marks) and not token.startswith(starts) for token in self.tokens])

    def text_of(self, token: int) -> str:
        """One token as a person reads it. A WordPiece keeps its `##`."""
        return self.tokens[token] if self.is_wordpiece else self.backend.decode([token], skip_special_tokens=False)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without the template's special tokens, on all cores."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    @cached_property
    def cutting_other_side(self) -> "Tokenizer":
        other = copy.copy(self)
        other.cuts_left = not self.cuts_left
        return other

    def cut(self, ids: Array, most: int) -> Array:
        return ids[max(0, len(ids) - most) :] if self.cuts_left else ids[:most]

    def save(self, folder: Path, longest: int, long_texts: str | None = None, segments: bool = True) -> None:
        """The files that transformers reads. It can keep the head or the tail of a long text."""
        side = {"head": "right", "tail": "left"}.get(long_texts or "")
        cutting: Settings = {"model_max_length": longest}
        cutting |= {"truncation_side": side} if side else {}
        if not segments:  # which the model would refuse
            cutting["model_input_names"] = ["input_ids", "attention_mask"]
        if self._is_berts:
            write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))
        write_text(folder / "tokenizer.json", self.backend.to_str())
        write_json(folder / "tokenizer_config.json", self.settings | cutting)
