"""`trtserve validate`: open the engine file to validate."""

from pathlib import Path

from trtserve.backends.base import LoadOptions
from trtserve.enginefile import container
from trtserve.runtime.engine import Engine
from trtserve.runtime.loaded import LoadedEngine


def open_for_validation(path: Path, options: LoadOptions, lowering: str | None) -> Engine:
    """A `lowering` is simulated on the CPU, so the engine is then left unloaded and needs no GPU."""
    return Engine(LoadedEngine(container.read(path), options, str(path), lazy=lowering is not None))
