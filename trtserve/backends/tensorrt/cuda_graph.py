"""Capture a run as a CUDA graph and replay it while the shapes repeat, so that one launch runs every kernel."""

import gc
import threading
from collections.abc import Callable

from trtserve.backends.cuda.interface import CudaGraph, CudaStream

_MIN_RUNS_BEFORE_CAPTURE, _MAX_RUNS_BEFORE_CAPTURE = 2, 1024
_WORTHWHILE_LAUNCHES = 16
_capturing = threading.Lock()


class CudaGraphCache:
    """Holds one graph, for the context's current shapes, because a graph depends on the context's state.

    Capturing costs several runs. Each time the shapes change before a graph pays off, the next capture waits longer.
    """

    def __init__(self, stream: CudaStream, *, enabled: bool) -> None:
        self.enabled = enabled
        self._stream = stream
        self._graph: CudaGraph | None = None
        self._runs_before_capture = _MIN_RUNS_BEFORE_CAPTURE
        self._count = 0  # Runs with these shapes, or launches of the graph once it exists.

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def reset(self) -> None:
        graph, self._graph = self._graph, None
        if graph is not None:
            backoff = min(2 * self._runs_before_capture, _MAX_RUNS_BEFORE_CAPTURE)
            self._runs_before_capture = _MIN_RUNS_BEFORE_CAPTURE if self._count >= _WORTHWHILE_LAUNCHES else backoff
            graph.close()
        self._count = 0

    def prepare(self, enqueue: Callable[[], bool]) -> bool:
        """Capture if it is time, and return whether to `launch`. A shape's first run cannot be captured."""
        self._count += 1
        if self._graph is None and self.enabled and self._count > self._runs_before_capture:
            self._capture(enqueue)
        return self._graph is not None

    def launch(self) -> None:
        assert self._graph is not None
        self._graph.launch()

    def _capture(self, enqueue: Callable[[], bool]) -> None:
        # Garbage collection could close another context and free its memory, which would invalidate the capture.
        with _capturing:
            collects = gc.isenabled()
            gc.disable()
            try:
                self._stream.begin_capture()
                try:
                    queued = enqueue()
                finally:
                    graph = self._stream.end_capture()
            finally:
                if collects:
                    gc.enable()
        if graph is not None and queued:
            self._graph, self._count = graph, 0
            return
        self.enabled = False  # The model has a Loop, an If, or a plugin that synchronizes.
        if graph is not None:
            graph.close()
