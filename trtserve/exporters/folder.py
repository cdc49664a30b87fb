"""Write several files so that they appear together or not at all, and replace nothing."""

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
    """Before any slow work."""
    target = real_path(folder)
    _remove_abandoned(target)
    if not target.parent.is_dir() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
        raise InputError(f"cannot write {folder}: name a new or empty folder, inside one that exists")


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a scratch folder, whose entries then move into `folder`.

    A `folder` that exists is not replaced: it may be a mount point, or someone's working folder.
    """
    target = real_path(folder)
    exists = target.exists()
    try:
        with unwinding_on_termination(), _scratch(target if exists else target.parent) as partial:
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
def _scratch(parent: Path) -> Iterator[Path]:
    """No folder vanishes with a process that is killed, so a lock tells the next export which ones to remove."""
    _remove_abandoned(parent)
    holder = parent / PARTIAL.format(secrets.token_hex(6))
    try:
        holder.mkdir(0o700)
        with (holder / f"{_LOCK}.new").open("xb") as lock:
            if _try_to_lock(lock):
                Path(lock.name).rename(holder / _LOCK)  # Only now, or another export could find it free.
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


def header(info: EngineInfo) -> str:
    """What the command printed, as the comments that open a configuration: the file outlives the terminal."""
    lines = [f"Exported by trtserve from {info.source_name}."]
    lines += [*(f"WARNING: {each}." for each in info.warnings), *(f"Note: {each}." for each in info.notes)]
    return "".join(map(comment, lines))


def comment(text: str) -> str:
    lines = textwrap.wrap(printable(text), 116, subsequent_indent="  ", break_on_hyphens=False)
    return "".join(f"# {line}\n" for line in lines)


def one_line(names: Iterable[str]) -> list[str]:
    """A line break in a class's name would shift every label behind it."""
    return [" ".join(name.splitlines()) for name in names]


def write_text(path: Path, text: str) -> None:
    path.write_bytes(text.encode(errors="replace"))
