"""Compute the layers and totals of a prepared graph at fixed shapes."""

from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from trtserve.analysis import roofline
from trtserve.analysis.cost.fusion import FusedLayer, is_fused_dequantize, layer_operations
from trtserve.analysis.cost.graph_cost import AssumedPrecisions, GraphCost, assumed_precisions
from trtserve.analysis.cost.weights import WeightCounter
from trtserve.analysis.dla_plan import DlaPlan
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.results import Analysis, LayerCost, MemoryRequirement, Totals, Verdict
from trtserve.core import dtypes
from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.schemes import FP16, FP32, HALF, INT4, SCHEMES
from trtserve.core.shapes import DYNAMIC, Shape, format_shapes
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted, unique_name
from trtserve.graph.cost import operators
from trtserve.graph.cost.arithmetic import sum_if_known
from trtserve.graph.cost.recorded import recorded_facts
from trtserve.graph.cost.sizes import SURELY_FAILING, TensorShapes
from trtserve.graph.dla.placement import count_segments, segment_warnings
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.graph.precisions import node_precisions
from trtserve.graph.shape_inference.facts import describe, operator_of
from trtserve.graph.walk import values_read_by

_ESTIMATE_NOTE = "these are the sizes that {} would give. A build keeps some nodes in higher precision for accuracy"


@dataclass(frozen=True, kw_only=True)
class AnalysisOptions:
    memory: MemoryBudget
    precisions: tuple[str, ...] = ()  # Those to estimate the sizes in, from the highest down.
    compression: int | None = None
    dla_core: int | None = None
    allow_gpu_fallback: bool = False
    built: EngineInfo | None = None  # An engine's precisions and placement apply unless the options override them.
    on_dla: DlaPlan | None = None  # What a build for the DLA would decide, unless `built` is such a build.
    kernels: Mapping[str, int] = field(default_factory=dict)  # By source node, its profile row. No layer spans two.


class Analyzer:
    def __init__(self, prepared: PreparedGraph, shapes: Mapping[str, Shape], options: AnalysisOptions) -> None:
        self._prepared, self.shapes = prepared, shapes
        self._graph, self._origins = prepared.model.graph, prepared.origins()
        recorded = recorded_facts(prepared.source, shapes)
        self._sizes = sizes = TensorShapes(prepared.model, shapes, recorded, at_most=True)
        self._open = TensorShapes(prepared.model, shapes, recorded, at_most=False) if sizes.bounded else sizes
        for node, reason in self._open.conflicts.items():
            if node.graph is self._graph and operator_of(node) in SURELY_FAILING:
                raise ModelError(
                    f"the model cannot run the shapes {format_shapes(shapes)}, because at {describe(node)} {reason}: "
                    f"give others with {option('shapes')}"
                )
        by_origin = node_precisions(prepared, sizes)
        self._own = {node: by_origin.get(self._origins[node], "fp32") for node in self._graph}
        self._apply(options)

    def _apply(self, options: AnalysisOptions) -> None:
        self.options, self._target = options, options.memory.target
        self.lowering = self._lowered(self._own)
        self.precisions = self._own | dict(self.lowering.by_node)
        self._reasons: dict[ir.Node, tuple[str, ...]] = {}
        self._segments: tuple[int, int] | tuple[None, None] = None, None
        kernels = {
            node: options.kernels[self._origins[node]]
            for node in self._graph
            if self._origins[node] in options.kernels and node.op_type not in ("QuantizeLinear", "DequantizeLinear")
        }
        self._tally = GraphCost(self._graph, self._sizes, self.lowering, self._place(), kernels)
        counter = WeightCounter(self._sizes, options.compression, self.lowering.rest)
        self._weights = [counter.count(each, self.lowering.by_node.get(each.head)) for each in self._tally.layers]
        if self._weights:
            counter.add_constant_outputs(self._weights[-1], self._graph)

    def with_options(self, options: AnalysisOptions) -> "Analyzer":
        """Return an analyzer that shares this one's shape inference."""
        other = copy(self)
        other._apply(options)
        return other

    def at_shapes(self, shapes: Mapping[str, Shape]) -> "Analyzer | None":
        """Return an analyzer for only the memory at other shapes, or None if the graph cannot run them."""
        recorded = recorded_facts(self._prepared.source, shapes)
        other, sizes = copy(self), TensorShapes(self._prepared.model, shapes, recorded, at_most=True)
        other.shapes, other._tally = shapes, replace(self._tally, sizes=sizes)
        fails = sizes.conflicts.keys() - self._sizes.conflicts.keys()
        return None if fails or len(other._tally.unsized) > len(self._tally.unsized) else other

    @property
    def ram_bytes(self) -> int:
        return self._tally.ram_bytes(overlapped=self.options.memory.is_microcontroller)

    @property
    def is_memory_complete(self) -> bool:
        return not self._tally.unsized

    @property
    def needs(self) -> tuple[MemoryRequirement, ...]:
        weight_bytes, ends = sum(each.bytes for each in self._weights), self._tally.input_output_bytes
        return self.options.memory.needs(weight_bytes, self.ram_bytes - ends, ends)

    @property
    def fits_memory(self) -> bool | None:
        if any(need.margin_bytes < 0 for need in self.needs):
            return False
        return True if self.needs and self.is_memory_complete else None

    def analysis(self, name: str, sha256: str, notes: tuple[str, ...]) -> Analysis:
        """Return the analysis, with an empty verdict."""
        tally, layers = self._tally, tuple(self._layers())
        known = [each.estimated_ms for each in layers if each.estimated_ms is not None]
        totals = Totals(
            params=sum(each.params for each in layers),
            macs=sum_if_known([each.macs for each in layers]),
            macc=sum_if_known([each.macc for each in layers]),
            known_macs=sum(each.macs or 0 for each in layers),
            known_macc=sum(each.macc or each.macs or 0 for each in layers),
            weight_bytes=sum(each.weight_bytes for each in layers),
            activation_bytes=tally.arena_bytes[0],
            overlapped_activation_bytes=tally.arena_bytes[1],
            input_output_bytes=tally.input_output_bytes,
            ram_bytes=self.ram_bytes,
            is_memory_complete=self.is_memory_complete,
            estimated_ms=sum(known) if known else None,
        )
        running = {node for each in layers for node in each.nodes}
        return Analysis(
            name=name,
            source_sha256=sha256,
            inputs=tuple(map(self._spec, self._graph.inputs)),
            outputs=tuple(map(self._spec, self._graph.outputs)),
            precision=self._describe_precision(layers),
            target=self._target,
            dla_core=self.options.dla_core,
            layers=layers,
            folded_nodes=tuple(node.name or "" for node in self._prepared.source if node.name not in running),
            totals=totals,
            verdict=Verdict(),
            dla_segments=self._segments[0],
            dla_crossings=self._segments[1],
            notes=(*notes, *self._notes()),
            warnings=tuple(self._warnings(layers)),
        )

    def _lowered(self, own: Mapping[ir.Node, str]) -> AssumedPrecisions:
        options, built = self.options, self.options.built
        if options.on_dla is not None:
            decided = options.on_dla.precisions
        elif built is not None and not options.precisions:
            decided = built.precisions
        else:
            return assumed_precisions(self._graph, self._sizes, own, options.precisions)
        planned = {node: decided.get(self._origins[node], own[node]) for node in self._graph}
        by_node = {node: each for node, each in planned.items() if each != own[node] and each in SCHEMES}
        return AssumedPrecisions(by_node, next((each for each in HALF if each in by_node.values()), None))

    def _describe_precision(self, layers: tuple[LayerCost, ...]) -> str:
        """Name the precisions of the convolutions and matrix products, or else of all layers, and their source."""
        options = self.options
        used = {each.precision for each in layers if each.macs} or {each.precision for each in layers} or {FP32}
        asked = [option(name, True) for name in options.precisions]
        asked += [option("compression", options.compression)] if options.compression else []
        if not asked and options.on_dla is not None and (options.built is None or options.built.dla_core is None):
            asked = ["the DLA"]
        basis = f"estimated for {' and '.join(asked)}" if asked else "as built" if options.built else "as in the model"
        return f"{'+'.join(sorted(used & SCHEMES.keys() or used))}, {basis}"

    def _place(self) -> dict[ir.Node, str]:
        options, target, built = self.options, self._target, self.options.built
        if options.dla_core is None:
            is_on_gpu = not target.is_microcontroller if target else built is not None and built.backend != "cpu"
            return dict.fromkeys(self._graph, "gpu" if is_on_gpu else "cpu")
        placed = options.on_dla or built
        assert placed is not None
        devices: dict[ir.Node, str] = {}
        for node in reversed(self._graph):  # A node that the lowering removes, such as a Q/DQ pair, joins its reader.
            of_reader = next((devices[each] for each in node.successors() if each in devices), "dla")
            devices[node] = placed.placement.get(self._origins[node], of_reader)
            if why := placed.placement_reasons.get(self._origins[node]):
                self._reasons[node] = (why,)
        if options.on_dla is not None:
            self._segments = options.on_dla.segments, options.on_dla.crossings
        else:
            on_dla = [node.name or "" for node, device in devices.items() if device == "dla"]
            folded = [node.name or "" for node in self._sizes.folded]
            self._segments = count_segments(self._prepared.model, on_dla, folded)
        return devices

    def _layers(self) -> Iterator[LayerCost]:
        tally, sizes, built = self._tally, self._sizes, self.options.built
        live, names = tally.lifetimes.live_bytes(), self._names()
        layer_of = {node: layer for layer in tally.layers for node in (layer.head, *layer.tail)}
        for layer, weighed in zip(tally.layers, self._weights, strict=True):
            head, work = layer.head, layer_operations(layer, sizes)
            read = [_before_dequantization(value) for value in values_read_by(head) if not sizes.is_constant(value)]
            results = [value for value in layer.last.outputs if value.uses() or value.is_graph_output()]
            moved_bytes = [*map(tally.size_of, (*read, *results)), weighed.read_bytes]
            moved = 0 if head.op_type in operators.VIEWS else sum_if_known(moved_bytes)
            device, precision = tally.devices[head], self.precisions[head]
            computes_in = (self.lowering.rest or FP32) if precision == INT4 else precision
            estimated_ms, bound_by = roofline.estimate(work, moved, computes_in, device, self._target)
            origins = tuple(dict.fromkeys(filter(None, (self._origins[node] for node in layer.nodes))))
            reasons = [why for node in layer.nodes for why in self._reasons.get(node, ())]
            reasons += [built.precision_reasons[each] for each in origins if built and each in built.precision_reasons]
            sources = tuple(
                names[layer_of[producer]] if (producer := each.producer()) in layer_of else each.name or ""
                for each in read
            )
            yield LayerCost(
                name=names[layer],
                type=" + ".join(node.op_type for node in (head, *layer.tail)),
                nodes=origins,
                connected_to=tuple(dict.fromkeys(sources)),
                input_shapes=tuple(map(self._shape, read)),
                input_sources=sources,
                output_shapes=tuple(map(self._shape, results)),
                params=weighed.params,
                macs=work.macs,
                macc=work.macc,
                weight_bytes=weighed.bytes,
                live_bytes=live[layer],
                precision=precision,
                device=device,
                reasons=tuple(dict.fromkeys((*reasons, *work.remarks, *self._data_dependence(layer, results)))),
                estimated_ms=estimated_ms,
                bound_by=bound_by,
            )

    def _names(self) -> dict[FusedLayer, str]:
        """Name each layer uniquely: an inlined function or If branch makes several layers from one source node."""
        taken = {value.name or "" for value in self._graph.inputs}
        return {
            each: unique_name(self._origins[each.head] or each.head.name or "", taken) for each in self._tally.layers
        }

    def _data_dependence(self, layer: FusedLayer, results: list[ir.Value]) -> Iterator[str]:
        for value in (value for value in results if self._open.shape(value) is None):
            if (most := self._sizes.shape(value)) is not None:
                yield f"its size is data-dependent, and is counted at its largest, {list(most)}"
            elif layer.last in self._sizes.bounded:
                yield "its size is data-dependent, with no known bound"

    def _shape(self, value: ir.Value) -> Shape | None:
        shape = self._open[value].shape
        return None if shape is None else tuple(size if isinstance(size, int) else DYNAMIC for size in shape)

    def _spec(self, value: ir.Value) -> TensorSpec:
        dtype = dtypes.BY_ONNX.get(self._sizes[value].dtype)
        return TensorSpec(value.name or "", dtype.name if dtype else "unknown", self._shape(value))

    def _notes(self) -> Iterator[str]:
        options, memory = self.options, self.options.memory
        if asked := " and ".join(option(name, True) for name in options.precisions):
            yield _ESTIMATE_NOTE.format(asked)
        bounded = (node for node in self._graph if node in self._sizes.bounded)
        if first := next((node for node in bounded if self._sizes.shape(node.outputs[0]) is not None), None):
            yield f"from {describe(first)} on, sizes depend on the data. The totals count them at their largest"
        if options.dla_core is not None and FP16 not in options.precisions and options.built is None:
            yield f"a DLA has no FP32, so {option('fp16', True)} is implied"
        if options.compression:
            count = sum(each.is_compressed for each in self._weights)
            yield f"{option('compression')} stores weights as table indices, which shrinks {count} dense layer(s)"
        if memory.target and not memory.target.is_microcontroller and memory.target.tensorrt is None:
            yield f'the operators are not checked, because the target {memory.target.title} has no "tensorrt" release'
        is_new = any(SCHEMES[name].strongly_typed for name in options.precisions)
        if is_new and memory.target and not memory.target.is_microcontroller and memory.target.capability is None:
            yield f'the precisions are not checked, because {memory.target.title} has no "compute_capability"'
        if memory.target is None and memory.ram is not None and memory.flash is None:
            yield f"{option('ram')} alone implies a microcontroller: give {option('flash')} to check the weights too"

    def _warnings(self, layers: tuple[LayerCost, ...]) -> Iterator[str]:
        if unknown := [each.name for each in layers if each.macc is None]:
            yield f"the cost of {quoted(unknown, 3)} is unknown, so the totals of operations are only lower bounds"
        if unsized := [value.name or "" for value in self._tally.unsized]:
            yield f"the size of {quoted(unsized, 3)} is unknown, so the memory is only a lower bound"
        target, options = self._target, self.options
        if target and options.compression and not target.is_microcontroller:
            yield f"TensorRT has no {option('compression')}, so on {target.title} the weights keep their full size"
        if target and target.is_microcontroller and FP16 in options.precisions and FP16 not in target.tops:
            yield f"{target.title} has no FP16 arithmetic, so it may not reach these sizes"
        if self.options.dla_core is not None and all(each.device != "dla" for each in layers):
            yield "nothing runs on the DLA"
        elif self._segments[0]:
            yield from segment_warnings(self._segments[0])


def _before_dequantization(value: ir.Value) -> ir.Value:
    """Return the quantized tensor behind `value`, if its dequantization is fused into the reader."""
    node = value.producer()
    return (node.inputs[0] or value) if node is not None and is_fused_dequantize(node) else value
