"""`profile`: measure the time of each layer, or read a server's samples of its real traffic."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtserve.commands.keywords import (
    check_number,
    exclude,
    is_address,
    optional_path,
    optional_shapes,
    path_if_any,
    require,
)
from trtserve.commands.loading import (
    ModelHandle,
    check_exists,
    file_behind,
    load_options_for,
    name_of,
    open_model,
    with_import_options,
)
from trtserve.commands.profile_inputs import note_processing, profile_data
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.core.import_options import ImportOptions, Names
from trtserve.core.info import SERVED_PIPELINES
from trtserve.core.machine import now
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog, Progress, collecting_warnings
from trtserve.core.shapes import ShapesLike
from trtserve.core.timing import Profile, ProfileResult
from trtserve.data.destination import check_destination
from trtserve.enginefile.container import EngineFile
from trtserve.runtime.engine import Engine
from trtserve.runtime.loaded import MAX_PROFILE_RUNS


def profile(
    engine: Engine | StrPath,
    *,
    shapes: ShapesLike | None = None,
    input: StrPath | Mapping[str, Any] | None = None,
    preprocess: str | None = None,
    tokenizer: StrPath | None = None,
    max_tokens: int | None = None,
    runs: int | None = None,
    live: float | None = None,
    html: StrPath | None = None,
    against: Engine | StrPath | None = None,
    inputs: Names | None = None,
    outputs: Names | None = None,
    weights: StrPath | None = None,
    device: int | None = None,
    plugins: StrPath | Iterable[StrPath] | None = None,
    allow_host_code: bool = False,
    cuda_graphs: bool = True,
    progress: Progress | None = None,
) -> ProfileResult:
    """Measure the time of each layer, as `trtserve profile` does.

    Preprocessing, tokenizing and postprocessing have their own rows, which `mean_ms` does not include.
    For a served ensemble, each layer has its `step`. A server with `sample_layers` reports its real traffic, unless
    `shapes`, `input` or `runs` is given.

    Args:
        engine: An Engine, the path of an engine or a model, or "grpc://host:port/model".
        shapes: The shapes of the generated inputs.
        input: One real request to use instead: a path, or a dict of arrays.
        preprocess: The preprocessing for image files in `input`, if not the engine's own.
        tokenizer, max_tokens: As in BuilderConfig, for a model file. `input` may then be a text file.
        runs: The runs to average. The default is as many as fit in a second, up to 100.
        live: Sample a server's real traffic for this many seconds.
        html: Write an interactive report to this file.
        against: A second engine to show beside the first in the HTML report. Its result is the first's `against`.
        inputs, outputs, weights: How to import a model file, as in `Network.load`. `allow_host_code` applies too.
        device, plugins, allow_host_code, cuda_graphs: How to load a path, as in `Engine.load`.
        progress: Called as `progress(step, done, total)` while a model file is built.

    Example:
        result = trtserve.profile("int8.engine", input={"input": x}, runs=3, against="model.engine", html="layers.html")
        print(result.mean_ms, max(result.layers, key=lambda layer: layer.ms).name)
    """
    engines = [engine] if against is None else [engine, against]
    options = load_options_for(engines, device, plugins, allow_host_code, cuda_graphs)
    engines = with_import_options(engines, ImportOptions.of(allow_host_code, inputs, outputs, weights))
    require("max_tokens", max_tokens, "tokenizer", tokenizer)
    config = BuilderConfig(shapes=optional_shapes("shapes", shapes), tokenizer=tokenizer, max_tokens=max_tokens)
    files = path_if_any(input)
    if files is None and not isinstance(input, Mapping | None):
        raise InputError(f"{option('input')} is of type {type(input).__name__}, expected a path or a dict of arrays")
    check_number("runs", runs, 1, MAX_PROFILE_RUNS, whole=True)
    check_number("live", live, 0, 86400)
    require("preprocess", preprocess, "input", files)
    require("against", against, "html", html)
    exclude("shapes", shapes, input=input)
    if (page := optional_path("html", html)) is not None:
        check_destination(page, *map(file_behind, engines), files, tokenizer, *options.plugins)
    if against is not None:
        check_exists(against)

    def measure(given: Engine | StrPath) -> tuple[ProfileResult, EngineFile | None]:
        log = BuildLog(progress)
        with collecting_warnings(log), open_model(given, config, options, preprocess, log) as model:
            sampled = _sampled_profile(model, live, has_run_options=(shapes, input, runs) != (None, None, None))
            if sampled is not None or input is None:
                measured = sampled or model.profile(None, shapes=shapes, runs=runs and int(runs))
            else:
                measured = profile_data(model, input, runs and int(runs), log, is_overridden=preprocess is not None)
        is_generated = input is None and not measured.sampled
        note_processing(model.info, measured, log, is_generated=is_generated)
        result = ProfileResult(
            **vars(replace(measured, machine=_machine(given, measured))),
            name=name_of(given),
            date=now(),
            input_origin=_input_origin(input, measured),
            generated_inputs=is_generated,
            notes=tuple(log.notes),
            warnings=tuple(log.warnings),
        )
        return result, model.file

    profiled, page_log = [measure(each) for each in engines], BuildLog(progress)
    if page is not None:
        from trtserve.commands import model_report

        model_report.write_profile_page(page, profiled, input, page_log)
    first, *others = (result for result, _ in profiled)
    return replace(first, notes=(*first.notes, *page_log.notes), against=next(iter(others), None))


def _machine(given: Engine | StrPath, measured: Profile) -> str:
    if not is_address(given):
        return measured.machine
    return ": ".join(filter(None, (f"the server at {str(given).split('/')[2]}", measured.machine)))


def _input_origin(data: StrPath | Mapping[str, Any] | None, measured: Profile) -> str:
    if data is None:
        return "the last sample of real traffic" if measured.sampled else "generated"
    return "from memory" if isinstance(data, Mapping) else f"from {Path(data).name or data}"


def _sampled_profile(model: ModelHandle, seconds: float | None, *, has_run_options: bool) -> Profile | None:
    """Return the layer times of a server's real traffic, or None if new runs must be measured."""
    if model.sampled_profile is None or has_run_options:
        if seconds is not None:
            remedy = "give grpc://host:port/model, and no inputs or runs"
            if model.info.backend in SERVED_PIPELINES:
                remedy = "only an engine can be sampled, such as one that is a step of an ensemble"
            raise InputError(f"{option('live')} reads a server's own traffic: {remedy}")
        return None
    sampled = model.sampled_profile(seconds=seconds or 0)
    if seconds is not None and not sampled.runs:
        raise InputError(f"no run was sampled in {seconds:g} s: send the model requests meanwhile, or wait for longer")
    return sampled if sampled.runs else None
