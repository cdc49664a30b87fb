"""Make a detector's model or plan give boxes in nvinfer."""

from dataclasses import replace

import onnx_ir as ir

from trtserve.core.config import BuilderConfig
from trtserve.core.errors import ModelError
from trtserve.core.import_options import ModelFile
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.schemes import FP32
from trtserve.core.shapes import DYNAMIC
from trtserve.enginefile.container import EngineFile
from trtserve.exporters.box_table import BoxTable
from trtserve.exporters.exportable import Exportable, label_of, prepare_for_export
from trtserve.exporters.graph_decoding import add_decoding
from trtserve.exporters.nvinfer_config import NvinferConfig
from trtserve.exporters.nvinfer_input import NvinferInput
from trtserve.exporters.weakly_typed_onnx import MODEL, layer_pins
from trtserve.graph.operators import HEAVY
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.graph.shape_inference.inference import infer_with_subgraphs
from trtserve.precision.fp16_regions import unsafe_by_position
from trtserve.precision.planner import PlannedGraph
from trtserve.processing.postprocessors.class_names import check_class_names, read_class_names
from trtserve.processing.postprocessors.detector import Detector
from trtserve.processing.postprocessors.detector_check import check_names, checked_settings
from trtserve.processing.postprocessors.detector_settings import DetectorSettings, threshold_overrides

_SSD_PARSER = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so", "NvDsInferParseCustomTfSSD"


def plan_with_postprocessing(
    model: Exportable, stored: EngineFile, config: BuilderConfig, source: ModelFile | None
) -> EngineInfo:
    """Return a plan's description, with the postprocessing and the class names of `config`."""
    info = stored.info
    if config.class_names is not None:
        info = replace(info, class_names=read_class_names(config.class_names))
    if config.postprocess is not None and info.postprocess is not None:
        thresholds = threshold_overrides(config.postprocess, info.postprocess)
        info = replace(info, postprocess=str(DetectorSettings.parse(info.postprocess).with_parameters(thresholds)))
    elif config.postprocess is not None and (stored.source or source is not None):
        new = prepare_for_export(model, config, source, None)[0].info
        info = replace(info, postprocess=new.postprocess, class_names=new.class_names, warnings=new.warnings)
    elif config.postprocess is not None:
        unchecked = f"{label_of(model)} has no model, so only its shapes were checked against {option('postprocess')}"
        postprocess = str(checked_settings(config.postprocess, info, None))
        info = replace(info, postprocess=postprocess, warnings=(*info.warnings, unchecked))
    if info.postprocess is not None:
        check_names(info)
    elif config.class_names is not None:
        check_class_names(info.outputs, info.class_names)
    return info


def unparsable_reason(info: EngineInfo) -> str | None:
    """Return why nvinfer cannot give a detector's raw outputs to a parser frame by frame, or None."""
    if info.postprocess is None:
        return None
    table = BoxTable.of(Detector(info).layout)
    for spec in info.outputs:  # nvinfer allocates a buffer for each, whether or not the parser reads it.
        if not table.has_batch or len(spec.shape or ()) < 2:
            return f"nvinfer cannot split its output {spec.name!r} into frames"
        if table.class_index is not None and DYNAMIC in (spec.shape or ())[1:]:
            return f"the size of its output {spec.name!r} is not fixed"
    return None


def decode_in_graph(
    nvinfer: NvinferConfig,
    planned: PlannedGraph,
    graph: PreparedGraph,
    hints: TypeHints,
    info: EngineInfo,
    frames: NvinferInput,
) -> TypeHints:
    """Add the decoding to `graph`, and configure `nvinfer` for it. Return the hints for the new graph."""
    detector, (image,) = Detector(info), graph.model.graph.inputs
    if not BoxTable.of(detector.layout).has_batch:
        if nvinfer.keys["batch-size"] != 1:
            raise ModelError(
                "nvinfer needs each frame's detections apart, and this model gives one list for its whole batch: "
                "export it with a batch size of 1"
            )
        image.shape = ir.Shape([1, *frames.shape])  # deepstream-app has a batch size of its own, which comes first.
    hints, added = add_decoding(graph, hints, info, (frames.width, frames.height))
    nvinfer.set_detector(info, *_SSD_PARSER)
    if hints.fp16 or hints.int8:
        # In DeepStream 8, TensorRT may ignore this key's precisions. So list only nodes that FP16 would just round.
        own = _box_arithmetic(planned)
        listed = added | (own & hints.float_results)
        pins = layer_pins(graph.model, replace(hints, pins=dict.fromkeys(listed, FP32), float_results=listed))
        hints = replace(hints, pins={name: precision for name, precision in hints.pins.items() if name not in own})
        nvinfer.keys["layer-device-precision"] = ";".join(f"{name}:{FP32}:gpu" for name in pins)
    if hints.fp16:
        nvinfer.notes.append(
            "the boxes are decoded in FP32, which newer DeepStream releases take only as a request: "
            "in FP16, a box could move by about a pixel in 640"
        )
    if frames.gains:
        columns = "y1", "x1", "y2", "x2", "score", "class"
        decoded = replace(detector.settings, kind="end2end", columns=columns, boxes="normalized", activation=None)
        nvinfer.notes.append(f"outside DeepStream, {MODEL} takes {option('postprocess', str(decoded))}")
    return hints


def _box_arithmetic(planned: PlannedGraph) -> set[str]:
    """The nodes after the last heavy layer that are FP32 only as a precaution: no rule finds that they overflow."""
    model = planned.graph.model
    precautions = unsafe_by_position(model.graph, infer_with_subgraphs(model))
    early: set[ir.Node] = set()
    for node in reversed(model.graph):
        if node.op_type in HEAVY or not early.isdisjoint(node.successors()):
            early.add(node)
    late = (node.name or "" for node in model.graph if node not in early)
    return {name for name in late if name in precautions and planned.plan.reasons.get(name) == precautions[name]}
