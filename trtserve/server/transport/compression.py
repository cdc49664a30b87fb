"""Decompress gzip and deflate requests, up to a size limit."""

import zlib

from trtserve.core.errors import ServerError
from trtserve.protocol.calls import Content

ENCODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}  # The values are zlib's `wbits`.
MAX_INLINE_BYTES = 128 << 10  # A request that expands to more is decompressed off the event loop.


def unsupported_encoding(encoding: bytes) -> str:
    return f"this server does not support the encoding {encoding[:40].decode('latin-1')!r}: use gzip or deflate"


def decompress(content: Content, encoding: bytes | None, limit: int) -> bytes | None:
    """Return the decompressed bytes, or None as soon as they exceed `limit`."""
    if encoding not in ENCODINGS:
        raise ServerError("INTERNAL", "a message is marked as compressed, expected a grpc-encoding of gzip or deflate")
    decompressor = zlib.decompressobj(ENCODINGS[encoding])
    try:
        result = decompressor.decompress(content, limit + 1)
    except zlib.error as error:
        raise ServerError("INTERNAL", f"a message does not decompress as {encoding.decode()} ({error})") from None
    if len(result) > limit:
        return None
    if not decompressor.eof or decompressor.unused_data:
        raise ServerError("INTERNAL", f"a message is not exactly one whole {encoding.decode()} stream")
    return result
