"""`run`, `profile` and `bench` on served models that are not engines."""

import csv
import subprocess

import numpy as np
import pytest

from tests import installs
from tests.detectors import NAMES, detector, frame
from tests.server.ensembles import DECOUPLED, STATEFUL, chain, load_manual, put_ensemble, put_manual, step, tensors
from tests.server.models.test_detectors import encoded
from tests.support import adding, build, put_model, run, served, serving
from trtserve.server.repository.model_kinds import MODEL_KINDS

QUICK = "--duration", 0.05, "--warm-up", 0


@pytest.fixture(scope="module")
def engine():
    return build(detector("yolox"), preprocess="yolox", postprocess="yolox", class_names=NAMES, max_batch=4)


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    root = tmp_path_factory.mktemp("repository")
    put_model(root / "add", build(adding(1)))
    put_ensemble(root / "twice", *chain("add", "add"), signature=tensors("input", "x", [1, 4]) + tensors("output", "y"))
    put_model(root / "yolox", engine)
    boxes = "max_batch_size: 4 " + tensors("input", "x", [1], "STRING") + tensors("output", "y")
    put_ensemble(root / "detect", step("yolox", {"images": "x"}, {"detection_boxes": "y"}), signature=boxes)
    put_model(root / "cached", build(adding(1)), config="response_cache { enable: true }")
    put_ensemble(
        root / "with_cached", *chain("cached"), signature=tensors("input", "x", [1, 4]) + tensors("output", "y")
    )
    file = "max_batch_size: 4 " + tensors("input", "x", [-1], "UINT8") + tensors("output", "y", [-1], "UINT8")
    put_manual(root / "echo", signature=file)
    put_ensemble(root / "with_echo", *chain("echo"), signature=file)
    for name, more in (("stream", DECOUPLED), ("state", STATEFUL)):
        put_manual(root / name, more)
        put_ensemble(root / f"with_{name}", *chain("add", name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(MODEL_KINDS, "manual", load_manual)
        with serving(root) as running:
            assert not running.manager.failures
            yield running


@pytest.fixture
def photo(tmp_path):
    (tmp_path / "photo.jpg").write_bytes(encoded(frame()))
    return tmp_path / "photo.jpg"


def test_profile_shows_each_step_of_an_ensemble_with_its_layers(server, cli, tmp_path):
    url = f"grpc://{server.address}/twice"
    report = cli("profile", url, "--runs", 2, "--json", "--html", "page.html").json
    rows = [(each["step"], each["name"]) for each in report["layers"]]
    assert rows == [(name, row) for name in ("add#1", "add#2") for row in ("(input)", "y", "(output)")]
    assert (report["runs"], report["shapes"], report["generated_inputs"]) == (2, {"x": [1, 4]}, True)
    assert '"add#2"' in (tmp_path / "page.html").read_text()
    assert "Step add#2" in cli("profile", url, "--runs", 1).out
    assert "only an engine can be sampled" in cli("profile", url, "--live", 1).refusal


def test_image_files_go_to_a_bytes_input_as_they_are(server, cli, engine, photo):
    url = f"grpc://{server.address}/detect"
    assert cli("run", url, "--input", photo, "--output", "boxes.npz").status == 0
    expected = run(engine, images=photo.read_bytes())["detection_boxes"]
    assert expected.any()
    np.testing.assert_array_equal(np.load("boxes.npz")["y"], expected)
    assert cli("profile", url, "--input", photo, "--runs", 1, "--json").json["layers"][0]["step"] == "yolox"
    assert cli("bench", url, "--input", photo, "--batch", 2, *QUICK, "--json").json["queries_per_second"] > 0
    assert served(server, "yolox").statistics.counts().runs_by_rows[2]
    for command in ("profile", "bench"):
        assert "does not run on generated inputs" in cli(command, url).refusal


def test_an_image_file_goes_to_a_uint8_input_of_one_axis_as_it_is(server, cli, photo):
    served(server, "echo").script = lambda asked: asked.answer()
    url = f"grpc://{server.address}/with_echo"
    assert cli("run", url, "--input", photo, "--output", "echo.npz").status == 0
    assert np.load("echo.npz")["y"].tolist() == [list(photo.read_bytes())]
    assert cli("bench", url, "--input", photo, "--batch", 2, *QUICK).status == 0


@pytest.mark.parametrize("name", ["cached", "with_cached"])
def test_measurements_run_the_model_and_not_the_response_cache(server, cli, name):
    url, statistics = f"grpc://{server.address}/{name}", served(server, "cached").statistics
    before = statistics.counts()
    assert cli("profile", url, "--runs", 3).status == cli("bench", url, *QUICK).status == 0
    assert statistics.counts().rows > before.rows
    assert statistics.counts().cache_hits == before.cache_hits


@pytest.mark.parametrize("command", ["profile", "bench"])
def test_streams_and_sequences_are_refused_with_the_tool_for_them(server, cli, command):
    assert "'with_stream' is decoupled" in cli(command, f"grpc://{server.address}/with_stream").refusal
    refusal = " ".join(cli(command, f"grpc://{server.address}/with_state").refusal.split())
    assert "the step 'state' of 'with_state' takes sequences" in refusal and "perf_analyzer" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_perf_analyzer_reports_an_ensembles_steps(server, tmp_path, protocol):
    flags = f"-i {protocol} -u {server.addresses[protocol]} -m twice {installs.BRIEFLY} -f {tmp_path}/report.csv"
    shown = subprocess.check_output([*installs.perf_analyzer(), *flags.split()], text=True, timeout=120)
    steps = shown.partition("Composing models:")[2]
    assert "add, version: 1" in steps and "Successful request count: " in steps, shown
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text().splitlines())
    assert float(row["Server Compute Infer"]) > 0
