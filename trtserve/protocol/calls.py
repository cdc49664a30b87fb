"""The contract between a front end and the handlers.

A front end has one dispatch thread, which calls the handlers and the callbacks given to a `Call`. Handlers never
block it: what takes long is finished from another thread. The gRPC front end's is the one that may run quick models.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from trtserve.protocol.messages import Message

Content = bytes | memoryview  # A message as it came, which never changes.
Metadata = list[tuple[str, str | bytes]]  # The value is bytes where the name ends in "-bin".
Outcome = Message | Exception  # A reply may be bytes that are already serialized.
Done = Callable[[Outcome], None]


class Call(Protocol):
    """One remote call. Any thread may read, write and finish, with one read and one write in progress at most."""

    cancelled: bool  # Kept up to date only after `watch`.
    may_run_models: bool  # Its handler is on the one thread that may.

    def metadata(self) -> Metadata: ...

    def watch(self, on_close: Callable[[], None] | None = None) -> None:
        """Start noticing that the client has gone or the deadline has passed. Most calls end too soon to need it."""
        ...

    def defer(self, work: Callable[[], None]) -> None:
        """From the dispatch thread: run `work` there, after the requests that have already arrived."""
        ...

    def read(self, then: Callable[[Outcome | None], None]) -> None:
        """Get a stream's next request, the reason why it cannot be parsed, or None at its end."""
        ...

    def write(self, message: Message, then: Callable[[], None]) -> None: ...

    def finish(self, outcome: Outcome | None = None) -> None:
        """End the call, with a last message or with an error. Later attempts do nothing."""
        ...


Handler = Callable[[Message, Call], None]


def at_once(query: Callable[[Message], Message]) -> Handler:
    return lambda request, call: call.finish(query(request))


@dataclass(frozen=True)
class Route:
    """`handler` gets the request, or None where the client streams, and must see to it that the call is finished.

    If it raises, the front end finishes the call with that error. Where `request_type` is None, requests
    come as `Content`. Where there is a `token`, the front end checks it before it reads the request.
    """

    request_type: Any
    handler: Handler
    client_streams: bool = False
    token: bytes | None = None
