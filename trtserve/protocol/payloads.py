"""From bytes to messages and back, for either front end."""

from google.protobuf.message import EncodeError

from trtserve.core.errors import ServerError
from trtserve.protocol import wire
from trtserve.protocol.calls import Content, Route
from trtserve.protocol.messages import Message

HEADER_ALLOWANCE = (1 << 20) - 1  # Names and shapes come on top of the limit on tensors.


def parse(route: Route, content: Content) -> Message:
    return content if route.request_type is None else wire.parse(route.request_type, content)


def serialize(message: Message) -> bytes | Exception:
    try:
        content: bytes = message if isinstance(message, bytes) else message.SerializeToString()
        if len(content) <= wire.LARGEST_MESSAGE:
            return content
    except (EncodeError, MemoryError):
        pass
    return ServerError("RESOURCE_EXHAUSTED", wire.TOO_LARGE)
