"""Read users' files with plain errors, and write them atomically."""

import os
import secrets
import signal
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.sizes import format_size

StrPath = str | os.PathLike[str]
PARTIAL = ".trtserve-{}.partial"
_MAX_LINKS = 40  # Linux's limit on nested symbolic links.
_ACL = "system.posix_acl_access"
_TERMINATING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def open_to_read(path: Path, error: type[TrtserveError]) -> BinaryIO:
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise error(f"{path} is {'a folder' if stat.S_ISDIR(mode) else 'not a regular file'}: name a file")
        return path.open("rb")
    except FileNotFoundError:
        raise error(f"{path} does not exist: check the path") from None
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror}") from None


def read_limited(path: Path, limit: int, error: type[TrtserveError]) -> bytes:
    """Read a whole file, or raise `error` if it has more than `limit` bytes."""
    with open_to_read(path, error) as file:
        if len(content := file.read(limit + 1)) > limit:
            raise error(f"{path} is over the limit of {format_size(limit)}: check that it is the right file")
    return content


def real_path(path: Path) -> Path:
    """Like `os.path.realpath`, but keep links such as /proc/PID/root, which point into another mount namespace."""
    if sys.platform != "linux":
        return Path(os.path.realpath(path))
    resolved, rest, links = Path("/"), list(path.absolute().parts), 0
    while rest:
        part = rest.pop(0)
        step = resolved.parent if part == ".." else resolved / part
        if (target := _link_target(step)) is None:
            resolved = step
        elif (links := links + 1) > _MAX_LINKS:
            raise InputError(f"{path} leads through too many symbolic links: check them for a loop")
        else:
            rest[:0] = target.parts
    return resolved


def _link_target(path: Path) -> Path | None:
    try:
        target = path.readlink()
    except OSError:
        return None
    with suppress(OSError):
        if target.is_absolute() and path.lstat().st_dev == Path("/proc/self").lstat().st_dev and path.is_dir():
            return None
    return target


def is_beside(resolved: Path, model: Path) -> bool:
    """Whether a file is in the model's folder, or in that of the model's link target, as in Hugging Face's cache."""
    return any(resolved.is_relative_to(folder) for folder in (real_path(model.parent), real_path(model).parent))


def check_writable(path: Path) -> None:
    """Raise the path errors of `atomic_write` early, before slow work."""
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it first")
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'a device'}; name a file")


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file atomically. An existing file survives a failure, and its permissions carry over."""
    check_writable(path)
    target = real_path(path)  # Write through a symbolic link instead of replacing it.
    partial = target.with_name(PARTIAL.format(secrets.token_hex(6)))
    with unwinding_on_termination():
        try:
            old = target.stat() if target.exists() else None
            mode = 0o666 if old is None else 0o600
            unnamed = _open_unnamed(target.parent, mode)
            with unnamed or open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                if old is not None:
                    _copy_permissions(target, old, file.fileno())
                yield file
                file.flush()
                os.fsync(file.fileno())
                if unnamed:  # os.link follows the /proc link only when given a src_dir_fd.
                    os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
            partial.replace(target)
        except OSError as cause:
            raise InputError(f"cannot write {path}: {cause.strerror or cause}") from None
        finally:
            with suppress(OSError):
                partial.unlink()


def _open_unnamed(folder: Path, mode: int) -> BinaryIO | None:
    """Open an O_TMPFILE, which vanishes with the process even on SIGKILL. Return None if that is unsupported."""
    if sys.platform == "linux" and Path("/proc/self/fd").is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


def _copy_permissions(source: Path, old: os.stat_result, descriptor: int) -> None:
    """Copy the owner, mode and ACL as far as this user may, without ever widening access."""
    if sys.platform == "win32":
        return
    with suppress(OSError):
        os.fchown(descriptor, -1, old.st_gid)
    mode, has_group = old.st_mode & 0o777, os.fstat(descriptor).st_gid == old.st_gid
    if not has_group:  # Give the new group no more access than "others" had.
        mode &= 0o707 | (mode & 0o007) << 3
    if sys.platform == "linux":  # With an ACL, the group bits are a mask over all entries.
        with suppress(OSError):
            os.removexattr(descriptor, _ACL)  # It may be inherited from the folder.
        with suppress(OSError):
            if has_group:
                os.setxattr(descriptor, _ACL, os.getxattr(source, _ACL))
    with suppress(OSError):  # FAT has no modes.
        os.fchmod(descriptor, mode)
    with suppress(OSError):
        os.fchown(descriptor, old.st_uid, -1)


@contextmanager
def unwinding_on_termination() -> Iterator[None]:
    """On SIGTERM or SIGHUP, run the enclosed `finally` blocks first, and then let the signal end the process."""
    is_main = threading.current_thread() is threading.main_thread()  # No other thread may set a handler.
    taken = [number for number in _TERMINATING if is_main and signal.getsignal(number) == signal.SIG_DFL]
    received = []

    def unwind(number: int, frame: object) -> NoReturn:
        for each in taken:
            signal.signal(each, signal.SIG_IGN)
        received.append(number)
        raise SystemExit(128 + number)

    try:
        for number in taken:
            signal.signal(number, unwind)
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
