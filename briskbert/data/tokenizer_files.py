"""What a model's tokenizer files state beside its word list, and whether BERT's own pipeline reproduces that."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from briskbert.base.errors import InputError
from briskbert.base.hub import ModelFiles
from briskbert.base.json_text import read_json_object

SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
_ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
# These are BertTokenizer under another name. The generic classes run tokenizer.json, which is checked itself.
_LIKE_BERT = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "LayoutLM", "Lxmert")
_GENERIC = ("PreTrainedTokenizer", "TokenizersBackend")
Settings = dict[str, Any]


class OtherTokenizer(InputError):
    """One that gives other ids than BERT's own."""

    def __init__(self, place: object, what: str) -> None:
        super().__init__(
            f"{place}: {what}, which briskbert cannot reproduce, so the model would get other tokens than it was "
            "trained on. Choose a model with BERT's own tokenizer, or give --vocab-file a vocab.txt to use with that."
        )


def read_settings(files: ModelFiles, vocabulary: Path) -> Settings:
    """tokenizer_config.json, with what older versions of transformers kept in files of their own."""
    path = files.first("tokenizer_config.json")
    settings = read_json_object(path) if path else {}
    # transformers writes those files together with this one, so the hub is not asked for them without it.
    if vocabulary.suffix == ".txt" and "added_tokens_decoder" not in settings and (path or files.is_local):
        if special := files.first("special_tokens_map.json"):
            settings |= {key: value for key, value in read_json_object(special).items() if value}
        if added := files.first("added_tokens.json"):
            settings["added_tokens_decoder"] = {str(at): token for token, at in read_json_object(added).items()}
    return settings


def check_class(settings: Settings, place: object) -> None:
    name = str(settings.get("tokenizer_class") or "BertTokenizer")
    if name.removesuffix("Fast") not in (*(f"{family}Tokenizer" for family in _LIKE_BERT), *_GENERIC):
        raise OtherTokenizer(place, f"its tokenizer is a {name}")
    for role, usual in zip(_ROLES, SPECIAL_TOKENS, strict=True):
        if (token := _content(settings.get(role) or usual)) != usual:
            raise OtherTokenizer(place, f"its {role} is {token!r}")


def runs_the_file(settings: Settings | None) -> bool:
    """Whether the tokenizer's class takes tokenizer.json as it stands."""
    return str((settings or {}).get("tokenizer_class")).startswith(_GENERIC)


def check_pipeline(content: Settings, settings: Settings, framed: tuple[list[str], list[int]], place: object) -> None:
    """`content` is a tokenizer.json, and `framed` the special tokens and segments that it gives to an empty pair."""
    model, normalizer = content["model"], content.get("normalizer") or {}
    stated = {
        "normaliser": (normalizer.get("type"), "BertNormalizer"),
        "clean_text": (normalizer.get("clean_text"), True),
        "word splitter": ((content.get("pre_tokenizer") or {}).get("type"), "BertPreTokenizer"),
        "subword prefix": (model.get("continuing_subword_prefix"), "##"),
        "longest word": (model.get("max_input_chars_per_word"), 100),
        "unknown token": (model.get("unk_token"), "[UNK]"),
    }
    if runs_the_file(settings) or content.get("post_processor"):
        stated["layout of a pair"] = framed, (["[CLS]", "[SEP]", "[SEP]"], [0, 0, 1])
    for name, (value, usual) in stated.items():
        if value != usual:
            raise OtherTokenizer(place, f"its tokenizer's {name} is {value}")


def _content(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def add_listed_tokens(tokens: list[str], added: list[AddedToken], settings: Settings, place: object) -> None:
    """Extend both lists by the words and markers that `settings` add."""
    special = []
    for key in "additional_special_tokens", "extra_special_tokens":
        listed = settings.get(key)
        special += listed if isinstance(listed, list) else list(listed.values()) if isinstance(listed, dict) else []
    markers, numbered = [_content(token) for token in special], settings.get("added_tokens_decoder") or {}
    if not isinstance(numbered, dict) or not all(map(str.isdecimal, numbered)):
        raise InputError(f"{place}: its list of added tokens is damaged. Get a sound copy.")
    ids = {token: index for index, token in enumerate(tokens)}
    done = {*SPECIAL_TOKENS, *(token.content for token in added)}
    entries = [(int(at), numbered[at]) for at in sorted(numbered, key=int)]
    for index, entry in [*entries, *((None, token) for token in special)]:
        content = _content(entry)
        if content not in ids:
            ids[content] = len(tokens)
            tokens.append(content)
        if index not in (None, ids[content]):
            raise InputError(
                f"{place}: the added token {content!r} has the id {index}, which does not fit. Get a sound copy."
            )
        if content not in done:
            details = entry if isinstance(entry, dict) else {}
            is_special = bool(details.get("special", content in markers))
            switches = {name: bool(details.get(name)) for name in ("single_word", "lstrip", "rstrip")}
            normalized = bool(details.get("normalized", not is_special))
            added.append(AddedToken(content, normalized=normalized, special=is_special, **switches))
            done.add(content)
