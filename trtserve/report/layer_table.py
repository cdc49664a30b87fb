"""The layer table of a page, as data for `pages/table.js`: one line for each row of one model, or of two."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trtserve.analysis.results import LayerCost
from trtserve.core.text import printable
from trtserve.report.analysis import CSV_COLUMNS, csv_cells, short_type
from trtserve.report.formatting import csv_line, describe_shape
from trtserve.report.layer_rows import Row
from trtserve.report.names import abbreviate

SIDES = "AB"
_LABEL_WIDTH = 22  # The characters that fit in a box of the graph.
_LAST_RANK = 11
_ONLY_IN_AN_ANALYSIS = ("live_bytes", "estimated_ms", "bound_by")
_Value = str | float | None
Line = tuple[Row | None, ...]  # A row of each model, or None where only the other has one.


@dataclass(frozen=True)
class _Column:
    """`kind` chooses the format in `pages/table.js`. A narrow page drops the highest rank first, and never rank 0."""

    key: str
    title: str
    kind: str
    rank: int
    value: Callable[[Row], _Value]


def _of_cost(read: Callable[[LayerCost], _Value]) -> Callable[[Row], _Value]:
    return lambda row: None if row.cost is None else read(row.cost)


def _columns(*, is_measured: bool, has_estimates: bool) -> list[_Column]:
    def estimate(cost: LayerCost) -> _Value:
        return "unknown" if cost.estimated_ms is None and has_estimates else cost.estimated_ms

    macc = _of_cost(lambda cost: "unknown" if cost.macc is None else cost.macc)
    costs = [
        _Column("type", "Type", "text", 4, _of_cost(short_type)),
        _Column(
            "output", "Output", "text", 7, _of_cost(lambda cost: ", ".join(map(describe_shape, cost.output_shapes)))
        ),
        _Column("precision", "Precision", "text", 3 if is_measured else 5, _of_cost(lambda cost: cost.precision)),
        _Column("device", "Device", "text", 2, _of_cost(lambda cost: cost.device.upper())),
        _Column("params", "Params", "count", 10, _of_cost(lambda cost: cost.params)),
        _Column("weights", "Weight bytes", "count", 8 if is_measured else 3, _of_cost(lambda cost: cost.weight_bytes)),
        _Column("macc", "MACC", "count", 6 if is_measured else 0, macc),
    ]
    error = _Column("error", "Error", "error", 3, lambda row: row.error)
    if is_measured:
        return [
            _Column("step", "Step", "text", 0, lambda row: row.step or None),
            _Column("ms", "ms", "ms", 0, lambda row: row.ms),
            _Column("share", "Share", "share", 2, lambda row: row.ms),
            error,
            *costs,
        ]
    return [
        *costs,
        _Column("share", "Share", "share", 6, macc),
        _Column("estimate", "Estimated ms", "estimate", 6, _of_cost(estimate)),
        _Column("bound", "Bound by", "text", 9, _of_cost(lambda cost: cost.bound_by)),
        error,
    ]


def table_data(models: Sequence[Sequence[Row]], *, is_measured: bool) -> dict[str, Any]:
    lines = pair(*models) if models[1:] else [(row,) for row in models[0]]
    has_estimates = any(row.cost and row.cost.estimated_ms is not None for rows in models for row in rows)
    possible = _columns(is_measured=is_measured, has_estimates=has_estimates)
    columns = [data for column in possible for data in _column_data(column, lines, len(models))]
    has_errors = any(row.error is not None for rows in models for row in rows)
    header = [*_csv_header(is_measured=is_measured), *["error"] * has_errors]
    prefixes = [f"{side.lower()}_" for side in SIDES] if models[1:] else [""]
    return {
        "columns": columns,
        "sides": [_side_data([line[side] for line in lines], lines) for side in range(len(models))],
        "csv_header": csv_line(prefix + name for prefix in prefixes for name in header),
        "csv": [csv_line(cell for row in line for cell in _csv_cells(row, header)) for line in lines],
    }


def pair(first: Sequence[Row], second: Sequence[Row]) -> list[Line]:
    """Put rows that share a node, or else a name, on one line. Every row stays whole, so no time is merged or split."""
    holders = defaultdict(list)
    for index, row in enumerate(first):
        for key in _keys(row):
            holders[key].append(index)
    partners, following, previous = dict[int, Row](), defaultdict[int | None, list[Line]](list), None
    for row in second:
        found = next((index for key in _keys(row) for index in holders[key] if index not in partners), None)
        if found is None:
            following[previous].append((None, row))
        else:
            partners[previous := found] = row
    # The second's leading rows go just before its first partner, or last if it has none.
    following[next(iter(partners), len(first)) - 1][:0] = following[None]
    lines = following[-1]
    for index, row in enumerate(first):
        lines += [(row, partners.get(index)), *following[index]]
    return lines


def _keys(row: Row) -> list[tuple[str, str, str]]:
    if row.never_runs:
        return [(row.step, "idle", "")]
    return [(row.step, "name", row.name), *((row.step, "node", node) for node in row.nodes)]


def _column_data(column: _Column, lines: Sequence[Line], models: int) -> Iterator[dict[str, Any]]:
    """Yield a column for each model, or one for both if they agree."""
    sides = [[row and column.value(row) for row in rows] for rows in zip(*lines, strict=True)] or [[]]
    sides = [[printable(each) if isinstance(each, str) else each for each in values] for values in sides]
    agrees = sides[0] == sides[-1]
    on_both = [index for index, line in enumerate(lines) if all(line)]
    if column.kind == "text" and all(sides[0][index] == sides[-1][index] for index in on_both):
        agrees, sides[0] = True, [a if a is not None else b for a, b in zip(sides[0], sides[-1], strict=True)]
    if column.key == "device" and agrees and len({*sides[0]} - {None}) == 1:
        column = replace(column, rank=_LAST_RANK)
    for side, values in enumerate(sides[:1] if agrees else sides):
        if any(each is not None for each in values):
            title = column.title if agrees or models == 1 else f"{SIDES[side]} {column.title}"
            total = sum(each for each in values if isinstance(each, int | float))
            described = {"key": column.key, "kind": column.kind, "rank": column.rank, "title": title, "total": total}
            yield described | {"label": column.title, "side": side, "is_shared": agrees, "values": values}


def _side_data(rows: Sequence[Row | None], lines: Sequence[Line]) -> list[dict[str, Any]]:
    """Describe one model's row on each line. Where it has none, `within` is the line that holds those nodes."""
    line_of_name = {row.name: index for index, row in enumerate(rows) if row}
    line_of_node = {(row.step, node): index for index, row in enumerate(rows) if row for node in row.nodes}
    labels = abbreviate([printable(row.cost.name if row and row.cost else "") for row in rows], _LABEL_WIDTH)

    def described(row: Row | None, line: Line, label: str) -> dict[str, Any]:
        if row is None:
            keys = ((other.step, node) for other in line if other and not other.never_runs for node in other.nodes)
            return {"within": next((line_of_node[key] for key in keys if key in line_of_node), None)}
        data: dict[str, Any] = {"name": printable(row.name), "nodes": list(map(printable, row.nodes))}
        if (cost := row.cost) is not None:
            data |= {"type": printable(cost.type), "reasons": list(map(printable, cost.reasons))}
        if cost is not None and not row.never_runs:
            inputs = zip(cost.input_sources, map(describe_shape, cost.input_shapes), strict=True)
            data |= {"label": label, "device": cost.device}
            # A backend may run the nodes in another order than the one in which memory was counted.
            data |= {"live": cost.live_bytes} if row.ms is None else {}
            data |= {"inputs": [(line_of_name.get(name, printable(name)), shape) for name, shape in inputs]}
        return data

    return list(map(described, rows, lines, labels))


def _csv_header(*, is_measured: bool) -> Sequence[str]:
    if not is_measured:
        return CSV_COLUMNS
    return "name", "step", "mean_ms", *(name for name in CSV_COLUMNS[1:] if name not in _ONLY_IN_AN_ANALYSIS)


def _csv_cells(row: Row | None, header: Sequence[str]) -> list[object]:
    if row is None:
        return [None] * len(header)
    cells = csv_cells(row.cost) if row.cost else {}
    cells |= {"name": row.name, "nodes": row.nodes, "step": row.step, "mean_ms": row.ms, "error": row.error}
    return [cells.get(name) for name in header]
