"""An analysis's layers, in as many columns as a terminal has room for."""

from collections.abc import Iterator
from dataclasses import dataclass

from trtserve.analysis.results import Analysis
from trtserve.core.shapes import OPEN, Shape
from trtserve.core.text import printable

_BAR_WIDTH = 6
_NARROWEST = {"Layer": 14, "Type": 9, "Output": 12, "Connected to": 12, "From": 6}


def count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def shape_words(shape: Shape | None) -> str:
    return "unknown" if shape is None else "x".join("?" if size == OPEN else str(size) for size in shape) or "scalar"


@dataclass
class _Column:
    title: str
    cells: list[str]
    is_number: bool = False
    rank: int = 0  # The highest is the first to go, and 0 never does.


def layer_lines(analysis: Analysis, width: int | None, block: str) -> Iterator[str]:
    fitted = _fitted(_columns(analysis, block, is_brief=width is not None), width)
    rows = zip(*([column.title, *column.cells] for column, _ in fitted), strict=True)
    for row in rows:
        yield "  ".join(_laid_out(text, column, size) for text, (column, size) in zip(row, fitted, strict=True))


def _columns(analysis: Analysis, block: str, *, is_brief: bool) -> list[_Column]:
    """In brief, a layer names what it reads by number."""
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
        _Column("Output", [", ".join(map(shape_words, each.output_shapes)) for each in layers]),
        _Column("Params", [count(each.params) for each in layers], True, 4),
        _Column("From" if is_brief else "Connected to", read, False, 3),
        _Column("MACC", [count(each.macc) for each in layers], True),
        _Column("Share", bars([each.macc for each in layers]), False, 2),
        _Column("Weights" if is_brief else "Weight bytes", [count(each.weight_bytes) for each in layers], True, 1),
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


def _fitted(columns: list[_Column], room: int | None) -> list[tuple[_Column, int]]:
    """Names are cut first, and then columns go."""
    while True:
        sizes = [max(map(len, (column.title, *column.cells))) for column in columns]
        least = [min(size, _NARROWEST.get(column.title, size)) for column, size in zip(columns, sizes, strict=True)]
        spare = max(columns, key=lambda column: column.rank)
        if room is None or sum(least) + 2 * (len(least) - 1) <= room or not spare.rank:
            break
        columns = [column for column in columns if column is not spare]
    while room is not None and sum(sizes) + 2 * (len(sizes) - 1) > room and sizes != least:
        sizes[max(range(len(sizes)), key=lambda index: sizes[index] / max(least[index], 1))] -= 1
    return list(zip(columns, sizes, strict=True))


def _laid_out(text: str, column: _Column, size: int) -> str:
    if len(text) > size:  # Names differ at their ends.
        text = ".." + text[2 - size :] if column.title == "Layer" else text[: size - 2] + ".."
    return text.rjust(size) if column.is_number else text.ljust(size)
