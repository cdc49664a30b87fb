import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.precision.models import attention, exported, images, relative_error, resnet, sequences
from tests.support import build, model, run, save, serving
from trtserve import Builder, BuilderConfig, Client, Engine, InputError, validate
from trtserve.core.blob import MemoryBlob
from trtserve.enginefile import container
from trtserve.precision.store import read_plan

GOLDEN = Path(__file__).parents[1] / "enginefile/golden/v1-mixed.engine"
BUILDS = {
    "int8": lambda: build(resnet(opset=11), int8=True, calib=images(8), layer_precision="norm=fp32"),
    "fp16": lambda: build(attention(), fp16=True),
    "mixed": lambda: build(attention(), int8=True, fp16=True, calib=sequences(20), layer_precision="k=fp16"),
}


def hashes(engine):
    return {name: blob.sha256 for name, blob in {**engine._loaded.file.payload, **engine._loaded.file.plan}.items()}


@pytest.mark.parametrize("make", BUILDS.values(), ids=BUILDS)
def test_a_rebuild_needs_no_data_and_gives_the_same_bytes(tmp_path, make):
    engine = make()
    engine.save(tmp_path / "a.engine")
    rebuilt = Builder().rebuild(tmp_path / "a.engine")
    assert hashes(rebuilt) == hashes(engine)
    assert vars(rebuilt.info) | {"build_ms": 0} == vars(engine.info) | {"build_ms": 0}
    assert exported(rebuilt, tmp_path) == exported(engine, tmp_path)


def test_a_rebuild_keeps_the_plan_for_new_shapes_and_replaces_it_for_new_options(tmp_path):
    (engine := BUILDS["int8"]()).save(tmp_path / "a.engine")
    fixed, x = Builder().rebuild(tmp_path / "a.engine", BuilderConfig(shapes="x:2x3x16x16")), images(2)
    np.testing.assert_array_equal(run(fixed, x=x)["y"], run(engine, x=x)["y"])
    assert Builder().rebuild(tmp_path / "a.engine", BuilderConfig(fp16=True)).info.precision == "fp16"


def test_a_rebuild_for_larger_shapes_raises_what_would_now_overflow(tmp_path):
    body = "m = MatMul(one, x)  t = ReduceSum(m)  d = Div(t, m)  y = MatMul(one, d)"
    source = model(f"(float[1,T] x) => (float[1,T] y) {{ {body} }}", one=np.ones((1, 1), np.float32))
    (short := build(source, fp16=True, shapes="x:1x16", calib=np.ones(16, np.float32))).save(tmp_path / "a.engine")
    long = Builder().rebuild(tmp_path / "a.engine", BuilderConfig(shapes="x:1x9000"))
    assert (short.info.precisions["t"], long.info.precisions["t"]) == ("fp16", "fp32")
    assert run(long, x=np.full((1, 9000), 100, np.float32))["y"][0, 0] == 9000
    assert any("before the shapes changed" in note for note in long.info.notes)
    with pytest.raises(InputError, match="would drop the engine's fp16=True"):
        Builder().rebuild(tmp_path / "a.engine", BuilderConfig(layer_precision="t=fp32"))


def test_without_the_source_only_the_lowered_weights_are_stored(cli, tmp_path):
    save(tmp_path / "m.onnx", resnet())
    np.save("x.npy", images(8))
    cli("build", "m.onnx", "-o", "m.engine", "--int8", "--calib", "x.npy", "--no-source")
    assert resnet().graph.initializer[5].raw_data[:64] not in (tmp_path / "m.engine").read_bytes()
    assert b"x.npy" not in (tmp_path / "m.engine").read_bytes()
    assert "--source" in cli("validate", "m.engine", "--data", "x.npy").refusal
    assert cli("validate", "m.engine", "--data", "x.npy", "--source", "m.onnx", "--json").json["samples"] == 8
    assert cli("build", "m.engine", "-o", "n.engine", "--source", "m.onnx", "--no-source").status == 0
    assert hashes(Engine.load("n.engine")) == hashes(Engine.load("m.engine"))


def test_a_server_reports_the_measured_error(tmp_path):
    (engine := BUILDS["mixed"]()).save(tmp_path / "m.engine")
    with serving(tmp_path / "m.engine") as server, Client(server.address) as client:
        assert client.engine_info("m") == engine.info


def test_the_golden_plan_still_runs_and_rebuilds():
    """Made by `build(resnet(), int8=True, fp16=True, calib=images(64), layer_precision="down=fp32")`."""
    golden, x = Engine.load(GOLDEN), images(8, seed=9)
    assert golden.info.precision == "fp16+fp32+int8"
    assert relative_error(run(golden, x=x)["y"], run(build(resnet()), x=x)["y"]) < 0.02
    np.testing.assert_array_equal(run(Builder().rebuild(GOLDEN), x=x)["y"], run(golden, x=x)["y"])
    assert validate(golden, x, lowering="tensorrt").relative_error < 0.02


@pytest.mark.parametrize(
    ("entry", "wanted"), [({}, ("inaccurate",)), ({"warnings": None}, ("inaccurate",)), ({"warnings": []}, ())]
)
def test_a_plan_stored_without_warnings_takes_the_engines(entry, wanted):
    golden = container.read(GOLDEN)
    plan = json.loads(bytes(golden.plan["plan.json"].read())) | entry
    files = golden.plan | {"plan.json": MemoryBlob(json.dumps(plan).encode())}
    stored = replace(golden, info=replace(golden.info, warnings=("inaccurate",)), plan=files)
    assert read_plan(stored).warnings == wanted


def test_a_rebuild_names_options_as_python_keywords():
    with pytest.raises(InputError, match=r"`layer_precision` .* int8=True and fp16=True"):
        Builder().rebuild(GOLDEN, BuilderConfig(layer_precision="down=fp16"))
