"""Measure a served ensemble or Python model. It has no engine to profile, so it is sent ordinary requests."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from trtserve.client.client import Client, call_method
from trtserve.core.errors import InputError, ServerError
from trtserve.core.infer_result import InferResult
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import ShapesLike
from trtserve.core.timing import COMPUTE, QUEUE, LayerTime, Profile, summed
from trtserve.data.generate import generate_inputs
from trtserve.protocol.messages import inference

_MIN_RUNS, _MAX_RUNS, _SECONDS = 3, 100, 1
_TIMEOUT_SECONDS, _MAX_MODELS = 20, 256


def measuring_parameters(client: Client, model: str, command: str) -> dict[str, bool] | None:
    """Return the parameters that keep repeated requests out of the response cache, if the model or a step uses it.

    Refuse a model that streams its replies, or that has a sequence batcher in itself or in a step.
    """
    names, is_cached = [model], False
    for name in names:
        try:
            config = call_method(
                client, "ModelConfig", inference.ModelConfigRequest(name=name), _TIMEOUT_SECONDS
            ).config
        except ServerError:  # Not every server has that call.
            continue
        if config.model_transaction_policy.decoupled or config.HasField("sequence_batching"):
            kind = "takes sequences" if config.HasField("sequence_batching") else "is decoupled"
            subject = repr(model) if name == model else f"the step {name!r} of {model!r}"
            raise InputError(
                f"{subject} {kind}, and {command} measures only independent requests with one reply each: "
                "use `perf_analyzer -i grpc --async --streaming`"
            )
        is_cached |= config.response_cache.enable
        steps = dict.fromkeys(step.model_name for step in config.ensemble_scheduling.step)
        names += [step for step in steps if step not in names][: _MAX_MODELS - len(names)]
    return {"response_cache": False} if is_cached else None


def profile_by_requests(
    client: Client,
    model: str,
    info: EngineInfo,
    inputs: Mapping[str, Any] | None,
    *,
    shapes: ShapesLike | None = None,
    runs: int | None,
) -> Profile:
    """`mean_ms` is the round trip of a plain request. The rows come from other requests, with `layer_times`."""
    parameters = measuring_parameters(client, model, "profile")
    arrays = generate_inputs(info, shapes) if inputs is None else inputs
    send = partial(client.infer, model, arrays, parameters=parameters)
    try:
        first_ms, first = next(timed_requests(send, 1))
    except ServerError as error:
        if inputs is not None or error.status not in ("INVALID_ARGUMENT", "INTERNAL"):
            raise
        raise InputError(f"the model does not run on generated inputs ({error}): give it real ones") from None
    if first.compute_us is None:
        raise InputError(f"the server of {model!r} reports no times for its steps or layers: serve it with trtserve")
    plain_ms = [ms for ms, _ in timed_requests(send, runs)]
    return Profile(
        backend=info.backend,
        precision="",
        shapes={name: tuple(getattr(array, "shape", ())) for name, array in arrays.items()},
        runs=len(plain_ms),
        build_ms=0,
        load_ms=0,
        first_run_ms=first_ms,
        mean_ms=statistics.fmean(plain_ms),
        layers=mean_layer_times(send, runs),
    )


def mean_layer_times(send: Callable[..., Any], runs: int | None) -> tuple[LayerTime, ...]:
    """Average the rows of requests with `layer_times`. QUEUE is left out, since it holds the profiler's overhead."""
    replies = [
        result.layer_times or [LayerTime(COMPUTE, (), (result.compute_us or 0) / 1000)]
        for _, result in timed_requests(partial(send, layer_times=True), runs)
    ]
    return summed((layer for layers in replies for layer in layers if layer.name != QUEUE), len(replies))


def timed_requests(send: Callable[[], Any], count: int | None) -> Iterator[tuple[float, InferResult]]:
    """Yield the milliseconds and the reply of `count` requests, or of as many as fit in a second."""
    deadline = time.perf_counter() + _SECONDS
    for number in range(count or _MAX_RUNS):
        if (started := time.perf_counter()) > deadline and number >= (count or _MIN_RUNS):
            return
        result = send()
        yield 1000 * (time.perf_counter() - started), result
