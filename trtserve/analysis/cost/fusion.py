"""Group nodes into the layers that a runtime would run, as ST's and NVIDIA's both do."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from trtserve.analysis.cost import operators
from trtserve.analysis.cost.arithmetic import Work, total, work_of
from trtserve.analysis.cost.operators import kind_of
from trtserve.analysis.cost.sizes import Sizes
from trtserve.graph.edit import input_of, only_reader
from trtserve.graph.walk import values_read_by

_POOLS = (*operators.WINDOW_POOLS, *operators.GLOBAL_POOLS)
_TAKE_AN_ACTIVATION = ("Add", "BatchNormalization", "Sum")
BIAS, SCALE, ACTIVATION, POOL, CONVERSION = "bias", "scale", "activation", "pool", "conversion"


@dataclass(eq=False)
class Fused:
    head: ir.Node
    tail: dict[ir.Node, str] = field(default_factory=dict)  # In order, each with its role.
    feeders: list[ir.Node] = field(default_factory=list)  # The dequantizations that it is the first to read.

    @property
    def nodes(self) -> list[ir.Node]:
        return [self.head, *self.tail, *self.feeders]

    @property
    def last(self) -> ir.Node:
        return next(reversed(self.tail), self.head)

    def role(self, role: str) -> ir.Node | None:
        return next((node for node, each in self.tail.items() if each == role), None)


def fuse(graph: ir.Graph, sizes: Sizes, devices: Mapping[ir.Node, str]) -> list[Fused]:
    """In running order. Nodes that compute only on constants are in none, and none spans two devices."""
    layers, taken, waiting = [], set[ir.Node](), dict[ir.Node, None]()
    for node in graph:
        if node in sizes.folded or node in taken:
            continue
        if is_absorbed(node):
            waiting[node] = None
            continue
        layer = Fused(node)
        for producer in (value.producer() for value in values_read_by(node)):
            if producer in waiting:
                layer.feeders.append(producer)
                del waiting[producer]
        while (follower := _follower(layer)) and devices.get(follower) == devices.get(node):
            if (role := _role(layer, follower, sizes)) is None:
                break
            layer.tail[follower] = role
            taken.add(follower)
        layers.append(layer)
    return layers


def is_absorbed(node: ir.Node) -> bool:
    """A dequantization is done by its readers, on the way in."""
    return kind_of(node) == "DequantizeLinear" and not node.outputs[0].is_graph_output()


def _follower(layer: Fused) -> ir.Node | None:
    results = [value for value in layer.last.outputs if value.uses() or value.is_graph_output()]
    return only_reader(results[0]) if results == [layer.last.outputs[0]] else None


def _role(layer: Fused, node: ir.Node, sizes: Sizes) -> str | None:
    head, kind, done, given = kind_of(layer.head), kind_of(node), set(layer.tail.values()), layer.last.outputs[0]
    others = [value for value in node.inputs if value is not None and value is not given]
    if not all(map(sizes.is_constant, others)) or CONVERSION in done or any(each.uses() for each in node.outputs[1:]):
        return None
    is_product = head in operators.PRODUCTS
    weights = input_of(layer.head, operators.PRODUCTS[head][0]) if is_product else None
    has_weights, shape = weights is not None and sizes.is_constant(weights), sizes.shape(given)
    if kind == "QuantizeLinear" and head not in operators.VIEWS:
        return CONVERSION
    if kind == "Add" and has_weights and not done and shape and sizes.shape(node.outputs[0]) == shape:
        return BIAS if sizes.elements(others[0]) == shape[1 if "Conv" in head else -1] else None
    if kind == "BatchNormalization" and has_weights and done <= {BIAS} and ("Conv" in head or len(shape or ()) == 2):
        return SCALE
    if kind in operators.ACTIVATIONS and (is_product or head in _TAKE_AN_ACTIVATION) and done <= {BIAS, SCALE}:
        return ACTIVATION
    return POOL if kind in _POOLS and "Conv" in head and POOL not in done else None


def work_of_layer(layer: Fused, sizes: Sizes) -> Work:
    """By ST's convention: the products, the bias's length, and the elements that an activation or a pool reads."""

    def of_body(body: ir.Graph) -> Work:
        return total(work_of_layer(each, sizes) for each in fuse(body, sizes, {}))

    work = work_of(layer.head, sizes, of_body)
    read = [sizes.elements(node.inputs[0]) for node, role in layer.tail.items() if role in (ACTIVATION, POOL)]
    return work + total(Work(0, count) for count in (*read, added_bias(layer, sizes)))


def added_bias(layer: Fused, sizes: Sizes) -> int | None:
    """The length of the bias that folding gives a layer which had none."""
    folded = layer.role(SCALE) or layer.role(BIAS)
    own = operators.PRODUCTS.get(kind_of(layer.head), (0, None))[1]
    if folded is None or (own is not None and input_of(layer.head, own) is not None):
        return 0
    return sizes.elements(next(value for value in folded.inputs if value is not None and sizes.is_constant(value)))
