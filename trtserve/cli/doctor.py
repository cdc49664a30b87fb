from typing import Any

from trtserve.cli.options import Json

_LIBRARIES = ("onnxruntime", "onnx", "onnx-ir", "numpy", "grpcio", "protobuf", "pillow")


def doctor(json: Json = False) -> None:
    """Show the backends, devices and libraries of this machine."""
    from trtserve.report import terminal

    found = _examine()
    if json:
        terminal.show_json(found)
        return
    libraries = ", ".join(f"{name} {version or 'missing'}" for name, version in found["libraries"].items())
    machine = [
        ("trtserve", f"{found['trtserve']} on Python {found['python']}, {found['platform']}"),
        ("GPUs", ", ".join(found["gpus"]) or "none"),
        ("JetPack", found["jetpack"] or "not a Jetson"),
        ("DLA cores", str(found["dla_cores"])),
        ("TensorRT", found["tensorrt"] or "not installed"),
        ("TensorRT-RTX", found["tensorrt_rtx"] or "not installed"),
        ("Libraries", libraries),
    ]
    backends = [(each["name"], "yes" if each["usable"] else "no", each["detail"]) for each in found["backends"]]
    terminal.show(terminal.facts(machine), "", terminal.table(("Backend", "Usable", "Detail"), backends))
    if missing := [name for name, version in found["libraries"].items() if version is None]:
        terminal.show("", terminal.text(f"To get what is missing, run: pip install {' '.join(missing)}"))


def _examine() -> dict[str, Any]:
    import platform
    from dataclasses import asdict

    from trtserve.backends import nvidia
    from trtserve.backends.selection import availability
    from trtserve.core.config import BACKENDS
    from trtserve.core.machine import package_version
    from trtserve.core.version import VERSION

    return {
        "trtserve": VERSION,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "backends": [{"name": name, **asdict(availability(name))} for name in BACKENDS if name != "auto"],
        "gpus": nvidia.find_gpus().names,
        "jetpack": nvidia.jetpack(),
        "dla_cores": nvidia.dla_cores(),
        "tensorrt": nvidia.installed_version("tensorrt"),
        "tensorrt_rtx": nvidia.installed_version("tensorrt-rtx"),
        "libraries": {name: package_version(name, f"{name}-gpu") for name in _LIBRARIES},
    }
