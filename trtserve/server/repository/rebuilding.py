"""Serve an engine that an upgrade left behind. The new one is kept in the cache, and the user's file is not touched."""

import hashlib
import logging
from pathlib import Path

from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import working_gpu_backend
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import EngineError, InputError, MismatchError, ModelError, UnavailableError
from trtserve.core.machine import cache_folder
from trtserve.core.version import VERSION
from trtserve.enginefile import container
from trtserve.enginefile.bare import read_any
from trtserve.runtime.loaded import LoadedEngine

log = logging.getLogger("trtserve")


def rebuilt(path: Path, options: LoadOptions, mismatch: MismatchError, *, is_wanted: bool) -> LoadedEngine:
    """Never for the CPU: a server whose driver broke must not quietly become a hundred times slower."""
    stored, (backend, _) = read_any(path), working_gpu_backend()
    if backend is None or not stored.source:
        raise mismatch
    if not is_wanted:
        raise MismatchError(f"{mismatch}. Or serve it with --rebuild")
    device = next(iter(options.devices), None)
    identity = VERSION, backend.environment(device), stored.info, [blob.sha256 for blob in stored.payload.values()]
    kept = cache_folder() / "rebuilt" / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.engine"
    if kept.exists():
        try:
            engine = LoadedEngine(container.read(kept), options, str(kept))
            log.warning("%s is for another TensorRT or GPU, so its earlier rebuild %s is served", path, kept)
            return engine
        except EngineError as error:
            log.warning("the earlier rebuild of %s cannot be used: %s", path, str(error))
    from trtserve.builder import rebuild_engine

    log.warning("%s is for another TensorRT or GPU: rebuilding it, which may take minutes", path)
    config = BuilderConfig(backend=backend.name, device=device, plugins=options.plugins, version_compatible=False)
    try:
        engine = rebuild_engine(path, config, None, None, options)
    except (ModelError, UnavailableError) as error:
        raise MismatchError(f"{mismatch}. --rebuild, which keeps the engine's options, failed: {error}") from None
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        engine.save(kept)
        log.info("the rebuilt engine is kept as %s", kept)
    except (OSError, InputError) as error:
        log.warning("the rebuilt engine was not kept, so the next start will be as slow (%s)", error)
    return engine
