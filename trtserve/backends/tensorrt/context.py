"""One execution context with its stream and its buffers: one copy in, one launch, one copy out, one wait."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from trtserve.backends.cuda.interface import Bytes, Event
from trtserve.backends.tensorrt.attribution import name_the_node
from trtserve.backends.tensorrt.io_tensors import Port, Ports
from trtserve.backends.tensorrt.late_output import LateOutput
from trtserve.backends.tensorrt.loaded import LoadedPlan
from trtserve.backends.tensorrt.log import is_out_of_memory, reasons
from trtserve.backends.tensorrt.payload import Settings
from trtserve.backends.tensorrt.replay import Replay
from trtserve.backends.tensorrt.staging import ALIGNMENT, Staging
from trtserve.core.errors import ExecutionError, InputError, OutOfMemoryError
from trtserve.core.shapes import OPEN, Shape
from trtserve.core.sizes import format_size
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Phases

_MARKS = 4  # The bounds of the copy in, the kernels and the copy out.
_FEWER_CONTEXTS = "use fewer --contexts, or build with a smaller --max-batch or with --fp16"


@dataclass(frozen=True)
class _Side:
    """The inputs or the outputs of one set of shapes, laid out in one buffer."""

    views: list[tuple[Port, Array]]
    copied: Bytes | None  # None where nothing has to move.
    address: int


class TensorRtContext:
    """Call everything inside `with plan.device`, one thread at a time."""

    def __init__(self, plan: LoadedPlan, ports: Ports, settings: Settings, *, mapped: bool, graphs: bool) -> None:
        release, device = plan.library.release, plan.device
        self.plan = plan
        self._ports, self._settings, self._mapped, self._log = ports, settings, mapped, plan.library.log
        self._checked = [port for port in ports.inputs if port.values or port.table_rows or port.stored != port.dtype]
        self._deciding = [port for port in ports.inputs if port.on_host]
        self._late: dict[str, LateOutput] = {}
        self._key: Hashable = None
        self._events: list[Event] = []
        self._enqueue_ms = 0.0
        self._sides: tuple[_Side, _Side] | None = None
        self._staging = Staging(device, mapped=mapped), Staging(device, mapped=mapped)
        self._stream = device.create_stream()
        is_ours_to_capture = device.graphs and not release.captures_by_itself
        on_gpu_alone = not any(port.on_host for port in (*ports.inputs, *ports.outputs))
        self._replay = Replay(self._stream, enabled=graphs and is_ours_to_capture and on_gpu_alone)
        mark = self._log.errors
        self.context: Any = release.create_context(plan.engine, graphs=graphs)
        if self.context is None:
            self.close()
            messages, needed = self._log.since(mark), release.context_bytes(plan.engine)
            if is_out_of_memory(messages) or needed > device.free_bytes():
                raise plan.out_of_memory(f"making a context, which takes {format_size(needed)}", _FEWER_CONTEXTS)
            raise ExecutionError(f"TensorRT cannot make a context ({reasons(messages)}): build the engine again")
        if self.context.active_optimization_profile < 0:  # TensorRT 8.6 gives the profile only to its first context.
            self.context.set_optimization_profile_async(0, self._stream.handle)

    def close(self) -> None:
        self._key = self._sides = None
        # After a fatal error every call fails, and the process's end frees the rest.
        with suppress(ExecutionError), ExitStack() as closing:
            closing.callback(self._stream.close)
            for staging in (*self._staging, *(late.staging for late in self._late.values())):
                closing.callback(staging.close)
            for event in self._events:
                closing.callback(event.close)
            closing.callback(setattr, self, "context", None)
            self._replay.forget()

    def run(self, inputs: Arrays, *, is_timed: bool = False) -> dict[str, Array]:
        for port in self._checked:
            port.check(inputs[port.name])
        return {port.name: view.astype(port.dtype) for port, view in self._run(inputs, is_timed, True)}

    def repeat(self, *, transfers: bool) -> None:
        """After a run that succeeded. It is timed."""
        self._run(None, True, transfers)

    def phases(self) -> Phases:
        """Of the last timed run."""
        start, uploaded, computed, end = self._events
        return Phases(self._enqueue_ms, uploaded.ms_since(start), computed.ms_since(uploaded), end.ms_since(computed))

    def _run(self, inputs: Arrays | None, is_timed: bool, transfers: bool) -> list[tuple[Port, Array]]:
        try:
            while is_timed and len(self._events) < _MARKS:
                self._events.append(self._stream.create_event())
            if inputs is not None:
                self._stage(inputs)
            return self._launch(self._events if is_timed else (), transfers)
        except BaseException as error:
            self._key = None
            self._stream.synchronize()  # Nothing may stay in flight. If the cause is fatal, this raises it.
            if isinstance(error, OutOfMemoryError):
                raise self.plan.out_of_memory(
                    "running a request", f"send a smaller one, or {_FEWER_CONTEXTS}"
                ) from None
            raise

    def _stage(self, inputs: Arrays) -> None:
        key = [inputs[port.name].shape for port in self._ports.inputs]
        if self._deciding:
            key += [tuple(inputs[port.name].flat) for port in self._deciding]
        if (*key,) != self._key:
            self._key = None
            self._bind(inputs)
            self._key = (*key,)
        assert self._sides is not None
        for port, view in self._sides[0].views:
            view[...] = inputs[port.name]

    def _launch(self, events: Sequence[Event], transfers: bool) -> list[tuple[Port, Array]]:
        assert self._sides is not None
        (given, made), stream = self._sides, self._stream
        replays = self._replay.prepare(self._try_enqueue)
        if events:
            events[0].record()
        if transfers and given.copied is not None:
            stream.upload(given.address, given.copied)
        if events:
            events[1].record()
            self._enqueue_ms = -1000 * perf_counter()
        if replays:
            self._replay.launch()
        else:
            self._enqueue()
        if events:
            self._enqueue_ms += 1000 * perf_counter()
            events[2].record()
        if transfers and made.copied is not None:
            stream.download(made.copied, made.address)
        results = made.views
        if transfers and self._late:
            results = self._with_late(results)
        if events:
            events[3].record()
        stream.synchronize()
        return results

    def _with_late(self, results: list[tuple[Port, Array]]) -> list[tuple[Port, Array]]:
        views = {port.name: view for port, view in results}
        views |= {name: late.fetch(self._stream) for name, late in self._late.items()}
        return [(port, views[port.name]) for port in self._ports.outputs]

    def _try_enqueue(self) -> bool:
        """An error that is logged is a failure, whatever the call returns."""
        mark = self._log.errors
        queued = self.context.execute_async_v3(self._stream.handle)
        return bool(queued) and (self._log.errors == mark or not self._log.since(mark))

    def _enqueue(self) -> None:
        for late in self._late.values():
            late.forget()
        mark = self._log.errors
        queued = self._try_enqueue()
        for late in self._late.values():
            if late.failure is not None:
                raise late.failure
        if not queued:
            if self._ports.inputs and self._log.blames_shapes(mark):
                raise self._failure(mark, InputError, "the model refused its inputs")
            raise self._failure(mark, ExecutionError, "the model failed")

    def _bind(self, inputs: Arrays) -> None:
        self._replay.forget()
        self._sides, mark = None, self._log.errors
        shapes = [(port, inputs[port.name].shape) for port in self._ports.inputs]
        for port, shape in shapes:
            if port.is_dynamic and not self.context.set_input_shape(port.tensor, shape):
                raise self._failure(mark, InputError, f"the model refused input {port.name!r} of shape {list(shape)}")
        given = self._lay_out(self._staging[0], shapes, mark)
        for port, view in given.views:
            if port.on_host:
                view[...] = inputs[port.name]
        shapes = [(port, known) for port in self._ports.outputs if (known := self._shape_of(port, mark)) is not None]
        self._sides = given, self._lay_out(self._staging[1], shapes, mark)

    def _shape_of(self, port: Port, mark: int) -> Shape | None:
        """None for an output that is sized during the run.

        `infer_shapes` is not used: where it fails, it raises without holding Python's lock, and may crash.
        """
        if port.name in self._late:
            return None
        try:
            shape: Shape | None = tuple(self.context.get_tensor_shape(port.tensor))
        except ValueError:  # Its rank is -1.
            shape = None
        if shape is None or self._log.since(mark):
            raise self._failure(mark, InputError, "the model refused its inputs")
        # TensorRT does not promise to read new values at an old address before the run.
        if OPEN not in shape and not (self._deciding and port.is_dynamic and not port.on_host):
            return shape
        late = self._late[port.name] = LateOutput(port, Staging(self.plan.device, mapped=self._mapped))
        self.context.set_output_allocator(port.tensor, late.allocator(self.plan.library.release.trt))
        self._replay.enabled = False
        return None

    def _lay_out(self, staging: Staging, shapes: list[tuple[Port, Shape]], mark: int) -> _Side:
        spans, on_gpu, end = {}, 0, 0
        for port, shape in sorted(shapes, key=lambda each: each[0].on_host):  # So that no copy touches the host's.
            size = math.prod(shape) * port.stored.itemsize
            start = end + -end % ALIGNMENT
            spans[port.name], end = (start, start + size), start + max(size, 1)
            on_gpu = on_gpu if port.on_host else start + size
        host, address, views = staging.host(end), staging.address(end), []
        for port, shape in shapes:
            start, stop = spans[port.name]
            if not self.context.set_tensor_address(
                port.tensor, (host.ctypes.data if port.on_host else address) + start
            ):
                raise self._failure(mark, ExecutionError, f"TensorRT refused the memory of {port.name!r}")
            views.append((port, host[start:stop].view(port.stored).reshape(shape)))
        return _Side(views, host[:on_gpu] if on_gpu and not self._mapped else None, address)

    def _failure(self, mark: int, kind: Callable[[str], Exception], summary: str) -> Exception:
        messages = self._log.since(mark)
        if is_out_of_memory(messages):
            return OutOfMemoryError(summary)
        return kind(f"{summary}: {name_the_node(reasons(messages), self._settings)}")
