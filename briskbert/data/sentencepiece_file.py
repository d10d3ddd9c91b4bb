"""A SentencePiece `.model` file as the tokenizer that transformers makes of it."""

from pathlib import Path

import tokenizers
from tokenizers import AddedToken, models, normalizers

from briskbert.base.errors import InputError, first_line
from briskbert.data.tokenizer_classes import OtherTokenizer, class_named

CLASS_OF_FILE = {"spm.model": "DebertaV2Tokenizer", "sentencepiece.bpe.model": "XLMRobertaTokenizer"}
# For each class: the tokens that come first, and how many of the file's own they replace. The first two are fairseq's.
_LEADING = {
    "XLMRobertaTokenizer": ([("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0)], 3),
    "CamembertTokenizer": (
        [("<s>NOTUSED", 0.0), ("<pad>", 0.0), ("</s>NOTUSED", 0.0), ("<unk>", 0.0), ("<unk>NOTUSED", -100.0)],
        1,
    ),
    "DebertaV2Tokenizer": ([], 0),
}


def read_sentencepiece(path: Path, class_name: str) -> tokenizers.Tokenizer:
    """Its pieces and its character map. The class then gives it the rest of its pipeline.

    Microsoft's files ask for a fallback to bytes. transformers gives the unknown token instead, and so does this.
    """
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    if (name := class_name.removesuffix("Fast")) not in _LEADING:
        raise OtherTokenizer(path, f"its tokenizer is a {class_name} without a tokenizer.json")
    (leading, replaced), (_, unknown, _, _, mask) = _LEADING[name], class_named(name, path).special_tokens
    try:
        model = ModelProto.FromString(path.read_bytes())
        pieces = [*leading, *((piece.piece, piece.score) for piece in model.pieces[replaced:])]
        pieces += [(mask, 0.0)] * bool(leading)
        unknown_id = [piece for piece, _ in leading].index(unknown) if leading else model.trainer_spec.unk_id
        backend = tokenizers.Tokenizer(models.Unigram(pieces, unknown_id))
        if character_map := model.normalizer_spec.precompiled_charsmap:
            backend.normalizer = normalizers.Precompiled(character_map)
        if len(model.pieces) <= replaced:
            raise ValueError("it has no pieces")
    except Exception as error:  # tokenizers raises the base class
        raise InputError(f"{path}: not a SentencePiece model ({first_line(error)}). Get a sound copy.") from None
    if (kind := model.trainer_spec.model_type) != model.trainer_spec.UNIGRAM:
        what = f"its SentencePiece model is of the type {model.trainer_spec.ModelType.Name(kind)} and not Unigram"
        raise OtherTokenizer(path, what, "Choose another model, or give --vocab-file a tokenizer.json.")
    controls = [piece.piece for piece in model.pieces if piece.type == piece.CONTROL]
    backend.add_special_tokens([*controls, AddedToken(mask, lstrip=name == "CamembertTokenizer", normalized=False)])
    return backend
