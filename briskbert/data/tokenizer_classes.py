"""The tokenizer classes that a model's files may name, and the pipeline that transformers gives each."""

import json
from base64 import b64decode
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, normalizers, pre_tokenizers, processors

from briskbert.base.errors import InputError

Settings = dict[str, Any]  # a tokenizer_config.json
ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "mask_token")
SPECIAL_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
ROBERTA_SPECIAL_TOKENS = ("<pad>", "<unk>", "<s>", "</s>", "<mask>")
# BertNormalizer's switches, by their keys in tokenizer_config.json.
BERT_SWITCHES = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class OtherTokenizer(InputError):
    """One whose ids we cannot be sure to reproduce."""

    def __init__(self, place: object, what: str, remedy: str = "") -> None:
        super().__init__(
            f"{place}: {what}, which briskbert cannot reproduce, so the model would get other tokens than it was "
            f"trained on. {remedy or 'Choose another model, or give --vocab-file a file to use as it is.'}"
        )


@dataclass(frozen=True)
class TokenizerClass:
    special_tokens: tuple[str, ...]  # by ROLES, unless the settings name others
    # What a tokenizer.json may have. With anything else, versions of transformers disagree on its tokens.
    allowed: dict[str, tuple[Any, ...]]
    complete: Callable[[tokenizers.Tokenizer, Settings], None]  # sets the parts that follow from the settings

    @property
    def is_wordpiece(self) -> bool:
        return self.allowed == WORDPIECE.allowed

    def mismatch(self, backend: tokenizers.Tokenizer) -> str | None:
        model, normalizer = backend.model, backend.normalizer
        found = {
            "model": type(model).__name__,
            "normaliser": " + ".join(part["type"] for part in parts_of(normalizer)) or None,
            "word splitter": " + ".join(part["type"] for part in parts_of(backend.pre_tokenizer)) or None,
            "clean_text": getattr(normalizer, "clean_text", None),
            "subword prefix": getattr(model, "continuing_subword_prefix", None) or None,
            "longest word": getattr(model, "max_input_chars_per_word", None),
        }
        wrong = (part for part, values in self.allowed.items() if found[part] not in values)
        return next((f"its tokenizer's {part} is {found[part]}" for part in wrong), None)


def parts_of(stage: Any) -> list[Settings]:
    """A normaliser or a word splitter as JSON, with a sequence taken apart."""
    if stage is None:
        return []
    content = json.loads(stage.__getstate__())
    return content.get("normalizers") or content.get("pretokenizers") or [content]


def _ends(backend: tokenizers.Tokenizer, settings: Settings) -> list[tuple[str, Any]]:
    """The token that begins a sequence, and the one that ends a text, with their ids."""
    return [(settings[role], backend.token_to_id(settings[role])) for role in ("cls_token", "sep_token")]


def _frame_like_bert(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    (first, _), (last, _) = ends = _ends(backend, settings)
    backend.post_processor = processors.TemplateProcessing(
        [first, "$A", last], [first, "$A", last, "$B:1", f"{last}:1"], ends
    )


def _bert(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    switches = {name: settings[key] for key, name in BERT_SWITCHES.items()}
    backend.normalizer = normalizers.BertNormalizer(**switches)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    _frame_like_bert(backend, settings)


def _mpnet(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    _bert(backend, settings)
    first, last = _ends(backend, settings)
    backend.post_processor = processors.RobertaProcessing(last, first, True, False)


def _deberta(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Of the file's own normaliser, only the character map is kept."""
    maps = [part["precompiled_charsmap"] for part in parts_of(backend.normalizer) if part["type"] == "Precompiled"]
    steps: list[Any] = [normalizers.Lowercase()] * bool(settings.get("do_lower_case"))
    strip = normalizers.Strip(left=False)
    if maps:
        steps += [normalizers.Precompiled(b64decode(maps[0])), strip, normalizers.Replace(Regex(" {2,}"), " ")]
    else:
        steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), strip]
    backend.normalizer = normalizers.Sequence(steps)
    scheme = "always" if settings.get("add_prefix_space", True) else "first"
    splitters = [pre_tokenizers.Punctuation()] * bool(settings.get("split_by_punct"))
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splitters, pre_tokenizers.Metaspace(prepend_scheme=scheme)])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    _frame_like_bert(backend, settings)


def _roberta(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    adds_space, trims = bool(settings.get("add_prefix_space")), bool(settings.get("trim_offsets", True))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=adds_space), decoders.ByteLevel()
    first, last = _ends(backend, settings)
    backend.post_processor = processors.RobertaProcessing(last, first, trims, adds_space)


def _sentencepiece(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    if isinstance(backend.normalizer, normalizers.Sequence):  # what follows the character map only tidies spaces
        backend.normalizer = backend.normalizer[0]
    splitters = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    backend.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    # These classes frame a text with the tokens for its beginning and its end, which are usually the same two.
    own = {"cls_token": settings.get("bos_token") or "<s>", "sep_token": settings.get("eos_token") or "</s>"}
    known = {role: token for role, token in own.items() if backend.token_to_id(str(token)) is not None}
    (first, _), (last, _) = ends = _ends(backend, settings | known)
    backend.post_processor = processors.TemplateProcessing(
        [first, "$A", last], [first, "$A", last, last, "$B", last], ends
    )


WORDPIECE = TokenizerClass(
    SPECIAL_TOKENS,
    {
        "model": ("WordPiece",),
        "normaliser": ("BertNormalizer",),
        "clean_text": (True,),
        "word splitter": ("BertPreTokenizer",),
        "subword prefix": ("##",),
        "longest word": (100,),
    },
    _bert,
)
BYTE_LEVEL_BPE = TokenizerClass(
    ROBERTA_SPECIAL_TOKENS,
    {"model": ("BPE",), "normaliser": (None,), "word splitter": ("ByteLevel",), "subword prefix": (None,)},
    _roberta,
)
UNIGRAM = TokenizerClass(
    ROBERTA_SPECIAL_TOKENS,
    {
        "model": ("Unigram",),
        "normaliser": (None, "Precompiled", "Precompiled + Replace", "Precompiled + Strip + Replace"),
        "word splitter": ("Metaspace", "WhitespaceSplit + Metaspace"),
    },
    _sentencepiece,
)
MPNET_WORDPIECE = replace(WORDPIECE, special_tokens=("<pad>", "[UNK]", "<s>", "</s>", "<mask>"), complete=_mpnet)
DEBERTA_UNIGRAM = TokenizerClass(
    SPECIAL_TOKENS, {"model": ("Unigram",), "word splitter": ("Metaspace", "Punctuation + Metaspace")}, _deberta
)
AS_IT_IS = TokenizerClass((), {}, lambda backend, settings: None)

_LIKE_BERT = ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert", "LayoutLM", "Lxmert")
_CLASSES = {
    **{f"{name}Tokenizer": WORDPIECE for name in _LIKE_BERT},
    "RobertaTokenizer": BYTE_LEVEL_BPE,
    "XLMRobertaTokenizer": UNIGRAM,
    "CamembertTokenizer": UNIGRAM,
    "MPNetTokenizer": MPNET_WORDPIECE,
    "DebertaV2Tokenizer": DEBERTA_UNIGRAM,
    "PreTrainedTokenizer": AS_IT_IS,
    "TokenizersBackend": AS_IT_IS,
}


def class_named(name: object, place: object) -> TokenizerClass:
    if found := _CLASSES.get(str(name).removesuffix("Fast")):
        return found
    raise OtherTokenizer(place, f"its tokenizer is a {name}")
