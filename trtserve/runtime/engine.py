"""The public Engine and ExecutionContext."""

import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import ShapesLike
from trtserve.core.tensors import Array, TensorSpec
from trtserve.core.timing import Profile
from trtserve.enginefile.bare import read_any
from trtserve.runtime.loaded import LoadedContext, LoadedEngine, load_options

_CLOSED = "the engine is closed: load it again with Engine.load"


class Engine:
    """A built model, loaded and ready to run. It is immutable and thread-safe.

    Get one from `Builder.build` or `Engine.load`.

    Example:
        with trtserve.Engine.load("model.engine") as engine:
            outputs = engine.create_context().run({"input": x})
    """

    def __init__(self, loaded: LoadedEngine) -> None:
        self._loaded: LoadedEngine | None = loaded
        self._info = loaded.info
        self._contexts: weakref.WeakSet[ExecutionContext] = weakref.WeakSet()

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        threads: int | None = None,
        devices: int | Iterable[int] | None = None,
        plugins: StrPath | Iterable[StrPath] | None = None,
        allow_host_code: bool = False,
        cuda_graphs: bool = True,
    ) -> "Engine":
        """Open an engine file, or a bare plan from trtexec or Ultralytics.

        Args:
            threads: The most threads for one run on the CPU backend.
            devices: The GPUs that contexts take in turn, by CUDA index.
            plugins: Libraries of TensorRT plugins that the engine needs.
            allow_host_code: Run the native code that a version-compatible engine holds.
            cuda_graphs: Replay repeated shapes as CUDA graphs.
        """
        options = load_options(threads, devices, plugins, allow_host_code, cuda_graphs)
        return cls(LoadedEngine(read_any(Path(path)), options, str(path)))

    def save(self, path: StrPath) -> None:
        """Write the engine file. The write is atomic: a failure leaves no partial file."""
        loaded_engine(self).save(path)

    @property
    def info(self) -> EngineInfo:
        """The description that `trtserve inspect` prints."""
        return self._info

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each input."""
        return self._info.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each output."""
        return self._info.outputs

    def create_context(self) -> "ExecutionContext":
        """Make a context to run the engine in. Each thread needs its own."""
        return ExecutionContext(self)

    def close(self) -> None:
        """Free the engine's memory and its contexts', on the host and on the GPU.

        A run in progress finishes first. Afterward only `info`, `inputs` and `outputs` can be used.
        """
        self._loaded = None
        for context in list(self._contexts):
            context._loaded = None

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({self.info.source_name!r}, {self.info.backend}, {self.info.precision})"


class ExecutionContext:
    """Runs an engine. It is not thread-safe: use one context for each thread.

    Example:
        context = trtserve.Engine.load("model.engine").create_context()
        outputs = context.run({"input": x})
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._loaded: LoadedContext | None = loaded_engine(engine).create_context()
        engine._contexts.add(self)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        """Run one inference, from arrays by input name to arrays by output name. The caller owns the outputs.

        An engine that was built with `preprocess` also takes a list of JPEG or PNG files, as bytes, for its input.
        """
        return loaded_context(self).run(inputs)

    def profile(
        self, inputs: Mapping[str, Any] | None = None, *, shapes: ShapesLike | None = None, runs: int | None = None
    ) -> Profile:
        """Measure the time of each layer, on `inputs` or on generated inputs of `shapes`.

        The default shapes are the engine's opt shapes. By default it makes as many runs as fit in a second, from 3
        to 100.
        """
        return loaded_context(self).profile(inputs, shapes=shapes, runs=runs)


def loaded_engine(engine: Engine) -> LoadedEngine:
    """The internal object behind an engine that a user passed to the public API."""
    if not isinstance(engine, Engine):
        raise InputError(f"expected an Engine, not {type(engine).__name__}: open a file with Engine.load")
    if (loaded := engine._loaded) is None:
        raise InputError(_CLOSED)
    return loaded


def loaded_context(context: ExecutionContext) -> LoadedContext:
    """The internal object behind a public context."""
    if (loaded := context._loaded) is None:
        raise InputError(_CLOSED)
    return loaded
