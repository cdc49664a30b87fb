"""gRPC's health and reflection services, for probes and for tools such as grpcurl."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2, reflection_pb2_grpc

from trtserve.protocol.messages import POOL, Message

_LAST_STATUS_SECONDS = 0.05


class StandardServices:
    """The libraries' servicers, behind methods that can be ended: an idle stream would hold up a shutdown."""

    def __init__(self, server: grpc.aio.Server, services: Sequence[str]) -> None:
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        self._names = ("", *services)
        self._health = health.aio.HealthServicer()
        self._reflection = reflection.aio.ReflectionServicer(
            (*services, health.SERVICE_NAME, reflection.SERVICE_NAME), pool=POOL
        )
        self._streams: set[asyncio.Task[None]] = set()
        self.Check = self._health.Check
        health_pb2_grpc.add_HealthServicer_to_server(self, server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(self, server)

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in self._names:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def end_streams(self) -> None:
        if self._streams:
            await asyncio.sleep(_LAST_STATUS_SECONDS)  # Let watchers be told NOT_SERVING first.
        for stream in self._streams:
            stream.cancel()

    async def Watch(self, request: Message, context: Any) -> None:
        await self._until_ended(self._health.Watch(request, context))

    async def ServerReflectionInfo(self, requests: AsyncIterator[Message], context: Any) -> None:
        async def answer() -> None:
            async for response in self._reflection.ServerReflectionInfo(requests, context):
                await context.write(response)

        await self._until_ended(answer())

    async def _until_ended(self, work: Coroutine[Any, Any, None]) -> None:
        stream = asyncio.create_task(work)
        self._streams.add(stream)
        try:
            with suppress(asyncio.CancelledError):
                await stream
        finally:
            self._streams.discard(stream)
