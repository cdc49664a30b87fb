"""What the system's files say of the board and its driver. Each is None where it cannot be read."""

import re
from pathlib import Path

_ROOT = Path("/")


def model() -> str | None:
    return _read("proc/device-tree/model").strip("\0\n ") or None


def driver_version() -> str | None:
    found = re.search(r"Kernel Module.*?\s(\d+(?:\.\d+)+)\s", _read("proc/driver/nvidia/version"))
    return found[1] if found else None


def power_mode() -> str | None:
    """A Jetson's, as `nvpmodel` last set it."""
    if (status := re.search(r"pmode:(\d+)", _read("var/lib/nvpmodel/status"))) is None:
        return None
    number = int(status[1])
    named = re.search(rf"^<\s*POWER_MODEL\s+ID={number}\s+NAME=([^\s>]+)", _read("etc/nvpmodel.conf"), re.MULTILINE)
    return f"{number} ({named[1]})" if named else str(number)


def _read(path: str) -> str:
    try:
        return (_ROOT / path).read_text(errors="replace")
    except OSError:
        return ""
