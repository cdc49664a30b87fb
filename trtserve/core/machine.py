"""Properties of this machine that defaults depend on."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from importlib import metadata
from pathlib import Path

TEGRA_RELEASE = Path("/etc/nv_tegra_release")
_CPU_INFO, _MEMORY_INFO = Path("/proc/cpuinfo"), Path("/proc/meminfo")
_CGROUP_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")

# An entry for each thread of a server that is running a model or preprocessing on the CPU. A list needs no lock.
busy_threads: list[None] = []


def is_jetson() -> bool:
    return TEGRA_RELEASE.exists() or Path("/dev/nvmap").exists()  # A container may have only the device.


def cache_folder() -> Path:
    """Return trtserve's cache folder. It may not exist, and is always safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(os.path.expanduser("~")) / ".cache") / "trtserve"  # noqa: PTH111


def processor() -> str:
    """Describe the CPU, to tell whether two measurements come from the same kind of machine."""
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", _CPU_INFO.read_text(errors="replace"), re.MULTILINE):
            return f"{found[1]}, {usable_cores()} cores"
    return f"{platform.machine()}, {usable_cores()} cores"


def now() -> str:
    """Return the date of a measurement, in ISO 8601 with the local offset."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def usable_cores() -> int:
    """Return the number of cores that this process may use, given its affinity and its cgroup quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = _CGROUP_CPU_QUOTA.read_text().split()
        return max(1, min(cores, math.ceil(int(quota) / int(period))))
    except (OSError, ValueError):  # No cgroup, or the quota reads "max".
        return cores


def usable_memory() -> int | None:
    """Return the bytes of memory that this process may use, given its cgroup's limit. None where that is unknown."""
    if not hasattr(os, "sysconf"):
        return None
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _memory_limit_files():
        with suppress(OSError, ValueError):  # No cgroup, or the limit reads "max".
            limits.append(int(file.read_text()))
    return min(limits)


def available_memory() -> int:
    """Return the machine's bytes that are free, or in caches that Linux can drop. 0 where that is unknown."""
    with suppress(OSError):
        if found := re.search(r"MemAvailable: +(\d+) kB", _MEMORY_INFO.read_text()):
            return 1024 * int(found[1])
    return 0


def _memory_limit_files() -> Iterator[Path]:
    """Those of the process's cgroup and of all above it, in both versions. A container may show only its own."""
    groups = {"": "/", "memory": "/"}  # By controller. Version 2 names none.
    with suppress(OSError, ValueError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups |= dict.fromkeys(controllers.split(","), path)
    for controller, files in (("", ("memory.max", "memory.high")), ("memory", ("memory.limit_in_bytes",))):
        group = Path(groups[controller].lstrip("/"))
        yield from (_CGROUPS / controller / folder / file for folder in (group, *group.parents) for file in files)


def package_version(*names: str) -> str | None:
    """Return the version of the first of these packages that is installed."""
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None
