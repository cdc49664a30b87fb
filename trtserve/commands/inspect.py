"""`inspect`: read an engine file on a machine that may be unable to run it."""

from dataclasses import replace
from pathlib import Path

from trtserve.commands.keywords import is_address, path_if_any
from trtserve.core.errors import InputError, TrtserveError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile


def inspect(path: StrPath) -> EngineInfo:
    """Describe an engine file and check it for corruption, as `trtserve inspect` does. It needs no GPU.

    Example:
        info = trtserve.inspect("model.engine")
        print(info.backend, info.precision, info.inputs)
    """
    if path_if_any(path) is None:
        raise InputError(f"inspect reads a file, not a {type(path).__name__}: an Engine has the attribute `info`")
    return read_engine_file(path, verify=True).info


def read_engine_file(name: StrPath, *, verify: bool) -> EngineFile:
    """Read an engine's description. `verify` also checks the hash of every member."""
    if is_address(name):
        raise InputError(f"inspect reads a file, and {name} is a server's model: give the file that it serves")
    file = read_any(Path(name))
    if file.info.bare_plan and not file.info.outputs:
        from trtserve.runtime.loaded import LoadedEngine, load_options

        try:  # Only TensorRT can read a bare plan's inputs and outputs.
            file = LoadedEngine(file, load_options(), str(Path(name))).file
        except TrtserveError as error:
            warning = f"only the header is shown, because the rest is known only once the plan loads: {error}"
            file = replace(file, info=replace(file.info, warnings=(warning,)))
    if verify:
        file.verify()
    return file
