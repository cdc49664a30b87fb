"""Convert `EngineInfo`, `Profile` and layer times to and from their protobuf and JSON forms."""

import json
from collections.abc import Iterable
from dataclasses import asdict

from trtserve.core.evidence import Evidence
from trtserve.core.info import Batching, EngineInfo
from trtserve.core.shapes import ShapeRange
from trtserve.core.tensors import TensorSpec
from trtserve.core.timing import LayerTime, Profile
from trtserve.protocol.messages import Message, v1

_PLAIN_INFO = ("backend", "trtserve_version", "source_name", "source_sha256", "weight_bytes", "build_ms")
_PLAIN_EVIDENCE = ("lowering", "samples", "held_out", "relative_error", "worst_output", "non_finite")
_PLAIN_PROFILE = ("sampled", "backend", "precision", "runs", "build_ms", "load_ms", "first_run_ms", "mean_ms")
_PHASES = ("h2d_ms", "compute_ms", "d2h_ms")


def info_to_message(info: EngineInfo) -> Message:
    fields = asdict(info)
    for spec in (*fields["inputs"], *fields["outputs"]):
        spec["shape"] = None if spec["shape"] is None else v1.Shape(dims=spec["shape"])
    return v1.GetEngineResponse(precision=info.precision, **fields)


def info_from_message(message: Message) -> EngineInfo:
    def specs(tensors: Iterable[Message]) -> tuple[TensorSpec, ...]:
        return tuple(
            TensorSpec(t.name, t.dtype, tuple(t.shape.dims) if t.HasField("shape") else None, tuple(t.dim_names))
            for t in tensors
        )

    def ranges(by_name: Message) -> dict[str, ShapeRange]:
        return {name: ShapeRange(tuple(each.min), tuple(each.opt), tuple(each.max)) for name, each in by_name.items()}

    batching = message.batching
    return EngineInfo(
        **{name: getattr(message, name) for name in _PLAIN_INFO},
        built_for=dict(message.built_for),
        inputs=specs(message.inputs),
        outputs=specs(message.outputs),
        shape_ranges=ranges(message.shape_ranges),
        batching=Batching(batching.mergeable, batching.reason, batching.node if batching.HasField("node") else None),
        precisions=dict(message.precisions),
        preprocess=message.preprocess if message.HasField("preprocess") else None,
        notes=tuple(message.notes),
        precision_reasons=dict(message.precision_reasons),
        evidence=tuple(map(_evidence_from_message, message.evidence)),
        timing_only=message.timing_only,
        warnings=tuple(message.warnings),
        shape_values=ranges(message.shape_values),
        dla_core=message.dla_core if message.HasField("dla_core") else None,
        placement=dict(message.placement),
        placement_reasons=dict(message.placement_reasons),
        device_evidence=_evidence_from_message(message.device_evidence)
        if message.HasField("device_evidence")
        else None,
        steady=message.steady,
        index_limits=dict(message.index_limits),
        class_names=tuple(message.class_names),
        bare_plan=message.bare_plan,
    )


def _evidence_from_message(message: Message) -> Evidence:
    return Evidence(
        **{name: getattr(message, name) for name in _PLAIN_EVIDENCE},
        error_interval=tuple(message.error_interval) or None,
        agreement=message.agreement if message.HasField("agreement") else None,
        agreement_output=message.agreement_output if message.HasField("agreement_output") else None,
        agreement_interval=tuple(message.agreement_interval) or None,
    )


def profile_to_message(profile: Profile) -> Message:
    return v1.ProfileResponse(
        **{name: getattr(profile, name) for name in (*_PLAIN_PROFILE, *_PHASES)},
        shapes={name: v1.Shape(dims=shape) for name, shape in profile.shapes.items()},
        layers=[v1.Layer(name=layer.name, nodes=layer.nodes, mean_ms=layer.ms) for layer in profile.layers],
    )


def profile_from_message(message: Message) -> Profile:
    return Profile(
        **{name: getattr(message, name) for name in _PLAIN_PROFILE},
        **{name: getattr(message, name) for name in _PHASES if message.HasField(name)},
        shapes={name: tuple(message.shapes[name].dims) for name in sorted(message.shapes)},
        layers=tuple(LayerTime(layer.name, tuple(layer.nodes), layer.mean_ms) for layer in message.layers),
    )


def layers_to_json(layers: Iterable[LayerTime]) -> str:
    return json.dumps([asdict(layer) for layer in layers], separators=(",", ":"))


def layers_from_json(text: str) -> tuple[LayerTime, ...]:
    return tuple(LayerTime(row["name"], tuple(row["nodes"]), row["ms"]) for row in json.loads(text))
