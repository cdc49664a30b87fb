"""The gRPC front end, on grpcio."""

import asyncio
import errno
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from trtserve.core.errors import InputError, UnavailableError
from trtserve.protocol.messages import INFERENCE_SERVICE, Message, inference, message_types
from trtserve.serving.dataplane import DataPlane, Handler
from trtserve.serving.status import refusal
from trtserve.transport.standard_services import StandardServices

_HEADER_ALLOWANCE = 1 << 20  # Names and shapes come on top of the limit on tensors.


class GrpcServer:
    def __init__(self, plane: DataPlane, host: str, port: int) -> None:
        """Bind the port, or refuse. Port 0 takes a free one."""
        self._plane = plane
        self._server = grpc.aio.server(
            options=[
                ("grpc.so_reuseport", 0),  # Otherwise two servers share a port in silence.
                ("grpc.max_receive_message_length", plane.repository.options.max_request_bytes + _HEADER_ALLOWANCE - 1),
                ("grpc.max_send_message_length", -1),
            ]
        )
        services = plane.unary_handlers()
        for service, handlers in services.items():
            methods = {name: _unary(handler, message_types(service, name)[0]) for name, handler in handlers.items()}
            if service == INFERENCE_SERVICE:
                methods["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream_infer)
            self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        self._standard = StandardServices(self._server, list(services))
        host = host.strip("[]")
        _check_port(host, port)
        host = f"[{host}]" if ":" in host else host
        try:
            self.address = f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise UnavailableError(f"cannot listen on {host}:{port}: choose another --grpc-port") from None

    async def start(self) -> None:
        await self.publish_readiness()
        await self._server.start()

    async def publish_readiness(self) -> None:
        await self._standard.set_serving(self._plane.ready)

    async def stop(self, grace_seconds: float) -> None:
        """Accept nothing more, and wait for the calls in progress."""
        self._plane.drain()
        await self.publish_readiness()
        stopping = asyncio.create_task(self._server.stop(grace_seconds))
        await self._standard.end_streams()
        await stopping

    async def _stream_infer(self, contents: AsyncIterator[bytes], context: Any) -> None:
        requests = (_parse(inference.ModelInferRequest, content) async for content in contents)
        try:
            await self._plane.model_stream_infer(requests, lambda reply: context.write(reply.SerializeToString()))
        except Exception as error:
            if not context.done():
                await _abort(context, error)


def _unary(handler: Handler, request_type: Any) -> "grpc.RpcMethodHandler[Any, Any]":
    async def handle(content: bytes, context: Any) -> Any:
        try:
            return (await handler(_parse(request_type, content))).SerializeToString()
        except Exception as error:
            await _abort(context, error)

    behaviour: Callable[[bytes, Any], Awaitable[Any]] = handle
    return grpc.unary_unary_rpc_method_handler(behaviour)


def _parse(request_type: Any, content: bytes) -> Message:
    try:
        return request_type.FromString(content)
    except DecodeError:
        raise InputError(f"the request is not a valid {request_type.DESCRIPTOR.full_name} message") from None


async def _abort(context: Any, error: Exception) -> None:
    refused = refusal(error)
    await context.abort(grpc.StatusCode[refused.status], str(refused))


def _check_port(host: str, port: int) -> None:
    """gRPC gives no reason when it cannot bind, and is content with one of a name's several addresses."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot resolve the host {host!r} ({error}): give --host an address of this machine"
        ) from None
    failures = []
    for family, kind, _, _, address in addresses:
        try:
            with socket.socket(family, kind) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(address)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UnavailableError(
                    f"port {port} on {host} is already in use: stop what holds it, or choose another with --grpc-port"
                ) from None
            failures.append(error.strerror)
    if len(failures) == len(addresses):
        raise UnavailableError(f"cannot listen on {host}:{port} ({failures[0]}): change --host or --grpc-port")
