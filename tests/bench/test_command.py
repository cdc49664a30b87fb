"""`trtserve bench` on real engines and servers. No test depends on how fast they are."""

import json
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import numpy as np
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.backends.tensorrt.models import DENSE
from tests.server.conftest import tls  # noqa: F401
from tests.support import RELU, build, floats, save, served, serving

BRIEF = ("--duration", 0.05, "--warm-up", 0.01)


@pytest.fixture
def path(tmp_path):
    return save(tmp_path / "m.onnx", RELU)


def test_an_onnx_file(cli, path):
    document = cli("bench", path, "--shapes", "x:3x4", "--streams", 2, *BRIEF, "--json").json
    assert (document["shapes"], document["generated_inputs"], document["concurrency"]) == ({"x": [3, 4]}, True, 2)
    assert document["samples_per_second"] == 3 * document["queries_per_second"] > 0
    assert 0 < document["latency_ms"]["p50"] <= document["latency_ms"]["p99"] and document["h2d_ms"] is None
    text = cli("bench", path, *BRIEF).out
    assert all(words in text for words in ("From ms", "x:1x4 (generated)", "queries/s", "samples/s", "p99"))


def test_a_sweep_of_two_engines_on_data(cli, path, tmp_path):
    build(RELU, max_batch=40).save(other := tmp_path / "<b>[red].engine")
    np.save("x.npy", floats(5, 4))
    flags = "--input", "x.npy", "--batch", "40,1", "--concurrency", "1,2", "--rounds", 2, *BRIEF
    document = cli("bench", path, other, *flags, "--html", "plot.html", "--json").json
    assert [(each["concurrency"], each["batch"]) for each in document["runs"][::2]] == [
        (1, 1),
        (1, 40),
        (2, 1),
        (2, 40),
    ]
    assert [(each["run"], each["against"]) for each in document["comparisons"]] == [(1, 0), (3, 2), (5, 4), (7, 6)]
    assert (document["generated_inputs"], document["data"]) == (False, "x.npy")
    page = (tmp_path / "plot.html").read_text(encoding="utf-8")
    assert page.count('<td class="engine"') == 8 and "&lt;b&gt;[red]" in page and "<b>[red]" not in page
    assert f"{other} against {path} (batch 40, 2 streams): " in cli("bench", path, other, *flags).out


def test_a_baseline_decides_the_exit_status(cli, path, tmp_path):
    document = cli("bench", path, *BRIEF, "--json").json
    for speed, status in ((1e-6, 0), (1e6, 1)):
        run = document | {"queries_per_second": speed * 1e4, "latency_ms": {"p50": 0.1 / speed}, "blocks": []}
        (tmp_path / "base.json").write_text(json.dumps({"machine": "another", "runs": [run]}))
        done = cli("bench", path, *BRIEF, "--baseline", "base.json")
        assert (done.status, "REGRESSION" in done.out, "comes from another" in done.err) == (status, bool(status), True)


def test_a_gpus_copies_and_compute(cli, machine, tmp_path):
    machine.install()
    build(DENSE).save(tmp_path / "m.engine")
    document = cli("bench", "m.engine", "--streams", 2, *BRIEF, "--json").json
    assert f"; {document['gpu']}\n" in cli("bench", "m.engine", *BRIEF).out and document["gpu"]
    assert document["backend"] == "tensorrt" and all(document[f"{part}_ms"] > 0 for part in ("h2d", "compute", "d2h"))


@pytest.mark.parametrize("transport", ["nghttp2", "grpcio"])
@pytest.mark.parametrize("load", [("--concurrency", 5), ("--rate", 400, "--poisson")])
def test_a_server_behind_tls_and_a_token(cli, tmp_path, tls, monkeypatch, transport, load):  # noqa: F811
    monkeypatch.setenv("TRTSERVE_TOKEN", "word")
    monkeypatch.setenv("TRTSERVE_TLS_CA", str(tls.authority))
    build("(float[N,L] x) => (float[N,L] y) { y = Relu(x) }").save(path := tmp_path / "m.engine")
    with serving(path, transport=transport, tls_cert=tls.cert, tls_key=tls.key, token=b"word") as server:
        flags = "--shapes", "x:2x150000" if load[1] == 5 else "x:2x4", *load, "--duration", 0.1, "--warm-up", 0
        document = cli("bench", f"grpcs://{server.address}/m", *flags, "--json").json
        assert served(server, "m").statistics.counts().successes == document["queries"] + 1
    parts = [document[f"{part}_ms"] or 0 for part in ("late", "network", "queue", "compute")]
    assert min(parts[1:]) >= 0 < parts[3] and sum(parts) == pytest.approx(document["latency_ms"]["mean"])


class OtherServer(service_pb2_grpc.GRPCInferenceServiceServicer):
    """KServe v2 alone, or with Triton's statistics. It refuses every fourth request after the first."""

    def __init__(self, has_statistics):
        self._has_statistics, self._lock, self.count = has_statistics, threading.Lock(), 0

    def ModelMetadata(self, request, context):
        tensors = [{"name": "x", "datatype": "INT32", "shape": [-1, -1]}]
        return service_pb2.ModelMetadataResponse(platform="other", inputs=tensors, outputs=tensors)

    def ModelInfer(self, request, context):
        with self._lock:
            self.count += 1
            if not self.count % 4:
                context.abort(grpc.StatusCode.UNAVAILABLE, "é 100%")
        outputs = [{"name": "x", "datatype": "INT32", "shape": request.inputs[0].shape}]
        return service_pb2.ModelInferResponse(outputs=outputs, raw_output_contents=request.raw_input_contents)

    def ModelStatistics(self, request, context):
        if not self._has_statistics:
            context.abort(grpc.StatusCode.UNIMPLEMENTED, "")
        times = {"queue": {"ns": 1000 * self.count}, "compute_infer": {"ns": 2000 * self.count}}
        return service_pb2.ModelStatisticsResponse(
            model_stats=[{"inference_stats": {"success": {"count": self.count}} | times}]
        )


@contextmanager
def other_server(has_statistics):
    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(OtherServer(has_statistics), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}/m"
    finally:
        server.stop(0).wait()


@pytest.mark.parametrize(("has_statistics", "split"), [(False, [None, None]), (True, [0.001, 0.002])])
def test_another_kserve_server(cli, has_statistics, split):
    with other_server(has_statistics) as target:
        assert "--shapes x:1xN" in cli("bench", target).refusal
        document = cli("bench", target, "--shapes", "x:1x8", "--batch", 2, "--concurrency", 3, *BRIEF, "--json").json
    assert (document["backend"], document["shapes"]) == ("other", {"x": [2, 8]})
    assert [document["queue_ms"], document["compute_ms"]] == pytest.approx(split)
    assert list(document["failures"]) == ["UNAVAILABLE: é 100%"] and "queries failed" in document["warnings"][0]


@pytest.mark.slow
def test_a_latency_budget_gives_a_command_that_was_tried(cli, path):
    flags = "--batch", 2, "--concurrency", 1, "--shapes", "x:1x4", "--duration", 0.02, "--warm-up", 0
    others = set(psutil.Process().children())  # Python's own resource tracker may be there already.
    document = cli("bench", path, "--latency-budget", 1e5, *flags, "--html", "plot.html", "--json").json
    building, serve = map(shlex.split, document["choice"]["commands"])
    assert serve[1:] == ["serve", str(path.with_suffix(".engine")), "--contexts", "1", "--max-batch", "2"]
    assert document["is_served"] and cli(*building[1:]).status == 0 and set(psutil.Process().children()) <= others
    missed = cli("bench", path, "--latency-budget", 0.001, *flags)
    assert missed.status == 1 and "No setting meets a p99 of 0.001 ms" in missed.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--rate", 5), "needs a server"),
        (("--rate", 5, "--concurrency", 2), "cannot go together"),
        (("--rate", 1e-12), "from 0.001"),
        (("--batch", "1,x"), "expected numbers above 0"),
        (("--duration", "nan"), "--duration is nan"),
        (("--streams", 300), "up to 256 streams"),
        (("--poisson",), "no effect without --rate"),
        (("--baseline", "absent.json"), "does not exist"),
        (("--html", "absent/plot.html"), "create it first"),
    ],
)
def test_invalid_options(cli, path, flags, words):
    assert words in cli("bench", path, *flags).refusal


def test_batches_below_that_of_the_shapes(cli, path, tmp_path):
    document = cli("bench", path, "--shapes", "x:8x4", "--batch", "1,4", *BRIEF, "--json").json
    assert [each["shapes"]["x"] for each in document["runs"]] == [[1, 4], [4, 4]]
    fixed = save(tmp_path / "fixed.onnx", "(float[3,4] x) => (float[3,4] y) { y = Relu(x) }")
    assert "error: --batch 2 needs an input" in cli("bench", fixed, "--batch", 2).err


@pytest.mark.parametrize("command", ["bench", "profile", "analyze"])
def test_a_page_never_replaces_the_data(cli, path, command):
    np.save("x.npy", floats(1, 4))
    assert "would be lost" in cli(command, path, "--input", "x.npy", "--html", "x.npy").refusal
