"""Engines built from ONNX files, kept by the content of all that went into them."""

import hashlib
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import is_beside, open_to_read, real_path
from trtserve.core.fingerprints import external_files, fingerprint
from trtserve.core.machine import cache_folder

MAX_CACHE_BYTES = 8 << 30
_LITTER_SECONDS = 86400
_CHUNK = 1 << 20


@contextmanager
def reserved(model: Path, plugins: Sequence[Path], circumstances: object) -> Iterator[Path | None]:
    """Where this model's engine is or belongs, or None if it cannot be kept. Other processes wait meanwhile."""
    with ExitStack() as stack:
        kept = None
        with suppress(OSError, InputError, ModelError, ValueError):  # The build explains a faulty model.
            if (key := _key(model, plugins, circumstances)) is not None:
                folder = cache_folder() / "built"
                folder.mkdir(0o700, parents=True, exist_ok=True)
                lock = stack.enter_context((folder / f"{key}.lock").open("w"))
                if sys.platform != "win32":
                    import fcntl

                    fcntl.flock(lock, fcntl.LOCK_EX)
                kept = folder / f"{key}.engine"
        yield kept
        if kept is not None:
            with suppress(OSError):
                os.utime(kept)
                _prune(kept)


def _key(model: Path, plugins: Sequence[Path], circumstances: object) -> str | None:
    weights = external_files(model, fingerprint(model))
    if weights is None or not all(is_beside(real_path(each), model) for each in weights):
        return None
    digest = hashlib.sha256(repr((_own_code(), model.name, circumstances)).encode())
    for path in (model, *weights, *plugins):
        with open_to_read(path, ModelError) as file:
            digest.update(b"%d:" % os.fstat(file.fileno()).st_size)
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
    return digest.hexdigest()[:32]


@cache
def _own_code() -> str:
    """An install from git may have the same version as another, and build another engine."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _prune(newest: Path) -> None:
    """Drop what was used longest ago, and what a killed build has left."""
    files = sorted(((file.stat(), file) for file in newest.parent.iterdir()), key=lambda each: -each[0].st_mtime)
    size = 0
    for found, file in files:
        if file.suffix == ".engine":
            size += found.st_size
            if size > MAX_CACHE_BYTES and file != newest:
                file.unlink()
        elif time.time() - found.st_mtime > _LITTER_SECONDS:
            file.unlink()
