"""Write a plan's TensorRT lowering as an ONNX file."""

from dataclasses import replace
from pathlib import Path

from trtserve.backends.tensorrt.edges import drop_loose_names
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Progress
from trtserve.core.text import listed, quoted
from trtserve.exporters.source import planned_draft
from trtserve.graph import onnx_file
from trtserve.graph.passes.prepare import Prepared
from trtserve.precision.lowering.lower import lower
from trtserve.precision.lowering.qdq_check import check_qdq, unfused_adds
from trtserve.prepared_model import Draft

_MAX_LISTED = 20


def export_onnx(
    path: Path, output: Path, config: BuilderConfig, *, source: Path | None, progress: Progress | None
) -> EngineInfo:
    draft, planned, _ = planned_draft(path, config, source, progress)
    graph = lower(planned.graph, planned.plan, "tensorrt")
    write_checked(graph, draft, output)
    notes = list(planned.plan.notes)
    if adds := unfused_adds(graph.model):
        notes.append(f"both inputs of {quoted(adds, 5)} are quantised, so TensorRT cannot fuse them with a convolution")
    return replace(draft.info, notes=tuple(notes))


def write_checked(graph: Prepared, draft: Draft, output: Path) -> None:
    if faults := check_qdq(graph.model):
        raise ModelError(
            f"TensorRT would refuse this model in {len(faults)} place(s), which cannot be converted. "
            f"Start from the FP32 model, with --int8 --calib DATA:{listed(faults[:_MAX_LISTED])}"
        )
    for value, declared in zip(graph.model.graph.outputs, draft.source.graph.outputs, strict=True):
        value.type, value.shape = declared.type, declared.shape
    drop_loose_names(graph.model.graph, draft.info)
    onnx_file.write(graph.model, output)
