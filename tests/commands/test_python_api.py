"""The Python forms of the commands. No test depends on how fast an engine is."""

import inspect
import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pytest

import trtserve
from tests.support import RELU, build, floats, model, save, serving
from trtserve import InputError, ModelError, Network
from trtserve.cli.analyze import analyze as analyze_command
from trtserve.cli.bench import bench as bench_command
from trtserve.cli.profile import profile as profile_command
from trtserve.cli.validate import validate as validate_command
from trtserve.core.machine import processor

BRIEF = {"duration": 0.02, "warm_up": 0}
DENSE = model("(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", w=floats(32, 32))


@pytest.fixture(scope="module")
def engine():
    return build(RELU)


def as_attributes(result, document):
    """Read `result` along the keys of `document`, by attribute wherever it is not a dict."""
    if isinstance(document, dict):
        get = result.get if isinstance(result, dict) else lambda key: getattr(result, key)
        return {key: as_attributes(get(key), value) for key, value in document.items()}
    if isinstance(document, list):
        return [as_attributes(*pair) for pair in zip(result, document, strict=True)]
    return result


@pytest.mark.parametrize(
    ("function", "command", "only_command"),
    [
        (trtserve.analyze, analyze_command, {"list_targets"}),
        (trtserve.benchmark, bench_command, {"engines"}),
        (trtserve.profile, profile_command, set()),
        (trtserve.validate, validate_command, set()),
    ],
)
def test_every_flag_is_a_keyword(function, command, only_command):
    missing = inspect.signature(command).parameters.keys() - inspect.signature(function).parameters.keys()
    assert missing == {"json", *only_command}


def test_an_analysis_has_the_commands_json_keys_as_attributes(cli, tmp_path):
    path = save(tmp_path / "m.onnx", DENSE)
    analysis = trtserve.analyze(Network.load(path), target="jetson-agx-orin", dla_core=0, allow_gpu_fallback=True)
    document = cli("analyze", path, "--target=jetson-agx-orin", "--dla-core=0", "--allow-gpu-fallback", "--json").json
    document["notes"] = list(analysis.notes)  # They spell options differently.
    assert as_attributes(analysis, document) == analysis.to_dict() == document
    assert (analysis.totals.params, analysis.fits) == (1024, True)
    assert analysis.target == trtserve.list_targets()["jetson-agx-orin"]


def test_analyzing_engines_in_memory_writes_reports_and_prints_nothing(tmp_path, capfd):
    steps, x = [], floats(8, 32)
    analysis = trtserve.analyze(
        build(DENSE, int8=True, calib=x),
        against=Network.from_onnx(DENSE),
        input=iter(x),
        html=tmp_path / "r.html",
        output=str(tmp_path / "r.json"),
        progress=lambda *step: steps.append(step),
    )
    assert analysis.layers[0].precision == "int8" and "no error to measure" in analysis.notes[-1]
    assert json.loads((tmp_path / "r.json").read_text()) == analysis.to_dict()
    assert "on up to 8 samples from memory" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert (steps[-1], capfd.readouterr()) == (("Analyzing", 2, 2), ("", ""))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"compression": 4.0}, "`compression` is 4.0, expected 4 or 8"),
        ({"dla_core": -1}, "`dla_core` is -1, expected a whole number from 0"),
        ({"ram": -5}, "`ram` is -5"),
        ({"flash": 1.5}, "`flash` is 1.5"),
        ({"target": 4}, "there is no target"),
        ({"html": True}, "`html` is of type bool, expected a path"),
        ({"input": floats(1, 4)}, "`input` would have no effect without `html`"),
        ({"source": "m.onnx"}, "the network is not an engine"),
        ({"shapes": 4}, "shapes"),
    ],
)
def test_invalid_analyze_keywords(options, words):
    with pytest.raises(InputError, match=words):
        trtserve.analyze(Network.from_onnx(model(RELU)), **options)


def test_what_cannot_be_analyzed_or_measured():
    with pytest.raises(ModelError, match="no output"):
        trtserve.analyze(Network())
    (closed := build(RELU)).close()
    for function in (
        trtserve.analyze,
        trtserve.benchmark,
        trtserve.profile,
        lambda given: trtserve.validate(given, []),
    ):
        for given, words in ((closed, "is closed"), (model(RELU), "not ModelProto"), (b"m", "not bytes"), ([], "not ")):
            with pytest.raises(InputError, match=words):
                function(given)


@pytest.mark.parametrize("function", [trtserve.analyze, trtserve.benchmark, trtserve.profile])
def test_a_report_never_replaces_a_loaded_engines_file(engine, tmp_path, function):
    engine.save(path := tmp_path / "m.engine")
    with pytest.raises(InputError, match="would be lost"):
        function(trtserve.Engine.load(path), html=path)


def test_a_benchmark_works_in_a_thread_and_prints_nothing(engine, capfd):
    steps = []
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(trtserve.benchmark, engine, progress=lambda *step: steps.append(step), **BRIEF).result()
    assert result.queries_per_second == result.runs[0].queries_per_second > 0 and result.passed
    assert (steps, capfd.readouterr()) == ([("Measuring", 0, 1)], ("", ""))


def test_a_sweep_of_engines_in_memory_against_a_baseline(engine, tmp_path):
    options = {"batch": np.array([3, 1]), "rounds": 2, **BRIEF}
    before = trtserve.benchmark([engine, engine], input=iter(floats(6, 4)), **options)
    result = trtserve.benchmark((engine, engine), baseline=before, html=tmp_path / "r.html", **options)
    assert [(run.engine, run.batch) for run in result.runs] == [(n, b) for b in (1, 3) for n in ("model", "model #2")]
    assert [(each.run, each.against) for each in result.comparisons] == [(1, 0), (3, 2)]
    assert [each.run for each in result.baseline] == [0, 1, 2, 3]
    assert (before.generated_inputs, before.data, result.generated_inputs) == (False, None, True)
    assert as_attributes(result, document := result.to_dict()) == document
    assert (tmp_path / "r.html").read_text(encoding="utf-8").count('<td class="engine"') == 4


def test_notes_and_an_engines_warnings_are_returned():
    engine = build(DENSE, int8=True, timing_only=True)
    result = trtserve.benchmark(engine, input=floats(300, 32), **BRIEF)
    assert engine.info.warnings[0] in result.warnings and "uses 256 of the 300" in result.notes[-1]


def test_a_search_on_a_running_server(tmp_path):
    with serving(save(tmp_path / "m.onnx", RELU)) as server:
        result = trtserve.benchmark(f"grpc://{server.address}/m", latency_budget=1e5, concurrency=2, **BRIEF)
    assert (result.choice, result.concurrency, result.is_served) == (trtserve.TuningChoice(0), 2, True)


@pytest.mark.slow
def test_a_search_for_an_engine_in_memory_works_in_a_thread(engine):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(trtserve.benchmark, engine, latency_budget=1e5, batch=2, concurrency=1, **BRIEF).result()
    (command,) = result.choice.commands
    assert shlex.split(command) == ["trtserve", "serve", "model.engine", "--contexts", "1", "--max-batch", "2"]
    assert result.is_served and result.latency_ms == result.runs[result.choice.run].latency_ms


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rounds": 0}, "`rounds` is 0, expected a whole number from 1 to 1,000"),
        ({"duration": "2"}, "`duration` is '2', expected a number"),
        ({"latency_budget": float("inf")}, "`latency_budget` is inf"),
        ({"batch": []}, "expected one number or a list"),
        ({"batch": "1,2"}, "`batch` is '1,2', expected a whole number"),
        ({"concurrency": [1, True]}, "`concurrency` is True"),
        ({"batch": range(1, 40), "concurrency": range(1, 40)}, "over 1,000 points"),
        ({"connections": 2}, "`connections` needs a server"),
        ({"rate": 5}, "`rate` needs a server"),
        ({"tolerance": 0}, "`tolerance` would have no effect without `baseline`"),
        ({"baseline": {}}, "`baseline` is of type dict"),
        ({"shapes": "x:1x4", "input": floats(1, 4)}, "`shapes` and `input` cannot go together"),
        ({"shapes": [1, 4]}, "shapes"),
        ({"device": 0}, "give the GPU options to Engine.load"),
    ],
)
def test_invalid_benchmark_keywords(engine, options, words):
    with pytest.raises(InputError, match=words):
        trtserve.benchmark(engine, **options)


def test_a_profile_of_engines_in_memory_writes_a_report_and_prints_nothing(tmp_path, capfd):
    x, page = floats(8, 32), tmp_path / "r.html"
    quantized = build(DENSE, int8=True, calib=x)
    result = trtserve.profile(quantized, input={"x": x}, runs=np.int64(2), against=build(DENSE), html=page)
    assert (result.shapes, result.runs, result.generated_inputs) == ({"x": (8, 32)}, 2, False)
    assert '"key": "error"' in page.read_text(encoding="utf-8") and capfd.readouterr() == ("", "")


def test_a_profile_of_a_path_has_the_commands_json_and_the_warnings(cli, tmp_path):
    (engine := build(DENSE, int8=True, timing_only=True)).save(path := tmp_path / "m.engine")
    result = trtserve.profile(path, shapes={"x": (3, 32)}, runs=1)
    assert (result.warnings, result.generated_inputs, result.shapes) == (engine.info.warnings, True, {"x": (3, 32)})
    assert result.to_dict().keys() == cli("profile", path, "--runs", 1, "--json").json.keys()


def test_each_engine_of_a_profile_has_its_own_warnings_and_facts(tmp_path):
    build(DENSE, int8=True, timing_only=True).save(path := tmp_path / "m.engine")
    np.save(data := tmp_path / "x.npy", floats(2, 32))
    result = trtserve.profile(build(DENSE), input=data, runs=1, against=path, html=tmp_path / "r.html")
    second = result.to_dict()["against"]
    assert not result.warnings and "placeholder ranges" in second["warnings"][0]
    assert (second["name"], second["input_origin"], second["against"]) == (str(path), "from x.npy", None)
    assert result.machine == processor() and datetime.fromisoformat(result.date).tzinfo


def test_a_profile_of_a_served_model(tmp_path):
    with serving(save(tmp_path / "m.onnx", RELU)) as server:
        address = f"grpc://{server.address}/m"
        assert trtserve.profile(address, input={"x": floats(2, 4)}, runs=1).shapes == {"x": (2, 4)}
        with pytest.raises(InputError, match="no run was sampled"):
            trtserve.profile(address, live=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"runs": 1.5}, "`runs` is 1.5"),
        ({"live": -1}, "`live` is -1"),
        ({"live": 1}, "`live` reads a server's own traffic"),
        ({"input": floats(1, 4)}, "expected a path or a dict of arrays"),
        ({"input": {"x": floats(1, 4)}, "shapes": "x:1x4"}, "cannot go together"),
        ({"against": "m.engine"}, "`against` would have no effect without `html`"),
        ({"device": 0}, "give the GPU options to Engine.load"),
    ],
)
def test_invalid_profile_keywords(engine, options, words):
    with pytest.raises(InputError, match=words):
        trtserve.profile(engine, **options)


def test_an_engine_for_a_gpu_is_inspected_and_validated_without_loading_it(machine, tmp_path, monkeypatch):
    machine.install()
    (built := build(DENSE, backend="tensorrt", int8=True, calib=(x := floats(8, 32)))).save(
        path := tmp_path / "m.engine"
    )
    assert trtserve.validate(path, x).lowering == "device"
    with pytest.raises(InputError, match="already loaded"):
        trtserve.validate(built, x, device=0)
    monkeypatch.setattr("trtserve.runtime.loaded.backend_for", lambda *_: pytest.fail("the engine was loaded"))
    assert trtserve.inspect(path) == built.info
    result = trtserve.validate(str(path), x, lowering="tensorrt")
    assert (result.lowering, result.failures) == ("tensorrt", ()) and 0 < result.relative_error < 0.1
