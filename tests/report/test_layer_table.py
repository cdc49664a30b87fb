"""Using the layer table in a browser. The cases E1 to E8 are from such use."""

import numpy as np
import pytest

import trtserve
from tests.backends.tensorrt.models import field_case_17
from tests.report.layer_table import column, row, sort_by, titles, total, words
from tests.report.page_checks import axe_faults, resize, saved_csv, scrolls_sideways, smallest_text
from tests.support import build, floats, real_model, save

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def on_dla(folder):
    options = {"target": "jetson-orin-nx", "dla_core": 0, "allow_gpu_fallback": True}
    trtserve.analyze(real_model("yolox-nano"), **options, html=folder / "dla.html")
    return folder / "dla.html"


@pytest.fixture(scope="module")
def minilm(folder):
    trtserve.analyze(real_model("minilm"), shapes={"input_ids": (1, 16)}, html=folder / "minilm.html")
    return folder / "minilm.html"


@pytest.fixture(scope="module")
def comparison(folder):
    source, x = field_case_17(), floats(1, 16, 32, 32)
    for node in source.graph.node:
        node.name = f"/model/backbone/stage.{node.output[0]}/block/residual_branch/{node.op_type}"
    engines = build(source), build(source, int8=True, calib=x)
    trtserve.profile(engines[0], against=engines[1], input={"x": x}, runs=2, html=folder / "two.html")
    return folder / "two.html"


def focused(page):
    return page.evaluate("document.activeElement.textContent")


def is_on_screen(locator):
    """Whether all of it is visible, with nothing over its corners and no scrolling."""
    return locator.evaluate(
        """(element) => {
            const { left, top, right, bottom } = element.getBoundingClientRect();
            const corners = [[left + 2, top + 2], [right - 2, bottom - 2]];
            return corners.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
        }"""
    )


def test_e2_everything_works_by_keyboard(report, tmp_path):
    page = report("analyze", save(tmp_path / "m.onnx", field_case_17()), "--target", "jetson-agx-orin", "--dla-core", 0)
    press = page.keyboard.press

    def tab_to(text):
        assert any(press("Tab") or focused(page).endswith(text) for _ in range(30))

    tab_to("MACC")
    press("Enter")
    assert (column(page, "Layer"), focused(page)) == (["second", "y", "first", "joined"], "MACC")
    press("Space")
    assert (column(page, "Layer")[0], focused(page)) == ("joined", "MACC")
    tab_to("joined")
    press("End"), press("ArrowUp"), press("ArrowDown"), press("Enter")
    assert page.locator("#layers [aria-expanded=true]").all_text_contents() == [focused(page)] == ["y"]
    tab_to("#2 second")
    press("Enter")
    assert page.locator("#layers [aria-expanded=true]").all_text_contents() == [focused(page)] == ["second"]
    press("Escape")
    assert (page.locator(".detail").count(), focused(page)) == (0, "second")
    press("Tab"), press("ArrowDown"), press("Enter")  # The next stop is the graph.
    assert page.locator("#layers [aria-expanded=true]").all_text_contents() == [focused(page)] == ["joined"]


@pytest.mark.parametrize("width", [480, 1280])
def test_e4_reasons_wrap_and_the_detail_opens_at_its_row(visit, on_dla, width):
    resize(page := visit(on_dla), width)
    page.select_option("#device", "GPU")
    assert set(column(page, "Device")) == {"GPU"} and len(column(page, "Device")) == page.locator(".remark").count()
    assert page.evaluate("[...document.querySelectorAll('.remark td')].every((td) => td.scrollWidth <= td.clientWidth)")
    (opened := row(page, "Concat_422")).locator(".line").click()
    assert "takes only the channel axis: that is the third from the end" in opened.locator(".remark").inner_text()
    assert is_on_screen(opened.locator(".line")) and is_on_screen(opened.locator(".detail"))
    assert "1x85x2704 from" in opened.inner_text() and "Transpose_423" in opened.inner_text()
    row(page, "Reshape_405").locator(".line").click()
    page.get_by_role("button", name="Concat_331").first.click()  # It is on the DLA, so the filter must go.
    assert focused(page) == "Concat_331" and page.inner_text("#shown") == "All 363 rows"


def test_e5_totals_and_csv_follow_the_search(visit, minilm):
    page = visit(minilm)
    everything = total(page, "MACC")
    page.fill("#search", " QUERY ")
    names, counts = column(page, "Layer"), [int(each.replace(",", "")) for each in column(page, "MACC")]
    assert len(names) >= 6 and all("query" in name for name in names)
    assert everything != total(page, "MACC") == f"{sum(counts):,}"
    assert page.inner_text("#layers tfoot th") == f"Total of {len(names)} shown"
    assert [cells[0] for cells in saved_csv(page)[1:]] == names
    row(page, names[0]).locator(".line").click()
    assert "Inputs 1x16x384 from #" in words(page.inner_text(".detail"))


def test_e5_search_matches_what_is_shown(report):
    page = report("analyze", real_model("resnet18"))
    kinds = dict(zip(column(page, "Layer"), column(page, "Type"), strict=True))
    expected = [name for name, kind in kinds.items() if "Conv+BN+Relu" in kind]
    for text in ("Conv+BN+Relu", "conv + bn + relu ", "Conv+BatchNormalization+Relu"):
        page.fill("#search", text)
        assert column(page, "Layer") == expected != []
    page.fill("#search", "1x512x7x7 downsample")
    assert column(page, "Layer") == ["layer4.0.downsample.0"]
    page.fill("#search", "layer1.0.bn1")  # The row is named after another of its nodes, so it says why it matches.
    assert column(page, "Layer") == ["layer1.0.conv1"] and "layer1.0.bn1" in page.inner_text(".remark")


@pytest.mark.parametrize("name", ["on_dla", "minilm", "comparison"])
def test_e6_nothing_is_off_screen_or_tiny(visit, request, name):
    page = visit(request.getfixturevalue(name))
    for width in (480, 640, 900, 1280):
        resize(page, width)
        assert not scrolls_sideways(page) and smallest_text(page) >= 11.9
        assert page.evaluate("[...document.querySelectorAll('#scroller')].every((e) => e.scrollWidth <= e.clientWidth)")
        visible = page.locator("#layers thead th:visible").all_text_contents()
        assert ({"A ms", "B ms"} if name == "comparison" else {"MACC"}) <= {*visible}
    assert {"A Precision", "B Precision", "B Error"} & {*titles(page)} <= {*visible}
    labels = page.locator("#graph g text:nth-of-type(1)").all_text_contents()
    assert len(set(labels)) == len(labels) > 0


def test_short_names_do_not_wrap_to_make_room_for_a_column(visit, on_dla):
    page = visit(on_dla)
    page.fill("#search", "Sigmoid_33")
    for width in (480, 700, 900):
        resize(page, width)
        assert page.locator("#layers .line button").last.bounding_box()["height"] < 25


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_axe_finds_no_serious_fault(visit, comparison, report, tmp_path, scheme):
    path = save(tmp_path / "m.onnx", field_case_17())
    for opened in (lambda: visit(comparison), lambda: report("analyze", path, "--dla-core", 0)):
        (page := opened()).emulate_media(color_scheme=scheme)
        page.locator("#layers .line").nth(1).click()
        assert axe_faults(page) == []
        background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (np.mean(list(map(int, background[4:-1].split(",")))) > 128) == (scheme == "light")


def test_hundreds_of_rows_are_drawn_when_needed_and_all_printed(report, tmp_path):
    nodes = "  ".join(f"t{n + 1} = Sub(t{n}, t{max(0, n - n % 3)})" for n in range(700))
    path = save(tmp_path / "m.onnx", f"(float[1,8] t0) => (float[1,8] t700) {{ {nodes} }}")
    page, lines = report("analyze", path, "--target", "t4"), "#layers .line"
    assert page.locator(lines).count() == 300 and page.inner_text("#shown") == "All 700 rows"
    page.evaluate("document.getElementById('scroller').scrollTop = 1e9")
    page.locator(lines).nth(300).wait_for()
    sort_by(page, "Layer")
    page.locator(f"{lines} button").first.press("End")
    assert focused(page) == "t700"
    sort_by(page, "#")
    assert page.pdf().count(b"/Type /Page\n") > 700 // 60 and page.locator(lines).count() == 700
