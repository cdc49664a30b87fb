"""The rows of preprocessing, tokenizing and postprocessing: locally, on a server and in an ensemble."""

import logging
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import trtserve
from tests.detectors import NAMES, detector, frame
from tests.server.ensembles import put_ensemble, step, tensors
from tests.support import RELU, build, put_model, save, served, serving, wait_until
from tests.text_models import TEXTS, text_engine
from trtserve.core.timing import DECODE, NORMALIZE, RESIZE, TOKENIZE, LayerTime, is_processing
from trtserve.processing.postprocessors.box_layouts import LayoutError
from trtserve.processing.postprocessors.detector import Detector
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.models import ensemble_call
from trtserve.server.models.base import Timing
from trtserve.server.scheduling.base import RequestParameters
from trtserve.server.tracing.spans import Span, TraceContext

BOXES, POOLING = "(postprocess: yolox)", "(postprocess: embedding)"
FROM_FILE = [DECODE, RESIZE, NORMALIZE, "layers", BOXES]
ROWS = LayerTime(DECODE, (), 5), LayerTime("conv", ("conv",), 1), LayerTime(BOXES, (), 2)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("profiled")
    Image.fromarray(frame()).save(root / "photo.jpg")
    Image.fromarray(frame()).save(root / "photo.png")
    np.save(root / "frame.npy", frame())
    (root / "texts.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return root


@pytest.fixture(scope="module")
def engines(root):
    yolox = build(detector("yolox"), preprocess="yolox", postprocess="yolox", class_names=NAMES, max_batch=4)
    return {"yolox": yolox, "text": text_engine(root, postprocess="embedding")}


@pytest.fixture(scope="module")
def server(root, engines):
    for name, engine in engines.items():
        put_model(root / "models" / name, engine, config="instance_group { count: 2 kind: KIND_CPU }")
    signature = "max_batch_size: 4 " + tensors("input", "x", [1], "STRING") + tensors("output", "y")
    put_ensemble(root / "models/detect", step("yolox", {"images": "x"}, {"detection_boxes": "y"}), signature=signature)
    with serving(root / "models") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with trtserve.Client(server.address) as connected:
        yield connected


def outline(rows):
    """The rows' names, with one "layers" for the engine's own."""
    names = [row.name if is_processing(row) or row.name in ("(input)", "(queue)", "(output)") else "" for row in rows]
    assert all(row.ms > 0 and not row.nodes for row in rows if is_processing(row))
    return [name or "layers" for name, before in zip(names, [None, *names], strict=False) if name or before != ""]


@pytest.mark.parametrize("place", ["local", pytest.param("served", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "file", "expected", "notes"),
    [
        ("yolox", "photo.jpg", FROM_FILE, []),
        ("yolox", "photo.png", FROM_FILE, []),
        ("yolox", "frame.npy", FROM_FILE[1:], []),
        ("yolox", None, FROM_FILE[3:], ["may not be typical", "give an image file"]),
        ("text", "texts.txt", [TOKENIZE, "layers", POOLING], []),
        ("text", None, ["layers", POOLING], ["may not be typical", "give a text file"]),
    ],
)
def test_a_profile_has_a_row_for_each_step(request, root, engines, monkeypatch, place, name, file, expected, notes):
    monkeypatch.setattr("trtserve.commands.served_pipelines._SECONDS", 0)
    target = engines[name] if place == "local" else f"grpc://{request.getfixturevalue('server').address}/{name}"
    result = trtserve.profile(target, input=file and root / file, runs=1)
    assert outline(result.layers) == expected
    assert len(result.notes) == len(notes) and all(map(str.__contains__, result.notes, notes))


def test_preprocessing_that_comes_with_the_images_is_timed(root):
    source = save(root / "m.onnx", "(float[N,3,2,2] x) => (float[N,3,2,2] y) { y = Neg(x) }")
    result = trtserve.profile(source, input=root / "photo.jpg", preprocess="scale=3", runs=1)
    assert outline(result.layers) == FROM_FILE[:-1]


def test_outputs_that_postprocessing_refuses_still_give_the_layers(engines, monkeypatch):
    def refuse(*_):
        raise LayoutError("boxes with NaN or infinity")

    monkeypatch.setattr(Detector, "candidates", refuse)
    result = trtserve.profile(engines["yolox"], runs=1)
    assert outline(result.layers) == ["layers"] and "postprocessing refused" in result.notes[-1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("yolox", FROM_FILE),
        ("text", [TOKENIZE, "layers", POOLING]),
        ("detect", ["(input)", *FROM_FILE[:3], "(queue)", *FROM_FILE[3:], "(output)"]),
    ],
)
@pytest.mark.slow
def test_layer_times_have_the_rows_and_compute_time_does_not(client, root, name, expected):
    photo = (root / "photo.jpg").read_bytes()
    inputs = {"yolox": {"images": [photo] * 2}, "text": {"text": TEXTS}, "detect": {"x": np.array([[photo]], object)}}
    result = client.infer(name, inputs[name], layer_times=True)
    assert outline(result.layer_times) == expected
    if name == "yolox":
        layers_ms = sum(row.ms for row in result.layer_times if not is_processing(row))
        assert result.compute_us == pytest.approx(1000 * layers_ms, abs=1)


@pytest.mark.parametrize(("name", "expected"), [("yolox", FROM_FILE), ("text", [TOKENIZE, "layers", POOLING])])
@pytest.mark.slow
def test_samples_have_the_rows_and_the_layers_metric_does_not(server, client, root, name, expected):
    model = served(server, name)
    model.sampler.sample_all(60)
    client.infer(name, {"images": (root / "photo.jpg").read_bytes()} if name == "yolox" else {"text": TEXTS[:1]})
    wait_until(lambda: model.sampler.samples.count)
    model.sampler.close(0)
    assert outline(model.sampled_profile(model.sampler.samples).layers) == expected
    assert not {name for name, _ in model.sampler.samples.layer_ms} & {*expected}


@pytest.mark.slow
def test_the_parts_of_a_text_request_are_profiled_one_after_another(client, monkeypatch):
    def slow_trace(context, inputs):
        events.append("start")
        time.sleep(0.05)
        events.append("end")
        return trace(context, inputs)

    events, trace = [], LoadedContext.trace
    monkeypatch.setattr(LoadedContext, "trace", slow_trace)
    client.infer("text", {"text": ["good", "the very very bad dog ran on the very good mat"]}, layer_times=True)
    assert events == ["start", "end"] * 2


def test_a_steps_input_and_output_rows_leave_out_its_processing(monkeypatch):
    monkeypatch.setattr(ensemble_call, "perf_counter_ns", iter([0, 20 * 10**6]).__next__)
    stage_pass, inputs = ensemble_call.Pass(0, 0), ensemble_call.StepInputs(RequestParameters(layer_times=True))
    call = ensemble_call.StepCall(None, SimpleNamespace(label="m"), stage_pass, inputs)
    call.add_times(stage_pass, Timing(6 * 10**6, 10 * 10**6, 10**6, ROWS))
    assert [row.ms for row in stage_pass.layers] == [1, 5, 10, 1, 2, 1]  # The step took 20 ms.


def test_the_compute_span_holds_only_layers():
    span = Span("m", TraceContext.new(), lambda _: None)
    span.end("OK", Timing(0, 0, 10**6, ROWS))
    assert list(span.layers(0)) == [("conv", 0, 10**6)]


@pytest.mark.slow
def test_a_logged_warning_goes_to_the_engine_that_caused_it(cli, tmp_path, monkeypatch):
    def warning_profile(context, *arguments, **keywords):
        if context.engine.origin.endswith("b.engine"):
            logging.getLogger("trtserve.tensorrt").warning("a slow tactic")
        return profile(context, *arguments, **keywords)

    profile, engine = LoadedContext.profile, build(RELU)
    monkeypatch.setattr(LoadedContext, "profile", warning_profile)
    engine.save("a.engine"), engine.save("b.engine")
    finished = cli("profile", "a.engine", "--against", "b.engine", "--html", "r.html", "--runs", 1, "--json")
    assert (finished.json["warnings"], finished.json["against"]["warnings"]) == ([], ["a slow tactic"])
    assert finished.err.count("a slow tactic") == finished.err.count("b.engine: a slow tactic") == 1
