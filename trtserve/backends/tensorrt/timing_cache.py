"""Load and save the timing cache. Timing kernels takes most of a TensorRT build."""

import re
from pathlib import Path
from typing import Any

from trtserve.backends.cuda.interface import Gpu
from trtserve.backends.tensorrt.release import TensorRtRelease
from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.files import StrPath, atomic_write, open_to_read
from trtserve.core.machine import cache_folder
from trtserve.core.progress import BuildLog


class TimingCache:
    """The default cache file is replaced if TensorRT rejects it. A file that the user named is an error instead."""

    def __init__(
        self, release: TensorRtRelease, gpu: Gpu, config: Any, wanted: StrPath | bool, build_log: BuildLog
    ) -> None:
        name = re.sub(r"[^\w.]+", "-", f"{release.trt.__version__}-{gpu.name}")
        self._is_default = isinstance(wanted, bool)
        self._path = cache_folder() / "timing" / f"{name}.cache" if isinstance(wanted, bool) else Path(wanted)
        self._config, self._build_log = config, build_log
        content = self._read()
        if content and self._attach(content):
            build_log.note("kernel timings were reused from the timing cache")
        elif content and not self._is_default:
            raise InputError(f"{self._path} is not a timing cache of {release} on {gpu.name}: name another file")
        else:
            self._attach(b"")

    def save(self) -> None:
        try:
            if self._is_default:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(self._path) as file:
                file.write(memoryview(self._cache.serialize()))
        except (OSError, TrtserveError) as error:
            self._build_log.warn(f"the timing cache was not saved, so the next build will be as slow ({error})")

    def _read(self) -> bytes:
        try:
            with open_to_read(self._path, InputError) as file:
                return file.read()
        except InputError:
            if not self._is_default and self._path.exists():
                raise
            return b""

    def _attach(self, content: bytes) -> bool:
        self._cache = self._config.create_timing_cache(content)
        return self._cache is not None and bool(self._config.set_timing_cache(self._cache, False))
