"""An ONNX graph as plain objects, and which of its tensors decide shapes."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import helper, numpy_helper

# The inputs whose values decide the shape of an output.
SHAPE_OPERANDS = {
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Pad", "TopK", "OneHot", "Split", "Squeeze", "Unsqueeze"), (1,)),
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2", "Upsample"), (1,)),
    **dict.fromkeys(("ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"), (1,)),
    **dict.fromkeys(("ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow"), (0,)),
    "STFT": (1, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
DATA_DEPENDENT = ("NonZero", "NonMaxSuppression")
CONTROL_FLOW = ("If", "Loop", "Scan")
QDQ = ("QuantizeLinear", "DequantizeLinear")
PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
LARGEST_SHAPE_TENSOR = 64


@dataclass
class Value:
    element: int = onnx.TensorProto.FLOAT
    shape: tuple | None = None  # Of sizes, names and None.

    @property
    def sizes(self):
        return tuple(size if isinstance(size, int) else -1 for size in self.shape or ())


@dataclass(eq=False)
class Node:
    proto: onnx.NodeProto
    index: int
    attributes: dict = field(default_factory=dict)
    bodies: dict = field(default_factory=dict)

    def __post_init__(self):
        self.name, self.op = self.proto.name, self.proto.op_type
        self.inputs, self.outputs = list(self.proto.input), list(self.proto.output)
        for each in self.proto.attribute:
            if each.type == each.GRAPH:
                self.bodies[each.name] = Body(each.g)
            else:
                self.attributes[each.name] = helper.get_attribute_value(each)
        captured = [name for body in self.bodies.values() for name in body.captured()]
        self.reads = [name for name in (*self.inputs, *captured) if name]

    def walk(self):
        for body in self.bodies.values():
            yield from body.walk()
        yield self

    @property
    def stacks_trips(self):
        return self.op == "Loop" and len(self.outputs) > len(self.inputs) - 2

    @functools.cached_property
    def anonymous(self):
        """Serialized without names, so that like nodes of every engine share a session."""
        inputs = [name and f"i{place}" for place, name in enumerate(self.inputs)]
        made = helper.make_node(self.op, inputs, [name and f"o{place}" for place, name in enumerate(self.outputs)])
        made.attribute.extend(self.proto.attribute)
        return made.SerializeToString()

    def shape_operands(self):
        places = (0,) if self.stacks_trips else SHAPE_OPERANDS.get(self.op, ())
        return [name for place, name in enumerate(self.inputs) if place in places and name]


class Body:
    def __init__(self, proto):
        self.proto = proto
        self.constants = {each.name: numpy_helper.to_array(each) for each in proto.initializer}
        self.inputs = [each.name for each in proto.input if each.name not in self.constants]
        self.outputs = [each.name for each in proto.output]
        self.nodes = []
        for index, each in enumerate(proto.node):
            node = Node(each, index)
            if node.op == "Constant":
                self.constants[node.outputs[0]] = _constant(*node.attributes.popitem())
            else:
                self.nodes.append(node)

    def walk(self):
        for node in self.nodes:
            yield from node.walk()

    def captured(self):
        own = {*self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs)}
        return [
            name for name in (*(name for node in self.nodes for name in node.reads), *self.outputs) if name not in own
        ]


def _constant(attribute, value):
    if attribute == "value":
        return numpy_helper.to_array(value)
    return np.array(value, np.float32 if "float" in attribute else np.int64)


def value_of(info):
    tensor = info.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Value(tensor.elem_type or onnx.TensorProto.FLOAT, shape if tensor.HasField("shape") else None)


class Graph(Body):
    """The main graph of a model whose types were inferred."""

    def __init__(self, model):
        super().__init__(model.graph)
        self.model = model
        self.opset = next((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), 17)
        self.producers = {name: node for node in self.walk() for name in node.outputs}
        self.weights, self.values = {}, {}
        for body in (*(body for node in self.walk() for body in node.bodies.values()), self):
            self.weights |= body.constants
            infos = (*body.proto.output, *body.proto.value_info, *body.proto.input)
            self.values |= {info.name: value_of(info) for info in infos}
        for name, array in self.weights.items():
            self.values[name] = Value(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        self.folded = set(self.weights)  # Known when the engine is built.
        for node in self.walk():
            if node.reads and self.folded.issuperset(node.reads):
                self.folded.update(node.outputs)
        self.shape_tensors, self.data_dependent = set(), set()
        for node in self.nodes:
            computable = [self._trace_shapes(inner) for inner in node.walk()]
            if not all(computable) or self.data_dependent.intersection(node.reads):
                self.data_dependent.update(node.outputs)

    def value(self, name):
        return self.values.get(name) or Value()

    def _trace_shapes(self, node):
        """Mark what the node's shape operands come from. False where its shape needs the data itself."""
        found, waiting = set(), node.shape_operands()
        while waiting:
            if (name := waiting.pop()) in found or name in self.shape_tensors:
                continue
            found.add(name)
            sizes = self.value(name).sizes
            if name in self.inputs and (-1 in sizes or math.prod(sizes) > LARGEST_SHAPE_TENSOR):
                return False
            if (producer := self.producers.get(name)) and producer.op not in ("Shape", "Size"):
                if producer.op in DATA_DEPENDENT:
                    return False
                waiting += producer.reads
        self.shape_tensors |= found
        return node.op not in DATA_DEPENDENT and not (node.stacks_trips and node.inputs[1])
