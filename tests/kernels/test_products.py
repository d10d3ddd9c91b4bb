"""The packed products in each type, on each instruction set, with and without its extensions."""

import numpy as np
import pytest
import torch

from briskbert.base.errors import RunError
from briskbert.base.native import Operands, instruction_sets
from briskbert.config.sections import ACTIVATIONS
from briskbert.ops import select
from briskbert.ops.cpu import CpuInt8Ops, CpuOps
from briskbert.ops.int8 import LEVELS, NARROW_LEVELS, PlainInt8Ops
from briskbert.ops.library import Library
from briskbert.ops.packed import Products
from briskbert.ops.plain import Ops
from briskbert.ops.settings import Activation

ROUTES = [(name, True) for name in instruction_sets()]
ROUTES += [(name, False) for name in instruction_sets() if name in ("avx512", "neon")]
# Rows, outputs, inputs. The last two are deeper than a task's block and than a chunk of the weight's gradient.
SHAPES = [(1, 1, 1), (257, 193, 300), (600, 97, 7), (5, 1100, 1030), (2051, 20, 70)]
SHAPES += np.random.default_rng(0).integers(1, 130, (12, 3)).tolist()


@pytest.fixture(params=ROUTES, ids=lambda route: route[0] + "-bare" * (not route[1]))
def library(request):
    before = torch.get_num_threads()
    torch.manual_seed(0)
    yield Library(*request.param)
    torch.set_num_threads(before)


def twin_of(library):
    return PlainInt8Ops(narrow_levels=LEVELS if library.has_instruction(Operands.INT8) else NARROW_LEVELS)


def results(call, grad, *tensors):
    """The result and each gradient. The last tensor's gradient is added to what is there."""
    leaves = [tensor.clone().requires_grad_() for tensor in tensors]
    start = leaves[-1].grad = torch.zeros_like(leaves[-1]) + grad.abs().max().float() / 1024
    start = start.clone()
    y = call(*leaves)
    y.backward(grad.to(y.dtype))
    leaves[-1].grad -= start
    return [value.double() for value in (y.detach(), *(leaf.grad for leaf in leaves))]


def errors(ours, expected):
    return [float((a - b).norm() / b.norm().clamp(min=1e-12)) for a, b in zip(ours, expected, strict=True)]


def linear_results(linear, grad, x, weight, bias):
    return results(lambda x, bias, weight: linear(x, weight, bias), grad, x, bias, weight)


def layer(rows, outputs, inputs):
    return torch.randn(rows, outputs), torch.randn(rows, inputs), torch.randn(outputs, inputs), torch.randn(outputs)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["fp32 rows", "bf16 rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_float_products_are_exact_for_operands_of_their_type(library, dtype, stored):
    products = Products(library, dtype)
    for shape in SHAPES:
        grad, x, weight, bias = (tensor.bfloat16().float() for tensor in layer(*shape))
        ours = linear_results(products.linear, grad, x.to(stored), weight, bias)
        exact = linear_results(torch.nn.functional.linear, *(tensor.double() for tensor in (grad, x, weight, bias)))
        y, x_grad, *parameters = errors(ours, exact)
        assert max(y, x_grad) < (1e-6 if stored == torch.float32 else 4e-3), shape
        assert max(parameters) < 1e-5, shape  # summed in fp32, however the rows are stored


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=["fp32", "bf16", "int8"])
def test_no_product_depends_on_the_number_of_threads(library, dtype):
    for shape in SHAPES[1:5]:
        tensors, runs = layer(*shape), []
        for threads in 1, 3, 8:
            torch.set_num_threads(threads)
            products = Products(library, dtype)
            y, x_grad, _, weight_grad = linear_results(products.linear, *tensors)
            runs.append([y, x_grad, weight_grad])
        torch.testing.assert_close(runs[1:], runs[:1] * 2, atol=0, rtol=0)


def with_zeros(grad, x, weight, bias):
    for tensor in grad, x, weight:
        tensor[::3] = 0
        tensor[:, 1::4] = 0
    return grad, x, weight, bias


def with_outliers(grad, x, weight, bias):
    x[:, 0] *= 100
    x[-1] *= 1000
    grad[0] *= 1e4
    weight[:, -1] *= 30
    return grad * 1e-9, x, weight, bias


def at_the_limits(grad, x, weight, bias):
    """After the rotation every integer is the greatest, so any sum that could saturate does."""
    first_of_group = (torch.arange(x.shape[1]) % 64 == 0).float()
    return torch.ones_like(grad), first_of_group.expand_as(x), first_of_group.expand_as(weight), bias


@pytest.mark.parametrize("change", [lambda *values: values, with_zeros, with_outliers, at_the_limits])
def test_int8_products_match_their_twin(library, change):
    for shape in SHAPES:
        tensors = [tensor.contiguous() for tensor in change(*layer(*shape))]
        ours, twin = (linear_results(ops.linear, *tensors) for ops in (CpuInt8Ops(library), twin_of(library)))
        assert max(errors(ours, twin)) < 1e-3, shape  # a value halfway between two levels may go either way


def test_many_gradients_below_a_step_still_add_up(library):
    """As a softmax over 1,000 positions gives them. They cancel the one large gradient exactly."""
    grad, x = torch.full((1001, 4), 1e-3), torch.ones(1001, 64)
    grad[500] = -1
    *_, weight_grad = linear_results(CpuInt8Ops(library).linear, grad, x, torch.randn(4, 64), torch.zeros(4))
    assert weight_grad.abs().max() < 0.05


@pytest.mark.parametrize("change", [lambda *values: values, with_outliers])
def test_int8_is_close_to_float(library, change):
    tensors = change(*layer(300, 200, 256))
    ours, exact = (linear_results(ops.linear, *tensors) for ops in (CpuInt8Ops(library), Ops()))
    y, x_grad, _, weight_grad = errors(ours, exact)
    assert 1e-3 < max(y, x_grad) < 0.04
    assert weight_grad < 0.04


@pytest.mark.parametrize(
    "activation",
    [Activation(name, 0.1 * (name == "LRelu")) for name in ACTIVATIONS] + [Activation("LRelu", -3)],
    ids=str,
)
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["fp32 rows", "bf16 rows"])
def test_an_activation_joined_with_its_product(library, activation, stored):
    for shape in SHAPES[1:3]:
        grad, x, weight, _ = layer(*shape)
        tensors = grad, (3 * x).to(stored), torch.randn(shape[2]), weight
        ours, twin = (
            results(lambda x, bias, weight, o=ops: o.activated_linear(x, bias, activation, weight), *tensors)
            for ops in (CpuInt8Ops(library), twin_of(library))
        )
        assert max(errors(ours, twin)) < (1e-3 if stored == torch.float32 else 2e-2), shape


@pytest.mark.parametrize("place", range(3), ids=["gradient", "input", "weight"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_rounding_does_not_hide_what_is_not_finite(library, place, value):
    tensors = layer(9, 70, 70)
    tensors[place][3, 5] = value
    leaves = [tensor.requires_grad_() for tensor in tensors[1:]]
    y = CpuInt8Ops(library).linear(*leaves)
    y.backward(tensors[0])
    reached = [[leaves[0].grad, leaves[1].grad], [y, leaves[1].grad], [y, leaves[0].grad]][place]
    assert not any(tensor.isfinite().all() for tensor in reached)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_weight_is_packed_once_for_each_change(library, dtype, monkeypatch):
    products, packings, pack = Products(library, dtype), [], library.pack_weight
    monkeypatch.setattr(library, "pack_weight", lambda *values: packings.append(pack(*values)))
    x, weight = torch.randn(4, 64, requires_grad=True), torch.randn(8, 64, requires_grad=True)
    for _ in range(3):
        (before := products.linear(x, weight, None)).sum().backward()
    weight.detach().mul_(2)
    torch.testing.assert_close(products.linear(x, weight, None), 2 * before)
    assert len(packings) == 2


def test_a_cpu_with_amx_gives_pytorch_few_row_counts(monkeypatch):
    ops, counts, linear = CpuOps(Library("portable"), torch.bfloat16), set(), torch.nn.functional.linear
    monkeypatch.setattr(ops, "_products", lambda x, weight: None)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: counts.add(len(x)) or linear(x, *rest))
    for rows in range(300, 500, 7):
        grad, x, weight, bias = layer(rows, 8, 16)
        ours = linear_results(ops.linear, grad, x.bfloat16(), weight, bias)
        assert max(errors(ours, linear_results(linear, grad, x, weight, bias))) < 2e-2
    assert counts == set(range(320, 513, 32))


def test_int8_kernels_that_fail_their_check_stop_the_run(library, monkeypatch):
    assert isinstance(select.select_int8_ops(library.instruction_set).int8, CpuInt8Ops)
    right = Products.input_gradient
    monkeypatch.setattr(Products, "input_gradient", lambda self, *a: right(self, *a) * (1 + (self.dtype == torch.int8)))
    following = [*instruction_sets(), "reference"][instruction_sets().index(library.instruction_set) + 1]
    with pytest.raises(RunError, match=f"int8 kernels.*disagree.*--kernels {following}"):
        select.select_int8_ops(library.instruction_set)
    assert isinstance(select.select_int8_ops("reference").int8, PlainInt8Ops)
