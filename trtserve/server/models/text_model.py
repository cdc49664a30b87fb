"""The `Model` for an engine with a tokenizer. It takes texts as well as tensors, and batches different lengths."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import perf_counter_ns
from typing import Any

from trtserve.core.errors import ServerError
from trtserve.core.pacing import pause
from trtserve.core.tensors import Arrays
from trtserve.core.text_info import TEXT_INPUT
from trtserve.core.timing import TOKENIZE, LayerTime
from trtserve.processing.preprocessors.text import MAX_CHARACTERS
from trtserve.processing.preprocessors.tokens import Tokens, padded, rows_per_run
from trtserve.protocol.status import cancellation, overflow
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.memory_budget import SMALL_BYTES, Charge
from trtserve.server.metrics.statistics import OTHER, REJECTED
from trtserve.server.models.base import Responder
from trtserve.server.models.engine_model import EngineModel
from trtserve.server.models.signature import reshaped
from trtserve.server.models.text_input import check_bytes
from trtserve.server.models.text_request import Part, TextRequest
from trtserve.server.models.work_queues import WorkQueues
from trtserve.server.scheduling.base import (
    InferenceRequest,
    ModelClosedError,
    RequestParameters,
    RequestTraits,
    server_stopped,
)
from trtserve.server.scheduling.padding import Paddable, PaddedLayout

_FULL = "the model has {} of texts to tokenize"
_PADDABLE = "paddable"  # The merge key of requests that may differ in length.
_INLINE_BYTES = 2 << 10  # Tokenizing this much takes about as long as a switch to another thread and back.
_TEXT_OVERHEAD_BYTES = 64  # Any text takes as long as this many more bytes would.
_CHUNK_BYTES = 16 << 10  # A cancellation is noticed after this much.
_WORK_FACTOR = 16  # Tokenizing takes about this many times as long as decoding a request of the same size.
_MEMORY_FACTOR = 128  # A generous estimate of the tokenizer's memory, for each character.
_work_queues = WorkQueues()  # Each model's queue limits bound them.


class TextModel(EngineModel):
    """A request stays open from `submit` until its reply, since it may have parts that are not yet queued."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        assert self.engine.info.text is not None
        self._text = self.engine.info.text
        self._padding = self._layout if isinstance(self._layout, PaddedLayout) else None
        self._shortest = self.engine.info.shape_ranges[self._text.ids_input].min[1]
        self._lock, self._is_closed = threading.Lock(), False
        self._open = self._tokenizing = self._tokenizing_bytes = 0

    def request_traits(self, inputs: Arrays, parameters: RequestParameters) -> RequestTraits:
        if (texts := inputs.get(TEXT_INPUT)) is None:
            return replace(super().request_traits(inputs, parameters), cost_key=None)
        priority, timeout_ns = self.settings.scheduling.resolve(parameters.priority, parameters.timeout_us)
        return RequestTraits(
            parameters=parameters,
            rows=len(texts),
            priority=priority,
            timeout_ns=timeout_ns,
            task=(self._padding or LoadedContext).trace if parameters.layer_times else None,
            needs_preprocessing=True,
            postprocess=self.engine.output_stage.for_request(parameters.outputs, parameters.custom),
        )

    def _submit(self, request: InferenceRequest, responder: Responder) -> None:
        if not request.traits.needs_preprocessing:
            return self._submit_tensors(request, responder)
        texts, config = request.inputs[TEXT_INPUT], self.settings.scheduling
        size = sum(map(len, texts.flat)) + _TEXT_OVERHEAD_BYTES * texts.size  # Counting true bytes may take long.
        request.caller.watch()
        is_inline, rejection = size <= _INLINE_BYTES, None
        with self._lock:
            if self._is_closed:
                raise ModelClosedError
            if not is_inline:
                limits = config.max_requests, config.max_bytes
                rejection = overflow(_FULL, self._tokenizing, self._tokenizing_bytes, size, *limits)
                if rejection is None:
                    self._tokenizing, self._tokenizing_bytes = self._tokenizing + 1, self._tokenizing_bytes + size
            self._open += rejection is None
        if rejection is not None:
            return responder.fail(rejection, REJECTED)
        if is_inline:
            return self._start(request, responder, 0)
        start, fail = partial(self._start, request, responder, size), partial(responder.fail, reason=OTHER)
        return _work_queues.submit(_WORK_FACTOR * size, start, fail, is_bounded=False)

    def _submit_tensors(self, request: InferenceRequest, responder: Responder) -> None:
        """The build has checked padding only after whole rows, so tensors with a mask of their own get no more."""
        inputs = request.inputs = reshaped(request.inputs, self.signature.input_reshapes)
        traits, mask = request.traits, inputs.get(self._text.mask_input or "")
        rows, length = shape = inputs[self._text.ids_input].shape
        is_whole = mask is not None and (mask == 1).all() and all(each.shape == shape for each in inputs.values())
        if self._padding and traits.merge_key is not None and is_whole:
            request.inputs = Paddable(inputs, [length] * rows)
            request.traits = replace(traits, merge_key=_PADDABLE, length=self._padding.run_length(length))
        else:
            request.traits = replace(traits, length=length)
        self._scheduler.submit(request, partial(self._respond, responder, request.arrived))

    def _start(self, request: InferenceRequest, responder: Responder, waiting_bytes: int) -> None:
        memory = self._server.memory
        charge, failure = Charge(memory, "the texts' tokens"), None
        started = perf_counter_ns() if self._is_timed(request) else 0
        try:
            check_bytes(request.inputs[TEXT_INPUT])
            rows = self._tokenized(request) if waiting_bytes else self._encode(request, slice(0, None))
            parts = self._parts(request, rows, charge)
        except Exception as error:
            failure = error.with_traceback(None)
        if waiting_bytes:
            with self._lock:
                self._tokenizing, self._tokenizing_bytes = self._tokenizing - 1, self._tokenizing_bytes - waiting_bytes
        if failure is not None:
            self._end(charge)
            return responder.fail(failure, REJECTED if isinstance(failure, ServerError) else OTHER)
        if started:
            ms_per_text = (perf_counter_ns() - started) / 1e6 / len(rows)
            for indexes, part in parts:
                part.preprocessing = (LayerTime(TOKENIZE, (), ms_per_text * len(indexes)),)
        lengths, on_end = [len(row.ids) for row in rows], partial(self._end, charge)
        whole = TextRequest(self.engine.info, parts, lengths, responder, memory, self._schedule, on_end)
        # The profiler holds the GIL as it starts on one part, which would count as another's postprocessing.
        return whole.start(at_once=1 if request.traits.parameters.layer_times else len(self._instances))

    def _encode(self, request: InferenceRequest, chunk: slice) -> list[Tokens]:
        assert self.engine.tokenizer is not None
        truncate: Any = request.traits.parameters.custom.get("truncate")  # The tokenizer checks its type.
        items = [tuple(row) if row[1:] else row[0] for row in request.inputs[TEXT_INPUT][chunk].tolist()]
        return self.engine.tokenizer.encode(items, truncate, chunk.start)

    def _tokenized(self, request: InferenceRequest) -> list[Tokens]:
        rows: list[Tokens] = []
        for chunk, size in _chunks(request.inputs[TEXT_INPUT].tolist()):
            if request.caller.cancelled:
                raise cancellation()
            if self._instances[0].is_aborted:
                raise server_stopped()
            with self._server.memory.hold(_MEMORY_FACTOR * size, "tokenizing the texts"):
                rows += self._encode(request, chunk)
            pause()
        return rows

    def _parts(self, request: InferenceRequest, rows: Sequence[Tokens], charge: Charge) -> list[Part]:
        """Sort the texts by length, and cut them into requests that each fit a batch."""
        config, padding, traits, parts = self.settings.scheduling, self._padding, request.traits, list[Part]()
        lengths = [max(len(row.ids), self._shortest) for row in rows]
        lengths = lengths if padding is None else list(map(padding.run_length, lengths))
        if (size := 8 * len(self.engine.info.inputs) * sum(lengths)) >= SMALL_BYTES:
            charge.grow(size)
        assert config.tokens is not None
        for indexes in config.tokens.groups(lengths, config.max_rows or rows_per_run(self.engine.info)):
            if size >= SMALL_BYTES:
                pause()
            inputs = padded(self.engine.info, [rows[index] for index in indexes])
            merge_key: Hashable = None
            if config.max_rows and not traits.task:
                merge_key = _PADDABLE if padding else self._engine_validator.merge_key(inputs)
            own = replace(
                traits,
                rows=len(inputs.contexts),
                size=0 if parts else size,  # The first part stands for the whole request in the queue's limits.
                timeout_ns=0 if parts else traits.timeout_ns,
                merge_key=merge_key,
                length=lengths[indexes[-1]],
            )
            inputs = Paddable(inputs, inputs.contexts) if padding else inputs
            part = InferenceRequest(inputs, own, request.caller, request.arrived, is_admitted=bool(parts))
            parts.append((indexes, part))
        return parts

    def _schedule(self, part: InferenceRequest, responder: Responder) -> None:
        with suppress(ModelClosedError):  # Another part has just failed, which has ended the request.
            self._scheduler.submit(part, partial(self._respond, responder, perf_counter_ns()), is_watched=True)

    def _end(self, charge: Charge) -> None:
        charge.release()
        with self._lock:
            self._open -= 1
            is_last = self._is_closed and not self._open
        if is_last:
            super().close()

    def _queues(self) -> list[tuple[int, int]]:
        return [*super()._queues(), (self._tokenizing, self._tokenizing_bytes)]

    def close(self) -> None:
        with self._lock:
            self._is_closed, is_idle = True, not self._open
        self.drain()
        if is_idle:
            super().close()


def _chunks(rows: Sequence[Sequence[str]]) -> Iterator[tuple[slice, int]]:
    """Consecutive rows of about `_CHUNK_BYTES`, and how many of their characters the tokenizer may read."""
    start = size = 0
    for end, row in enumerate(rows, 1):
        size += sum(min(len(text), MAX_CHARACTERS) for text in row) + _TEXT_OVERHEAD_BYTES
        if size >= _CHUNK_BYTES or end == len(rows):
            yield slice(start, end), size
            start, size = end, 0
