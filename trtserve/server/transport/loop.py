"""One thread that listens, watches over the connections of its services, and stops gracefully."""

import asyncio
import socket
import ssl
import sys
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, Protocol

from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.limits import Limits

BACKLOG = 1024
_STOPPING_SWEEP_SECONDS = 0.01


class Connection(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether ending it would cost its client an answer."""
        ...

    def abort(self) -> None: ...


class Service(Protocol):
    """A protocol and its connections. Only the loop's thread uses it."""

    @property
    def connections(self) -> Collection[Connection]: ...

    def connect(self) -> Any:
        """An asyncio protocol, for a new connection."""
        ...

    def sweep(self, now: float) -> None:
        """End what has waited too long."""
        ...

    def drain(self) -> None:
        """Accept no more calls, and close each connection once its calls are answered."""
        ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Port:
    service: Service
    sockets: Sequence[socket.socket]
    security: dict[str, Any]


class Loop:
    def __init__(self, limits: Limits) -> None:
        if sys.platform == "win32":
            self._loop = asyncio.new_event_loop()
        else:
            import uvloop

            self._loop = uvloop.new_event_loop()
        self.limits, self.dispatcher = limits, Dispatcher(self._loop)
        self._ports: dict[str, _Port] = {}
        self._adoptions: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="trtserve-dispatch", daemon=True)
        self._listening, self._stop_asked = threading.Event(), asyncio.Event()
        self._stop_by, self._answered_all = 0.0, False

    def add(self, name: str, service: Service, sockets: Sequence[socket.socket], tls: ssl.SSLContext | None) -> None:
        """Before `start`. A worker has no sockets, and gets its connections by `adopt`."""
        security = {"ssl": tls, "ssl_handshake_timeout": self.limits.handshake_seconds} if tls else {}
        self._ports[name] = _Port(service, sockets, security)

    def start(self) -> None:
        self._thread.start()
        self._listening.wait()

    def adopt(self, name: str, accepted: socket.socket) -> None:
        """From any thread."""
        try:
            self._loop.call_soon_threadsafe(self._start_adopting, self._ports[name], accepted)
        except RuntimeError:  # It has stopped.
            accepted.close()

    def ask_to_stop(self, grace_seconds: float) -> None:
        """Accept nothing more."""
        self._stop_by = monotonic() + grace_seconds
        self._loop.call_soon_threadsafe(self._stop_asked.set)

    def join(self) -> bool:
        """Wait for the calls in progress. False if some had to be cut off."""
        self._thread.join()
        for port in self._ports.values():
            port.service.close()
        return self._answered_all

    def _start_adopting(self, port: _Port, accepted: socket.socket) -> None:
        async def adopt() -> None:
            with suppress(OSError):  # The client has gone, or has failed its handshake.
                await self._loop.connect_accepted_socket(port.service.connect, accepted, **port.security)

        task = self._loop.create_task(adopt())
        self._adoptions.add(task)
        task.add_done_callback(self._adoptions.discard)

    def _run(self) -> None:
        self.dispatcher.thread = threading.get_ident()
        try:
            self._loop.run_until_complete(self._serve())
        finally:
            self._listening.set()
            self._loop.close()

    async def _serve(self) -> None:
        listeners = [
            await self._loop.create_server(port.service.connect, sock=each, backlog=BACKLOG, **port.security)
            for port in self._ports.values()
            for each in port.sockets
        ]
        self._listening.set()
        self._sweep_again()
        await self._stop_asked.wait()
        for listener in listeners:
            listener.close()
        await self._drain([port.service for port in self._ports.values()])

    async def _drain(self, services: list[Service]) -> None:
        for service in services:
            service.drain()
        while any(service.connections for service in services) and monotonic() < self._stop_by:
            self._sweep()
            await asyncio.sleep(_STOPPING_SWEEP_SECONDS)
        left = [connection for service in services for connection in service.connections]
        self._answered_all = not any(connection.is_busy for connection in left)
        for connection in left:
            connection.abort()
        for task in self._adoptions:
            task.cancel()
        await asyncio.sleep(_STOPPING_SWEEP_SECONDS)  # For the sockets to close, and the handlers to hear of it.

    def _sweep_again(self) -> None:
        self._sweep()
        self._loop.call_later(self.limits.sweep_seconds, self._sweep_again)

    def _sweep(self) -> None:
        for port in self._ports.values():
            self.dispatcher.post(partial(port.service.sweep, monotonic()))
