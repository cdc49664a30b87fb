"""Buffers, CUDA graphs, several GPUs, and failures."""

from dataclasses import replace

import numpy as np
import pytest

from tests.backends.tensorrt.models import DENSE, VERSIONS, dense_answer
from tests.standin.cuda import ILLEGAL_ADDRESS, ORIN, T4
from tests.support import RELU, build, counting_model, f32, floats, run, save
from trtserve import Engine, ExecutionError, InputError, UnavailableError

TWO_GPUS = T4, replace(T4, index=1)


def run_rows(context, *sizes):
    for seed, rows in enumerate(sizes):
        x = floats(rows, 16, seed=seed)
        np.testing.assert_allclose(context.run({"x": x})["y"], dense_answer(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_repeated_shape_is_one_copy_each_way_and_one_launch(machine, version):
    calls = machine.install(version).cuda.calls
    context = build(DENSE).create_context()
    run_rows(context, 4, 4, 4)
    assert calls.count("capture") == 1
    calls.clear()
    run_rows(context, 4, 4)
    assert calls == ["upload", "launch", "download"] * 2
    run_rows(context, 2, 3, 1)
    assert "allocate" not in calls


def test_shapes_that_keep_changing_are_captured_ever_less(machine):
    calls = machine.install().cuda.calls
    context = build(DENSE).create_context()
    run_rows(context, *([1] * 5 + [2] * 5) * 10)
    assert calls.count("capture") == 2
    run_rows(context, *[3] * 30)
    assert (calls.count("capture"), calls[-2]) == (3, "launch")


def test_what_cannot_be_captured_is_tried_once(machine):
    calls = machine.install().cuda.calls
    context = build(counting_model(), backend="tensorrt").create_context()
    assert [context.run({"steps": np.array(steps)})["total"].item() for steps in range(1, 9)] == [*range(1, 9)]
    assert (calls.count("capture"), calls.count("launch")) == (1, 0)


def test_graphs_can_be_turned_off_and_pycuda_has_none(machine, tmp_path):
    calls = machine.install().cuda.calls
    build(DENSE).save(tmp_path / "m.engine")
    run_rows(Engine.load(tmp_path / "m.engine", cuda_graphs=False).create_context(), *[1] * 5)
    assert "capture" not in calls
    machine.install(graphs=False)
    run_rows(Engine.load(tmp_path / "m.engine").create_context(), *[1] * 5)


def test_a_jetson_copies_nothing(machine):
    calls = machine.install("10.3", [ORIN]).cuda.calls
    run_rows(build(DENSE).create_context(), 1, 1, 1, 1, 8, 2)
    late = run(build("(float[3] x) => (int64[1,K] y) { y = NonZero(x) }"), x=f32([1, 0, 1]))
    assert late["y"].tolist() == [[0, 2]]
    assert set(calls) == {"allocate", "capture", "launch"}


def test_copies_and_compute_are_timed_apart(machine, cli, tmp_path):
    machine.install()
    save(tmp_path / "m.onnx", DENSE)
    report = cli("profile", "m.onnx", "--runs", 3, "--json").json
    assert report["compute_ms"] > max(report["h2d_ms"], report["d2h_ms"]) > 0
    assert "On the GPU  copy in" in cli("profile", "m.onnx", "--runs", 3).out
    assert build(RELU, backend="cpu").create_context().profile(runs=1).compute_ms is None


def test_values_outside_their_bounds_are_refused_and_generated_ones_lie_inside(machine):
    machine.install()
    engine = build("(float[1] x, int64[2] s) => (float[] y) { y = Expand(x, s) }", shape_values="s:2x2..3x4..8x8")
    with pytest.raises(InputError, match=r"holds \[9, 2\], expected from \[2, 2\] to \[8, 8\]: .* `shape_values`"):
        run(engine, x=f32([1]), s=np.array([9, 2]))
    assert engine.create_context().profile(runs=1).layers


def test_contexts_take_the_gpus_in_turn(machine, tmp_path):
    cuda = machine.install(gpus=TWO_GPUS).cuda
    build(DENSE, device=1).save(tmp_path / "m.engine")
    assert ([each.gpu for each in machine.trt.loads], cuda.device(0).used) == ([1], 0)
    engine = Engine.load(tmp_path / "m.engine", devices=[1, 0])
    for index in (1, 0, 1):
        before, context = cuda.device(index).used, engine.create_context()
        run_rows(context, 2, 2, 2, 2)
        assert cuda.device(index).used > before
        del context
    build(DENSE, backend="cpu").save(tmp_path / "cpu.engine")
    with pytest.raises(
        UnavailableError, match=r"is a CPU engine, so it can use neither a GPU nor a plugin. Rebuild it"
    ):
        Engine.load(tmp_path / "cpu.engine", devices=0)


@pytest.mark.parametrize("version", ["8.6", "11.4"])
def test_out_of_memory_is_clear_at_each_stage_and_passes(machine, tmp_path, version):
    device = machine.install(version).cuda.device(0)
    engine = build(DENSE)
    engine.save(tmp_path / "m.engine")
    context = engine.create_context()
    late = build("(float[4000] x) => (int64[1,K] y) { y = NonZero(x) }").create_context()
    run_rows(context, 1)
    device.used += (taken := T4.memory_bytes - device.used)
    for action, doing in [
        (lambda: Engine.load(tmp_path / "m.engine"), "loading .*m.engine"),
        (engine.create_context, "making a context"),
        (lambda: run_rows(context, 32), "running a request"),
    ]:
        with pytest.raises(
            ExecutionError, match=rf"GPU 0 \(Tesla T4\) ran out of memory while {doing}.* of 16 GiB is free: "
        ):
            action()
    device.used -= 40_000
    with pytest.raises(ExecutionError, match="ran out of memory while running a request"):
        late.run({"x": np.ones(4000, np.float32)})
    device.used -= taken - 40_000
    run_rows(context, 32, 1)
    assert late.run({"x": np.ones(4000, np.float32)})["y"].shape == (1, 4000)


def test_a_fatal_error_says_to_start_again(machine):
    device = machine.install().cuda.device(0)
    context = build(DENSE).create_context()
    device.fault = ILLEGAL_ADDRESS
    with pytest.raises(ExecutionError, match="cannot recover: start the process again"):
        run_rows(context, 1)
