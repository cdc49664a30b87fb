"""Keep web pages away from a server on loopback.

Any page that its user opens can post to such a server, which the Origin header shows. By DNS rebinding it can also
read the answers, which the Host header shows.
"""

import ipaddress
import re
from urllib.parse import unquote

from trtserve.core.errors import InputError, ServerError
from trtserve.server.options import ServerOptions

ANY = "*"
_AUTHORITY = re.compile(r"(?P<host>\[[0-9a-f:.]+\]|[a-z0-9_.-]+?)\.?(?::(?P<port>[0-9]{0,5}))?")
_ORIGIN = re.compile(rf"(?P<scheme>[a-z][a-z0-9+.-]*)://{_AUTHORITY.pattern}/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_MAX_REMEMBERED, _MAX_REMEMBERED_BYTES = 64, 300


class OriginPolicy:
    """Of one port. Beyond loopback the server cannot know its own names, so it checks only what a flag lists."""

    def __init__(self, host: str, options: ServerOptions, *, is_loopback: bool, has_tls: bool) -> None:
        hosts, origins = options.allowed_hosts, options.allowed_origins
        self._hosts, self._origins = {*hosts, _host_of(host)}, set(origins)
        # A rebound name does not match the certificate, whose own names must go on working.
        self._checks_host = ANY not in hosts and (bool(hosts) or (is_loopback and not has_tls))
        self._checks_origin = ANY not in origins and (bool(origins) or is_loopback)
        self._admits_any_address = not is_loopback  # Probes and scrapes name a pod by its address.
        self._passed: set[bytes | None] = {None, b""}

    def check(self, host: bytes | None, origin: bytes | None) -> None:
        """Raise if a request with these headers is refused."""
        if self._checks_host and host not in self._passed:
            self._check_host(host or b"")
        if origin is not None and self._checks_origin:
            self._check_origin(origin.decode(errors="replace"))

    def _check_host(self, header: bytes) -> None:
        for authority in unquote(header).split(","):  # gRPC escapes a target such as ipv4:ADDRESS,ADDRESS.
            name = _host_of(authority)
            if name is None or not (
                name in self._hosts or _is_local(name) or (self._admits_any_address and _address(name) is not None)
            ):
                raise ServerError(
                    "PERMISSION_DENIED",
                    f"this server does not answer for the host {authority[:100]!r}: have the proxy send "
                    "`Host: localhost`, or serve with --allow-host and that name",
                )
        if len(self._passed) < _MAX_REMEMBERED and len(header) <= _MAX_REMEMBERED_BYTES:
            self._passed.add(header)

    def _check_origin(self, header: str) -> None:
        found = _ORIGIN.fullmatch(header.lower())
        if found is None or not (_is_local(found["host"]) or _spelled(found) in self._origins):
            raise ServerError(
                "PERMISSION_DENIED",
                f"this server does not answer pages of the origin {header[:100]!r}: serve with --allow-origin and "
                "that origin",
            )


def checked_host(text: str) -> str:
    if (name := ANY if text == ANY else _host_of(text)) is None:
        raise InputError(f"--allow-host is {text!r}, expected one name in ASCII, such as models.example.com, or '*'")
    return name


def checked_origin(text: str) -> str:
    if text == ANY:
        return ANY
    if (found := _ORIGIN.fullmatch(text.lower())) is None:
        raise InputError(
            f"--allow-origin is {text!r}, expected a scheme and a host, such as https://app.example.com, or '*'"
        )
    return _spelled(found)


def _host_of(authority: str) -> str | None:
    """The port does not count, because a tunnel may have any."""
    found = _AUTHORITY.fullmatch(authority.lower())
    return found and found["host"]


def _spelled(origin: re.Match[str]) -> str:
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
