"""Hashed byte strings: the members of an engine file, in memory or on disk."""

import hashlib
from collections.abc import Mapping
from typing import Protocol


class Blob(Protocol):
    @property
    def size(self) -> int: ...

    @property
    def sha256(self) -> str: ...

    def read(self) -> memoryview:
        """Return the content. Release the view soon, since it may be a memory-mapped file."""
        ...


Files = Mapping[str, Blob]


class MemoryBlob:
    def __init__(self, content: bytes | memoryview) -> None:
        self._content = memoryview(content).toreadonly()
        self.size = self._content.nbytes
        self.sha256 = hashlib.sha256(self._content).hexdigest()

    def read(self) -> memoryview:
        return self._content
