"""End the process without Python's teardown, and still remove the temporary folders that live objects hold."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import NoReturn

_folders: set[Path] = set()


def temporary_folder(owner: object, prefix: str) -> Path:
    """Create a folder that is removed when `owner` is freed or the process exits."""
    _folders.add(folder := Path(tempfile.mkdtemp(prefix=prefix)))
    weakref.finalize(owner, _remove, folder)
    return folder


def exit_now(status: int) -> NoReturn:
    """As `os._exit`. No other finalizer runs, since freeing what a lost GPU or a stuck run holds may hang."""
    for folder in _folders.copy():
        _remove(folder)
    os._exit(status)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    _folders.discard(folder)
