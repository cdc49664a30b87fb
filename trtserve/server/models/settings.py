"""How one model is served."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from trtserve.core.errors import ExecutionError
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import OPEN, Shape
from trtserve.core.tensors import Array, Arrays
from trtserve.protocol.messages import Message


@dataclass(frozen=True, kw_only=True)
class QueuePolicy:
    timeout_ns: int = 0  # 0 for none.
    request_may_shorten: bool = False
    delays: bool = False  # Past its timeout a request goes behind the others of its level, and is not refused.
    max_requests: int = 0  # 0 for no bound of its own.


@dataclass(frozen=True, kw_only=True)
class Scheduling:
    max_rows: int  # Of a merged run. 0 where requests are not merged.
    max_requests: int
    max_bytes: int
    preferred_rows: frozenset[int] = frozenset()
    delay_ns: int = 0  # How long a request may wait for company.
    levels: int = 0  # Of priority. Level 1 goes first.
    default_level: int = 0
    default_policy: QueuePolicy = field(default_factory=QueuePolicy)
    policies: Mapping[int, QueuePolicy] = field(default_factory=dict)  # By level.

    def policy(self, level: int) -> QueuePolicy:
        return self.policies.get(level, self.default_policy)

    def place(self, priority: int, timeout_us: int) -> tuple[int, int]:
        """The level and the timeout in nanoseconds of a request with these parameters, by Triton's rules."""
        level = priority if 1 <= priority <= self.levels else self.default_level
        policy = self.policy(level)
        asked = 1000 * timeout_us if policy.request_may_shorten else 0
        return level, min(filter(None, (asked, policy.timeout_ns)), default=0)


@dataclass(frozen=True)
class Reshape:
    """The sizes that vary, each -1, are carried over in order."""

    source: Shape
    target: Shape

    def apply(self, array: Array) -> Array:
        try:
            varying = iter([size for size, known in zip(array.shape, self.source, strict=True) if known == OPEN])
            return array.reshape([next(varying) if size == OPEN else size for size in self.target])
        except ValueError:  # Only an output can be at fault: inputs were checked.
            raise ExecutionError(
                f"the model gave the shape {list(array.shape)}, expected {list(self.source)} as in its config.pbtxt"
            ) from None


def reshaped(arrays: Arrays, reshapes: Mapping[str, Reshape]) -> dict[str, Array]:
    return {name: reshapes[name].apply(array) if name in reshapes else array for name, array in arrays.items()}


@dataclass(frozen=True, kw_only=True)
class ModelSignature:
    """A model as clients see it, which a configuration may narrow or reshape."""

    info: EngineInfo
    max_batch: int  # 0 where the first axis is not a batch.
    implies_batch: bool = False  # No dims are stated and every first axis varies, which Triton takes for a batch.
    input_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    completed_ranks: Mapping[str, int] = field(default_factory=dict)  # Of inputs that may have one more axis, of 1.
    reply_order: tuple[str, ...] = ()  # Of the outputs. Empty for the request's, or else the graph's.

    def input_shape(self, name: str, given: Sequence[int]) -> Shape:
        """Without the axis that Triton would have added."""
        is_completed = self.completed_ranks.get(name) == len(given) - 1 and given[-1] == 1
        return tuple(given[:-1] if is_completed else given)


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    interface: ModelSignature
    scheduling: Scheduling
    unmerged_because: str | None
    contexts: int
    devices: tuple[int, ...]  # Empty on the CPU.
    config: Message  # As the user wrote it. Empty without a file.
    labels: Mapping[str, tuple[str, ...]]  # By output.
    ignored: tuple[str, ...]  # What the configuration asks for in vain, in words.

    @property
    def batching_summary(self) -> str:
        if self.unmerged_because is None:
            return f"requests are merged, up to {self.scheduling.max_rows} rows"
        return f"requests are not merged: {self.unmerged_because}"
