"""Check a port before gRPC binds it."""

import errno
import socket

from trtserve.core.errors import InputError, UnavailableError


def check_port(host: str, port: int) -> None:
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
