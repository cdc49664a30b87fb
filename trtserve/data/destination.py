"""Check an output path before any slow work: it must be writable, and must not overwrite an input."""

from contextlib import suppress
from pathlib import Path

from trtserve.core.errors import InputError
from trtserve.core.files import StrPath, check_writable, real_path
from trtserve.core.fingerprints import external_files, fingerprint
from trtserve.data.samples import data_files, is_sample


def check_destination(output: Path, *read: StrPath | None) -> None:
    """`read` lists the inputs. An ONNX model's external weights count too, as do the samples in a folder."""
    check_writable(output)
    for each in map(Path, filter(None, read)):
        if _is_same(output, each):
            raise InputError(f"{output} is also read by this command, and would be lost: name another file")
        if each.is_dir():
            _check_no_sample(output, each)
        elif output.exists() and any(_is_same(output, file) for file in external_files(each, fingerprint(each)) or ()):
            raise InputError(f"{output} holds the weights of {each}, which would be lost: name another file")


def _check_no_sample(output: Path, data: Path) -> None:
    samples = []
    with suppress(InputError):  # A bad folder is reported later, when it is read.
        samples = data_files(data)
    if output.exists():
        if any(_is_same(output, sample) for sample in samples):
            raise InputError(f"{output} is a sample of {data}, and would be lost: name a file outside that folder")
        return
    folders = {real_path(folder) for folder in {data, *(sample.parent for sample in samples)}}
    for place in (real_path(output), real_path(output.parent) / output.name):
        if is_sample(place) and _is_visible_in(place, folders):
            raise InputError(f"{output} would be read as a sample of {data} from now on: name a file outside it")


def _is_visible_in(file: Path, folders: set[Path]) -> bool:
    within = [file.relative_to(folder).parts for folder in folders.intersection(file.parents)]
    return any(not any(part.startswith(".") for part in parts) for parts in within)


def _is_same(first: Path, second: Path) -> bool:
    """Whether two paths name one file. It need not exist yet, like a cache that the build is going to write."""
    try:
        return first.samefile(second) if first.exists() else real_path(first) == real_path(second)
    except (OSError, ValueError):  # A name from a model may be too long, or hold a NUL.
        return False
