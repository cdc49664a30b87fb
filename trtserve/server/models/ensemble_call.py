"""One pass through a stage of an ensemble, and one call of a step within it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from time import perf_counter_ns
from typing import TYPE_CHECKING

from trtserve.core.errors import ExecutionError, InputError, ServerError
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import COMPUTE, INPUT, OUTPUT, QUEUE, LayerTime, is_preprocessing, is_processing
from trtserve.protocol.status import refusal
from trtserve.server.models.base import ReplyParameters, Timing
from trtserve.server.models.ensemble_graph import Step
from trtserve.server.scheduling.base import RequestParameters

if TYPE_CHECKING:
    from trtserve.server.models.ensemble_request import EnsembleRequest

SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")


@dataclass(slots=True, eq=False)
class StepInputs:
    """The tensors that have arrived for a step. It alone holds them, so each is freed after its last reader."""

    parameters: RequestParameters
    arrays: dict[str, Array] = field(default_factory=dict)
    count: int = 0  # It includes the optional tensors that were left out.


@dataclass(slots=True, eq=False)
class Pass:
    """The first stage has one pass for a request. A later one has a pass for each reply of the step before it."""

    number: int  # Within its stage.
    size: int  # The bytes of the reply that began it.
    queue_ns: int = 0  # These two are sums along the chain of steps that ended last, so that parallel ones overlap.
    compute_ns: int = 0
    layers: tuple[LayerTime, ...] = ()
    arriving: dict[Step, StepInputs] = field(default_factory=dict)
    reply: StepInputs | None = None
    failure: tuple[Exception, str] | None = None
    has_ended: bool = False


class StepCall:
    """The `Responder` that a step's model answers to. It hands each outcome to the request's mailbox."""

    __slots__ = ("_before", "_request", "_started", "inputs", "is_started", "parameters", "stage_pass", "step")

    def __init__(self, request: "EnsembleRequest", step: Step, stage_pass: Pass, inputs: StepInputs) -> None:
        self._request, self.step, self.stage_pass = request, step, stage_pass
        self.inputs, self.parameters, self.is_started = inputs.arrays, inputs.parameters, False
        self._before, self._started = (stage_pass.queue_ns, stage_pass.compute_ns), perf_counter_ns()

    @property
    def is_open(self) -> bool:
        if self.step.is_stateful and not self.step.is_decoupled:  # Another step's failure must not end its sequence.
            return self._request.responder.is_open and not self._request.is_aborted
        return self._request.failure is None and self.stage_pass.failure is None and self._request.responder.is_open

    @property
    def request_id(self) -> str:
        return self._request.responder.request_id

    def on_admitted(self) -> None:
        self._request.post(self._request.start_call, self)

    def send(
        self, outputs: Arrays | None, timing: Timing, *, final: bool = True, parameters: ReplyParameters | None = None
    ) -> None:
        self._request.post(self._request.on_reply, self, outputs, timing, parameters, final)

    def fail(self, error: Exception, reason: str, *, final: bool = True) -> None:
        self._request.post(self._request.on_failure, self, error, reason, final)

    def when_ready(self, callback: Callable[[], None]) -> None:
        self._request.post(self._request.on_blocked, self, callback)

    def add_times(self, to: Pass, timing: Timing) -> None:
        (queue_ns, compute_ns), input_ns = self._before, max(timing.inputs_ready - self._started, 0)
        to.queue_ns, to.compute_ns = queue_ns + input_ns + timing.queue_ns, compute_ns + timing.compute_ns
        if self.parameters.layer_times:
            to.layers += tuple(self._layers(timing, input_ns))

    def _layers(self, timing: Timing, input_ns: int) -> Iterator[LayerTime]:
        label, layers = self.step.label, timing.layers
        if layers and layers[0].step:  # The step is an ensemble.
            yield from (replace(layer, step=f"{label}/{layer.step}") for layer in layers)
            return
        output_ns = perf_counter_ns() - self._started - input_ns - timing.queue_ns - timing.compute_ns
        before = [row for row in layers or () if is_preprocessing(row)]
        rest = [row for row in layers or () if not is_preprocessing(row)]
        # The step's processing has its own rows, so INPUT and OUTPUT hold only the remainder.
        input_ms = input_ns / 1e6 - sum(row.ms for row in before)
        output_ms = output_ns / 1e6 - sum(row.ms for row in rest if is_processing(row))
        rows = [
            LayerTime(INPUT, (), max(input_ms, 0)),
            *before,
            LayerTime(QUEUE, (), timing.queue_ns / 1e6),
            *(rest or [LayerTime(COMPUTE, (), timing.compute_ns / 1e6)]),
            LayerTime(OUTPUT, (), max(output_ms, 0)),
        ]
        yield from (replace(row, step=label) for row in rows)

    def passed_on(self, given: ReplyParameters | None) -> RequestParameters:
        """The parameters for the steps that read this reply. As in Triton, a reply may set the sequence's own."""
        if not given or given.keys().isdisjoint(SEQUENCE_PARAMETERS):
            return self.parameters
        identity = given.get("sequence_id", self.parameters.sequence_id)
        start, end = given.get("sequence_start", False), given.get("sequence_end", False)
        is_identity = isinstance(identity, str) or (type(identity) is int and identity >= 0)
        if not (is_identity and isinstance(start, bool) and isinstance(end, bool)):
            raise ExecutionError(
                f"its reply has the sequence_id {identity!r}, sequence_start {start!r} and sequence_end {end!r}, "
                "expected a number from 1 or text, and two booleans"
            )
        assert isinstance(identity, int | str)
        custom = {**self.parameters.custom, **dict(zip(SEQUENCE_PARAMETERS, (identity, start, end), strict=True))}
        return replace(self.parameters, sequence_id=identity, sequence_start=start, sequence_end=end, custom=custom)


def located(error: Exception, ensemble: str, step: Step) -> Exception:
    """The error with the step's name, and with the same status."""
    shown = refusal(error)
    message = f"in ensemble {ensemble!r}, {f'step {step.label!r}: ' if step.model else ''}{shown}"
    if isinstance(error, InputError):
        return InputError(message)
    is_fault = isinstance(error, ExecutionError) and shown.status == "INTERNAL"
    return ExecutionError(message) if is_fault else ServerError(shown.status, message)
