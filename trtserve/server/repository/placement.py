"""Where a model runs, and how many of its runs may overlap. Its instance groups count before the server's options."""

from dataclasses import dataclass

from trtserve.core.errors import ModelError
from trtserve.core.machine import usable_cores
from trtserve.protocol.messages import Message, inference
from trtserve.server.options import ServerOptions
from trtserve.server.repository.config import THREADS

MAX_CONTEXTS, MAX_THREADS = 256, 1024
_CONTEXTS_PER_GPU = 2  # One copies while the other computes.
_FEWEST_CPU_CONTEXTS, _MOST_CPU_CONTEXTS = 2, 8


@dataclass(frozen=True, kw_only=True)
class Placement:
    needs_gpu: bool | None  # None where the configuration leaves it open.
    devices: tuple[int, ...]  # Empty for the first.
    gpu_contexts: int
    cpu_contexts: int
    threads: int | None
    ignored: tuple[str, ...]


def place(config: Message, options: ServerOptions) -> Placement:
    kinds, ignored = inference.ModelInstanceGroup, []
    groups = [group for group in config.instance_group if not group.passive]
    if len(groups) < len(config.instance_group):
        ignored.append("passive instance groups")
    if any(group.kind == kinds.KIND_MODEL for group in groups):
        ignored.append("KIND_MODEL")
    needs_gpu = True if any(group.kind == kinds.KIND_GPU for group in groups) else None
    if (others := [group for group in groups if group.kind != kinds.KIND_CPU]) != groups:
        if others:
            groups = others
            ignored.append("the instance groups of KIND_CPU, because a model runs on one backend")
        else:
            needs_gpu = False
    counts: dict[int, int] = {}
    for group in groups:
        if group.count < 0 or min(group.gpus, default=0) < 0:
            raise ModelError("config.pbtxt has an instance group with a negative count or GPU: correct it")
        for device in group.gpus or options.devices or (0,):
            counts[device] = counts.get(device, 0) + (group.count or 1)
    if len(set(counts.values())) > 1:
        ignored.append("the unequal counts of its GPUs, which share the contexts evenly")
    if sum(counts.values()) > MAX_CONTEXTS:
        raise ModelError(f"config.pbtxt asks for {sum(counts.values()):,} instances, expected at most {MAX_CONTEXTS}")
    devices = tuple(counts) if any(group.gpus for group in groups) else options.devices
    threads, gpus = _threads(config) or options.threads, len(devices) or 1
    return Placement(
        needs_gpu=needs_gpu,
        devices=devices,
        gpu_contexts=sum(counts.values()) or max(options.contexts or _CONTEXTS_PER_GPU * gpus, gpus),
        cpu_contexts=sum(group.count or 1 for group in groups)
        or options.contexts
        or _fitting(threads, options.workers),
        threads=threads or (max(1, usable_cores() // options.workers) if options.workers > 1 else None),
        ignored=tuple(ignored),
    )


def _fitting(threads: int | None, workers: int) -> int:
    """Runs side by side use cores better than threads within one run, but each holds its own activations."""
    return max(_FEWEST_CPU_CONTEXTS, min(usable_cores() // workers // (threads or 2), _MOST_CPU_CONTEXTS))


def _threads(config: Message) -> int | None:
    if THREADS not in config.parameters:
        return None
    text = config.parameters[THREADS].string_value.strip()
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) <= MAX_THREADS):
        raise ModelError(f"config.pbtxt has {THREADS} {text!r}, expected a number from 0 to {MAX_THREADS:,}")
    return int(text) or None
