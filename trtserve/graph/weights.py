"""Store large weights outside the graph, so that no model hits protobuf's 2 GB limit."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from trtserve.core.blob import MemoryBlob
from trtserve.core.errors import ModelError
from trtserve.core.text import unique_name
from trtserve.graph.edit import constant_value
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.walk import tensor_names

WEIGHTS_FILE = "weights.bin"
_ALIGNMENT = 64


def stays_in_graph(dtype: ir.DataType, rank: int, size: int) -> bool:
    """Whether a tensor stays inline: small ones, strings, and int64 vectors, which shape inference must read."""
    return dtype == ir.DataType.STRING or size < (1 << 20 if dtype == ir.DataType.INT64 and rank < 2 else 1024)


def _is_large(tensor: ir.TensorProtocol | None) -> bool:
    return tensor is not None and not stays_in_graph(tensor.dtype, len(tensor.shape), _size_of(tensor))


def _size_of(tensor: ir.TensorProtocol) -> int:
    return sum(map(len, tensor.numpy().flat)) if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def large_weights(model: ir.Model) -> dict[str, ir.TensorProtocol]:
    tensors = {name: value.const_value for name, value in model.graph.initializers.items()}
    return {name: tensor for name, tensor in tensors.items() if tensor is not None and _is_large(tensor)}


def constants(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            tensor = ir.convenience.get_const_tensor(node.outputs[0]) if operator_of(node) == "Constant" else None
            if tensor is not None:
                yield tensor


def weight_bytes(model: ir.Model) -> int:
    return sum(map(_size_of, {id(tensor): tensor for tensor in constants(model)}.values()))


def lift_constants(model: ir.Model) -> None:
    """Make every large constant a top-level initializer. An Identity takes its place, so that names do not change."""
    taken = tensor_names(model.graph)

    def lift(value: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        lifted = constant_value(unique_name(f"{value.name}.weight", taken), tensor)
        model.graph.register_initializer(lifted)
        return lifted

    for graph in list(model.graphs()):
        for node in graph:
            attribute = node.attributes.get("value") if operator_of(node) == "Constant" else None
            if attribute is not None and _is_large(attribute.as_tensor()):
                node.attributes.clear()
                node.op_type = "Identity"
                node.resize_inputs(1)
                node.replace_input_with(0, lift(node.outputs[0], attribute.as_tensor()))
        for name, value in list(graph.initializers.items()):
            tensor = value.const_value
            if graph is not model.graph and tensor is not None and _is_large(tensor) and not value.is_graph_input():
                alias = ir.node("Identity", [lift(value, tensor)], name=unique_name(f"{name}.alias", taken))
                alias.outputs[0].type = value.type
                value.replace_all_uses_with(alias.outputs[0], replace_graph_outputs=True)
                del graph.initializers[name]
                alias.outputs[0].name = name
                graph.insert_before(graph[0], alias) if len(graph) else graph.append(alias)


def serialize(model: ir.Model, weight_file: "WeightFile | None") -> onnx.ModelProto:
    """Serialize a model after `lift_constants`. Large weights refer to `weight_file`, or are inline without one."""
    if weight_file is None:
        return ir.serde.serialize_model(model)
    return without_weights(model, weight_file.offsets_in(model), weight_file.name)


def without_weights(
    model: ir.Model, offsets: Mapping[str, int] | None = None, file: str = WEIGHTS_FILE
) -> onnx.ModelProto:
    """Serialize a model with its large weights as references into `file`. Without `offsets` they are placeholders."""
    weights, initializers = large_weights(model), model.graph.initializers
    try:
        for name, tensor in weights.items():
            initializers[name].const_value = ir.ExternalTensor(
                file,
                0 if offsets is None else offsets[name],
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=name,
            )
        return ir.serde.serialize_model(model)
    finally:
        for name, tensor in weights.items():
            initializers[name].const_value = tensor


@dataclass(frozen=True)
class WeightFile:
    """The large weights of one or more models, packed into one blob. A shared tensor is stored once."""

    name: str
    blob: MemoryBlob
    _offsets: dict[int, int]
    _tensors: list[ir.TensorProtocol]  # Keeps the tensors alive, because `_offsets` is keyed by their id().

    @classmethod
    def of(cls, *models: ir.Model, others: Iterable[ir.TensorProtocol] = (), name: str = WEIGHTS_FILE) -> "WeightFile":
        tensors = {id(tensor): tensor for model in models for tensor in large_weights(model).values()}
        tensors |= {id(tensor): tensor for tensor in others}
        offsets, end = {}, 0
        for key, tensor in tensors.items():
            offsets[key] = end + -end % _ALIGNMENT
            end = offsets[key] + tensor.nbytes
        content = np.zeros(end, dtype=np.uint8).data
        for key, tensor in tensors.items():
            _copy(tensor, content[offsets[key] : offsets[key] + tensor.nbytes])
        return cls(name, MemoryBlob(content), offsets, list(tensors.values()))

    def offset_of(self, tensor: ir.TensorProtocol) -> int:
        return self._offsets[id(tensor)]

    def offsets_in(self, model: ir.Model) -> dict[str, int]:
        return {name: self.offset_of(tensor) for name, tensor in large_weights(model).items()}


def _copy(tensor: ir.TensorProtocol, target: memoryview) -> None:
    try:
        if not isinstance(tensor, ir.ExternalTensor):
            target[:] = tensor.tobytes()
            return
        # Read instead of mapping: each mapping holds a file descriptor, and there may be thousands of tensors.
        with open(tensor.path, "rb") as file:  # noqa: PTH123
            file.seek(tensor.offset or 0)
            if file.readinto(target) != len(target):
                raise ValueError("its data file was cut short")
    except (OSError, ValueError) as error:
        raise ModelError(
            f"cannot read the weights of tensor {tensor.name!r} ({error}): export the model again"
        ) from None
