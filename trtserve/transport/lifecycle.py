"""A server from start to stop."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from trtserve.core.errors import ModelError
from trtserve.core.text import listed
from trtserve.serving.dataplane import DataPlane
from trtserve.serving.loading import name_models
from trtserve.serving.options import ServingOptions
from trtserve.serving.repository import Repository
from trtserve.transport.grpc_server import GrpcServer

log = logging.getLogger("trtserve")
_Result = TypeVar("_Result")


@asynccontextmanager
async def serving(
    paths: Sequence[Path], options: ServingOptions, *, host: str, port: int, grace_seconds: float
) -> AsyncIterator[str]:
    """Listen at once, load the models, and yield the address. On the way out, finish the accepted requests."""
    models = name_models(paths)
    repository = Repository(models, options)
    server = GrpcServer(DataPlane(repository), host, port)
    await server.start()
    try:
        for name in models:
            await repository.load(name)
            await server.publish_readiness()
        failures = list(repository.failed.values())
        if not repository.loaded:
            raise ModelError(failures[0] if len(failures) == 1 else f"no model could be loaded:{listed(failures)}")
        for name, reason in repository.failed.items():
            log.error("%r failed to load: %s", name, reason)
        if repository.ready:
            log.info("ready: serving gRPC on %s", server.address)
        else:
            log.warning(
                "serving gRPC on %s, but not ready while a model has failed; --no-strict-readiness relaxes that",
                server.address,
            )
        yield server.address
    finally:
        await server.stop(grace_seconds)
        repository.close()


def run_loop(main: Coroutine[Any, Any, _Result]) -> _Result:
    if sys.platform == "win32":
        return asyncio.run(main)
    import uvloop

    return uvloop.run(main)
