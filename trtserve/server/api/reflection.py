"""gRPC's reflection service, for tools such as grpcurl."""

from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from trtserve.protocol.calls import Call, Route
from trtserve.protocol.messages import POOL, Message
from trtserve.server.api.streams import OpenStreams, ReplySlot

_VERSIONS = ("v1", "v1alpha")  # Both versions have the same messages.


def with_reflection(routes: dict[str, Route], streams: OpenStreams, token: bytes | None) -> dict[str, Route]:
    for module in (health_pb2, reflection_pb2):
        POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    services = {path.split("/")[1] for path in routes}

    def answer(request: Message, send: ReplySlot) -> None:
        from grpc_reflection.v1alpha import reflection  # It imports grpcio, which a server may never need.

        servicer = reflection.ReflectionServicer({reflection.SERVICE_NAME, *services}, POOL)
        send(next(servicer.ServerReflectionInfo([request], None)))

    def handler(_: None, call: Call) -> None:
        streams.open(call, answer)

    route = Route(reflection_pb2.ServerReflectionRequest, handler, client_streams=True, token=token)
    return routes | {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": route for version in _VERSIONS
    }
