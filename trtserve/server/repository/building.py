"""An engine for an ONNX file that is to be served."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import choose_backend, working_gpu_backend
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import EngineError, UnavailableError
from trtserve.enginefile import container
from trtserve.protocol.messages import Message
from trtserve.runtime.loaded import LoadedEngine
from trtserve.server.options import ServerOptions
from trtserve.server.repository import cache
from trtserve.server.repository.build_worker import ANY_BATCH, LEAST_BATCH, BuildWorker, build
from trtserve.server.repository.placement import Placement
from trtserve.server.repository.signature_check import model_dims
from trtserve.server.repository.version import Version

log = logging.getLogger("trtserve")


def built(
    version: Version, placement: Placement, options: ServerOptions, load: LoadOptions, build_worker: BuildWorker | None
) -> tuple[LoadedEngine, Path | None]:
    """The engine, and its place in the cache if it was there already.

    Without a `build_worker`, or without room for a file, it is built in this process.
    """
    model, choices = version.file, _hardware(placement, options)
    backend, _ = choose_backend(
        BuilderConfig(**choices)
    )  # This imports its library, while the other process gets ready.
    choices |= _shapes(version.config, on_cpu=backend.name == "cpu")
    if options.max_batch and not choices["max_batch"]:
        choices[LEAST_BATCH] = options.max_batch
    circumstances = choices, backend.name, backend.environment(choices.get("device"))
    with cache.reserved(model, options.plugins, circumstances) if options.cache else nullcontext() as kept:
        if kept is not None and kept.exists():
            try:
                return LoadedEngine(container.read(kept), load, str(model)), kept
            except EngineError as error:
                log.warning("%s is built again, because its cached engine cannot be used: %s", model, str(error))
        with _scratch(kept) as target:
            if target is not None:
                (build if build_worker is None else build_worker.build)(model, choices, target)
            if target is None or not target.exists():
                return LoadedEngine(build(model, choices, None), load, str(model)), None
            version.check_unchanged()  # Or the engine would be kept under the key of other content.
            return LoadedEngine(
                container.read(target if kept is None else target.replace(kept)), load, str(model)
            ), None


@contextmanager
def _scratch(kept: Path | None) -> Iterator[Path | None]:
    with ExitStack() as stack:
        target = None
        if kept is not None:
            target = kept.with_suffix(".new")
            target.unlink(missing_ok=True)
            stack.callback(target.unlink, missing_ok=True)
        else:
            with suppress(OSError):
                folder = tempfile.TemporaryDirectory(prefix="trtserve-", ignore_cleanup_errors=True)
                target = Path(stack.enter_context(folder)) / "built.engine"
        yield target


def _hardware(placement: Placement, options: ServerOptions) -> dict[str, Any]:
    if placement.needs_gpu is False:
        return {"backend": "cpu"}
    device = next(iter(placement.devices), 0 if placement.needs_gpu else None)
    if device is not None and not options.devices:  # Then it is the configuration's wish.
        backend, found = working_gpu_backend()
        if backend is None and placement.needs_gpu:
            raise UnavailableError(f"config.pbtxt asks for KIND_GPU, but {found}. Or change it to KIND_CPU")
        device = None if backend is None else device
    return {"device": device, "plugins": [str(plugin) for plugin in options.plugins]}


def _shapes(config: Message, *, on_cpu: bool) -> dict[str, Any]:
    """The CPU leaves dimensions open. TensorRT needs a value for each, and the configuration may have it."""
    dims = {tensor.name: shape for tensor in config.input if (shape := model_dims(tensor)) is not None}
    lead, max_batch = ((1,), config.max_batch_size) if config.max_batch_size > 0 else ((), None)
    if on_cpu:
        # Without a max_batch_size the dims bound the first axis, which may be a height or a time.
        has_dims = any(model_dims(tensor) is not None for tensor in (*config.input, *config.output))
        return {"max_batch": max_batch or (ANY_BATCH if has_dims else None)}
    return {
        "max_batch": max_batch,
        "shapes": {name: lead + each for name, each in dims.items() if min(each, default=0) >= 0},
    }
