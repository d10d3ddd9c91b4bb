"""An ONNX file, parsed without onnx."""

import struct
from collections import defaultdict, namedtuple

import numpy as np

from .api import require

TYPES = {1: np.float32, 6: np.int32, 7: np.int64, 9: np.bool_, 10: np.float16, 12: np.uint32}
Node = namedtuple("Node", "op domain name inputs outputs attributes")


def _varint(data, at):
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    value |= data[at] << shift
    return value - (value >> 63 << 64), at + 1


def _fields(*messages):
    """Each field's values by its number. Several messages merge, as protobuf's do."""
    fields = defaultdict(list)
    for data in messages:
        at = 0
        while at < len(data):
            tag, at = _varint(data, at)
            if tag & 7 == 5:
                value, at = struct.unpack_from("<f", data, at)[0], at + 4
            else:
                value, at = _varint(data, at)
                if tag & 7 == 2:
                    value, at = data[at : at + value], at + value
            fields[tag >> 3].append(value)
    return fields


def _text(values):
    return [bytes(value).decode() for value in values] or [""]


def _tensor(data):
    fields = _fields(data)
    require(fields[9], f"the tensor {_text(fields[8])[0]} is not raw data")
    return np.frombuffer(fields[9][0], TYPES[fields[2][0]]).reshape(fields[1]).copy()


def _attribute(fields):
    readers = {
        1: lambda: fields[2][0],
        2: lambda: fields[3][0],
        3: lambda: _text(fields[4])[0],
        4: lambda: _tensor(fields[5][0]),
    }
    return readers.get(fields[20][0], lambda: fields[8])()


def _node(data):
    fields = _fields(data)
    attributes = {_text(own[1])[0]: _attribute(own) for own in map(_fields, fields[5])}
    op, domain, name = (_text(fields[number])[0] for number in (4, 7, 3))
    return Node(op, domain or "ai.onnx", name, [n for n in _text(fields[1]) if n], _text(fields[2]), attributes)


class Model:
    def __init__(self, source):
        if isinstance(source, str):
            with open(source, "rb") as stream:
                source = stream.read()
        require(len(source) < 2**31, "the model is over protobuf's limit")
        model = _fields(memoryview(source))
        graph = _fields(*model[7])
        self.opsets = {_text(own[1])[0] or "ai.onnx": own[2][0] for own in map(_fields, model[8])}
        self.nodes = [_node(data) for data in graph[1]]
        self.initializers = {_text(_fields(data)[8])[0]: _tensor(data) for data in graph[5]}
        self.inputs = {}
        for info in map(_fields, graph[11]):
            name, tensor = _text(info[1])[0], _fields(_fields(info[2][0])[1][0])
            dimensions = [_fields(dimension)[1] for dimension in _fields(*tensor[2])[1]]
            require(all(dimensions), f"the shape of {name} is not static")
            self.inputs[name] = TYPES[tensor[1][0]], [size for (size,) in dimensions]
