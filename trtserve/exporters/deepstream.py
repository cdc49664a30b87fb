"""Write a folder for DeepStream's nvinfer: the engine's plan where that fits, and else a model for it to build.

Never both: where a plan does not load, nvinfer would build another from the model, with other precisions.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtserve.backends.tensorrt.payload import PLAN, Settings, read_settings
from trtserve.backends.tensorrt.release import RTX
from trtserve.core.config import BuilderConfig, changed_options, check_dla_options, given_flags, uses_dla
from trtserve.core.errors import InputError, ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.progress import Progress
from trtserve.core.text import quoted
from trtserve.data.dataset import Origin, Request
from trtserve.data.generate import generate_inputs
from trtserve.enginefile.container import EngineFile
from trtserve.exporters.bare_plan import as_in_plan, plan_notes
from trtserve.exporters.folder import check_empty, filling, header, write_text
from trtserve.exporters.nvinfer_config import CONFIG, LABELS, MODES, Nvinfer
from trtserve.exporters.nvinfer_input import FrameInput
from trtserve.exporters.source import described_engine, prepare_for_export
from trtserve.exporters.typed_onnx import write_checked
from trtserve.exporters.weak_onnx import CACHE, MODEL, unranged_notes, weak_graph, write_ranges
from trtserve.graph.operators import WEIGHTED
from trtserve.graph.passes.prepare import PreparedGraph, TypeHints
from trtserve.precision.accuracy.budget import check_stored
from trtserve.precision.plan import FP16, FP32, INT8
from trtserve.precision.probe import Probe
from trtserve.prepared_model import PreparedModel
from trtserve.processing.postprocessors.class_names import check_class_names, read_class_names

_PLAN_FILE = "model.plan"
_BESIDE_THE_PLAN = ("preprocess", "class_names")
_BUILD_OPTIONS = ("tf32", "workspace", "dla_pools", "opt_level", "version_compatible", "hardware_compatible")


def export_deepstream(
    path: Path, folder: Path, config: BuilderConfig, *, source: Path | None, progress: Progress | None
) -> EngineInfo:
    check_empty(folder)
    stored, nvinfer = described_engine(path), Nvinfer()
    if stored is not None and PLAN in stored.payload:
        settings = read_settings(stored.payload, str(path))
        if (obstacle := _against_the_plan(stored.info, settings, config)) is None:
            if source is not None and not _needs_frame_check(stored.info):
                raise InputError("--source would have no effect, because the plan is exported as it is: leave it out")
            check_stored(stored)
            _check_frames(stored.info, lambda: prepare_for_export(path, BuilderConfig(), source, progress)[0])
            return _export_plan(stored, settings, folder, config)
        if not stored.source and source is None:
            raise InputError(
                f"nvinfer must build from the model, because {obstacle}. {path} does not hold it: "
                + ("export the ONNX model behind it" if stored.info.bare_plan else "pass it as --source")
            )
        nvinfer.notes.append(f"the engine's plan is left out, because {obstacle}")
        _add_plugins(nvinfer, settings)

    prepared_model, planned, config = prepare_for_export(path, config, source, progress)
    check_dla_options(config)
    info = prepared_model.info
    frames = FrameInput.of(info, info.preprocess).with_margin()
    batch = nvinfer.set_batch(info)
    nvinfer.set_outputs(info, batch)
    _check_frames(info, lambda: prepared_model)
    graph, hints = weak_graph(planned, config, fp16_beside_int8=False)
    hints = frames.adapt(graph.model, hints)
    nvinfer.notes += frames.notes()
    _add_build(nvinfer, graph, hints, config, batch)
    if hints.int8 and planned.plan.nodes_in(FP16):
        nvinfer.notes.append("nvinfer's INT8 mode has no FP16, so the FP16 nodes run in FP32, on the GPU")
    with filling(folder) as partial:
        write_checked(graph, prepared_model, partial / MODEL)
        if hints.int8:
            write_ranges(partial, hints)
        return _finish(partial, nvinfer, frames, replace(info, notes=planned.plan.notes))


def _against_the_plan(info: EngineInfo, settings: Settings, config: BuilderConfig) -> str | None:
    if asked := given_flags(config, *(name for name in changed_options(config) if name not in _BESIDE_THE_PLAN)):
        return f"it was not built for {asked}"
    if not uses_dla(config) and config.dla_core is not None and info.dla_core is not None:
        return "it was built for a DLA"
    frames, (spec,) = FrameInput.of(info, config.preprocess or info.preprocess), as_in_plan(info, settings).inputs
    if info.backend == RTX:
        return "DeepStream cannot load a plan of TensorRT-RTX"
    if settings.version_compatible:
        return "DeepStream does not run the native code in a version-compatible plan"
    if spec.dtype != "float32":
        return f"nvinfer writes float32, and the plan takes {spec.dtype}"
    if frames.gains:
        return "the recipe's std is negative or differs between channels, which nvinfer cannot express"
    if info.shape_ranges[info.inputs[0].name].opt[1:] != frames.shape:
        return "nvinfer runs a plan at its opt shape, which is not the recipe's size"
    return None


def _export_plan(stored: EngineFile, settings: Settings, folder: Path, config: BuilderConfig) -> EngineInfo:
    info, nvinfer = as_in_plan(stored.info, settings), Nvinfer()
    if config.class_names is not None:
        info = replace(info, class_names=read_class_names(config.class_names))
        check_class_names(info.outputs, info.class_names)
    frames = FrameInput.of(info, config.preprocess or info.preprocess)
    nvinfer.set_outputs(info, nvinfer.set_batch(info))
    used = info.precision.split("+")
    mode = next((each for each in (INT8, FP16) if each in used), FP32)
    nvinfer.keys |= {"model-engine-file": _PLAN_FILE, "network-mode": MODES[mode]}
    if info.dla_core is not None:
        nvinfer.set_dla(info.dla_core)
    _add_plugins(nvinfer, settings)
    with filling(folder) as partial:
        (partial / _PLAN_FILE).write_bytes(stored.payload[PLAN].read())
        notes = tuple(plan_notes(stored.info, settings))
        return _finish(partial, nvinfer, frames, replace(info, notes=notes))


def _add_plugins(nvinfer: Nvinfer, settings: Settings) -> None:
    if settings.plugins:
        nvinfer.notes.append(f"its plugins are not copied: load {quoted(settings.plugins)} with LD_PRELOAD")


def _needs_frame_check(info: EngineInfo) -> bool:
    """Whether the batch is over 1, and its rows were not proved to be independent."""
    return not info.batching.mergeable and next(iter(info.shape_ranges.values())).min[0] > 1


def _check_frames(info: EngineInfo, prepared_model: Callable[[], PreparedModel]) -> None:
    """nvinfer fills a short batch with stale frames, so no row may depend on another. Try what was not proved."""
    if not _needs_frame_check(info):
        return
    (name, limits), *_ = info.shape_ranges.items()
    probe = Probe(prepared_model().prepared.model, [spec.name for spec in info.outputs])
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
                f"nvinfer puts {len(frames)} frames in a batch, and fills a short one with stale data. This model's "
                "answer for a frame may depend on the others: export it for a batch of 1"
            )


def _mode_that_keeps_pins(nvinfer: Nvinfer, graph: PreparedGraph, hints: TypeHints, config: BuilderConfig) -> str:
    """nvinfer sets a layer's precision without the flag that makes TensorRT obey it."""
    pinned = [node for node in graph.model.graph.all_nodes() if node.name in hints.pins]
    if hints.int8:  # A layer can be INT8 only with a range for what it reads, and for what it or the next node writes.
        pinned = [
            node
            for node in pinned
            if node.op_type in WEIGHTED and any(each and each.name in hints.ranges for each in node.inputs)
            if any(value.name in hints.ranges for each in (node, *node.successors()) for value in each.outputs)
        ]
    mode = INT8 if hints.int8 else FP16 if hints.fp16 else FP32
    if not pinned or mode == FP32:
        return mode
    names = dict.fromkeys(filter(None, (graph.stands_for.get(node.name or "", ("",))[0] for node in pinned)))
    problem = f"{quoted(names or hints.pins, 5)} must stay out of {mode.upper()}, which nvinfer cannot enforce"
    remedy = "build the engine with trtserve on the device, and export that"
    if hints.int8 or uses_dla(config):
        raise ModelError(f"{problem}: {remedy}")
    nvinfer.warnings.append(f"{problem}, so it builds in FP32. For FP16's speed, {remedy}")
    return FP32


def _add_build(nvinfer: Nvinfer, graph: PreparedGraph, hints: TypeHints, config: BuilderConfig, batch: int) -> None:
    mode = _mode_that_keeps_pins(nvinfer, graph, hints, config)
    # The name that nvinfer saves its build under. With any other it would build at every start.
    built = f"{MODEL}_b{batch}_{f'dla{config.dla_core}' if uses_dla(config) else 'gpu0'}_{mode}.engine"
    nvinfer.keys |= {"onnx-file": MODEL, "model-engine-file": built, "network-mode": MODES[mode]}
    nvinfer.notes.append(f"nvinfer builds {built} at its first start: delete that after changing how it builds")
    nvinfer.notes += unranged_notes(graph, hints)
    if hints.int8:
        nvinfer.keys["int8-calib-file"] = CACHE
        nvinfer.notes.append(f"if TensorRT passes over {CACHE}, put DeepStream's TensorRT release in its first line")
    if uses_dla(config):
        nvinfer.set_dla(config.dla_core or 0)
        if not config.allow_gpu_fallback:
            nvinfer.notes.append("nvinfer always gives the GPU what the DLA cannot run")
    if lost := given_flags(config, *_BUILD_OPTIONS):
        nvinfer.notes.append(f"nvinfer builds without the engine's {lost}")


def _finish(partial: Path, nvinfer: Nvinfer, frames: FrameInput, info: EngineInfo) -> EngineInfo:
    nvinfer.keys |= frames.keys()
    warnings = (*info.warnings, *frames.warnings(), *nvinfer.warnings)
    info = replace(info, notes=(*info.notes, *nvinfer.notes), warnings=warnings)
    if nvinfer.labels:
        write_text(partial / LABELS, nvinfer.labels)
    write_text(partial / CONFIG, f"{header(info)}\n{nvinfer.text()}")
    return info
