"""Run several requests as one batch, and split its outputs among them."""

from collections.abc import Callable, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from trtserve.core.errors import ExecutionError
from trtserve.core.tensors import Array, Arrays
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.scheduling.base import InferenceRequest

Batch = Sequence[InferenceRequest]


def execute(context: LoadedContext, batch: Batch, on_run: Callable[[Batch, int, int], None]) -> None:
    """Complete every request. If the batch fails, each request runs alone, so that a bad one fails only itself.

    `on_run` gets the requests, the rows and the nanoseconds of each plain inference that succeeds.
    """
    first, started = batch[0], perf_counter_ns()
    task = first.traits.task
    results: Sequence[Any] = ()
    try:
        if len(batch) > 1:
            results = _run_merged(context, batch)
        else:
            results = (task(context, first.inputs) if task else context.execute(first.inputs),)
    except Exception as error:
        if len(batch) == 1:
            first.on_done(first, error, started, 0)
            return
    if not results:
        for request in batch:
            execute(context, (request,), on_run)
        return
    compute_ns = perf_counter_ns() - started
    if task is None:
        on_run(batch, sum([request.traits.rows for request in batch]), compute_ns)
    for request, result in zip(batch, results, strict=True):
        request.on_done(request, result, started, compute_ns)


def merged(inputs: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([each[name] for each in inputs]) for name in inputs[0]} if inputs[1:] else inputs[0]


def _run_merged(context: LoadedContext, batch: Batch) -> list[dict[str, Array]]:
    outputs = context.execute(merged([request.inputs for request in batch]))
    results, end = [], 0
    for request in batch:
        start, end = end, end + request.traits.rows
        results.append({name: array[start:end] for name, array in outputs.items()})
    if any(len(array) != end for array in outputs.values()):
        raise ExecutionError("a batched run did not return one entry for each row")
    return results
