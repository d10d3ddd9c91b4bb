"""Update rules and schedules against values worked out on paper."""

import pytest
import torch

from briskbert.backends import BACKENDS
from briskbert.backends.training import Step
from briskbert.base.errors import InputError
from briskbert.config.catalog import OPTIONS
from briskbert.config.resolve import make_options
from briskbert.ops.select import select_ops
from briskbert.optim.optimizer import Optimizer, Update, clip_factors
from briskbert.optim.rules import ADAMW, LAMB, RULES, SGD, TensorSettings
from briskbert.optim.schedules import Schedules
from briskbert.spec.heads import CLASSIFIER
from briskbert.tasks import TASKS
from briskbert.training.settings import trained_tensors
from tests.helpers import KERNELS, lively_weights, random_examples, session_for, small_config


def stepped(kernels, name, start, gradients, settings, rate, **values):
    weight = torch.nn.Parameter(torch.tensor(start))
    group = {"params": [weight], "name": "w", "index": 0, "settings": settings, "rows": None}
    optimizer = Optimizer([group], select_ops(kernels, torch.float32), make_options(optimizer=name, **values).optim)
    for number, gradient in enumerate(gradients, start=1):
        weight.grad = torch.tensor(gradient)
        optimizer.step(Update(number, rate, torch.ones(1), torch.tensor(True)))
    return weight.tolist()


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_sgd_dampens_from_the_first_update(kernels):
    # v1 = 0.25 (4 + 0.5 x 2) = 1.25, w1 = 1.875; v2 = 0.5 x 1.25 + 0.25 (8 + 0.9375) = 2.859375
    assert stepped(kernels, "SGD", [2.0], [[4.0], [8.0]], TensorSettings(SGD, 1, 0.5, 0.5, 0.75), 0.1) == pytest.approx(
        [1.5890625]
    )


@pytest.mark.parametrize("kernels", KERNELS[:2])
@pytest.mark.parametrize(
    ("start", "cap", "ratio"), [([3.0, 4.0], 10, 5 / 2**0.5), ([3.0, 4.0], 2, 2 / 2**0.5), ([0.0, 0.0], 10, 1)]
)
def test_lamb_scales_by_the_capped_weight_norm(kernels, start, cap, ratio):
    # Adam's first direction is the gradient's sign, whose norm here is the root of 2.
    after = stepped(kernels, "LAMB", start, [[5.0, -7.0]], TensorSettings(LAMB, 1, 0, 0, 0), 0.1, max_weight_norm=cap)
    assert after == pytest.approx([start[0] - 0.1 * ratio, start[1] + 0.1 * ratio], rel=1e-5)


def test_each_tensor_is_clipped_and_then_all_together():
    squares = torch.tensor([100.0, 9.0, 0.0], dtype=torch.float64)  # norms 10, 3, 0 become 4, 3, 0, which make 5
    assert clip_factors(squares, make_options(clip_value=4, max_grad_norm=1).optim).tolist() == pytest.approx(
        [0.08, 0.2, 0.2]
    )


def rates(steps, per_epoch=100, **values):
    return [
        Schedules(make_options(learning_rate=1, **values).optim, steps, per_epoch).learning_rate(step)
        for step in range(steps)
    ]


def test_warm_up_and_decay():
    assert rates(6, lr_warmup=1 / 3) == pytest.approx([0.5, 1, 1, 0.75, 0.5, 0.25])
    assert rates(3, lr_warmup=0, lr_schedule="cosine") == pytest.approx([1, 0.75, 0.25])
    assert rates(4, lr_warmup=0.5, lr_schedule="constant") == [0.5, 1, 1, 1]


def test_2020_entries_apply_from_the_step_after():
    assert rates(5, lr_schedule_by_step="0:4 2:3") == [4, 4, 4, 3, 3]
    assert rates(7, per_epoch=2, lr_schedule_by_epoch={"2": 3, "1": 5}) == [1, 1, 1, 5, 5, 3, 3]
    scales = Schedules(make_options(loss_scaling=2, ls_schedule_by_step="1:8").optim, 3, 3)
    assert [scales.loss_scale(step) for step in range(3)] == [2, 2, 8]


def settings_for(**values):
    return trained_tensors(make_options(**values), small_config(CLASSIFIER, num_layers=11))


def test_rates_by_depth_and_for_the_head():
    settings = settings_for(layerwise_lr_decay=0.5, head_lr_scale=10)
    names = "classifier.bias", "layers.10.qkv.weight", "layers.9.ff_norm.bias", "embeddings.word"
    assert [settings[name].rate_scale for name in names] == [10, 0.5, 0.25, 0.5**12]
    assert [settings[name].weight_decay for name in names] == [0, 0.01, 0, 0.01]


def test_freezing_by_either_name():
    frozen = settings_for().keys() - settings_for(freeze=["bert.embeddings", "encoder.layer.1"]).keys()
    assert {".".join(name.split(".")[:2]) for name in frozen if "layers" in name} == {"layers.1"} and len(
        frozen
    ) == 5 + 12
    with pytest.raises(InputError, match="Did you mean embeddings"):
        settings_for(freeze=["embedings"])
    with pytest.raises(InputError, match="qkv"):
        settings_for(freeze=["query"])


def test_frozen_parts_cost_no_backward_pass_and_no_state():
    config = small_config(CLASSIFIER)
    weights = lively_weights(config)
    session = session_for(config, weights, freeze=["embeddings", "layers.0"])
    needs_backward = []
    layer = session.model.layer

    def watched_layer(*arguments):
        output = layer(*arguments)
        needs_backward.append(output.requires_grad)
        return output

    session.model.layer = watched_layer
    session.run(Step([random_examples(config, [7, 9])], 0.1))
    changed = {name for name, tensor in session.weights().items() if not torch.equal(tensor, weights[name])}
    assert needs_backward == [False, True]
    assert changed == {name.split("/")[1] for name in session.optimizer_state().tensors} == set(session.trained)
    assert not any(name.startswith(("embeddings", "layers.0")) for name in changed)


@pytest.mark.parametrize("kernels", KERNELS[:2])
def test_an_overflow_reaches_neither_weights_nor_moments(kernels):
    config = small_config()
    weights, examples = lively_weights(config), random_examples(config, [7, 9])
    troubled, calm = session_for(config, weights, kernels), session_for(config, weights, kernels)
    assert not troubled.run(Step([examples], 0.01, loss_scale=1e38))[0].applied
    for session in troubled, calm:
        session.run(Step([examples], 0.01))
    torch.testing.assert_close(troubled.weights(), calm.weights(), rtol=0, atol=0)


def test_each_choice_of_an_option_is_registered():
    """The choices are listed apart, so that --help needs no PyTorch."""
    assert set(OPTIONS["optimizer"].choices) == set(RULES)
    assert set(OPTIONS["task"].choices) == set(TASKS)
    assert set(OPTIONS["backend"].choices) == {"auto", *BACKENDS}


def test_lamb_leaves_biases_and_norms_to_adamw():
    rules = {name: settings.rule for name, settings in settings_for(optimizer="LAMB").items()}
    assert [rules[name] for name in ("embeddings.word", "pooler.weight")] == [LAMB, LAMB]
    assert [rules[name] for name in ("embeddings.norm.weight", "pooler.bias")] == [ADAMW, ADAMW]
