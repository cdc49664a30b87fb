"""Remove the user name, host name and home folder from a report that will be published."""

import getpass
import os
import platform
import re
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

_Value = TypeVar("_Value")
# These names identify nobody, and also occur in the report's own commands and messages.
_COMMON_NAMES = {"root", "user", "localhost", "ubuntu", "nvidia", "jetson", "cuda", "cpu", "gpu", "dla"}
_COMMON_NAMES |= {"tensorrt", "trtserve", "onnx", "python", "build", "passed", "failed", "skipped"}


def anonymized(value: _Value) -> _Value:
    """Return an anonymized copy of nested dataclasses, lists and strings."""
    scrubbed: _Value = _scrub(value, _replacements())
    return scrubbed


def _replacements() -> list[tuple[str, str]]:
    home = os.path.expanduser("~").rstrip("/\\")  # noqa: PTH111
    homes = {home, os.path.realpath(home)} if len(home) > 1 else set()
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names[getpass.getuser()] = "<user>"
    if behind_sudo := os.environ.get("SUDO_USER"):
        names[behind_sudo] = "<user>"
    private = sorted((name for name in names if name and name not in _COMMON_NAMES), key=len, reverse=True)
    return [
        *((rf"{re.escape(each)}(?![\w-])", "~") for each in sorted(homes, key=len, reverse=True)),
        (r"(?<![\w/])/(?:home|Users)/[^/\s]+", "~"),
        *((rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9])", names[name]) for name in private),
    ]


def _scrub(value: Any, replacements: list[tuple[str, str]]) -> Any:
    if isinstance(value, str):
        for pattern, replacement in replacements:
            value = re.sub(pattern, replacement, value)
    elif isinstance(value, list | tuple):
        return type(value)(_scrub(each, replacements) for each in value)
    elif is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{each.name: _scrub(getattr(value, each.name), replacements) for each in fields(value)})
    return value
