"""What the TensorRT backend needs of CUDA.

Everything lives on a GPU's primary context, which TensorRT uses too. Any thread may use any object, one thread at a
time, inside `with device:`. Nothing is freed by garbage collection: call `close`, once, inside `with device:`.
A failure raises what `errors.cuda_error` makes. After a fatal one, `with device:` and `close` may still be called.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]  # One-dimensional and contiguous.


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    capability: tuple[int, int]
    memory_bytes: int
    integrated: bool  # It shares the processor's memory, as on a Jetson.


class Memory(Protocol):
    """`address` is the GPU's."""

    @property
    def address(self) -> int: ...

    def close(self) -> None: ...


class PinnedMemory(Memory, Protocol):
    """Page-locked, and mapped so that the GPU reaches it at `address`. Drop every view of `array` before `close`."""

    @property
    def array(self) -> Bytes: ...


class Graph(Protocol):
    def launch(self) -> None:
        """Queue the captured work again, on the stream that captured it."""
        ...

    def close(self) -> None: ...


class Event(Protocol):
    def record(self) -> None:
        """Mark this point of the stream that made the event."""
        ...

    def ms_since(self, earlier: "Event") -> float:
        """After both were recorded and the stream was synchronized."""
        ...

    def close(self) -> None: ...


class Stream(Protocol):
    """It does not wait for the default stream. Copies are queued; their arrays are non-empty views of pinned memory."""

    @property
    def handle(self) -> int: ...

    def upload(self, address: int, source: Bytes) -> None: ...

    def download(self, target: Bytes, address: int) -> None: ...

    def synchronize(self) -> None:
        """Other Python threads run meanwhile."""
        ...

    def create_event(self) -> Event: ...

    def begin_capture(self) -> None:
        """Record what is queued instead of running it. Only where the device has `graphs`.

        This same thread must call `end_capture`, even if queueing raises, as it does once a capture is spoilt. To
        allocate or free memory in this thread spoils it; other threads may do as they like.
        """
        ...

    def end_capture(self) -> Graph | None:
        """None if something could not be captured. Either way the stream works as before."""
        ...

    def close(self) -> None: ...


class Device(Protocol):
    @property
    def gpu(self) -> Gpu: ...

    @property
    def graphs(self) -> bool:
        """Whether its streams can capture."""
        ...

    def __enter__(self) -> None:
        """Make the primary context current in this thread. Blocks may nest."""
        ...

    def __exit__(self, *exception: object) -> None:
        """Restore the context that was current before."""
        ...

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> Memory:
        """`size` is at least 1, and the address a multiple of 256."""
        ...

    def allocate_pinned(self, size: int) -> PinnedMemory: ...

    def create_stream(self) -> Stream: ...


class Driver(Protocol):
    @property
    def name(self) -> str:
        """The library and its version."""
        ...

    @property
    def cuda_version(self) -> tuple[int, int]:
        """The newest CUDA that the installed driver runs."""
        ...

    @property
    def gpus(self) -> tuple[Gpu, ...]: ...

    def device(self, index: int) -> Device:
        """The same object each time. Its primary context is retained on first use, for the life of the process."""
        ...
