"""Write a config.pbtxt that Triton and its tensorrt and onnxruntime backends accept."""

from typing import Any

from google.protobuf import text_format

from trtserve.core import dtypes
from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.shapes import OPEN
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import quoted
from trtserve.processing.postprocessors.class_names import named_outputs
from trtserve.protocol.messages import POOL, inference

LABELS = "labels.txt"
_TYPES = POOL.FindEnumTypeByName("inference.DataType").values_by_name


def unbatched_reason(info: EngineInfo) -> str | None:
    """Return why the model cannot have a max_batch_size, which lets Triton send any batch from 1 up, or None."""
    if not info.batching.mergeable:
        return info.batching.reason
    if info.shape_values:
        return f"the values of {quoted(info.shape_values)} decide shapes"
    if (least := max(limits.min[0] for limits in info.shape_ranges.values())) > 1:
        return f"the engine's minimum batch size is {least}"
    if fixed := [spec.name for spec in (*info.inputs, *info.outputs) if not spec.shape or spec.shape[0] != OPEN]:
        return f"the first dimension of {quoted(fixed)} cannot vary"
    return None


def labeled_outputs(info: EngineInfo) -> list[str]:
    count, scores = len(info.class_names), named_outputs(info.outputs, info.class_names)
    return [
        spec.name for spec in info.outputs if spec.name in scores or (count and (spec.shape or ())[-1:] == (count,))
    ]


def check_tensors(info: EngineInfo, *, is_plan: bool) -> None:
    for role, specs in (("input", info.inputs), ("output", info.outputs)):
        for spec in specs:
            tensor = f"{role} {spec.name!r}"
            if dtypes.BY_NAME[spec.dtype].in_config not in _TYPES:
                raise ModelError(f"{tensor} is {spec.dtype}, which Triton has no type for: cast it in the model")
            if spec.shape is None:
                remedy = f"give {option('shapes')}" if role == "input" else "declare its shape in the model"
                raise ModelError(f"Triton must be told the rank of {tensor}, which is not known: {remedy}")
            if 0 in spec.shape:
                raise ModelError(f"{tensor} is always empty, which Triton does not support: remove it from the model")
            if is_plan and not spec.shape:
                raise ModelError(
                    f"{tensor} is a scalar, which Triton's tensorrt backend does not take: "
                    "give it the shape [1] in the model, or export the ONNX model or a CPU engine"
                )


def config_text(name: str, info: EngineInfo, *, is_plan: bool) -> str:
    """Return config.pbtxt. `info` must have the names, types and shapes that Triton will find in the model file."""
    max_batch = 0 if unbatched_reason(info) else info.max_batch
    group: dict[str, Any] = {"kind": "KIND_GPU" if is_plan else "KIND_CPU"}
    if info.dla_core is not None:
        group["secondary_devices"] = [{"kind": "KIND_NVDLA", "device_id": info.dla_core}]
    with_labels = labeled_outputs(info)
    config = inference.ModelConfig(
        input=[_tensor(spec, max_batch) | {"is_shape_tensor": spec.name in info.shape_values} for spec in info.inputs],
        output=[
            _tensor(spec, max_batch) | {"label_filename": LABELS if spec.name in with_labels else ""}
            for spec in {spec.name: spec for spec in info.outputs}.values()
        ],
        instance_group=[group],
    )
    if max_batch:
        config.dynamic_batching.SetInParent()
    head = inference.ModelConfig(name=name, backend="tensorrt" if is_plan else "onnxruntime")
    # Protobuf omits fields that are zero, so add the two that a reader should see.
    return f"{_text(head)}max_batch_size: {max_batch}\n{_text(config)}".replace(
        "secondary_devices {\n", "secondary_devices {\n    kind: KIND_NVDLA\n"
    )


def _text(message: Any) -> str:
    return str(text_format.MessageToString(message, as_utf8=False, use_short_repeated_primitives=True))


def _tensor(spec: TensorSpec, max_batch: int) -> dict[str, Any]:
    """Triton's dims cannot be empty, so use [1]. Only a batched model may remove that axis with a reshape."""
    dims = (spec.shape or ())[bool(max_batch) :]
    reshape = {"reshape": inference.ModelTensorReshape()} if max_batch and not dims else {}
    return {"name": spec.name, "data_type": dtypes.BY_NAME[spec.dtype].in_config, "dims": dims or (1,), **reshape}
