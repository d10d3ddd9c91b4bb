"""Writing ONNX nodes in a form that both PopART and ONNX Runtime accept.

Weights are the only initializers, because PopART trains every initializer; constants are Constant nodes; and every
tensor is stored as raw data, because PopART misreads the other fields.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx
from onnx import helper, numpy_helper

from briskbert.base.errors import InputError
from briskbert.base.version import __version__
from briskbert.data.examples import Array

_IR_VERSIONS = {11: 6, 17: 8}
_LARGEST_FILE = 2**31 - 1  # protobuf's limit


class Builder:
    def __init__(self, opset: int, dtype: npt.DTypeLike = np.float32) -> None:
        self.opset, self.dtype = opset, np.dtype(dtype)
        self.graph = onnx.GraphProto(name="encoder")
        self.initializers: dict[str, Array] = {}  # views of the weights, copied only as they are written
        self._scope, self._attributes = "", dict[str, Any]()

    @contextmanager
    def scope(self, name: str, **attributes: Any) -> Iterator[None]:
        """Nodes made inside get the name as a prefix, and these attributes."""
        outer = self._scope, self._attributes
        self._scope, self._attributes = f"{self._scope}{name}/", self._attributes | attributes
        try:
            yield
        finally:
            self._scope, self._attributes = outer

    def _info(self, name: str, dtype: npt.DTypeLike, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    def input(self, name: str, dtype: npt.DTypeLike, shape: Sequence[int | str]) -> str:
        self.graph.input.append(self._info(name, dtype, shape))
        return name

    def output(self, name: str, value: str, shape: Sequence[int | str], dtype: npt.DTypeLike | None = None) -> str:
        self.graph.node.append(helper.make_node("Identity", [value], [name], name=name, **self._attributes))
        self.graph.output.append(self._info(name, dtype or self.dtype, shape))
        return name

    def nodes(
        self, op: str, inputs: Sequence[str], outputs: int, domain: str | None = None, **attributes: Any
    ) -> list[str]:
        name = f"{self._scope}{op}_{len(self.graph.node)}"
        results = [f"{name}:{index}" for index in range(outputs)]
        placed = attributes if op == "Constant" else self._attributes | attributes
        self.graph.node.append(helper.make_node(op, inputs, results, name=name, domain=domain, **placed))
        return results

    def node(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.nodes(op, inputs, 1, **attributes)[0]

    def constant(self, value: Any, dtype: npt.DTypeLike | None = None) -> str:
        return self.node("Constant", value=numpy_helper.from_array(np.asarray(value, dtype or self.dtype)))

    def cast(self, x: str, dtype: npt.DTypeLike) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def split(self, x: str, parts: int, axis: int) -> list[str]:
        return self.nodes("Split", [x], parts, axis=axis)

    def prune(self) -> None:
        """Removes the nodes that no output depends on, of which ONNX Runtime would warn."""
        needed = {output.name for output in self.graph.output}
        for at, node in reversed(list(enumerate(self.graph.node))):
            if needed.isdisjoint(node.output):
                del self.graph.node[at]
            else:
                needed.update(node.input)

    def save(self, path: Path, metadata: Mapping[str, str]) -> None:
        """One tensor at a time: protobuf merges messages laid end to end, so no second copy of the model is made."""
        domains = {"": self.opset} | {node.domain: 1 for node in self.graph.node if node.domain}
        model = helper.make_model(
            self.graph,
            opset_imports=[helper.make_opsetid(*entry) for entry in domains.items()],
            ir_version=_IR_VERSIONS[self.opset],
            producer_name="briskbert",
            producer_version=__version__,
        )
        helper.set_model_props(model, dict(metadata))
        if model.ByteSize() + sum(array.nbytes + 256 for array in self.initializers.values()) > _LARGEST_FILE:
            raise InputError(f"{path.name}: the model is over ONNX's limit of 2 GiB. Use the Hugging Face folder.")
        with open(path, "wb") as stream:
            stream.write(model.SerializeToString())
            for name, array in self.initializers.items():
                part = onnx.ModelProto()
                part.graph.initializer.append(numpy_helper.from_array(array, name))
                stream.write(part.SerializeToString())
