"""The public Engine and ExecutionContext."""

import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Progress
from trtserve.core.shapes import ShapesLike
from trtserve.core.tensors import Array, TensorSpec
from trtserve.core.timing import Profile
from trtserve.enginefile.bare import read_any
from trtserve.runtime.loaded import LoadedContext, LoadedEngine, load_options

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from trtserve.exporters.formats import ExportOptions, ExportResult

_CLOSED = "the engine is closed: load it again with Engine.load, or build it again"


class Engine:
    """A built model, loaded and ready to run. It is immutable and thread-safe.

    Get one from `Builder.build` or `Engine.load`.

    Example:
        with trtserve.Engine.load("model.engine") as engine:
            outputs = engine.create_context().run({"input": x})
    """

    def __init__(self, loaded: LoadedEngine, path: Path | None = None) -> None:
        self._loaded: LoadedEngine | None = loaded
        self._info, self._outputs = loaded.info, loaded.postprocessor.outputs
        self._path = None if path is None else path.absolute()
        self._lock = threading.Lock()  # Keeps `close` from missing a context that another thread is creating.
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
            threads: The maximum number of threads for one run on the CPU backend.
            devices: The GPUs to use, by CUDA index. New contexts are assigned to them round-robin.
            plugins: Libraries of TensorRT plugins that the engine needs.
            allow_host_code: Run the native code that a version-compatible engine holds.
            cuda_graphs: Replay repeated shapes as CUDA graphs.
        """
        options = load_options(threads, devices, plugins, allow_host_code, cuda_graphs)
        return cls(LoadedEngine(read_any(Path(path)), options, str(path)), Path(path))

    def save(self, path: StrPath) -> None:
        """Write the engine file. The write is atomic: a failure leaves no partial file."""
        loaded_engine(self).save(path)

    def export(
        self,
        format: str,
        path: StrPath,
        *,
        name: str | None = None,
        source: StrPath | None = None,
        allow_host_code: bool = False,
        progress: Progress | None = None,
        **options: "Unpack[ExportOptions]",
    ) -> "ExportResult":
        """Write the engine for another tool, as `trtserve export` does. Return the files, notes and warnings.

        A failed export leaves no files. An option that the format would ignore raises InputError.

        Args:
            format: "plan", "onnx", "trtexec", "triton" or "deepstream".
            path: A file for "plan" and "onnx", a repository for "triton", and otherwise a new or empty folder.
            name: The model's name in Triton. By default, that of the file that was loaded or built from.
            source: The model file of an engine that does not store it.
            allow_host_code: Import a `source` that can run code, as in `Network.load`.
            progress: Called as `progress(step, done, total)` during long steps, such as calibration.
            options: The command's build options, named as in BuilderConfig, such as `preprocess` or `max_batch`.

        Example:
            engine = trtserve.Engine.load("model.engine")
            result = engine.export("deepstream", "folder", preprocess="imagenet")
            print(result.files, result.warnings)
        """
        # Imported here, so that serving an engine loads no graph tooling.
        from trtserve.exporters.exportable import OpenEngine
        from trtserve.exporters.formats import export

        engine = OpenEngine(loaded_engine(self).file, self._path)
        return export(
            engine,
            format,
            path,
            name=name,
            source=source,
            allow_host_code=allow_host_code,
            progress=progress,
            **options,
        )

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
        """The name, type and shape of each output that `run` returns. A detector's raw ones are in `info.outputs`."""
        return self._outputs

    def create_context(self) -> "ExecutionContext":
        """Make a context to run the engine in. Each thread needs its own."""
        return ExecutionContext(self)

    def close(self) -> None:
        """Close the engine's file, and free its host and GPU memory and that of its contexts.

        A run in progress on another thread finishes normally, and the memory is freed when it returns. Afterward,
        `info`, `inputs` and `outputs` still work, and any other use raises InputError. Closing twice is harmless.
        """
        with self._lock:
            self._loaded, contexts = None, list(self._contexts)
        for context in contexts:
            context._loaded = None

    def __enter__(self) -> "Engine":
        loaded_engine(self)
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
        try:
            self._loaded: LoadedContext | None = loaded_engine(engine).create_context()
        except TrtserveError as error:
            _drop_internal_frames(error)
            raise error
        with engine._lock:
            if engine._loaded is None:
                self._loaded = None  # The traceback would otherwise keep the memory alive.
                raise InputError(_CLOSED)
            engine._contexts.add(self)

    def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        parameters: Mapping[str, float] | None = None,
    ) -> dict[str, Array]:
        """Run one inference, from arrays by input name to arrays by output name. The caller owns the outputs.

        Args:
            inputs: An engine that was built with `preprocess` also takes images: JPEG or PNG files as bytes, RGB
                frames as uint8 arrays of [H, W, 3] or [N, H, W, 3], or a list of those. One that was built with
                `tokenizer` also takes "text": a str, a list of str, or a list of pairs.
            outputs: The names of the outputs to return. With `postprocess`, raw ones are returned only if named here.
            parameters: A detector's `score`, `iou` and `max`, or a text engine's `truncate`, in place of its own.
        """
        try:
            return loaded_context(self).run(inputs, outputs, parameters)
        except TrtserveError as error:
            _drop_internal_frames(error)
            raise error

    def profile(
        self, inputs: Mapping[str, Any] | None = None, *, shapes: ShapesLike | None = None, runs: int | None = None
    ) -> Profile:
        """Measure the time of each layer, on `inputs` or on generated inputs of `shapes`.

        `inputs` may hold image files, frames or texts, as for `run`. Processing them gets rows of its own.
        The default shapes are the engine's opt shapes. By default it makes as many runs as fit in a second, from 3
        to 100.
        """
        try:
            return loaded_context(self).profile(inputs, shapes=shapes, runs=runs)
        except TrtserveError as error:
            _drop_internal_frames(error)
            raise error


def _drop_internal_frames(error: BaseException | None) -> None:
    """Cut the frames that reference the engine from an error, so that `close` frees memory in an `except` block."""
    while error is not None and (stack := error.__traceback__) is not None:
        if not stack.tb_frame.f_globals.get("__name__", "").startswith("trtserve."):
            return  # The caller was already handling this error.
        error.__traceback__, error = None, error.__context__


def loaded_engine(engine: Engine) -> LoadedEngine:
    """Return the internal object behind a public engine. Refuse a closed engine, or any other object."""
    if not isinstance(engine, Engine):
        raise InputError(f"expected an Engine, not {type(engine).__name__}: open a file with Engine.load")
    if (loaded := engine._loaded) is None:
        raise InputError(_CLOSED)
    return loaded


def loaded_context(context: ExecutionContext) -> LoadedContext:
    """Return the internal object behind a public context. Refuse it if its engine is closed."""
    if (loaded := context._loaded) is None:
        raise InputError(_CLOSED)
    return loaded
