"""Layer times under the user's node names."""

import json

import numpy as np
import pytest

from tests.backends.tensorrt.models import VERSIONS
from tests.precision.models import images, resnet
from tests.precision.test_fp16 import LOOP
from tests.standin.tensorrt import launch
from tests.support import build, model
from trtserve.backends.tensorrt.attribution import attribute, read_layers
from trtserve.backends.tensorrt.payload import ParsedNode, PlanMetadata

NODES = ("conv", "bn", "relu", "a | b]", "fc", "unused")
SETTINGS = PlanMetadata(
    nodes=NODES,
    steps={"conv": ParsedNode("Conv", ("conv", "bn")), "x/int8": ParsedNode("QuantizeLinear", ())}
    | {name: ParsedNode("Op", (name,)) for name in NODES[2:5]},
)


def rows(*layers, settings=SETTINGS):
    """Each layer takes 1 ms."""
    times = {each if isinstance(each, str) else each["Name"]: 1.0 for each in layers}
    text = json.dumps({"Layers": layers}).replace("\\u001e", "\x1e").replace("\\u001f", "\x1f")
    rows, _ = attribute({name: [ms] for name, ms in times.items()}, read_layers(text), settings)
    return [(row.name, row.ms) for row in rows]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(
    ("source", "options"),
    [(resnet(), {}), (resnet(), {"int8": True, "fp16": True, "calib": images(2)}), (LOOP, {})],
    ids=["fp32", "int8", "loop"],
)
def test_each_node_is_in_one_row_and_plain_runs_are_not_profiled(machine, version, source, options):
    calls = machine.install(version).cuda.calls
    context = build(source, **options).create_context()
    layers = context.profile(runs=3).layers
    assert sorted(node for layer in layers for node in layer.nodes) == sorted(node.name for node in source.graph.node)
    running = {node for layer in layers if layer.ms for node in layer.nodes}
    assert running >= {node.name for node in source.graph.node if node.op_type in ("Conv", "Gemm", "Loop")}
    assert all(each.native.profiler is None for each in context._loaded.runner._context.natives.all)
    assert ("launch" in calls) == (source is not LOOP)


@pytest.mark.slow
def test_an_engine_that_normalizes_on_the_gpu_has_no_row_for_that(machine):
    machine.install()
    engine = build(model("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }"), preprocess="imagenet")
    profile = engine.create_context().profile({"x": np.zeros((20, 30, 3), np.uint8)}, runs=1)
    assert [layer.name for layer in profile.layers] == ["(preprocess: resize)", "y"]
    assert profile.shapes == {"x": (1, 3, 8, 8)} and profile.machine.endswith("T4")


@pytest.mark.slow
def test_a_layer_that_is_reported_several_times_in_a_run_has_their_sum(machine, monkeypatch):
    def report_three_times(context):
        for ms in (1, 2, 4):
            context._profiler.report_layer_time("y", ms)
        return True

    machine.install()
    monkeypatch.setattr(launch, "report", report_three_times)
    profile = build(model("(float[4] x) => (float[4] y) { y = Relu(x) }")).create_context().profile(runs=3)
    assert [(layer.name, layer.ms) for layer in profile.layers] == [("y", 7)]


def test_metadata_with_both_separators_properties_and_odd_names():
    assert rows(
        {"Name": "Reformatting CopyNode for Input Tensor 0 to conv", "LayerType": "Reformat", "Metadata": ""},
        {"Name": "q", "LayerType": "kgen", "Metadata": "[ONNX Layer: x/int8]"},
        {"Name": "k1", "LayerType": "CaskConvolution", "Metadata": "[ONNX Layer: relu]\x1e[ONNX Layer: conv | p: 1]"},
        {"Name": "k2", "LayerType": "kgen", "Metadata": "[ONNX Layer: relu]\x1f[ONNX Layer: a | b]]"},
        {"Name": "k3", "LayerType": "gemm", "Metadata": "[ONNX Layer: fc]"},
        {"Name": "k4", "LayerType": "kgen", "Metadata": "[ONNX Layer: fc]"},
    ) == [
        ("(reformat Reformatting CopyNode for Input Tensor 0 to conv)", 1),
        ("(reformat q)", 1),
        ("conv + bn + relu", 1),
        ("a | b]", 1),
        ("fc", 2),
        ("(optimised away)", 0),
    ]


def test_names_alone_lead_back_where_there_is_no_metadata():
    found = rows("w + x/int8 + conv + PWN(relu)", "{ForeignNode[a | b]...fc]}")
    assert found == [("conv + bn + relu", 1), ("a | b] + fc", 1), ("(optimised away)", 0)]


def test_the_wait_for_a_dla_counts_as_its_time():
    loadable = {"Name": "{ForeignNode[conv...relu]}", "LayerType": "DLA"}
    assert rows(loadable, {"Name": "relu from nvm", "LayerType": "Reformat"})[0] == ("DLA: conv + bn + relu", 2)


def test_a_bare_plans_layers_keep_their_names():
    assert rows("Conv_5 + Relu_7", settings=PlanMetadata()) == [("Conv_5 + Relu_7", 1)]
