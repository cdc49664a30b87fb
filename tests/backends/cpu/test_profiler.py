import gc
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from tests.support import RELU, build, floats, model
from trtserve import Network
from trtserve.backends.cpu.profiler import CpuProfiler


def rows(source, **options):
    """The nodes of each row, having checked that every node is in exactly one."""
    layers = build(source).create_context().profile(runs=1, **options).layers
    assert sorted(node for layer in layers for node in layer.nodes) == sorted(Network.from_onnx(source).node_names)
    assert len({layer.name for layer in layers}) == len(layers)
    for layer in layers:
        if layer.name == "(optimised away)":
            assert layer.ms == 0
        else:
            assert layer.name == " + ".join(layer.nodes) or (layer.name.startswith("(reformat") and not layer.nodes)
    return [layer.name if layer.name != "(optimised away)" else set(layer.nodes) for layer in layers if layer.nodes]


def conv_weights():
    return {"w1": floats(32, 32, 3, 3), "w2": floats(32, 32, 3, 3, seed=1), "s": np.ones(32, np.float32)}


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_residual_block(kind, dtype):
    source = model(
        f"""({kind}[1,32,8,8] x) => ({kind}[1,32,8,8] y) {{
            conv1 = Conv<pads=[1,1,1,1]>(x, w1)  bn1 = BatchNormalization(conv1, s, s, s, s)  relu = Relu(bn1)
            conv2 = Conv<pads=[1,1,1,1]>(relu, w2)  bn2 = BatchNormalization(conv2, s, s, s, s)
            add = Add(bn2, relu)  last = Relu(add)
            y = Softmax(last)
        }}""",
        **{name: weight.astype(dtype) for name, weight in conv_weights().items()},
    )
    assert rows(source) == ["conv1 + bn1 + relu", "conv2 + bn2 + add + last", "y"]


def test_nodes_that_vanish():
    source = model(
        """(float[N,4] x) => (float[N,4] y) {
            same = Identity(x)  unused = Abs(x)  cast = Cast<to=1>(same)
            a = Sigmoid(cast)  dropout = Dropout(a)
            constant = Constant<value_float=2.0>()  folded = Sqrt(constant)
            b = Pow(dropout, folded)  y = Identity(b)
        }"""
    )
    assert rows(source) == ["a", "b", {"same", "unused", "cast", "dropout", "constant", "folded", "y"}]


def test_of_two_equal_nodes_one_is_optimized_away():
    found = rows(
        model("(float[4] x) => (float[4] y) { a = Exp(x)  b = Exp(x)  c = Sin(a)  d = Cos(b)  y = Div(c, d) }")
    )
    assert found[-1] in ({"a"}, {"b"})
    assert all(" + " not in row for row in found[:-1])


def test_a_fused_pattern():
    source = model(
        """(float[2,8] x) => (float[2,8] y) {
            a = Sin(x)  div = Div(a, root)  erf = Erf(div)  add = Add(erf, one)  mul = Mul(a, add)
            gelu = Mul(mul, half)  y = Cos(gelu)
        }""",
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    assert rows(source) == ["a", "div + erf + add + mul + gelu", "y"]


def test_one_node_that_becomes_several_kernels():
    source = model(
        "(float[4] x) => (float[4] y) { a = Sin(x)  call = local.Two(a)  soft = Mish(call)  y = Cos(soft) }",
        opset=18,
        functions='<domain: "local", opset_import: ["": 18]> Two (p) => (q) { r = Exp(p)  q = Tanh(r) }',
    )
    assert rows(source) == ["a", "call", "soft", "y"]


def test_inserted_casts_are_reformats():
    source = model("(float16[4] x) => (float16[4] y) { a = Sin(x)  y = Cos(a) }")
    assert rows(source) == ["a", "y"]
    assert build(source).info.precision == "fp16"


def test_an_fp16_node_that_becomes_several_kernels_is_apart_from_the_next():
    source = model("(float16[4,4] x) => (float16[4,4] y) { a = Sin(x)  soft = Softmax(a)  y = MatMul(soft, a) }")
    assert rows(source) == ["a", "soft", "y"]


REPEAT = """Loop(n, "", {0}) <body = outer (int64 i, bool on, {1} v) => (bool still, {1} next) {{
    still = Identity(on)  {2}
}}>"""
ADDING = REPEAT.format("a", "float[4]", "next = Add(v, w)")
INNER = """next = Loop(n, "", v) <body = inner (int64 j, bool c, float[4] u) => (bool d, float[4] t) {
    d = Identity(c)  t = Add(u, a)
}>"""
LOOPS = {
    "loop": f"node = {ADDING}",
    "nested": "node = " + REPEAT.format("a", "float[4]", INNER),
    "function": "node = local.Repeat(n, a, w)",
    "if": f"""more = Greater(n, zero)  node = If(more) <
        then_branch = t () => (float[4] r) {{ r = {ADDING} }}, else_branch = e () => (float[4] s) {{ s = Neg(a) }}>""",
    "plain if": """more = Greater(n, zero)  node = If(more) <
        then_branch = t () => (float[4] r) { r = Exp(a) }, else_branch = e () => (float[4] s) { s = Neg(a) }>""",
    "scan": """node = Scan(a) <num_scan_inputs = 1, body = b (float v) => (float r) { r = Neg(v) }>""",
    "two": f"first = {ADDING}  node = " + REPEAT.format("first", "float[4]", "next = Mul(v, a)"),
    "sequence": "empty = SequenceEmpty()  list = "
    + REPEAT.format("empty", "seq(float[4])", "next = SequenceInsert(v, a)")
    + "  node = SequenceAt(list, zero)",
    "bfloat16": "b = Cast<to=16>(a)  c = "
    + REPEAT.format("b", "bfloat16[4]", "next = Identity(v)")
    + " node = Cast<to=1>(c)",
    "empty optional": """more = Greater(n, zero)  maybe = If(more) <
        then_branch = t () => (optional(float[4]) r) { r = Optional<type = float[4]>() },
        else_branch = e () => (optional(float[4]) s) { s = Optional(a) }>
        has = OptionalHasElement(maybe)  node = Where(has, a, w)""",
}
CASES = [*((kind, "") for kind in LOOPS), *((kind, ", string[1] unused") for kind in ("sequence", "bfloat16"))]


@pytest.mark.parametrize(("kind", "more"), CASES)
def test_the_profiler_records_nothing_within_control_flow(kind, more, monkeypatch):
    source = model(
        f"(float[4] x, int64 n{more}) => (float[4] y) {{ a = Sin(x)  {LOOPS[kind]}  y = Cos(node) }}",
        functions=f'<domain: "local", opset_import: ["": 17]> Repeat (n, a, w) => (r) {{ r = {ADDING} }}'
        * (kind == "function"),
        w=floats(4),
        zero=0,
    )
    inputs = {"x": floats(4), "n": np.array(20)} | ({"unused": np.array(["a"], object)} if more else {})
    logs, kernel_ms = [], CpuProfiler._kernel_ms
    monkeypatch.setattr(
        CpuProfiler, "_kernel_ms", lambda self, *given: logs.append(given[0]) or kernel_ms(self, *given)
    )
    context = build(source).create_context()
    trace = context._loaded.runner.trace(inputs, 2)
    np.testing.assert_array_equal(trace.outputs["y"], context.run(inputs)["y"])
    assert sorted(node for row in trace.layers for node in row.nodes) == sorted(Network.from_onnx(source).node_names)
    loops = {node.name for node in source.graph.node if node.op_type in ("Loop", "Scan", "If", "Repeat")}
    assert loops <= {row.name for row in trace.layers if row.ms > 0}
    assert {len(times) for times in trace.runs_ms} == {2}
    assert '"Sin"' in logs[0] and '"Cos"' in logs[0] and "nested" not in logs[0]


def test_a_random_shape_may_pass_both_through_and_around_an_if():
    source = model(
        """(float[9999] x) => (float[M] y) {
            noise = RandomUniformLike(x)  keep = Greater(noise, half)  a = Compress(x, keep)
            most = ReduceMax<keepdims=0>(a)  more = Greater(most, half)  node = If(more) <
                then_branch = t () => (float[M] r) { r = Exp(a) }, else_branch = e () => (float[M] s) { s = Neg(a) }>
            y = Add(node, a)
        }""",
        half=np.float32(0.5),
    )
    assert rows(source) == ["noise", "keep", "a", "most", "more", "node", "y"]


@pytest.mark.parametrize("name", ['quote " and \\', "line\nbreak", "ReorderOutput", "k0", "日本語"])
def test_any_node_name(name):
    source = model("(float[4] x) => (float[4] y) { a = Sin(x)  y = Cos(a) }")
    source.graph.node[1].name = name
    assert rows(source) == ["a", name]


def test_profiling_leaves_no_file_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    engine = build(RELU)
    engine.create_context().profile()
    assert list(tmp_path.iterdir())
    del engine
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_a_plain_run_loads_neither_the_profiler_nor_graph_tooling(tmp_path):
    build(RELU).save(tmp_path / "m.engine")
    program = f"""
import os, sys, numpy, trtserve
trtserve.Engine.load({str(tmp_path / "m.engine")!r}).create_context().run({{"x": numpy.zeros((1, 4), "f")}})
print(os.environ["ORT_DISABLE_TELEMETRY"], {{"onnx", "onnx_ir", "trtserve.backends.cpu.profiler"}} & set(sys.modules))
"""
    assert (
        subprocess.check_output(["env", "-u", "ORT_DISABLE_TELEMETRY", sys.executable, "-c", program]) == b"1 set()\n"
    )


def test_fused_activations_between_convolutions_have_their_own_rows():
    source = model(
        """(float[1,32,8,8] x) => (float[1,32,8,8] y) {
            c = Conv<pads=[1,1,1,1]>(x, w1)  gate = Sigmoid(c)  silu = Mul(c, gate)
            d = Conv<pads=[1,1,1,1]>(silu, w2)
            q = Div(d, root)  e = Erf(q)  a = Add(e, one)  m = Mul(d, a)  gelu = Mul(m, half)
            skip = Add(silu, gelu)
            y = Conv<pads=[1,1,1,1]>(skip, w1)
        }""",
        **conv_weights(),
        root=np.float32(2**0.5),
        one=np.float32(1),
        half=np.float32(0.5),
    )
    assert rows(source) == ["c", "gate + silu", "d", "q + e + a + m + gelu", "skip", "y"]


def test_a_transpose_that_a_reformat_performs_is_not_charged_to_the_next_node():
    body = "t = Transpose<perm=[0,3,1,2]>(x)  c = Conv<pads=[1,1,1,1]>(t, w1)  y = Transpose<perm=[0,2,3,1]>(c)"
    assert rows(model(f"(float[1,8,8,32] x) => (float[1,8,8,32] y) {{ {body} }}", **conv_weights())) == ["t", "c", "y"]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_chain_of_quantized_layers_has_a_row_for_each_kernel(dtype):
    """ONNX Runtime converts such a chain to NHWC, which renames every tensor within it."""

    def pair(name):
        return f"q{name} = QuantizeLinear({name}, s, z)  d{name} = DequantizeLinear(q{name}, s, z)"

    source = model(
        f"""(float[1,8,8,8] x) => (float[1,8,1,1] y) {{
            {pair("x")}  k = DequantizeLinear(w, s, wz)
            a = Conv<pads=[1,1,1,1]>(dx, k)  {pair("a")}
            pool = MaxPool<kernel_shape=[2,2]>(da)  {pair("pool")}
            b = Conv<pads=[1,1,1,1]>(dpool, k)  {pair("b")}
            swish = HardSwish(db)  {pair("swish")}
            add = Add(dswish, dpool)  {pair("add")}
            c = Conv(dadd, k)  {pair("c")}
            mean = GlobalAveragePool(dc)  q = QuantizeLinear(mean, s, z)  y = DequantizeLinear(q, s, z)
        }}""",
        w=(floats(8, 8, 3, 3) * 30).astype(np.int8),
        s=np.float32(0.1),
        z=dtype(3),
        wz=np.int8(0),
    )
    found = [row.split(" + ") for row in rows(source) if isinstance(row, str)]
    layers = [[name for name in row if name in ("a", "pool", "b", "add", "c", "mean")] for row in found]
    assert [row for row in layers if row] == [["a"], ["pool"], ["b"], ["add"], ["c"], ["mean"]]
    assert ["dx", "a", "qa"] in found and ["dadd", "c", "qc"] in found and ["swish"] in found
