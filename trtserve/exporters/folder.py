"""Write an export's folder atomically, without replacing any file, and the text files in it."""

import os
import secrets
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from trtserve.core.errors import InputError
from trtserve.core.files import PARTIAL, real_path, unwinding_on_termination
from trtserve.core.info import EngineInfo
from trtserve.core.text import printable

_LOCK = "lock"


def check_empty(folder: Path) -> None:
    """Refuse a folder that is neither new nor empty. Call it before any slow work."""
    target = real_path(folder)
    _remove_abandoned(target)
    if not target.parent.is_dir() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise InputError(f"cannot write {folder}: name a new or empty folder, inside one that exists")


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and move its entries into `folder` if the block succeeds.

    An existing `folder` is kept, because it may be a mount point or a process's working directory.
    """
    target = real_path(folder)
    exists = target.exists()
    try:
        with unwinding_on_termination(), _temporary_folder(target if exists else target.parent) as partial:
            yield partial
            if exists:
                _move_entries(partial, folder)
            else:
                partial.rename(target)
    except OSError as cause:
        raise InputError(f"cannot write {folder}: {cause.strerror or cause}") from None


def _move_entries(partial: Path, folder: Path) -> None:
    moved = []
    try:
        for entry in sorted(partial.iterdir()):
            if os.path.lexists(folder / entry.name):
                raise InputError(f"{folder / entry.name} appeared during the export: move it, or name another folder")
            moved.append(entry.rename(folder / entry.name))
    except BaseException:
        for entry in moved:
            entry.rename(partial / entry.name)
        raise


@contextmanager
def _temporary_folder(parent: Path) -> Iterator[Path]:
    """Yield a locked folder. If this process is killed, the next export finds it unlocked and removes it."""
    _remove_abandoned(parent)
    holder = parent / PARTIAL.format(secrets.token_hex(6))
    try:
        holder.mkdir(0o700)
        with (holder / f"{_LOCK}.new").open("xb") as lock:
            if _try_to_lock(lock):
                Path(lock.name).rename(holder / _LOCK)  # After locking, so that no export finds it unlocked.
            (holder / "content").mkdir()
            yield holder / "content"
    finally:
        shutil.rmtree(holder, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    for holder in parent.glob(PARTIAL.format("*")):
        with suppress(OSError):
            with (holder / _LOCK).open("r+b") as lock:
                is_abandoned = _try_to_lock(lock)
            if is_abandoned:
                shutil.rmtree(holder)


def _try_to_lock(file: BinaryIO) -> bool:
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
    return False


def comment_header(info: EngineInfo) -> str:
    """Return the export's warnings and notes as comment lines, for the top of a configuration file."""
    lines = [f"Exported by trtserve from {info.source_name}."]
    lines += [*(f"WARNING: {each}." for each in info.warnings), *(f"Note: {each}." for each in info.notes)]
    return "".join(map(_comment, lines))


def _comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), 116, subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def single_line_labels(names: Iterable[str]) -> list[str]:
    """Remove line breaks from class names, since one would shift every later label."""
    return [" ".join(name.splitlines()) for name in names]


def write_text(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))
