import struct

import numpy as np
import pytest

from tests.precision.models import exported, images, resnet
from tests.support import build, run
from trtserve import InputError, validate
from trtserve.backends import nvidia
from trtserve.precision.calibration.cache import read_cache, write_cache

TENSORS = ["x", "norm", "act", "pool", "inner", "act2", "outer", "skip", "act3", "down", "average", "flat", "y"]


@pytest.fixture(scope="module")
def written_cache(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "c.cache"
    build(resnet(), int8=True, calib=images(32), calib_method="minmax", calib_cache=path)
    return path


@pytest.fixture
def cache(written_cache, tmp_path):
    """A copy that the test may change."""
    (tmp_path / "c.cache").write_bytes(written_cache.read_bytes())
    return tmp_path / "c.cache"


def test_a_written_cache_has_tensorrts_format_and_the_sources_own_scales(cache):
    header, *lines = cache.read_text().splitlines()
    assert header == "TRT-100300-MinMaxCalibration"
    assert [line.split(": ")[0] for line in lines] == TENSORS
    assert lines[0] == f"x: {struct.pack('>f', float(np.abs(images(32)).max()) / 127).hex()}"
    largest = np.abs(run(build(resnet()), x=images(32))["y"]).max()
    assert read_cache(cache)["y"] == pytest.approx(largest / 127, rel=1e-4)


def test_a_cache_alone_builds_an_engine_with_its_scales(cache, tmp_path):
    engine = build(resnet(), int8=True, calib_cache=cache)
    assert validate(engine, images(16, seed=9)).relative_error < 0.05
    stored = {each.name: each.raw_data for each in exported(engine, tmp_path).graph.initializer}
    assert struct.unpack("<f", stored["act2/scale"])[0] == read_cache(cache)["act2"]


def test_the_same_command_gives_the_same_engine_and_leaves_the_cache_alone(tmp_path):
    path, options = tmp_path / "c.cache", {"int8": True, "calib": images(8)}
    first, written = build(resnet(), calib_cache=path, **options), path.stat().st_mtime_ns
    second = build(resnet(), calib_cache=path, **options)
    assert first._loaded.file.payload["lowered.bin"].sha256 == second._loaded.file.payload["lowered.bin"].sha256
    assert path.stat().st_mtime_ns == written
    assert any("were read from c.cache" in note for note in second.info.notes)


def test_a_published_cache_saved_on_windows(tmp_path):
    text = "\ufeffTRT-8510-EntropyCalibration2\r\ninput:0: 3c010a14\r\n(Unnamed Layer* 3) [Shuffle]_output: 0\r\n\r\n"
    (tmp_path / "c").write_bytes(text.encode())
    assert read_cache(tmp_path / "c") == {"input:0": pytest.approx(1 / 127, rel=1e-3)}


@pytest.mark.parametrize("missing", TENSORS[:-1])
def test_a_missing_scale_keeps_only_its_readers_in_float(cache, missing):
    cache.write_text("".join(line for line in cache.read_text().splitlines(True) if not line.startswith(f"{missing}:")))
    engine = build(resnet(), int8=True, calib_cache=cache, eval=images(4))
    assert all(each.relative_error < 0.05 for each in engine.info.evidence)
    for node in resnet().graph.node:
        if node.op_type in ("Conv", "Gemm"):
            assert (engine.info.precisions[node.name] == "fp32") == (node.input[0] == missing)
            assert node.input[0] != missing or missing in engine.info.warnings[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "does not exist"),
        ("", "not a TensorRT calibration cache"),
        ("x: 3c010a14", "not a TensorRT calibration cache"),
        ("TRT-8510-EntropyCalibration2\nx: 3c01", "line 2"),
        ("TRT-8510-EntropyCalibration2\nx: bc010a14", "line 2"),
        ("TRT-8510-EntropyCalibration2\nimages: 3c010a14", "another model"),
    ],
)
def test_a_faulty_cache_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "c").write_text(content)
    with pytest.raises(InputError, match=words):
        build(resnet(), int8=True, calib_cache=tmp_path / "c")


def test_the_header_names_a_tensorrt_that_is_only_linked_in(tmp_path, monkeypatch):
    (tmp_path / "__init__.py").write_text('__version__ = "8.6.2"')
    monkeypatch.setattr(nvidia, "package_version", lambda *names: None)
    monkeypatch.setattr(nvidia, "visible_tensorrt", lambda: tmp_path)
    write_cache(tmp_path / "c.cache", {}, "entropy")
    assert (tmp_path / "c.cache").read_text() == "TRT-8602-EntropyCalibration2\n"
