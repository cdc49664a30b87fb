"""The HTML report of `analyze` and `profile`: cost, placement, precision, error and time in one table."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtserve.analysis.results import Analysis, LayerCost
from trtserve.core.info import EngineInfo
from trtserve.core.text import printable
from trtserve.core.timing import OPTIMIZED_AWAY, Profile
from trtserve.report.analysis import summary_rows
from trtserve.report.formatting import describe_evidence, describe_shape
from trtserve.report.page import write_page
from trtserve.report.verdict import verdict_rows


@dataclass(frozen=True, kw_only=True)
class ReportedModel:
    """One of the one or two models that a page shows side by side."""

    name: str
    views: dict[str, Analysis]  # By compute unit. A profile belongs to the first.
    info: EngineInfo | None = None
    profile: Profile | None = None
    errors: dict[str, float] = field(default_factory=dict)  # Each node's relative error against FP32.


def write_model_page(path: Path, models: Sequence[ReportedModel]) -> None:
    title = " and ".join(model.name for model in models)
    write_page(path, "model.html", title=title, sides=[list(_views(model)) for model in models])


def _views(model: ReportedModel) -> Iterator[dict[str, Any]]:
    views: list[tuple[str, Analysis | None]] = [*model.views.items()]
    for number, (unit, analysis) in enumerate(views or [("As measured", None)]):
        profile = None if number else model.profile
        facts = [] if analysis is None else [*list(summary_rows(analysis))[1:], *verdict_rows(analysis)]
        if model.info is not None and not number:
            facts += [("Engine", f"{model.info.backend}, {model.info.precision}")]
            facts += [("Error", describe_evidence(each)) for each in model.info.evidence]
        yield {
            "name": printable(model.name),
            "unit": unit,
            "times": list(_times(model, profile, analysis, is_first_view=not number)),
            "verdict": dict(facts).get("Verdict"),
            "fits": analysis and analysis.verdict.fits,
            "facts": [[label, printable(text)] for label, text in facts if label != "Verdict"],
            "warnings": list(map(printable, analysis.warnings if analysis else ())),
            "arena": analysis and [analysis.totals.activation_bytes, analysis.totals.overlapped_activation_bytes],
            "layers": _layers(analysis.layers if analysis else (), profile, {} if number else model.errors),
        }


def _times(
    model: ReportedModel, profile: Profile | None, analysis: Analysis | None, *, is_first_view: bool
) -> Iterator[tuple[str, float | None]]:
    build_ms = profile.build_ms if profile else model.info.build_ms if model.info and is_first_view else None
    yield "Build", build_ms or None
    yield "Load", (profile.load_ms or None) if profile else None
    yield "First prediction", profile.first_run_ms if profile else None
    yield "Prediction", profile.mean_ms if profile else None
    if analysis is not None and analysis.totals.estimated_ms is not None:
        yield "Roofline estimate", analysis.totals.estimated_ms


def _layers(layers: Sequence[LayerCost], profile: Profile | None, errors: dict[str, float]) -> list[dict[str, Any]]:
    index_of = {layer.name: index for index, layer in enumerate(layers)}
    rows = [
        {
            **{name: getattr(layer, name) for name in ("params", "macc", "weight_bytes", "live_bytes", "precision")},
            **{name: getattr(layer, name) for name in ("device", "estimated_ms", "bound_by")},
            "name": printable(layer.name),
            "type": printable(layer.type),
            "nodes": printable(", ".join(layer.nodes)),
            "shape": ", ".join(map(describe_shape, layer.output_shapes)),
            "reasons": printable("; ".join(layer.reasons)),
            "reads": [index_of[name] for name in layer.connected_to if name in index_of],
            "error": next((errors[node] for node in reversed(layer.nodes) if node in errors), None),
            "ms": 0.0 if profile else None,
        }
        for layer in layers
    ]
    layers_of_node = defaultdict(list)
    for index, layer in enumerate(layers):
        for node in layer.nodes:
            layers_of_node[node].append(index)
    for timed in (each for each in (profile.layers if profile else ()) if each.name != OPTIMIZED_AWAY):
        indices = list(dict.fromkeys(index for node in timed.nodes for index in layers_of_node[node]))
        if not indices:
            name = f"{timed.step}: {timed.name}" if timed.step else timed.name
            rows.append({"name": printable(name), "nodes": printable(", ".join(timed.nodes)), "ms": timed.ms})
        # If the backend fused several of these layers, estimate their times in proportion to MACC.
        shares = [(layers[index].macc or 0) + 1 for index in indices]
        for index, share in zip(indices, shares, strict=True):
            rows[index]["ms"] += timed.ms * share / sum(shares)
            rows[index]["is_split"] = rows[index].get("is_split") or len(indices) > 1
    return rows
