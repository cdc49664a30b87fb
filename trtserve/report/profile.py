"""The terminal output of `profile`."""

from collections.abc import Sequence

from rich.table import Table

from trtserve.core.timing import OPTIMIZED_AWAY, LayerTime, ProfileResult
from trtserve.report import terminal
from trtserve.report.profile_text import fact_rows, row_name

_BAR_WIDTH = 12


def layer_table(layers: Sequence[LayerTime]) -> Table:
    total, longest = sum(layer.ms for layer in layers), max((layer.ms for layer in layers), default=0)
    block = terminal.bar_block()

    def row(layer: LayerTime) -> tuple[str, ...]:
        if layer.name == OPTIMIZED_AWAY:
            return "-", "-", "", row_name(layer)
        share, length = (layer.ms / total, round(_BAR_WIDTH * layer.ms / longest)) if total else (0, 0)
        return f"{layer.ms:.3f}", f"{share:.1%}", (block * length).ljust(_BAR_WIDTH), layer.name

    if not any(layer.step for layer in layers):
        return terminal.table(("ms", "Share", "", "Layer"), map(row, layers), numeric=2)
    rows = [(*cells[:3], layer.step, cells[3]) for layer, cells in zip(layers, map(row, layers), strict=True)]
    return terminal.table(("ms", "Share", "", "Step", "Layer"), rows, numeric=2)


def show_profile(result: ProfileResult) -> None:
    terminal.show(layer_table(result.layers), "", terminal.facts(fact_rows(result)))
    if result.against is not None:
        terminal.show("")
        show_profile(result.against)
