"""One call of `trtserve exec`, from its flags to its last line."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from trtserve.backends.base import Backend, LoadOptions
from trtserve.backends.selection import availability, choose_backend
from trtserve.backends.tensorrt.payload import PLAN, read_metadata
from trtserve.bench.drivers import LocalDriver
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError, NoInt8Error, TrtserveError, UnavailableError
from trtserve.core.files import atomic_write
from trtserve.core.gpu_options import parse_devices, plugin_paths
from trtserve.core.tensors import Arrays
from trtserve.core.timing import OPTIMIZED_AWAY
from trtserve.data.destination import check_destination
from trtserve.enginefile.bare import read_any
from trtserve.exporters.bare_plan import plan_differences
from trtserve.runtime.loaded import MAX_PROFILE_RUNS, LoadedEngine
from trtserve.trtexec import dumps
from trtserve.trtexec.feeding import inputs_for
from trtserve.trtexec.flags import BUILD_SWITCHES, BUILD_VALUES, RUN_SWITCHES, RUN_VALUES, Flags, help_lines
from trtserve.trtexec.log import Log
from trtserve.trtexec.names import pairs
from trtserve.trtexec.respelling import respelled
from trtserve.trtexec.timing import Method

_WRITTEN = ("saveEngine", "exportTimes", "exportProfile", "exportOutput", "exportLayerInfo")
_VERBOSITIES = ("layer_names_only", "detailed", "none", "default", "verbose")  # The last two are older.


def execute(words: Sequence[str]) -> bool:
    """Whether it passed."""
    log, flags = Log(words), None
    try:
        flags = Flags(words)
        if "help" in flags or not words:
            print(*help_lines(), sep="\n\n")
            return True
        with log.listening(verbose="verbose" in flags):
            _execute(flags, log)
    except TrtserveError as error:
        log.error(str(error) if flags is None else respelled(str(error)))  # A faulty flag is shown as it was typed.
        log.status("FAILED")
        return False
    log.status("PASSED")
    return True


def _execute(flags: Flags, log: Log) -> None:
    method, is_detailed = Method(flags), flags.choice("profilingVerbosity", *_VERBOSITIES) in ("detailed", "verbose")
    _check_files(flags)
    options = LoadOptions(
        devices=parse_devices(flags.whole("device", 0, 1023)),
        plugins=plugin_paths(flags.every("plugins")),
        allow_host_code="versionCompatible" in flags,
        cuda_graphs="useCudaGraph" in flags,
    )
    engine = _build(flags, options, log) if "onnx" in flags else _load(flags, options, log)
    log.info(*map(respelled, engine.info.notes), f"Precision: {engine.info.precision}")
    log.warn(*map(respelled, engine.info.warnings))
    if "saveEngine" in flags:
        _save(engine, Path(flags.text("saveEngine")), log)
    driver, wants_layers = LocalDriver(engine), "dumpLayerInfo" in flags or "exportLayerInfo" in flags
    if "skipInference" in flags:
        idle = () if "onnx" in flags or wants_layers else ("shapes", "batch")
        log.warn(*flags.without_effect((*RUN_VALUES, *RUN_SWITCHES, *idle), "nothing runs with --skipInference"))
    if (wants_layers or "skipInference" not in flags) and not (state := availability(engine.info.backend)).usable:
        remedy = "give --skipInference" + (", and neither --dumpLayerInfo nor --exportLayerInfo" * wants_layers)
        raise UnavailableError(f"the engine cannot run here ({state.detail}): to only build it, {remedy}")
    inputs = cache(lambda: inputs_for(engine.info, driver.run, flags, log))
    if wants_layers:
        _report_layers(driver, inputs, flags, log, is_detailed=is_detailed)
    if "skipInference" not in flags:
        if engine.info.backend == "cpu":
            log.warn(*flags.without_effect(["useCudaGraph", "noDataTransfers"], "the CPU backend has no GPU"))
        _run(driver, inputs(), method, flags, log)


def _check_files(flags: Flags) -> None:
    if ("onnx" in flags) == ("loadEngine" in flags):
        raise InputError("give either --onnx=FILE or --loadEngine=FILE")
    if cache := flags.text("timingCacheFile"):
        check_destination(Path(cache), *_files_read(flags, but="timingCacheFile"))
    writers: dict[Path, str] = {}
    for name in (name for name in _WRITTEN if name in flags):
        check_destination(target := Path(flags.text(name)), *_files_read(flags))
        if (first := writers.setdefault(target.resolve(), name)) != name:
            raise InputError(f"--{first} and --{name} would both write {target}: name two files")


def _files_read(flags: Flags, but: str = "") -> list[str]:
    named = [flags.text(name) for name in ("onnx", "loadEngine", "calib", "timingCacheFile") if name != but]
    return [*named, *flags.every("plugins"), *(file for _, file in pairs("loadInputs", flags.text("loadInputs")))]


def _start(backend: str, versions: dict[str, str], flags: Flags, log: Log) -> None:
    log.name_backend(backend, versions)
    log.status("RUNNING")
    log.info(f"Backend: {backend} ({availability(backend).detail})")
    log.warn(*flags.warnings)


def _backend(flags: Flags) -> tuple[Backend, str | None]:
    """It is settled first, so that a model which TensorRT refuses is never built for the CPU in its place."""
    device, core = (flags.whole(name, 0, 1023) for name in ("device", "useDLACore"))
    plugins = flags.every("plugins")
    return choose_backend(
        BuilderConfig(backend=flags.text("backend", "auto"), device=device, dla_core=core, plugins=plugins)
    )


def _build(flags: Flags, options: LoadOptions, log: Log) -> LoadedEngine:
    from trtserve.builder import build_engine
    from trtserve.graph.network import Network
    from trtserve.report.progress import showing_progress
    from trtserve.trtexec.building import configure

    backend, why = _backend(flags)
    _start(backend.name, backend.environment(flags.whole("device", 0, 1023)), flags, log)
    log.warn(*([why] if why and backend.name == "cpu" else []))
    network = Network.load(flags.text("onnx"))
    config = configure(network, flags, backend, log)
    with showing_progress() as progress:
        try:
            engine = build_engine(network, config, options, progress)
        except NoInt8Error:
            if not config.int8:
                raise
            # trtexec's flags only allow a precision.
            log.warn(
                "INT8 is left out: no node of this model can be INT8, which takes a product with constant FP32 weights"
            )
            config = replace(config, int8=False, timing_only=False, calib_cache=None)
            engine = build_engine(network, config, options, progress)
    log.info(f"Engine built in {engine.info.build_ms / 1000:g} sec.")
    return engine


def _load(flags: Flags, options: LoadOptions, log: Log) -> LoadedEngine:
    started, path = time.perf_counter(), Path(flags.text("loadEngine"))
    file = read_any(path)
    backend, core = file.info.backend, flags.whole("useDLACore", 0, 1023)
    if flags.text("backend", "auto") not in ("auto", backend):
        raise InputError(f"{path} is for the {backend} backend: leave --backend out, or build it again")
    if core is not None:
        _backend(flags)
        if not file.info.bare_plan and file.info.dla_core is None:
            raise InputError(f"{path} was not built for a DLA: leave --useDLACore out, or build it again with that")
        file = replace(file, info=replace(file.info, dla_core=core))
    engine = LoadedEngine(file, options, str(path))
    _start(backend, engine.info.built_for, flags, log)
    log.warn(*flags.without_effect((*BUILD_VALUES, *BUILD_SWITCHES), "the engine is already built"))
    log.info(f"Engine deserialized in {time.perf_counter() - started:g} sec.")
    return engine


def _save(engine: LoadedEngine, path: Path, log: Log) -> None:
    payload = engine.file.payload
    if PLAN not in payload:
        engine.save(path)
        log.warn(f"{path} is an engine of trtserve's CPU backend, and no TensorRT plan: only trtserve can load it")
        return
    with atomic_write(path) as file:
        file.write(payload[PLAN].read())
    log.warn(*plan_differences(read_metadata(payload, str(path))))


def _report_layers(
    driver: LocalDriver, inputs: Callable[[], Arrays], flags: Flags, log: Log, *, is_detailed: bool
) -> None:
    info, inspected = driver.engine.info, driver.engine.executable().describe_layers()
    if inspected is None:  # The CPU backend learns its layers from a run.
        layers = driver.contexts(1)[0].trace(inputs()).layers
        described = [{"Name": each.name, "Nodes": each.nodes} for each in layers if each.name != OPTIMIZED_AWAY]
        inspected = json.dumps({"Layers": described, "Bindings": [each.name for each in (*info.inputs, *info.outputs)]})
    document = dumps.layer_document(inspected, is_detailed=is_detailed)
    if "dumpLayerInfo" in flags:
        lines = (each if isinstance(each, str) else json.dumps(each) for each in json.loads(document)["Layers"])
        log.info("Layer Information:", "Layers:", *lines)
    if "exportLayerInfo" in flags:
        with atomic_write(Path(flags.text("exportLayerInfo"))) as file:
            file.write(document.encode(errors="replace"))


def _run(driver: LocalDriver, inputs: Arrays, method: Method, flags: Flags, log: Log) -> None:
    outputs = driver.run(inputs)
    log.info("Starting inference")
    times = method.measure(driver, inputs)
    method.report(times, log)
    if "exportTimes" in flags:
        dumps.write_array(flags.text("exportTimes"), times.rows())
    if "dumpOutput" in flags:
        log.info(*dumps.output_lines(outputs))
    if "exportOutput" in flags:
        dumps.write_array(flags.text("exportOutput"), dumps.output_entries(outputs, log))
    if "dumpRawBindingsToFile" in flags:
        dumps.write_raw("input", inputs, log)
        dumps.write_raw("output", outputs, log, _files_read(flags))
    if "dumpProfile" in flags or "exportProfile" in flags:
        runs = min(len(times.starts) // method.streams, MAX_PROFILE_RUNS)
        entries = dumps.profile_entries(driver.contexts(1)[0].runner.trace(inputs, runs))
        if "dumpProfile" in flags:
            log.info(*dumps.profile_lines(entries))
        if "exportProfile" in flags:
            dumps.write_array(flags.text("exportProfile"), entries[:-1])
