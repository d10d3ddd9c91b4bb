"""A tiny encoder, and tables whose texts are bags of words that lean to their topic's own."""

import numpy as np
import pandas

from briskbert.checkpoint import huggingface
from briskbert.checkpoint.checkpoint import LoadedModel
from briskbert.data.tokenizer_classes import SPECIAL_TOKENS
from briskbert.data.vocabulary import learned_tokenizer
from briskbert.families.bert import BERT
from briskbert.model.weights import as_arrays, initial_weights
from briskbert.spec.heads import EMBEDDER
from tests.helpers import small_config

TOPICS = ["billing", "login", "parcel"]
WORDS = [*TOPICS, *(f"{topic[0]}{letter}" for topic in TOPICS for letter in "abcdefgh")]
QUICK = "--dtype float --epochs 1 --batch-size 64"


def encoder(folder, family=BERT, head=EMBEDDER):
    """A topic's words, and its name, lie near each other."""
    tokenizer = learned_tokenizer([*SPECIAL_TOKENS, *WORDS], True, None)
    spec = small_config(head, family, vocab_length=len(tokenizer), hidden_size=32, attention_heads=2, num_layers=1)
    weights, rng = as_arrays(initial_weights(spec, 0)), np.random.default_rng(0)
    centres = rng.normal(size=(3, 32))[["blp".index(word[0]) for word in WORDS]]
    weights["embeddings.word"][len(SPECIAL_TOKENS) :] = centres + 0.5 * rng.normal(size=centres.shape)
    huggingface.write(folder, LoadedModel(spec, weights, tokenizer))
    return folder


def tickets(name, rows, seed=0, leaning=0.4, labels=TOPICS):
    """Writes the table. A word is its row's topic's with the chance `leaning`, and else any topic's."""
    rng = np.random.default_rng(seed)
    topics = np.arange(rows) % len(labels)
    owners = np.where(rng.random((rows, 6)) < leaning, topics[:, None], rng.integers(3, size=(rows, 6)))
    texts = [" ".join("blp"[owner] + rng.choice(list("abcdefgh")) for owner in row) for row in owners]
    frame = pandas.DataFrame({"text": texts, "label": [labels[topic] for topic in topics]})
    frame.to_csv(name, index=False)
    return frame
