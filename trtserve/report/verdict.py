"""The rows of an analysis that say whether the model fits its target, for the terminal and for the page."""

from collections.abc import Iterator

from trtserve.analysis.results import Analysis, MemoryRequirement
from trtserve.core.sizes import format_size
from trtserve.report.formatting import format_number


def verdict_rows(analysis: Analysis) -> Iterator[tuple[str, str]]:
    verdict, target, layers = analysis.verdict, analysis.target, analysis.layers
    if target is not None:
        yield "Target", target.title + (f", TensorRT {target.tensorrt}" if target.tensorrt else "")
    yield from (
        (need.memory[0].upper() + need.memory[1:] + " needed", _describe_requirement(need)) for need in verdict.needs
    )
    if verdict.largest_batch is not None:
        yield "Largest batch", f"{verdict.largest_batch:,}" if verdict.largest_batch else "not even 1"
    if analysis.dla_segments is not None:
        on_dla = f"{sum(each.device == 'dla' for each in layers)} of {len(layers)} layers"
        yield (
            "DLA",
            f"{on_dla}, in {analysis.dla_segments} segment(s); {analysis.dla_crossings} crossing(s) to or from the GPU",
        )
    if (least := analysis.totals.estimated_ms) is not None:
        by_memory = sum(each.estimated_ms or 0 for each in layers if each.bound_by == "memory") / (least or 1)
        yield (
            "Estimate",
            f"at least {format_number(least)} ms by the roofline, {by_memory:.0%} memory-bound. It is not measured",
        )
    if verdict.needs or verdict.obstacles:
        yield "Verdict", _describe_verdict(analysis)
    yield from (("", obstacle) for obstacle in verdict.obstacles)


def _describe_verdict(analysis: Analysis) -> str:
    verdict = analysis.verdict
    scope = f" {verdict.scope}" if verdict.scope else ""
    if verdict.fits is None:
        return f"The known tensors fit{scope}. Some sizes are unknown"
    if verdict.fits:
        return f"It fits{scope}"
    is_short = any(need.margin_bytes < 0 for need in verdict.needs)
    return f"It does not fit{scope}" if is_short else "It cannot be deployed"


def _describe_requirement(need: MemoryRequirement) -> str:
    margin = f"{format_size(abs(need.margin_bytes))} {'to spare' if need.margin_bytes >= 0 else 'too much'}"
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in need.parts.items())
    return f"{format_size(sum(need.parts.values()))} of {format_size(need.available_bytes)}, {margin}" + (
        f": {parts}" if len(need.parts) > 1 else ""
    )
