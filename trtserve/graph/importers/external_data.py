"""Validate an ONNX model's external data files, and point each tensor at its file's resolved path."""

import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import is_beside, open_to_read, real_path
from trtserve.graph.walk import proto_graphs
from trtserve.graph.weights import stays_in_graph

_CHUNK = 16 << 20


def resolve(model: onnx.ModelProto, path: Path | None, update_hash: Callable[[bytes], None]) -> None:
    """Resolve all external tensors, and hash their bytes. Large weights stay on disk; the rest are inlined."""
    for tensor, is_weight in _tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        file, offset, length = _locate(tensor, path)
        inline = not is_weight or stays_in_graph(ir.DataType(tensor.data_type), len(tensor.dims), length)
        chunks = []
        with open_to_read(file, ModelError) as data:
            data.seek(offset)
            for start in range(0, length, _CHUNK):
                chunk = data.read(min(_CHUNK, length - start))
                update_hash(chunk)
                if inline:
                    chunks.append(chunk)
        del tensor.external_data[:]
        if inline:
            tensor.data_location, tensor.raw_data = onnx.TensorProto.DEFAULT, b"".join(chunks)
        else:
            for key, value in (("location", file), ("offset", offset), ("length", length)):
                tensor.external_data.add(key=key, value=str(value))


def _tensors(model: onnx.ModelProto) -> Iterator[tuple[onnx.TensorProto, bool]]:
    """Yield each tensor, and whether it is a weight that can be stored outside the graph."""
    roots = [(model.graph, True)]
    for function in model.functions:
        yield from _attribute_tensors(function.node, movable=False)
        bodies = [attribute.g for node in function.node for attribute in node.attribute if attribute.HasField("g")]
        roots.extend((body, False) for body in bodies)
    for root, movable in roots:
        for graph in proto_graphs(root):
            yield from ((tensor, movable) for tensor in graph.initializer)
            for sparse in graph.sparse_initializer:
                yield from ((sparse.values, False), (sparse.indices, False))
            yield from _attribute_tensors(graph.node, movable=movable)


def _attribute_tensors(nodes: Iterable[onnx.NodeProto], *, movable: bool) -> Iterator[tuple[onnx.TensorProto, bool]]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t, movable and node.op_type == "Constant"
            if attribute.HasField("sparse_tensor"):
                yield from ((attribute.sparse_tensor.values, False), (attribute.sparse_tensor.indices, False))
            yield from ((tensor, False) for tensor in attribute.tensors)


def _locate(tensor: onnx.TensorProto, path: Path | None) -> tuple[Path, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"tensor {tensor.name!r} is stored in {location!r}"
    if path is None:
        raise ModelError(f"{subject}, which cannot be found from a model in memory: pass the model's path instead")
    try:
        offset = int(entries.get("offset") or 0)
        length = math.ceil(math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth / 8)
        recorded = int(entries.get("length") or 0) or length
        # A model saved on Windows may use backslashes.
        file = real_path(path.parent / location.replace("\\", "/"))
    except (ValueError, TypeError, InputError) as error:
        raise ModelError(f"{subject}, but its entry is faulty ({error}): export the model again") from None
    if offset < 0 or length < 0 or recorded != length:
        raise ModelError(
            f"{subject} as {recorded:,} bytes at offset {offset:,}, but its shape needs {length:,}: "
            "export the model again"
        )
    if not is_beside(file, path):
        raise ModelError(f"{subject}, outside the model's folder: keep the data file itself beside {path}")
    if not file.is_file():
        raise ModelError(f"{subject}, and {file} is missing: copy that file there, along with the model")
    if (size := file.stat().st_size) < offset + length:
        with open_to_read(file, ModelError) as data:
            pointer = data.read(23) == b"version https://git-lfs"
        remedy = "it is a Git LFS pointer, so run `git lfs pull`" if pointer else "it was cut short, so copy it again"
        raise ModelError(f"{subject} up to byte {offset + length:,}, but {file} has {size:,} bytes: {remedy}")
    return file, offset, length
