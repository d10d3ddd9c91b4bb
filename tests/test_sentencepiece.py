"""A tokenizer that comes only as a SentencePiece file gives transformers' ids and offsets."""

import json

import numpy as np
import pytest
import sentencepiece
import transformers

from briskbert.checkpoint.detect import open_checkpoint
from briskbert.spec.heads import CLASSIFIER
from tests.helpers import SAMPLES, write
from tests.test_families import publish
from tests.test_published import TEXTS

MICROSOFTS = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
MICROSOFTS |= {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
FILES = {"deberta-v2": "spm.model", "xlm-roberta": "sentencepiece.bpe.model", "camembert": "sentencepiece.bpe.model"}


def learn(family, **settings):
    publish(family, CLASSIFIER, vocab_size=620)
    with open(f"model/{FILES[family]}", "wb") as stream:
        sentencepiece.SentencePieceTrainer.train(
            input=SAMPLES / "corpus/train.txt",
            model_writer=stream,
            **{"vocab_size": 300, "minloglevel": 2, "num_threads": 1}
            | (MICROSOFTS if family == "deberta-v2" else {})
            | settings,
        )


@pytest.mark.parametrize(
    ("family", "learning", "stated"),
    [
        *((family, {}, {}) for family in FILES),
        ("deberta-v2", {"byte_fallback": True, "vocab_size": 600}, {"do_lower_case": False}),  # as Microsoft's are
        ("deberta-v2", {"user_defined_symbols": ["river"], "control_symbols": ["<s>"]}, {"do_lower_case": True}),
        ("deberta-v2", {"normalization_rule_name": "identity"}, {"split_by_punct": True, "vocab_type": "spm"}),
    ],
)
def test_ids_and_offsets(cli, family, learning, stated):
    learn(family, **learning)
    if stated:
        write("model/tokenizer_config.json", json.dumps(stated))
    cli("convert --init-from model --output copy")
    theirs, their_copy = map(transformers.AutoTokenizer.from_pretrained, ("model", "copy"))
    texts = [*TEXTS, f"The river {theirs.mask_token} the  sea. [CLS]"]
    for ours in (open_checkpoint(source).tokenizer for source in ("model", "copy")):
        assert len(ours) == len(theirs) and ours.ids[ours.mask_token] == theirs.mask_token_id
        for text, other in zip(texts, texts[::-1], strict=True):
            wanted = theirs(text, add_special_tokens=False, return_offsets_mapping=True)
            encoding = ours.backend.encode(text, add_special_tokens=False)
            assert (encoding.ids, encoding.offsets) == (wanted.input_ids, wanted.offset_mapping)
            pair = ours.template.frame(*map(np.array, ours.encode([text, other])))
            assert pair.ids.tolist() == theirs(text, other).input_ids == their_copy(text, other).input_ids


def test_another_kind_of_model_and_a_damaged_file_are_refused(cli):
    learn("deberta-v2", model_type="bpe")
    cli.refuses("predict --init-from model Hello", "spm.model", "BPE and not Unigram")
    for content in b"", b"version https://git-lfs.github.com/spec/v1\n":
        write("model/spm.model", content)
        cli.refuses("predict --init-from model Hello", "spm.model", "not a SentencePiece model")
