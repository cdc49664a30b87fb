"""One tokenized request, on its way through the scheduler in parts that each hold texts of like length."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Arrays
from trtserve.core.timing import in_order, summed
from trtserve.processing.preprocessors.tokens import join_texts, split_texts
from trtserve.server.memory_budget import SMALL_BYTES, MemoryBudget
from trtserve.server.metrics.statistics import OTHER
from trtserve.server.models.base import ForwardingResponder, ReplyParameters, Responder, Timing
from trtserve.server.scheduling.base import InferenceRequest

INPUT_TOKENS = "input_tokens"  # The reply parameter that counts a request's tokens, without any padding.
Part = tuple[Sequence[int], InferenceRequest]  # The indexes of some of a request's texts, and a request for them.


class TextRequest:
    """A part is queued only when an earlier one has run, so other clients' texts take turns with a large request's.

    It is also the `Caller` of its parts, so that a part's failure cancels the others.
    """

    may_run_models = False

    def __init__(
        self,
        info: EngineInfo,
        parts: Sequence[Part],
        lengths: Sequence[int],
        responder: Responder,
        memory: MemoryBudget,
        schedule: Callable[[InferenceRequest, Responder], None],
        on_end: Callable[[], None],
    ) -> None:
        self._info, self._waiting, self._lengths = info, deque(parts), lengths
        self._responder, self._memory, self._schedule, self._on_end = responder, memory, schedule, on_end
        self._names, self._caller = parts[0][1].traits.parameters.outputs, parts[0][1].caller
        self._token_axes = info.text.token_axes if info.text else {}
        self._rows: dict[int, Arrays] = {}  # The outputs of each text, by its index.
        self._timings: list[Timing] = []
        self._lock, self._has_failed = threading.Lock(), False

    @property
    def cancelled(self) -> bool:
        return self._has_failed or self._caller.cancelled

    def watch(self, on_close: Callable[[], None] | None = None) -> None:
        """The model has watched the real caller."""

    def defer(self, work: Callable[[], None]) -> None:
        work()

    def start(self, at_once: int) -> None:
        for _ in range(at_once):
            self._schedule_next()

    def add_result(self, indexes: Sequence[int], outputs: Arrays, timing: Timing) -> None:
        asked = {name: outputs[name] for name in self._names or outputs}
        is_only_row = len(self._lengths) == 1 and all(array.shape[:1] == (1,) for array in asked.values())
        if is_only_row and not any(map(self._token_axes.get, asked)):
            return self._send(asked, timing)  # Most requests have nothing to cut or to join.
        try:
            rows = split_texts(self._info, asked, [self._lengths[index] for index in indexes])
        except Exception as error:  # The context's thread must survive it.
            return self.fail(error, OTHER)
        with self._lock:
            if self._has_failed:
                return None
            self._rows.update(zip(indexes, rows, strict=True))
            self._timings.append(timing)
            is_complete = len(self._rows) == len(self._lengths)
        if not is_complete:
            return self._schedule_next()
        try:
            outputs = self._joined()
        except Exception as error:
            return self.fail(error, OTHER)
        return self._send(outputs, _joined_timing(self._timings) if self._timings[1:] else timing)

    def fail(self, error: Exception, reason: str) -> None:
        with self._lock:
            had_failed, self._has_failed = self._has_failed, True
            self._waiting.clear()
            self._rows.clear()
        if not had_failed:
            self._on_end()
            self._responder.fail(error, reason)

    def _send(self, outputs: Arrays, timing: Timing) -> None:
        self._on_end()
        self._responder.send(outputs, timing, parameters={INPUT_TOKENS: sum(self._lengths)})

    def _schedule_next(self) -> None:
        with self._lock:
            if not self._waiting:
                return
            indexes, part = self._waiting.popleft()
        part.caller = self
        self._schedule(part, _PartResponder(self, indexes, self._responder))

    def _joined(self) -> Arrays:
        rows = [self._rows.pop(index) for index in range(len(self._lengths))]
        longest = rows[self._lengths.index(max(self._lengths))]
        if (size := len(rows) * sum(array.nbytes for array in longest.values())) < SMALL_BYTES:
            return join_texts(rows)
        with self._memory.hold(size, "the reply's outputs"):
            outputs = join_texts(rows)
        self._memory.count_outputs(outputs)
        return outputs


def _joined_timing(timings: Sequence[Timing]) -> Timing:
    """The compute time lasts from the start of the first run to the end of the last. Each layer's times are summed."""
    ready = min(each.inputs_ready for each in timings)
    starts = [each.inputs_ready + each.queue_ns for each in timings]
    end = max(start + each.compute_ns for start, each in zip(starts, timings, strict=True))
    if timings[0].layers is None:
        return Timing(ready, min(starts) - ready, end - min(starts))
    compute_ns = sum(each.compute_ns for each in timings)
    layers = in_order(summed(layer for each in timings for layer in each.layers or ()))
    return Timing(ready, max(end - ready - compute_ns, 0), compute_ns, layers)


class _PartResponder(ForwardingResponder):
    def __init__(self, request: TextRequest, indexes: Sequence[int], responder: Responder) -> None:
        self._request, self._indexes, self.responder = request, indexes, responder

    def send(
        self, outputs: Arrays | None, timing: Timing, *, final: bool = True, parameters: ReplyParameters | None = None
    ) -> None:
        self._request.add_result(self._indexes, outputs or {}, timing)

    def fail(self, error: Exception, reason: str, *, final: bool = True) -> None:
        self._request.fail(error, reason)
