"""Run several requests as one, and give each its own rows back."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from time import perf_counter_ns
from typing import Any, NamedTuple

import numpy as np

from trtserve.core.errors import ExecutionError
from trtserve.core.tensors import Array, Arrays
from trtserve.runtime import ExecutionContext


class Outcome(NamedTuple):
    value: Any
    started_ns: int
    compute_ns: int


@dataclass(slots=True)
class Job:
    future: "asyncio.Future[Outcome]"
    inputs: Arrays
    rows: int = 1
    key: Hashable = None  # Jobs with equal keys, other than None, may be merged.
    work: Callable[[ExecutionContext], Any] | None = None  # In place of a plain run.


@dataclass(slots=True)
class Run:
    """One execution: for each job, a value or else the error that they all get."""

    jobs: Sequence[Job]
    values: Sequence[Any]
    error: Exception | None
    started_ns: int
    compute_ns: int


def execute(context: ExecutionContext, jobs: Sequence[Job]) -> list[Run]:
    """If a merged run fails, each job runs alone, so that one faulty request does not fail its neighbours."""
    started = perf_counter_ns()
    try:
        if len(jobs) > 1:
            values: Sequence[Any] = _run_merged(context, jobs)
        else:
            job = jobs[0]
            values = (job.work(context) if job.work else context._execute(job.inputs),)
    except Exception as error:
        if len(jobs) > 1:
            return [run for job in jobs for run in execute(context, (job,))]
        return [Run(jobs, (), error, started, 0)]
    return [Run(jobs, values, None, started, perf_counter_ns() - started)]


def _run_merged(context: ExecutionContext, jobs: Sequence[Job]) -> list[dict[str, Array]]:
    outputs = context._execute({name: np.concatenate([job.inputs[name] for job in jobs]) for name in jobs[0].inputs})
    answers, end = [], 0
    for job in jobs:
        start, end = end, end + job.rows
        answers.append({name: array[start:end] for name, array in outputs.items()})
    if any(len(array) != end for array in outputs.values()):
        raise ExecutionError("a merged run did not return one entry for each row")
    return answers
