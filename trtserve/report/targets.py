"""The terminal output of `analyze --list-targets`."""

from trtserve.analysis.targets import TARGETS_VARIABLE, list_targets
from trtserve.core.sizes import format_size
from trtserve.report import terminal


def show_targets() -> None:
    rows = [
        (
            name,
            target.title,
            format_size(target.ram),
            "" if target.flash is None else format_size(target.flash),
            target.tensorrt or "",
            str(target.dla.cores) if target.dla else "",
        )
        for name, target in list_targets().items()
    ]
    terminal.show(terminal.table(("Name", "Device", "RAM", "Flash", "TensorRT", "DLA cores"), rows))
    terminal.note(f"to add your own devices, set {TARGETS_VARIABLE} to a JSON file")
