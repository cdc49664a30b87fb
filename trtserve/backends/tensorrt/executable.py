"""Run a TensorRT payload."""

import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from trtserve.backends.base import LoadOptions, Runner, Stopwatch
from trtserve.backends.cuda.interface import Device
from trtserve.backends.tensorrt import payload as members
from trtserve.backends.tensorrt.attribution import attribute, read_layers
from trtserve.backends.tensorrt.context import TensorRtContext
from trtserve.backends.tensorrt.io_tensors import read_ports
from trtserve.backends.tensorrt.library import Library
from trtserve.backends.tensorrt.loaded import LoadedPlan
from trtserve.backends.tensorrt.log import subclass
from trtserve.core.blob import Files
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Phases, Trace

log = logging.getLogger("trtserve")


class TensorRtExecutable:
    """Each GPU holds the weights once, and each new context goes to the next GPU."""

    def __init__(
        self,
        library: Library,
        devices: Sequence[Device],
        payload: Files,
        info: EngineInfo,
        options: LoadOptions,
        origin: str,
        loaded: LoadedPlan | None = None,
    ) -> None:
        self.settings = settings = members.read_settings(payload, origin)

        def load(device: Device) -> LoadedPlan:
            return LoadedPlan(library, device, payload[members.PLAN].read(), info, settings, options, origin)

        self._load = load
        self._plans = [loaded if loaded is not None and loaded.device is each else load(each) for each in devices]
        self._ports = read_ports(self._plans[0], info, settings, origin)
        self._turns = itertools.count()
        # A DLA is driven from the host, and takes only memory that was registered with it.
        self._plain_gpu = info.dla_core is None and not (info.bare_plan and self._may_use_dla())
        self._graphs = options.cuda_graphs and self._plain_gpu
        is_dynamic = any(port.is_dynamic or port.on_host for port in self._ports.inputs)
        self._one_context_each = (
            is_dynamic and library.release.needs_sharing_to_be_asked and not settings.shares_profile
        )
        self._taken: weakref.WeakValueDictionary[int, TensorRtContext] = weakref.WeakValueDictionary()
        self._profilers: dict[int, _Profiler] = {}
        self._lock = threading.Lock()
        for device in devices:
            built_on = info.built_for.get("gpu", device.gpu.name)
            if built_on != device.gpu.name and not settings.hardware_compatible:
                log.warning(
                    "%s was tuned on %r, and runs on %r: a rebuild may be faster", origin, built_on, device.gpu.name
                )

    def create_runner(self) -> Runner:
        position = next(self._turns) % len(self._plans)
        return _Runner(self._create_lane(position, graphs=self._graphs), lambda: self._profiler(position))

    def describe_layers(self) -> str:
        return self._plans[0].describe_layers()

    def _may_use_dla(self) -> bool:
        plan = self._plans[0]
        return plan.device.gpu.integrated and plan.dla_cores > 0

    def _create_lane(self, position: int, *, graphs: bool) -> TensorRtContext:
        with self._lock:
            plan = self._plans[position]
            if self._one_context_each and position in self._taken:
                plan = self._load(plan.device)
            with plan.device:
                mapped = plan.device.gpu.integrated and self._plain_gpu
                lane = TensorRtContext(plan, self._ports, self.settings, mapped=mapped, graphs=graphs)
            self._taken.setdefault(position, lane)
            return lane

    def _profiler(self, position: int) -> "_Profiler":
        if position not in self._profilers:
            made = _Profiler(self._create_lane(position, graphs=False), self.settings)
            self._profilers.setdefault(position, made)
        return self._profilers[position]


class _LaneOwner:
    """The lock keeps two threads that share a context by mistake from getting each other's answers."""

    def __init__(self, lane: TensorRtContext) -> None:
        self._lane, self._device, self._lock = lane, lane.plan.device, threading.Lock()
        weakref.finalize(self, _close, lane, self._lock)


def _close(lane: TensorRtContext, lock: threading.Lock) -> None:
    with lock, lane.plan.device:
        lane.close()


class _Runner(_LaneOwner):
    def __init__(self, lane: TensorRtContext, profiler: Callable[[], "_Profiler"]) -> None:
        super().__init__(lane)
        self._profiler = profiler

    def run(self, inputs: Arrays) -> dict[str, Array]:
        with self._lock, self._device:
            return self._lane.run(inputs)

    def trace(self, inputs: Arrays, runs: int) -> Trace:
        return self._profiler().trace(inputs, runs)

    @property
    def stopwatch(self) -> Stopwatch:
        return self

    def timed_run(self, inputs: Arrays) -> Phases:
        with self._lock, self._device:
            self._lane.run(inputs, is_timed=True)
            return self._lane.phases()

    def timed_repeat(self, *, transfers: bool) -> Phases:
        with self._lock, self._device:
            self._lane.repeat(transfers=transfers)
            return self._lane.phases()


class _Profiler(_LaneOwner):
    """A context of its own, because one with a profiler waits for the GPU at every layer."""

    def __init__(self, lane: TensorRtContext, settings: members.Settings) -> None:
        super().__init__(lane)
        self._settings = settings
        self._totals = totals = dict[str, float]()

        def report_layer_time(_: Any, name: str, ms: float) -> None:
            totals[name] = totals.get(name, 0.0) + ms

        with self._device:
            lane.context.profiler = subclass(
                lane.plan.library.release.trt.IProfiler, report_layer_time=report_layer_time
            )
            self._layers = read_layers(lane.plan.describe_layers())

    def trace(self, inputs: Arrays, runs: int) -> Trace:
        with self._lock, self._device:
            outputs = self._lane.run(inputs)  # The first run of a shape does extra work.
            times: dict[str, list[float]] = {}
            for run in range(runs):
                self._totals.clear()
                outputs = self._lane.run(inputs)
                for name, ms in self._totals.items():
                    times.setdefault(name, [0.0] * runs)[run] = ms
        return Trace(outputs, *attribute(times, self._layers, self._settings))
