"""Run a CPU payload."""

import logging
import math
import os
import re
import sys
import threading
from functools import partial
from typing import TYPE_CHECKING

import onnxruntime as ort

from trtserve.backends.base import LoadOptions, Runner
from trtserve.backends.cpu.arenas import MAX_DUPLICATED_BYTES, ArenaFullError, BoundedSessions, arena_full
from trtserve.backends.cpu.session import (
    INVALID_ARGUMENT,
    ORT_ERRORS,
    Session,
    open_payload,
    plain_message,
    session_options,
)
from trtserve.backends.cpu.strings import MANY, run_in_pieces
from trtserve.backends.cpu.thread_pools import HEAVY_BYTES, Demand, thread_pools
from trtserve.backends.cpu.values import from_value, to_value
from trtserve.core import dtypes
from trtserve.core.blob import Files
from trtserve.core.errors import ExecutionError, InputError, ModelError, OutOfMemoryError, TrtserveError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import busy_threads, usable_cores
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Trace

if TYPE_CHECKING:
    from trtserve.backends.cpu.profiler import CpuProfiler

log = logging.getLogger("trtserve")
# Before this release, opening a session holds the GIL, so a server answers nothing meanwhile.
_OPENS_WITHOUT_GIL = tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 31)
_MAX_REOPENED_BYTES = MAX_DUPLICATED_BYTES if _OPENS_WITHOUT_GIL else HEAVY_BYTES  # Larger weights always get a pool.
_SOLO_RUNS = 2  # Under load, a run often starts in another context's short pause, so one solo run does not mean idle.
_NO_MEMORY = re.compile(r"Failed to allocate memory\D*(?P<size>\d*)|bad_alloc|bad allocation")
_STOP_POLL_SECONDS = 0.05
_BAD_MEMORY_PLAN = "attempting to re-use buffer"  # Wrong shapes declared in the graph misled the memory planner.
_KERNEL_FAILED = re.compile(r": (?:FAIL|RUNTIME_EXCEPTION) : .*Non-zero status code returned while running")
_OPEN_ERRORS: tuple[type[Exception], ...] = (TrtserveError, OSError, MemoryError, *ORT_ERRORS)
_RUN_ERRORS: tuple[type[Exception], ...] = (ValueError, *ORT_ERRORS)  # `run` raises ValueError for a missing input.


class CpuExecutable:
    """A loaded CPU payload. All its contexts share a session, whose runs may overlap.

    A server gets a second session with fewer threads, for concurrent runs. A solo run is fastest on every core, but
    the throughput is higher when a run does not compete for cores with other runs, or with preprocessing.
    A served engine that `thread_pools` gives no pool has only one session, with one thread.
    """

    takes_pixels = False

    def __init__(self, payload: Files, info: EngineInfo, options: LoadOptions) -> None:
        self._payload, self._options, self._info, self.demand = payload, options, info, Demand(info)
        self._input_types = {spec.name: dtypes.BY_NAME[spec.dtype] for spec in info.inputs}
        self._output_names = [spec.name for spec in info.outputs]
        self._passed_through = [name for name in self._output_names if name in self._input_types]
        self._has_strings = any(spec.dtype == "string" for spec in (*info.inputs, *info.outputs))
        self._native_outputs = all(dtypes.BY_NAME[spec.dtype].native for spec in info.outputs)
        # ONNX Runtime returns NumPy arrays only if it can do so for every output. Otherwise all tensors are OrtValues.
        self._as_ort_values = {
            name: dtype for name, dtype in self._input_types.items() if not (dtype.native and self._native_outputs)
        }
        self._bounded: BoundedSessions | None = None
        self._solo_runs = _SOLO_RUNS
        self._profiler: CpuProfiler | None = None
        self._profiler_lock = threading.Lock()
        if not self._native_outputs and dtypes.STRING in self._input_types.values():
            raise ModelError(
                "ONNX Runtime cannot take strings and return bfloat16, 8-bit floats or packed integers in one run: "
                "cast those outputs to float32 in the model"
            )
        may_reopen = options.memory is not None and options.threads != 1 and info.weight_bytes <= _MAX_REOPENED_BYTES
        may_reopen &= bool(options.threads) or usable_cores() > 1
        try:
            self._open(with_pool=not may_reopen or (self.demand.is_heavy and thread_pools.has_room()))
        except ORT_ERRORS as error:
            raise _cannot_load(error) from None
        if may_reopen:
            thread_pools.add(self)
        elif not options.served_contexts:
            self.demand.untimed_runs = math.inf

    def reopen(self, *, with_pool: bool) -> bool:
        """Runs that have begun keep the old sessions, which also stay if this fails."""
        try:
            self._open(with_pool=with_pool)
        except _OPEN_ERRORS as error:
            name, reason = self._info.source_name, plain_message(error)
            log.warning("the engine from %s keeps its number of threads, as it cannot be reopened: %s", name, reason)
            return False
        return True

    def _open(self, *, with_pool: bool) -> None:
        payload, options = self._payload, self._options
        threads = [options.threads if with_pool else 1]
        if with_pool and (share := _concurrent_threads(self._info, options)):
            threads.append(share)
        if options.memory is None:
            served = bool(options.served_contexts)
            sessions = [open_payload(payload, session_options(count, shares_cores=served)) for count in threads]
        else:
            self._bounded = BoundedSessions(payload, threads, self._info.weight_bytes, options.memory)
            sessions = self._bounded.sessions
        self._input_count = len(sessions[0].get_inputs())
        self._session, self._concurrent_session, self.demand.has_pool = sessions[0], sessions[-1], with_pool

    def create_runner(self) -> Runner:
        return _CpuRunner(self)

    def run(self, inputs: Arrays, options: ort.RunOptions, session: Session = None) -> dict[str, Array]:
        if (demand := self.demand).untimed_runs > 0:
            demand.untimed_runs -= 1
            return self._run_on(session or self._session, inputs, options)
        busy_threads.append(None)
        try:
            if demand.has_pool:
                self._solo_runs = 0 if len(busy_threads) > 1 else self._solo_runs + 1
            session = session or (self._session if self._solo_runs > _SOLO_RUNS else self._concurrent_session)
            demand.has_run, clock = True, demand.clock
            started = clock()
            outputs = self._run_on(session, inputs, options)
            demand.record(clock() - started)
            return outputs
        finally:
            busy_threads.pop()

    def run_large(self, inputs: Arrays, options: ort.RunOptions, size: int) -> dict[str, Array]:
        assert self._bounded is not None
        return self._bounded.run_large(partial(self.run, inputs, options), size, lambda: options.terminate)

    def trace(self, inputs: Arrays, runs: int, options: ort.RunOptions) -> Trace:
        # One trace at a time: each holds a second copy of the weights, and would disturb the other's timing.
        while not self._profiler_lock.acquire(timeout=_STOP_POLL_SECONDS):
            if options.terminate:
                raise ExecutionError("the run was stopped")
        try:
            if self._profiler is None:
                from trtserve.backends.cpu.profiler import CpuProfiler

                self._profiler = CpuProfiler(self._payload, self._options)
            return self._profiler.trace(lambda session: self._run_on(session, inputs, options), inputs, runs, options)
        finally:
            self._profiler_lock.release()

    def describe_layers(self) -> None:
        return None

    def _run_on(self, session: Session, inputs: Arrays, options: ort.RunOptions) -> dict[str, Array]:
        try:
            in_pieces = self._has_strings and any(array.size > MANY for array in inputs.values())
            if self._as_ort_values and not in_pieces:
                inputs = {**inputs, **{name: to_value(inputs[name], to) for name, to in self._as_ort_values.items()}}
            if in_pieces:
                arrays = run_in_pieces(session, self._output_names, inputs, self._input_types, options)
            elif self._native_outputs:
                # With no input missing, the Python wrapper of a CPU session has nothing to check, and is slow.
                binding: Session = getattr(session, "_sess", session) if len(inputs) == self._input_count else session
                arrays = binding.run(self._output_names, inputs, options)
            else:
                arrays = list(map(from_value, session.run_with_ort_values(self._output_names, inputs, options)))
        except _RUN_ERRORS as error:
            raise _failure(error, has_inputs=bool(inputs)) from None
        outputs = dict(zip(self._output_names, arrays))  # noqa: B905  Passing `strict` is measurably slower.
        for name in self._passed_through:  # Older ONNX Runtime versions return the caller's own buffer.
            outputs[name] = outputs[name].copy()
        return outputs


class _CpuRunner:
    """It has its own run options, so that stopping its run stops no other context's."""

    gpu_timer = None
    replays_cuda_graph = False

    def __init__(self, executable: CpuExecutable) -> None:
        self._executable, self._options = executable, ort.RunOptions()

    @property
    def is_stopped(self) -> bool:
        return bool(self._options.terminate)

    @is_stopped.setter
    def is_stopped(self, value: bool) -> None:
        self._options.terminate = value  # ONNX Runtime reads it before each kernel, also within a loop.

    def run(self, inputs: Arrays) -> dict[str, Array]:
        try:
            return self._executable.run(inputs, self._options)
        except ArenaFullError as full:
            size = full.size
        return self._executable.run_large(inputs, self._options, size)

    def trace(self, inputs: Arrays, runs: int) -> Trace:
        return self._executable.trace(inputs, runs, self._options)


def _cannot_load(error: Exception) -> ModelError:
    reason, remedy = plain_message(error), "Export it with other types or another opset, or upgrade onnxruntime"
    if found := re.search(r"Failed to construct locale with name:([^:]+):", reason):
        reason = f"its StringNormalizer needs the locale {found[1]}, which this system lacks"
        remedy = "Install that locale, as with `locale-gen`"
    return ModelError(f"the CPU backend (ONNX Runtime {ort.__version__}) cannot load this model: {reason}. {remedy}")


def _failure(error: Exception, *, has_inputs: bool) -> TrtserveError:
    """Classify a failed run. A kernel fails only for lack of memory or on its operands, which come from the inputs."""
    if full := arena_full(error):
        return full
    text, message = str(error), plain_message(error)
    if (shortage := _NO_MEMORY.search(text)) and not _exceeds_memory(int(shortage["size"] or 0)):
        return OutOfMemoryError(f"the machine ran out of memory ({message}): send smaller inputs, or fewer at once")
    if (
        has_inputs
        and _BAD_MEMORY_PLAN not in text
        and (isinstance(error, INVALID_ARGUMENT) or _KERNEL_FAILED.search(text))
    ):
        return InputError(f"the model refused its inputs: {message}")
    return ExecutionError(f"the model failed: {message}")


def _exceeds_memory(size: int) -> bool:
    """Whether an allocation is larger than all physical memory, so that a retry cannot succeed."""
    return sys.platform != "win32" and size > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _concurrent_threads(info: EngineInfo, options: LoadOptions) -> int | None:
    """Return the thread count of the session for concurrent runs, or None if it is not worth a copy of the weights."""
    cores = usable_cores()
    if options.threads or options.served_contexts < 2 or cores < 2 or info.weight_bytes > MAX_DUPLICATED_BYTES:
        return None
    # Runs share the session's pool, and each adds its calling thread. This count keeps every core just busy.
    return max(1, cores - options.served_contexts + 1)
