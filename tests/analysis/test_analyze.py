"""Verdicts, targets and the command."""

import csv
import json
import re

import pytest

from tests.analysis.analyzed import analyzed
from tests.backends.tensorrt.models import DENSE, field_case_17
from tests.support import build, floats, model, real_model, save
from trtserve import ModelError, Network, analyze
from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.input_model import InputModel
from trtserve.analysis.targets import list_targets
from trtserve.analysis.tensorrt_operators import FIRST_RELEASE
from trtserve.core.config import BuilderConfig
from trtserve.core.info import TIMING_ONLY
from trtserve.report.analysis import analysis_text

WIDE = model(
    "(float[N,100] x) => (float[N,100] y) { a = MatMul(x, w)  b = Softmax(a)  y = Neg(b) }", w=floats(100, 100)
)


@pytest.mark.slow
def test_mobilenet_fits_6_mib_and_no_stm32h7(cli):
    path = real_model("mobilenetv2-7")
    document = cli("analyze", path, "--ram", "6MiB", "--flash", "16MiB", "--json").json
    assert document["fits"] and document["totals"]["ram_bytes"] <= 6 << 20 and document["layers"][0]["device"] == "cpu"
    for name in ("STM32H7", "stm32h743"):
        done = cli("analyze", path, "--target", name)
        assert done.status == 1 and all(words in done.out for words in ("437,721,664", "pred_fwd", "It does not fit"))


def test_the_margin_and_the_largest_batch_are_exact():
    verdict = analyzed(WIDE, ram=100_000, flash=40_000).verdict
    assert verdict.fits and [need.margin_bytes for need in verdict.needs] == [100_000 - 1600, 0]
    for batch, fits in ((verdict.largest_batch, True), (verdict.largest_batch + 1, False)):
        other = analyzed(WIDE, f"x:{batch}x100", ram=100_000).verdict
        assert (other.fits, other.largest_batch) == (fits, verdict.largest_batch)
    assert analyzed(WIDE, ram=100_000, flash=39_999).verdict.largest_batch == 0
    fixed = model("(float[N,4] x) => (float[] y) { r = Reshape(x, to)  y = Neg(r) }", to=[1, 4])
    assert analyzed(fixed, ram=1 << 20).verdict.largest_batch == 1


def test_on_a_gpu_the_weights_and_the_runtime_count_too():
    (need,) = analyzed(WIDE, max_batch=8, target="t4").verdict.needs
    assert list(need.parts.values()) == [40_000, 6400, 6400, 768 << 20]


@pytest.mark.parametrize(
    ("layer", "good", "bad", "words"),
    [
        ("Conv", "1x3x5", "1x4x5", "need 3 input channels"),
        ("Conv<group=2>", "1x6x5", "1x3x5", "need 6 input channels"),
        ("ConvTranspose", "1x2x1", "1x3x1", "need 2 input channels"),
        ("Conv<strides=[4], dilations=[2], pads=[1,0]>", "1x3x4", "1x3x3", "too small for its kernel"),
        ('Conv<auto_pad="SAME_UPPER">', "1x3x1", "1x1x1", "need 3 input channels"),
    ],
)
def test_a_convolution_that_cannot_run_does_not_fit(layer, good, bad, words):
    def source(shape):
        return model(f"(float[{shape}] x) => (float[] y) {{ y = {layer}(x, w) }}", w=floats(2, 3, 3))

    assert analyzed(source("N,C,L"), f"x:{good}", ram=1 << 20).verdict.fits
    for declared, shapes in (("N,C,L", f"x:{bad}"), (bad.replace("x", ","), None)):
        with pytest.raises(ModelError, match=f"node 'y'.*{words}"):
            analyzed(source(declared), shapes, ram=1 << 20)


def test_unknown_sizes_leave_the_verdict_open():
    source = "(float[4] x) => (float[] y) { a = local.Mystery(x)  y = Relu(a) }"
    assert (analyzed(source, ram=1000).verdict.fits, analyzed(source, ram=10).verdict.fits) == (None, False)


@pytest.mark.parametrize(
    ("target", "lacking"),
    [
        ("jetson-tx2", {"Det", "HardSwish", "LayerNormalization"}),
        ("xavier-nx", {"Det", "LayerNormalization"}),
        ("t4", {"Det"}),
    ],
)
def test_the_operators_that_a_targets_tensorrt_lacks(target, lacking):
    nodes = (
        "a = HardSwish(x)  b = LayerNormalization(a, s)  y = If(c) <then_branch = t () => (float p) { p = Det(b) }, "
    )
    nodes += "else_branch = e () => (float q) { q = ReduceMax<keepdims=0>(b) }>"
    verdict = analyzed(model(f"(float[2,2] x, bool c) => (float y) {{ {nodes} }}", s=floats(2)), target=target).verdict
    assert (verdict.fits, set(verdict.lacking_operators), verdict.lacking_operators["Det"]) == (False, lacking, ("y",))


def test_real_tensorrt_rtx_has_the_operators_of_our_table():
    trt = pytest.importorskip("tensorrt_rtx")
    builder = trt.Builder(logger := trt.Logger())
    parser = trt.OnnxParser(network := builder.create_network(0), logger)
    lacking = [name for name in FIRST_RELEASE if not parser.supports_operator(name)]
    assert lacking == ["DeformConv"]  # Full TensorRT has it as a plugin.
    del parser, network


def test_field_case_17_a_dla(cli, tmp_path):
    path, flags = save(tmp_path / "m.onnx", field_case_17()), ("--target", "jetson-agx-orin", "--fp16", "--dla-core", 0)
    document = cli("analyze", path, *flags, "--allow-gpu-fallback", "--json").json
    layers = document["layers"]
    assert [each["device"] for each in layers] == ["dla", "gpu", "dla", "gpu"] and not layers[0]["reasons"]
    assert "channel" in layers[1]["reasons"][0] and "padding" in layers[3]["reasons"][0]
    assert (document["dla_segments"], document["dla_crossings"], document["fits"]) == (2, 3, True)
    refused = cli("analyze", path, *flags)
    assert refused.status == 1 and "--allow-gpu-fallback" in refused.out and "channel" in refused.out
    ranged = analyzed(field_case_17("N"), max_batch=8, target="jetson-agx-orin", dla_core=0, allow_gpu_fallback=True)
    assert {each.device for each in ranged.layers} == {"gpu"} and "nothing runs on the DLA" in ranged.warnings
    assert "T4" in (message := cli("analyze", path, "--target", "t4", "--dla-core", 0).refusal) and "no DLA" in message


def test_your_own_target_and_its_roofline(cli, tmp_path, monkeypatch):
    board = {
        "title": "Mine",
        "kind": "gpu",
        "ram": "1MiB",
        "reserved": 0,
        "tops": {"fp32": 1e-3},
        "gigabytes_per_second": 1,
    }
    (tmp_path / "mine.json").write_text(json.dumps({"Board": board}), encoding="utf-8-sig")
    monkeypatch.setenv("TRTSERVE_TARGETS", str(tmp_path / "mine.json"))
    flags = save(tmp_path / "m.onnx", WIDE), "--target", "board"
    small, large = (cli("analyze", *flags, "--shapes", f"x:{rows}x100", "--json").json["layers"][0] for rows in (1, 64))
    assert (small["estimated_ms"], small["bound_by"]) == (pytest.approx(40_800 / 1e6), "memory")
    assert (large["estimated_ms"], large["bound_by"]) == (pytest.approx(2 * 640_000 / 1e6), "compute")
    assert "It is not measured" in cli("analyze", *flags).out and "Mine" in cli("analyze", "--list-targets").out
    (tmp_path / "mine.json").write_text(json.dumps({"board": board | {"ram": "lots"}}))
    assert "at board.ram" in cli("analyze", *flags).refusal


def test_each_of_our_targets_names_its_sources():
    targets = list_targets().values()
    assert all(each.sources and each.tops and (each.release or each.flash is not None) for each in targets)


def test_an_engine_has_its_own_precisions(cli, tmp_path):
    build(DENSE, int8=True, calib=floats(16, 16)).save(tmp_path / "m.engine")
    (layer,) = cli("analyze", "m.engine", "--json").json["layers"]
    assert (layer["precision"], layer["weight_bytes"]) == ("int8", 128 + 32)


def test_an_analysis_says_what_its_figures_rest_on():
    built = analyze(build(DENSE, int8=True, timing_only=True))
    assert (built.precision, built.warnings) == ("int8, as built", (TIMING_ONLY,))
    assert analyzed(WIDE).precision == "fp32, as in the model"
    assert analyzed(WIDE, int8=True).precision == "int8, estimated for int8=True"


def test_a_layer_lists_each_tensor_that_it_reads():
    source = "(float[2,6] x) => (float[] y) { a, b = Split<axis=1>(x, s)  y = Concat<axis=1>(a, x, b) }"
    last = analyzed(model(source, s=[2, 4])).layers[-1]
    assert (last.input_shapes, last.input_sources) == (((2, 2), (2, 6), (2, 4)), ("a", "x", "a"))
    assert last.connected_to == ("a", "x")


@pytest.mark.parametrize(
    ("kernels", "layers"),
    [({"b": 0}, ["aby"]), ({"a": 0, "y": 1}, ["ab", "y"]), ({"a": 0, "b": 1, "y": 1}, ["a", "b", "y"])],
)
def test_no_layer_spans_two_kernels(kernels, layers):
    source = "(float[1,3,5] x) => (float[] y) { a = Conv(x, w)  b = Relu(a)  y = GlobalMaxPool(b) }"
    loaded = InputModel.load("m", Network.from_onnx(model(source, w=floats(2, 3, 3))), BuilderConfig())
    analysis = loaded.analyze(AnalysisOptions(memory=MemoryBudget(), kernels=kernels))
    assert ["".join(each.nodes) for each in analysis.layers] == layers


def test_names_stay_text_in_every_form(cli, tmp_path):
    source = model("(float[2,2] x) => (float y) { a = Neg(x)  y = local.Custom(a) }")
    source.graph.node[0].name = name = '=1+1,"[red]\x1b[2J\né'
    path = save(tmp_path / "m.onnx", source)
    assert "\x1b" not in (out := cli("analyze", path, "-o", "m.txt").out) and re.search(r"\ny +Custom.* unknown", out)
    assert cli("analyze", path, "-o", "m.csv").status == cli("analyze", path, "-o", "m.json").status == 0
    first, second = csv.DictReader((tmp_path / "m.csv").read_text(encoding="utf-8-sig").splitlines())
    assert first["name"] == second["connected_to"] == "'" + r'=1+1,"[red]\x1b[2J\né' and second["macc"] == "unknown"
    assert json.loads((tmp_path / "m.json").read_text())["layers"][0]["name"] == name
    assert "Parameters" in (tmp_path / "m.txt").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def mobilenet_on_a_dla():
    return analyzed(real_model("mobilenetv2-7"), target="jetson-agx-orin", dla_core=0)


@pytest.mark.parametrize("width", [70, 80, 100, 160])
def test_it_fits_the_terminal(mobilenet_on_a_dla, width):
    text = analysis_text(mobilenet_on_a_dla, width, "#")
    assert max(map(len, text.splitlines())) <= width and "11,239,456" in text and ("From" in text) == (width >= 100)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--target", "jetson-orin"), "did you mean"),
        (("--compression", 3), "4 or 8"),
        (("--ram", "much"), "not a size"),
        (("--target", "t4", "--flash", "1MiB"), "for a microcontroller"),
        (("--dla-core", 0, "--flash", "1MiB"), "for a microcontroller"),
        (("-o", "m.txt", "--html", "m.txt"), "would both write"),
        (("--dla-core", 2), "only DLA core 0 and 1"),
        (("--html", "m.onnx"), "would be lost"),
        (("-o", "m.xlsx"), "end its name with"),
        (("--against", "m.onnx"), "without --html"),
    ],
)
def test_invalid_options(cli, tmp_path, flags, words):
    assert words in cli("analyze", save(tmp_path / "m.onnx", WIDE), *flags).refusal


def test_a_custom_target_by_any_name_and_without_a_tensorrt_version(cli, tmp_path, monkeypatch):
    board = {"title": "Mine", "kind": "jetson", "ram": "4GiB", "aliases": ["rev_b"]}
    (tmp_path / "mine.json").write_text(json.dumps({"My_Board 2": board}))
    monkeypatch.setenv("TRTSERVE_TARGETS", str(tmp_path / "mine.json"))
    for name in ("My_Board 2", "rev_b"):
        done = cli("analyze", save(tmp_path / "m.onnx", WIDE), "--target", name)
        assert done.status == 0 and "the operators are not checked" in done.err


def test_an_unknown_cost_has_no_share():
    text = analysis_text(analyzed("(float[4] x) => (float[] y) { y = local.Mystery(x) }"), None, "#")
    assert re.search(r"x +unknown +0 +0%$", text, re.MULTILINE)


def test_the_notes_say_why_the_batch_is_1():
    for_dla = analyzed(field_case_17("N"), dla_core=0, fp16=True, target="jetson-agx-orin")
    assert any("DLA" in note for note in for_dla.notes)
