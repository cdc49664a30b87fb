"""Check that the files which stand for one model agree, so that an outdated engine never answers for a newer model."""

import hashlib
import subprocess
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from trtserve.core.errors import EngineError, ModelError
from trtserve.core.files import open_to_read
from trtserve.core.fingerprints import Fingerprints, external_files, fingerprint, model_fingerprints
from trtserve.core.subprocesses import python_command
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile
from trtserve.server.repository import build_worker

_CHUNK = 1 << 20


def check_siblings(file: Path, siblings: Iterable[Path], choice: str) -> None:
    """`file` is the engine or plan to serve. `choice` says how the user can pick one of them."""
    for sibling in siblings:
        try:
            problem = _disagreement(read_any(file), file, sibling)
        except (EngineError, ModelError) as error:
            problem = f"they cannot be compared ({error})"
        if problem is not None:
            raise ModelError(f"{file} and {sibling} stand for the same model, but {problem}. Remove one, or {choice}")


def _disagreement(engine: EngineFile, file: Path, sibling: Path) -> str | None:
    if sibling.suffix.lower() != ".onnx":
        ours = {blob.sha256 for blob in engine.payload.values()}
        is_export = all(blob.sha256 in ours for blob in read_any(sibling).payload.values())
        return None if is_export else "the plan is not an export of the engine"
    if not engine.info.source_sha256:
        return "a bare plan does not record what it was built from"
    if engine.info.source_sha256 != _source_sha256(sibling, model_fingerprints(sibling)):
        return f"{file.name} was built from another model: build it again"
    return None


@lru_cache(1024)
def _source_sha256(model: Path, as_of: Fingerprints) -> str:
    """As an engine records it. Only the graph tooling can tell which external bytes count, so it gets a process."""
    digest = hashlib.sha256()
    with open_to_read(model, ModelError) as file:
        if external_files(model, fingerprint(model)) == ():
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
            return digest.hexdigest()
    command = [*python_command(build_worker.__name__, "print_source_sha256"), str(model)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise ModelError(done.stderr.strip().rpartition("\n")[2] or f"reading it ended with status {done.returncode}")
    return done.stdout.split()[-1]
