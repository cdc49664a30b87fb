"""Time the layers of a sample of real traffic.

A sampled batch is run again under the profiler, on a separate thread and context, so its requests do not wait for that.
"""

import logging
import threading
import time

from trtserve.core.errors import TrtserveError
from trtserve.core.tensors import Arrays
from trtserve.processing.postprocessors.base import Postprocess
from trtserve.runtime.loaded import LoadedContext, LoadedEngine
from trtserve.runtime.processing_times import Rows, time_postprocessing
from trtserve.server.metrics.statistics import Samples
from trtserve.server.scheduling.base import Batch, InferenceRequest
from trtserve.server.scheduling.batch import Layout, merged

log = logging.getLogger("trtserve")
_PAUSE_FACTOR = 4  # The profiler works for at most a fifth of the time.


class LayerSampler:
    def __init__(self, name: str, engine: LoadedEngine, share: float, layout: Layout | None) -> None:
        self._merged = merged if layout is None else layout.merged
        self.share = self._default_share = share
        self.samples = Samples()
        self._name, self._engine = name, engine
        self._context: LoadedContext | None = None
        self._credit, self._sample_all_until, self._paused_until = 1.0, 0.0, 0.0
        self._has_failed = self._closed = False
        self._busy = threading.Lock()

    def sample_all(self, seconds: float) -> None:
        """Sample every batch that finds the profiler free, for the next `seconds`."""
        self._sample_all_until = max(self._sample_all_until, time.monotonic() + seconds)
        self.share = 1

    def offer(self, batch: Batch, compute_ns: int) -> None:
        """Sample this batch if one is due. It takes no lock, since a race changes only which batch is sampled."""
        now = time.monotonic()
        if now > self._sample_all_until:
            self.share = self._default_share
        self._credit = min(1, self._credit + self.share)
        is_due = self.share and self._credit == 1 and now >= self._paused_until and not self._closed
        if is_due and all(map(_has_its_times, batch)) and self._busy.acquire(blocking=False):
            self._credit = 0
            preprocessing = tuple(row for request in batch for row in request.preprocessing)
            arguments = [request.inputs for request in batch], compute_ns, preprocessing, batch[0].traits.postprocess
            threading.Thread(target=self._sample, args=arguments, name="trtserve-sampler", daemon=True).start()

    def close(self, deadline: float) -> bool:
        """Stop sampling, and any sample's run. Returns whether that ended by this `time.monotonic`."""
        self._closed = True
        if self._context is not None:
            self._context.runner.is_stopped = True
        if is_idle := self._busy.acquire(timeout=max(0, deadline - time.monotonic())):
            self._busy.release()
        return is_idle

    def _sample(
        self, requests: list[Arrays], compute_ns: int, processing: Rows, postprocess: Postprocess | None
    ) -> None:
        started = time.monotonic()
        try:
            inputs = self._merged(requests)
            self._context = self._context or self._engine.create_context()
            if self._closed:
                return
            layer_ms: dict[tuple[str, tuple[str, ...]], float] = {}
            trace = self._context.runner.trace(inputs, 1)
            for layer in trace.layers:
                layer_ms[layer.name, layer.nodes] = layer_ms.get((layer.name, layer.nodes), 0) + layer.ms
            if postprocess is not None:
                processing += time_postprocessing(self._engine.info, postprocess, trace.outputs, inputs, 1)
            shapes = {name: each.shape for name, each in inputs.items()}
            self.samples += Samples(1, compute_ns / 1e6, layer_ms, shapes, processing)
        except (TrtserveError, OSError, MemoryError) as error:
            if not (self._has_failed or self._closed):
                self._has_failed = True
                log.warning("%r: its layers cannot be sampled: %s", self._name, str(error), extra={"model": self._name})
        finally:
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)
            self._busy.release()


def _has_its_times(request: InferenceRequest) -> bool:
    """A request that was preprocessed before sampling began has none, and would lower the means."""
    return bool(request.preprocessing) or not request.traits.needs_preprocessing
