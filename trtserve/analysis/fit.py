"""Check whether a model fits a device's memory, and whether the device's TensorRT has its operators."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtserve.analysis.results import MemoryRequirement
from trtserve.analysis.targets import Target
from trtserve.analysis.tensorrt_operators import FIRST_RELEASE, PLUGIN_SUFFIX
from trtserve.core.option_names import option
from trtserve.core.schemes import FP16, INT4, INT8, SCHEMES, Scheme
from trtserve.core.text import dotted, quoted
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.walk import nested_nodes

_MAX_BATCH = 2**31 - 1
_STRONG_TYPING = (10,)  # The first TensorRT that trtserve builds strongly typed for a GPU.
_LINEAR_TRIES, _MAX_TRIES = 5, 80


@dataclass(frozen=True)
class MemoryBudget:
    """The available memory. `ram` and `flash` override the target's sizes."""

    target: Target | None = None
    ram: int | None = None
    flash: int | None = None

    @property
    def is_microcontroller(self) -> bool:
        """On a microcontroller, outputs may overwrite inputs, and the weights stay in flash."""
        return self.target.is_microcontroller if self.target else (self.ram, self.flash) != (None, None)

    def needs(self, weight_bytes: int, activation_bytes: int, input_output_bytes: int) -> tuple[MemoryRequirement, ...]:
        target, parts = self.target, {"activations": activation_bytes, "inputs and outputs": input_output_bytes}
        ram = target.ram if self.ram is None and target else self.ram
        flash = target.flash if self.flash is None and target else self.flash
        if not self.is_microcontroller:
            parts = {"weights": weight_bytes} | parts
        if target and target.reserved_bytes:
            parts["system and runtime (an estimate)" if target.reserved is None else "reserved"] = target.reserved_bytes
        needs = [] if ram is None else [MemoryRequirement("RAM", parts, ram)]
        return (*needs, *([] if flash is None else [MemoryRequirement("flash", {"weights": weight_bytes}, flash)]))


def largest_batch(batch: int, margin: int, margin_at: Callable[[int], int | None]) -> int:
    """Find the largest batch that fits. `margin_at` returns the free bytes at a batch, or None if it cannot run."""
    best, known = batch if margin >= 0 else 0, (batch, margin)
    trial, too_large = 2 * batch, _MAX_BATCH + 1 if margin >= 0 else batch
    for tries in range(_MAX_TRIES):
        if (found := margin_at(trial)) is None:
            break
        best, too_large = (max(best, trial), too_large) if found >= 0 else (best, min(too_large, trial))
        slope = (known[1] - found) / (trial - known[0])
        known, trial = (trial, found), trial + int(found // slope) if slope > 0 else _MAX_BATCH
        if tries >= _LINEAR_TRIES and tries % 2:  # Memory is not linear in the batch, so bisect.
            trial = math.isqrt(max(best, 1) * too_large)
        if (trial := min(max(trial, best + 1), too_large - 1)) <= best:
            break
    return best


def lacking_operators(
    graph: ir.Graph, origins: Mapping[ir.Node, str], release: tuple[int, ...]
) -> dict[str, tuple[str, ...]]:
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    for top in graph:
        for node in (top, *nested_nodes(top)):
            # The parser ignores domains, which is right only for ONNX Runtime's copies of these two.
            is_standard = not node.domain or node.op_type in ("QuantizeLinear", "DequantizeLinear")
            has_it = is_standard and release >= FIRST_RELEASE.get(node.op_type, (*release, 1))
            if not has_it and not node.op_type.endswith(PLUGIN_SUFFIX):
                lacking[operator_of(node)][origins[top]] = None
    return {operator: tuple(nodes) for operator, nodes in lacking.items()}


def describe_lacking(lacking: Mapping[str, tuple[str, ...]], target: Target) -> Iterator[str]:
    for operator, nodes in lacking.items():
        since = dotted(FIRST_RELEASE.get(operator, ()))
        remedy = (
            f"it was added in {since}, so export at an older opset" if since else "export without it, or use a plugin"
        )
        yield f"TensorRT {target.tensorrt} lacks {operator} (node {quoted(nodes, 3)}): {remedy}"


def usable_precisions(target: Target | None) -> list[str]:
    """Return those that are worth advising: BF16 and FP8 save no more. With no target, it is a microcontroller."""
    if target is None:
        return [INT8]
    usual = (INT8,) if target.is_microcontroller else (FP16, INT8)
    usable = [name for name in (FP16, INT8) if name in (target.tops or usual)]
    return usable + [INT4] * (target.capability is not None and _why_lacking(SCHEMES[INT4], target) is None)


def lacking_precisions(used: Collection[str], target: Target) -> Iterator[str]:
    """Describe each precision that a build on the target would refuse."""
    for scheme in (scheme for name, scheme in SCHEMES.items() if name in used and scheme.strongly_typed):
        if why := _why_lacking(scheme, target):
            usable = usable_precisions(target)
            other = next((name for name in (scheme.substitute, *usable) if name in usable), None)
            yield f"{why} use {option(other, True)} instead" if other else f"{why} leave it out"


def _why_lacking(scheme: Scheme, target: Target) -> str | None:
    """Return the start of a message, which a remedy completes."""
    if target.is_microcontroller:
        return f"{target.title} is a microcontroller, which has no {scheme.title}:"
    if target.capability is not None and target.capability < scheme.capability:
        needs = f"which needs compute capability {dotted(scheme.capability)} or later"
        return f"{target.title} has no {scheme.title}, {needs}, not {target.compute_capability}:"
    if target.release is not None and target.release < _STRONG_TYPING:
        return f"TensorRT {target.tensorrt} has no {scheme.title}: upgrade to TensorRT 10 or later, or"
    return None
