"""Find a system-wide TensorRT that this interpreter cannot import, and explain the fix. It only reads files."""

import re
import shlex
import sys
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from trtserve.core.text import dotted

_OLDEST_PYTHON = (3, 10)
# Where Debian's packages, a container image's pip, RPM and Yocto put the bindings.
_PACKAGE_FOLDERS = (
    "usr/lib/python3*/dist-packages",
    "usr/local/lib/python3*/dist-packages",
    "usr/lib*/python3*/site-packages",
)
_LIBRARY_FOLDERS = ("usr/lib/*-linux-gnu", "usr/lib64")
_AGAIN = "run `trtserve doctor` again"


@dataclass(frozen=True)
class Interpreter:
    python: tuple[int, int]
    prefix: Path
    site_packages: Path

    @classmethod
    def running(cls) -> "Interpreter":
        return cls(sys.version_info[:2], Path(sys.prefix), Path(sysconfig.get_path("platlib")))

    @property
    def is_conda(self) -> bool:
        return (self.prefix / "conda-meta").is_dir()

    @property
    def is_venv(self) -> bool:
        return (self.prefix / "pyvenv.cfg").is_file()


def visible_tensorrt() -> Path | None:
    """Return the folder that `import tensorrt` would load. A folder with no `__init__.py` does not count."""
    try:
        spec = find_spec("tensorrt")
    except ValueError:  # The module is already imported, and has no file.
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def version_of(package: Path) -> str | None:
    try:
        source = (package / "__init__.py").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r"""^__version__ = ["']([\w.]+)["']""", source, re.MULTILINE)
    return found[1] if found else None


def hidden_tensorrt(root: Path = Path("/"), interpreter: Interpreter | None = None) -> str | None:
    """Describe a system TensorRT that cannot be imported, with the fix. Return None if there is no such problem."""
    if visible_tensorrt():
        return None
    interpreter = interpreter or Interpreter.running()
    bindings = _bindings_by_python(root)
    if not bindings:
        return _advise_on_library(root)
    python = interpreter.python if interpreter.python in bindings else max(bindings)
    package = bindings[python]
    name = f"TensorRT {version}" if (version := version_of(package)) else "TensorRT"
    found = f"the system has {name} for Python {dotted(python)} in {package}"
    if python < _OLDEST_PYTHON:
        return (
            f"{found}, but trtserve needs Python {dotted(_OLDEST_PYTHON)} or later. Upgrade to JetPack 6, or run "
            "`trtserve export model.engine --format trtexec -o folder` on another machine and build here with trtexec"
        )
    new_venv = _new_venv(root, python)
    if python != interpreter.python:
        conda = f"Run `conda create -n trtserve python={dotted(python)}`, install trtserve there and {_AGAIN}. Or make"
        return (
            f"{found}, which this Python {dotted(interpreter.python)} cannot load. "
            f"{conda if interpreter.is_conda else 'Make'} {new_venv}"
        )
    # A symlink works in any kind of environment, and exposes none of the system's other packages.
    link = shlex.join(("ln", "-sf", str(package), f"{interpreter.site_packages}/"))
    here = "conda environment" if interpreter.is_conda else "virtual environment" if interpreter.is_venv else "Python"
    return f"{found}, but this {here} does not see it. Link it in:\n  {link}\nOr make {new_venv}"


def _bindings_by_python(root: Path) -> dict[tuple[int, int], Path]:
    found: dict[tuple[int, int], Path] = {}
    for folder in _PACKAGE_FOLDERS:
        # Look for the native module: PyPI's `tensorrt` has none, and only re-exports other packages.
        for module in sorted(root.glob(f"{folder}/tensorrt/tensorrt*.so")):
            python = module.parents[2].name
            if python == "python3":
                python = (root / "usr/bin/python3").resolve().name
            if minor := re.fullmatch(r"python3\.(\d+)", python):
                found.setdefault((3, int(minor[1])), module.parent)
    return found


def _new_venv(root: Path, python: tuple[int, int]) -> str:
    extra = "[jetson]" if (root / "etc/nv_tegra_release").exists() else ""
    return (
        "an environment that sees the system's packages:\n"
        f"  /usr/bin/python{dotted(python)} -m venv --system-site-packages ~/trtserve-env\n"
        f"  ~/trtserve-env/bin/pip install '.{extra}'    # In trtserve's source folder\n"
        "That one also sees the system's old NumPy, protobuf and Pillow, so let pip put newer ones in front of them"
    )


def _advise_on_library(root: Path) -> str | None:
    libraries = {
        tuple(map(int, version.groups())): library
        for folder in _LIBRARY_FOLDERS
        for library in root.glob(f"{folder}/libnvinfer.so.*")
        if (version := re.fullmatch(r"libnvinfer\.so\.(\d+)\.(\d+)\.(\d+)", library.name))
    }
    if not libraries:
        return None
    newest = max(libraries)
    if libraries[newest].parent.name == "lib64":
        install = f"sudo dnf install 'python3-libnvinfer-{dotted(newest)}.*'"
    else:  # Without a version, apt may pick the bindings of a newer TensorRT.
        install = f"sudo apt install python3-libnvinfer=$(dpkg-query -W -f='${{Version}}' libnvinfer{newest[0]})"
    return (
        f"the system has TensorRT {dotted(newest)} in {libraries[newest]}, but not its Python bindings. "
        f"Install them, then {_AGAIN}:\n  {install}"
    )
