"""The HTTP routes. All but inference call a gRPC handler, and convert its messages to and from JSON."""

import base64
import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, cast
from urllib.parse import unquote

from trtserve.core.errors import InputError, ServerError
from trtserve.core.option_names import option
from trtserve.protocol.auth import TokenCheck, check_authorization
from trtserve.protocol.calls import Call, Outcome, Route
from trtserve.protocol.messages import INFERENCE_SERVICE, Message, as_document
from trtserve.server.api.rest.documents import check_json_size, expect, parse_object, set_parameters
from trtserve.server.api.rest.exchange import (
    ACTION,
    QUERY,
    Body,
    Endpoint,
    Headers,
    HttpError,
    Reply,
    dumped,
    wrong_method,
)
from trtserve.server.api.rest.openai_api import EMBEDDINGS, is_openai_path, models_reply
from trtserve.server.api.rest.settings import SETTINGS_CALLS, read_settings, settings_document

Infer = Callable[[str, str, Headers, Body, Call], None]  # It gets the model's name and version first.
_MODEL = r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_REPOSITORY = r"/v2/repository(?:/(?P<repository_name>[^/]+))?"
_REGION = r"(?:/region/(?P<name>[^/]+))?"
# Each named group of a path fills the request's field of the same name.
_PATHS = (
    (b"POST", f"{_MODEL}/(?:infer|(?P<action>generate|generate_stream))", "ModelInfer"),
    (b"GET", "/v2/?", "ServerMetadata"),
    (b"GET", "/v2/health/live", "ServerLive"),
    (b"GET", "/v2/health/ready", "ServerReady"),
    (b"GET", "/v2/models/stats", "ModelStatistics"),
    (b"GET", _MODEL, "ModelMetadata"),
    (b"GET", f"{_MODEL}/ready", "ModelReady"),
    (b"GET", f"{_MODEL}/config", "ModelConfig"),
    (b"GET", f"{_MODEL}/stats", "ModelStatistics"),
    (b"POST", f"{_REPOSITORY}/index", "RepositoryIndex"),
    (b"POST", f"{_REPOSITORY}/models/(?P<model_name>[^/]+)/load", "RepositoryModelLoad"),
    (b"POST", f"{_REPOSITORY}/models/(?P<model_name>[^/]+)/unload", "RepositoryModelUnload"),
    (b"GET", f"/v2/systemsharedmemory{_REGION}/status", "SystemSharedMemoryStatus"),
    (b"POST", f"/v2/systemsharedmemory{_REGION}/register", "SystemSharedMemoryRegister"),
    (b"POST", f"/v2/systemsharedmemory{_REGION}/unregister", "SystemSharedMemoryUnregister"),
    (b"GET", f"/v2/cudasharedmemory{_REGION}/status", "CudaSharedMemoryStatus"),
    (b"POST", f"/v2/cudasharedmemory{_REGION}/register", "CudaSharedMemoryRegister"),
    (b"POST", f"/v2/cudasharedmemory{_REGION}/unregister", "CudaSharedMemoryUnregister"),
    *((each, "/v2(?:/models/(?P<model_name>[^/]+))?/trace/setting", "TraceSetting") for each in (b"GET", b"POST")),
    *((each, "/v2/logging", "LogSettings") for each in (b"GET", b"POST")),
    (b"POST", EMBEDDINGS, "ModelInfer"),
    (b"GET", "/v1/models(?:/(?P<name>.*))?", "RepositoryIndex"),
)
_IN_THE_BODY = {"ready": bool, "key": str, "offset": int, "byte_size": int, "device_id": int}
_MAX_BODY_BYTES, _MAX_PATH_BYTES, _REMEMBERED_PATHS = 64 << 10, 2048, 1024


class Routes:
    def __init__(self, grpc_routes: Mapping[str, Route], infer: Infer) -> None:
        self._routes = {name: grpc_routes[f"/{INFERENCE_SERVICE}/{name}"] for *_, name in _PATHS}
        self._infer = infer
        self._find = lru_cache(_REMEMBERED_PATHS)(self._match)

    def __call__(self, method: bytes, path: bytes, headers: Headers) -> Endpoint:
        if len(path) > _MAX_PATH_BYTES:
            raise HttpError(414, f"the path has {len(path):,} bytes, expected at most {_MAX_PATH_BYTES:,}")
        endpoint, token, changes_the_server = self._find(method, path)
        if token is not None:
            check_authorization(token, headers.get(b"authorization"))
        elif changes_the_server and b"origin" in headers:  # Any page that a user opens can post to their loopback.
            remedy = f"serve with {option('token_file')}"
            raise ServerError("PERMISSION_DENIED", f"a web page may do this only with a token: {remedy}")
        return endpoint

    def _match(self, method: bytes, path: bytes) -> tuple[Endpoint, bytes | TokenCheck | None, bool]:
        text, query = path.decode(errors="replace").partition("?")[0], path.partition(b"?")[2]
        allowed: list[str] = []
        for expected, pattern, name in _PATHS:
            if (found := re.fullmatch(pattern, text)) is None:
                continue
            if method != expected:
                allowed.append(expected.decode())
                continue
            route, fields = self._routes[name], {key: unquote(value) for key, value in found.groupdict("").items()}
            if pattern == EMBEDDINGS:
                return partial(_embeddings, self._infer), route.token, False
            if is_openai_path(path):
                return partial(_openai_models, route, fields["name"]), route.token, False
            if name == "ModelInfer":
                infer = partial(self._infer, fields["name"], fields["version"])
                more = {key: value for key, value in ((QUERY, query), (ACTION, fields["action"].encode())) if value}
                return partial(_with_headers, infer, more) if more else infer, route.token, False
            return partial(_through_grpc, method, name, route, fields), route.token, method == b"POST"
        if allowed:
            raise wrong_method(text, method, dict.fromkeys(allowed))
        if is_openai_path(path):
            raise ServerError(
                "NOT_FOUND", f"there is nothing at {text!r}: of OpenAI's API, try {EMBEDDINGS} or /v1/models"
            )
        raise ServerError("NOT_FOUND", f"there is nothing at {text!r}: try /v2, /v2/models/NAME/infer or {EMBEDDINGS}")


def _with_headers(infer: Endpoint, more: Headers, headers: Headers, body: Body, call: Call) -> None:
    infer({**headers, **more}, body, call)


def _embeddings(infer: Infer, headers: Headers, body: Body, call: Call) -> None:
    check_json_size(len(body), remedy="send fewer or shorter texts")
    infer("", "", {ACTION: b"embeddings"}, body, call)


def _openai_models(index: Route, name: str, headers: Headers, body: Body, call: Call) -> None:
    index.handler(index.request_type(), cast(Call, _JsonCall(call, partial(models_reply, name))))


class _JsonCall:
    """The part of `Call` that the gRPC handlers use. It converts their reply to JSON."""

    def __init__(self, call: Call, convert: Callable[[Message], Outcome]) -> None:
        self._call, self._convert, self.watch = call, convert, call.watch

    def finish(self, outcome: Outcome) -> None:
        self._call.finish(outcome if isinstance(outcome, Exception) else self._convert(outcome))


def _through_grpc(
    method: bytes, name: str, route: Route, fields: dict[str, str], headers: Headers, body: Body, call: Call
) -> None:
    request = route.request_type(**fields)
    check_json_size(len(body), _MAX_BODY_BYTES)
    body = bytes(body)
    document, known = parse_object(body) if body.strip() else {}, request.DESCRIPTOR.fields_by_name
    if name in SETTINGS_CALLS and method == b"POST":
        read_settings(name, document, request)
    if "parameters" in known:
        set_parameters(document, request)
    for key in _IN_THE_BODY.keys() & known.keys() & document.keys():
        try:
            setattr(request, key, expect(document[key], _IN_THE_BODY[key], repr(key)))
        except ValueError:
            raise InputError(f"{key!r} is out of range, expected text or a number from 0") from None
    if "raw_handle" in known and "raw_handle" in document:
        request.raw_handle = _raw_handle(document["raw_handle"])
    route.handler(request, cast(Call, _JsonCall(call, partial(_reply, name, fields))))


def _raw_handle(given: Any) -> bytes:
    text = expect(expect(given, dict, "'raw_handle'").get("b64"), str, "the 'b64' of 'raw_handle'")
    try:
        return base64.b64decode("".join(text.split()), validate=True)  # Triton's C++ client breaks the line.
    except ValueError:
        raise InputError("the 'b64' of 'raw_handle' is not base64, expected a CUDA IPC handle in it") from None


def _reply(name: str, fields: dict[str, str], message: Message) -> Outcome:
    if name in SETTINGS_CALLS:
        return Reply([dumped(settings_document(name, message))])
    document: Any = as_document(message)
    if name == "ServerLive" and not message.live:
        return HttpError(400, "the server is not live, because it has lost its GPU or a model is stuck: start it again")
    if name in ("ServerReady", "ModelReady") and not message.ready:  # Triton answers 400 too.
        return HttpError(400, f"the {name.removesuffix('Ready').lower()} is not ready")
    if name == "ModelReady":
        document = {"name": fields["name"], **document}
    elif name == "ModelConfig":
        document = document["config"]
    elif name == "RepositoryIndex":
        document = [{key: value for key, value in entry.items() if value} for entry in document["models"]]
    elif name.endswith("Status"):
        document = list(document.get("regions", {}).values())
    return Reply([] if document == {} else [dumped(document)])
