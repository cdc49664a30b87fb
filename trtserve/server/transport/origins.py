"""Check the Host and Origin headers, so that web pages cannot use a server on loopback.

Any page that the user opens can send a POST to such a server; the Origin header reveals that. With DNS rebinding, a
page can also read the replies; the Host header reveals that.
"""

import ipaddress
import re
from urllib.parse import unquote

from trtserve.core.errors import InputError, ServerError
from trtserve.core.option_names import option
from trtserve.server.options import ServerOptions

ANY = "*"
_AUTHORITY = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.-]+?)\.?(?::(?P<port>[0-9]{0,5}))?")
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_AUTHORITY.pattern}/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_MAX_CACHED_HOSTS, _MAX_CACHED_HOST_BYTES = 64, 300


class OriginPolicy:
    """The hosts and origins that one port allows. Off loopback, a header is checked only if the user listed values."""

    def __init__(self, host: str, options: ServerOptions, *, is_loopback: bool, has_tls: bool) -> None:
        hosts, origins = options.allowed_hosts, options.allowed_origins
        self._hosts, self._origins = {*hosts, _host_of(host)}, set(origins)
        self.has_allowed_hosts = bool(hosts) and ANY not in hosts
        # With TLS, the certificate already defeats DNS rebinding, and its names must keep working.
        self._checks_host = self.has_allowed_hosts or (not hosts and is_loopback and not has_tls)
        self._checks_origin = ANY not in origins and (bool(origins) or is_loopback)
        self._allows_any_address = not is_loopback  # Kubernetes and Prometheus call a pod by its IP address.
        self._checked_hosts: set[bytes | None] = {None, b""}

    def check(self, host: bytes | None, origin: bytes | None) -> None:
        """Raise PERMISSION_DENIED unless these header values are allowed. None stands for a missing header."""
        if self._checks_host and host not in self._checked_hosts:
            self._check_host(host or b"")
        if origin is not None and self._checks_origin:
            self._check_origin(origin.decode(errors="replace"))

    def _check_host(self, header: bytes) -> None:
        for authority in unquote(header).split(","):  # gRPC escapes a target such as ipv4:ADDRESS,ADDRESS.
            name = _host_of(authority)
            if name is None or not (
                name in self._hosts or _is_local(name) or (self._allows_any_address and _address(name) is not None)
            ):
                raise ServerError(
                    "PERMISSION_DENIED",
                    f"this server does not allow the host {authority[:100]!r}: have the proxy send "
                    f"`Host: localhost`, or add that name to {option('allow_host')}",
                )
        if len(self._checked_hosts) < _MAX_CACHED_HOSTS and len(header) <= _MAX_CACHED_HOST_BYTES:
            self._checked_hosts.add(header)

    def _check_origin(self, header: str) -> None:
        found = _ORIGIN.fullmatch(header.lower())
        if found is None or not (_is_local(found["host"]) or _normalized_origin(found) in self._origins):
            raise ServerError(
                "PERMISSION_DENIED",
                f"this server does not allow web pages of the origin {header[:100]!r}: "
                f"add it to {option('allow_origin')}",
            )


def checked_host(text: str) -> str:
    if (name := ANY if text == ANY else _host_of(text)) is None:
        raise InputError(
            f"{option('allow_host')} is {text!r}, expected one name in ASCII, such as models.example.com, or '*'"
        )
    return name


def checked_origin(text: str) -> str:
    if text == ANY:
        return ANY
    if (found := _ORIGIN.fullmatch(text.lower())) is None:
        raise InputError(
            f"{option('allow_origin')} is {text!r}, expected a scheme and a host, "
            "such as https://app.example.com, or '*'"
        )
    return _normalized_origin(found)


def _host_of(authority: str) -> str | None:
    """Return the host without its port, which a tunnel may change, or None if `authority` is malformed."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found and found["host"]


def _normalized_origin(origin: re.Match[str]) -> str:
    return f"{origin['scheme']}://{origin['host']}:{origin['port'] or _DEFAULT_PORTS.get(origin['scheme'], '')}"


def _is_local(name: str) -> bool:
    if (address := _address(name)) is None:
        return name == "localhost" or name.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified  # A connection to 0.0.0.0 reaches loopback.


def _address(name: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return None
