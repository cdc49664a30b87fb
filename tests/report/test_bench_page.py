"""The page and the terminal output of `bench`. The commands are real, and their timings are made up."""

import re
from collections import Counter
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from tests.backends.tensorrt.models import DENSE
from tests.report.page_checks import axe_faults, resize, saved_csv, scrolls_sideways, smallest_text
from tests.support import RELU, build, floats, save, serving
from trtserve.bench import server_process, summary
from trtserve.bench.drivers import EngineUnderTest
from trtserve.bench.results import Recording
from trtserve.core.info import TIMING_ONLY
from trtserve.core.machine import processor

SWEEP = ("--batch", "1,2,4,8,16", "--streams", "1,2,3,4,5")
SEARCH = ("--batch", "1,2", "--streams", 1, "--duration", 1, "--latency-budget")
LONG = [f"experiments/2026-spring/resnet-{each}/exported-for-the-line/model.engine" for each in ("fp32", "int8")]
BOXES = "(found) => found.map((each) => each.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def engine():
    return build(RELU, max_batch=64)


@pytest.fixture(scope="module")
def address(engine, tmp_path_factory):
    engine.save(path := tmp_path_factory.mktemp("served") / "m.engine")
    with serving(path) as server:
        yield server.address


@pytest.fixture
def takes(cli, engine, address, monkeypatch):
    """Writes m.engine. Call it with `milliseconds(run, seconds)`, the latency of the slowest queries of a round."""

    def set_latency(milliseconds, failures=()):
        def record(self, load, span):
            run = self.workload(load)
            latencies = milliseconds(run, span.seconds) / 1000 * np.resize([1, 0.5, 0.75, 0.625], 120)
            ends = np.cumsum(latencies)
            starts, ends = (np.repeat(each, load.concurrency or 1) for each in (ends - latencies, ends))
            parts = {"queue": 2.0, "compute": 1.0} if run.is_served else {}
            return Recording(
                starts=starts, ends=ends, window=(0, ends[-1]), mean_parts_ms=parts, failures=Counter(failures)
            )

        monkeypatch.setattr(EngineUnderTest, "record", record)

    @contextmanager
    def trial_server(*_, **__):
        yield address

    engine.save("m.engine")
    monkeypatch.setattr(server_process, "trial_server", trial_server)
    set_latency(lambda run, _: (4 + run.batch) * (run.concurrency or 1))
    return set_latency


def printed_rows(terminal):
    """The table's rows, with the header first and without a histogram's bars."""
    lines = terminal.out.split("\n\n")[0].splitlines()
    return [re.split(r" {2,}", line.strip(" █#")) for line in lines]


def printed_column(terminal, title):
    header, *rows = printed_rows(terminal)
    return [row[header.index(title)] for row in rows]


def shown_rows(page):
    return page.evaluate(
        "[...byId('rows').rows].map((row) => [...row.cells].map((cell) => cell.title || cell.innerText))"
    )


def overlap(a, b):
    return a["left"] < b["right"] and b["left"] < a["right"] and a["top"] < b["bottom"] and b["top"] < a["bottom"]


def test_an_engine_that_meets_a_budget_only_without_a_server(cli, takes):
    takes(lambda run, _: 352 if run.is_served else 176 * run.batch)
    done = cli("bench", "m.engine", *SEARCH, 300)
    assert [row[-3:] for row in printed_rows(done)[1:]] == [
        ["176", "within budget", "engine alone"],
        ["352", "over budget", "engine alone"],
        *[["352", "over budget", "served with --contexts 1 --max-batch 1"]] * 2,
    ]
    assert done.status == 1 and done.out.splitlines()[-3:] == [
        "No server that was tried meets a p99 of 300 ms",
        "The engine alone meets it, with 176 ms (batch 1, 1 stream)",
        "The closest miss on a server had a p99 of 352 ms (served with --contexts 1 --max-batch 1, batch 1, "
        "1 in flight). Its mean latency in ms: network 250, queue 2.00, compute 1.00",
    ]


def test_an_engine_that_misses_a_budget_by_itself_gets_no_guessed_advice(cli, takes):
    takes(lambda *_: 300.04)
    done = cli("bench", "m.engine", *SEARCH, 300, "--batch", 1)
    assert printed_rows(done)[1][-3:] == ["300.04", "over budget", "engine alone"]
    assert done.out.endswith("no server was tried. The engine's lowest was 300.04 ms (batch 1, 1 stream)\n")
    assert "FP16" not in done.out + done.err


def test_rows_that_met_a_budget_only_briefly_or_with_failures_are_marked(cli, takes, address):
    flags = f"grpc://{address}/m", "--streams", "1,2,3,4", "--duration", 1, "--latency-budget", 300
    takes(lambda _, seconds: 200 * seconds)
    done = cli("bench", *flags)
    assert Counter(printed_column(done, "Verdict")) == {"over budget": 3, "unconfirmed": 1}
    assert "No load that was tried is confirmed to meet a p99 of 300 ms" in done.out
    takes(lambda *_: 100, failures=["UNAVAILABLE: full"])
    done = cli("bench", *flags)
    assert printed_column(done, "Verdict") == ["queries failed"] and done.out.endswith(", but queries failed\n")
    assert "UNAVAILABLE: full" in done.err


def test_the_inputs_of_each_engine_are_named_if_they_differ(cli, takes):
    build("(float[1,6] x) => (float[1,6] y) { y = Relu(x) }").save("other.engine")
    found = re.findall("Inputs +(.*)", cli("bench", "m.engine", "other.engine").out)
    assert [re.sub(r"x:\d+", "", each) for each in found] == [
        "x4 (generated), for m.engine",
        "x6 (generated), for other.engine",
    ]


def test_the_advised_duration_is_enough_for_the_slowest_row(cli, takes, monkeypatch):
    monkeypatch.setattr(summary, "_FEW_QUERIES", 200)
    takes(lambda run, _: 100 * run.batch)  # The mean is 72 ms for each sample.
    warning = "batch 8, 1 stream (likewise in 1 more): p99 is just the slowest query, of only 120: --duration 230 "
    assert warning in cli("bench", "m.engine", "--batch", "1,8").err


@pytest.mark.parametrize("command", ["bench", "profile"])
def test_a_model_files_notes_name_no_option_that_only_build_has(cli, takes, tmp_path, command):
    notes = cli(command, save(tmp_path / "m.onnx", RELU)).err
    assert "the first dimension is a batch of 1 to" in notes and "--max-batch" not in notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("timed.engine",), ["int8, for timing only)", TIMING_ONLY, "x16 (generated)", "120 queries in", "; 1 round"]),
        (("m.engine", "timed.engine"), [f"timed.engine: {TIMING_ONLY}", "10 rounds, each after 0.2 s"]),
        (("m.engine", "--batch", "1,4", "--input", "x.npy"), ["x:1x4 at batch 1 (from x.npy)", "uses 256 of the 300"]),
        (("m.engine", "--baseline", "base.json", "--batch", "1,4"), ["REGRESSION", "no regression", "base.json, meas"]),
        (("m.engine", *SEARCH, 5.5), ["engine alone", "chosen", "trtserve serve m.engine", "servers shared it"]),
        (("m.engine", *SEARCH, 300), ["No server that was tried meets", "The engine alone meets it, with 176 ms"]),
        (("SERVED", "--rate", 50), ["Client machine", "50 a second, in an open loop", "queue 2.00"]),
        (("m.engine", "SERVED"), ["For a served model, this is only the client's"]),
    ],
    ids=["single", "comparison", "sweep", "baseline", "search", "case E3", "served", "local and served"],
)
def test_the_page_says_what_the_terminal_says(cli, report, takes, address, arguments, words):
    if "timed.engine" in arguments:
        build(DENSE, int8=True, timing_only=True).save("timed.engine")
    if "base.json" in arguments:
        Path("base.json").write_text(cli("bench", "m.engine", "--batch", "1,4", "--json").out)
        takes(lambda run, _: 5 * run.batch)
    if 300 in arguments:
        takes(lambda run, _: 352 if run.is_served else 176 * run.batch)
    np.save("x.npy", floats(300, 4))
    page = report("bench", *(f"grpc://{address}/m" if each == "SERVED" else each for each in arguments))
    assert shown_rows(page) == printed_rows(page.terminal)
    printed = page.terminal.out.split("\n\n", 1)[1] + page.terminal.err
    lines = [line for line in printed.splitlines() if line and not line.startswith(("Measuring", "Searching"))]
    shown = page.evaluate(
        """[...document.querySelectorAll("#conclusions > *, dd, .messages li")].flatMap((each) =>
        ((each.matches("dd") ? each.previousElementSibling.innerText + " " : "") + each.textContent).split("\\n"))"""
    )
    assert sorted(map(str.split, shown)) == sorted(map(str.split, lines))
    text = page.inner_text("main")
    assert [each for each in (*words, processor(), "(cpu, ") if each not in text] == []
    assert re.search(r"Date\s+\d{4}-\d\d-\d\dT", text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "count"),
    [
        ((LONG[0],), 3),
        ((LONG[0], *SWEEP), 25),
        (LONG, 2),
        ((*LONG, *SWEEP, "--rounds", 1), 50),
        (("m.engine", *SEARCH, 9), 8),
    ],
    ids=["single", "sweep", "long names", "two sweeps", "search"],
)
def test_a_page_is_readable_from_480_px(report, takes, engine, arguments, count):
    for path in map(Path, LONG):  # They are equally fast, so their points coincide.
        path.parent.mkdir(parents=True)
        engine.save(path)
    page = report("bench", *arguments)
    for width in (480, 700, 1280):
        resize(page, width)
        assert not scrolls_sideways(page) and smallest_text(page) >= 11.99
        assert page.evaluate("[...document.querySelectorAll('th, td')].every((c) => c.scrollWidth <= c.clientWidth)")
        texts, markers = (page.eval_on_selector_all(f"#plot {each}", BOXES) for each in ("text", ".point"))
        assert page.locator("#plot .label").count() == count
        assert all(each["left"] >= 0 and each["right"] <= width for each in texts)
        assert not any(overlap(a, b) for a, b in combinations(texts, 2))
        assert not any(overlap(a, b) for a in texts for b in markers)
    looks = page.eval_on_selector_all(
        "#legend g", "(all) => all.map((each) => each.innerHTML + (each.getAttribute('fill') === 'var(--page)'))"
    )
    assert len(set(looks)) == len(looks)  # The color is on the group, so these differ without it.
    if LONG[1] in arguments:
        for names in (page.locator(each).all_inner_texts()[:2] for each in ("td.engine", "#legend li")):
            assert "fp32" in names[0] and "int8" in names[1] and len(names[0]) < len(LONG[0])


@pytest.mark.slow
def test_sorting_saving_and_printing_by_keyboard(report, takes):
    page = report("bench", "m.engine", *SWEEP)
    resize(page, 480)
    batch, load, *figures = page.eval_on_selector_all("tbody tr:first-child td", BOXES)
    assert batch["top"] == load["top"] and {each["top"] for each in figures} == {batch["bottom"]}
    assert page.evaluate("getComputedStyle(document.querySelector('td.batch'), '::before').content") == '"batch "'
    for _ in range(8):  # The button that saves, and then the headers.
        page.keyboard.press("Tab")
    for key, first in (("Enter", "5.00"), ("Space", "100")):
        page.keyboard.press(key)
        assert (page.inner_text(":focus"), shown_rows(page)[1][-1]) == ("p99 ms", first)
    (header, *rows), (saved_header, *saved) = shown_rows(page), saved_csv(page)
    assert saved_header == header and [each[:2] for each in saved] == [each[:2] for each in rows]
    numbers = [[float(cell.replace(",", "")) for cell in each[2:]] for each in rows]
    np.testing.assert_allclose([list(map(float, each[2:])) for each in saved], numbers, rtol=5e-3)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.emulate_media(media="print")
    assert page.locator("tbody tr:visible").count() == page.locator("#plot .label:visible").count() == 25
    assert page.get_attribute("#plot", "width") == "680" and page.locator("#save").is_hidden()


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "scheme", "width"), [((), "dark", 1280), ((*SEARCH, 9), "light", 480)])
def test_axe_finds_no_serious_fault(report, takes, flags, scheme, width):
    page = report("bench", "m.engine", *flags)
    page.emulate_media(color_scheme=scheme)
    resize(page, width)
    assert axe_faults(page) == []
