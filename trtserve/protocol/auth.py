"""Credentials that both the server and the client read: bearer tokens and PEM files."""

import hmac
import os
from pathlib import Path

from trtserve.core.errors import InputError, ServerError
from trtserve.core.files import read_limited
from trtserve.core.text import decoded

TOKEN_VARIABLE = "TRTSERVE_TOKEN"
_MAX_TOKEN_BYTES = 4096
_MAX_FILE_BYTES = 16 << 20


def checked_token(text: str, origin: str) -> bytes:
    """Return the token as bytes. An error names its `origin`, and never the token itself."""
    token = text.strip()
    if not (0 < len(token) <= _MAX_TOKEN_BYTES and token.isascii() and token.isprintable() and " " not in token):
        raise InputError(
            f"{origin} is not a token, expected 1 to {_MAX_TOKEN_BYTES:,} ASCII characters with no space: "
            "make one with `openssl rand -hex 32`"
        )
    return token.encode()


def read_token(path: Path | None) -> bytes | None:
    """Read the token from a file, or else from the environment. An empty one is an error, not an open server."""
    if path is not None:
        return checked_token(decoded(read_limited(path, _MAX_FILE_BYTES, InputError)), f"the content of {path}")
    return checked_token(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE) if TOKEN_VARIABLE in os.environ else None


def read_pem(path: Path) -> bytes:
    return read_limited(path, _MAX_FILE_BYTES, InputError)


def check_authorization(token: bytes, header: bytes | None) -> None:
    scheme, _, given = (header or b"").strip().partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), token):
        problem = "needs a token" if header is None else "does not accept this token"
        raise ServerError("UNAUTHENTICATED", f"this server {problem}: send the header `authorization: Bearer TOKEN`")
