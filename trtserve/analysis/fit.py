"""Whether a model can be deployed: its memory against a device's, and its operators against that TensorRT's."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from trtserve.analysis.results import Need
from trtserve.analysis.targets import Target
from trtserve.analysis.tensorrt_operators import FIRST_RELEASE, PLUGIN_SUFFIX
from trtserve.core.sizes import format_size
from trtserve.core.text import dotted, quoted
from trtserve.graph.shape_inference.facts import operator_of
from trtserve.graph.walk import subgraphs_of

_MAX_BATCH = 2**31 - 1
_STRAIGHT_TRIES, _MOST_TRIES = 5, 80
_REMEDIES = {"RAM": ("smaller shapes", "--fp16", "--int8"), "flash": ("--int8", "--compression")}


@dataclass(frozen=True)
class MemoryBudget:
    """What the user has, by a target, by sizes of their own, or by both."""

    target: Target | None
    ram: int | None
    flash: int | None

    @property
    def is_microcontroller(self) -> bool:
        """Then outputs may overwrite inputs, and the weights stay in flash."""
        return self.target.is_microcontroller if self.target else (self.ram, self.flash) != (None, None)

    def needs(self, weight_bytes: int, activation_bytes: int, edge_bytes: int) -> tuple[Need, ...]:
        target, parts = self.target, {"activations": activation_bytes, "inputs and outputs": edge_bytes}
        ram = target.ram if self.ram is None and target else self.ram
        flash = target.flash if self.flash is None and target else self.flash
        if not self.is_microcontroller:
            parts = {"weights": weight_bytes} | parts
        if target and target.reserved_bytes:
            parts["system and runtime (an estimate)" if target.reserved is None else "reserved"] = target.reserved_bytes
        needs = [] if ram is None else [Need("RAM", parts, ram)]
        return (*needs, *([] if flash is None else [Need("flash", {"weights": weight_bytes}, flash)]))


def shortages(needs: tuple[Need, ...], tried: Collection[str]) -> Iterator[str]:
    """`tried` has the flags whose saving the sizes already hold."""
    for need in (need for need in needs if need.margin_bytes < 0):
        *others, last = [each for each in _REMEDIES[need.memory] if each not in tried] or ["a smaller model"]
        remedy = f"{', '.join(others)} or {last}" if others else last
        yield f"it needs {format_size(-need.margin_bytes)} more {need.memory}: try {remedy}"


def largest_batch(batch: int, margin: int, margin_at: Callable[[int], int | None]) -> int:
    """`margin_at` plans another batch, or gives None if the graph does not allow it. The answer was itself planned."""
    best, known = batch if margin >= 0 else 0, (batch, margin)
    trial, too_large = 2 * batch, _MAX_BATCH + 1 if margin >= 0 else batch
    for tries in range(_MOST_TRIES):
        if (found := margin_at(trial)) is None:
            break
        best, too_large = (max(best, trial), too_large) if found >= 0 else (best, min(too_large, trial))
        slope = (known[1] - found) / (trial - known[0])
        known, trial = (trial, found), trial + int(found // slope) if slope > 0 else _MAX_BATCH
        if tries >= _STRAIGHT_TRIES and tries % 2:  # The memory does not grow in a line, as where rows meet each other.
            trial = math.isqrt(max(best, 1) * too_large)
        if (trial := min(max(trial, best + 1), too_large - 1)) <= best:
            break
    return best


def lacking_operators(
    graph: ir.Graph, origins: Mapping[ir.Node, str], release: tuple[int, ...]
) -> dict[str, tuple[str, ...]]:
    lacking: dict[str, dict[str, None]] = defaultdict(dict)
    for top in graph:
        for node in (top, *(inner for body in subgraphs_of(top) for inner in body.all_nodes())):
            # The parser ignores domains, which is right only for ONNX Runtime's copies of these two.
            is_standard = not node.domain or node.op_type in ("QuantizeLinear", "DequantizeLinear")
            has_it = is_standard and release >= FIRST_RELEASE.get(node.op_type, (*release, 1))
            if not has_it and not node.op_type.endswith(PLUGIN_SUFFIX):
                lacking[operator_of(node)][origins[top]] = None
    return {operator: tuple(nodes) for operator, nodes in lacking.items()}


def lacking_words(lacking: Mapping[str, tuple[str, ...]], target: Target) -> Iterator[str]:
    for operator, nodes in lacking.items():
        since = dotted(FIRST_RELEASE.get(operator, ()))
        remedy = f"it came with {since}, so export at an older opset" if since else "export without it, or use a plugin"
        yield f"TensorRT {target.tensorrt} lacks {operator} (node {quoted(nodes, 3)}): {remedy}"
