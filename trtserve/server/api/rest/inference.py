"""The infer endpoint."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter_ns
from typing import Any

import numpy as np

from trtserve.core.errors import InputError
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array
from trtserve.processing.preprocessors.image_files import is_jpeg_or_png
from trtserve.protocol.calls import Call
from trtserve.server.api.rest.documents import QUICK_JSON_BYTES, check_json_size
from trtserve.server.api.rest.exchange import Headers
from trtserve.server.api.rest.replies import JsonWriter, id_member
from trtserve.server.api.rest.requests import Request, image_request, raw_request, read_request
from trtserve.server.metrics.statistics import OTHER
from trtserve.server.models.engine_model import EngineModel, RequestSpec
from trtserve.server.models.registry import ModelRegistry
from trtserve.server.scheduling.dynamic_batcher import ModelClosedError

JSON_LENGTH = b"inference-header-content-length"
_LEADING_ID = re.compile(rb'\{("id":"[ !#-\[\]-~]*",)(?=")')  # Where Triton's clients put it, with nothing to escape.
_MAX_KNOWN = 1024
_Key = tuple[str, str, bytes, int]  # The model, the version, the JSON behind the id, and the bytes behind the JSON.


@dataclass(frozen=True, slots=True)
class _Known:
    """As `templates` does for gRPC: a request that differs only in its id and its tensors' bytes is checked once."""

    order: RequestSpec
    tensors: tuple[tuple[str, Shape, np.dtype[Any]], ...]


class Inference:
    def __init__(self, registry: ModelRegistry) -> None:
        self._registry = registry
        self._known: dict[_Key, _Known] = {}
        self._reader = ThreadPoolExecutor(1, "trtserve-json")
        registry.listeners.append(self._forget)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def handle(self, name: str, version: str, headers: Headers, body: bytes, call: Call) -> None:
        received, json_size = perf_counter_ns(), _json_size(headers, body)
        if json_size and is_jpeg_or_png(body):  # No JSON starts like that.
            self._infer_image(name, version, body, received, call)
            return
        if json_size <= QUICK_JSON_BYTES:
            self._infer(name, version, body, json_size, received, call)
            return
        check_json_size(json_size)
        self._registry.get(name, version)
        call.may_run_models = False
        self._reader.submit(self._infer_aside, name, version, body, json_size, received, call)

    def _forget(self) -> None:
        self._known = {}

    def _infer_aside(self, name: str, version: str, body: bytes, json_size: int, received: int, call: Call) -> None:
        try:
            if not call.cancelled:
                self._infer(name, version, body, json_size, received, call)
        except Exception as error:
            call.finish(error)

    def _infer_image(self, name: str, version: str, body: bytes, received: int, call: Call) -> None:
        model = self._registry.get(name, version)
        order, inputs = _ordered(model, image_request(model.settings.interface, body))
        try:
            model.infer(order, inputs, b"", received, call, call.finish)
        except ModelClosedError:
            self._infer_image(name, version, body, received, call)

    def _infer(self, name: str, version: str, body: bytes, json_size: int, received: int, call: Call) -> None:
        found = _LEADING_ID.match(body, 0, json_size)
        key = name, version, body[found.end() if found else 1 : json_size], len(body) - json_size
        if body[:1] == b"{" and (known := self._known.get(key)) is not None:
            order, inputs, request_id = known.order, _arrays(known, body, json_size), found[1] if found else b""
        else:
            order, inputs, request_id = self._check(key, body, json_size, received)
        try:
            order.model.infer(order, inputs, request_id, received, call, call.finish)
        except ModelClosedError:
            self._infer(name, version, body, json_size, received, call)

    def _check(
        self, key: _Key, body: bytes, json_size: int, received: int
    ) -> tuple[RequestSpec, dict[str, Array], bytes]:
        known = self._known  # First, so that what is learned of a model is dropped when that is replaced.
        model, tail = self._registry.get(*key[:2]), memoryview(body)[json_size:]
        try:
            request = read_request(body[:json_size], tail) if json_size else raw_request(model.settings.interface, tail)
        except Exception as error:
            model.record_failure(error, OTHER, received)
            raise
        order, inputs = _ordered(model, request)
        is_fixed = request.is_all_binary and all(array.dtype.kind not in "Ob" for array in inputs.values())
        may_hide_an_id = b'"id"' in key[2] or b"\\" in key[2]
        if is_fixed and json_size <= QUICK_JSON_BYTES and body.startswith(b'{"') and not may_hide_an_id:
            if len(known) >= _MAX_KNOWN:
                known.clear()
            known[key] = _Known(order, tuple((name, array.shape, array.dtype) for name, array in inputs.items()))
        return order, {name: _aligned(array) for name, array in inputs.items()}, id_member(request.message.id)


def _ordered(model: EngineModel, request: Request) -> tuple[RequestSpec, dict[str, Array]]:
    order, inputs = model.check(request.message, request.raws)
    forms = [(each, request.binary_by_output.get(each.name, request.binary_by_default)) for each in order.outputs]
    writer = JsonWriter(model.name, model.version, forms)
    # Writing numbers as text can take far longer than a quick run.
    return replace(order, writer=writer, kind=None if writer.writes_numbers else order.kind), inputs


def _json_size(headers: Headers, body: bytes) -> int:
    if (given := headers.get(JSON_LENGTH)) is None:
        if not body:
            raise InputError("the request has no body, expected JSON")
        return len(body)
    if not (given.isdigit() and len(given) < 20 and int(given) <= len(body)):
        raise InputError(
            f"Inference-Header-Content-Length is {given[:40]!r}, expected 0 to the body's {len(body):,} bytes"
        )
    return int(given)


def _arrays(known: _Known, body: bytes, place: int) -> dict[str, Array]:
    arrays = {}
    for name, shape, dtype in known.tensors:
        arrays[name] = array = _aligned(np.ndarray(shape, dtype, body, place))
        place += array.nbytes
    return arrays


def _aligned(array: Array) -> Array:
    """A CPU kernel may count on it."""
    return array if array.flags.aligned else array.copy()
