"""The report of `analyze`, as text, CSV or JSON. The layer table has as many columns as fit in the terminal."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trtserve.analysis.results import Analysis, LayerCost
from trtserve.core.files import atomic_write
from trtserve.core.sizes import format_size
from trtserve.core.text import printable, quoted
from trtserve.report.formatting import csv_line, describe_shape, format_count
from trtserve.report.names import abbreviate
from trtserve.report.verdict import verdict_rows

OUTPUT_SUFFIXES = (".txt", ".csv", ".json")
CSV_COLUMNS = (
    *("name", "type", "output_shapes", "params", "connected_to", "macs", "macc", "weight_bytes", "live_bytes"),
    *("precision", "device", "estimated_ms", "bound_by", "reasons", "nodes"),
)


def _bytes(size: int) -> str:
    return format_size(size) + (f" ({size:,} bytes)" if size >= 1024 else "")


def summary_rows(analysis: Analysis) -> Iterator[tuple[str, str]]:
    totals, at_least = analysis.totals, "" if analysis.totals.is_memory_complete else "at least "
    yield "Model", analysis.name
    yield "SHA-256", analysis.source_sha256
    for role, specs in (("Input", analysis.inputs), ("Output", analysis.outputs)):
        yield from ((role, f"{spec.name}  {spec.dtype} {describe_shape(spec.shape)}") for spec in specs)
    yield "Precision", analysis.precision
    yield "Parameters", format_count(totals.params)
    macc = f"at least {totals.known_macc:,}" if totals.macc is None else f"{totals.macc:,}"
    macs = f"at least {totals.known_macs:,}" if totals.macs is None else f"{totals.macs:,}"
    yield "MACC", f"{macc} ({macs} in convolutions and matrix products)"
    yield "Weights", _bytes(totals.weight_bytes)
    overlapped = f"{_bytes(totals.overlapped_activation_bytes)} if outputs may overwrite inputs"
    yield "Activations", f"{at_least}{_bytes(totals.activation_bytes)}; {overlapped}"
    yield (
        "RAM",
        f"{at_least}{_bytes(totals.ram_bytes)}, with {format_size(totals.input_output_bytes)} of inputs and outputs",
    )


def analysis_text(analysis: Analysis, width: int | None, block: str) -> str:
    """Return the text report. The verdict comes last, so that it stays visible after a long table."""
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


def csv_cells(layer: LayerCost) -> dict[str, object]:
    cells = vars(layer) | {"output_shapes": list(map(describe_shape, layer.output_shapes))}
    return cells | {name: "unknown" for name in ("macs", "macc") if cells[name] is None}


def analysis_csv(analysis: Analysis) -> str:
    rows = ([cells[name] for name in CSV_COLUMNS] for cells in map(csv_cells, analysis.layers))
    return "".join(map(csv_line, (CSV_COLUMNS, *rows)))


def short_type(layer: LayerCost) -> str:
    return layer.type.replace("BatchNormalization", "BN").replace(" ", "")


def write_analysis(path: Path, analysis: Analysis) -> None:
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = json.dumps(analysis.to_dict(), indent=2) + "\n"
    else:
        content = analysis_csv(analysis) if suffix == ".csv" else analysis_text(analysis, None, "#")
    with atomic_write(path) as file:
        file.write(content.encode())


_BAR_WIDTH = 6
_NARROWEST = {"Layer": 14, "Type": 9, "Output": 12, "Connected to": 12, "From": 6}


@dataclass
class _Column:
    title: str
    cells: list[str]
    is_number: bool = False
    rank: int = 0  # The column with the highest rank is dropped first. Rank 0 is never dropped.


def layer_lines(analysis: Analysis, width: int | None, block: str) -> Iterator[str]:
    fitted = _fit_to_width(_columns(analysis, block, is_brief=width is not None), width)
    return map("  ".join, zip(*(_padded(column, size) for column, size in fitted), strict=True))


def _columns(analysis: Analysis, block: str, *, is_brief: bool) -> list[_Column]:
    """A brief table numbers its layers, and refers to their inputs by those numbers."""
    layers = analysis.layers
    numbers = {each.name: str(number) for number, each in enumerate(layers)} if is_brief else {}

    def bars(values: list[int | None]) -> list[str]:
        whole, most = sum(filter(None, values)) or 1, max(filter(None, values), default=1)
        return [
            "" if each is None else f"{each / whole:4.0%} {block * round(_BAR_WIDTH * each / most)}" for each in values
        ]

    read = [printable(",".join(numbers.get(name, name) for name in each.connected_to)) for each in layers]
    columns = [
        *([_Column("#", list(numbers.values()), True)] if is_brief else []),
        _Column("Layer", [printable(each.name) for each in layers]),
        _Column("Type", [printable(short_type(each)) for each in layers]),
        _Column("Output", [", ".join(map(describe_shape, each.output_shapes)) for each in layers]),
        _Column("Params", [format_count(each.params) for each in layers], True, 4),
        _Column("From" if is_brief else "Connected to", read, False, 3),
        _Column("MACC", [format_count(each.macc) for each in layers], True),
        _Column("Share", bars([each.macc for each in layers]), False, 2),
        _Column(
            "Weights" if is_brief else "Weight bytes", [format_count(each.weight_bytes) for each in layers], True, 1
        ),
        _Column("Share", bars([each.weight_bytes for each in layers]), False, 6),
    ]
    if analysis.dla_segments is not None:
        columns.append(_Column("On", [each.device.upper() for each in layers]))
    if analysis.totals.estimated_ms is not None:
        times = ["unknown" if each.estimated_ms is None else f"{each.estimated_ms:.4f}" for each in layers]
        columns += [
            _Column("Est. ms", times, True, 2),
            _Column("Bound", [each.bound_by or "" for each in layers], False, 5),
        ]
    return columns


def _fit_to_width(columns: list[_Column], width: int | None) -> list[tuple[_Column, int]]:
    """Return the columns and their widths. Text is truncated first, and columns are dropped if that is not enough."""
    while True:
        sizes = [max(map(len, (column.title, *column.cells))) for column in columns]
        minimums = [min(size, _NARROWEST.get(column.title, size)) for column, size in zip(columns, sizes, strict=True)]
        expendable = max(columns, key=lambda column: column.rank)
        if width is None or sum(minimums) + 2 * (len(minimums) - 1) <= width or not expendable.rank:
            break
        columns = [column for column in columns if column is not expendable]
    while width is not None and sum(sizes) + 2 * (len(sizes) - 1) > width and sizes != minimums:
        sizes[max(range(len(sizes)), key=lambda index: sizes[index] / max(minimums[index], 1))] -= 1
    return list(zip(columns, sizes, strict=True))


def _padded(column: _Column, size: int) -> list[str]:
    cells = abbreviate(column.cells, size, "..") if column.title == "Layer" else column.cells
    cut = (text if len(text) <= size else text[: size - 2] + ".." for text in (column.title, *cells))
    return [text.rjust(size) if column.is_number else text.ljust(size) for text in cut]
