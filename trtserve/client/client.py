"""Clients for a trtserve server. `infer` and `is_ready` work with any KServe v2 server."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from trtserve.client import messages as messages
from trtserve.client.channels import Destination
from trtserve.client.messages import InferResult
from trtserve.core.errors import InputError, ServerError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import ShapesLike
from trtserve.core.timing import Profile
from trtserve.protocol import details
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, Message, inference, message_types, v1

__all__ = ["AsyncClient", "Client", "InferResult"]

_SERVICES = {
    **dict.fromkeys(("ServerReady", "ModelReady", "ModelInfer"), INFERENCE_SERVICE),
    **dict.fromkeys(("ModelMetadata", "ModelConfig", "ModelStatistics"), INFERENCE_SERVICE),
    **dict.fromkeys(("GetEngine", "Profile", "SampleLayers"), ENGINE_SERVICE),
}
_NOT_THERE = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "NOT_FOUND")


def _stubs(channel: Any) -> dict[str, Any]:
    stubs = {}
    for method, service in _SERVICES.items():
        request, response = message_types(service, method)
        stubs[method] = channel.unary_unary(f"/{service}/{method}", request.SerializeToString, response.FromString)
    return stubs


def _readiness_call(model: str | None) -> tuple[str, Message]:
    if model is None:
        return "ServerReady", inference.ServerReadyRequest()
    return "ModelReady", inference.ModelReadyRequest(name=model)


class Client:
    """A connection that threads may share. A failed call raises `ServerError`; a `timeout` is in seconds."""

    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        token: str | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
    ) -> None:
        """TLS is used for an address that starts with `grpcs://`, or with any of the PEM files.

        Args:
            token: The server's bearer token.
            tls_ca: The authority that signed for the server, in place of the public ones.
            tls_cert: This client's certificate, for a server that asks for one.
            tls_key: That certificate's key.
        """
        self._destination = Destination(address, token, tls_ca, tls_cert, tls_key)
        self.address = self._destination.address
        self._channel = self._destination.open(grpc)
        self._stubs = _stubs(self._channel)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> InferResult:
        """One inference. `outputs` picks some of them; `layer_times` measures each layer on this request."""
        request = messages.infer_request(model, inputs, outputs, layer_times)
        return messages.infer_result(self._call("ModelInfer", request, timeout))

    def is_ready(self, model: str | None = None, *, timeout: float | None = 5) -> bool:
        """Whether the server, or one of its models, is ready. False if the server cannot be reached."""
        try:
            return bool(self._call(*_readiness_call(model), timeout).ready)
        except ServerError as error:
            if error.status in _NOT_THERE:
                return False
            raise

    def engine_info(self, model: str, *, timeout: float | None = None) -> EngineInfo:
        return details.info_from_message(self._call("GetEngine", v1.GetEngineRequest(name=model), timeout))

    def profile(
        self,
        model: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        shapes: ShapesLike | None = None,
        runs: int | None = None,
        timeout: float | None = None,
    ) -> Profile:
        """As `ExecutionContext.profile`, measured on the server."""
        request = messages.profile_request(model, inputs, shapes, runs)
        return details.profile_from_message(self._call("Profile", request, timeout))

    def sampled_profile(self, model: str, *, seconds: float = 0, timeout: float | None = None) -> Profile:
        """The layer times of real traffic: what `--sample-layers` has gathered, or else that of the next `seconds`.

        Its `runs` is 0 if there was nothing to sample.
        """

        def read(sampling: float) -> Profile:
            request = v1.SampleLayersRequest(name=model, seconds=sampling)
            return details.profile_from_message(self._call("SampleLayers", request, timeout))

        before = read(seconds)
        time.sleep(seconds)
        return messages.sampled_between(before, read(0)) if seconds else before

    def close(self) -> None:
        self._channel.close()
        self._stubs = {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, method: str, request: Message, timeout: float | None) -> Message:
        if not self._stubs:
            raise InputError("this client is closed: make a new one")
        try:
            return self._stubs[method](request, timeout=timeout, metadata=self._destination.metadata)
        except grpc.RpcError as error:
            raise messages.server_error(error, self.address) from None


class AsyncClient:
    """`Client` for asyncio. Use it in one event loop at a time."""

    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        token: str | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
    ) -> None:
        self._destination = Destination(address, token, tls_ca, tls_cert, tls_key)
        self.address = self._destination.address
        self._channel: grpc.aio.Channel | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stubs: dict[str, Any] = {}

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> InferResult:
        request = messages.infer_request(model, inputs, outputs, layer_times)
        return messages.infer_result(await self._call("ModelInfer", request, timeout))

    async def is_ready(self, model: str | None = None, *, timeout: float | None = 5) -> bool:
        try:
            return bool((await self._call(*_readiness_call(model), timeout)).ready)
        except ServerError as error:
            if error.status in _NOT_THERE:
                return False
            raise

    async def engine_info(self, model: str, *, timeout: float | None = None) -> EngineInfo:
        return details.info_from_message(await self._call("GetEngine", v1.GetEngineRequest(name=model), timeout))

    async def profile(
        self,
        model: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        shapes: ShapesLike | None = None,
        runs: int | None = None,
        timeout: float | None = None,
    ) -> Profile:
        request = messages.profile_request(model, inputs, shapes, runs)
        return details.profile_from_message(await self._call("Profile", request, timeout))

    async def sampled_profile(self, model: str, *, seconds: float = 0, timeout: float | None = None) -> Profile:
        async def read(sampling: float) -> Profile:
            request = v1.SampleLayersRequest(name=model, seconds=sampling)
            return details.profile_from_message(await self._call("SampleLayers", request, timeout))

        before = await read(seconds)
        await asyncio.sleep(seconds)
        return messages.sampled_between(before, await read(0)) if seconds else before

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close(None)
            self._channel = None

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, method: str, request: Message, timeout: float | None) -> Message:
        if self._channel is None or self._loop is not asyncio.get_running_loop():
            self._loop = asyncio.get_running_loop()
            self._channel = self._destination.open(grpc.aio)
            self._stubs = _stubs(self._channel)
        try:
            return await self._stubs[method](request, timeout=timeout, metadata=self._destination.metadata)
        except grpc.RpcError as error:
            raise messages.server_error(error, self.address) from None
