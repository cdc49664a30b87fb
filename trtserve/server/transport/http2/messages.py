"""gRPC's messages within a stream: a flag, a length in four bytes, then the content."""

import zlib

from trtserve.core.errors import ServerError
from trtserve.core.sizes import format_size
from trtserve.protocol.calls import Content

PREFIX_BYTES = 5
COPIED_BYTES = 16 << 10  # Up to here a slice costs less than a view.
INFLATED_ON_THE_LOOP = 128 << 10
WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}


def too_large(size: int | None, limit: int) -> ServerError:
    held = "more, once decompressed," if size is None else f"{size:,} bytes,"
    return ServerError(
        "RESOURCE_EXHAUSTED",
        f"the request holds {held} and a message may hold {format_size(limit)}: "
        "send less, or start the server with a larger --max-request-size",
    )


class Inbox:
    """Bytes as they arrive. A message is cut out only when it is wanted, so many small ones cost no more than bytes."""

    __slots__ = ("_held",)

    def __init__(self) -> None:
        self._held: bytes | bytearray = b""

    def __len__(self) -> int:
        return len(self._held)

    def add(self, data: bytes) -> None:
        if not self._held:
            self._held = data
        elif data:
            if isinstance(self._held, bytes):
                self._held = bytearray(self._held)
            self._held += data

    def next_size(self, limit: int) -> int | None:
        """That of the first message, with its prefix, as soon as it is known."""
        held = self._held
        if len(held) < PREFIX_BYTES:
            return None
        if held[0] > 1:
            raise ServerError("INTERNAL", f"a message has the compression flag {held[0]}, expected 0 or 1")
        if (size := int.from_bytes(held[1:PREFIX_BYTES], "big")) > limit:
            raise too_large(size, limit)
        return PREFIX_BYTES + size

    def take(self, size: int) -> tuple[bool, Content]:
        """Whether the first message is compressed, and its content. All `size` bytes must be here."""
        held = self._held
        is_compressed = bool(held[0])
        if size > COPIED_BYTES and 2 * size > len(held):  # Then the rest is the cheaper part to copy.
            self._held = bytes(memoryview(held)[size:])
            return is_compressed, memoryview(held).toreadonly()[PREFIX_BYTES:size]
        content = bytes(held[PREFIX_BYTES:size])
        if size == len(held):
            self._held = b""
        else:
            self._held = rest = held if isinstance(held, bytearray) else bytearray(held)
            del rest[:size]
        return is_compressed, content


def inflate(content: Content, encoding: bytes | None, limit: int) -> bytes | None:
    """None if it would pass `limit`. No more than that is ever made."""
    if encoding not in WINDOW_BITS:
        raise ServerError("INTERNAL", "a message is marked as compressed, expected a grpc-encoding of gzip or deflate")
    inflater = zlib.decompressobj(WINDOW_BITS[encoding])
    try:
        result = inflater.decompress(content, limit + 1)
    except zlib.error as error:
        raise ServerError("INTERNAL", f"a message does not decompress as {encoding.decode()} ({error})") from None
    if len(result) > limit:
        return None
    if not inflater.eof or inflater.unused_data:
        raise ServerError("INTERNAL", f"a message is not exactly one whole {encoding.decode()} stream")
    return result
