import shutil

import numpy as np
import onnx
import pytest

from tests.support import build, floats, model, run
from trtserve import Builder, Engine, ModelError

WEIGHTS = floats(64, 64)


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "source/model.onnx"
    path.parent.mkdir()
    made = model("(float[1,64] x) => (float[1,64] y) { y = MatMul(x, W) }", W=WEIGHTS)
    onnx.save(made, path, save_as_external_data=True, location="model.data")
    return path


def point_at(source, location):
    made = onnx.load(source, load_external_data=False)
    next(entry for entry in made.graph.initializer[0].external_data if entry.key == "location").value = location
    source.write_bytes(made.SerializeToString())


def test_field_case_3_the_engine_outlives_its_source(cli, source):
    assert cli("build", source, "-o", "m.engine", "--json").json["weight_bytes"] == 16384
    shutil.rmtree(source.parent)
    x = floats(1, 64)
    for engine in (Engine.load("m.engine"), Builder().rebuild("m.engine")):
        np.testing.assert_allclose(run(engine, x=x)["y"], x @ WEIGHTS, atol=1e-4)


@pytest.mark.parametrize(("keep", "words"), [(None, "is missing"), (1000, "cut short"), (0, "cut short")])
def test_field_case_3_missing_or_short_data(cli, source, tmp_path, keep, words):
    data = source.with_name("model.data")
    data.unlink() if keep is None else data.write_bytes(data.read_bytes()[:keep])
    message = cli("build", source, "-o", "m.engine").refusal
    assert all(part in message for part in ("'W'", "model.data", words))
    assert not (tmp_path / "m.engine").exists()


def test_the_hash_covers_the_weights(source):
    before = build(source).info.source_sha256
    source.with_name("model.data").write_bytes((WEIGHTS + 1).tobytes())
    assert build(source).info.source_sha256 != before


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_data_outside_the_folder_is_refused(source, tmp_path, how):
    outside = source.with_name("model.data").rename(tmp_path / "outside.data")
    source.with_name("link").symlink_to(outside)
    point_at(source, {"relative": "../outside.data", "absolute": str(outside), "link": "link"}[how])
    with pytest.raises(ModelError, match="outside the model's folder"):
        build(source)


def test_a_cache_of_links_to_blobs_works(source, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for index, name in enumerate(("model.onnx", "model.data")):
        (tmp_path / "snapshot" / name).symlink_to(source.with_name(name).rename(source.with_name(f"blob{index}")))
    assert build(tmp_path / "snapshot/model.onnx").info.weight_bytes == 16384


def test_small_tensors_and_attributes_may_be_external_too(tmp_path):
    made = model("(float[4] x) => (float[2,2] y) { y = Reshape(x, shape) }")
    shape = onnx.numpy_helper.from_array(np.array([2, 2]), "shape")
    made.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["shape"], value=shape))
    onnx.save(made, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert len(list(tmp_path.iterdir())) == 2
    assert run(build(tmp_path / "m.onnx"), x=floats(4))["y"].shape == (2, 2)


def test_a_model_in_memory_cannot_name_files(source):
    with pytest.raises(ModelError, match="pass the model's path"):
        build(source.read_bytes())


@pytest.mark.slow
def test_weights_over_2_gb(tmp_path):
    rows, columns = 560_000, 1024
    with (tmp_path / "table.data").open("wb") as file:  # A sparse file, with numbers in its last row alone.
        file.seek((rows - 1) * columns * 4)
        file.write(floats(columns).tobytes())
    made = model(f"(int64[N] ids) => (float[N,{columns}] y) {{ y = Gather(table, ids) }}")
    table = made.graph.initializer.add(name="table", data_type=1, dims=[rows, columns], data_location="EXTERNAL")
    table.external_data.add(key="location", value="table.data")
    (tmp_path / "m.onnx").write_bytes(made.SerializeToString())
    try:
        build(tmp_path / "m.onnx").save(tmp_path / "m.engine")
        engine = Engine.load(tmp_path / "m.engine")
        assert engine.info.weight_bytes == rows * columns * 4 > 2**31
        np.testing.assert_array_equal(
            run(engine, ids=np.array([0, rows - 1]))["y"], [np.zeros(columns), floats(columns)]
        )
        assert [layer.nodes for layer in engine.create_context().profile(runs=1).layers] == [("y",)]
    finally:
        (tmp_path / "m.engine").unlink(missing_ok=True)
