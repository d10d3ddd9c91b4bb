"""Each C++ and Triton operation against its plain twin, forward and backward. `make sanitize` runs these under ASan."""

import ctypes
import re

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

from briskbert.backends.engine import abi as engine_abi
from briskbert.base.errors import RunError
from briskbert.base.native import instruction_sets
from briskbert.config.sections import ACTIVATIONS
from briskbert.ops import select
from briskbert.ops.abi import SIGNATURES
from briskbert.ops.cpu import CpuOps
from briskbert.ops.library import Library
from briskbert.ops.plain import Ops, dropout_scales
from briskbert.ops.settings import Activation, AdamStep, Attention, Dropout, Norm, Sequences, SgdStep
from briskbert.spec.relative import RelativeKind
from tests.helpers import ROOT

SHAPES = [(1, 1), (3, 7), (5, 16), (2, 33), (67, 300)]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CPU_ROUTES = [(name, dtype) for name in instruction_sets() for dtype in (torch.float32, torch.bfloat16)]
TRITON_ROUTES = [("triton", dtype) for dtype in [torch.float32, *[torch.bfloat16, torch.float16] * (DEVICE == "cuda")]]


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=instruction_sets())
def kernels(request):
    return Library(request.param)


class OnDevice:
    """The Triton ops on a GPU, or else in Triton's interpreter, for indices and keys that are on the host."""

    def __init__(self, dtype):
        pytest.importorskip("triton")
        from briskbert.ops.gpu.kernels import TritonOps

        self.ops, self.dtype = TritonOps(dtype), dtype

    def __getattr__(self, name):
        return lambda *values: getattr(self.ops, name)(*tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), values))


@pytest.fixture(params=[*CPU_ROUTES, *TRITON_ROUTES], ids=lambda route: f"{route[0]}-{str(route[1])[6:]}")
def ops(request):
    name, dtype = request.param
    return OnDevice(dtype) if name == "triton" else CpuOps(Library(name), dtype)


def dropout_for(rows, rate=0.3):
    return Dropout(rate, torch.randint(-(2**31), 2**31, (rows,), dtype=torch.int32), 5)


def sequences_of(lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])
    return Sequences(torch.tensor(np.cumsum([0, *lengths])), positions, max(lengths))


def assert_twins(ops, call, activations, parameters):
    """The twin computes in fp32 from the same rounded inputs, so it is the more exact of the two."""
    results = []
    for one in ops, Ops():
        leaves = [x.to(ops.dtype).to(one.dtype, copy=True) for x in activations] + [p.clone() for p in parameters]
        leaves = [leaf.to(DEVICE if isinstance(one, OnDevice) else "cpu").requires_grad_() for leaf in leaves]
        y = call(one, *(leaf.clone() for leaf in leaves[: len(activations)]), *leaves[len(activations) :])
        y.backward(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(ops.dtype).to(y))
        results.append([value.float().cpu() for value in (y.detach(), *(leaf.grad for leaf in leaves))])
    tolerance = 2e-5 if ops.dtype == torch.float32 else 2e-2
    for ours, twin in zip(*results, strict=True):
        scale = max(1.0, float(twin.abs().max())) if twin.numel() else 1.0
        torch.testing.assert_close(ours, twin, rtol=0, atol=tolerance * scale)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_bias_activation(ops, name):
    activation = Activation(name, 0.1 * (name == "LRelu"))
    for rows, columns in [*SHAPES, (0, 8)]:
        x = 4 * torch.randn(rows, columns)
        x[:1, :1], x[1:2, :1] = -90, 90
        assert_twins(ops, lambda o, x, bias: o.bias_activation(x, bias, activation), [x], [torch.randn(columns)])


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_with_a_gate_or_without_a_bias(ops, name):
    activation = Activation(name, 0.1 * (name == "LRelu"))
    for rows, columns in [*SHAPES, (0, 8)]:
        x = 2 * torch.randn(rows, 2 * columns)
        assert_twins(ops, lambda o, x: o.gated_activation(x, activation), [x], [])
        assert_twins(ops, lambda o, x: o.bias_activation(x, None, activation), [x], [])


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(0, 16, 16), (1, 16, 32), (25, 80, 48), (301, 144, 208)])
def test_products_with_a_small_weight(ops, rows, outputs, inputs):
    weight = torch.randn(outputs, inputs).bfloat16().float()
    assert_twins(ops, lambda o, x, w: o.linear(x, w), [torch.randn(rows, inputs)], [weight])


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_add_norm(ops, rows, columns):
    dropout, x = dropout_for(rows), [torch.randn(rows, columns), torch.randn(rows, columns) + 5]
    parameters = list(torch.randn(3, columns))
    assert_twins(ops, lambda o, x, res, bias, g, b: o.add_norm(x, res, Norm(bias, dropout, g, b, 1e-3)), x, parameters)
    assert_twins(ops, lambda o, x, g, b: o.add_norm(x, None, Norm(None, None, g, b, 1e-3)), x[:1], parameters[:2])


@pytest.mark.parametrize(
    ("lengths", "heads", "size"),
    [([1], 1, 1), ([1, 1, 2], 2, 8), ([17, 5, 49], 3, 13), ([600, 2], 1, 64), ([128, 65], 2, 64), ([48, 96], 2, 80)],
)
@pytest.mark.parametrize("rate", [0, 0.3])
def test_attention(ops, lengths, heads, size, rate):
    if isinstance(ops, OnDevice) and DEVICE == "cpu":
        lengths = [min(length, 70) for length in lengths]  # the interpreter is slow, and this spans three tiles
    sequences = sequences_of(lengths)
    dropout, qkv = dropout_for(sum(lengths), rate), torch.randn(sum(lengths), 3 * heads * size)
    assert_twins(ops, lambda o, x: o.attention(x, Attention(sequences, heads, dropout)), [qkv], [])


@pytest.mark.parametrize(
    ("lengths", "window"), [([5, 1], 0), ([6, 7, 8], 6), ([103, 49], 3), ([64, 65, 66, 129, 130], 64), ([333], 37)]
)
@pytest.mark.parametrize("rate", [0, 0.3])
def test_local_attention(ops, lengths, window, rate):
    if isinstance(ops, OnDevice) and DEVICE == "cpu":
        lengths = [min(length, 105) for length in lengths[-2:]]
    sequences, dropout = sequences_of(lengths), dropout_for(sum(lengths), rate)
    assert_twins(
        ops, lambda o, x: o.attention(x, Attention(sequences, 2, dropout, window)), [torch.randn(sum(lengths), 78)], []
    )


@pytest.mark.parametrize("kind", RelativeKind)
@pytest.mark.parametrize(
    ("lengths", "heads", "size", "rate", "window"),
    [
        ([1], 1, 1, 0, None),
        ([13, 1, 12, 49, 2, 2, 3, 1, 1], 2, 13, 0.3, None),
        ([150, 48], 1, 64, 0, None),
        ([103], 1, 8, 0.3, 9),
    ],
)
def test_relative_attention(ops, kind, lengths, heads, size, rate, window):
    if isinstance(ops, OnDevice) and DEVICE == "cpu":
        lengths = [min(length, 66) for length in lengths[:4]]
    settings = Attention(sequences_of(lengths), heads, dropout_for(sum(lengths), rate), window, kind)
    qkv = torch.randn(sum(lengths), 3 * heads * size)
    table = torch.randn(2 * max(lengths) - 1, heads if kind is RelativeKind.BIAS else qkv.shape[1])
    assert_twins(ops, lambda o, x, relative: o.attention(x, settings, relative), [qkv, table], [])


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (3, 14), (2, 64), (1, 70)])
def test_rotary_positions(ops, heads, size):
    sequences = sequences_of([1, 21, 4])
    assert_twins(ops, lambda o, x: o.rotary(x, sequences, heads, 100.0), [torch.randn(26, 3 * heads * size)], [])


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_the_norm_of_a_stream_in_fp32(ops, rows, columns):
    """In 16 bits, the offset would wipe out the differences."""
    offset, parameters = torch.full((rows, columns), 16.0), list(torch.randn(2, columns))

    def call(o, x, gamma, beta=None):
        return o.stream_norm(o.add_to_stream(offset, x), gamma, beta, 0.1)

    for given in parameters, parameters[:1]:
        assert_twins(ops, call, [torch.randn(rows, columns)], given)


@pytest.mark.parametrize(("rows", "columns"), SHAPES)
def test_tied_embedding_and_dropout(ops, rows, columns):
    indices, dropout = [torch.randint(11, (rows,)), torch.randint(2, (rows,))], dropout_for(rows)

    def call(o, words, segments, bias):
        return o.linear(o.dropout(o.embed([words, segments], indices), dropout), words, bias)

    assert_twins(ops, call, [], [torch.randn(11, columns), torch.randn(2, columns), torch.randn(11)])


@pytest.mark.parametrize(("rows", "classes"), [*SHAPES, (0, 5), (3, 30522)])
def test_cross_entropy(ops, rows, classes):
    logits, labels = 5 * torch.randn(rows, classes), torch.randint(classes, (rows,))
    labels[::2] = logits[::2].to(ops.dtype).argmax(1)
    labels[1:2] = -1
    assert_twins(ops, lambda o, x: o.cross_entropy(x, labels)[0], [logits], [])
    logits = logits.to(ops.dtype)
    assert ops.cross_entropy(logits, labels)[1] == (logits.argmax(1) == labels).sum()


def test_the_gradient_of_rows_that_many_tokens_share(ops):
    indices = torch.tensor([0] * 32 + [1] * 1050 + [2, 3, 3] + list(range(4, 40)))[torch.randperm(1121)]
    assert_twins(ops, lambda o, table: o.embed([table], [indices]), [], [torch.randn(41, 5)])


def test_a_vocabulary_of_any_size_goes_from_the_product_to_the_loss(ops):
    labels, parameters = torch.tensor([36, -1, 0, 7]), [torch.randn(37, 16).bfloat16().float() / 4, torch.randn(37)]
    assert_twins(
        ops, lambda o, x, w, b: o.cross_entropy(o.linear(x, w, b), labels)[0], [torch.randn(4, 16)], parameters
    )


def test_a_tie_goes_to_the_first_class(ops):
    logits = torch.zeros(2, 5000, dtype=ops.dtype).index_fill(1, torch.tensor([7, 4103]), 1)
    assert [int(ops.cross_entropy(logits, torch.tensor([label, -1]))[1]) for label in (7, 4103)] == [1, 0]


def test_a_nan_logit_is_not_hidden(ops):
    logits = torch.zeros(1, 40, dtype=ops.dtype)
    logits[0, 20] = torch.nan
    assert ops.cross_entropy(logits, torch.tensor([3]))[0].isnan()


def test_indices_are_checked_before_memory_is_touched(kernels):
    ops = CpuOps(kernels)
    with pytest.raises(IndexError):
        ops.embed([torch.zeros(4, 8)], [torch.tensor([4])])
    with pytest.raises(IndexError):
        ops.cross_entropy(torch.zeros(1, 4), torch.tensor([4]))


@pytest.mark.parametrize("size", [1, 37, 50001])
@pytest.mark.parametrize("moments", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("l2", "decay", "max_norm"), [(0, 0.1, 0), (0.1, 0, 0), (0, 0.1, 10)], ids=["adamw", "adam", "lamb"]
)
def test_adam_step(kernels, size, moments, l2, decay, max_norm):
    tensors = [torch.randn(size), torch.randn(size), torch.randn(size).to(moments), torch.rand(size).to(moments)]
    ours, twin = [t.clone() for t in tensors], tensors
    step = AdamStep(0.1, 0.5, 0.9, 0.99, 1e-6, l2, decay, 0.3, 0.2, max_norm, 12345)
    CpuOps(kernels).adam_step(*ours, step)
    Ops().adam_step(*twin, step)
    torch.testing.assert_close(ours, twin)
    assert not ours[1].any()
    if moments == torch.bfloat16:  # both round at random, and must draw alike
        assert (ours[2] == twin[2]).float().mean() > 0.99


@pytest.mark.parametrize("size", [1, 37, 50001])
def test_sgd_step_and_norms(kernels, size):
    twin = list(torch.randn(3, size))
    ours = [tensor.clone() for tensor in twin]
    torch.testing.assert_close(
        CpuOps(kernels).squared_norms(ours), torch.stack(twin).double().square().sum(1), rtol=1e-6, atol=0
    )
    step = SgdStep(0.1, 0.5, 0.9, 0.8, 0.01)
    CpuOps(kernels).sgd_step(*ours, step)
    Ops().sgd_step(*twin, step)
    torch.testing.assert_close(ours, twin)


def test_a_16_bit_moment_decays_by_a_thousandth(kernels):
    weight, grad, m = torch.zeros(3, 4000)
    v = torch.ones(4000, dtype=torch.bfloat16)
    for key in range(200):
        CpuOps(kernels).adam_step(weight, grad, m, v, AdamStep(0, 1, 0.9, 0.999, 1e-6, 0, 0, 1, 1, 0, key * 7919))
    assert float(v.float().mean()) == pytest.approx(0.999**200, abs=0.003)


def test_dropout_has_its_rate_and_no_pattern():
    keys = torch.arange(2000, dtype=torch.int32)
    masks = [(dropout_scales(Dropout(0.1, keys, site), 256, heads=2) == 0).float() for site in (0, 1)]
    mask = masks[0]
    assert float(mask.mean()) == pytest.approx(0.1, abs=0.002)
    for one, other in (mask[1:], mask[:-1]), (mask[..., 1:], mask[..., :-1]), (mask[:, 0], mask[:, 1]), masks:
        assert float((one * other).mean()) == pytest.approx(0.01, abs=0.001)


@pytest.mark.skipif(len(instruction_sets()) == 1, reason="this CPU has only the portable kernels")
def test_kernels_that_fail_their_check_stop_the_run(monkeypatch):
    fastest, right = instruction_sets()[0], CpuOps.bias_activation
    assert select.select_ops("auto", torch.float32).name == fastest
    monkeypatch.setattr(
        CpuOps,
        "bias_activation",
        lambda self, *a: right(self, *a) + 0.1 * right(self, *a) ** 2 * (self.name == fastest),
    )
    with pytest.raises(RunError, match=f"{fastest} kernels.*disagree.*--kernels {instruction_sets()[1]} "):
        select.select_ops("auto", torch.float32)
    assert select.select_ops("portable", torch.float32).name == "portable"


@pytest.mark.parametrize("kind", RelativeKind)
def test_a_wrong_relative_term_stops_the_run(monkeypatch, kind):
    ops, right = select.select_ops("auto", torch.float32), CpuOps.attention
    select.check_relative(ops, kind, torch.device("cpu"))
    monkeypatch.setattr(
        CpuOps, "attention", lambda self, qkv, settings, table: right(self, qkv, settings, table.flip(0))
    )
    with pytest.raises(RunError, match="relative position"):
        select.check_relative(ops, kind, torch.device("cpu"))


def test_a_second_loss_cannot_use_logits_that_the_first_has_overwritten(kernels):
    logits = torch.randn(3, 5, requires_grad=True) * 1
    squares = logits.square().sum()  # which saves them for its own backward pass
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        (CpuOps(kernels).cross_entropy(logits, torch.arange(3))[0] + squares).backward()


def test_a_computed_weight_is_refused_and_not_left_without_a_gradient(kernels):
    weight = torch.randn(4, 4, requires_grad=True)
    with pytest.raises(ValueError, match="computed from"):
        CpuOps(kernels).linear(torch.randn(3, 4), 2 * weight).sum().backward()


def test_the_bindings_state_each_kernels_arguments():
    def letter(argument):
        return "p" if "*" in argument else "d" if argument.split()[0] == "double" else "i"

    source = "".join(path.read_text() for path in (ROOT / "custom_ops").glob("*.cpp"))
    declared = re.findall(r"KERNEL\(void, (\w+)\)\s*\(([^)]*)\)", source)
    signatures = {name: "".join(map(letter, arguments.split(","))) for name, arguments in declared}
    assert signatures == SIGNATURES | engine_abi.SIGNATURES
    with pytest.raises(ctypes.ArgumentError):
        Library("portable").squared_norm(1.0, None, torch.ones(1), ctypes.c_double())


def test_the_check_for_other_cpus_calls_every_kernel():
    assert set(re.findall(r'call\("(\w+)"', (ROOT / "tests/native/check_training.cpp").read_text())) == set(SIGNATURES)


def test_the_kernels_run_on_pytorchs_own_threads():
    """With a runtime of their own, they would not follow `set_num_threads`. Each thread's partial sum rounds apart."""
    x, totals = torch.randn(4096, 64), set()
    for threads in 1, 2, 3, 2:
        torch.set_num_threads(threads)
        Library("portable").add_column_sums(x.dtype, *x.shape, x, total := torch.zeros(64))
        totals.add(tuple(total.tolist()))
    assert len(totals) == 3
