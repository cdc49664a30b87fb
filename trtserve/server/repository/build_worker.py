"""Build ONNX files in another process, so that the server never holds the graph tooling or a builder's memory.

This file imports nothing heavy: the process is started first, and gets ready while the server does.
"""

import gc
import importlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from trtserve.core.errors import InputError, ModelError, TrtserveError
from trtserve.core.lazy_sympy import defer_sympy
from trtserve.core.shapes import DYNAMIC
from trtserve.core.subprocesses import python_command

if TYPE_CHECKING:
    from trtserve.core.config import BuilderConfig
    from trtserve.enginefile.container import EngineFile
    from trtserve.graph.network import Network

ANY_BATCH = 2**31 - 1  # As `max_batch`: no limit on the first axis, if the graph allows that.
LEAST_BATCH = "least_batch"  # A choice: the rows that the engine should take, where by default it would take fewer.


class BuildWorker:
    """Its process starts when it is first needed. One thread builds at a time, and any may `shut` it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._is_shut = False

    def start(self) -> "subprocess.Popen[str]":
        if self._is_shut:
            raise ModelError("the server is stopping, so it builds nothing more")
        if self._process is None:  # Apart from the terminal's Ctrl-C.
            command, pipe = python_command(__name__, "work"), subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        return self._process

    def build(self, model: Path, choices: dict[str, Any], target: Path) -> None:
        """As the function `build`."""
        process = self.start()
        try:
            print(json.dumps([str(model), choices, str(target)]), file=process.stdin, flush=True)
            answer = cast(IO[str], process.stdout).readline()
        except BrokenPipeError:
            answer = ""
        if not answer:
            status = process.wait()
            self.release_memory()
            raise ModelError(f"the build of {model} ended with status {status}: run `trtserve build` on it to see why")
        if (failure := json.loads(answer)["failure"]) is not None:
            raise ModelError(failure)

    def release_memory(self) -> None:
        """End the process, until the next build."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.communicate()

    def shut(self) -> None:
        self._is_shut = True
        if (process := self._process) is not None:
            process.kill()


@contextmanager
def open_build_worker(paths: Sequence[Path]) -> Iterator[BuildWorker | None]:
    """It gets ready at once if `paths` hold an ONNX file. None on Windows, where a build is the server's own."""
    if sys.platform == "win32":
        yield None
        return
    build_worker = BuildWorker()
    try:
        with suppress(OSError):
            if any(_holds_onnx(path) for path in paths):
                build_worker.start()
        yield build_worker
    finally:
        build_worker.release_memory()


def _holds_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" or any(any(path.glob(each)) for each in ("*.onnx", "*/[0-9]*/*.onnx"))


def build(model: Path, choices: dict[str, Any], target: Path | None) -> "EngineFile":
    """`choices` are fields of `BuilderConfig`, or `LEAST_BATCH`. It is also saved as `target`, if there is room."""
    from trtserve.backends.base import LoadOptions
    from trtserve.builder import build_engine
    from trtserve.core.config import BuilderConfig
    from trtserve.graph.network import Network

    network = Network.load(model)
    ranks = {tensor.name: None if tensor.shape is None else len(tensor.shape) for tensor in network.inputs}
    # A shape that does not fit is the configuration's fault, and is explained as such once the engine is there.
    shapes = {
        name: each for name, each in choices.get("shapes", {}).items() if ranks.get(name, -1) in (None, len(each))
    }
    fitting: dict[str, Any] = choices | {"shapes": shapes or None}
    least_batch = fitting.pop(LEAST_BATCH, None)
    try:
        config = BuilderConfig(**fitting, keep_source=False)
        if least_batch and _needs_max_batch(network, config, least_batch):
            config = replace(config, max_batch=least_batch)
        engine = build_engine(network, config, LoadOptions(), lazy=True)
    except (InputError, ModelError) as error:
        if choices.get("max_batch") == ANY_BATCH:  # The graph may fix its first axes. The dims are checked later.
            return build(model, choices | {"max_batch": None}, target)
        if isinstance(error, ModelError) or not (shapes or choices.get("max_batch")):
            raise
        raise ModelError(
            f"{model} cannot be built for the max_batch_size and dims of its config.pbtxt: {error}"
        ) from None
    if target is not None:
        with suppress(InputError):
            engine.save(target)
    return engine.file


def _needs_max_batch(network: "Network", config: "BuilderConfig", rows: int) -> bool:
    """Only to raise a limit, or to give TensorRT the one that it needs. A batch that the graph fixes stays."""
    from trtserve.backends.selection import choose_backend
    from trtserve.prepared_model import PreparedModel

    backend, _ = choose_backend(config)
    info = PreparedModel.of(network, config, backend).info
    limits = [info.shape_ranges[spec.name].max[0] for spec in info.inputs if spec.shape and spec.shape[0] == DYNAMIC]
    return any(backend.name != "cpu" if limit == DYNAMIC else limit < rows for limit in limits)


def work() -> None:
    """Answer each line of standard input with one of standard output."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library may print.
    gc.disable()  # Importing and building make many objects that live on. Collecting between models is enough.
    defer_sympy()
    importlib.import_module("trtserve.builder")
    gc.freeze()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the server has gone, there is nobody to tell.
    for model, choices, target in map(json.loads, sys.stdin):
        failure = None
        try:
            build(Path(model), choices, Path(target))
        except TrtserveError as error:
            failure = str(error)
        print(json.dumps({"failure": failure}), file=answers, flush=True)
        gc.collect()


def print_source_sha256() -> None:
    """Of the ONNX model that the process's argument names, with its external weights."""
    defer_sympy()
    from trtserve.graph.importers.onnx_importer import from_file

    try:
        print(from_file(Path(sys.argv[1])).sha256)
    except TrtserveError as error:
        sys.exit(str(error))
