"""Write a model, a calibration cache and a script, for a machine whose only tool is its own trtexec."""

from dataclasses import replace
from pathlib import Path

from trtserve.core.config import BuilderConfig, check_dla_options, uses_dla
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Progress
from trtserve.exporters.folder import check_empty, filling
from trtserve.exporters.old_parsers import NEWEST_OPSET
from trtserve.exporters.source import prepare_for_export
from trtserve.exporters.trtexec_script import script
from trtserve.exporters.typed_onnx import write_checked
from trtserve.exporters.weak_onnx import MODEL, unranged_notes, weak_graph, write_ranges
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.precision.plan import FP16

SCRIPT = "build.sh"


def export_trtexec(
    path: Path, folder: Path, config: BuilderConfig, *, source: Path | None, progress: Progress | None
) -> EngineInfo:
    check_empty(folder)
    prepared_model, planned, config = prepare_for_export(path, config, source, progress)
    check_dla_options(config)
    if uses_dla(config) and not config.allow_gpu_fallback:
        raise InputError(
            "trtexec lets the GPU convert a DLA's inputs and outputs only with --allow-gpu-fallback: add it"
        )
    plan = planned.plan
    graph, hints = weak_graph(planned, config, fp16_beside_int8=bool(plan.nodes_in(FP16)) or uses_dla(config))
    notes, text = _notes(graph, hints), script(graph.model, hints, prepared_model.info, config)
    with filling(folder) as partial:
        write_checked(graph, prepared_model, partial / MODEL)
        if hints.ranges:
            write_ranges(partial, hints)
        (partial / SCRIPT).write_text(text, newline="\n")
        (partial / SCRIPT).chmod(0o755)
    return replace(prepared_model.info, notes=(*plan.notes, *notes))


def _notes(graph: PreparedGraph, hints: TypeHints) -> list[str]:
    notes = [f"copy the folder to the device and run `sh {SCRIPT}` there"]
    if hints.pins:
        notes.append(
            "its pins need TensorRT 8.4 or later, which JetPack 4 lacks. They reach only the layers that bear a node's "
            "name, so compare the plan's answers with the model's"
        )
    notes += unranged_notes(graph, hints)
    if (opset := graph.model.opset_imports.get("", 0)) > NEWEST_OPSET:
        notes.append(f"the model has opset {opset}, and TensorRT 8 knows up to {NEWEST_OPSET}: export it at that")
    return notes
