"""The `Scheduler` and `Instance` protocols, the requests that they take, and a scheduler's settings."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from trtserve.core.errors import ServerError
from trtserve.core.tensors import Arrays
from trtserve.core.timing import LayerTime
from trtserve.core.token_budget import TokenBudget
from trtserve.processing.postprocessors.base import Postprocess
from trtserve.protocol.calls import Caller
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.scheduling.sequence_config import SequenceConfig, SequenceId
from trtserve.server.tracing.spans import Span

LONGEST_WAIT_NS = 3600 * 10**9  # config.pbtxt allows longer times than a lock can wait.


class ModelClosedError(Exception):
    """The model was replaced or unloaded after a request had looked it up. The handler must look it up again."""


def server_stopped() -> ServerError:
    return ServerError("UNAVAILABLE", "the model was unloaded, or the server stopped, before the request could finish")


@dataclass(frozen=True, slots=True)
class RequestParameters:
    priority: int = 0  # 0 for the model's default.
    timeout_us: int = 0  # In the queue. 0 for the model's default.
    layer_times: bool = False
    outputs: Sequence[str] = ()  # Those that the reply will hold.
    custom: Mapping[str, object] = field(default_factory=dict)  # Any others, such as a detector's thresholds.
    sequence_id: SequenceId = 0  # 0 or "" for a request that is part of no sequence.
    sequence_start: bool = False
    sequence_end: bool = False
    span: Span | None = field(default=None, compare=False)  # If the request is traced. Its steps become children.


@dataclass(frozen=True, slots=True, kw_only=True)
class RequestTraits:
    """What a scheduler needs to know of a request. It depends only on shapes and parameters, so it can be cached."""

    parameters: RequestParameters = field(default_factory=RequestParameters)
    rows: int = 1
    size: int = 0  # Of the input tensors, in bytes.
    merge_key: Hashable = None  # Requests with equal keys may be batched together. None is never batched.
    cost_key: Hashable = None  # Requests with equal keys and rows take equal time. None never runs inline.
    priority: int = 0
    timeout_ns: int = 0  # The longest wait in the queue. 0 for no limit.
    task: Callable[[LoadedContext, Arrays], Any] | None = None  # It runs in place of a plain inference.
    needs_preprocessing: bool = False  # The one input holds texts, or encoded items such as JPEG files.
    length: int = 0  # Of each row, in tokens, for a model with a `TokenBudget`.
    postprocess: Postprocess | None = None  # The model applies it to the request's outputs.


# Gets a request, its result or its error, the start of its run (0 if it never ran), and the length of the run.
OnDone = Callable[["InferenceRequest", Any, int, int], None]


@dataclass(slots=True, eq=False)
class InferenceRequest:
    """A validated request. All times are from `perf_counter_ns`."""

    inputs: Arrays
    traits: RequestTraits
    caller: Caller
    arrived: int  # When the request reached the model. Queue timeouts count from here, so they include preprocessing.
    on_done: OnDone = field(init=False)  # The scheduler sets it.
    is_late: bool = False  # Its timeout has passed, and its queue policy is to delay it instead of rejecting it.
    is_admitted: bool = False  # It is a later part of a request that the queue has taken, so no limit applies.
    preprocessing: tuple[LayerTime, ...] = ()  # Timed only for `layer_times`, or while the model is sampled.


Batch = Sequence[InferenceRequest]
OnRun = Callable[[Batch, int, int], None]  # Gets the requests, the rows and the nanoseconds of a run that succeeded.


class Instance(Protocol):
    """Runs a model's batches, one at a time: an engine's execution context, or a Python model's process.

    One that can lose its internal state has the attribute `restarts`, and adds 1 to it before it runs anything else.
    """

    def execute(self, batch: Batch, on_run: OnRun) -> None:
        """Run the batch, and call each request's `on_done`. It returns when it can take the next, and never raises.

        Only a decoupled model may call `on_done` after it has returned.
        """
        ...


class Scheduler(Protocol):
    """Decides when a model's requests run, on which instance, and in which batch. It is thread-safe."""

    @property
    def waiting(self) -> tuple[int, int]:
        """The number of queued requests, and the bytes of their inputs."""
        ...

    def sequence_ids(self) -> list[SequenceId]:
        """The ids of the open sequences, with those in the backlog."""
        ...

    def end_sequence(self, sequence_id: SequenceId) -> None:
        """One of its requests failed before or after the scheduler had it, so refuse later ones until a START."""
        ...

    def submit(self, request: InferenceRequest, on_done: OnDone, *, is_watched: bool = False) -> None:
        """Call `on_done` exactly once, now or later and on any thread, or else raise `ModelClosedError`.

        A scheduler calls `caller.watch` for a request that has to wait, in order to learn of its cancellation. Only
        the dispatch thread may call that, so from any other thread pass `is_watched`, having called it earlier.
        """
        ...

    def drain(self) -> None:
        """Disable any batching delay, because the server is shutting down."""
        ...

    def close(self) -> None:
        """Accept no more requests. The queued ones still run."""
        ...

    def abort(self) -> None:
        """Fail the queued requests and any later ones, because an unload or the shutdown has timed out."""
        ...

    def set_stuck(self, instances: Collection[int], refusal: Callable[[], ServerError]) -> None:
        """Until the next call, fail the requests that only the instances with these indices could run."""
        ...

    def join(self, deadline: float) -> bool:
        """After `close`, wait for the runs until this `time.monotonic`. Returns whether all ended."""
        ...


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    """Triton's `ModelQueuePolicy`."""

    timeout_ns: int = 0  # 0 for none.
    request_may_shorten: bool = False
    delays: bool = False  # A request that times out goes behind the others of its priority, and is not rejected.
    max_requests: int = 0  # 0 for no limit besides the server's.


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    max_rows: int  # Of a batch. 0 disables dynamic batching.
    max_requests: int  # In the queue.
    max_bytes: int
    on_cpu: bool = False  # The model is an engine that runs on the CPU.
    rotates: bool = False  # Free instances take turns, because they may work on after `execute` has returned.
    preferred_rows: frozenset[int] = frozenset()
    delay_ns: int = 0  # How long a request may wait for others to fill its batch.
    priority_levels: int = 0  # Level 1 runs first.
    default_priority: int = 0
    default_policy: QueuePolicy = field(default_factory=QueuePolicy)
    policies: Mapping[int, QueuePolicy] = field(default_factory=dict)  # By priority.
    sequences: SequenceConfig | None = None  # Set for a model with sequence_batching.
    tokens: TokenBudget | None = None  # Set for an engine with a tokenizer.

    def policy(self, priority: int) -> QueuePolicy:
        return self.policies.get(priority, self.default_policy)

    def resolve(self, priority: int, timeout_us: int) -> tuple[int, int]:
        """The priority and the timeout in nanoseconds that apply to a request's parameters, by Triton's rules."""
        priority = priority if 1 <= priority <= self.priority_levels else self.default_priority
        policy = self.policy(priority)
        asked = 1000 * timeout_us if policy.request_may_shorten else 0
        return priority, min(filter(None, (asked, policy.timeout_ns)), default=0)
