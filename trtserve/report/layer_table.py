"""The layer table of `analyze`, with as many columns as fit in the terminal."""

from collections.abc import Iterator
from dataclasses import dataclass

from trtserve.analysis.results import Analysis
from trtserve.core.text import printable
from trtserve.report.formatting import describe_shape, format_count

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
    rows = zip(*([column.title, *column.cells] for column, _ in fitted), strict=True)
    for row in rows:
        yield "  ".join(_padded(text, column, size) for text, (column, size) in zip(row, fitted, strict=True))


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
        _Column("Type", [printable(each.type).replace("BatchNormalization", "BN").replace(" ", "") for each in layers]),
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


def _padded(text: str, column: _Column, size: int) -> str:
    if len(text) > size:  # Keep the end of a layer name, where names differ.
        text = ".." + text[2 - size :] if column.title == "Layer" else text[: size - 2] + ".."
    return text.rjust(size) if column.is_number else text.ljust(size)
