"""Import ONNX Runtime safely.

Its aarch64 wheels abort on some Jetsons, which no `except` can catch. So a child process tries the import first.
"""

import hashlib
import importlib.util
import os
import platform
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from trtserve.core import machine
from trtserve.core.errors import UnavailableError
from trtserve.core.subprocesses import python_command

# The ONNX model `int32 y = MatMulInteger(uint8 x, int8 w)`, serialized, because a server imports no graph tooling.
INTEGER_PRODUCT = bytes.fromhex(
    "08073a3e0a180a01780a0177120179220d4d61744d756c496e74656765721201705a090a017812040a0208025a090a017712"
    "040a02080362090a017912040a02080642040a00100d"
)
_trial_lock = threading.Lock()
_CORES = Path("/sys/devices/system/cpu")
_ELSEWHERE = (
    "TensorRT needs it only to calibrate and to validate, so you can also do that on another machine, "
    "and then run `trtserve build that.engine -o new.engine` here"
)


def load_onnxruntime() -> Any:
    if problem := onnxruntime_problem():
        raise UnavailableError(problem)
    import onnxruntime

    return onnxruntime


def start_trial() -> None:
    """Try the import in the background, so that the trial does not delay a server whose cache folder is empty."""
    threading.Thread(target=onnxruntime_problem, name="trtserve-onnxruntime-trial", daemon=True).start()


def onnxruntime_problem() -> str | None:
    """Return why ONNX Runtime cannot be used, with the remedy, or None if it works."""
    with _trial_lock:
        return _trial()


@cache
def _trial() -> str | None:
    if sys.modules.get("onnxruntime") is not None:
        return None
    if (spec := importlib.util.find_spec("onnxruntime")) is None or spec.origin is None:
        return "ONNX Runtime is not installed: run `pip install onnxruntime`"
    record = _success_marker(Path(spec.origin))
    if not record.exists():
        command = python_command(__name__, "_start")
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # The trial has no use for NumPy's thread pool.
        trial = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env)
        if trial.returncode < 0:
            cause = signal.Signals(-trial.returncode).name
            return f"ONNX Runtime crashes as it starts ({cause}). {_remedy_for_crash()}"
        if trial.returncode:
            reason = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return f"ONNX Runtime does not start ({reason}): run `pip install --force-reinstall onnxruntime`"
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return None


def _start() -> None:
    """Run in the child process. Some releases crash at import, and others only when the first session opens."""
    import onnxruntime

    onnxruntime.InferenceSession(INTEGER_PRODUCT, providers=["CPUExecutionProvider"])
    os._exit(0)  # The parent need not wait for the interpreter's teardown.


def _success_marker(module: Path) -> Path:
    """Return the file that records a successful trial (0.2 s) for this install and this set of online cores."""
    status = module.stat()
    key = str((module, status.st_mtime_ns, status.st_size, sys.version, platform.release(), _cores("online")))
    return machine.cache_folder() / "onnxruntime" / hashlib.sha256(key.encode()).hexdigest()[:16]


def _cores(state: str) -> str:
    try:
        return (_CORES / state).read_text().strip()
    except OSError:
        return ""


def _remedy_for_crash() -> str:
    """See microsoft/onnxruntime#24092, #24221 and #25103."""
    offline = _cores("online") != _cores("present")
    cause = (
        f"Only cores {_cores('online')} of {_cores('present')} are online, which its Arm builds are known to crash on"
        if offline
        else "Its Arm builds are known to crash where cores are offline, as in a Jetson's lower power modes"
    )
    return (
        f"{cause}: pick a power mode that uses every core, such as MAXN, with `sudo nvpmodel -m N`, and reboot. "
        f"Failing that, try `pip install --upgrade onnxruntime`. {_ELSEWHERE}"
    )
