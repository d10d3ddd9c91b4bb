"""The stand-in refuses what PopART would, and offers nothing that PopART lacks."""

import enum
import importlib
import inspect
import json
import subprocess
import sys

import onnx
import pytest

from tests.helpers import ROOT, TINY
from tests.popart_backend.conftest import ON_IPU, stand_in_only

pytestmark = stand_in_only


@pytest.fixture
def popart(monkeypatch):
    monkeypatch.syspath_prepend(str(ROOT / "tests" / "stand_in"))
    with monkeypatch.context() as hidden:
        hidden.delitem(sys.modules, "onnx")
        module = importlib.import_module("popart")
    yield module
    for name in [name for name in sys.modules if name.partition(".")[0] == "popart"]:
        del sys.modules[name]


@pytest.fixture
def model(cli):
    return onnx.load(
        cli(f"{TINY} {ON_IPU} --compile-only --pipeline --gradient-accumulation-factor 9").folder / "graph.onnx"
    )


def compile_with(popart, model, accumulation=9):
    options = popart.SessionOptions()
    options.virtualGraphMode, options.enablePipelining = popart.VirtualGraphMode.Manual, True
    options.enableGradientAccumulation, options.accumulationFactor = True, accumulation
    device = popart.DeviceManager().createIpuModelDevice({"numIPUs": 4})
    return popart.TrainingSession(
        model.SerializeToString(), popart.DataFlow(1, {}), "loss", popart.SGD({}), device, userOptions=options
    )


def test_an_unknown_option(popart):
    with pytest.raises(AttributeError):
        popart.SessionOptions().enableGroupedMatmuls = False
    with pytest.raises(popart.popart_exception, match="tuple"):
        popart.SGD({"defaultLearningRate": [0.1, False]})


def test_an_op_of_opset_12(popart, model):
    next(node for node in model.graph.node if node.op_type == "Equal").op_type = "GreaterOrEqual"
    with pytest.raises(popart.popart_exception, match=r"no op ai\.onnx\.GreaterOrEqual"):
        compile_with(popart, model)
    model.opset_import[0].version = 12
    with pytest.raises(popart.popart_exception, match="opset 12"):
        compile_with(popart, model)


def test_a_node_without_placement(popart, model):
    del next(node for node in model.graph.node if node.op_type == "Tanh").attribute[:]
    with pytest.raises(popart.popart_exception, match="has no __ipu_number"):
        compile_with(popart, model)


def test_too_little_accumulation(popart, model):
    compile_with(popart, model)
    with pytest.raises(popart.popart_exception, match="depth of 9"):
        compile_with(popart, model, accumulation=8)


def test_it_cannot_be_imported_after_onnx():
    assert (
        "after onnx"
        in subprocess.run([sys.executable, "-c", "import onnx, popart"], capture_output=True, text=True).stderr
    )


def test_it_offers_only_what_popart_has(popart, shared):
    api = json.loads((shared.parent / "reference/popart-api.json").read_text())
    for name, own in vars(popart).items():
        if not inspect.isclass(own) or issubclass(own, Exception):
            continue
        if issubclass(own, enum.Enum):
            assert set(own.__members__) <= set(api["enums"][name]), name
            continue
        real = api["classes"][name]
        methods = {key: real["methods"][key] for key in dir(own) if not key.startswith("_")}
        for key, overloads in (
            methods | ({"__init__": real["init"]} if "init" in real and own.__init__ is not object.__init__ else {})
        ).items():
            ours = [
                (p.name, p.kind == p.POSITIONAL_ONLY)
                for p in inspect.signature(getattr(own, key)).parameters.values()
                if p.name != "self"
            ]
            assert any(
                ours == [(p["name"], p.get("positional_only", False)) for p in theirs][: len(ours)]
                for theirs in overloads
            ), (name, key)
        if issubclass(own, popart.api._Fields):
            assert set(vars(own())) <= set(real["fields"]), name
    for (domain, op), (_, attributes) in popart.ops.OPS.items():
        assert attributes <= set(api["ops"][domain][op].get("attributes", attributes)), op
    assert set(api["node_attributes"]) >= popart.rules.NODE_ATTRIBUTES
    for optimizer in popart.SGD, popart.Adam:
        assert set(dict(optimizer._DEFAULTS)) <= set(api["optimizer_values"][optimizer.__name__]["insertSpecific"])
