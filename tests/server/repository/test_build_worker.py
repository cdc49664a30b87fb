"""`trtserve serve` builds ONNX files in another process."""

import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import RELU, f32, run, save, server_process, serving
from trtserve import Client, Engine, ModelError
from trtserve.server.repository.build_worker import open_build_worker

X, Y = f32([[-1, 2, -3, 4]]), [[0, 2, 0, 4]]


def test_the_server_imports_no_graph_tooling_and_keeps_no_build_worker(tmp_path):
    save(tmp_path / "m.onnx", RELU)
    (tmp_path / "bad.onnx").touch()
    log = tmp_path / "log"
    with (
        server_process(log, tmp_path, python_options=("-X", "importtime")) as (process, address),
        Client(address) as client,
    ):
        assert client.infer("m", {"x": X})["y"].tolist() == Y
        assert psutil.Process(process.pid).children() == []
    imported = {line.rpartition("|")[2].strip() for line in log.read_text().splitlines()}
    assert "onnxruntime" in imported
    assert not imported & {"onnx", "onnx_ir", "grpc"}
    assert "bad.onnx is empty" in log.read_text()


def test_a_crash_fails_one_model_and_the_working_folder_is_not_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "onnx.py").write_text("raise SystemExit(9)")
    path = save(Path("m.onnx"), RELU)
    with open_build_worker([tmp_path]) as build_worker:
        os.kill(build_worker._child.process.pid, signal.SIGKILL)
        with pytest.raises(ModelError, match=r"the build of m\.onnx was killed by SIGKILL"):
            build_worker.build(path, {}, Path("m.engine"))
        build_worker.build(path, {}, Path("m.engine"))
    engine = Engine.load("m.engine")
    assert run(engine, x=X)["y"].tolist() == Y
    assert engine.create_context().profile(runs=1).layers[0].nodes == ("y",)


def test_it_starts_only_for_an_onnx_file(tmp_path):
    with open_build_worker([tmp_path / "m.engine", tmp_path]) as build_worker:
        assert build_worker._child is None


def test_a_model_is_served_without_a_folder_to_write(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", RELU)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    with serving(path) as server, Client(server.address) as client:
        assert client.infer("m", {"x": X})["y"].tolist() == Y
