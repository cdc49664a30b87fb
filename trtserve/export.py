"""Write a plan's TensorRT lowering as an ONNX file."""

from dataclasses import replace
from pathlib import Path

from trtserve.backends.selection import choose
from trtserve.core.config import BuilderConfig, wants_plan
from trtserve.core.errors import ModelError
from trtserve.core.files import atomic_write
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Journal, Progress
from trtserve.core.text import listed, quoted
from trtserve.draft import Draft, stored_network, with_stored_options
from trtserve.enginefile import container
from trtserve.graph import weights
from trtserve.graph.network import Network
from trtserve.precision.lowering import lower
from trtserve.precision.qdq_check import check_qdq, unfused_adds

MAX_INLINE_BYTES = 2000 << 20
_IR_VERSION_OF_OPSET_13 = 7
_MAX_LISTED = 20


def export_onnx(
    path: Path, output: Path, config: BuilderConfig, *, source: Path | None, progress: Progress | None
) -> EngineInfo:
    """`path` is an engine, whose plan is used unless `config` asks for another, or an ONNX model."""
    stored = container.read(path) if container.holds_engine(path) else None
    network = Network.from_onnx(path) if stored is None else stored_network(stored, str(path), source)
    config = config if stored is None else with_stored_options(config, stored)
    draft = Draft.of(network, config, choose("cpu")[0])
    if stored is not None and stored.plan and not wants_plan(config):
        draft = draft.with_stored_plan(stored)
    else:
        draft = draft.with_new_plan(config, Journal(progress))
    assert draft.planned is not None
    model = lower(draft.planned.graph, draft.planned.plan, "tensorrt").model
    if faults := check_qdq(model):
        raise ModelError(
            f"TensorRT would refuse this model in {len(faults)} place(s), which cannot be converted. "
            f"Start from the FP32 model, with --int8 --calib DATA:{listed(faults[:_MAX_LISTED])}"
        )
    model.ir_version = max(model.ir_version, _IR_VERSION_OF_OPSET_13)
    for value, declared in zip(model.graph.outputs, draft.source.graph.outputs, strict=True):
        value.type, value.shape = declared.type, declared.shape
    external = weights.weight_bytes(model) > MAX_INLINE_BYTES
    data = weights.WeightFile.of(model, name=f"{output.name}.data") if external else None
    with atomic_write(output) as file:
        file.write(weights.serialise(model, data).SerializeToString())
        if data is not None:
            with atomic_write(output.with_name(data.name)) as beside:
                beside.write(data.blob.read())
    notes = list(draft.planned.plan.notes)
    if adds := unfused_adds(model):
        notes.append(f"both inputs of {quoted(adds, 5)} are quantised, so TensorRT cannot fuse them with a convolution")
    return replace(draft.info, notes=tuple(notes))
