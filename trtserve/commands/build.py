"""`trtserve build`: build an engine file, without overwriting any file that the build reads."""

from pathlib import Path

from trtserve.builder import Builder
from trtserve.commands.keywords import path_if_any
from trtserve.commands.loading import check_source
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.gpu_options import plugin_paths
from trtserve.core.progress import Progress
from trtserve.data.destination import check_destination
from trtserve.enginefile.container import is_engine_file
from trtserve.graph.network import Network

_FILE_OPTIONS = ("class_names", "calib", "calib_cache", "eval", "timing_cache")


def build_file(model: Path, output: Path, config: BuilderConfig, source: Path | None, progress: Progress) -> None:
    """Build a model file, or rebuild an engine file, and save the engine."""
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{output} is the name of a model, which the engine would replace: use the suffix .engine")
    files, others = {name: path_if_any(getattr(config, name)) for name in _FILE_OPTIONS}, plugin_paths(config.plugins)
    is_rebuild = is_engine_file(model)  # An engine may be rebuilt in place.
    check_destination(output, None if is_rebuild else model, source, *files.values(), *others)
    # The caches are written too, except that a calibration cache is only read if there is no calibration data.
    for name in ("timing_cache",) if config.calib is None else ("timing_cache", "calib_cache"):
        if (cache := files[name]) is not None:
            check_destination(cache, source, *(files | {name: None}).values(), *others)
    check_source(model, source)
    builder = Builder(progress=progress)
    engine = builder.rebuild(model, config, source=source) if is_rebuild else builder.build(Network.load(model), config)
    engine.save(output)
