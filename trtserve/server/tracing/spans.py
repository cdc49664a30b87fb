"""The spans of a sampled request, and W3C's trace context. This file needs no OpenTelemetry package."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from random import Random
from time import perf_counter_ns
from typing import Any, Protocol

from trtserve.core.timing import LayerTime, is_processing

OK = "OK"
_MAX_LAYERS = 1000  # Of more, only the slowest get spans.
_MAX_STATE_BYTES = 512
_TRACEPARENT = re.compile(
    rb"(?:00|(?!00|ff)(?P<later>[0-9a-f]{2}))-([0-9a-f]{32})-([0-9a-f]{16})-([0-9a-f]{2})(?(later)(-.*)?)"
)
_PRINTABLE = re.compile(rb"[!-~]([ -~]*[!-~])?")
_random = Random()  # A program that seeds the shared generator would repeat its ids.


@dataclass(frozen=True, slots=True)
class TraceContext:
    trace_id: int
    span_id: int  # 0 stands for the parent of a trace's first span.
    is_sampled: bool = True
    state: bytes = b""

    @classmethod
    def new(cls) -> "TraceContext":
        return cls(_random.getrandbits(128) or 1, 0)

    @classmethod
    def parse(cls, traceparent: bytes | None, tracestate: bytes | None = None) -> "TraceContext | None":
        """None for a malformed header, which W3C says to ignore."""
        if not traceparent or (found := _TRACEPARENT.fullmatch(traceparent.strip())) is None:
            return None
        trace_id, span_id, flags = (int(digits, 16) for digits in found.group(2, 3, 4))
        state = (
            tracestate
            if tracestate and len(tracestate) <= _MAX_STATE_BYTES and _PRINTABLE.fullmatch(tracestate)
            else b""
        )
        return cls(trace_id, span_id, bool(flags & 1), state) if trace_id and span_id else None

    def child(self) -> "TraceContext":
        return TraceContext(self.trace_id, _random.getrandbits(64) or 1, self.is_sampled, self.state)

    def headers(self) -> tuple[tuple[str, str], ...]:
        parent = "traceparent", f"00-{self.trace_id:032x}-{self.span_id:016x}-{self.is_sampled:02x}"
        return (parent, ("tracestate", self.state.decode())) if self.state else (parent,)


class Times(Protocol):
    """A model's `Timing`."""

    inputs_ready: int
    queue_ns: int
    compute_ns: int
    layers: Sequence[LayerTime] | None


Export = Callable[["Span"], None]
exports_in_process: list[Export] = []  # A worker has one, for the spans of the requests that other workers send it.


class Span:
    """A request, or one model's call to another. Its stages become spans later, on the exporter's thread."""

    def __init__(self, model: str, parent: TraceContext, export: Export | None) -> None:
        self.model, self.parent, self.context = model, parent, parent.child()
        self.attributes: dict[str, str | int] = {}
        self.started, self.ended, self.status, self.is_request = perf_counter_ns(), 0, OK, True
        self._export, self._has_stages = export, False
        self._preprocessed_from: int | None = None
        self._first_stage = "preprocess"
        self._times: Times | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.context,)

    def step(self, model: str) -> "Span":
        """Start the span of a call to a model, such as an ensemble's step."""
        span = Span(model, self.context, self._export)
        span.is_request = False
        return span

    def submitted(self, model: Any, traits: Any) -> None:
        """The request is valid, and goes to this `Model` with these `RequestTraits`."""
        self.model = model.name
        self.attributes |= {"trtserve.model_version": model.version, "trtserve.rows": traits.rows}
        self._has_stages = not model.settings.config.HasField("ensemble_scheduling")  # Its steps have them.
        self._preprocessed_from = perf_counter_ns() if traits.needs_preprocessing else None
        self._first_stage = "preprocess" if model.signature.text is None else "tokenize"

    def end(self, status: str, times: Times | None = None) -> None:
        if not self.ended and self._export is not None:
            self.ended, self.status, self._times = perf_counter_ns(), status, times
            self._export(self)

    def stages(self) -> Iterator[tuple[str, int, int]]:
        """The name, the start and the end of each stage. A reply from the response cache has none."""
        if (times := self._times) is None or not (self._has_stages and times.compute_ns):
            return
        if self._preprocessed_from is not None:
            yield self._first_stage, self._preprocessed_from, times.inputs_ready
        yield "queue", times.inputs_ready, (started := times.inputs_ready + times.queue_ns)
        yield "compute", started, started + times.compute_ns

    def layers(self, start: int) -> Iterator[tuple[str, int, int]]:
        """As `stages`. Only the layers' lengths are measured, so they are laid end to end."""
        layers = [each for each in (self._times and self._times.layers) or () if not is_processing(each)]
        shown = set(sorted(range(len(layers)), key=lambda index: -layers[index].ms)[:_MAX_LAYERS])
        for index, layer in enumerate(layers):
            end = start + round(layer.ms * 1e6)
            if index in shown:
                yield layer.name, start, end
            start = end

    @property
    def size(self) -> int:
        """Roughly how many spans it stands for."""
        return 4 + min(len((self._times and self._times.layers) or ()), _MAX_LAYERS)


def _received(context: TraceContext) -> Span:
    """Another worker's span, as the parent of the calls that are made in this one."""
    span = Span("", context, next(iter(exports_in_process), None))
    span.context = context
    return span
