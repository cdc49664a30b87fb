"""`trtserve build`: build an engine file, without overwriting any file that the build reads."""

from pathlib import Path

from trtserve.builder import Builder
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.progress import Progress
from trtserve.data.destination import check_build_destinations
from trtserve.enginefile.container import is_engine_file
from trtserve.exporters.exportable import check_source
from trtserve.graph.network import Network


def build_file(model: Path, output: Path, config: BuilderConfig, source: Path | None, progress: Progress) -> None:
    """Build a model file, or rebuild an engine file, and save the engine."""
    if output.suffix.lower() == ".onnx":
        raise InputError(f"{output} is the name of a model, which the engine would replace: use the suffix .engine")
    is_rebuild = is_engine_file(model)  # An engine may be rebuilt in place.
    check_build_destinations(config, source, None if is_rebuild else model, output)
    check_source(model, source)
    builder = Builder(progress=progress)
    engine = builder.rebuild(model, config, source=source) if is_rebuild else builder.build(Network.load(model), config)
    engine.save(output)
