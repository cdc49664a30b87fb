"""Load, reload and unload as the files change. It polls, which also works on network and container mounts."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.fingerprints import Fingerprints, fingerprint, model_fingerprints
from trtserve.server.control.model_manager import ModelManager
from trtserve.server.repository.layout import ModelSources, Source, find_models

log = logging.getLogger("trtserve")
POLL_SECONDS = 1.0
_MAX_FILES = 10_000  # Of one model.


class Watcher:
    """It acts on a change once two polls in a row agree, and no process has one of the files open to write."""

    def __init__(self, paths: ModelSources, manager: ModelManager) -> None:
        """Make it before the first load, so that it also notices what changes during that."""
        self._paths, self._manager = paths, manager
        self._folders = [path for path in paths if isinstance(path, Path) and path.is_dir()]
        self._sources: dict[str, Source] = {}  # Also of a model that seems to be gone.
        self._held_up_by: dict[str, Path] = {}
        self._last_seen = self._look()
        self._handled = dict(self._last_seen)
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="trtserve-watch", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def poll(self) -> None:
        before, seen = self._last_seen, self._look()
        self._last_seen = seen
        for name in sorted({*seen, *self._handled}):
            files = seen.get(name)
            if files == self._handled.get(name) or files != before.get(name):
                continue
            if self._is_being_written(name, files):
                continue
            if files is None:
                del self._handled[name], self._sources[name]
            else:
                self._handled[name] = files
            with suppress(TrtserveError):  # It is in the log and the index. The next change is the next try.
                self._manager.follow(name, is_there=files is not None)

    def _is_being_written(self, name: str, files: Fingerprints | None) -> bool:
        if files is None:  # Its next version may be arriving under a temporary name.
            files = _fingerprints(self._sources[name])
        earlier = self._held_up_by.pop(name, None)
        if (busy := next((file for file, _ in files if _is_open_to_write(file)), None)) is None:
            return False
        self._held_up_by[name] = busy
        if busy != earlier:  # An editor's swap file can stay open for hours.
            log.info("%r has changed, but --watch waits while %s is open to write", name, busy, extra={"model": name})
        return True

    def _run(self) -> None:
        complaint = None
        while not self._stopped.wait(POLL_SECONDS):
            try:
                self.poll()
                complaint = None
            except (TrtserveError, OSError) as error:  # A folder that cannot be read is no reason to unload.
                if str(error) != complaint:
                    log.warning("--watch cannot see the models: %s", complaint := str(error))

    def _look(self) -> dict[str, Fingerprints]:
        if gone := [folder for folder in self._folders if not folder.is_dir()]:
            raise InputError(f"{gone[0]} is gone")
        sources = find_models(self._paths).sources
        self._sources |= sources
        return {name: _fingerprints(source) for name, source in sources.items() if source.engine is None}


def _fingerprints(source: Source) -> Fingerprints:
    siblings = tuple(each for sibling in source.siblings for each in model_fingerprints(sibling))
    if not source.has_versions:
        return model_fingerprints(source.path) + siblings
    return tuple(sorted((file, fingerprint(file)) for file in islice(_files(source.path), _MAX_FILES))) + siblings


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder, followlinks=True):
        yield from (Path(parent, name) for name in names)


def _is_open_to_write(file: Path) -> bool:
    """A stalled copy may already have its full size. Linux refuses a lease on such a file; elsewhere we cannot tell."""
    if sys.platform != "linux" or not file.is_file():
        return False
    import fcntl

    try:
        with file.open("rb") as opened:
            fcntl.fcntl(opened, fcntl.F_SETSIG, signal.SIGURG)  # A writer's arrival would otherwise end the process.
            fcntl.fcntl(opened, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
