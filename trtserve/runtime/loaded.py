"""The engine and the context as the server, the benchmark and the builder use them."""

import copy
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtserve.backends.base import BatchRunner, Executable, LoadOptions, Padding
from trtserve.backends.cuda import loader
from trtserve.backends.selection import GPU_BACKENDS, backend_for
from trtserve.core.errors import (
    DeviceLostError,
    ExecutionError,
    InputError,
    MismatchError,
    OutOfMemoryError,
    UnavailableError,
)
from trtserve.core.files import StrPath
from trtserve.core.gpu_options import parse_devices, plugin_paths
from trtserve.core.info import EngineInfo
from trtserve.core.input_validation import InputValidator
from trtserve.core.machine import processor
from trtserve.core.option_names import option
from trtserve.core.shapes import ShapesLike
from trtserve.core.tensors import Array, Arrays
from trtserve.core.text import quoted
from trtserve.core.text_info import TEXT_INPUT
from trtserve.core.timing import Profile, Trace
from trtserve.data.generate import generate_inputs
from trtserve.enginefile import container
from trtserve.enginefile.bare import ULTRALYTICS
from trtserve.enginefile.container import EngineFile
from trtserve.processing import pipeline
from trtserve.processing.postprocessors.base import Parameters, Postprocess
from trtserve.processing.preprocessors.base import Preprocessed, Preprocessor, contexts_of
from trtserve.processing.preprocessors.text import TextTokenizer
from trtserve.processing.preprocessors.tokens import Tokens, grouped, join_texts, padded, split_texts
from trtserve.runtime.processing_times import Rows, time_postprocessing, time_preprocessing, time_tokenizing

MAX_PROFILE_RUNS = 1000
DEFAULT_PROFILE_RUNS = 100
_DEFAULT_PROFILE_SECONDS = 1.0


def load_options(
    threads: int | None = None,
    devices: int | str | Iterable[int] | None = None,
    plugins: StrPath | Iterable[StrPath] | None = None,
    allow_host_code: bool = False,
    cuda_graphs: bool = True,
) -> LoadOptions:
    """Check the keywords of `Engine.load`, which other public functions take too."""
    if threads is not None and threads < 1:
        raise InputError(f"{option('threads')} must be 1 or more, not {threads}")
    return LoadOptions(threads, 0, parse_devices(devices), plugin_paths(plugins), allow_host_code, cuda_graphs)


class LoadedEngine:
    """An engine file, loaded by its backend. Any thread may use it."""

    def __init__(self, file: EngineFile, options: LoadOptions, origin: str, *, lazy: bool = False) -> None:
        """`origin` names the engine in messages.

        A `lazy` engine is loaded only for its first context, so it can be saved on a machine that cannot run it.
        """
        self.file, self.options, self.origin = file, options, origin
        self._executable: Executable | None = None
        self.first_run_ms: float | None = None
        if (options.devices or options.plugins) and file.info.backend == "cpu" and not options.served_contexts:
            remedy = self.how_to_rebuild("tensorrt")
            raise UnavailableError(f"{origin} is a CPU engine, so it can use neither a GPU nor a plugin. {remedy}")
        if not lazy:
            self.executable()
        self.validator = InputValidator(self.info)
        self.output_stage = pipeline.OutputStage(self.info)
        self.postprocessor = self.output_stage.postprocessor

    def executable(self) -> Executable:
        if self._executable is not None:
            return self._executable
        started, file, origin = time.perf_counter(), self.file, self.origin
        try:
            if file.info.bare_plan and file.info.backend in GPU_BACKENDS and not file.info.outputs:
                executable, info = GPU_BACKENDS[file.info.backend].load_bare(
                    file.payload, file.info, self.options, origin
                )
                self.file = replace(file, info=info)
            else:
                executable = backend_for(file.info, origin).load(file.payload, file.info, self.options, origin)
        except MismatchError as error:
            raise MismatchError(f"{error}. {self.how_to_rebuild()}") from None
        self._executable, self.load_ms = executable, (time.perf_counter() - started) * 1000
        return executable

    @property
    def takes_pixels(self) -> bool:
        return self.executable().takes_pixels

    @cached_property
    def preprocessor(self) -> Preprocessor | None:
        return pipeline.preprocessor_for(self.info, pixels=self.takes_pixels)

    @cached_property
    def tokenizer(self) -> TextTokenizer | None:
        return pipeline.tokenizer_for(self.info)

    @cached_property
    def machine(self) -> str:
        """The CPU, and the GPUs that run the engine."""
        if self.info.backend not in GPU_BACKENDS:
            return processor()
        driver = loader.load_driver()
        return ", ".join([processor(), *dict.fromkeys(driver.gpus[i].name for i in self.options.devices or [0])])

    def how_to_rebuild(self, backend: str | None = None) -> str:
        if self.info.bare_plan:
            what = "an Ultralytics export" if ULTRALYTICS in self.info.notes else "a bare plan"
            return f"It is {what}, so build from the ONNX model behind it: `trtserve build model.onnx -o model.engine`"
        command = f"trtserve build {shlex.quote(self.origin)} -o rebuilt.engine"
        command += ("" if self.file.source else " --source model.onnx") + (f" --backend {backend}" if backend else "")
        without_dla = "" if self.info.dla_core is None else ", with `--dla-core -1` if it has no DLA"
        return f"Rebuild it for this machine: `{command}`{without_dla}"

    def save(self, path: StrPath) -> None:
        container.write(Path(path), self.file)

    @property
    def info(self) -> EngineInfo:
        return self.file.info

    def with_info(self, info: EngineInfo) -> "LoadedEngine":
        """A copy with another description, such as more notes. It shares the loaded executable."""
        changed = copy.copy(self)
        changed.file = replace(self.file, info=info)
        return changed

    def create_context(self) -> "LoadedContext":
        return LoadedContext(self)


class LoadedContext:
    """Runs an engine. Use one context for each thread."""

    def __init__(self, engine: LoadedEngine) -> None:
        self.engine = engine
        self.runner = engine.executable().create_runner()
        self.batch_runner = self.runner if isinstance(self.runner, BatchRunner) else None

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, parameters: Parameters | None = None
    ) -> dict[str, Array]:
        """Preprocess, check, execute and postprocess one request."""
        engine, names = self.engine, []
        postprocess: Postprocess = engine.postprocessor.postprocess
        if outputs is not None or parameters is not None:
            stage = engine.output_stage
            names = pipeline.output_names(outputs, stage.names)
            given = pipeline.checked_parameters(parameters).keys() - (["truncate"] if engine.info.text else [])
            if given and engine.info.postprocess is None:
                raise InputError(f"parameters would have no effect, as the engine has no {option('postprocess')}")
            postprocess = stage.for_request(names, parameters or {})
        if engine.info.text is not None and isinstance(inputs, Mapping) and TEXT_INPUT in inputs:
            return self._run_texts(self._tokenized(inputs, parameters or {}), postprocess, names)
        inputs = pipeline.preprocess(engine.preprocessor, inputs)
        if isinstance(inputs, Preprocessed) and inputs.normalize is not None:  # The GPU normalizes these pixels.
            engine.validator.check_names(inputs)
            arrays: Arrays = inputs
        else:
            arrays = engine.validator.checked(inputs)
        results = postprocess(self.execute(arrays), inputs if isinstance(inputs, Preprocessed) else arrays)
        return {name: results[name] for name in names} if names else results

    def _tokenized(self, inputs: Mapping[str, Any], parameters: Mapping[str, Any]) -> list[Tokens]:
        tokenizer = self.engine.tokenizer
        assert tokenizer is not None
        if others := [name for name in inputs if name != TEXT_INPUT]:
            raise InputError(f"input {quoted(others)} came with {TEXT_INPUT!r}: give either text or the tensors")
        return tokenizer.encode(tokenizer.as_texts(inputs[TEXT_INPUT]), parameters.get("truncate"))

    def _run_texts(self, rows: Sequence[Tokens], postprocess: Postprocess, names: Sequence[str]) -> dict[str, Array]:
        info, answers = self.engine.info, dict[int, dict[str, Array]]()
        for group in grouped(info, rows):
            batch = padded(info, [rows[index] for index in group])
            results = postprocess(self.execute(batch), batch)
            results = {name: results[name] for name in names or results}
            answers.update(zip(group, split_texts(info, results, batch.contexts), strict=False))
        return join_texts([answers[index] for index in range(len(rows))])

    def profile(
        self, inputs: Mapping[str, Any] | None = None, *, shapes: ShapesLike | None = None, runs: int | None = None
    ) -> Profile:
        engine = self.engine
        if inputs is not None and shapes is not None:
            raise InputError("give either inputs or shapes, not both")
        if runs is not None and not 1 <= runs <= MAX_PROFILE_RUNS:
            raise InputError(f"{option('runs')} must be from 1 to {MAX_PROFILE_RUNS}, not {runs}")
        given = generate_inputs(engine.info, shapes) if inputs is None else inputs
        given, before = self._time_inputs(given, runs or DEFAULT_PROFILE_RUNS)
        arrays = engine.validator.checked(given)
        outputs = self.execute(arrays)
        warm_ms = self._mean_ms(arrays, 1)
        runs = runs or max(3, min(DEFAULT_PROFILE_RUNS, int(_DEFAULT_PROFILE_SECONDS * 1000 / warm_ms)))
        gpu_timer = self.runner.gpu_timer
        phases = [gpu_timer.timed_run(arrays)[1:] for _ in range(runs)] if gpu_timer else []
        h2d_ms, compute_ms, d2h_ms = [sum(each) / runs for each in zip(*phases, strict=True)] or [None] * 3
        mean_ms, layers = self._mean_ms(arrays, runs), before + self.runner.trace(arrays, runs).layers
        if engine.info.postprocess is not None:
            request = Preprocessed(arrays, contexts_of(given))
            layers += time_postprocessing(engine.info, engine.postprocessor.postprocess, outputs, request, runs)
        return Profile(
            h2d_ms=h2d_ms,
            compute_ms=compute_ms,
            d2h_ms=d2h_ms,
            backend=engine.info.backend,
            precision=engine.info.precision,
            shapes={name: array.shape for name, array in arrays.items()},
            runs=runs,
            machine=engine.machine,
            build_ms=engine.info.build_ms,
            load_ms=engine.load_ms,
            first_run_ms=engine.first_run_ms or warm_ms,
            mean_ms=mean_ms,
            layers=layers,
        )

    def _time_inputs(self, inputs: Mapping[str, Any], runs: int) -> tuple[Mapping[str, Any], Rows]:
        """Turn texts, image files or frames into tensors, and time that. Tensors pass through."""
        engine = self.engine
        if engine.info.text is not None and isinstance(inputs, Mapping) and TEXT_INPUT in inputs:
            return time_tokenizing(engine.info, lambda: self._tokenized(inputs, {}), runs)
        if engine.preprocessor is None or (items := pipeline.encoded_items(engine.preprocessor, inputs)) is None:
            return inputs, ()
        engine.validator.check_names(inputs)
        return time_preprocessing(engine.preprocessor, list(items), runs)

    def execute(self, arrays: Arrays) -> dict[str, Array]:
        """Run the backend alone, on tensors that the validator has already checked."""
        try:
            if self.engine.first_run_ms is not None:
                return self.runner.run(arrays)
            started = time.perf_counter()
            outputs = self.runner.run(arrays)
            self.engine.first_run_ms = (time.perf_counter() - started) * 1000
            return outputs
        except (ExecutionError, InputError) as error:
            self._blame_sizes(arrays, error)
            raise

    def execute_batch(
        self, requests: Sequence[Arrays], padding: Padding | None = None, *, may_add_rows: bool = True
    ) -> dict[str, Array]:
        """As `execute`, for a context that has a `batch_runner`: see `BatchRunner.run_batch`."""
        assert self.batch_runner is not None
        started = time.perf_counter()
        try:
            outputs = self.batch_runner.run_batch(requests, padding, may_add_rows)
        except (ExecutionError, InputError) as error:
            self._blame_sizes(requests[0], error)
            raise
        if self.engine.first_run_ms is None:
            self.engine.first_run_ms = (time.perf_counter() - started) * 1000
        return outputs

    def _blame_sizes(self, arrays: Arrays, error: Exception) -> None:
        """Raise a clearer error if two axes that should be equal are not."""
        is_gpus_fault = isinstance(error, DeviceLostError | OutOfMemoryError)
        if not is_gpus_fault and (mismatch := self.engine.validator.disagreement(arrays)):
            raise InputError(f"{mismatch}; {error}") from None

    def trace(self, arrays: Arrays) -> Trace:
        """As `execute`, and also time each layer."""
        self.execute(arrays)  # A failure of a plain run is reported under the user's node names.
        return self.runner.trace(arrays, 1)

    def _mean_ms(self, arrays: Arrays, runs: int) -> float:
        started = time.perf_counter()
        for _ in range(runs):
            self.runner.run(arrays)
        return (time.perf_counter() - started) * 1000 / runs
