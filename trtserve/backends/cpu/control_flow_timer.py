"""Time the If, Loop and Scan kernels without ONNX Runtime's profiler.

The profiler's work for each kernel of a subgraph would count as the outer kernel's time, and can be many times that.
So the graph is cut: one plain run keeps the values that enter and leave these kernels, each runs alone on those, and
the profiler gets the rest of the graph, with their results as inputs. Random kernels are cut out too, since new
random values might not fit the kept ones.
"""

import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import onnx
import onnx.parser
import onnxruntime as ort

from trtserve.backends.cpu.attribution import Kernel
from trtserve.backends.cpu.session import Session
from trtserve.backends.cpu.strings import any_to_value
from trtserve.backends.cpu.values import OrtValue
from trtserve.core import dtypes
from trtserve.core.tensors import Arrays

Values = Mapping[str, OrtValue]
Open = Callable[[Path], Session]
_SHARED_WITH_NUMPY = re.compile(r"tensor\((bool|double|float|float16|u?int(8|16|32|64))\)")
_RANDOM = ("Dropout", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")


def has_subgraph(node: onnx.NodeProto) -> bool:
    return any(setting.HasField("g") for setting in node.attribute)


class ControlFlowTimer:
    """It writes its graphs beside `path`, whose weights they share. `whole` has every kernel, `rest` the others."""

    def __init__(self, path: Path, model: onnx.ModelProto, kernels: Sequence[Kernel], open_plain: Open) -> None:
        graph, self._open = model.graph, open_plain
        cut = {index: node for index, node in enumerate(graph.node) if has_subgraph(node) or node.op_type in _RANDOM}
        reads = {index: _outer_inputs(graph, kernels, index) for index in cut}
        results = [name for node in cut.values() for name in node.output if name]
        given, declared = [each.name for each in graph.input], {each.name for each in graph.output}
        self._kept = sorted({name for names in reads.values() for name in names}.difference(given).union(results))
        self._probe = results[0]
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._kept if name not in declared)
        self.whole = _save(path.with_stem("whole"), model)
        session = open_plain(self.whole)
        types = {each.name: each.type for each in (*session.get_inputs(), *session.get_outputs())}
        self._parts = {}
        for index, node in cut.items():
            part = _part(model, [node], reads[index], filter(None, node.output), types, kernels[index].inputs)
            self._parts[index] = _save(path.with_stem(f"part{index}"), part)
        others = [node for index, node in enumerate(graph.node) if index not in cut]
        read = {name for index, kernel in enumerate(kernels) if index not in cut for name in kernel.inputs}
        inputs = [each.name for each in session.get_inputs()] + results
        outputs = [self._probe, *(name for node in others for name in node.output if name in types)]
        self.rest = _save(path.with_stem("rest"), _part(model, others, inputs, outputs, types, read))

    def values(self, whole: Session, inputs: Arrays, options: ort.RunOptions) -> Values:
        """Return the inputs, and the values that enter and leave the kernels that were cut out."""
        given = {name: any_to_value(array, dtypes.dtype_of(array.dtype)) for name, array in inputs.items()}
        kept = whole.run_with_ort_values(self._kept, _feeds(whole, given), options)
        return given | dict(zip(self._kept, kept, strict=True))

    def kernel_ms(self, values: Values, runs: int, options: ort.RunOptions) -> dict[int, list[float]]:
        """Return the time of each kernel that was cut out in each run, by its index."""
        times: dict[int, list[float]] = {}
        for index, path in self._parts.items():
            run = _runner(self._open(path), values, options)
            run()
            for _ in range(runs):
                started = time.perf_counter()
                run()
                times.setdefault(index, []).append(1000 * (time.perf_counter() - started))
        return times

    def run_rest(self, session: Session, values: Values, options: ort.RunOptions) -> None:
        """ONNX Runtime runs every kernel, whichever output is fetched."""
        session.run_with_ort_values([self._probe], _feeds(session, values), options)


def _feeds(session: Session, values: Values) -> Values:
    """Leave out an empty optional, since ONNX Runtime crashes on one."""
    return {each.name: values[each.name] for each in session.get_inputs() if values[each.name].has_value()}


def _runner(session: Session, values: Values, options: ort.RunOptions) -> Callable[[], object]:
    """Return the quickest call. `run` converts strings and sequences, and the other adds tens of microseconds."""
    outputs = session.get_outputs()
    is_shared = all(_SHARED_WITH_NUMPY.fullmatch(each.type) for each in outputs)
    run = session.run if is_shared else session.run_with_ort_values
    return partial(run, [each.name for each in outputs], _feeds(session, values), options)


def _outer_inputs(graph: onnx.GraphProto, kernels: Sequence[Kernel], index: int) -> list[str]:
    """Return the computed or given values that a kernel reads, itself or within its subgraphs."""
    earlier = {name for kernel in kernels[:index] for name in kernel.outputs if name}
    given = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    return sorted((earlier | given).intersection(kernels[index].inputs))


def _part(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    inputs: Iterable[str],
    outputs: Iterable[str],
    types: Mapping[str, str],
    read: Collection[str],
) -> onnx.ModelProto:
    """Make a model of some nodes, with the weights among `read`."""
    graph = onnx.GraphProto(
        name="part",
        node=nodes,
        input=[_declared(name, types[name]) for name in inputs],
        output=[_declared(name, types[name]) for name in outputs],
        initializer=[each for each in model.graph.initializer if each.name in read],
        sparse_initializer=[each for each in model.graph.sparse_initializer if each.values.name in read],
    )
    return onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=graph
    )


def _declared(name: str, ort_type: str) -> onnx.ValueInfoProto:
    """Declare a value of any shape. ONNX's text format writes ONNX Runtime's `seq(tensor(float))` as `seq(float[])`."""
    spelled = re.sub(r"tensor\((\w+)\)", r"\1[]", ort_type.lower())
    return onnx.ValueInfoProto(name=name, type=onnx.parser.parse_graph(f"g ({spelled} x) => () {{}}").input[0].type)


def _save(path: Path, model: onnx.ModelProto) -> Path:
    path.write_bytes(model.SerializeToString())
    return path
