"""Where each node of a DLA build runs. TensorRT decides, and the rules only supply the words."""

from dataclasses import replace
from typing import Any

from trtserve.backends.base import CompileJob
from trtserve.backends.cuda.interface import Gpu
from trtserve.backends.tensorrt.attribution import EngineLayer, steps_of
from trtserve.backends.tensorrt.blockers import Blocker
from trtserve.backends.tensorrt.configure import aim_at_dla
from trtserve.backends.tensorrt.parsing import Parsed, inputs_of, outputs_of
from trtserve.backends.tensorrt.payload import Settings
from trtserve.core.errors import UnavailableError
from trtserve.core.info import EngineInfo
from trtserve.graph.dla.placement import Prediction, count_segments, generation_of, predict
from trtserve.graph.dla.rules import MANY_SEGMENTS

_NO_KNOWN_RULE = "TensorRT keeps it off the DLA, by no rule that trtserve knows"
_MOVED = "the DLA takes it alone, but TensorRT moved it while compiling its segment"
_FALLBACK = "change the model there, or give --allow-gpu-fallback"


def check_core(parsed: Parsed, gpu: Gpu, core: int) -> None:
    """With no DLA, TensorRT builds for the GPU and says nothing."""
    cores = parsed.builder.num_DLA_cores if parsed.library.release.has_dla else 0
    if core >= cores:
        found = f"only DLA core {' and '.join(map(str, range(cores)))}" if cores else "no DLA that it can use"
        raise UnavailableError(
            f"--dla-core {core} cannot be had: on {gpu.name}, {parsed.library.release} finds {found}. "
            "Leave the option out; in a rebuild, --dla-core -1 drops it"
        )


def refused_nodes(parsed: Parsed, config: Any) -> set[str]:
    """Those with a layer that TensorRT says the DLA cannot run. Layers on constants and sizes never run at all."""
    live, refused = {tensor.name for tensor in parsed.inputs()}, set()
    for layer, owners in parsed.owners():
        if layer.type.name != "SHAPE" and any(tensor.name in live for tensor in inputs_of(layer)):
            live.update(tensor.name for tensor in outputs_of(layer))
            if not config.can_run_on_DLA(layer):
                refused.update(owners)
    return refused


def certain_blockers(parsed: Parsed, gpu: Gpu, job: CompileJob) -> list[Blocker]:
    """Before a plan exists: what both TensorRT and the rules refuse, even in FP16."""
    trt, config = parsed.library.release.trt, parsed.builder.create_builder_config()
    aim_at_dla(trt, config, job.config)
    config.set_flag(trt.BuilderFlag.FP16)
    prediction = _predict(parsed, gpu, dict.fromkeys(parsed.graph.stands_for, "fp16"))
    refused = {name for name in refused_nodes(parsed, config) if prediction.reasons.get(name)}
    return _blockers(parsed, refused, prediction)


def explain_failure(parsed: Parsed, gpu: Gpu, job: CompileJob, refused: set[str]) -> list[Blocker]:
    return _blockers(parsed, refused, _predict(parsed, gpu, _precisions(job)))


def with_placement(
    parsed: Parsed, gpu: Gpu, job: CompileJob, refused: set[str], layers: dict[str, EngineLayer], settings: Settings
) -> EngineInfo:
    """`layers` are the built engine's."""
    graph, prediction = parsed.graph, _predict(parsed, gpu, _precisions(job))
    running = [name for name in prediction.reasons if graph.stands_for[name][0]]
    on_gpu: set[str] = set()
    if job.config.allow_gpu_fallback:
        seen = {
            step
            for name, layer in layers.items()
            if not layer.on_dla and layer.kind.lower() not in ("reformat", "noop", "constant")
            for step in steps_of(name, layer, settings)
        }
        on_gpu = refused | seen
        if not layers:
            job.build_log.warn(
                "the engine did not describe its layers, so the placement is TensorRT's forecast for each"
            )
    placement, why = {}, {}
    for name in sorted(running, key=lambda each: each in on_gpu):  # A node with any step on the GPU counts as there.
        for origin in graph.stands_for[name]:
            placement[origin] = "gpu" if name in on_gpu else "dla"
            if name in on_gpu:
                why[origin] = "; ".join(prediction.reasons[name]) or (_NO_KNOWN_RULE if name in refused else _MOVED)
    on_dla = [name for name in prediction.reasons if name not in on_gpu]
    segments, crossings = count_segments(graph.model, on_dla, prediction.folded)
    if "dla" not in placement.values():
        job.build_log.warn("nothing runs on the DLA: `trtserve inspect` gives each node's reason")
    elif segments > MANY_SEGMENTS:
        job.build_log.warn(f"the DLA runs {segments} separate segments, which is often slower than the GPU alone")
    if "dla" in placement.values():
        job.build_log.note(f"the DLA runs {segments} segment(s), and {crossings} tensor(s) cross to or from the GPU")
    ordered = {node: placement[node] for node in settings.nodes if node in placement}
    return replace(job.info, dla_core=job.config.dla_core, placement=ordered, placement_reasons=why)


def _precisions(job: CompileJob) -> dict[str, str]:
    planned = job.info.precisions
    return {name: planned.get(origins[0], "fp16") for name, origins in job.graph.stands_for.items()}


def _predict(parsed: Parsed, gpu: Gpu, precisions: dict[str, str]) -> Prediction:
    generation = generation_of(gpu.capability) or "orin"
    return predict(parsed.graph.model, precisions, generation, parsed.library.release.version)


def _blockers(parsed: Parsed, refused: set[str], prediction: Prediction) -> list[Blocker]:
    return [
        Blocker(node, "; ".join(prediction.reasons.get(node.name or "", ())) or _NO_KNOWN_RULE, _FALLBACK)
        for node in parsed.graph.model.graph
        if node.name in refused
    ]
