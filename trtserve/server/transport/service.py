"""The base class of the HTTP/1.1 and HTTP/2 services: the state that all connections of one port share."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from trtserve.server.transport.dispatcher import Dispatcher
from trtserve.server.transport.limits import BufferBudget, TransportLimits
from trtserve.server.transport.origins import OriginPolicy


class Connection(Protocol):
    @property
    def is_busy(self) -> bool:
        """Whether closing the connection now would lose a reply."""

    @property
    def idle_since(self) -> float | None:
        """When the connection was last used, or None if it is in use."""

    def check_timeouts(self, now: float) -> None: ...

    def abort(self) -> None: ...


class Service(ABC):
    """One protocol on one port. Only the event loop's thread uses it."""

    def __init__(
        self, policy: OriginPolicy, limits: TransportLimits, dispatcher: Dispatcher, decompressors: int
    ) -> None:
        self.policy, self.limits, self.dispatcher = policy, limits, dispatcher
        self.budget = BufferBudget(limits.buffered_bytes)
        self.decompressors = ThreadPoolExecutor(decompressors, "trtserve-inflate")
        self.connections: dict[Connection, None] = {}
        self.stopping = False  # Once True, each connection closes as soon as its calls are answered.

    @abstractmethod
    def connect(self) -> Any:
        """Return the asyncio protocol for a new connection."""

    def admit(self, connection: Connection) -> bool:
        """Register a new connection, or return False. At the limit, it replaces the one that has been idle longest."""
        connections, limit = self.connections, self.limits.connections
        if len(connections) >= limit and (idle := [each for each in connections if each.idle_since is not None]):
            min(idle, key=lambda each: each.idle_since or 0).abort()
        if len(connections) >= limit or self.stopping:
            return False
        connections[connection] = None
        return True

    def check_timeouts(self, now: float) -> None:
        for connection in list(self.connections):
            connection.check_timeouts(now)

    def close(self) -> None:
        self.decompressors.shutdown(wait=False, cancel_futures=True)
