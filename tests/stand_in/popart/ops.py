"""Each op returns its outputs, and a function from the first ones' gradients to its inputs' gradients."""

import math

import numpy as np

from .api import require
from .model import TYPES

OPS = {}
RAISE_ON_GRADIENT = ("Equal",)


def op(*attributes, domain="ai.onnx"):
    def register(function):
        OPS[domain, function.__name__] = function, set(attributes)
        return function

    return register


def _to_shape(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


def _binary(a, b, value, by_a, by_b):
    return [value], lambda g: [_to_shape(g * by_a, a.shape), _to_shape(g * by_b, b.shape)]


def _unary(value, slope):
    return [value], lambda g: [g * slope]


@op()
def Add(a, b):
    return _binary(a, b, a + b, 1, 1)


@op()
def Sub(a, b):
    return _binary(a, b, a - b, 1, -1)


@op()
def Mul(a, b):
    return _binary(a, b, a * b, b, a)


@op()
def Sum(*terms):
    return [sum(terms[1:], terms[0])], lambda g: [g] * len(terms)


@op()
def Equal(a, b):
    return [a == b], None


@op()
def Identity(x):
    return _unary(x, 1)


@op()
def Tanh(x):
    return _unary(np.tanh(x), 1 - np.tanh(x) ** 2)


@op()
def Sigmoid(x):
    y = (1 + np.tanh(x / 2)) / 2
    return _unary(y, y * (1 - y))


@op()
def Relu(x):
    return _unary(np.maximum(x, 0), x > 0)


@op("ratio")
def Dropout(x, ratio, random):
    scale = np.float32(1) if random is None else (random.random(x.shape) >= ratio) / np.float32(1 - ratio)
    return _unary((x * scale).astype(np.float32), scale)


@op("to")
def Cast(x, to):
    require(TYPES[to] != np.int64, "a Cast to INT64 cannot be lowered")
    with np.errstate(over="ignore"):
        y = x.astype(TYPES[to])
    return [y.astype(np.float32) if y.dtype.kind == "f" else y], lambda g: [g if x.dtype.kind == "f" else None]


@op()
def MatMul(a, b):
    return [a @ b], lambda g: [_to_shape(g @ b.swapaxes(-1, -2), a.shape), _to_shape(a.swapaxes(-1, -2) @ g, b.shape)]


@op()
def Gather(table, indices):
    require(0 <= indices.min() <= indices.max() < len(table), "Gather's index is out of range")

    def backward(g):
        total = np.zeros_like(table)
        np.add.at(total, indices, g)
        return [total]

    return [table[indices]], backward


@op()
def Reshape(x, shape):
    return [x.reshape(shape)], lambda g: [g.reshape(x.shape)]


@op("perm")
def Transpose(x, perm):
    return [x.transpose(perm)], lambda g: [g.transpose(np.argsort(perm))]


@op("axis")
def Split(x, axis, count):
    return np.split(x, count, axis), lambda *g: [np.concatenate(g, axis)]


@op("keepdims")
def ReduceSum(x, keepdims):
    return [np.asarray(x.sum(keepdims=bool(keepdims)))], lambda g: [np.full_like(x, g)]


@op("axis", "keepdims")
def ArgMax(x, axis, keepdims):
    require(not keepdims, "keepdims is not stood in for")
    return [x.argmax(axis).astype(np.int32)], lambda g: [None]


def _log_softmax(x, axis):
    """As in opset 11, over all axes from `axis` on."""
    axes = tuple(range(axis, x.ndim))
    shifted = x - x.max(axes, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axes, keepdims=True)), axes


@op("axis")
def Softmax(x, axis=1):
    y, axes = _log_softmax(x, axis)
    y = np.exp(y)
    return [y], lambda g: [y * (g - (g * y).sum(axes, keepdims=True))]


@op("axis")
def LogSoftmax(x, axis=1):
    y, axes = _log_softmax(x, axis)
    return [y], lambda g: [g - np.exp(y) * g.sum(axes, keepdims=True)]


@op(domain="ai.graphcore")
def Detach(x):
    return [x], lambda g: [None]


@op(domain="ai.graphcore")
def Gelu(x):
    c = math.sqrt(2 / math.pi)
    t = np.tanh(c * (x + 0.044715 * x**3))
    return _unary(x * (1 + t) / 2, (1 + t) / 2 + x * (1 - t * t) * c * (1 + 3 * 0.044715 * x * x) / 2)


@op(domain="ai.graphcore")
def GeluErf(x):
    cdf = (1 + np.vectorize(math.erf, [np.float32])(x / math.sqrt(2))) / 2
    return _unary(x * cdf, cdf + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


@op("num_groups", "epsilon", domain="ai.graphcore")
def GroupNormalization(x, scale, bias, num_groups, epsilon=1e-5):
    require(x.ndim == 2 and num_groups == 1, "only layer norm is stood in for")
    mean, inverse = x.mean(1, keepdims=True), 1 / np.sqrt(x.var(1, keepdims=True) + epsilon)
    unit = (x - mean) * inverse

    def backward(g, *_):
        h = g * scale
        return [
            (h - h.mean(1, keepdims=True) - unit * (h * unit).mean(1, keepdims=True)) * inverse,
            (g * unit).sum(0),
            g.sum(0),
        ]

    return [unit * scale + bias, mean[:, 0], inverse[:, 0]], backward


@op("reduction", "inputIsLogProbability", domain="ai.graphcore")
def Nll(x, labels, reduction, inputIsLogProbability):
    require(reduction == "None" and inputIsLogProbability == 1, "only this form of Nll is stood in for")
    require(labels.dtype.kind in "iu" and 0 <= labels.min() <= labels.max() < x.shape[1], "Nll's label is out of range")
    chosen = np.arange(x.shape[1]) == labels[:, None]
    return [-x[chosen]], lambda g: [-g[:, None] * chosen]
