"""A model's queue, from its configuration and the server's options."""

from trtserve.core.errors import ModelError
from trtserve.protocol.messages import Message, inference
from trtserve.server.options import ServerOptions
from trtserve.server.scheduling.base import QueuePolicy, SchedulerConfig


def scheduling_of(config: Message, options: ServerOptions, *, max_batch: int, merges: bool) -> SchedulerConfig:
    given = config.dynamic_batching
    levels, default_level = given.priority_levels, given.default_priority_level
    if wrong := [size for size in given.preferred_batch_size if not 0 < size <= max_batch]:
        raise ModelError(f"config.pbtxt prefers a batch of {wrong[0]}, expected 1 to its max_batch_size of {max_batch}")
    named = (default_level, *given.priority_queue_policy) if levels or default_level else given.priority_queue_policy
    if wrong := [level for level in named if not 1 <= level <= levels]:
        raise ModelError(
            f"config.pbtxt has the priority level {wrong[0]}, expected default_priority_level and each key of "
            f"priority_queue_policy to be from 1 to its priority_levels of {levels}"
        )
    return SchedulerConfig(
        max_rows=min(max_batch, options.max_batch or max_batch) if merges else 0,
        max_requests=options.max_queue_requests,
        max_bytes=options.max_queue_bytes,
        preferred_rows=frozenset(given.preferred_batch_size if merges else ()),
        delay_ns=1000 * given.max_queue_delay_microseconds if merges else 0,
        priority_levels=levels,
        default_priority=default_level,
        default_policy=_policy(given.default_queue_policy),
        policies={level: _policy(policy) for level, policy in given.priority_queue_policy.items()},
    )


def _policy(given: Message) -> QueuePolicy:
    return QueuePolicy(
        timeout_ns=1000 * given.default_timeout_microseconds,
        request_may_shorten=given.allow_timeout_override,
        delays=given.timeout_action == inference.ModelQueuePolicy.DELAY,
        max_requests=given.max_queue_size,
    )
