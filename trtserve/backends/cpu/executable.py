"""Run a CPU payload."""

import os
import re
import sys
import threading
from typing import TYPE_CHECKING

import onnxruntime as ort

from trtserve.backends.base import LoadOptions, Runner
from trtserve.backends.cpu.session import (
    INVALID_ARGUMENT,
    ORT_ERRORS,
    Session,
    open_payload,
    plain_message,
    session_options,
)
from trtserve.backends.cpu.values import from_value, to_value
from trtserve.core import dtypes
from trtserve.core.blob import Files
from trtserve.core.errors import ExecutionError, InputError, ModelError, OutOfMemoryError, TrtserveError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Trace

if TYPE_CHECKING:
    from trtserve.backends.cpu.profiler import Profiler

_MAX_DUPLICATED_BYTES = 256 << 20
_LONE_RUNS = 2  # Under load a run often starts in another context's short pause, so one lone run proves nothing.
_NO_MEMORY = re.compile(r"Failed to allocate memory\D*(?P<size>\d*)|bad_alloc|bad allocation")
_WRONG_PLAN = "attempting to re-use buffer"  # The graph's declared shapes misled the memory planner.
_KERNEL_FAILED = re.compile(r": (?:FAIL|RUNTIME_EXCEPTION) : .*Non-zero status code returned while running")


class CpuExecutable:
    """One session serves every context: its runs may overlap, and they share the weights.

    A server gets a second one with a share of the cores, for runs that overlap. A lone run is quickest on every
    core, but overlapping runs get more done when they do not compete for them.
    """

    stopwatch = None

    def __init__(self, payload: Files, info: EngineInfo, options: LoadOptions) -> None:
        self._payload, self._options = payload, options
        self._input_types = {spec.name: dtypes.BY_NAME[spec.dtype] for spec in info.inputs}
        self._output_names = [spec.name for spec in info.outputs]
        self._echoed = [name for name in self._output_names if name in self._input_types]
        self._native_inputs = all(dtype.native for dtype in self._input_types.values())
        self._native_outputs = all(dtypes.BY_NAME[spec.dtype].native for spec in info.outputs)
        self._crowded_session: Session | None = None
        self._runs_in_progress: list[None] = []  # A counter that needs no lock.
        self._lone_runs = _LONE_RUNS
        self._profiler: Profiler | None = None
        self._profiler_lock = threading.Lock()
        if not self._native_outputs and dtypes.STRING in self._input_types.values():
            raise ModelError(
                "ONNX Runtime cannot take strings and return bfloat16, 8-bit floats or packed integers in one run: "
                "cast those outputs to float32 in the model"
            )
        try:
            served = bool(options.served_contexts)
            self._session = open_payload(payload, session_options(options.threads, shares_cores=served))
            if share := _share_of_cores(info, options):
                self._crowded_session = open_payload(payload, session_options(share, shares_cores=True))
        except ORT_ERRORS as error:
            raise ModelError(
                f"the CPU backend (ONNX Runtime {ort.__version__}) cannot load this model: {plain_message(error)}. "
                "Export it with other types or another opset, or upgrade onnxruntime"
            ) from None

    def create_runner(self) -> Runner:
        return self

    def run(self, inputs: Arrays) -> dict[str, Array]:
        if self._crowded_session is None:
            return self._run_on(self._session, inputs)
        self._runs_in_progress.append(None)
        self._lone_runs = 0 if len(self._runs_in_progress) > 1 else self._lone_runs + 1
        try:
            return self._run_on(self._session if self._lone_runs > _LONE_RUNS else self._crowded_session, inputs)
        finally:
            self._runs_in_progress.pop()

    def trace(self, inputs: Arrays, runs: int) -> Trace:
        # One at a time: each trace holds a second copy of the weights, and would disturb the other's times.
        with self._profiler_lock:
            if self._profiler is None:
                from trtserve.backends.cpu.profiler import Profiler

                self._profiler = Profiler(self._payload, self._options)
            return self._profiler.trace(lambda session: self._run_on(session, inputs), runs)

    def describe_layers(self) -> None:
        return None

    def _run_on(self, session: Session, inputs: Arrays) -> dict[str, Array]:
        try:
            if not self._native_outputs:
                feed = {name: to_value(inputs[name], dtype) for name, dtype in self._input_types.items()}
                arrays = list(map(from_value, session.run_with_ort_values(self._output_names, feed)))
            elif self._native_inputs:
                # The binding itself: its Python wrapper checks the inputs again, which takes as long as a small model.
                arrays = session._sess.run(self._output_names, inputs, None)
            else:
                feed = {
                    name: inputs[name] if dtype.native else to_value(inputs[name], dtype)
                    for name, dtype in self._input_types.items()
                }
                arrays = session.run(self._output_names, feed)
        except ORT_ERRORS as error:
            raise _failure(error, has_inputs=bool(inputs)) from None
        outputs = dict(zip(self._output_names, arrays, strict=True))
        for name in self._echoed:  # Older ONNX Runtimes return the caller's own buffer.
            outputs[name] = outputs[name].copy()
        return outputs


def _failure(error: Exception, *, has_inputs: bool) -> TrtserveError:
    """ONNX Runtime's status seldom tells whose fault it is. A kernel fails only on its operands, or for memory."""
    text, message = str(error), plain_message(error)
    if (shortage := _NO_MEMORY.search(text)) and not _exceeds_memory(int(shortage["size"] or 0)):
        return OutOfMemoryError(f"the machine ran out of memory ({message}): send smaller inputs, or fewer at once")
    if has_inputs and _WRONG_PLAN not in text and (isinstance(error, INVALID_ARGUMENT) or _KERNEL_FAILED.search(text)):
        return InputError(f"the model refused its inputs: {message}")
    return ExecutionError(f"the model failed: {message}")


def _exceeds_memory(size: int) -> bool:
    """Then no later try could succeed."""
    return sys.platform != "win32" and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _share_of_cores(info: EngineInfo, options: LoadOptions) -> int | None:
    """The threads of the second session, where one is worth a second copy of the weights."""
    cores = usable_cores()
    if options.threads or options.served_contexts < 2 or cores < 2 or info.weight_bytes > _MAX_DUPLICATED_BYTES:
        return None
    # A session's runs share its pool, and each brings its own thread. So this many keep every core busy, and no more.
    return max(1, cores - options.served_contexts + 1)
