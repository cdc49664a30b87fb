"""`--workers`. Connections are distributed round-robin, so two in a row reach both workers."""

import re
import signal
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from tritonclient.utils import shared_memory

from tests.support import (
    adding,
    ask_http,
    build,
    metric,
    other_addresses,
    put_model,
    save,
    scrape,
    server_process,
    wait_until,
)
from trtserve import Client

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


class Workers:
    def __init__(self, process, log):
        self.process, self.log = psutil.Process(process.pid), log
        self.http, self.metrics = other_addresses(log)

    def added(self, name):
        """By each worker, to zeros in shared memory. A status in place of an answer."""
        place = {"shared_memory_region": "r", "shared_memory_byte_size": 16}
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "parameters": place}]}
        replies = [ask_http(self.http, "POST", f"/v2/models/{name}/infer", body) for _ in range(2)]
        return [reply["outputs"][0]["data"][0] if status == 200 else status for status, reply in replies]

    def post(self, path, body=None):
        return ask_http(self.http, "POST", f"/v2/{path}", body)[0]

    def successes(self):
        return metric(scrape(self.metrics), "nv_inference_request_success", model="m")

    def replace(self, worker):
        before = self.log.read_text().count("serves again")
        worker.kill()
        wait_until(lambda: self.log.read_text().count("serves again") > before)


@pytest.fixture
def workers(tmp_path):
    put_model(tmp_path / "models/m", build(adding(1)))
    key, log = f"/trtserve-test-{uuid.uuid4().hex}", tmp_path / "log"
    with server_process(log, tmp_path / "models", "--workers", 2, "--allow-shared-memory") as (process, _):
        made, region = Workers(process, log), shared_memory.create_shared_memory_region("r", key, 16)
        try:
            assert made.post("systemsharedmemory/region/r/register", {"key": key, "byte_size": 16}) == 200
            yield made
        finally:
            shared_memory.destroy_shared_memory_region(region)
        children = made.process.children()
    wait_until(lambda: not any(map(is_running, children)))  # They end with a supervisor that is killed.
    assert "Traceback" not in log.read_text()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_models_regions_and_metrics_agree(workers, tmp_path):
    assert (workers.added("m"), workers.added("new")) == ([1, 1], [404, 404])
    assert [workers.successes(), workers.successes()] == [2, 2]
    assert ask_http(workers.http, "GET", "/v2/models/m/stats")[1]["model_stats"][0]["inference_count"] == 2
    put_model(tmp_path / "models/new", adding(2))
    assert workers.post("repository/models/new/load") == workers.post("repository/models/m/unload") == 200
    assert (workers.added("m"), workers.added("new")) == ([404, 404], [2, 2])
    assert len(workers.process.children(recursive=True)) == 2
    assert workers.post("systemsharedmemory/unregister") == 200
    assert workers.added("new") == [404, 404]


@pytest.mark.slow
def test_a_worker_that_dies_is_replaced_by_one_that_agrees(workers, tmp_path):
    first, second = workers.process.children()
    assert (workers.added("m"), workers.successes()) == ([1, 1], 2)
    workers.replace(first)
    assert (workers.added("m"), workers.successes()) == ([1, 1], 4)
    put_model(tmp_path / "models/m", build(adding(2)))
    workers.replace(second)
    assert workers.added("m") == [2, 2]
    assert "all load its present files" in workers.log.read_text()
    assert len(set(workers.process.children()) - {first, second}) == 2


@pytest.mark.slow
def test_a_worker_that_has_profiled_leaves_no_temporary_file(workers):
    scratch = Path(workers.process.environ()["TMPDIR"])
    with Client(re.search(r"serving gRPC on ([\d.]+:\d+)", workers.log.read_text())[1]) as client:
        client.profile("m", runs=1)
    assert any(scratch.glob("trtserve-*"))
    children = workers.process.children()
    for worker in children:
        worker.terminate()
    wait_until(lambda: not any(map(is_running, children)))
    assert not any(scratch.glob("trtserve-profile-*"))


def test_they_need_the_nghttp2_transport(cli):
    assert "--workers needs" in cli("serve", "m.onnx", "--workers", 2, "--transport", "grpcio").refusal


@pytest.mark.slow
def test_ctrl_c_does_not_wait_for_a_build(tmp_path):
    def builders():
        with suppress(psutil.Error):
            return [each for each in process.children(recursive=True) if "build_worker" in " ".join(each.cmdline())]

    path = save(tmp_path / "m.onnx", adding(1))
    command = [sys.executable, "-m", "trtserve", "serve", path, "--grpc-port", "0", "--workers", "2", "--no-cache"]
    with psutil.Popen(command) as process:
        builder = wait_until(builders)[0]
        builder.suspend()  # It stands for a build of many minutes.
        try:
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            for each in (builder, process):
                with suppress(psutil.NoSuchProcess):
                    each.kill()


STAND_IN_GPU = """
import pathlib, signal, types
from tests.standin.machine import Machine
patch = types.SimpleNamespace(setattr=setattr, setitem=dict.__setitem__)
device = Machine(patch).install().cuda.device(0)
device.used += device.gpu.memory_bytes * pathlib.Path(__file__).with_name("full").exists()
signal.signal(signal.SIGUSR1, lambda *received: setattr(device, "fault", 700))
"""


@pytest.mark.slow
def test_after_a_fatal_cuda_error_no_worker_serves_until_it_has_every_model(tmp_path, monkeypatch):
    def added():
        body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}]}
        with suppress(ConnectionError):
            return ask_http(other_addresses(log)[0], "POST", "/v2/models/m/infer", body)[0]

    (tmp_path / "sitecustomize.py").write_text(STAND_IN_GPU)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[3]}")
    log = tmp_path / "log"
    with server_process(log, save(tmp_path / "m.onnx", adding(1)), "--workers", 2) as (process, _):
        (tmp_path / "full").touch()
        for worker in psutil.Process(process.pid).children():
            worker.send_signal(signal.SIGUSR1)
        while log.read_text().count("no longer live") < 2:
            assert added() in (200, 503, None)
        wait_until(lambda: log.read_text().count("cannot serve") >= 2)
        assert "serves again" not in log.read_text()
        (tmp_path / "full").unlink()
        wait_until(lambda: added() == 200)
