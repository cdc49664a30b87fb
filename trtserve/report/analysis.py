"""What `analyze` prints and writes."""

import csv
import io
import json
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from trtserve.analysis.results import Analysis, LayerCost, Need
from trtserve.core.files import atomic_write
from trtserve.core.sizes import format_size
from trtserve.core.text import printable, quoted
from trtserve.report.layer_table import count, layer_lines, shape_words
from trtserve.report.terminal import figure

_CSV_COLUMNS = (
    *("name", "type", "output_shapes", "params", "connected_to", "macs", "macc", "weight_bytes", "live_bytes"),
    *("precision", "device", "estimated_ms", "bound_by", "reasons", "nodes"),
)


def analysis_document(analysis: Analysis) -> dict[str, Any]:
    verdict, target = analysis.verdict, analysis.target
    needs = [vars(need) | {"margin_bytes": need.margin_bytes} for need in verdict.needs]
    return (
        vars(analysis)
        | {name: [asdict(spec) for spec in getattr(analysis, name)] for name in ("inputs", "outputs")}
        | {"target": target and target.model_dump(), "totals": vars(analysis.totals), "fits": verdict.fits}
        | {"verdict": vars(verdict) | {"needs": needs}, "layers": list(map(vars, analysis.layers))}
    )


def _bytes(size: int) -> str:
    return format_size(size) + (f" ({size:,} bytes)" if size >= 1024 else "")


def summary_rows(analysis: Analysis) -> Iterator[tuple[str, str]]:
    totals, at_least = analysis.totals, "" if analysis.totals.is_memory_complete else "at least "
    yield "Model", analysis.name
    yield "SHA-256", analysis.source_sha256
    for role, specs in (("Input", analysis.inputs), ("Output", analysis.outputs)):
        yield from ((role, f"{spec.name}  {spec.dtype} {shape_words(spec.shape)}") for spec in specs)
    yield "Parameters", count(totals.params)
    macc = count(totals.macc) + (f"; at least {totals.known_macc:,}" if totals.macc is None else "")
    yield "MACC", f"{macc} ({count(totals.macs)} in convolutions and matrix products)"
    yield "Weights", _bytes(totals.weight_bytes)
    overlapped = f"{_bytes(totals.overlapped_activation_bytes)} if outputs may overwrite inputs"
    yield "Activations", f"{at_least}{_bytes(totals.activation_bytes)}; {overlapped}"
    yield (
        "RAM",
        f"{at_least}{_bytes(totals.ram_bytes)}, with {format_size(totals.input_output_bytes)} of inputs and outputs",
    )


def verdict_rows(analysis: Analysis) -> Iterator[tuple[str, str]]:
    verdict, target, layers = analysis.verdict, analysis.target, analysis.layers
    if target is not None:
        yield "Target", target.title + (f", TensorRT {target.tensorrt}" if target.tensorrt else "")
    yield from ((need.memory[0].upper() + need.memory[1:] + " needed", _need_words(need)) for need in verdict.needs)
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
            f"at least {figure(least)} ms by the roofline, {by_memory:.0%} of it bound by memory. It is not measured",
        )
    if verdict.needs or verdict.obstacles:
        yield "Verdict", verdict_words(analysis)
    yield from (("", obstacle) for obstacle in verdict.obstacles)


def verdict_words(analysis: Analysis) -> str:
    verdict = analysis.verdict
    if verdict.fits is None:
        return "What is known fits, but some sizes are unknown" if verdict.needs else "No target was given"
    if verdict.fits:
        return "It fits"
    return "It does not fit" if any(need.margin_bytes < 0 for need in verdict.needs) else "It cannot be deployed"


def _need_words(need: Need) -> str:
    margin = f"{format_size(abs(need.margin_bytes))} {'to spare' if need.margin_bytes >= 0 else 'too much'}"
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in need.parts.items())
    return f"{format_size(sum(need.parts.values()))} of {format_size(need.available_bytes)}, {margin}" + (
        f": {parts}" if len(need.parts) > 1 else ""
    )


def terminal_width() -> int | None:
    """Outside a terminal nothing is cut, so that a name can be searched for."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def analysis_text(analysis: Analysis, width: int | None, block: str) -> str:
    """The verdict comes last, where a long table leaves it in sight."""
    table = layer_lines(analysis, width, block)
    lines = [*_fact_lines(list(summary_rows(analysis)), width), "", *table]
    for rows in (list(_reason_rows(analysis.layers)), list(verdict_rows(analysis))):
        lines += ["", *_fact_lines(rows, width)] if rows else []
    return "\n".join(line.rstrip() for line in lines) + "\n"


def _fact_lines(rows: Sequence[tuple[str, str]], width: int | None) -> Iterator[str]:
    indent = max(len(label) for label, _ in rows) + 2
    for label, text in rows:
        for number, line in enumerate(
            textwrap.wrap(printable(text), max(20, width - indent)) if width else [printable(text)]
        ):
            yield ("" if number else label).ljust(indent) + line


def _reason_rows(layers: Sequence[LayerCost]) -> Iterator[tuple[str, str]]:
    groups: dict[tuple[str, str], list[str]] = {}
    for layer in layers:
        for reason in layer.reasons:
            groups.setdefault((layer.device.upper(), reason), []).append(layer.name)
    yield from ((device, f"{quoted(names, 3)}: {reason}") for (device, reason), names in groups.items())


def analysis_csv(analysis: Analysis) -> str:
    stream = io.StringIO()
    writer = csv.writer(stream)
    writer.writerow(_CSV_COLUMNS)
    for layer in analysis.layers:
        cells = vars(layer) | {"output_shapes": list(map(shape_words, layer.output_shapes))}
        cells |= {name: "unknown" for name in ("macs", "macc") if cells[name] is None}
        writer.writerow(_as_text(cells[name]) for name in _CSV_COLUMNS)
    return stream.getvalue()


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(cell, list | tuple):
        cell = "; ".join(cell)
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_analysis(path: Path, analysis: Analysis) -> None:
    form = path.suffix.lower()
    if form == ".json":
        content = json.dumps(analysis_document(analysis), indent=2) + "\n"
    else:
        content = analysis_csv(analysis) if form == ".csv" else analysis_text(analysis, None, "#")
    with atomic_write(path) as file:
        file.write(content.encode())
