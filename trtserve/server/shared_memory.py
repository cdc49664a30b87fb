"""System shared memory: the regions that clients register, and tensors' places in them.

A region is read and written through its descriptor. If it were mapped, shrinking it would crash the server.
"""

import os
import stat
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

from trtserve.core.errors import InputError, ServerError
from trtserve.core.option_names import option
from trtserve.core.text import quoted

MAX_REGIONS = 2048
MAX_NAME_BYTES = 255
_FOLDER = Path("/dev/shm")


@dataclass(frozen=True)
class Registration:
    name: str
    key: str
    offset: int
    size: int


class Region:
    """An open region. After it is unregistered, it stays open for the requests that still use it."""

    def __init__(self, registration: Registration) -> None:
        self.registration = registration
        key, end = registration.key, registration.offset + registration.size
        file = key.lstrip("/")
        if sys.platform != "linux":
            raise ServerError("UNIMPLEMENTED", "shared memory needs Linux: send the tensors in the request")
        if file in ("", ".", "..") or "/" in file or "\0" in file:
            raise InputError(
                f"{key!r} is not a shared memory key, expected a name such as '/input' with no other slash"
            )
        try:
            self.descriptor = os.open(_FOLDER / file, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError as error:
            raise InputError(
                f"cannot open the shared memory {key!r} ({error.strerror}): create it first, on the server's machine"
            ) from None
        weakref.finalize(self, os.close, self.descriptor)
        found = os.fstat(self.descriptor)
        if not stat.S_ISREG(found.st_mode):
            raise InputError(f"{key!r} is not shared memory: create it with shm_open")
        if end > found.st_size:
            raise InputError(f"the region ends at byte {end:,} of {key!r}, expected at most its {found.st_size:,}")
        self.identity = found.st_dev, found.st_ino


@dataclass(frozen=True, slots=True)
class Place:
    """A range of bytes that is known to lie within its region."""

    region: Region
    offset: int  # Within the region.
    size: int

    def read(self) -> bytes:
        registration = self.region.registration
        content = os.pread(self.region.descriptor, self.size, registration.offset + self.offset)
        if len(content) < self.size:
            raise InputError(f"the shared memory {registration.key!r} has shrunk: register it again")
        return content

    def write(self, content: bytes | memoryview) -> None:
        """The caller has checked that `content` fits."""
        registration = self.region.registration
        start, rest = registration.offset + self.offset, memoryview(content)
        try:
            while rest:
                written = os.pwrite(self.region.descriptor, rest, start)
                start, rest = start + written, rest[written:]
        except OSError as error:
            raise ServerError(
                "RESOURCE_EXHAUSTED", f"cannot write to {registration.key!r} ({error.strerror}): enlarge {_FOLDER}"
            ) from None


class Regions:
    """The registered regions. One thread at a time may change it, and any may read it."""

    def __init__(self, *, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self.by_name: dict[str, Region] = {}

    def check_allowed(self, asker: str) -> None:
        if not self._is_allowed:
            raise ServerError(
                "UNIMPLEMENTED",
                f"{asker} asks for shared memory, which is off: serve with {option('allow_shared_memory', True)}",
            )

    def register(self, registration: Registration) -> Region:
        name = registration.name
        if not name:
            raise InputError("the region has no name, expected one")
        if name in self.by_name:
            raise ServerError("ALREADY_EXISTS", f"the region {name!r} is already registered: unregister it first")
        if len(self.by_name) >= MAX_REGIONS:
            raise ServerError("RESOURCE_EXHAUSTED", f"{MAX_REGIONS:,} regions are registered: unregister some")
        self.by_name = self.by_name | {name: (region := Region(registration))}
        return region

    def unregister(self, name: str) -> None:
        """An empty name unregisters all."""
        self.by_name = {other: region for other, region in self.by_name.items() if name and other != name}

    def get(self, name: str) -> Region:
        if (region := (regions := self.by_name).get(name)) is None:
            raise ServerError(
                "NOT_FOUND", f"there is no shared memory region {name!r}: registered are {quoted(regions)}"
            )
        return region

    def place(self, tensor: str, name: str, offset: int, size: int) -> Place:
        region = self.get(name)
        if min(offset, size) < 0 or offset + size > region.registration.size:
            raise InputError(
                f"{tensor} takes {size:,} bytes at offset {offset:,} of region {name!r}, "
                f"expected them within its {region.registration.size:,} bytes"
            )
        return Place(region, offset, size)
