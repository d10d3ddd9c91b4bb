"""BERT's WordPiece tokenizer, with its vocabulary and its casing."""

import hashlib
import logging
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from briskbert.base import limits
from briskbert.base.errors import InputError, first_line
from briskbert.base.files import user_path, write_json, write_text
from briskbert.base.hub import ModelFiles, is_hub_name
from briskbert.base.json_text import parse_json
from briskbert.base.text import read_text, whole_lines
from briskbert.data.examples import Array, Example
from briskbert.data.tokenizer_files import (
    SPECIAL_TOKENS,
    OtherTokenizer,
    add_listed_tokens,
    check_class,
    check_pipeline,
    read_settings,
    runs_the_file,
)

log = logging.getLogger(__name__)

GOOGLE_UNK_ID = 100
_PLACEHOLDER = re.compile(r"\[.+\]|<.+>")  # [MASK], [unused7], <S>


class Tokenizer:
    def __init__(
        self,
        tokens: Sequence[str],
        lower_case: bool,
        source: str = "the vocabulary",
        *,
        strip_accents: bool | None = None,
        split_chinese: bool = True,
        added: Sequence[tokenizers.AddedToken] = (),
        cuts_left: bool = False,
        longest: int | None = None,
    ) -> None:
        self.tokens = list(tokens)
        self.lower_case = lower_case
        self.source = source
        self.cuts_left, self.longest = cuts_left, longest  # the side at which a long text is cut, and the stated length
        self._details: dict[str, Any] = {"strip_accents": strip_accents, "split_chinese": split_chinese, "added": added}
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.unk, self.cls, self.sep = (self.special_id(token) for token in ("[UNK]", "[CLS]", "[SEP]"))
        self.backend = tokenizers.Tokenizer(models.WordPiece(self.ids, unk_token="[UNK]"))
        self.backend.normalizer = normalizers.BertNormalizer(
            lowercase=lower_case, strip_accents=strip_accents, handle_chinese_chars=split_chinese
        )
        self.backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        self.backend.post_processor = processors.TemplateProcessing(
            single="[CLS] $A [SEP]",
            pair="[CLS] $A [SEP] $B:1 [SEP]:1",
            special_tokens=[("[CLS]", self.cls), ("[SEP]", self.sep)],
        )
        self.backend.decoder = decoders.WordPiece()
        self.backend.add_special_tokens([token for token in SPECIAL_TOKENS if token in self.ids])
        self.backend.add_tokens(list(added))

    def __len__(self) -> int:
        return len(self.tokens)

    def special_id(self, token: str) -> int:
        if token not in self.ids:
            raise InputError(
                f"{self.source}: the vocabulary has no {token}. Use a BERT vocabulary, or add the line {token}."
            )
        return self.ids[token]

    def with_casing(self, lower_case: bool | None) -> "Tokenizer":
        """Under the casing that a flag asks for, with a warning if it contradicts the vocabulary."""
        if lower_case in (None, self.lower_case):
            return self
        harm = "its capitalised tokens will never be used" if lower_case else "capitalised words will become [UNK]"
        log.warning(
            f"--do-lower-case {str(lower_case).lower()} contradicts {self.source}, which is "
            f"{'uncased' if self.lower_case else 'cased'}: {harm}. Leave the flag out to follow the vocabulary."
        )
        return self._changed(self.tokens, bool(lower_case))

    def with_accents(self, strip: bool | None) -> "Tokenizer":
        return (
            self
            if strip in (None, self.strips_accents)
            else self._changed(self.tokens, self.lower_case, strip_accents=strip)
        )

    @property
    def strips_accents(self) -> bool:
        stated = self._details["strip_accents"]
        return self.lower_case if stated is None else bool(stated)

    def _changed(self, tokens: Sequence[str], lower_case: bool, **details: Any) -> "Tokenizer":
        lengths: dict[str, Any] = {"cuts_left": self.cuts_left, "longest": self.longest}
        return Tokenizer(tokens, lower_case, self.source, **self._details | lengths | details)

    def cropped(self, rows: int) -> "Tokenizer":
        """With only the tokens that a word table of so many rows holds."""
        if rows >= len(self):
            return self
        added = [token for token in self._details["added"] if self.ids[token.content] < rows]
        return self._changed(self.tokens[:rows], self.lower_case, added=added)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr((self.tokens, self.lower_case, self._details)).encode()).hexdigest()

    @cached_property
    def is_word(self) -> Array:
        """[tokens] bool: not a special token or a placeholder."""
        return np.array([bool(token) and not _PLACEHOLDER.fullmatch(token) for token in self.tokens])

    @cached_property
    def continues_word(self) -> Array:
        """[tokens] bool: a `##` piece."""
        return np.array([token.startswith("##") and len(token) > 2 for token in self.tokens])

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without [CLS] and [SEP], on all cores."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def cut(self, ids: Array, most: int) -> Array:
        return ids[max(0, len(ids) - most) :] if self.cuts_left else ids[:most]

    def frame(self, first: Array, second: Array | None = None) -> Example:
        """[CLS] first [SEP], and then second [SEP] as segment 1."""
        end = len(first) + 2
        ids = np.full(end if second is None else end + len(second) + 1, self.sep, np.int64)
        ids[0], ids[1 : end - 1] = self.cls, first
        if second is not None:
            ids[end:-1] = second
        segments = np.zeros_like(ids)
        segments[end:] = 1
        return Example(ids, segments)

    def save(self, folder: Path, longest: int) -> None:
        """The files that transformers reads."""
        write_text(folder / "vocab.txt", "".join(f"{token}\n" for token in self.tokens))
        write_text(folder / "tokenizer.json", self.backend.to_str())
        settings = {
            "tokenizer_class": "BertTokenizer",
            "do_lower_case": self.lower_case,
            "strip_accents": self._details["strip_accents"],
            "tokenize_chinese_chars": self._details["split_chinese"],
            "model_max_length": longest,
            "truncation_side": "left" if self.cuts_left else "right",
        }
        write_json(folder / "tokenizer_config.json", settings)


def looks_uncased(tokens: Sequence[str]) -> bool:
    """A large uncased vocabulary may have been given a few capitalised terms; a cased one has thousands."""
    capitalised = sum(token != token.lower() and not _PLACEHOLDER.fullmatch(token) for token in tokens)
    return capitalised <= (len(tokens) // 500 if len(tokens) > 5000 else 0)


def load_tokenizer(name: str) -> Tokenizer:
    """From a vocab.txt, a tokenizer.json, a model or run folder, or a hub name."""
    path = user_path(name)
    if path.is_file():
        settings = read_settings(ModelFiles(path.parent), path) if path.name == "vocab.txt" else {}
        return _from_file(path, settings | {"tokenizer_class": None})  # a word list that is named is meant for BERT's
    if not path.is_dir() and not is_hub_name(name):
        raise InputError(f"{name}: no such vocabulary file. Check the path, or leave out --vocab-file.")
    folder = path / "model" if (path / "model").is_dir() else path
    tokenizer = find_tokenizer(ModelFiles(folder if path.is_dir() else name))
    if tokenizer is None:
        raise InputError(f"{name}: holds no vocab.txt or tokenizer.json. Give --vocab-file the vocabulary itself.")
    return tokenizer


def find_tokenizer(files: ModelFiles, model_config: dict[str, Any] | None = None) -> Tokenizer | None:
    """`model_config` is the model's config.json, which may name the tokenizer's class."""
    path = files.first("tokenizer.json", "vocab.txt")
    if path is None:
        return None
    tokenizer = _from_file(
        path, {"tokenizer_class": (model_config or {}).get("tokenizer_class")} | read_settings(files, path)
    )
    tokenizer.source = f"{files}/{path.name}"
    return tokenizer


def _from_file(path: Path, settings: dict[str, Any]) -> Tokenizer:
    check_class(settings, path)
    if path.suffix.lower() == ".json":
        return parse_tokenizer(read_text(path), path, settings)
    tokens = [line.strip(" \t\n") for line in whole_lines(path, limits.SETTINGS_BYTES)]
    while tokens and not tokens[-1]:
        tokens.pop()
    return _configured(tokens, [], settings, path)


def _configured(
    tokens: list[str], added: list[tokenizers.AddedToken], settings: dict[str, Any], path: Path
) -> Tokenizer:
    add_listed_tokens(tokens, added, settings, path)
    accents, longest = settings.get("strip_accents"), settings.get("model_max_length", settings.get("max_len"))
    return Tokenizer(
        tokens,
        bool(settings.get("do_lower_case", looks_uncased(tokens))),
        str(path),
        strip_accents=None if accents is None else bool(accents),
        split_chinese=bool(settings.get("tokenize_chinese_chars", True)),
        added=added,
        cuts_left=str(settings.get("truncation_side")).lower() == "left",
        longest=longest if isinstance(longest, int) and longest > 4 else None,
    )


def parse_tokenizer(text: str, path: Path, settings: dict[str, Any] | None = None) -> Tokenizer:
    """From the text of a tokenizer.json. As in BertTokenizer, the `settings` of tokenizer_config.json beat its own."""
    content = parse_json(text, path)
    try:
        stored = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises the base class
        raise InputError(f"{path}: not a tokenizer.json ({first_line(error)}). Give the model's vocab.txt.") from None
    normalizer = content.get("normalizer") or {}
    if not isinstance(stored.model, models.WordPiece):
        raise OtherTokenizer(path, f"its tokenizer is {type(stored.model).__name__} and not WordPiece")
    stored.no_padding()
    stored.no_truncation()
    frame = stored.post_process(
        stored.encode("", add_special_tokens=False), stored.encode("", add_special_tokens=False)
    )
    check_pipeline(content, settings or {}, (frame.tokens, frame.type_ids), path)
    by_id = {index: token for token, index in stored.get_vocab().items()}
    if max(by_id, default=0) > 2 * len(by_id):
        raise InputError(f"{path}: most ids have no token. Give the model's vocab.txt.")
    tokens = [by_id.get(index, f"[gap{index}]") for index in range(max(by_id, default=-1) + 1)]
    added = [
        token for _, token in sorted(stored.get_added_tokens_decoder().items()) if token.content not in SPECIAL_TOKENS
    ]
    names = {
        "lowercase": "do_lower_case",
        "strip_accents": "strip_accents",
        "handle_chinese_chars": "tokenize_chinese_chars",
    }
    switches = {ours: normalizer[theirs] for theirs, ours in names.items() if theirs in normalizer}
    switches["truncation_side"] = (content.get("truncation") or {}).get("direction")
    stated = {
        key: value for key, value in (settings or {}).items() if not (key in names.values() and runs_the_file(settings))
    }
    return _configured(tokens, added, switches | stated, path)
