"""Limits on the memory, connections and time that clients can take from a front end."""

from collections.abc import Callable
from dataclasses import dataclass

from trtserve.core.errors import ServerError
from trtserve.core.option_names import option
from trtserve.core.sizes import format_size

MAX_COPIED_BYTES = 16 << 10  # Up to this size, copying bytes is faster than making a memoryview.
_MIN_BUFFERED_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class TransportLimits:
    message_bytes: int  # One request, before and after decompression.
    streams: int = 1024  # Concurrent calls on one connection. The client queues the rest.
    connections: int = 4096
    header_bytes: int = 64 << 10
    window_bytes: int = 4 << 20  # The flow-control window of a stream.
    frame_bytes: int = 1 << 20
    unsent_bytes: int = 16 << 20  # A connection's new calls wait while more than this of its replies is unread.
    handshake_seconds: float = 10
    idle_seconds: float = 600  # How long a connection may have no open call.
    keepalive_seconds: float = 60  # The silence before a ping, and the wait for its answer.
    stall_seconds: float = 60  # The time in which each `window_bytes` of a request must arrive.
    sweep_seconds: float = 1  # How often the timeouts are checked.

    @property
    def buffered_bytes(self) -> int:
        """The most bytes of requests that all connections of one port may buffer."""
        return max(4 * self.message_bytes, _MIN_BUFFERED_BYTES)


def too_large(size: int | None, limit: int) -> ServerError:
    """Return the error for an oversized request. `size` is None if decompression stopped at the limit."""
    request = "the decompressed request" if size is None else f"the request of {size:,} bytes"
    return ServerError(
        "RESOURCE_EXHAUSTED",
        f"{request} is over the limit of {format_size(limit)}: "
        f"send less, or start the server with a larger {option('max_request_size')}",
    )


class BufferBudget:
    """Counts the bytes of requests that a port has buffered. A request that takes `held` over `limit` is refused.

    A gRPC message larger than one flow-control window first reserves its size out of half the limit, so that large
    requests wait for each other instead of failing.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._granted: dict[object, int] = {}
        self._waiting: dict[object, tuple[int, Callable[[], None]]] = {}
        self._unreserved = limit // 2

    def reserve(self, owner: object, size: int, on_granted: Callable[[], None]) -> bool:
        """Return whether `owner` has its reservation. If not, it joins a queue, and `on_granted` is called later."""
        if owner not in self._granted and owner not in self._waiting:
            if self._waiting or size > self._unreserved:
                self._waiting[owner] = size, on_granted
            else:
                self._grant(owner, size)
        return owner in self._granted

    def is_granted(self, owner: object) -> bool:
        return owner in self._granted

    def release(self, owner: object) -> None:
        self._waiting.pop(owner, None)
        self._unreserved += self._granted.pop(owner, 0)
        while self._waiting:
            first, (size, on_granted) = next(iter(self._waiting.items()))
            if size > self._unreserved:
                return
            del self._waiting[first]
            self._grant(first, size)
            on_granted()

    def _grant(self, owner: object, size: int) -> None:
        self._granted[owner] = size
        self._unreserved -= size
