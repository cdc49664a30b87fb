"""The `deepstream` format: an nvinfer configuration, with the engine's plan or else an ONNX model to build.

The folder never holds both: if the plan failed to load, nvinfer would silently build the model with other precisions.
A detector's model is given the decoding that one of DeepStream's own parsers needs. A plan is given a parser instead.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtserve.backends.tensorrt.payload import PLAN, PlanMetadata, read_metadata
from trtserve.backends.tensorrt.release import RTX
from trtserve.core.config import (
    BuilderConfig,
    changed_options,
    check_dla_options,
    given_options,
    needs_precision_plan,
    requested_or_pinned,
    uses_dla,
)
from trtserve.core.errors import InputError, ModelError
from trtserve.core.import_options import ModelFile
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.profiles import first_takes_all
from trtserve.core.progress import Progress
from trtserve.core.schemes import FP16, FP32, INT8, SCHEMES
from trtserve.core.text import quoted
from trtserve.data.dataset import Request
from trtserve.data.generate import generate_inputs
from trtserve.data.origin import Origin
from trtserve.enginefile.container import EngineFile
from trtserve.exporters import nvinfer_parser
from trtserve.exporters.bare_plan import plan_notes, plan_signature
from trtserve.exporters.exportable import (
    Exportable,
    engine_with_signature,
    label_of,
    plan_options,
    prepare_for_export,
    profiles_left_out,
)
from trtserve.exporters.folder import atomic_folder, comment_header, write_text
from trtserve.exporters.nvinfer_config import CONFIG, LABELS, MODES, NvinferConfig
from trtserve.exporters.nvinfer_detector import decode_in_graph, plan_with_postprocessing, unparsable_reason
from trtserve.exporters.nvinfer_input import NvinferInput
from trtserve.exporters.typed_onnx import declare_outputs, write_for_tensorrt
from trtserve.exporters.weak_build import WeakBuild, weak_build, without_fp16
from trtserve.exporters.weakly_typed_onnx import CACHE, MODEL, expand_operators, range_notes, write_ranges
from trtserve.graph.cost.macs import node_macs, typical_sizes
from trtserve.graph.dla.rules import MANY_SEGMENTS
from trtserve.graph.operators import MOVEMENT
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.precision.accuracy.budget import check_recorded_error
from trtserve.precision.planner import PlannedGraph
from trtserve.precision.probe import TensorProbe
from trtserve.precision.store import read_plan
from trtserve.prepared_model import PreparedModel

_PLAN_FILE = "model.plan"
_NEED_NO_REBUILD = ("preprocess", "postprocess", "class_names")
_ON_DEVICE = "build the engine with trtserve on the device, and export that"
_MOST_SLOWED = 0.1  # The share of the MACs that may move to FP32, such as a model's last layers.
_BUILD_OPTIONS = ("tf32", "workspace", "dla_pools", "opt_level", "version_compatible", "hardware_compatible")


def export_deepstream(
    model: Exportable, folder: Path, config: BuilderConfig, source: ModelFile | None, progress: Progress | None
) -> EngineInfo:
    stored, nvinfer = engine_with_signature(model), NvinferConfig()
    if config.tokenizer is not None or (stored is not None and stored.info.text is not None):
        raise InputError(f"DeepStream gives a model frames, never text: use {option('format', 'triton')} or trtexec")
    if stored is not None and PLAN in stored.payload:
        settings = read_metadata(stored.payload, label_of(model))
        if (reason := _plan_unusable_reason(stored.info, settings, config)) is None:
            info = plan_with_postprocessing(model, stored, config, source)
            reason = unparsable_reason(info)
        if reason is None:
            is_new_detector = info.postprocess is not None and stored.info.postprocess is None
            if source is not None and not is_new_detector and not _needs_frame_check(stored.info):
                raise InputError(f"{option('source')} would have no effect on an exported plan: leave it out")
            check_recorded_error(stored)
            _check_independence(stored.info, lambda: prepare_for_export(model, BuilderConfig(), source, progress)[0])
            return _export_plan(stored, info, settings, folder, config)
        if not stored.source and source is None:
            raise InputError(
                f"nvinfer must build from the model, because {reason}, but {label_of(model)} does not store it: "
                + ("export the ONNX model behind it" if stored.info.bare_plan else f"pass it as {option('source')}")
            )
        nvinfer.notes.append(f"the engine's plan is left out, because {reason}")
        _note_plugins(nvinfer, settings)

    _check_precisions(stored, config)
    options = plan_options(model, config)
    prepared_model, planned, config = prepare_for_export(model, config, source, progress)
    check_dla_options(config)
    info = prepared_model.info
    frames, batch = NvinferInput.of(info, info.preprocess), nvinfer.set_batch(info)
    if info.postprocess is None:  # A detector sees the whole frame, or nvinfer would misplace its boxes.
        frames = frames.with_margin()
        nvinfer.set_outputs(info, batch)
    _check_independence(info, lambda: prepared_model)
    build = weak_build(prepared_model, config, options, progress, for_nvinfer=True)
    if planned.plan.nodes_in(INT8):
        build = _in_int8_mode(build, planned, info, config)
    build = build.placed_on(config.dla_core) if uses_dla(config) else build
    graph, hints = build.graph, build.hints
    if hints.int8 or not hints.fp16:  # An expansion's squares would overflow in FP16 mode, which obeys no pins.
        hints = expand_operators(graph, hints)
    if any(node.op_type == "LayerNormalization" for node in graph.model.graph.all_nodes()):
        nvinfer.notes.append("its LayerNormalization nodes need a DeepStream with TensorRT 8.6 or later")
    hints = frames.adapt(graph.model, hints)
    nvinfer.notes += [*frames.notes(), *profiles_left_out(info)]
    if info.postprocess is None:
        declare_outputs(graph, prepared_model)
    else:
        hints = decode_in_graph(nvinfer, planned, graph, hints, info, frames)
    _set_build(nvinfer, graph, hints, config, batch, _network_mode(nvinfer, graph, hints, planned, config))
    if hints.int8 and planned.plan.nodes_in(FP16):
        nvinfer.notes.append("nvinfer's INT8 mode has no FP16, so the FP16 nodes run in FP32, on the GPU")
    with atomic_folder(folder) as partial:
        write_for_tensorrt(graph, info, partial / MODEL)
        if hints.int8:
            write_ranges(partial, hints)
        return _write_config(partial, nvinfer, frames, build.info)


def _plan_unusable_reason(info: EngineInfo, settings: PlanMetadata, config: BuilderConfig) -> str | None:
    """Return why nvinfer cannot use the engine's plan as it is, or None."""
    if asked := given_options(config, *(name for name in changed_options(config) if name not in _NEED_NO_REBUILD)):
        return f"it was not built for {asked}"
    if not uses_dla(config) and config.dla_core is not None and info.dla_core is not None:
        return "it was built for a DLA"
    frames, (spec,) = NvinferInput.of(info, config.preprocess or info.preprocess), plan_signature(info, settings).inputs
    if info.backend == RTX:
        return "DeepStream cannot load a plan of TensorRT-RTX"
    if settings.version_compatible:
        return "DeepStream does not run the native code in a version-compatible plan"
    if spec.dtype != "float32":
        return f"nvinfer writes float32, and the plan takes {spec.dtype}"
    if frames.gains:
        return "the preprocessing std is negative or differs between channels, which nvinfer cannot express"
    if not first_takes_all(info.profiles):
        return "nvinfer uses only a plan's first optimization profile, which does not take every shape"
    if info.shape_ranges[info.inputs[0].name].opt[1:] != frames.shape:
        return "nvinfer runs a plan at its opt shape, which is not the preprocessing size"
    return None


def _export_plan(
    stored: EngineFile, info: EngineInfo, settings: PlanMetadata, folder: Path, config: BuilderConfig
) -> EngineInfo:
    info, nvinfer = plan_signature(info, settings), NvinferConfig()
    frames, batch = NvinferInput.of(info, config.preprocess or info.preprocess), nvinfer.set_batch(info)
    if info.postprocess is None:
        nvinfer.set_outputs(info, batch)
    else:
        nvinfer.check_outputs(info, batch)
        nvinfer.set_detector(info, nvinfer_parser.LIBRARY, nvinfer_parser.FUNCTION)
        nvinfer.notes.insert(0, "run `make` in the folder on the device, to compile the parser of the plan's outputs")
    used = info.precision.split("+")
    mode = next((each for each in (INT8, FP16) if each in used), FP32)
    nvinfer.keys |= {"model-engine-file": _PLAN_FILE, "network-mode": MODES[mode]}
    if info.dla_core is not None:
        nvinfer.set_dla(info.dla_core)
    _note_plugins(nvinfer, settings)
    if info.profiles:
        nvinfer.notes.append("nvinfer uses only the first of the plan's optimization profiles")
    with atomic_folder(folder) as partial:
        (partial / _PLAN_FILE).write_bytes(stored.payload[PLAN].read())
        if info.postprocess is not None:
            nvinfer_parser.write_parser(partial, info, (frames.width, frames.height))
        notes = tuple(plan_notes(stored.info, settings))
        return _write_config(partial, nvinfer, frames, replace(info, notes=notes))


def _note_plugins(nvinfer: NvinferConfig, settings: PlanMetadata) -> None:
    if settings.plugins:
        nvinfer.notes.append(f"its plugins are not copied: load {quoted(settings.plugins)} with LD_PRELOAD")


def _needs_frame_check(info: EngineInfo) -> bool:
    """Return whether the minimum batch size is over 1 and the rows are not proven independent."""
    return not info.batching.mergeable and next(iter(info.shape_ranges.values())).min[0] > 1


def _check_independence(info: EngineInfo, prepared_model: Callable[[], PreparedModel]) -> None:
    """Test that no frame's outputs depend on another frame, because nvinfer pads a short batch with stale frames."""
    if not _needs_frame_check(info):
        return
    (name, limits), *_ = info.shape_ranges.items()
    probe = TensorProbe(prepared_model().graph.model, [spec.name for spec in info.outputs])
    frames = generate_inputs(info, {name: (limits.min[0], *limits.opt[1:])})[name]
    usual = probe.run(Request({name: frames}, (Origin("generated frames"),)))
    for row in {0, len(frames) - 1}:
        others = np.arange(len(frames)) != row
        changed = np.where(others.reshape(-1, 1, 1, 1), 2 * frames[..., ::-1, :] + 1, frames).astype(frames.dtype)
        found = probe.run(Request({name: changed}, (Origin("generated frames"),)))
        if len(found) < len(info.outputs) or not all(
            np.allclose(found[key][row], usual[key][row], rtol=1e-3, atol=1e-5) for key in found
        ):
            raise ModelError(
                f"nvinfer puts {len(frames)} frames in a batch, and pads a short one with stale data. This model's "
                "output for a frame may depend on the others: export it with a batch size of 1"
            )


def _check_precisions(stored: EngineFile | None, config: BuilderConfig) -> None:
    """Refuse, before any calibration, a precision that nvinfer's own weakly typed build lacks."""
    is_reused = stored is not None and stored.plan and not needs_precision_plan(config)
    for name in read_plan(stored).schemes if stored is not None and is_reused else requested_or_pinned(config):
        if (scheme := SCHEMES[name]).strongly_typed:
            raise ModelError(
                f"nvinfer has no mode for {scheme.title}: {_ON_DEVICE}, or use {option(scheme.substitute, True)}"
            )


def _in_int8_mode(build: WeakBuild, planned: PlannedGraph, info: EngineInfo, config: BuilderConfig) -> WeakBuild:
    """Return the build as nvinfer makes it, with FP32 for FP16. Refuse it if that loses speed or accuracy."""
    if layers := build.layers_needing_pins():
        raise ModelError(f"{quoted(layers, 5)} must stay out of INT8, which nvinfer cannot enforce: {_ON_DEVICE}")
    no_fp16, total = "nvinfer's INT8 mode has no FP16", sum(info.macs_by_precision.values()) or 1
    if not uses_dla(config):
        if (share := info.macs_by_precision.get(FP16, 0) / total) > _MOST_SLOWED:
            raise ModelError(
                f"{no_fp16}, so {share:.0%} of the MACs would run in FP32: {_ON_DEVICE}. "
                f"To accept the slower layers, make the plan without {option('fp16', True)}"
            )
        return build
    actual = without_fp16(build, planned)
    wanted, found = build.placement(), actual.placement()
    moved = {name for name, reasons in found.reasons.items() if reasons and not wanted.reasons[name]}
    model = build.graph.model
    macs = node_macs(model.graph, typical_sizes(model, info))
    share = sum(count or 0 for node, count in macs.items() if node.name in moved) / total
    if share > _MOST_SLOWED or found.segments > max(wanted.segments, MANY_SEGMENTS):
        nodes = [build.graph.stands_for[name][0] for name in found.reasons if name in moved]
        raise ModelError(
            f"{no_fp16}, so {quoted([*filter(None, nodes)], 3)} would leave the DLA, with {share:.0%} of the MACs, and "
            f"it would run {found.segments} segment(s) instead of {wanted.segments}: {_ON_DEVICE}. "
            f"{option('format', 'trtexec')} also keeps the plan's placement"
        )
    return actual


def _network_mode(
    nvinfer: NvinferConfig, graph: PreparedGraph, hints: TypeHints, planned: PlannedGraph, config: BuilderConfig
) -> str:
    """Return the precision for the whole network. nvinfer cannot make TensorRT obey the precision of one layer."""
    mode = INT8 if hints.int8 else FP16 if hints.fp16 else FP32
    pinned = [node for node in graph.model.graph.all_nodes() if node.name in hints.pins]
    pinned = [node for node in pinned if not _is_rounded_anyway(node, planned)]
    if mode != FP16 or not pinned:
        return mode
    names = dict.fromkeys(filter(None, (graph.stands_for.get(node.name or "", ("",))[0] for node in pinned)))
    problem = f"{quoted(names or hints.pins, 5)} must stay out of FP16, which nvinfer cannot enforce"
    if uses_dla(config):
        raise ModelError(f"{problem}: {_ON_DEVICE}")
    if planned.plan.nodes_in(FP16):
        raise ModelError(
            f"{problem}: {_ON_DEVICE}. Or export the ONNX model without {option('fp16', True)}, at FP32's speed, or "
            f"with {option('layer_precision', '*=fp16')} and {option('calib', 'DATA')}, which measures the loss"
        )
    # The source model itself mixes FP16 and FP32, so there is no option to leave out.
    nvinfer.warnings.append(f"{problem}, so it builds in FP32. For FP16's speed, {_ON_DEVICE}")
    return FP32


def _is_rounded_anyway(node: ir.Node, planned: PlannedGraph) -> bool:
    """Whether the node only moves values to FP16 nodes, as the Expand of a ViT's class token does."""
    is_inner = node.op_type in MOVEMENT and not any(value.is_graph_output() for value in node.outputs)
    return is_inner and all(planned.plan.types.get(reader.name or "") == FP16 for reader in node.successors())


def _set_build(
    nvinfer: NvinferConfig, graph: PreparedGraph, hints: TypeHints, config: BuilderConfig, batch: int, mode: str
) -> None:
    # nvinfer saves its engine under this name. With any other, it would rebuild at every start.
    built = f"{MODEL}_b{batch}_{f'dla{config.dla_core}' if uses_dla(config) else 'gpu0'}_{mode}.engine"
    nvinfer.keys |= {"onnx-file": MODEL, "model-engine-file": built, "network-mode": MODES[mode]}
    nvinfer.notes.append(f"nvinfer builds {built} at its first start: delete that file after changing the build")
    nvinfer.notes += range_notes(graph, hints)
    if hints.int8:
        nvinfer.keys["int8-calib-file"] = CACHE
        nvinfer.notes.append(
            f"if TensorRT ignores {CACHE}, put DeepStream's TensorRT version in its first line"
            if hints.ranges
            else f"{CACHE} has no ranges, but nvinfer turns INT8 on only if it is given such a file"
        )
    if uses_dla(config):
        nvinfer.set_dla(config.dla_core or 0)
        if not config.allow_gpu_fallback:
            nvinfer.notes.append("nvinfer always allows GPU fallback for layers that the DLA cannot run")
    if lost := given_options(config, *_BUILD_OPTIONS):
        nvinfer.notes.append(f"nvinfer builds without the engine's {lost}")


def _write_config(partial: Path, nvinfer: NvinferConfig, frames: NvinferInput, info: EngineInfo) -> EngineInfo:
    nvinfer.keys |= frames.keys()
    # The padding's color made little difference to the mAP of the detectors that were measured.
    (nvinfer.warnings if info.postprocess is None else nvinfer.notes).extend(frames.padding_difference())
    if info.postprocess is not None and frames.transform.resize == "letterbox":
        nvinfer.notes.append("DeepStream before 6.2 drops each box that reaches into the padding above or below")
    warnings = (*info.warnings, *frames.warnings(), *nvinfer.warnings)
    info = replace(info, notes=(*info.notes, *nvinfer.notes), warnings=warnings)
    if nvinfer.labels:
        write_text(partial / LABELS, nvinfer.labels)
    write_text(partial / CONFIG, f"{comment_header(info)}\n{nvinfer.text()}")
    return info
