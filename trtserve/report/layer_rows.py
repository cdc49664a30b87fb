"""The rows of a page's layer table. They are the terminal's rows, and a measured row also has its nodes' costs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trtserve.analysis.results import LayerCost
from trtserve.core.shapes import Shape
from trtserve.core.text import quoted
from trtserve.core.timing import OPTIMIZED_AWAY, LayerTime
from trtserve.graph.cost.arithmetic import sum_if_known
from trtserve.report.profile_text import row_name


@dataclass(frozen=True, kw_only=True)
class Row:
    name: str
    nodes: tuple[str, ...]
    cost: LayerCost | None = None  # None for work that is not in the model, such as a reformat.
    error: float | None = None  # The relative error of its output, against FP32.
    step: str = ""
    ms: float | None = None
    never_runs: bool = False


def analyzed_rows(layers: Iterable[LayerCost], errors: Mapping[str, float]) -> list[Row]:
    return [Row(name=each.name, nodes=each.nodes, cost=each, error=_error([each], errors)) for each in layers]


def kernels_of(times: Sequence[LayerTime]) -> dict[str, int]:
    """Return the index of the row that ran each node."""
    return {node: index for index, timed in enumerate(times) if timed.name != OPTIMIZED_AWAY for node in timed.nodes}


def measured_rows(times: Sequence[LayerTime], layers: Sequence[LayerCost], errors: Mapping[str, float]) -> list[Row]:
    """`layers` are from an analysis with `kernels_of(times)`, so that none spans two rows and no time is divided."""
    kernels, names = kernels_of(times), list(map(row_name, times))
    idle = next((index for index, timed in enumerate(times) if timed.name == OPTIMIZED_AWAY), None)
    members, sources = defaultdict[int | None, list[LayerCost]](list), dict[str, str]()
    for layer in layers:
        index = next((kernels[node] for node in layer.nodes if node in kernels), idle)
        apart = [node for node in layer.nodes if kernels.get(node, index) != index]  # Only Q/DQ nodes can be.
        caveat = f"the type and the precision assume that {quoted(apart)} ran in this row, not in another"
        members[index].append(replace(layer, reasons=(*layer.reasons, caveat)) if apart else layer)
        if index is not None and index != idle:
            sources[layer.name] = names[index]
        elif layer.input_sources:  # Its readers get their data from the row before it.
            sources[layer.name] = sources.get(layer.input_sources[0], layer.input_sources[0])
    read_elsewhere = {name for held in members.values() for name in _sources_of(held) - {layer.name for layer in held}}
    return [
        Row(
            name=names[index],
            nodes=timed.nodes,
            cost=_summed(members[index], sources, read_elsewhere) if members[index] else None,
            error=None if index == idle else _error(members[index], errors),
            step=timed.step,
            ms=None if timed.name == OPTIMIZED_AWAY else timed.ms,
            never_runs=timed.name == OPTIMIZED_AWAY,
        )
        for index, timed in enumerate(times)
    ]


def _sources_of(layers: Iterable[LayerCost]) -> set[str]:
    return {name for layer in layers for name in layer.input_sources}


def _summed(layers: Sequence[LayerCost], sources: Mapping[str, str], read_elsewhere: set[str]) -> LayerCost:
    """Return the cost of the layers that ran as one row. Its inputs are named after the rows that give them."""
    inside, read_inside = {layer.name for layer in layers}, _sources_of(layers)
    inputs: dict[tuple[str, Shape | None], None] = {
        (sources.get(name, name), shape): None
        for layer in layers
        for name, shape in zip(layer.input_sources, layer.input_shapes, strict=True)
        if name not in inside
    }
    last = [layer for layer in layers if layer.name in read_elsewhere or layer.name not in read_inside]
    return LayerCost(
        name=layers[0].name,
        type=" + ".join(layer.type for layer in layers),
        nodes=tuple(node for layer in layers for node in layer.nodes),
        connected_to=tuple(dict.fromkeys(name for name, _ in inputs)),
        input_shapes=tuple(shape for _, shape in inputs),
        input_sources=tuple(name for name, _ in inputs),
        output_shapes=tuple(shape for layer in last for shape in layer.output_shapes),
        params=sum(layer.params for layer in layers),
        macs=sum_if_known([layer.macs for layer in layers]),
        macc=sum_if_known([layer.macc for layer in layers]),
        weight_bytes=sum(layer.weight_bytes for layer in layers),
        live_bytes=max(layer.live_bytes for layer in layers),
        precision="+".join(dict.fromkeys(layer.precision for layer in layers)),
        device="+".join(dict.fromkeys(layer.device for layer in layers)),
        reasons=tuple(dict.fromkeys(reason for layer in layers for reason in layer.reasons)),
        estimated_ms=None,
        bound_by=None,
    )


def _error(layers: Sequence[LayerCost], errors: Mapping[str, float]) -> float | None:
    return next((errors[node] for layer in reversed(layers) for node in reversed(layer.nodes) if node in errors), None)
