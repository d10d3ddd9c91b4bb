"""The sessions. STAND_IN_DIES_AT_RUN makes the process die in that run, and STAND_IN_RECORD names a log of options."""

import enum
import json
import os
import sys

import numpy as np

from .api import PyStepIO, SessionOptions, SyntheticDataMode, require
from .model import Model
from .ops import OPS, RAISE_ON_GRADIENT
from .rules import check_graph, check_placement, check_serialisation


def _wide(array):
    return array.astype(np.float32) if array.dtype == np.float16 else array


class _Session:
    def __init__(self, source, flow, device, options, loss=None, optimizer=None):
        self._model, self._flow, self._device = Model(source), flow, device
        self._options = options = options or SessionOptions()
        self._loss, self._optimizer = loss, optimizer
        self._types = check_graph(self._model, training=bool(loss))
        check_placement(self._model, options, flow._batches, device, training=bool(loss))
        used = {name for node in self._model.nodes for name in node.inputs}
        self._host = {name: array for name, array in self._model.initializers.items() if name in used}
        self._slots = {name: optimizer._state(name, array) for name, array in self._host.items()} if optimizer else {}
        require(not optimizer or set(optimizer._specific) <= set(self._host), "specific values for an unknown tensor")
        for name, slots in self._slots.items():
            for prefix, fresh in slots.items():
                self._host[prefix + name] = stored = self._model.initializers.get(prefix + name, fresh)
                require(
                    (stored.shape, stored.dtype) == (fresh.shape, fresh.dtype),
                    f"{prefix}{name} has another shape or type",
                )
        self._leading = [flow._batches, options.accumulationFactor, options.replicatedGraphCount]
        self._prepared, self._on_device, self._random, self._runs = False, None, None, 0
        values, _ = self._forward(self._host, self._zeros())
        require(all(name in values for name in flow._anchors), "an anchor is not in the graph")
        require(
            not loss or (loss in values and values[loss].size == 1), "the loss must be a node's output of one element"
        )
        self._shapes = {name: values[name].shape for name in flow._anchors}
        if "STAND_IN_RECORD" in os.environ:
            with open(os.environ["STAND_IN_RECORD"], "a") as record:
                facts = {
                    "python": list(sys.version_info[:2]),
                    "ipus": device.numIpus,
                    "batches": flow._batches,
                    **vars(options),
                }
                print(json.dumps(facts, default=lambda v: v.name if isinstance(v, enum.Enum) else vars(v)), file=record)

    def _zeros(self):
        return {name: np.zeros(shape, dtype) for name, (dtype, shape) in self._model.inputs.items()}

    def _forward(self, weights, feed):
        values, tape = {name: _wide(array) for name, array in {**weights, **feed}.items()}, []
        for node in self._model.nodes:
            if node.op == "Constant":
                values[node.outputs[0]] = _wide(node.attributes["value"])
                continue
            inputs = [values[name] for name in node.inputs]
            if "__serialize_matmul_mode" in node.attributes:
                check_serialisation(node, *inputs)
            keywords = {key: value for key, value in node.attributes.items() if not key.startswith("__")}
            keywords.update(
                {"Dropout": {"random": self._random}, "Split": {"count": len(node.outputs)}}.get(node.op, {})
            )
            outputs, backward = OPS[node.domain, node.op][0](*inputs, **keywords)
            values.update(zip(node.outputs, outputs))
            tape.append((node, backward))
        return values, tape

    def prepareDevice(self, loadEngine=True):
        require(not (loadEngine and self._device._offline), "an offline device cannot load an engine")
        self._prepared = True

    def weightsFromHost(self):
        require(self._prepared and not self._device._offline, "the device is not prepared")
        self._on_device = dict(self._host)

    def setRandomSeed(self, seedValue):
        require(self._prepared, "the device is not prepared")
        self._random = np.random.default_rng(seedValue) if self._loss else None

    def weightsToHost(self):
        self._host = dict(self._on_device)

    def readWeights(self, weights_io, /):
        for name, array in weights_io._weights.items():
            if name in self._host:
                require(
                    (array.size, array.dtype) == (self._host[name].size, self._host[name].dtype),
                    f"bad buffer for {name}",
                )
                array[...] = self._host[name].reshape(array.shape)

    def initAnchorArrays(self):
        leading = [size for size in self._leading if size > 1]
        return {name: np.zeros([*leading, *shape], self._types[name]) for name, shape in self._shapes.items()}

    def getCycleCount(self, id=""):
        require(
            self._options.instrumentWithHardwareCycleCounter and self._runs, "cycles need instrumentation and a run"
        )
        return len(self._model.nodes) * int(np.prod(self._leading))

    def _callbacks(self, stepio):
        if not isinstance(stepio, PyStepIO):
            return stepio._callbacks
        arrays, parts = {**stepio._inputs, **stepio._outputs}, int(np.prod(self._leading))
        require(set(stepio._inputs) == set(self._model.inputs), "the inputs are not the graph's")
        require(all(array.flags.c_contiguous and array.size % parts == 0 for array in arrays.values()), "bad buffer")
        rows = {name: iter(array.reshape(parts, -1)) for name, array in arrays.items()}
        return lambda name, _: next(rows[name]), lambda name: None, lambda name: next(rows[name]), lambda name: None

    def _micro_batch(self, callbacks):
        fetch, fetched, place, placed = callbacks
        streams = self._options.syntheticDataMode == SyntheticDataMode.Off
        feed = self._zeros()
        for name, like in feed.items() if streams else []:
            array = fetch(name, False)
            require((array.size, array.dtype) == (like.size, like.dtype), f"bad buffer for {name}")
            like[...] = array.reshape(like.shape)
            fetched(name)
        values, tape = self._forward(self._on_device, feed)
        for name in self._flow._anchors if streams else []:
            place(name)[...] = values[name].ravel()
            placed(name)
        return values, tape

    def run(self, stepio, debugName=""):
        require(self._on_device is not None, "weightsFromHost comes before run")
        self._runs += 1
        if str(self._runs) == os.environ.get("STAND_IN_DIES_AT_RUN"):
            print("IPU link failure", file=sys.stderr, flush=True)
            os._exit(9)
        callbacks = self._callbacks(stepio)
        for _ in range(self._leading[0]):
            self._batch(self._micro_batch(callbacks) for _ in range(self._leading[1] * self._leading[2]))


class InferenceSession(_Session):
    def __init__(self, fnModel, dataFlow, deviceInfo, inputShapeInfo=None, patterns=None, userOptions=None):
        super().__init__(fnModel, dataFlow, deviceInfo, userOptions)

    def _batch(self, passes):
        list(passes)


class TrainingSession(_Session):
    def __init__(
        self, fnModel, dataFlow, loss, optimizer, deviceInfo, inputShapeInfo=None, patterns=None, userOptions=None
    ):
        super().__init__(fnModel, dataFlow, deviceInfo, userOptions, loss, optimizer)

    def updateOptimizerFromHost(self, optimizer, /):
        require(optimizer._fixed() == self._optimizer._fixed(), "only the optimizer's non-constant values may change")
        self._optimizer = optimizer

    def _gradients(self, values, tape):
        gradients = {self._loss: np.ones_like(values[self._loss])}
        for node, backward in reversed(tape):
            if any(name in gradients for name in node.outputs):
                require(node.op not in RAISE_ON_GRADIENT, f"a gradient reaches {node.op}")
                incoming = [gradients.get(name, np.zeros_like(values[name])) for name in node.outputs]
                for name, gradient in zip(node.inputs, backward(*incoming)):
                    if gradient is not None:
                        gradients[name] = gradients.get(name, 0) + gradient.astype(np.float32)
        return gradients

    def _batch(self, passes):
        totals = dict.fromkeys(self._slots, 0)
        for values, tape in passes:
            gradients = self._gradients(values, tape)
            totals = {name: total + gradients[name] for name, total in totals.items()}
        self._optimizer._clip(totals)
        for name, gradient in totals.items():
            state = {prefix: _wide(self._on_device[prefix + name]) for prefix in self._slots[name]}
            weight, state = self._optimizer._update(name, _wide(self._on_device[name]), gradient, state)
            for prefix, value in {"": weight, **state}.items():
                self._on_device[prefix + name] = np.asarray(value, self._on_device[prefix + name].dtype)
