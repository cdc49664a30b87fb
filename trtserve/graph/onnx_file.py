"""Write a model as a standard ONNX file, for other tools. Call `lift_constants` on it first."""

from pathlib import Path

import onnx_ir as ir

from trtserve.core.files import atomic_write
from trtserve.graph import weights

MAX_INLINE_BYTES = 2000 << 20
_IR_VERSION_OF_OPSET_13 = 7


def fits_in_one_file(model: ir.Model) -> bool:
    return weights.weight_bytes(model) <= MAX_INLINE_BYTES


def to_bytes(model: ir.Model, data: weights.WeightFile | None = None) -> bytes:
    proto = weights.serialize(model, data)
    proto.ir_version = max(proto.ir_version, _IR_VERSION_OF_OPSET_13)
    return bytes(proto.SerializeToString())


def write(model: ir.Model, path: Path) -> None:
    """Write the model. If it exceeds protobuf's 2 GB limit, the weights go to an external data file, PATH.data."""
    data = None if fits_in_one_file(model) else weights.WeightFile.of(model, name=f"{path.name}.data")
    with atomic_write(path) as file:
        file.write(to_bytes(model, data))
        if data is not None:
            with atomic_write(path.with_name(data.name)) as beside:
                beside.write(data.blob.read())
