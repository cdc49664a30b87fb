"""Time each ONNX Runtime kernel. This module is imported only when a profile is requested.

ONNX Runtime's profiler belongs to a session and cannot be restarted. So the optimized graph is saved once, and each
trace opens a short-lived session on it, which skips the optimizer and runs the same kernels as the real session.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnx
import onnxruntime as ort

from trtserve.backends.base import LoadOptions
from trtserve.backends.cpu import payload
from trtserve.backends.cpu.attribution import Kernel, attribute
from trtserve.backends.cpu.control_flow_timer import ControlFlowTimer, has_subgraph
from trtserve.backends.cpu.session import (
    ORT_ERRORS,
    Session,
    SessionOptions,
    open_payload,
    open_session,
    plain_message,
    session_options,
)
from trtserve.core.blob import Files
from trtserve.core.errors import ExecutionError
from trtserve.core.exiting import temporary_folder
from trtserve.core.tensors import Array, Arrays
from trtserve.core.text import unique_name
from trtserve.core.timing import LayerTime, Trace

_EVENT_SUFFIX = "_kernel_time"
_SET_UP_ERRORS: tuple[type[Exception], ...] = (OSError, *ORT_ERRORS)
_WARM_UP_RUNS = 2  # The first run allocates, and the second plans its memory from the first.
_MAX_EVENTS = 200_000  # Keeps the profiler's log quick to parse.
T = TypeVar("T")


class CpuProfiler:
    def __init__(self, files: Files, options: LoadOptions) -> None:
        self._options = options
        try:
            self._folder = temporary_folder(self, "trtserve-profile-")
            self._graph = self._folder / "optimized.onnx"
            saving = self._session_options()
            saving.optimized_model_filepath = str(self._graph)
            saving.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.bin")
            open_payload(files, saving)
            model = onnx.load(self._graph, load_external_data=False)
            self._kernels = _number_kernels(model)
            self._graph.write_bytes(model.SerializeToString())
            has_subgraphs = any(map(has_subgraph, model.graph.node))
            self._timer = ControlFlowTimer(self._graph, model, self._kernels, self._open) if has_subgraphs else None
        except _SET_UP_ERRORS as error:
            raise _cannot_profile(error) from None
        self._rows = attribute(payload.LINEAGE_JSON.validate_json(bytes(files[payload.LINEAGE].read())), self._kernels)

    def trace(
        self, run: Callable[[Session], dict[str, Array]], inputs: Arrays, runs: int, options: ort.RunOptions
    ) -> Trace:
        """`run` runs a session of the whole model on `inputs`, with `options`."""
        runs = max(1, min(runs, _MAX_EVENTS // max(1, len(self._kernels))))
        if self._timer is None:
            outputs, kernel_ms = self._profile(self._graph, run, runs)
        else:
            outputs, kernel_ms = self._profile_in_parts(self._timer, run, inputs, runs, options)
        rows_ms = [kernel_ms[list(row.kernels)].sum(axis=0) for row in self._rows]
        layers = (LayerTime(row.name, row.nodes, float(ms.mean())) for row, ms in zip(self._rows, rows_ms, strict=True))
        return Trace(outputs, tuple(layers), tuple(tuple(ms.tolist()) for ms in rows_ms))

    def _profile_in_parts(
        self, timer: ControlFlowTimer, run: Callable[[Session], T], inputs: Arrays, runs: int, options: ort.RunOptions
    ) -> tuple[T, Array]:
        outputs = run(whole := self._open(timer.whole))
        try:
            values = timer.values(whole, inputs, options)
            del whole  # Each session holds its own copy of the weights.
            _, kernel_ms = self._profile(timer.rest, lambda session: timer.run_rest(session, values, options), runs)
            for index, times in timer.kernel_ms(values, runs, options).items():
                kernel_ms[index] = times
        except ORT_ERRORS as error:
            raise ExecutionError(f"the model failed: {plain_message(error)}") from None
        return outputs, kernel_ms

    def _profile(self, graph: Path, run: Callable[[Session], T], runs: int) -> tuple[T, Array]:
        """Return the last run's result, and milliseconds as an array of [kernels, runs]."""
        session = self._open(graph, is_profiled=True)
        try:
            for _ in range(_WARM_UP_RUNS + runs):
                result = run(session)
        finally:
            log = Path(session.end_profiling())
            events = log.read_text(errors="replace")
            log.unlink()
        return result, self._kernel_ms(events, runs)

    def _open(self, graph: Path, *, is_profiled: bool = False) -> Session:
        options = self._session_options()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_profiling = is_profiled
        options.profile_file_prefix = str(self._folder / "events")
        try:
            return open_session(str(graph), options)
        except ORT_ERRORS as error:
            raise _cannot_profile(error) from None

    def _session_options(self) -> SessionOptions:
        return session_options(self._options.threads, shares_cores=bool(self._options.served_contexts))

    def _kernel_ms(self, events: str, runs: int) -> Array:
        durations: dict[str, list[int]] = {f"k{index}{_EVENT_SUFFIX}": [] for index in range(len(self._kernels))}
        for event in json.loads(events):
            if event["name"] in durations:
                durations[event["name"]].append(event["dur"])
        measured = [times[_WARM_UP_RUNS:] for times in durations.values()]
        # Some kernels have no events: control flow, and FP16 casts that a session removes even unoptimized.
        return np.array([[us / 1000 for us in times or [0] * runs] for times in measured]).reshape(-1, runs)


def _cannot_profile(error: Exception) -> ExecutionError:
    return ExecutionError(
        f"cannot set up profiling: {plain_message(error)}. It needs room for the model in the folder for "
        "temporary files, which TMPDIR sets"
    )


def _number_kernels(model: onnx.ModelProto) -> list[Kernel]:
    """Rename the kernels k0, k1, ...: ONNX Runtime's names may repeat, and it writes them into JSON unescaped."""
    _rename_shadowing(model.graph, set(), {})
    kernels = []
    for index, node in enumerate(model.graph.node):
        activation = next((each.s.decode() for each in node.attribute if each.name == "activation"), "")
        transposes = node.op_type.startswith("Reorder") and any(
            a.name == "channels_last" and a.i for a in node.attribute
        )
        inputs = (*node.input, *_rename_nested(node))
        kernels.append(Kernel(node.name, node.op_type, inputs, tuple(node.output), activation, transposes))
        node.name = f"k{index}"
    return kernels


def _rename_shadowing(graph: onnx.GraphProto, outer: set[str], renamed: dict[str, str]) -> None:
    """Rename the tensors of a subgraph that repeat an outer name. ONNX Runtime makes those, but cannot load them."""
    own = {name for node in graph.node for name in node.output if name}
    taken = outer | own
    renamed = renamed | {name: unique_name(name, taken) for name in own & outer}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
        for setting in node.attribute:
            if setting.HasField("g"):
                _rename_shadowing(setting.g, taken, renamed)
    for value in (*graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)


def _rename_nested(node: onnx.NodeProto) -> list[str]:
    """Rename the nodes in subgraphs, whose names may repeat too. Return the tensors that they read."""
    read: list[str] = []
    for setting in node.attribute:
        for index, inner in enumerate(setting.g.node):
            inner.name = f"nested{index}"
            read += [*inner.input, *_rename_nested(inner)]
    return read
