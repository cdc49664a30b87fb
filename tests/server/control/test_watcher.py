"""`--watch`. The tests poll in its place, so that no timing matters."""

import shutil
import sys

import pytest

from tests.support import adding, build, f32, put_model, save, serving, wait_until
from trtserve import Client, ServerError
from trtserve.server.control import watcher


class Watched:
    def __init__(self, server, client):
        self.server, self._client = server, client

    def added(self, polls, name="m"):
        """What the model adds after so many polls, or None if it is not served."""
        for _ in range(polls):
            self.server._watcher.poll()
        try:
            return self._client.infer(name, {"x": f32([[0] * 4])})["y"][0, 0]
        except ServerError:
            return None


@pytest.fixture
def watched(tmp_path, monkeypatch, request):
    monkeypatch.setattr(watcher, "POLL_SECONDS", getattr(request, "param", 3600))
    put_model(tmp_path / "models/m", adding(1))
    with serving(tmp_path / "models", watch=True) as server, Client(server.address) as client:
        yield Watched(server, client)


def test_it_follows_versions_configs_and_models(watched, tmp_path):
    folder = put_model(tmp_path / "models/m", adding(2), version=2)
    assert [watched.added(1), watched.added(1)] == [1, 2]
    (folder / "config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
    save(tmp_path / "models/n.onnx", adding(3))
    assert [watched.added(2), watched.added(0, "n")] == [1, 3]
    shutil.rmtree(folder)
    assert [watched.added(1), watched.added(1)] == [1, None]


@pytest.mark.parametrize("watched", [0.01], indirect=True)
def test_it_polls_by_itself(watched, tmp_path):
    put_model(tmp_path / "models/m", adding(2))
    assert wait_until(lambda: watched.added(0) == 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open")
def test_it_waits_for_a_half_copied_file(watched, tmp_path):
    content = adding(2).SerializeToString()
    with (tmp_path / "models/m/1/model.onnx").open("wb", buffering=0) as file:
        file.write(content[:40])
        assert (watched.added(4), watched.server.manager.failures) == (1, {})
        file.write(content[40:])
    assert watched.added(2) == 2


def test_a_broken_file_keeps_the_old_model_and_is_tried_once(watched, tmp_path, caplog):
    (tmp_path / "models/m/1/model.onnx").write_bytes(b"junk")
    assert watched.added(5) == 1
    assert caplog.text.count("failed to load, so what was loaded before is still served") == 1
    put_model(tmp_path / "models/m", adding(2))
    assert (watched.added(2), watched.server.manager.failures) == (2, {})


def test_it_respects_an_unload(watched, tmp_path):
    watched.server.manager.unload("m")
    put_model(tmp_path / "models/m", adding(2))
    assert watched.added(3) is None


@pytest.mark.parametrize("watched", [0.01], indirect=True)
def test_a_repository_that_is_gone_unloads_nothing(watched, tmp_path, caplog):
    (tmp_path / "models").rename(tmp_path / "away")
    wait_until(lambda: "cannot watch the models" in caplog.text)
    assert watched.added(0) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells whether a file is open")
def test_it_keeps_a_model_whose_only_version_is_being_replaced(watched, tmp_path, caplog):
    caplog.set_level("INFO", "trtserve")
    folder = tmp_path / "models/m"
    shutil.rmtree(folder / "1")  # As `rsync --delete` does it.
    (folder / "2").mkdir()
    with (folder / "2/.model.onnx.part").open("wb") as file:
        file.write(adding(2).SerializeToString())
        assert watched.added(4) == 1
    (folder / "2/.model.onnx.part").rename(folder / "2/model.onnx")
    assert watched.added(2) == 2
    assert caplog.text.count(".model.onnx.part is open to write") == 1


@pytest.mark.parametrize("start_with", [("m",), ()])
def test_a_model_that_was_asked_for_returns_with_its_files(tmp_path, monkeypatch, start_with):
    monkeypatch.setattr(watcher, "POLL_SECONDS", 3600)
    folder = put_model(tmp_path / "m", adding(1))
    with serving(tmp_path, watch=True, start_with=start_with) as server, Client(server.address) as client:
        watched = Watched(server, client)
        server.manager.load("m")
        shutil.rmtree(folder)
        assert watched.added(2) is None
        put_model(folder, adding(2))
        put_model(tmp_path / "other", adding(3))
        assert [watched.added(2), watched.added(0, "other")] == [2, None]


@pytest.mark.parametrize(("name", "stem"), [("m", "m/1/model"), ("n", "n")])
def test_a_source_that_leaves_its_engine_behind_fails_the_reload(watched, tmp_path, name, stem):
    source, engine = save(tmp_path / f"models/{stem}.onnx", adding(1)), tmp_path / f"models/{stem}.engine"
    build(adding(1)).save(engine)
    assert (watched.added(2, name), watched.server.manager.failures) == (1, {})
    save(source, adding(2))
    watched.added(2)
    assert f"{engine} and {source}" in watched.server.manager.failures[name]
    engine.unlink()
    assert (watched.added(2, name), watched.server.manager.failures) == (2, {})


def test_a_file_that_takes_a_models_name_fails_the_reload(watched, tmp_path):
    save(tmp_path / "models/m.onnx", adding(2))
    assert watched.added(2) == 1
    assert "would both be served" in watched.server.manager.failures["m"]
