"""What `Client` and `AsyncClient` share. Both send the calls that `messages` builds, and differ in how they wait."""

from typing import Any

from trtserve.client import messages
from trtserve.client.channels import ChannelConfig
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, Message, message_types
from trtserve.protocol.parameters import ERRORS_AS_STATUS

_STREAM = "ModelStreamInfer"
_METHODS = {
    INFERENCE_SERVICE: (
        "ServerReady",
        "ModelReady",
        "ModelInfer",
        "ModelMetadata",
        "ModelConfig",
        "ModelStatistics",
        "RepositoryModelLoad",
        "RepositoryModelUnload",
        _STREAM,
    ),
    ENGINE_SERVICE: ("GetEngine", "Profile", "SampleLayers"),
}


class BaseClient:
    def __init__(
        self,
        address: str = "localhost:8001",
        *,
        token: str | None = None,
        tls_ca: StrPath | None = None,
        tls_cert: StrPath | None = None,
        tls_key: StrPath | None = None,
    ) -> None:
        """The first call connects. It uses TLS if `address` starts with `grpcs://`, or if any PEM file is given.

        Args:
            address: The server's gRPC port, as `host:port`.
            token: The server's bearer token, or its control token, which may make every call.
            tls_ca: The certificate authority that signed the server's certificate, if it is not a public one.
            tls_cert: This client's certificate, for mutual TLS.
            tls_key: The private key of `tls_cert`.
        """
        self._destination = ChannelConfig(address, token, tls_ca, tls_cert, tls_key)
        self.address = self._destination.address
        self._channel: Any = None
        self._stubs: dict[str, Any] = {}
        self._prepare()

    def _prepare(self) -> None:
        """Finish the construction of a subclass."""

    def _open_channel(self, library: Any) -> None:
        self._channel = self._destination.open(library)
        for service, methods in _METHODS.items():
            for method in methods:
                request, response = message_types(service, method)
                path = f"/{service}/{method}"
                make = self._channel.stream_stream if method == _STREAM else self._channel.unary_unary
                self._stubs[method] = make(path, request.SerializeToString, response.FromString)

    def _stub(self, method: str) -> Any:
        if (stub := self._stubs.get(method)) is None:
            raise InputError("this client is closed: create a new one")
        return stub

    def _start_stream(self, request: Message, timeout: float | None) -> Any:
        requests, metadata = messages.stream_request(request), (*(self._destination.metadata or ()), ERRORS_AS_STATUS)
        return self._stub(_STREAM)(requests, timeout=messages.checked_timeout(timeout), metadata=metadata)
