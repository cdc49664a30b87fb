"""The Builder, and the steps that turn a Network into an Engine."""

import hashlib
import logging
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtserve.backends.base import Backend, CompileJob, LoadOptions
from trtserve.backends.selection import CPU, choose_backend
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.config import (
    GPU_OPTIONS,
    PRECISION_OPTIONS,
    BuilderConfig,
    check_dla_options,
    given_options,
    needs_precision_plan,
    storable_options,
    uses_dla,
    with_dla_precision,
)
from trtserve.core.errors import DeviceLostError, ModelError, TrtserveError, UnsupportedModelError
from trtserve.core.files import StrPath
from trtserve.core.import_options import ImportOptions, source_file
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.schemes import FP16, QUANTIZED
from trtserve.core.tensors import Arrays
from trtserve.core.text import listed
from trtserve.data.dataset import Dataset
from trtserve.enginefile import container
from trtserve.enginefile.container import EngineFile
from trtserve.graph.cost.macs import with_macs
from trtserve.graph.importers import onnx_importer
from trtserve.graph.network import Network
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.weights import WeightFile, serialize, weight_bytes
from trtserve.precision.accuracy.device_check import check_on_data, check_on_generated
from trtserve.precision.accuracy.profile_check import each_profile, in_turns
from trtserve.precision.lowering.lower import cpu_notes, lower, lower_unplanned, planned_weight_bytes, probe_lowering
from trtserve.precision.lowering.weakly_typed import hinted_precisions
from trtserve.precision.planned_macs import with_planned_macs
from trtserve.precision.planner import budget_of, checked_detector
from trtserve.precision.probe import TensorProbe
from trtserve.precision.ranges_check import check_for_dla, with_ranges_measured
from trtserve.precision.store import LOWERED_WEIGHTS, plan_files, plan_tensors
from trtserve.prepared_model import PreparedModel
from trtserve.preprocess_setup.padding_check import Run, probe_runner, with_engine_checked
from trtserve.processing.preprocessors.image_transform import needs_format_2
from trtserve.runtime.engine import Engine
from trtserve.runtime.loaded import LoadedEngine
from trtserve.runtime.side_by_side import compute_times, with_times
from trtserve.stored_model import stored_network, with_stored_options

log = logging.getLogger("trtserve")


class Builder:
    """Builds an Engine from a Network, or rebuilds an engine file for this machine.

    It calls `progress(step, done, total)` during long steps. `total` is 0 if it is unknown.

    Example:
        network = trtserve.Network.load("model.onnx")
        engine = trtserve.Builder().build(network, trtserve.BuilderConfig(max_batch=8))
        engine.save("built.engine")
    """

    def __init__(self, *, progress: Progress | None = None) -> None:
        self._progress = progress

    def build(self, network: Network, config: BuilderConfig | None = None) -> Engine:
        """Build and load an engine.

        `engine.info.notes` lists the build's decisions. `engine.info.warnings` also go to the logger "trtserve".
        """
        config = config or BuilderConfig()
        return _public_engine(build_engine(network, config, LoadOptions(), self._progress, for_report=True))

    def rebuild(
        self,
        path: StrPath,
        config: BuilderConfig | None = None,
        *,
        source: StrPath | None = None,
        allow_host_code: bool = False,
    ) -> Engine:
        """Build an engine file again, from the model stored in it or from the model file `source`.

        The engine keeps its shapes, preprocessing, class names and precision plan, unless `config` sets others.
        `allow_host_code` is for a `source` that can run code, as in `Network.load`.
        """
        config = config or BuilderConfig()
        source = source_file(source, ImportOptions(allow_host_code, progress=self._progress))
        return _public_engine(rebuild_engine(Path(path), config, source, self._progress, for_report=True))


def build_engine(
    network: Network,
    config: BuilderConfig,
    options: LoadOptions,
    progress: Progress | None = None,
    *,
    plan_from: EngineFile | None = None,
    lazy: bool = False,
    for_report: bool = False,
) -> LoadedEngine:
    """Choose a backend, build the engine file, load it and, on TensorRT, verify its outputs.

    `plan_from` is an engine whose precision plan is reused. `lazy` defers the loading of a CPU engine.
    `for_report` adds the figures that only `trtserve build` prints, and that would slow a server's start: the MACs of
    a model with no precision plan, and a quantized TensorRT engine's time beside an FP16 one, from a second build.
    """
    check_dla_options(config)
    backend, why_chosen = choose_backend(config)
    try:
        build_log = BuildLog(progress, [why_chosen] if why_chosen else [])
        file, model = _build_file(network, config, backend, plan_from, build_log)
    except UnsupportedModelError as blocked:  # The backend "auto" falls back to the CPU, with a warning.
        if config.backend != "auto" or given_options(config, *GPU_OPTIONS):
            raise
        why = str(blocked).replace(":\n  - ", ": ").replace("\n  - ", "; ")
        warning = f"the CPU backend was chosen, because {why}. {option('backend', backend.name)} makes this an error"
        backend, build_log = CPU, BuildLog(progress, warnings=[warning])
        try:
            file, model = _build_file(network, config, backend, plan_from, build_log)
        except ModelError:
            raise blocked from None
    if for_report and model.planned is None:
        file = replace(file, info=with_macs(file.info, model.graph, {}))
    options = replace(
        options,
        devices=options.devices or (() if config.device is None else (config.device,)),
        allow_host_code=bool(config.version_compatible),  # The host code comes from this machine's TensorRT.
    )
    can_run = backend.probe().usable and not (lazy and backend is CPU and file.info.text is None)
    try:
        engine = LoadedEngine(file, options, network.name, lazy=not can_run)
    except ModelError as error:
        if not model.graph.notes:
            raise
        raise ModelError(f"{error}. During the build:{listed(model.graph.notes)}") from None
    if engine.info.text is not None and not engine.info.timing_only:
        engine = _with_padding_checked(engine, model, can_run and (backend is CPU or config.verify))
    if not (can_run and backend is not CPU and config.verify):
        return engine
    if not engine.info.timing_only:
        engine = _verify(engine, model, config, BuildLog(progress))
    if for_report and model.planned is not None and not model.planned.plan.prequantized:
        engine = engine.with_info(_timed_beside_fp16(engine, network, config, backend, progress))
    return engine


def rebuild_engine(
    path: Path,
    config: BuilderConfig,
    source: StrPath | None,
    progress: Progress | None,
    options: LoadOptions | None = None,
    *,
    for_report: bool = False,
) -> LoadedEngine:
    stored = container.read(path)
    network, config = stored_network(stored, str(path), source), with_stored_options(config, stored)
    plan_from = stored if stored.plan and not needs_precision_plan(config) else None
    options = options or LoadOptions()
    engine = build_engine(network, config, options, progress, plan_from=plan_from, for_report=for_report)
    if stored.plan and plan_from is None:
        note = f"the precision options made a new precision plan, in place of the engine's {stored.info.precision} one"
        return engine.with_info(replace(engine.info, notes=(*engine.info.notes, note)))
    return engine


def _build_file(
    network: Network, config: BuilderConfig, backend: Backend, plan_from: EngineFile | None, build_log: BuildLog
) -> tuple[EngineFile, PreparedModel]:
    """Prepare the graph, plan its precision if it is not all FP32, lower it for the backend, and compile it."""
    started = time.perf_counter()
    if uses_dla(config) and plan_from is None and not config.fp16:
        config = with_dla_precision(config)
        build_log.note(f"a DLA has no FP32, so {option('fp16', True)} is implied")
    model, lowering = PreparedModel.of(network, config, backend), backend.lowering(config)
    model = replace(model, info=replace(model.info, built_for=backend.environment(config.device)))
    for note in model.info.notes:
        build_log.note(note)

    graph, needs_plan = lower_unplanned(model.graph, lowering), plan_from is not None or needs_precision_plan(config)
    if backend is CPU or needs_plan:  # Fail before a slow calibration. TensorRT's compiler makes these checks itself.
        backend.check(CompileJob(graph, config, model.info, build_log))
    if config.eval is not None and not needs_precision_plan(config):  # A new plan makes this check itself.
        checked_detector(model.graph, model.info, [Dataset(config.eval, model.info, build_log)], build_log)
    if needs_plan:
        model = _plan_precision(model, config, backend, plan_from, build_log)
    if model.planned is not None:
        graph = lower(model.planned.graph, model.planned.plan, lowering)
        on_cpu = cpu_notes(model.planned.graph, model.planned.plan) if backend is CPU else []
        for note in (*model.planned.plan.notes, *on_cpu):
            build_log.note(note)

    source_weights, graph_weights, plan = _pack_weights(model, graph, backend)
    info = model.info
    if graph.hints is not None:
        info = replace(info, precisions=hinted_precisions(graph, graph.hints, info.precisions))
    payload, info = backend.compile(CompileJob(graph, config, info, build_log), graph_weights)
    source = _source_files(model.source, source_weights)
    stored_sha256 = hashlib.sha256("".join(blob.sha256 for blob in source.values()).encode()).hexdigest()
    info = replace(
        info,
        source_sha256=info.source_sha256 or stored_sha256,
        weight_bytes=_weight_bytes(model, graph, backend),
        build_ms=(time.perf_counter() - started) * 1000,
        notes=tuple(build_log.notes),
        warnings=(*info.warnings, *build_log.warnings),
    )
    if plan_from is not None and plan_from.info.macs_by_precision and _computes_alike(info, plan_from.info):
        info = replace(info, macs_by_precision=plan_from.info.macs_by_precision)  # They may be for the data's shapes.
    elif model.planned is not None:
        info = with_planned_macs(info, model.planned, graph.hints)
    options = _recorded_options(config, plan_from)
    version = 2 if info.postprocess or (info.preprocess and needs_format_2(info.preprocess)) else 1
    version = max(version, model.planned.plan.format_version if model.planned else 1, 3 if info.text else 1)
    return EngineFile(info, options, payload, source if config.keep_source else {}, plan, version), model


def _computes_alike(info: EngineInfo, other: EngineInfo) -> bool:
    return (info.precisions, info.shape_ranges) == (other.precisions, other.shape_ranges)


def _plan_precision(
    model: PreparedModel, config: BuilderConfig, backend: Backend, plan_from: EngineFile | None, build_log: BuildLog
) -> PreparedModel:
    lowering = "cpu" if backend is CPU else "tensorrt"
    if plan_from is None:
        model = model.with_new_plan(config, BuildLog(build_log.progress), backend.weight_limit(), lowering=lowering)
        assert model.planned is not None
        return replace(model, info=with_ranges_measured(model.info, model.graph, model.planned, build_log))
    model = model.with_stored_plan(plan_from, config)
    model.check_accuracy(lowering)
    model = replace(model, info=replace(model.info, ranges_evidence=plan_from.info.ranges_evidence))
    if backend.lowering(config) == "tensorrt-ranges":
        check_for_dla(model.info, plan_from.options)
    if backend is not CPU and model.planned is not None and model.planned.plan.has_only_seven_bits:
        build_log.note(
            "an older trtserve rounded these weights to 7 bits, for a CPU without VNNI: "
            f"for all 8, give {option('int8', True)} and {option('calib', 'DATA')} again"
        )
    if backend is not CPU and model.info.evidence:
        build_log.note("the error was measured for an earlier build, not for this engine: run `trtserve validate`")
    return model


def _pack_weights(model: PreparedModel, graph: PreparedGraph, backend: Backend) -> tuple[WeightFile, WeightFile, Files]:
    """Return the weight files of the source model and of the lowered graph, and the files of the precision plan."""
    lowered = [graph.model] if backend is CPU else []  # A TensorRT plan contains its own weights.
    if model.planned is None:
        shared = WeightFile.of(model.source, *lowered)
        return shared, shared, {}
    # Two files, so that loading the engine reads only the weights that it runs.
    graph_weights = WeightFile.of(*lowered, others=plan_tensors(model.planned.plan), name=LOWERED_WEIGHTS)
    return WeightFile.of(model.source), graph_weights, plan_files(model.planned.plan, graph_weights)


def _recorded_options(config: BuilderConfig, plan_from: EngineFile | None) -> dict[str, Any]:
    options = storable_options(config)
    if plan_from is not None:  # A reused plan keeps the options that made it.
        options |= {name: value for name, value in plan_from.options.items() if name in PRECISION_OPTIONS}
        options["fp16"] = options["fp16"] or uses_dla(config)
    return options


def _with_padding_checked(engine: LoadedEngine, model: PreparedModel, can_run: bool) -> LoadedEngine:
    """An engine that cannot run here is checked by the CPU's simulation of it."""
    if can_run:
        run: Run = engine.create_context().execute
    elif model.planned is not None:
        run = probe_runner(partial(probe_lowering, model.planned.graph, model.planned.plan, "tensorrt"), engine.info)
    else:
        run = probe_runner(partial(TensorProbe, model.graph.model), engine.info)
    assert engine.tokenizer is not None
    return engine.with_info(with_engine_checked(engine.info, run, engine.tokenizer))


def _verify(engine: LoadedEngine, model: PreparedModel, config: BuilderConfig, build_log: BuildLog) -> LoadedEngine:
    def run(inputs: Arrays) -> Arrays:
        return context().execute(engine.validator.checked(inputs))  # The checks postprocess both sides themselves.

    context, info, planned = cache(engine.create_context), engine.info, model.planned
    if planned is not None and planned.evaluation is not None:
        evidence = check_on_data(in_turns(run, info), model.graph, planned, budget_of(config), build_log)
        info = replace(info, device_evidence=evidence)
    else:
        for described in each_profile(info):
            check_on_generated(run, model.graph, planned, described, build_log)
    info = replace(info, notes=(*info.notes, *build_log.notes), warnings=(*info.warnings, *build_log.warnings))
    return engine.with_info(info)


def _timed_beside_fp16(
    engine: LoadedEngine, network: Network, config: BuilderConfig, backend: Backend, progress: Progress | None
) -> EngineInfo:
    """Return the engine's description with both times. A failure to get them does not fail the build."""

    def report(step: str, done: int, total: int) -> None:
        BuildLog(progress).report(f"FP16, to compare the speed: {step}", done, total)

    info, defaults = engine.info, BuilderConfig()
    own = "+".join(each for each in info.precision.split("+") if each in QUANTIZED)
    if not own:
        return info
    plain = {name: getattr(defaults, name) for name in (*PRECISION_OPTIONS, "calib", "eval", "calib_cache")}
    config = replace(replace(config, **plain), fp16=True, keep_source=False, verify=False)
    try:
        file, _ = _build_file(network, config, backend, None, BuildLog(report))
        times = compute_times({own: engine, FP16: LoadedEngine(file, engine.options, "the FP16 engine")})
    except DeviceLostError:
        raise
    except TrtserveError as error:
        return replace(info, notes=(*info.notes, f"the engine was not timed beside an FP16 one: {error}"))
    return with_times(info, times)


def _weight_bytes(model: PreparedModel, graph: PreparedGraph, backend: Backend) -> int:
    if backend is not CPU and model.planned is not None:
        return planned_weight_bytes(model.planned.graph, model.planned.plan)
    return weight_bytes(graph.model if backend is CPU else model.graph.model)


def _public_engine(engine: LoadedEngine) -> Engine:
    for warning in engine.info.warnings:
        log.warning("%s", warning)
    return Engine(engine)


def _source_files(source: ir.Model, weight_file: WeightFile) -> Files:
    graph = serialize(source, weight_file).SerializeToString()
    return {onnx_importer.SOURCE_FILE: MemoryBlob(graph), weight_file.name: weight_file.blob}
