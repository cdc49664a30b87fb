"""Convert between JSON and protobuf messages, in the JSON form that Triton uses."""

import json
from typing import Any

from trtserve.core.errors import InputError
from trtserve.core.pacing import PIECE_BYTES, pieces
from trtserve.core.sizes import format_size
from trtserve.protocol.messages import Message
from trtserve.protocol.parameters import set_parameter
from trtserve.server.api.rest import large_json
from trtserve.server.api.rest.exchange import HttpError
from trtserve.server.api.rest.large_json import LongArray
from trtserve.server.api.slow_work import QUICK_BYTES

MAX_JSON_BYTES = 64 << 20  # As in Triton.
QUICK_JSON_BYTES = QUICK_BYTES
KSERVE_OBJECT = "an object as KServe v2 defines it"
_MAX_CONTAINERS = 1 << 21  # A parsed array or object takes twenty times its size in JSON.
_MAX_PARAMETERS = 256
_WORDS = {dict: "an object", list: "an array", str: "a string", int: "a whole number", bool: "true or false"}


def check_json_size(size: int, limit: int = MAX_JSON_BYTES, remedy: str = "send binary tensors") -> None:
    if size > limit:
        raise HttpError(413, f"the request has {size:,} bytes of JSON, expected at most {format_size(limit)}: {remedy}")


def parse_object(text: bytes, expected: str = KSERVE_OBJECT, *, has_unique_keys: bool = False) -> dict[str, Any]:
    """In long JSON, an array may be a `LongArray`."""
    hook, is_long = _with_unique_keys if has_unique_keys else None, len(text) > QUICK_JSON_BYTES
    if len(text) > _MAX_CONTAINERS and _count_containers(text) > _MAX_CONTAINERS:
        raise HttpError(413, f"the JSON has over {_MAX_CONTAINERS:,} arrays: send each tensor's data as one flat array")
    try:
        parsed = large_json.loads(text, hook) if is_long else json.loads(text, object_pairs_hook=hook)
        document: dict[str, Any] = expect(parsed, dict, "the request")
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"the request is not JSON ({error}), expected {expected}") from None
    return document


def _count_containers(text: bytes) -> int:
    count = 0
    for piece in pieces(len(text), PIECE_BYTES // 4):
        for mark in b"[{":
            if (first := text.find(mark, piece.start, piece.stop)) >= 0:  # This is far quicker than counting none.
                count += text.count(mark, first, piece.stop)
    return count


def is_array(value: Any) -> bool:
    return type(value) is list or type(value) is LongArray


def _with_unique_keys(members: list[tuple[str, Any]]) -> dict[str, Any]:
    document: dict[str, Any] = {}
    for name, value in members:
        if name in document:
            raise InputError(f"{name!r} is given more than once, expected once")
        document[name] = value
    return document


def expect(value: Any, kind: type, subject: str) -> Any:
    if type(value) is not kind and not (kind is list and is_array(value)):
        raise InputError(f"{subject} is {'missing' if value is None else 'of another type'}, expected {_WORDS[kind]}")
    return value


def set_parameters(holder: dict[str, Any], message: Message) -> None:
    if (given := holder.get("parameters")) is None:
        return
    if len(expect(given, dict, "'parameters'")) > _MAX_PARAMETERS:
        raise InputError(f"there are {len(given):,} parameters, expected at most {_MAX_PARAMETERS}")
    for name, value in given.items():
        set_parameter(message, name, value)
