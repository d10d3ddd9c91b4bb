"""Loading a tokenizer from tokenizer.json, vocab.txt, vocab.json and merges.txt, or a SentencePiece file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from briskbert.base import limits
from briskbert.base.errors import InputError, first_line
from briskbert.base.files import user_path
from briskbert.base.hub import ModelFiles, is_hub_name
from briskbert.base.text import read_json_object, read_text, whole_lines
from briskbert.data import sentencepiece_file
from briskbert.data.tokenizer import PLACEHOLDER, Tokenizer
from briskbert.data.tokenizer_classes import (
    AS_IT_IS,
    BERT_SWITCHES,
    ROBERTA_SPECIAL_TOKENS,
    ROLES,
    SPECIAL_TOKENS,
    WORDPIECE,
    OtherTokenizer,
    Settings,
    class_named,
)

_CLASS_OF_FILE = {"vocab.txt": "BertTokenizer", "vocab.json": "RobertaTokenizer", **sentencepiece_file.CLASS_OF_FILE}
_STALE_KEYS = ("added_tokens_decoder", "auto_map", "max_len", "name_or_path", "is_local", "local_files_only")


def load_tokenizer(name: str) -> Tokenizer:
    """From one of its files, a model or run folder, or a hub name."""
    path = user_path(name)
    if path.is_file():
        files = ModelFiles(path.parent)
        settings = _read_settings(files, True) if path.name in _CLASS_OF_FILE else {}
        return _from_file(files, path, settings | {"tokenizer_class": None})  # a file that is named speaks for itself
    if not path.is_dir() and not is_hub_name(name):
        raise InputError(f"{name}: no such vocabulary file. Check the path, or leave out --vocab-file.")
    folder = path / "model" if (path / "model").is_dir() else path
    tokenizer = find_tokenizer(ModelFiles(folder if path.is_dir() else name))
    if tokenizer is None:
        raise InputError(f"{name}: holds no vocab.txt or tokenizer.json. Give --vocab-file the vocabulary itself.")
    return tokenizer


def find_tokenizer(files: ModelFiles, usual_class: str | None = None) -> Tokenizer | None:
    """`usual_class` is the one that the model's config.json implies."""
    path = files.first("tokenizer.json", *_CLASS_OF_FILE)
    if path is None:
        return None
    settings = _read_settings(files, path.name != "tokenizer.json")
    tokenizer = _from_file(files, path, settings | {"tokenizer_class": settings.get("tokenizer_class") or usual_class})
    tokenizer.source = f"{files}/{path.name}"
    return tokenizer


def _read_settings(files: ModelFiles, is_older: bool) -> Settings:
    """tokenizer_config.json, with what older versions of transformers kept in files of their own."""
    path = files.first("tokenizer_config.json")
    settings = read_json_object(path) if path else {}
    if settings.get("fast_tokenizer_files"):
        raise OtherTokenizer(files, "its tokenizer depends on transformers' version (fast_tokenizer_files)")
    is_older |= str(settings.get("tokenizer_class")).startswith("PreTrainedTokenizer")  # which has no usual tokens
    # transformers writes those files together with this one, so the hub is not asked for them without it.
    if is_older and "added_tokens_decoder" not in settings and (path or files.is_local):
        if special := files.first("special_tokens_map.json"):
            settings |= {key: value for key, value in read_json_object(special).items() if value}
        if added := files.first("added_tokens.json"):
            settings["added_tokens_decoder"] = {str(at): token for token, at in read_json_object(added).items()}
    return settings


def _from_file(files: ModelFiles, path: Path, settings: Settings) -> Tokenizer:
    if path.name != "vocab.json" and path.suffix.lower() == ".json":
        return parse_tokenizer(read_text(path), path, settings)
    usual = _CLASS_OF_FILE.get(path.name, "BertTokenizer")
    settings["tokenizer_class"] = name = settings["tokenizer_class"] or usual
    if path.name in sentencepiece_file.CLASS_OF_FILE:
        return _completed(sentencepiece_file.read_sentencepiece(path, name), settings, str(path))
    if class_named(name, path).allowed != class_named(usual, path).allowed:
        raise OtherTokenizer(path, f"its tokenizer is a {name} without a tokenizer.json")
    if path.name == "vocab.json":
        return _completed(_byte_level_bpe(path, files.first("merges.txt")), settings, str(path))
    tokens = [line.strip(" \t\n") for line in whole_lines(path, limits.SETTINGS_BYTES)]
    while tokens and not tokens[-1]:
        tokens.pop()
    return wordpiece(tokens, settings, str(path))


def _byte_level_bpe(vocabulary: Path, merges: Path | None) -> tokenizers.Tokenizer:
    if merges is None:
        raise InputError(f"{vocabulary}: there is no merges.txt beside it. Copy or download the whole model.")
    ids, lines = read_json_object(vocabulary), read_text(merges).splitlines()
    pairs: list[Any] = [tuple(line.split()) for line in lines if line.strip() and not line.startswith("#version")]
    try:
        return tokenizers.Tokenizer(models.BPE(ids, pairs, continuing_subword_prefix="", end_of_word_suffix=""))
    except Exception as error:  # the library raises the base class
        raise InputError(f"{merges}: it does not fit vocab.json ({first_line(error)}). Get a sound copy.") from None


def wordpiece(tokens: Sequence[str], settings: Settings, source: str, learned: bool = False) -> Tokenizer:
    """BERT's tokenizer over a word list."""
    known = set(tokens)
    tokens = [*tokens, *(token.content for _, token in _listed_tokens(settings, source) if token.content not in known)]
    ids = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=_content(settings.get("unk_token") or "[UNK]")))
    usual = {"tokenizer_class": "BertTokenizer", "do_lower_case": _looks_uncased(tokens)}
    return _completed(backend, usual | settings, source, tokens, learned)


def _looks_uncased(tokens: Sequence[str]) -> bool:
    """A large uncased vocabulary may have been given a few capitalised terms; a cased one has thousands."""
    capitalised = sum(token != token.lower() and not PLACEHOLDER.fullmatch(token) for token in tokens)
    return capitalised <= (len(tokens) // 500 if len(tokens) > 5000 else 0)


def parse_tokenizer(text: str, path: Path, settings: Settings) -> Tokenizer:
    """From the text of a tokenizer.json. With no class named, it runs as it is."""
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises the base class
        raise InputError(f"{path}: not a tokenizer.json ({first_line(error)}). Give the model's vocab.txt.") from None
    in_file = {"truncation_side": (backend.truncation or {}).get("direction", "right")}
    backend.no_padding()
    backend.no_truncation()
    is_berts = not WORDPIECE.mismatch(backend) and backend.token_to_id("[CLS]") is not None
    name = settings.get("tokenizer_class") or ("BertTokenizer" if is_berts else "PreTrainedTokenizerFast")
    kind = class_named(name, path)
    if mismatch := kind.mismatch(backend):
        raise OtherTokenizer(path, f"{mismatch} under the name {name}")
    if kind.is_wordpiece:
        in_file |= {key: getattr(backend.normalizer, switch) for key, switch in BERT_SWITCHES.items()}
    if getattr(backend.model, "dropout", None):  # BPE's, which would give other tokens each time
        backend.model.dropout = None
    return _completed(backend, in_file | settings | {"tokenizer_class": name}, str(path))


def _completed(
    backend: tokenizers.Tokenizer, stated: Settings, source: str, tokens: Sequence[str] = (), learned: bool = False
) -> Tokenizer:
    """With its class's pipeline, its special tokens, and the tokens that the settings add."""
    kind = class_named(stated["tokenizer_class"], source)
    settings = {key: value for key, value in stated.items() if key not in (*_STALE_KEYS, *ROLES) and "_file" not in key}
    settings = {key: _by_content(value) if "_token" in key else value for key, value in settings.items()}
    settings.setdefault("model_max_length", stated.get("max_len"))
    if not isinstance(settings.get("model_input_names"), list):
        # Release 5 of transformers, whose generic class is TokenizersBackend, gives segments to BERT's class alone.
        has_segments = stated["tokenizer_class"].startswith("PreTrained") or (
            kind is WORDPIECE and not stated["tokenizer_class"].startswith("DistilBert")
        )
        settings["model_input_names"] = ["input_ids", *(["token_type_ids"] if has_segments else []), "attention_mask"]
    if kind.is_wordpiece:
        accents = settings.get("strip_accents")
        settings["strip_accents"] = None if accents is None else bool(accents)
        settings |= {key: bool(settings.get(key, True)) for key in ("do_lower_case", "tokenize_chinese_chars")}

    roles = _special_tokens(backend, stated, source)
    settings |= {role: token.content for role, token in roles.items()}
    kind.complete(backend, settings)
    listed = _listed_tokens(stated, source)
    for wanted in [token for _, token in listed], roles.values(), _named_tokens(backend, stated):
        present = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_tokens([token for token in wanted if token.content not in present])
    for index, token in listed:
        if index not in (None, backend.token_to_id(token.content)):
            raise InputError(
                f"{source}: the added token {token.content!r} has the id {index}, which does not fit. Get a sound copy."
            )
    return Tokenizer(backend, settings, source, tokens or _tokens_by_id(backend, source), learned)


def _special_tokens(backend: tokenizers.Tokenizer, settings: Settings, source: str) -> dict[str, AddedToken]:
    """By role. A vocabulary that is only used for fine-tuning may lack the mask and the padding token."""
    kind, roles = class_named(settings["tokenizer_class"], source), {}
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for at, role in enumerate(ROLES):
        if kind is AS_IT_IS:
            usual = next((name for name in (SPECIAL_TOKENS[at], ROBERTA_SPECIAL_TOKENS[at]) if name in added), None)
        else:
            usual = kind.special_tokens[at]
        entry = settings.get(role) or usual
        if entry and backend.token_to_id(_content(entry)) is not None:
            roles[role] = _added_token(entry, special=True)
        elif kind is not AS_IT_IS and role not in ("pad_token", "mask_token"):
            raise InputError(f"{source}: the vocabulary has no {_content(entry)}. Add it, or use the model's own.")
    return roles


def _named_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> list[AddedToken]:
    """Any token of the vocabulary that has a role, such as `eos_token` or one of the model's own, is never split."""
    own = settings.get("model_specific_special_tokens")
    entries = [
        entry for key, entry in (settings | (own if isinstance(own, dict) else {})).items() if key.endswith("_token")
    ]
    tokens = [_added_token(entry, special=True) for entry in entries if isinstance(entry, str | dict)]
    return [token for token in tokens if backend.token_to_id(token.content) is not None]


def _tokens_by_id(backend: tokenizers.Tokenizer, source: str) -> list[str]:
    ids = backend.get_vocab()
    by_id = dict(zip(ids.values(), ids, strict=True))
    if len(by_id) < len(ids):
        index = min(index for token, index in ids.items() if by_id[index] != token)
        first, second, *_ = sorted(token for token in ids if ids[token] == index)
        raise InputError(f"{source}: {first!r} and {second!r} both have the id {index}. Get a sound copy.")
    if max(by_id, default=0) > 2 * len(by_id):
        raise InputError(f"{source}: most ids have no token. Get a sound copy.")
    return [by_id.get(index, f"[gap{index}]") for index in range(max(by_id, default=-1) + 1)]


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _by_content(setting: Any) -> Any:
    """A token or a list of them as plain text. transformers refuses the older form in a tokenizer_config.json."""
    if isinstance(setting, list):
        return list(map(_by_content, setting))
    return setting["content"] if isinstance(setting, dict) and "content" in setting else setting


def _added_token(entry: Any, special: bool) -> AddedToken:
    details = entry if isinstance(entry, dict) else {}
    special = bool(details.get("special", special))
    switches = {name: bool(details.get(name)) for name in ("single_word", "lstrip", "rstrip")}
    normalized = bool(details.get("normalized", not special))
    return AddedToken(_content(entry), normalized=normalized, special=special, **switches)


def _listed_tokens(settings: Settings, source: str) -> list[tuple[int | None, AddedToken]]:
    """The words and markers that the settings add, each with its id if that is stated."""
    markers = []
    for key in "additional_special_tokens", "extra_special_tokens":
        listed = settings.get(key)
        markers += listed if isinstance(listed, list) else list(listed.values()) if isinstance(listed, dict) else []
    numbered = settings.get("added_tokens_decoder") or {}
    if not isinstance(numbered, dict) or not all(map(str.isdecimal, numbered)):
        raise InputError(f"{source}: its list of added tokens is damaged. Get a sound copy.")
    special = {*map(_content, markers), *(_content(settings.get(role)) for role in ROLES), *SPECIAL_TOKENS}
    entries = [*((int(at), numbered[at]) for at in sorted(numbered, key=int)), *((None, token) for token in markers)]
    found: dict[str, tuple[int | None, AddedToken]] = {}
    for index, entry in entries:
        found.setdefault(_content(entry), (index, _added_token(entry, _content(entry) in special)))
    return list(found.values())
