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
from trtserve.report.analysis import summary_rows, verdict_rows, verdict_words
from trtserve.report.layer_table import shape_words
from trtserve.report.page import write_page
from trtserve.report.validation import describe_evidence


@dataclass(frozen=True, kw_only=True)
class Side:
    name: str
    views: dict[str, Analysis]  # By compute unit. A profile belongs to the first.
    info: EngineInfo | None = None
    profile: Profile | None = None
    errors: dict[str, float] = field(default_factory=dict)  # Of each node's result, against FP32.


def write_model_page(path: Path, sides: Sequence[Side]) -> None:
    title = " and ".join(side.name for side in sides)
    write_page(path, "model.html", title=title, sides=[list(_views(side)) for side in sides])


def _views(side: Side) -> Iterator[dict[str, Any]]:
    views: list[tuple[str, Analysis | None]] = [*side.views.items()]
    for number, (unit, analysis) in enumerate(views or [("As measured", None)]):
        profile = None if number else side.profile
        facts = [] if analysis is None else [*list(summary_rows(analysis))[1:], *verdict_rows(analysis)]
        if side.info is not None and not number:
            facts += [("Engine", f"{side.info.backend}, {side.info.precision}")]
            facts += [("Error", describe_evidence(each)) for each in side.info.evidence]
        yield {
            "name": printable(side.name),
            "unit": unit,
            "times": list(_times(side, profile, analysis, is_own=not number)),
            "verdict": verdict_words(analysis)
            if analysis and (analysis.verdict.needs or analysis.verdict.obstacles)
            else None,
            "fits": analysis and analysis.verdict.fits,
            "facts": [[label, printable(text)] for label, text in facts if label != "Verdict"],
            "warnings": list(map(printable, analysis.warnings if analysis else ())),
            "arena": analysis and [analysis.totals.activation_bytes, analysis.totals.overlapped_activation_bytes],
            "layers": _layers(analysis.layers if analysis else (), profile, {} if number else side.errors),
        }


def _times(
    side: Side, profile: Profile | None, analysis: Analysis | None, *, is_own: bool
) -> Iterator[tuple[str, float | None]]:
    build_ms = profile.build_ms if profile else side.info.build_ms if side.info and is_own else None
    yield "Build", build_ms or None
    yield "Load", profile.load_ms if profile else None
    yield "First prediction", profile.first_run_ms if profile else None
    yield "Prediction", profile.mean_ms if profile else None
    if analysis is not None and analysis.totals.estimated_ms is not None:
        yield "Roofline estimate", analysis.totals.estimated_ms


def _layers(layers: Sequence[LayerCost], profile: Profile | None, errors: dict[str, float]) -> list[dict[str, Any]]:
    place = {layer.name: index for index, layer in enumerate(layers)}
    rows = [
        {
            **{name: getattr(layer, name) for name in ("params", "macc", "weight_bytes", "live_bytes", "precision")},
            **{name: getattr(layer, name) for name in ("device", "estimated_ms", "bound_by")},
            "name": printable(layer.name),
            "type": printable(layer.type),
            "nodes": printable(", ".join(layer.nodes)),
            "shape": ", ".join(map(shape_words, layer.output_shapes)),
            "reasons": printable("; ".join(layer.reasons)),
            "reads": [place[name] for name in layer.connected_to if name in place],
            "error": next((errors[node] for node in reversed(layer.nodes) if node in errors), None),
            "ms": 0.0 if profile else None,
        }
        for layer in layers
    ]
    holders = defaultdict(list)
    for index, layer in enumerate(layers):
        for node in layer.nodes:
            holders[node].append(index)
    for timed in (each for each in (profile.layers if profile else ()) if each.name != OPTIMIZED_AWAY):
        sharers = list(dict.fromkeys(index for node in timed.nodes for index in holders[node]))
        if not sharers:
            rows.append({"name": printable(timed.name), "nodes": printable(", ".join(timed.nodes)), "ms": timed.ms})
        # Where the backend fused more than we do, its time is shared out by MACC, which is an estimate.
        shares = [(layers[index].macc or 0) + 1 for index in sharers]
        for index, share in zip(sharers, shares, strict=True):
            rows[index]["ms"] += timed.ms * share / sum(shares)
            rows[index]["is_split"] = rows[index].get("is_split") or len(sharers) > 1
    return rows
