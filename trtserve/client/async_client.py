"""`AsyncClient`, the gRPC client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, TypeVar

import grpc

from trtserve.client import messages
from trtserve.client.base import BaseClient
from trtserve.client.messages import Rpc
from trtserve.core.infer_result import InferResult
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import ShapesLike
from trtserve.core.timing import Profile

T = TypeVar("T")


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments and methods. Use it in one event loop at a time.

    Example:
        import asyncio

        async def main():
            async with trtserve.AsyncClient("localhost:8001") as client:
                return await asyncio.gather(*(client.infer("model", {"input": x}) for _ in range(8)))

        results = asyncio.run(main())
    """

    _loop: asyncio.AbstractEventLoop | None = None  # The loop that the channel belongs to.

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        request_id: str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> InferResult:
        """Run one inference, and return its outputs by name. See `Client.infer`."""
        sequence = sequence_id, sequence_start, sequence_end
        request = messages.infer_request(
            model, inputs, outputs, layer_times, version, request_id, priority, parameters, sequence
        )
        return await self._send(Rpc("ModelInfer", request, messages.infer_result), timeout)

    async def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        request_id: str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> AsyncGenerator[InferResult, None]:
        """Yield each reply to one request, for `async for`. See `Client.stream`."""
        sequence = sequence_id, sequence_start, sequence_end
        request = messages.infer_request(
            model, inputs, outputs, layer_times, version, request_id, priority, parameters, sequence
        )
        self._join_running_loop()
        call = self._start_stream(request, timeout)
        try:
            async for response in call:
                result, is_last = messages.streamed_result(response)
                if result is not None:
                    yield result
                if is_last:
                    return
        except grpc.RpcError as error:
            raise messages.server_error(error, self.address) from None
        finally:
            call.cancel()

    async def is_ready(
        self, model: str | None = None, *, version: int | str | None = None, timeout: float | None = 5
    ) -> bool:
        """Return whether the server, or one of its models, is ready. False if the server cannot be reached."""
        return await self._send(messages.is_ready(model, version), timeout)

    async def engine_info(
        self, model: str, *, version: int | str | None = None, timeout: float | None = None
    ) -> EngineInfo:
        """Return the `Engine.info` of a served model."""
        return await self._send(messages.engine_info(model, version), timeout)

    async def profile(
        self,
        model: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        version: int | str | None = None,
        shapes: ShapesLike | None = None,
        runs: int | None = None,
        timeout: float | None = None,
    ) -> Profile:
        """Time each layer on the server, as `ExecutionContext.profile` does locally."""
        return await self._send(messages.profile(model, version, inputs, shapes, runs), timeout)

    async def sampled_profile(
        self, model: str, *, version: int | str | None = None, seconds: float = 0, timeout: float | None = None
    ) -> Profile:
        """Return the layer times of the server's real requests. See `Client.sampled_profile`."""
        before = await self._send(messages.sample_layers(model, version, seconds), timeout)
        await asyncio.sleep(seconds)
        return await self._send(messages.sampled_since(model, version, before), timeout) if seconds else before

    async def load_model(self, model: str, *, timeout: float | None = None) -> None:
        """Have the server load one of its models. See `Client.load_model`."""
        await self._send(messages.load_model(model), timeout)

    async def unload_model(self, model: str, *, unload_dependents: bool = False, timeout: float | None = None) -> None:
        """Have the server unload a model. See `Client.unload_model`."""
        await self._send(messages.unload_model(model, unload_dependents=unload_dependents), timeout)

    async def close(self) -> None:
        """Close the connection. A later call opens a new one."""
        if self._loop is not None:
            self._loop = None
            await self._channel.close(None)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _join_running_loop(self) -> None:
        if self._loop is not (loop := asyncio.get_running_loop()):
            self._open_channel(grpc.aio)
            self._loop = loop

    async def _send(self, rpc: Rpc[T], timeout: float | None) -> T:
        self._join_running_loop()
        timeout = messages.checked_timeout(timeout)
        try:
            response = await self._stubs[rpc.method](rpc.request, timeout=timeout, metadata=self._destination.metadata)
        except grpc.RpcError as error:
            failure = messages.server_error(error, self.address)
        else:
            return rpc.parse(response)
        return rpc.on_error(failure)
