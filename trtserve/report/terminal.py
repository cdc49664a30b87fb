"""Print to the terminal. Text from a model or a user is never interpreted as markup or control codes."""

import json
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from trtserve.core.progress import BuildLog, collecting_warnings
from trtserve.core.text import printable

_PIPED_WIDTH = 100_000  # Piped output is not wrapped, so that grep can find a name.


def text(content: str, style: str = "") -> Text:
    return Text(printable(content), style=style)


def can_draw_blocks() -> bool:
    return "utf" in (sys.stdout.encoding or "").lower()


def bar_block() -> str:
    return "█" if can_draw_blocks() else "#"


def width() -> int | None:
    """Return the number of columns, or None if the output is piped."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def show(*parts: RenderableType) -> None:
    console = Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)
    with console.capture() as captured:
        for part in parts:
            console.print(part)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def show_json(document: Any) -> None:
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def note(*messages: str) -> None:
    warn(*messages, label="note")


def warn(*messages: str, label: str = "warning") -> None:
    for message in messages:
        print(f"{label}: {printable(message)}", file=sys.stderr)


@contextmanager
def showing_messages() -> Iterator[BuildLog]:
    """Collect notes and warnings, including logged ones, and print each once at the end, even after an error."""
    log = BuildLog()
    try:
        with collecting_warnings(log):
            yield log
    finally:
        note(*log.notes)
        warn(*log.warnings)


def facts(rows: Iterable[tuple[str, str]]) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, value in rows:
        grid.add_row(text(label), text(value))
    return grid


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], *, numeric: int = 0) -> Table:
    """The first `numeric` columns are aligned to the right."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for index, header in enumerate(headers):
        result.add_column(
            header, justify="right" if index < numeric else "left", overflow="fold", no_wrap=index < numeric
        )
    for row in rows:
        result.add_row(*map(text, row))
    return result
