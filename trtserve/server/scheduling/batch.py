"""Run several requests as one, and give each its own rows back."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any

import numpy as np

from trtserve.core.errors import ExecutionError
from trtserve.core.tensors import Array, Arrays
from trtserve.protocol.calls import Call
from trtserve.runtime.loaded import LoadedContext


@dataclass(slots=True, eq=False)
class InferenceRequest:
    """Work for a context. `done` gets its value or its error, with the start and the length of its run."""

    call: Call
    done: Callable[[Any, int, int], None]
    inputs: Arrays
    rows: int = 1
    key: Hashable = None  # Jobs with equal keys, other than None, may be merged.
    work: Callable[[LoadedContext], Any] | None = None  # In place of a plain run.
    kind: Hashable = None  # Jobs of equal kind, other than None, take equal time for equal rows.
    size: int = 0  # Of the inputs, in bytes.
    level: int = 0  # Of priority.
    timeout_ns: int = 0  # In the queue. 0 for none.
    queued: int = 0  # By `perf_counter_ns`.
    is_late: bool = False  # It has timed out, and its policy is to delay it.


OnRun = Callable[[Sequence[InferenceRequest], int, int], None]


def execute(context: LoadedContext, jobs: Sequence[InferenceRequest], on_run: OnRun) -> None:
    """Complete every job. If a merged run fails, each runs alone, so that a faulty request harms no other.

    `on_run` is told the jobs, the rows and the nanoseconds of each plain run that succeeds.
    """
    first, started = jobs[0], perf_counter_ns()
    values: Sequence[Any] = ()
    try:
        if len(jobs) > 1:
            values = _run_merged(context, jobs)
        else:
            values = (first.work(context) if first.work else context.execute(first.inputs),)
    except Exception as error:
        if len(jobs) == 1:
            first.done(error, started, 0)
            return
    if not values:
        for job in jobs:
            execute(context, (job,), on_run)
        return
    compute_ns = perf_counter_ns() - started
    if first.work is None:
        on_run(jobs, sum([job.rows for job in jobs]), compute_ns)
    for job, value in zip(jobs, values, strict=True):
        job.done(value, started, compute_ns)


def run_empty_batch(context: LoadedContext, arrays: Arrays) -> dict[str, Array]:
    """For independent rows, on a plan that takes at least one. A run on one row gives the outputs' other sizes."""
    row = {name: np.zeros((1, *array.shape[1:]), array.dtype) for name, array in arrays.items()}
    return {name: array[:0] for name, array in context.execute(row).items()}


def merged(inputs: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]} if inputs[1:] else inputs[0]


def _run_merged(context: LoadedContext, jobs: Sequence[InferenceRequest]) -> list[dict[str, Array]]:
    outputs = context.execute(merged([job.inputs for job in jobs]))
    answers, end = [], 0
    for job in jobs:
        start, end = end, end + job.rows
        answers.append({name: array[start:end] for name, array in outputs.items()})
    if any(len(array) != end for array in outputs.values()):
        raise ExecutionError("a merged run did not return one entry for each row")
    return answers
