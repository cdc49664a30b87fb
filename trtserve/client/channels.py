"""Parse a server's address and credentials, and open gRPC channels to it."""

from pathlib import Path
from typing import Any

import grpc

from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.protocol.auth import checked_token, read_pem

_DEFAULT_PORT = 8001
_PLAIN, _SECURE = ("grpc", "http"), ("grpcs", "https")


class ChannelConfig:
    """A server's address, with the token and the TLS files to reach it."""

    def __init__(
        self, address: str, token: str | None, ca: StrPath | None, cert: StrPath | None, key: StrPath | None
    ) -> None:
        scheme, _, target = address.rpartition("://")
        target = target.rstrip("/")
        host, colon, port = target.rpartition(":")
        if not colon or target.endswith("]"):
            host, port = target, str(_DEFAULT_PORT)
        is_port = port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536
        if scheme not in ("", *_PLAIN, *_SECURE) or not host or "/" in host or not is_port:
            raise InputError(f"{address!r} is not a server address: write it as host:port, as in localhost:8001")
        if (cert is None) != (key is None):
            raise InputError("mutual TLS needs both tls_cert and tls_key: give both files")
        self.address = f"{host}:{port}"
        self.metadata = (
            None if token is None else (("authorization", f"Bearer {checked_token(token, 'token').decode()}"),)
        )
        self._options = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
        if host in ("localhost", "[::1]") or host.startswith("127."):
            self._options.append(("grpc.enable_http_proxy", 0))  # A proxy would connect to its own localhost.
        self.files = ca, key, cert
        contents = [None if file is None else read_pem(Path(file)) for file in self.files]
        self.is_secure = scheme in _SECURE or contents != [None] * len(contents)
        self._credentials = grpc.ssl_channel_credentials(*contents) if self.is_secure else None

    def open(self, library: Any) -> Any:
        """Open a channel with `library`, which is `grpc` or `grpc.aio`."""
        if self._credentials is None:
            return library.insecure_channel(self.address, self._options)
        return library.secure_channel(self.address, self._credentials, self._options)
