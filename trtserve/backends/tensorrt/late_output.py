"""An output whose shape is known only once the run is under way."""

import math
from typing import Any

from trtserve.backends.cuda.interface import Stream
from trtserve.backends.tensorrt.io_tensors import Port
from trtserve.backends.tensorrt.log import subclass
from trtserve.backends.tensorrt.staging import Staging
from trtserve.core.errors import ExecutionError
from trtserve.core.shapes import Shape
from trtserve.core.tensors import Array


class LateOutput:
    def __init__(self, port: Port, staging: Staging) -> None:
        self.port, self.staging = port, staging
        self.failure: ExecutionError | None = None  # TensorRT swallows what a callback raises.
        self._shape: Shape | None = None
        self._padding = 0

    def allocator(self, trt: Any) -> Any:
        def reallocate_output(_: Any, name: str, memory: int, size: int, alignment: int, stream: int = 0) -> int:
            try:
                address = self.staging.address(size + alignment)
            except ExecutionError as error:
                self.failure = error.with_traceback(None)
                return 0
            self._padding = -address % max(alignment, 1)
            return address + self._padding

        def notify_shape(_: Any, name: str, shape: Any) -> None:
            self._shape = tuple(shape)

        return subclass(
            trt.IOutputAllocator,
            reallocate_output=reallocate_output,
            reallocate_output_async=reallocate_output,
            notify_shape=notify_shape,
        )

    def forget(self) -> None:
        self._shape = self.failure = None

    def fetch(self, stream: Stream) -> Array:
        """A view that holds the values once the stream is synchronized."""
        if self._shape is None:
            raise ExecutionError(f"TensorRT gave no shape for output {self.port.name!r}: build the engine again")
        end = self._padding + math.prod(self._shape) * self.port.stored.itemsize
        content = self.staging.host(end)[self._padding :]
        if content.size and not self.staging.mapped:
            stream.download(content, self.staging.address(end) + self._padding)
        return content.view(self.port.stored).reshape(self._shape)
