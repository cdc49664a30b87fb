"""The services' handlers. They take and return messages, so that any front end can carry them."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable

from trtserve.core.errors import ServerError
from trtserve.core.version import VERSION
from trtserve.protocol import details
from trtserve.protocol.messages import ENGINE_SERVICE, INFERENCE_SERVICE, Message, inference
from trtserve.serving import metadata
from trtserve.serving.model import MODEL_VERSION
from trtserve.serving.repository import Repository
from trtserve.serving.status import refusal

Handler = Callable[[Message], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_EXTENSIONS = ("model_configuration", "statistics", "layer_times")
_STREAM_WINDOW = 64  # Requests of one stream that may be in progress; the next is not read until one is answered.


class DataPlane:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._draining = False
        self._stream_readers: set[asyncio.Task[None]] = set()

    @property
    def ready(self) -> bool:
        return self.repository.ready and not self._draining

    def drain(self) -> None:
        """Read no more from streams. What was already accepted is still answered."""
        self._draining = True
        for reader in self._stream_readers:
            reader.cancel()

    def unary_handlers(self) -> dict[str, dict[str, Handler]]:
        """By service and method. A handler may raise anything; `refusal` makes a status of it."""
        return {
            INFERENCE_SERVICE: {
                "ServerLive": self.server_live,
                "ServerReady": self.server_ready,
                "ServerMetadata": self.server_metadata,
                "ModelReady": self.model_ready,
                "ModelMetadata": self.model_metadata,
                "ModelConfig": self.model_config,
                "ModelStatistics": self.model_statistics,
                "ModelInfer": self.model_infer,
            },
            ENGINE_SERVICE: {"GetEngine": self.get_engine, "Profile": self.profile},
        }

    async def server_live(self, request: Message) -> Message:
        return inference.ServerLiveResponse(live=True)

    async def server_ready(self, request: Message) -> Message:
        return inference.ServerReadyResponse(ready=self.ready)

    async def server_metadata(self, request: Message) -> Message:
        return inference.ServerMetadataResponse(name="trtserve", version=VERSION, extensions=_EXTENSIONS)

    async def model_ready(self, request: Message) -> Message:
        try:
            self.repository.get(request.name, request.version)
        except ServerError:
            return inference.ModelReadyResponse(ready=False)
        return inference.ModelReadyResponse(ready=not self._draining)

    async def model_metadata(self, request: Message) -> Message:
        return metadata.model_metadata(self.repository.get(request.name, request.version))

    async def model_config(self, request: Message) -> Message:
        model = self.repository.get(request.name, request.version)
        return inference.ModelConfigResponse(config=metadata.model_config(model))

    async def model_statistics(self, request: Message) -> Message:
        try:
            models = (
                [self.repository.get(request.name, request.version)]
                if request.name
                else self.repository.loaded.values()
            )
        except ServerError as error:  # Triton's status for this one call.
            raise ServerError("INVALID_ARGUMENT", str(error)) from None
        return inference.ModelStatisticsResponse(
            model_stats=[model.statistics.to_message(model.name, MODEL_VERSION) for model in models]
        )

    def model_infer(self, request: Message) -> Awaitable[Message]:
        return self.repository.get(request.model_name, request.model_version).infer(request)

    async def get_engine(self, request: Message) -> Message:
        return details.info_to_message(self.repository.get(request.name, request.version).info)

    async def profile(self, request: Message) -> Message:
        return await self.repository.get(request.name, request.version).profile(request)

    async def model_stream_infer(self, requests: AsyncIterator[Message], send: Send) -> None:
        """Requests run side by side, so that they can be merged, and are answered in order."""
        answers: asyncio.Queue[asyncio.Task[Message] | None] = asyncio.Queue()
        window = asyncio.Semaphore(_STREAM_WINDOW - 1)

        async def read() -> None:
            async for request in requests:
                answers.put_nowait(asyncio.create_task(self._stream_answer(request)))
                await window.acquire()

        reader = asyncio.create_task(read())
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        self._stream_readers.add(reader)
        if self._draining:
            reader.cancel()
        try:
            while (answer := await answers.get()) is not None:
                await send(await answer)
                window.release()
            if reader.cancelled():
                raise ServerError("UNAVAILABLE", "the server is shutting down: send the unanswered requests again")
            reader.result()
        finally:
            self._stream_readers.discard(reader)
            reader.cancel()
            while not answers.empty():
                if (answer := answers.get_nowait()) is not None:
                    answer.cancel()

    async def _stream_answer(self, request: Message) -> Message:
        try:
            response = await self.model_infer(request)
        except Exception as error:
            return inference.ModelStreamInferResponse(
                error_message=str(refusal(error)), infer_response={"id": request.id}
            )
        response.parameters["triton_final_response"].bool_param = True
        return inference.ModelStreamInferResponse(infer_response=response)
