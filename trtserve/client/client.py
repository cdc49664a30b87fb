"""`Client`, the blocking gRPC client."""

import time
from collections.abc import Generator, Mapping, Sequence
from typing import Any, TypeVar

import grpc

from trtserve.client import messages
from trtserve.client.base import BaseClient
from trtserve.client.channels import ChannelConfig
from trtserve.client.messages import Rpc
from trtserve.core.errors import ServerError
from trtserve.core.infer_result import InferResult
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import ShapesLike
from trtserve.core.timing import Profile
from trtserve.protocol.messages import Message

T = TypeVar("T")


class Client(BaseClient):
    """A thread-safe gRPC client. `infer` and `is_ready` work with any KServe v2 server, and `stream` with Triton.

    A failed call raises `ServerError`, and is never sent again. In every method, `timeout` is in seconds, and
    `version` selects a version of the model; without it, the server chooses, and trtserve takes the latest.

    Example:
        with trtserve.Client("localhost:8001") as client:
            outputs = client.infer("model", {"input": x})
        print(outputs["output"].argmax())
    """

    def _prepare(self) -> None:
        self._open_channel(grpc)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        request_id: str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> InferResult:
        """Run one inference, and return its outputs by name.

        Args:
            inputs: Arrays by input name. An input with built-in preprocessing also takes image files and frames.
            outputs: The names of the outputs to return. The default is all of them, except a detector's raw ones.
            request_id: Any text. The server returns it in `InferResult.request_id`.
            priority: One of the `priority_levels` in the model's config.pbtxt, where 1 is the highest. None, 0, or a
                level that the model lacks means its `default_priority_level`.
            parameters: The request's parameters, such as a detector's `score`, `iou` and `max`.
            sequence_id: A number from 1, or text, that names the request's sequence on a model with
                `sequence_batching`. Wait for each reply before you send the sequence's next request.
            sequence_start, sequence_end: Whether the request is the first of its sequence, and whether the last.
            layer_times: Measure each layer on this request, into `InferResult.layer_times`.
        """
        sequence = sequence_id, sequence_start, sequence_end
        request = messages.infer_request(
            model, inputs, outputs, layer_times, version, request_id, priority, parameters, sequence
        )
        return self._send(Rpc("ModelInfer", request, messages.infer_result), timeout)

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        version: int | str | None = None,
        outputs: Sequence[str] | None = None,
        request_id: str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> Generator[InferResult, None, None]:
        """Send one request when the loop starts, and yield each of its replies. The keywords are those of `infer`.

        A decoupled model waits while the loop is behind. Leaving the loop cancels the request, and so does the
        first error, which is raised. `timeout` is for all the replies together.
        """
        sequence = sequence_id, sequence_start, sequence_end
        request = messages.infer_request(
            model, inputs, outputs, layer_times, version, request_id, priority, parameters, sequence
        )
        call = self._start_stream(request, timeout)
        try:
            for response in call:
                result, is_last = messages.streamed_result(response)
                if result is not None:
                    yield result
                if is_last:
                    return
        except grpc.RpcError as error:
            raise messages.server_error(error, self.address) from None
        finally:
            call.cancel()

    def is_ready(
        self, model: str | None = None, *, version: int | str | None = None, timeout: float | None = 5
    ) -> bool:
        """Return whether the server, or one of its models, is ready. False if the server cannot be reached."""
        return self._send(messages.is_ready(model, version), timeout)

    def engine_info(self, model: str, *, version: int | str | None = None, timeout: float | None = None) -> EngineInfo:
        """Return the `Engine.info` of a served model."""
        return self._send(messages.engine_info(model, version), timeout)

    def profile(
        self,
        model: str,
        inputs: Mapping[str, Any] | None = None,
        *,
        version: int | str | None = None,
        shapes: ShapesLike | None = None,
        runs: int | None = None,
        timeout: float | None = None,
    ) -> Profile:
        """Time each layer on the server, as `ExecutionContext.profile` does locally."""
        return self._send(messages.profile(model, version, inputs, shapes, runs), timeout)

    def sampled_profile(
        self, model: str, *, version: int | str | None = None, seconds: float = 0, timeout: float | None = None
    ) -> Profile:
        """Return the layer times of the server's real requests. Its `runs` is 0 if none was sampled.

        With `seconds`, sample for that long from now. Otherwise, return what `--sample-layers` has gathered so far.
        """
        before = self._send(messages.sample_layers(model, version, seconds), timeout)
        time.sleep(seconds)
        return self._send(messages.sampled_since(model, version, before), timeout) if seconds else before

    def load_model(self, model: str, *, timeout: float | None = None) -> None:
        """Have the server load one of its models, or reload it. Beyond localhost, this needs the control token."""
        self._send(messages.load_model(model), timeout)

    def unload_model(self, model: str, *, unload_dependents: bool = False, timeout: float | None = None) -> None:
        """Have the server unload a model, as `Server.unload_model` does. It needs the same rights as `load_model`."""
        self._send(messages.unload_model(model, unload_dependents=unload_dependents), timeout)

    def close(self) -> None:
        """Close the connection. The client cannot be used afterward."""
        self._channel.close()
        self._stubs = {}

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, rpc: Rpc[T], timeout: float | None) -> T:
        try:
            return rpc.parse(self._call(rpc.method, rpc.request, timeout))
        except ServerError as error:
            return rpc.on_error(error)

    def _call(self, method: str, request: Message, timeout: float | None) -> Message:
        stub, timeout = self._stub(method), messages.checked_timeout(timeout)
        try:
            return stub(request, timeout=timeout, metadata=self._destination.metadata)
        except grpc.RpcError as error:
            raise messages.server_error(error, self.address) from None


def channel_config(client: Client) -> ChannelConfig:
    """Internal: return a client's address and credentials, for code that opens connections of its own."""
    return client._destination


def call_method(client: Client, method: str, request: Message, timeout: float | None) -> Message:
    """Internal: send a protobuf request through one of the stubs, and return the response or raise `ServerError`."""
    return client._call(method, request, timeout)
