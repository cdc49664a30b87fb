"""The Builder: from a Network to an Engine."""

import hashlib
import logging
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from trtserve.backends.base import Backend, CompileJob, LoadOptions
from trtserve.backends.selection import CPU, choose
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.config import (
    GPU_OPTIONS,
    PRECISION_OPTIONS,
    BuilderConfig,
    check_dla_options,
    given_flags,
    storable_options,
    uses_dla,
    wants_plan,
    with_dla_precision,
)
from trtserve.core.errors import BlockedError, ModelError
from trtserve.core.files import StrPath
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.tensors import Arrays
from trtserve.core.text import listed
from trtserve.enginefile import container
from trtserve.enginefile.container import EngineFile
from trtserve.graph import weights
from trtserve.graph.importers import onnx_importer
from trtserve.graph.network import Network
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.accuracy.device_check import check_on_data, check_on_generated
from trtserve.precision.lowering.lower import lower, lower_unplanned, planned_weight_bytes
from trtserve.precision.lowering.qdq_check import check_qdq
from trtserve.precision.plan import FP16
from trtserve.precision.planner import Planned, budget_of
from trtserve.precision.store import LOWERED_WEIGHTS, plan_files, plan_tensors
from trtserve.prepared_model import PreparedModel, stored_network, with_stored_options
from trtserve.runtime.engine import Engine
from trtserve.runtime.loaded import LoadedEngine

log = logging.getLogger("trtserve")
_FP16_ON_CPU = "on the CPU, FP16 nodes round as a GPU would and run slower than FP32: this is for checking, not speed"


class Builder:
    """`progress(step, done, total)` is called during long steps; `total` is 0 where it is not known."""

    def __init__(self, *, progress: Progress | None = None) -> None:
        self._progress = progress

    def build(self, network: Network, config: BuilderConfig | None = None) -> Engine:
        """Build and load an engine. `engine.info.notes` lists what was decided on the way.

        Each of `engine.info.warnings` also goes to the logger "trtserve".
        """
        return _public(build_engine(network, config or BuilderConfig(), LoadOptions(), self._progress))

    def rebuild(self, path: StrPath, config: BuilderConfig | None = None, *, source: StrPath | None = None) -> Engine:
        """Build an engine file again, for this machine, from the model stored in it or else from `source`.

        The engine's shape options, recipe, class names and precision plan carry over, unless `config` has its own.
        """
        return _public(rebuild_engine(Path(path), config or BuilderConfig(), source, self._progress))


def rebuild_engine(
    path: Path,
    config: BuilderConfig,
    source: StrPath | None,
    progress: Progress | None,
    options: LoadOptions | None = None,
) -> LoadedEngine:
    stored = container.read(path)
    network, config = stored_network(stored, str(path), source), with_stored_options(config, stored)
    plan_of = None if wants_plan(config) or not stored.plan else stored
    engine = build_engine(network, config, options or LoadOptions(), progress, plan_of=plan_of)
    if stored.plan and plan_of is None:
        note = f"the precision options started a new plan, in place of the engine's {stored.info.precision} one"
        return engine.with_info(replace(engine.info, notes=(*engine.info.notes, note)))
    return engine


def build_engine(
    network: Network,
    config: BuilderConfig,
    options: LoadOptions,
    progress: Progress | None = None,
    *,
    plan_of: EngineFile | None = None,
    lazy: bool = False,
) -> LoadedEngine:
    """Where `auto` picks TensorRT and that cannot take the model, the CPU gets it, with a warning.

    A `lazy` CPU engine is not loaded. A TensorRT engine always is, where it can be, so that it is checked.
    """
    check_dla_options(config)
    backend, choice = choose(config)
    try:
        file, prepared_model = _build_file(
            network, config, backend, BuildLog(progress, [choice] if choice else []), plan_of
        )
    except BlockedError as blocked:
        if config.backend != "auto" or given_flags(config, *GPU_OPTIONS):
            raise
        why = str(blocked).replace(":\n  - ", ": ").replace("\n  - ", "; ")
        warning = f"the CPU backend was chosen, because {why}. --backend {backend.name} makes this an error"
        try:
            file, prepared_model = _build_file(
                network, config, backend := CPU, BuildLog(progress, warnings=[warning]), plan_of
            )
        except ModelError:
            raise blocked from None
    options = replace(
        options,
        devices=options.devices or (() if config.device is None else (config.device,)),
        allow_host_code=bool(config.version_compatible),  # The code is this machine's own.
    )
    can_run = backend.probe().usable and not (lazy and backend is CPU)
    try:
        engine = LoadedEngine(file, options, network.name, lazy=not can_run)
    except ModelError as error:
        if not prepared_model.prepared.notes:
            raise
        raise ModelError(f"{error}. During the build:{listed(prepared_model.prepared.notes)}") from None
    if can_run and backend is not CPU and config.verify and not engine.info.timing_only:
        return _verified(engine, prepared_model, config, BuildLog(progress))
    return engine


def _verified(
    engine: LoadedEngine, prepared_model: PreparedModel, config: BuilderConfig, build_log: BuildLog
) -> LoadedEngine:
    def run(inputs: Arrays) -> Arrays:
        return context().run(inputs)

    context, info, planned = cache(engine.create_context), engine.info, prepared_model.planned
    if planned is not None and planned.evaluation is not None:
        info = replace(
            info, device_evidence=check_on_data(run, prepared_model.prepared, planned, budget_of(config), build_log)
        )
    else:
        check_on_generated(run, prepared_model.prepared, planned, info, build_log)
    info = replace(info, notes=(*info.notes, *build_log.notes), warnings=(*info.warnings, *build_log.warnings))
    return engine.with_info(info)


def _build_file(
    network: Network, config: BuilderConfig, backend: Backend, build_log: BuildLog, plan_of: EngineFile | None
) -> tuple[EngineFile, PreparedModel]:
    started = time.perf_counter()
    if uses_dla(config) and plan_of is None and not config.fp16:
        config = with_dla_precision(config)
        build_log.note("a DLA has no FP32, so --fp16 is implied")
    prepared_model, asked, lowering = (
        PreparedModel.of(network, config, backend),
        storable_options(config),
        backend.lowering(config),
    )
    prepared_model = replace(
        prepared_model, info=replace(prepared_model.info, built_for=backend.environment(config.device))
    )
    for note in prepared_model.info.notes:
        build_log.note(note)
    graph = lower_unplanned(prepared_model.prepared, lowering)
    if backend is CPU or plan_of is not None or wants_plan(config):  # TensorRT's compiler starts with the same checks.
        backend.check(CompileJob(graph, config, prepared_model.info, build_log))
    measured_as = "cpu" if backend is CPU else "tensorrt"
    if plan_of is not None:
        prepared_model = prepared_model.with_stored_plan(plan_of, config)
        prepared_model.check_accuracy(measured_as)
        asked |= {name: value for name, value in plan_of.options.items() if name in PRECISION_OPTIONS}
        asked["fp16"] = asked["fp16"] or uses_dla(config)
        if backend is not CPU and prepared_model.info.evidence:
            build_log.note("the error was measured for an earlier build, not for this engine: run `trtserve validate`")
    elif wants_plan(config):
        prepared_model = prepared_model.with_new_plan(
            config, BuildLog(build_log.progress), backend.weight_limit(), lowering=measured_as
        )

    plan: Files = {}
    if (planned := prepared_model.planned) is None:
        source_weights = graph_weights = weights.WeightFile.of(
            prepared_model.source, *([graph.model] if backend is CPU else [])
        )
    else:
        # Apart from the source's, so that loading the engine reads only the weights that it runs.
        graph = lower(planned.graph, planned.plan, lowering)
        shared = [graph.model] if backend is CPU else []
        graph_weights = weights.WeightFile.of(*shared, others=plan_tensors(planned.plan), name=LOWERED_WEIGHTS)
        source_weights, plan = weights.WeightFile.of(prepared_model.source), plan_files(planned.plan, graph_weights)
        for note in (*planned.plan.notes, *(_cpu_notes(planned) if backend is CPU else ())):
            build_log.note(note)
    payload, info = backend.compile(CompileJob(graph, config, prepared_model.info, build_log), graph_weights)
    source = _source_files(prepared_model.source, source_weights)
    info = replace(
        info,
        source_sha256=info.source_sha256 or _digest(source),
        weight_bytes=_weight_bytes(prepared_model, graph, backend),
        build_ms=(time.perf_counter() - started) * 1000,
        notes=tuple(build_log.notes),
        warnings=(*info.warnings, *build_log.warnings),
    )
    return EngineFile(info, asked, payload, source if config.keep_source else {}, plan), prepared_model


def _weight_bytes(prepared_model: PreparedModel, graph: PreparedGraph, backend: Backend) -> int:
    if backend is CPU:
        return weights.weight_bytes(graph.model)
    if prepared_model.planned is None:
        return weights.weight_bytes(prepared_model.prepared.model)
    return planned_weight_bytes(prepared_model.planned.graph, prepared_model.planned.plan)


def _cpu_notes(planned: Planned) -> list[str]:
    notes = [_FP16_ON_CPU] if planned.plan.nodes_in(FP16) else []
    if planned.plan.prequantized and (faults := check_qdq(lower(planned.graph, planned.plan, "tensorrt").model)):
        notes.append(f"TensorRT would refuse this model, in {len(faults)} place(s): {'; '.join(faults[:5])}")
    return notes


def _public(engine: LoadedEngine) -> Engine:
    for warning in engine.info.warnings:
        log.warning("%s", warning)
    return Engine(engine)


def _source_files(source: ir.Model, weight_file: weights.WeightFile) -> Files:
    graph = weights.serialize(source, weight_file)
    return {onnx_importer.SOURCE_FILE: MemoryBlob(graph.SerializeToString()), weight_file.name: weight_file.blob}


def _digest(files: Files) -> str:
    return hashlib.sha256("".join(blob.sha256 for blob in files.values()).encode()).hexdigest()
