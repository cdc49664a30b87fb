"""The machine's CPU, memory and GPU metrics, under Triton's names. A metric that cannot be read is left out."""

import importlib
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from trtserve.server.metrics.prometheus import Sample

_PROC = Path("/proc")


class Gauges:
    def __init__(self) -> None:
        self._ticks = 0, 0  # The busy and the total CPU ticks at the last scrape.
        self._utilization = 0.0

    def samples(self) -> Iterator[Sample]:
        with suppress(OSError, ValueError, KeyError):
            yield from self._processors()
        if (nvml := _nvml()) is not None:
            with suppress(nvml.NVMLError):
                for index in range(nvml.nvmlDeviceGetCount()):
                    yield from _gpu(nvml, nvml.nvmlDeviceGetHandleByIndex(index))

    def _processors(self) -> Iterator[Sample]:
        with (_PROC / "stat").open() as file:
            user, nice, system, idle, waiting, *others = map(int, file.readline().split()[1:9])
        busy = user + nice + system + sum(others)
        if (passed := busy + idle + waiting - self._ticks[1]) > 0:
            self._utilization, self._ticks = min(1, (busy - self._ticks[0]) / passed), (busy, busy + idle + waiting)
        yield (
            ("nv_cpu_utilization", "gauge", "CPU utilization since the last scrape, from 0 to 1"),
            "",
            {},
            self._utilization,
        )
        memory = {
            name: 1024 * int(size) for name, size in re.findall(r"(\w+): +(\d+) kB", (_PROC / "meminfo").read_text())
        }
        total = memory["MemTotal"]
        yield ("nv_cpu_memory_total_bytes", "gauge", "The machine's memory"), "", {}, total
        yield ("nv_cpu_memory_used_bytes", "gauge", "Memory in use"), "", {}, total - memory["MemAvailable"]


@cache
def _nvml() -> Any:
    """The initialized NVML module, or None. The extras `tensorrt` and `rtx` install it, as nvidia-ml-py."""
    with suppress(ImportError):
        nvml = importlib.import_module("pynvml")
        with suppress(nvml.NVMLError):
            nvml.nvmlInit()
            return nvml
    return None


def _gpu(nvml: Any, device: Any) -> Iterator[Sample]:
    labels = {"gpu_uuid": str(nvml.nvmlDeviceGetUUID(device))}
    for name, kind, text, query, field, unit in (
        ("nv_gpu_utilization", "gauge", "GPU utilization, 0 to 1", nvml.nvmlDeviceGetUtilizationRates, "gpu", 100),
        ("nv_gpu_memory_total_bytes", "gauge", "The GPU's memory", nvml.nvmlDeviceGetMemoryInfo, "total", 1),
        ("nv_gpu_memory_used_bytes", "gauge", "Memory in use", nvml.nvmlDeviceGetMemoryInfo, "used", 1),
        ("nv_gpu_power_usage", "gauge", "In watts", nvml.nvmlDeviceGetPowerUsage, "", 1000),
        ("nv_gpu_power_limit", "gauge", "In watts", nvml.nvmlDeviceGetPowerManagementLimit, "", 1000),
        ("nv_energy_consumption", "counter", "In joules", nvml.nvmlDeviceGetTotalEnergyConsumption, "", 1000),
    ):
        with suppress(nvml.NVMLError):
            answer = query(device)
            yield (name, kind, text), "", labels, (getattr(answer, field) if field else answer) / unit
