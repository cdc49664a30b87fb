"""Runs a graph node by node, in the precision that the build chose for each."""

import itertools
import time

import numpy as np

from . import dtypes, operators
from .graph import QDQ

INT32 = np.iinfo(np.int32)


class LayerError(Exception):
    pass


class Interpreter:
    def __init__(self, graph, version, plugins, rounding=None, quantized=None):
        self.graph, self.plugins = graph, plugins
        self.rounding = rounding or {}  # Node -> the type that its floats pass through.
        self.quantized = quantized or {}  # Node -> input -> the magnitude that 127 stands for.
        self.has_int64 = version != "8.6"

    def run(self, inputs):
        """The outputs, and each node's milliseconds."""
        times = {}
        scope = self._run(self.graph, {}, inputs, dry=False, times=times)
        return {name: scope[name] for name in self.graph.outputs}, times

    def shapes(self, input_shapes, shape_values):
        """Of every tensor whose shape does not depend on data."""
        inputs = {}
        for name, shape in input_shapes.items():
            dtype = dtypes.NUMPY[dtypes.from_onnx(self.graph.value(name).element, "11.4")]
            given = shape_values.get(name)
            inputs[name] = operators.zeros(shape, dtype) if given is None else np.array(given, dtype).reshape(shape)
        return {name: array.shape for name, array in self._run(self.graph, {}, inputs, dry=True).items()}

    def _run(self, body, outer, inputs, dry, times=None):
        scope = outer | {name: self._weights(array) for name, array in body.constants.items()}
        for name, array in inputs.items():
            scope[name] = array.astype(np.int64) if self.graph.value(name).element == 7 else array
        for node in body.nodes:
            if dry and self.graph.data_dependent.intersection(node.outputs):
                continue
            started = time.thread_time()  # Other processes must not decide which layer is the slowest.
            try:
                with np.errstate(all="ignore"):
                    results = self._node(node, scope, dry)
            except LayerError:
                raise
            except Exception as error:
                raise LayerError(_describe(node, error)) from None
            scope.update((name, self._narrow(each)) for name, each in zip(node.outputs, results, strict=False) if name)
            if times is not None:
                times[node.name] = (time.thread_time() - started) * 1000
        return scope

    def _weights(self, array):
        clamp = array.dtype == np.int64 and not self.has_int64
        return self._narrow(np.asarray(array.clip(INT32.min, INT32.max)) if clamp else array)

    def _narrow(self, array):
        if array.dtype == np.int64 and not self.has_int64:
            return array.astype(np.int32).astype(np.int64)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def _node(self, node, scope, dry):
        arrays = [scope[name] if name else None for name in node.inputs]
        if node.bodies:
            return {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op](node, scope, dry, *arrays)
        if dry and node.op not in self.plugins and not self.graph.shape_tensors.intersection(node.outputs):
            results = operators.placeholders(node, self.graph.opset, arrays, self.graph.shape_tensors)
            if results is not None:
                return results
        rounding = None if dry else self.rounding.get(node.name)
        for place, name in enumerate(node.inputs):
            if name in self.quantized.get(node.name, ()):
                arrays[place] = _through_int8(node, arrays[place], self.quantized[node.name][name])
            elif name not in node.shape_operands() and not (node.op in QDQ and place):
                arrays[place] = _through(rounding, arrays[place])
        if node.op in self.plugins:
            results = self.plugins[node.op].compute(node.attributes, *arrays)
        else:
            results = operators.compute(node, self.graph.opset, arrays)
        return [_through(rounding, each) for each in results]

    def _call(self, body, scope, dry, arrays):
        inner = self._run(body, scope, dict(zip(body.inputs, map(np.asarray, arrays), strict=True)), dry)
        return [inner[name] for name in body.outputs]

    def _if(self, node, scope, dry, condition):
        return self._call(node.bodies["then_branch" if condition.item() else "else_branch"], scope, dry, [])

    def _loop(self, node, scope, dry, trips, going, *state):
        body, rows = node.bodies["body"], []
        scans = len(node.outputs) - len(state)
        if dry and not scans:
            return state
        going = np.array(True) if going is None else going
        for trip in itertools.count() if trips is None else range(trips.item()):
            if not going.item():
                break
            going, *results = self._call(body, scope, dry, [np.int64(trip), going, *state])
            state, row = results[: len(state)], results[len(state) :]
            rows.append(row)
        if scans and not rows:
            row = self._call(body, scope, True, [np.int64(0), going, *state])[-scans:]
            return [*state, *(each[None][:0] for each in row)]
        return [*state, *map(np.stack, zip(*rows, strict=True))]

    def _scan(self, node, scope, dry, *arrays):
        def oriented(kind, place):
            axis, backwards = (node.attributes.get(f"scan_{kind}_{each}") for each in ("axes", "directions"))
            return axis[place] if axis else 0, -1 if backwards and backwards[place] else 1

        carried = len(arrays) - node.attributes["num_scan_inputs"]
        state, sequences, rows = arrays[:carried], [], []
        for place, array in enumerate(arrays[carried:]):
            axis, step = oriented("input", place)
            sequences.append(np.moveaxis(array, axis, 0)[::step])
        for items in zip(*sequences, strict=True):
            results = self._call(node.bodies["body"], scope, dry, [*state, *items])
            state = results[:carried]
            rows.append(results[carried:])
        for place, column in enumerate(zip(*rows, strict=True)):
            axis, step = oriented("output", place)
            state.append(np.stack(column[::step], axis))
        return state


def _through(dtype, array):
    if dtype is None or array is None or array.dtype != np.float32:
        return array
    return array.astype(dtypes.NUMPY[dtype]).astype(np.float32)


def _through_int8(node, array, magnitude):
    """Weights come with no magnitude: each output channel has its own."""
    if magnitude is None:
        channel = {"Conv": 0, "ConvTranspose": 1}.get(node.op, 0 if node.attributes.get("transB") else array.ndim - 1)
        magnitude = np.abs(array).max(tuple(axis for axis in range(array.ndim) if axis != channel), keepdims=True)
    scale = np.maximum(np.float32(magnitude) / 127, np.float32(1e-30))
    return (np.rint(array / scale).clip(-128, 127) * scale).astype(array.dtype)


def _describe(node, error):
    if node.op == "Reshape":
        return f"IShuffleLayer {node.name}: reshaping failed for tensor: {node.inputs[0]} {error}"
    return f"{node.name}: {str(error).rpartition('Status Message: ')[2]}"
