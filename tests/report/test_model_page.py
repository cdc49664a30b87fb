"""The page of `analyze` and `profile` agrees with the terminal. The cases E1 to E8 are from use in a browser."""

import csv
import re
from datetime import date
from pathlib import Path

import numpy as np
import pytest

import trtserve
from tests.backends.tensorrt.models import field_case_17
from tests.report.layer_table import (
    cards,
    column,
    missing_from_card,
    printed_times,
    row,
    shown_times,
    sort_by,
    titles,
    total,
    words,
)
from tests.report.page_checks import saved_csv
from tests.standin.cuda import ORIN
from tests.support import RELU, build, floats, model, real_model, save, serving
from trtserve.core.info import TIMING_ONLY
from trtserve.core.machine import processor
from trtserve.core.timing import LayerTime, ProfileResult
from trtserve.report.model_page import profile_view, write_model_page
from trtserve.report.profile import show_profile

pytestmark = pytest.mark.slow
RESIDUAL = model(
    """(float[1,8,16,16] x) => (float[1,8,8,8] y) {
        first = Conv<pads=[1,1,1,1]>(x, w)  active = Relu(first)
        second = Conv<pads=[1,1,1,1]>(active, v)  added = Add(second, x)  y0 = Relu(added)
        third = Conv<pads=[1,1,1,1]>(y0, w)  y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(third) }""",
    w=floats(8, 8, 3, 3),
    v=floats(8, 8, 3, 3, seed=1),
)


def assert_agrees_with_profile(page):
    out, err = page.terminal.out, page.terminal.err
    assert shown_times(page) == printed_times(out)
    assert missing_from_card(cards(page), [*out.split("\n\n")[1].splitlines(), *err.splitlines()]) == []


def test_e1_a_profile_has_the_terminals_rows_and_times(report):
    page = report("profile", real_model("resnet18"), "--shapes", "input:4x3x224x224", "--runs", 1)
    assert_agrees_with_profile(page)
    assert column(page, "Type")[:2] == ["Conv+BN+Relu", "MaxPool"]
    assert column(page, "Output")[:2] == ["4x64x112x112", "4x64x56x56"]
    assert f"under the profiler, {total(page, 'ms')} ms" in page.terminal.out
    sort_by(page, "ms")
    printed = sorted((float(ms) for ms, _, _ in printed_times(page.terminal.out)), reverse=True)
    assert list(map(float, column(page, "ms"))) == printed


@pytest.mark.parametrize("dla", [False, True])
def test_tensorrts_fused_layers_are_the_terminals_rows(machine, report, tmp_path, dla):
    machine.install("10.3", (ORIN,), dla_cores=2)
    build(RESIDUAL, backend="tensorrt", fp16=True, dla_core=0 if dla else None).save(tmp_path / "m.engine")
    page = report("profile", "m.engine", "--runs", 2)
    assert_agrees_with_profile(page)
    types = dict(zip(column(page, "Layer"), column(page, "Type"), strict=True))
    if dla:
        assert [kind for name, kind in types.items() if name.startswith("DLA: ")] == [
            "Conv+Relu+Conv+Add+Relu+Conv+MaxPool"
        ]
    else:  # `analyze` would put the Add in a layer of its own, and the pooling with the third convolution.
        assert [types[name] for name in ("second + added + y0", "third", "y")] == ["Conv+Add+Relu", "Conv", "MaxPool"]
    assert total(page, "Params") == f"{2 * 8 * 8 * 3 * 3:,}"


def test_a_served_model_has_only_its_times(report, tmp_path):
    with serving(save(tmp_path / "m.onnx", RELU)) as server:
        page = report("profile", f"grpc://{server.address}/m", "--runs", 3)
    assert_agrees_with_profile(page)
    assert column(page, "Layer") == ["y"] and page.locator("#graph").is_hidden() and page.locator("#views").is_hidden()


def measured(name, *layers):
    times = {"runs": 1, "build_ms": 0, "load_ms": 0, "first_run_ms": 1, "mean_ms": 1}
    texts = {"backend": "cpu", "precision": "fp32", "name": name, "date": "", "input_origin": ""}
    return ProfileResult(**times, **texts, shapes={}, layers=layers, generated_inputs=True, notes=(), warnings=())


def test_ties_round_as_in_the_terminal(visit, tmp_path, capfd):
    result = measured("m", *(LayerTime(str(ms), (), ms) for ms in (0.0625, 0.1875, 0.3125, 0.0025, 4.435)))
    show_profile(result)
    write_model_page(tmp_path / "r.html", [[profile_view(result, (), {}, [])]])
    assert shown_times(visit(tmp_path / "r.html")) == printed_times(capfd.readouterr().out)


def test_ensemble_steps_can_be_filtered(visit, tmp_path):
    result = measured("m", LayerTime("y", ("y",), 1, "crop"), LayerTime("y", ("y",), 3, "classify"))
    write_model_page(tmp_path / "r.html", [[profile_view(result, (), {}, [])]])
    (page := visit(tmp_path / "r.html")).select_option("#step", "classify")
    assert (column(page, "Step"), total(page, "ms"), total(page, "Share")) == (["classify"], "3.000", "75.0%")


def test_a_comparison_neither_merges_nor_splits_a_time(visit, tmp_path):
    a = measured("a", LayerTime("conv + add", ("conv", "add"), 5), LayerTime("pool", ("pool",), 1))
    b = measured("b", *(LayerTime(name, (name,), ms) for name, ms in (("conv", 2), ("add", 0.5), ("pool", 0.25))))
    write_model_page(tmp_path / "r.html", [[profile_view(each, (), {}, [])] for each in (a, b)])
    page = visit(tmp_path / "r.html")
    assert column(page, "Layer") == ["conv + add", "add", "pool"]
    assert (column(page, "A ms"), column(page, "B ms")) == (["5.000", "in #0", "1.000"], ["2.000", "0.500", "0.250"])
    assert page.locator(".remark").all_text_contents() == ["B covers other nodes: conv"]
    assert (total(page, "A ms"), total(page, "B ms")) == ("6.000", "2.750")


def test_a_row_says_if_its_dequantizer_ran_apart(visit, tmp_path):
    text = """(int8[1,2,4,4] x) => (float[1,2,4,4] y) <float s={0.1}> { d = DequantizeLinear(x, s)  y = Conv(d, w) }"""
    layers = trtserve.analyze(save(tmp_path / "m.onnx", model(text, w=floats(2, 2, 1, 1)))).layers
    for rows, count in (([("d",), ("y",)], 1), ([("d", "y")], 0)):
        result = measured("m", *(LayerTime(" + ".join(nodes), nodes, 1) for nodes in rows))
        write_model_page(tmp_path / "r.html", [[profile_view(result, layers, {}, [])]])
        page = visit(tmp_path / "r.html")
        assert page.locator(".remark", has_text="assume that 'd' ran in this row").count() == count
        assert page.locator("#graph text").first.text_content() == "y"


def test_a_side_without_costs_is_not_given_the_others_precision(visit, tmp_path):
    layers = trtserve.analyze(save(tmp_path / "m.onnx", RELU)).layers
    result = measured("m", LayerTime("y", ("y",), 1))
    write_model_page(tmp_path / "r.html", [[profile_view(result, each, {}, [])] for each in ((), layers)])
    assert [each for each in titles(visit(tmp_path / "r.html")) if "Precision" in each] == ["B Precision"]


def test_different_models_are_said_to_differ(report, tmp_path):
    first, second = (
        save(tmp_path / "a.onnx", RELU),
        save(tmp_path / "b.onnx", "(float[2] x) => (float[2] z) { z = Neg(x) }"),
    )
    for command in (("analyze",), ("profile", "--runs", 1)):
        page = report(*command, first, "--against", second)
        assert column(page, "Layer") == ["y", "z"]
        for text in (page.terminal.err, cards(page).first.inner_text()):
            assert "from different model files" in text and "inputs of different names or shapes" in text
    assert "different" not in report("analyze", first, "--against", first).terminal.err


def test_two_engines_with_their_times_and_errors(report, tmp_path):
    np.save("x.npy", x := floats(1, 16, 32, 32))
    build(field_case_17()).save(tmp_path / "a.engine")
    build(field_case_17(), int8=True, calib=x).save(tmp_path / "b.engine")
    page = report("profile", "a.engine", "--against", "b.engine", "--input", "x.npy", "--runs", 3)
    printed = page.terminal.out.split("\n\n")
    for side, title in enumerate(("A ms", "B ms")):
        times = [ms for ms, _, _ in printed_times(printed[2 * side]) if ms != "-"]
        assert sorted(ms for ms in column(page, title) if ms[0].isdigit()) == sorted(times)
        assert missing_from_card(cards(page).nth(side), printed[2 * side + 1].splitlines()) == []
    first = column(page, "A Precision").index("fp32")
    assert column(page, "B Precision")[first] == "int8" and 1e-3 < float(column(page, "B Error")[first]) < 0.1
    assert "on up to 8 samples from x.npy" in cards(page).nth(1).inner_text()
    assert "measured time" in page.inner_text("#graph-key")
    page.get_by_role("button", name="Analysis").click()
    assert page.locator("#memory path").count() == 2 and "MACC" in page.inner_text("#graph-key")


def test_an_analysis_has_the_terminals_rows_facts_and_csv(report, tmp_path):
    path = save(tmp_path / "m.onnx", field_case_17())
    page = report("analyze", path, "--target", "jetson-agx-orin", "--dla-core", 0, "-o", "layers.csv")
    summary, layers, reasons, verdict = (part.splitlines() for part in page.terminal.out.split("\n\n"))
    assert missing_from_card(cards(page), [*summary, *verdict, *page.terminal.err.splitlines()]) == []
    assert page.inner_text(".headline") == "It cannot be deployed"
    shown = zip(*(column(page, title) for title in ("Layer", "Type", "Output", "Params", "MACC")), strict=True)
    assert list(map(list, shown)) == [[*cells[:4], cells[5]] for cells in map(str.split, layers[1:])]
    for name, reason in (re.fullmatch(r"GPU  '(\w+)': (.*)", line).groups() for line in reasons):
        assert reason in words(row(page, name).inner_text())
    with Path("layers.csv").open(newline="") as file:
        assert saved_csv(page) == list(csv.reader(file))


def test_e7_a_page_says_what_its_figures_rest_on(report, tmp_path):
    today = date.today()
    build(RESIDUAL, int8=True, timing_only=True).save(tmp_path / "m.engine")
    for arguments, facts in (
        (("profile", "m.engine", "--runs", 2), (TIMING_ONLY, "Backend cpu", "int8", "(generated)", "over 2 runs")),
        (("analyze", "m.engine"), (TIMING_ONLY, "as built", "Runs none")),
        (("analyze", save(tmp_path / "m.onnx", RESIDUAL), "--int8"), ("int8, estimated for --int8", "1x8x16x16")),
    ):
        page = report(*arguments)
        assert missing_from_card(cards(page), [*facts, processor(), *page.terminal.err.splitlines()]) == []
        assert any(day.isoformat() in cards(page).inner_text() for day in (today, date.today()))


@pytest.mark.parametrize("limits", [("--target", "stm32h743"), ("--flash", "2MiB", "--ram", "512KiB")])
def test_e8_no_view_drops_the_limits(report, limits):
    page = report("analyze", real_model("mobilenetv2-7"), "--int8", *limits)
    assert page.locator(".headline").all_text_contents() == ["It does not fit"] and page.locator("#views").is_hidden()
    assert "--fp16" not in page.content() and "--compression" in page.locator(".card").inner_text()


def test_other_compute_units_keep_the_limits_and_say_what_they_change(report, tmp_path):
    page = report("analyze", save(tmp_path / "m.onnx", RESIDUAL), "--target", "jetson-agx-orin", "--ram", "1GiB")
    page.get_by_role("button", name="DLA and GPU").click()
    assert set(column(page, "Device")) == {"DLA"} and cards(page).locator(".headline").inner_text() == "It does not fit"
    assert "analyzed with --dla-core 0 --allow-gpu-fallback" in cards(page).inner_text()
    page = report("analyze", "m.onnx")
    page.get_by_role("button", name=": GPU").click()
    assert "analyzed with --target jetson-agx-orin" in cards(page).inner_text()


def test_names_are_text_and_an_unknown_cost_is_marked(report, tmp_path):
    source = model("(float[2,2] x) => (float[2,2] y) { a = Neg(x)  y = acme.Mystery(a) }")
    source.opset_import.add(domain="acme", version=1)
    source.graph.node[0].name = name = "=1</script><img src=x onerror=alert(1)>{{7*7}}<!--"
    page = report("analyze", save(tmp_path / "<b>.onnx", source), "--target", "t4")
    assert column(page, "Estimated ms")[1] == "unknown" and total(page, "Estimated ms").startswith("≥ ")
    assert (column(page, "Layer"), column(page, "MACC"), total(page, "MACC")) == ([name, "y"], ["4", "unknown"], "≥ 4")
    row(page, "y").click()
    assert page.locator("img").count() == 0 and page.inner_text("h1") == "<b>.onnx"
    assert saved_csv(page)[1][0] == f"'{name}"
