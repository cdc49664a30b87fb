"""What one client, or all of them, may make the front end hold."""

from dataclasses import dataclass

_LEAST_BUFFERED = 64 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    message_bytes: int  # After decompression too.
    streams: int = 1024  # On one connection. A client queues the rest.
    connections: int = 4096
    header_bytes: int = 64 << 10
    window_bytes: int = 4 << 20  # What a stream may send ahead of being read.
    frame_bytes: int = 1 << 20
    unsent_bytes: int = 16 << 20  # With more replies than this unread, a connection's new calls wait.
    handshake_seconds: float = 10
    idle_seconds: float = 600  # With no call open.
    keepalive_seconds: float = 60  # Of silence with calls open, before a ping; and as long again for its answer.
    stall_seconds: float = 60  # For each window of a message that has begun to arrive.
    sweep_seconds: float = 1

    @property
    def buffered_bytes(self) -> int:
        """Of requests that no handler has yet, over all connections of one port."""
        return max(4 * self.message_bytes, _LEAST_BUFFERED)
