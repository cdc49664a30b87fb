"""Carry a model's files to nodes that share no disk with the gateway."""

import errno
import hashlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtserve.core.errors import ModelError
from trtserve.core.files import is_beside, open_to_read, real_path
from trtserve.core.fingerprints import external_files, fingerprint, model_fingerprints
from trtserve.core.machine import cache_folder
from trtserve.server.repository.load_spec import LoadSpec
from trtserve.server.repository.version import Version

_CHUNK = 32 << 20  # So that no process holds a whole model for the journey.


@dataclass(frozen=True)
class Parcel:
    """One version's files, each as the keys of its chunks in some store. The model's own comes first."""

    digest: str
    files: dict[str, list[Any]]


@dataclass(frozen=True)
class Shipment:
    plan: LoadSpec
    parcels: tuple[Parcel, ...]  # One for each version.


def pack(plan: LoadSpec, put: Callable[[bytes], Any]) -> Shipment:
    return Shipment(plan, tuple(_parcel(version, put) for version in plan.versions))


def unpack(shipment: Shipment, get: Callable[[Any], bytes]) -> LoadSpec:
    """The plan for this node's copies. Its replicas share them, and a later one finds them there."""
    files = [_received(parcel, get) for parcel in shipment.parcels]
    pairs = zip(shipment.plan.versions, files, strict=True)
    return replace(
        shipment.plan,
        versions=tuple(replace(each, file=file, fingerprints=model_fingerprints(file)) for each, file in pairs),
    )


def _parcel(version: Version, put: Callable[[bytes], Any]) -> Parcel:
    model, digest, files = version.file, hashlib.sha256(), dict[str, list[Any]]()
    # The search may name files that are not there. A node says so if one of them is needed.
    for file in (model, *filter(os.path.isfile, external_files(model, fingerprint(model)) or ())):
        name = os.path.relpath(file, model.parent)
        if name.split(os.sep)[0] == os.pardir or not is_beside(real := real_path(file), model):  # noqa: PTH206
            raise ModelError(
                f"{model} keeps weights in {file}, outside its folder: keep the data file itself beside it"
            )
        with open_to_read(real, ModelError) as opened:
            digest.update(repr((name, os.fstat(opened.fileno()).st_size)).encode())
            files[name] = []
            while chunk := opened.read(_CHUNK):
                digest.update(chunk)
                files[name].append(put(chunk))
    version.check_unchanged()
    return Parcel(digest.hexdigest()[:32], files)


def _received(parcel: Parcel, get: Callable[[Any], bytes]) -> Path:
    folder = cache_folder() / "shipped" / parcel.digest
    try:
        if not all((folder / name).is_file() for name in parcel.files):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                _write(parcel, get, Path(scratch, "new"))
                _put_in_place(Path(scratch, "new"), folder, parcel)
    except OSError as error:
        raise ModelError(
            f"cannot keep the model in {folder.parent} ({error.strerror}): make room, or set XDG_CACHE_HOME there"
        ) from None
    return folder / next(iter(parcel.files))


def _write(parcel: Parcel, get: Callable[[Any], bytes], folder: Path) -> None:
    for name, keys in parcel.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            for key in keys:
                file.write(get(key))
            file.flush()
            os.fsync(file.fileno())


def _put_in_place(new: Path, folder: Path, parcel: Parcel) -> None:
    """Never replace a file, which another replica may be loading."""
    try:
        new.rename(folder)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        for name in parcel.files:
            if not (folder / name).is_file():  # A cleaner of caches took it.
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).rename(folder / name)
