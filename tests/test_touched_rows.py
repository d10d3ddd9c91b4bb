"""Passing over the word table's unused rows changes no bit."""

import copy

import numpy as np
import pytest
import torch

from briskbert.backends.pytorch import passes
from briskbert.backends.training import Step
from briskbert.data.examples import collate
from briskbert.spec.heads import CLASSIFIER, EMBEDDER, MASKED_LM
from briskbert.spec.tensors import WORD_TABLE
from tests.helpers import KERNELS, lively_weights, random_examples, session_for, small_config, training_examples


def history(session, config):
    """Updates, with all that reads or replaces the weights in between."""

    def update(seed):
        (result,) = session.run(Step([training_examples(config, [9, 30, 4], seed)], 0.01 * (1 + seed)))
        return result.grad_norm

    seen = [update(0), update(1), session.infer(collate(random_examples(config, [40], 9))), update(2)]
    saved = copy.deepcopy((session.weights(), session.optimizer_state()))
    seen += [update(3), update(4)]
    session.restore(state=saved[1])
    seen += [update(5), copy.deepcopy(session.weights()), update(6)]
    session.restore(saved[0])
    return [*seen, update(7), update(8), session.weights(), session.optimizer_state().tensors]


@pytest.mark.parametrize(
    ("head", "kernels", "values", "skips"),
    [
        *((CLASSIFIER, kernels, {}, True) for kernels in KERNELS[1:]),
        (EMBEDDER, "auto", {"m_dtype": "FLOAT16", "v_dtype": "FLOAT16", "micro_batch_tokens": 40}, True),
        (CLASSIFIER, "auto", {"optimizer": "ADAM", "weight_decay": 0}, True),
        (CLASSIFIER, "auto", {"optimizer": "ADAM"}, False),
        (CLASSIFIER, "auto", {"optimizer": "LAMB"}, False),
        (MASKED_LM, "auto", {}, False),
    ],
    ids=str,
)
def test_training_has_the_same_bits_as_with_every_row(monkeypatch, head, kernels, values, skips):
    config, values = small_config(head, vocab_length=5000, num_layers=1), {"weight_decay": 0.3} | values
    session = session_for(config, lively_weights(config), kernels, **values)
    assert bool(session.passes.word_rows) == skips
    monkeypatch.setattr(passes, "_word_rows", lambda *_: None)
    dense = session_for(config, lively_weights(config), kernels, **values)
    torch.testing.assert_close(history(session, config), history(dense, config), atol=0, rtol=0)


def test_an_update_leaves_the_other_rows_unwritten():
    config = small_config(CLASSIFIER, vocab_length=5000)
    weights, examples = lively_weights(config), random_examples(config, [9])
    session = session_for(config, weights, weight_decay=0.3)
    session.run(Step([examples], 0.1))
    changed = (session.trained[WORD_TABLE] != weights[WORD_TABLE]).any(1)
    assert set(np.flatnonzero(changed)) == {0, *examples[0].ids}
    assert (session.weights()[WORD_TABLE] != weights[WORD_TABLE]).all()
