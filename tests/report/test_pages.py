"""The HTML reports, in headless Chromium."""

import numpy as np
import pytest

from tests.backends.tensorrt.models import field_case_17
from tests.support import RELU, build, floats, model, save, serving

pytestmark = pytest.mark.slow


def column(page, title):
    titles = [text.strip("▲▼") for text in page.locator("#layers th").all_inner_texts()]
    return page.locator(f"#layers tr:not(.gap) td:nth-child({titles.index(title) + 1})").all_inner_texts()


def test_sorting_filtering_and_compute_units(report, tmp_path):
    page = report("analyze", save(tmp_path / "m.onnx", field_case_17()), "--target", "jetson-agx-orin", "--dla-core", 0)
    assert "It cannot be deployed" in page.inner_text(".card") and column(page, "Device") == ["DLA", "GPU"] * 2
    page.click("th:text('MACC')")
    assert column(page, "Layer") == ["second", "y", "first", "joined"]
    page.select_option("#device", "gpu")
    page.fill("#search", "CHANNEL")
    assert column(page, "Layer") == ["joined"]
    page.click("#layers td.name")
    assert "channel" in page.inner_text("#detail")
    page.fill("#search", "")
    page.click("#units button >> nth=1")
    assert column(page, "Device") == ["GPU"] * 4 and "It fits" in page.inner_text(".card")
    page.click("#graph", position={"x": 100, "y": 60})
    assert column(page, "Layer")[1] == page.inner_text("tr.picked .name") == "joined"


def test_two_engines_with_their_times_and_errors(report, tmp_path):
    np.save("x.npy", x := floats(1, 16, 32, 32))
    build(field_case_17()).save(tmp_path / "a.engine")
    build(field_case_17(), int8=True, calib=x).save(tmp_path / "b.engine")
    page = report("profile", "a.engine", "--against", "b.engine", "--input", "x.npy", "--runs", 3)
    assert all(
        all(label in card for label in ("Build", "Load", "Prediction"))
        for card in page.locator(".card").all_inner_texts()
    )
    assert page.locator(".card h3").all_inner_texts() == ["A: a.engine", "B: b.engine"]
    assert (column(page, "A Precision")[0], column(page, "B Precision")[0]) == ("fp32", "int8")
    assert 1e-3 < float(column(page, "B Error")[0]) < 0.1
    assert float(column(page, "A Measured ms")[0].lstrip("~")) > 0 < float(column(page, "B Measured ms")[0].lstrip("~"))
    assert page.locator("#memory path").count() == 2 and "measured time" in page.inner_text("#graph-key")


def test_a_served_model_has_only_its_times(report, tmp_path):
    with serving(save(tmp_path / "m.onnx", RELU)) as server:
        page = report("profile", f"grpc://{server.address}/m", "--runs", 3)
    assert column(page, "Layer") == ["y"] and page.locator("#graph").is_hidden()


def test_names_are_text(report, tmp_path):
    source = model("(float[2,2] x) => (float y) { a = Neg(x)  y = Det(a) }")
    source.graph.node[0].name = name = "</script><img src=x onerror=alert(1)>{{7*7}}<!--"
    page = report("analyze", save(tmp_path / "<b>.onnx", source))
    assert (column(page, "Layer"), column(page, "MACC")) == ([name, "y"], ["4", "unknown"])
    assert page.locator("img").count() == 0 and page.inner_text("h1") == "<b>.onnx"


def test_5000_layers_keep_the_page_small(report, tmp_path):
    nodes = "  ".join(f"t{n + 1} = Sub(t{n}, t{max(0, n - n % 3)})" for n in range(5000))
    page = report(
        "analyze", save(tmp_path / "m.onnx", f"(float[1,8] t0) => (float[1,8] t5000) {{ {nodes} }}"), "--target", "t4"
    )
    page.evaluate("document.getElementById('scroller').scrollTop = 1e9")
    page.wait_for_selector("td.name:has-text('t5000')")
    assert "5,000 of 5,000" in page.inner_text("#shown") and page.locator("*").count() < 1500


@pytest.mark.parametrize("command", ["analyze", "bench"])
def test_light_and_dark_have_contrast(report, tmp_path, command):
    page = report(command, save(tmp_path / "m.onnx", RELU), *(("--duration", 0.01) if command == "bench" else ()))
    for scheme, sign in (("light", 1), ("dark", -1)):
        page.emulate_media(color_scheme=scheme)
        colors = page.evaluate("['backgroundColor', 'color'].map((name) => getComputedStyle(document.body)[name])")
        background, ink = (np.mean(list(map(int, color[4:-1].split(",")))) for color in colors)
        assert sign * (background - ink) > 180
