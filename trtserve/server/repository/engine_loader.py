"""Load an engine, a bare plan or an ONNX file as an `EngineModel`."""

import logging
from dataclasses import replace
from pathlib import Path

from trtserve.backends import nvidia
from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import working_gpu_backend
from trtserve.core.errors import MismatchError, ModelError
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import is_engine_file
from trtserve.processing.pipeline import preprocessor_for
from trtserve.processing.postprocessors.class_names import named_outputs
from trtserve.runtime.loaded import LoadedEngine
from trtserve.server.metrics.statistics import Statistics
from trtserve.server.models.base import ServerContext
from trtserve.server.models.engine_model import EngineModel
from trtserve.server.models.signature import ModelSettings, ModelSignature
from trtserve.server.options import ServerOptions
from trtserve.server.repository.build_worker import BuildWorker
from trtserve.server.repository.building import built
from trtserve.server.repository.config import ignored_fields
from trtserve.server.repository.placement import Placement, place
from trtserve.server.repository.rebuilding import rebuilt
from trtserve.server.repository.scheduling import scheduling_of
from trtserve.server.repository.signature_check import signature_of
from trtserve.server.repository.version import LogLine, Version
from trtserve.server.repository.warmup import warm_up


def load_engine_model(
    version: Version, statistics: Statistics, server_context: ServerContext, build_worker: BuildWorker | None
) -> tuple[EngineModel, list[LogLine]]:
    options = server_context.options
    if version.engine is not None:
        options = _with_engine_options(options, version.engine.options)
    placement = place(version.config, options)
    version.check_unchanged()
    engine, cached = _open(version, placement, options, build_worker)
    version.check_unchanged()
    signature = _signature(version, engine, placement, options)
    settings = _settings(version, engine, signature, placement, options)
    contexts = [engine.create_context() for _ in range(settings.contexts)]
    warm_up(contexts, signature, version.config, version.warmup_files)
    remarks = _remarks(version, engine, placement, settings)
    remarks += [(logging.WARNING, each) for each in _max_batch_warnings(settings, options.max_batch)]
    remarks += [(logging.INFO, f"it was built before, and is loaded from {cached}")] if cached else []
    return EngineModel(version.name, version.number, contexts, signature, settings, statistics, server_context), remarks


def _with_engine_options(options: ServerOptions, own: LoadOptions) -> ServerOptions:
    """An Engine keeps the options that it was loaded with, where the server gives none."""
    return replace(
        options,
        threads=options.threads or own.threads,
        devices=options.devices or own.devices,
        plugins=options.plugins or own.plugins,
        allow_host_code=options.allow_host_code or own.allow_host_code,
        cuda_graphs=options.cuda_graphs and own.cuda_graphs,
    )


def _open(
    version: Version, placement: Placement, options: ServerOptions, build_worker: BuildWorker | None
) -> tuple[LoadedEngine, Path | None]:
    load = LoadOptions(
        placement.threads,
        placement.cpu_contexts,
        placement.devices,
        options.plugins,
        options.allow_host_code,
        options.cuda_graphs,
    )
    if version.engine is not None:
        return LoadedEngine(version.engine.file, load, str(version.file)), None
    if not is_engine_file(version.file):
        return built(version, placement, options, load, build_worker)
    try:
        return LoadedEngine(read_any(version.file), load, str(version.file)), None
    except MismatchError as mismatch:
        return rebuilt(version.file, load, mismatch, is_wanted=options.rebuild), None


def _signature(version: Version, engine: LoadedEngine, placement: Placement, options: ServerOptions) -> ModelSignature:
    config, on_gpu = version.config, engine.info.backend != "cpu"
    if placement.needs_gpu not in (None, on_gpu):
        raise ModelError(
            f"config.pbtxt asks for {'KIND_CPU' if on_gpu else 'KIND_GPU'}, but {version.file} is for the "
            f"{engine.info.backend} backend: change the kind, or build the engine with another --backend"
        )
    is_vouched_for = options.rows_are_independent or config.HasField("dynamic_batching")
    signature = signature_of(
        replace(engine.info, outputs=engine.postprocessor.outputs),
        config,
        rows_are_independent=is_vouched_for,
        max_rows=options.max_batch,
        in_repository=version.in_repository,
    )
    return replace(signature, preprocessor=preprocessor_for(engine.info, options.max_pixels))


def _settings(
    version: Version, engine: LoadedEngine, signature: ModelSignature, placement: Placement, options: ServerOptions
) -> ModelSettings:
    config, on_gpu, names = version.config, engine.info.backend != "cpu", engine.info.class_names
    batching = signature.batching
    reason = (
        batching.reason
        if not batching.mergeable
        else None
        if options.batching
        else "the server was started with --no-batching"
    )
    return ModelSettings(
        backend=engine.info.backend,
        precision=engine.info.precision,
        scheduling=scheduling_of(config, options, max_batch=signature.max_batch, merges=reason is None),
        unbatched_because=reason,
        contexts=placement.gpu_contexts if on_gpu else placement.cpu_contexts,
        devices=(placement.devices or (0,)) if on_gpu else (),
        config=config,
        labels=dict.fromkeys(named_outputs(engine.info.outputs, names), names) | version.labels,
        ignored=(*ignored_fields(config), *placement.ignored),
    )


def _remarks(version: Version, engine: LoadedEngine, placement: Placement, settings: ModelSettings) -> list[LogLine]:
    info = engine.info
    notes = [f"{info.backend} backend, {info.precision}, {settings.contexts} contexts; {settings.batching_summary}"]
    if info.preprocess is not None:
        notes.append(f"input {info.inputs[0].name!r} also takes JPEG and PNG files, as BYTES")
    warnings = list(info.warnings)
    if settings.ignored:
        warnings.append(f"these parts of its config.pbtxt have no effect: {'; '.join(settings.ignored)}")
    if settings.config.HasField("dynamic_batching") and settings.unbatched_because:
        warnings.append(f"its config.pbtxt has dynamic_batching, but {settings.batching_summary}")
    if (
        info.backend == "cpu"
        and version.engine is None
        and is_engine_file(version.file)
        and placement.needs_gpu is None
    ):
        backend, found = working_gpu_backend()
        if backend is not None:
            warnings.append(
                f"it runs on the CPU, though this machine has {found}. {engine.how_to_rebuild(backend.name)}"
            )
        elif nvidia.find_gpus().names or placement.devices:
            warnings.append(f"it runs on the CPU, and uses no GPU: {found}")
    return [*((logging.INFO, each) for each in (*notes, *info.notes)), *((logging.WARNING, each) for each in warnings)]


def _max_batch_warnings(settings: ModelSettings, max_batch: int | None) -> list[str]:
    if max_batch is None or settings.scheduling.max_rows >= max_batch:
        return []
    if settings.unbatched_because is not None:
        return [f"--max-batch {max_batch} is not reached, because {settings.batching_summary}"]
    is_configured = settings.config.max_batch_size
    remedy = "raise max_batch_size in its config.pbtxt" if is_configured else f"build it with --max-batch {max_batch}"
    return [f"--max-batch {max_batch} is not reached, because it takes {settings.scheduling.max_rows} rows: {remedy}"]
