"""Closing an engine, and what a closed one refuses."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import trtserve
from tests.support import RELU, build, f32, floats, model, run
from trtserve import Engine, InputError
from trtserve.runtime.engine import loaded_context, loaded_engine
from trtserve.runtime.loaded import LoadedEngine

X, Y = f32([[1, -1, 2, -2]]), [[1, 0, 2, 0]]


@pytest.fixture(autouse=True)
def _no_garbage_collection():
    """Closing must free the memory at once, without waiting for the cycle collector."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(params=["cpu", "tensorrt"])
def backend(request, machine):
    if request.param == "tensorrt":
        machine.install()
    return request.param


def is_open(path):
    links = (each.resolve() for each in Path("/proc/self/fd").iterdir())
    return path in links or str(path) in Path("/proc/self/maps").read_text()


def pause(monkeypatch, owner, method):
    """Make a method wait. Return the event that it sets when called, and the one that lets it go on."""
    entered, resume, real = threading.Event(), threading.Event(), getattr(owner, method)

    def paused(*arguments, **keywords):
        entered.set()
        assert resume.wait(60)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, method, paused)
    return entered, resume


@pytest.mark.parametrize("origin", ["built", "built in fp16", "loaded"])
def test_close_frees_the_memory_and_the_file_while_contexts_are_held(machine, backend, tmp_path, origin):
    options = {"fp16": True, "eval": floats(4, 4)} if origin == "built in fp16" else {}
    engine, path = build(RELU, backend=backend, **options), tmp_path / "m.engine"
    if origin == "loaded":
        with engine:
            engine.save(path)
        engine = Engine.load(path)
    contexts = [engine.create_context() for _ in range(2)]
    outputs = [context.run({"x": X}) for context in contexts]
    contexts[0].profile(runs=1)
    trtserve.validate(engine, floats(2, 4))
    engine.export("triton", tmp_path / "repository")
    held = [weakref.ref(each) for each in (loaded_engine(engine).executable(), loaded_engine(engine).file)]
    assert backend == "cpu" or machine.cuda.live
    assert sys.platform != "linux" or is_open(path) == (origin == "loaded")

    engine.close()
    assert [each() for each in held] == [None, None]
    assert backend == "cpu" or not machine.cuda.live
    assert sys.platform != "linux" or not is_open(path)
    assert [each["y"].tolist() for each in outputs] == [Y, Y]


@pytest.mark.parametrize("method", ["run", "profile"])
@pytest.mark.parametrize("shape", [(1, 5), (3, 4)])
def test_an_error_that_is_kept_holds_no_memory(machine, backend, method, shape):
    """The first shape fails the input check, and the second fails inside the backend."""
    source = model("(float[N,4] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }")
    options = {} if backend == "cpu" else {"shape_values": "s:1x4..1x4..4x4"}
    engine = build(source, backend=backend, min_shapes="x:1x4", max_shapes="x:4x4", verify=False, **options)
    executable = weakref.ref(loaded_engine(engine).executable())
    with pytest.raises(InputError) as raised, engine:
        getattr(engine.create_context(), method)({"x": floats(*shape), "s": np.array([2, 4])})
    assert (raised.value.__traceback__ is not None, executable()) == (True, None)
    assert backend == "cpu" or not machine.cuda.live


def test_the_callers_own_error_keeps_its_traceback():
    context = build(RELU).create_context()
    try:
        raise KeyError("first")
    except KeyError as first:
        with pytest.raises(InputError):
            context.run({"x": floats(1, 5)})
        kept = first.__traceback__
    assert kept is not None


def test_a_run_in_progress_finishes_and_then_frees_the_memory(machine, backend, monkeypatch):
    engine = build(RELU, backend=backend)
    context, executable = engine.create_context(), weakref.ref(loaded_engine(engine).executable())
    entered, resume = pause(monkeypatch, type(loaded_context(context).runner), "run")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(context.run, {"x": X})
        assert entered.wait(60)
        engine.close()
        resume.set()
        assert running.result()["y"].tolist() == Y
    assert executable() is None
    assert backend == "cpu" or not machine.cuda.live


def test_a_context_that_is_being_created_does_not_outlive_close(machine, backend, monkeypatch):
    engine = build(RELU, backend=backend)
    executable = weakref.ref(loaded_engine(engine).executable())
    entered, resume = pause(monkeypatch, LoadedEngine, "create_context")
    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(engine.create_context)
        assert entered.wait(60)
        engine.close()
        resume.set()
        assert "the engine is closed" in str(creating.exception())
    assert executable() is None


def test_a_closed_engine_refuses_every_use_but_keeps_its_description(tmp_path):
    with build(RELU) as engine:
        context = engine.create_context()
    engine.close()
    for use in (
        lambda: context.run({"x": X}),
        context.profile,
        engine.create_context,
        engine.__enter__,
        lambda: engine.save(tmp_path / "m.engine"),
        lambda: engine.export("triton", tmp_path / "repository"),
        lambda: trtserve.validate(engine, X),
    ):
        with pytest.raises(InputError, match=r"the engine is closed: load it again with Engine\.load"):
            use()
    assert not any(tmp_path.iterdir())
    assert (engine.inputs[0].name, engine.outputs[0].name, engine.info.backend) == ("x", "y", "cpu")
    assert "cpu" in repr(engine)


def test_closing_one_engine_leaves_another_from_the_same_file(backend, tmp_path):
    build(RELU, backend=backend).save(path := tmp_path / "m.engine")
    with Engine.load(path) as other:
        Engine.load(path).close()
        assert run(other, x=X)["y"].tolist() == Y


def test_importing_the_engine_imports_no_exporter():
    code = "import sys; from trtserve import Engine; print({'trtserve.exporters', 'onnx_ir'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
