"""The methods of `Server` that run requests. Like `server.py`, it imports nothing heavy until one is called."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from trtserve.core.errors import InputError
from trtserve.core.option_names import option

if TYPE_CHECKING:
    from trtserve.core.infer_result import InferResult
    from trtserve.server.api.in_process import InProcessCaller, Keywords
    from trtserve.server.local_server import LocalServer


class InferenceMethods(ABC):
    def infer(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> "InferResult":
        """Run one request, batched with those of other threads and clients. The keywords are those of `Client.infer`.

        The inputs are not copied, so do not change them until the call returns.
        """
        from trtserve.server.api.in_process import InProcessCall

        call, sequence = InProcessCall(timeout), (sequence_id, sequence_start, sequence_end)
        self._submit(call, model, version, inputs, (outputs, priority, parameters, sequence, layer_times))
        return call.result()

    async def infer_async(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> "InferResult":
        """As `infer`, for asyncio. Cancelling the task cancels the request, and stops its run on the CPU."""
        from trtserve.server.api.in_process import InProcessCall

        call, sequence = InProcessCall(timeout), (sequence_id, sequence_start, sequence_end)
        self._submit(call, model, version, inputs, (outputs, priority, parameters, sequence, layer_times))
        return await call.result_async()

    def stream(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> "Generator[InferResult, None, None]":
        """Yield each reply to one request, as `Client.stream` does. Leaving the loop cancels the request."""
        from trtserve.server.api.in_process import InProcessStream

        call, sequence = InProcessStream(timeout), (sequence_id, sequence_start, sequence_end)
        self._submit(call, model, version, inputs, (outputs, priority, parameters, sequence, layer_times))
        try:
            while (reply := call.next()) is not None:
                yield reply
        finally:
            call.cancel()

    async def stream_async(
        self,
        model: str,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        version: int | str | None = None,
        priority: int | None = None,
        parameters: Mapping[str, Any] | None = None,
        sequence_id: int | str | None = None,
        sequence_start: bool = False,
        sequence_end: bool = False,
        layer_times: bool = False,
        timeout: float | None = None,
    ) -> "AsyncGenerator[InferResult, None]":
        """As `stream`, for `async for`."""
        from trtserve.server.api.in_process import InProcessStream

        call, sequence = InProcessStream(timeout), (sequence_id, sequence_start, sequence_end)
        self._submit(call, model, version, inputs, (outputs, priority, parameters, sequence, layer_times))
        try:
            while (reply := await call.next_async()) is not None:
                yield reply
        finally:
            call.cancel()

    def _submit(
        self,
        call: "InProcessCaller",
        model: str,
        version: int | str | None,
        inputs: Mapping[str, Any],
        keywords: "Keywords",
    ) -> None:
        if (registry := self._local_server("infer").registry) is None:
            raise InputError(f"with {option('workers')} the models run in other processes: call them with a Client")
        call.submit(registry, model, "" if version is None else str(version), inputs, keywords)

    @abstractmethod
    def _local_server(self, method: str) -> "LocalServer":
        """Return the server that runs in this process, or raise an error that says why `method` cannot be used."""
