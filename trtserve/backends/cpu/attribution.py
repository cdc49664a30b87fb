"""Work out which of the user's nodes each of ONNX Runtime's kernels stands for.

ONNX Runtime does not say. But a tensor that survives optimization keeps its name, so a kernel stands for the nodes
between its inputs and its outputs in the original graph. Where tensors are renamed (blocked layouts, inserted casts),
the kernel's own name gives a starting point.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trtserve.core.lineage import Lineage, Step
from trtserve.core.text import unique_name
from trtserve.core.timing import OPTIMIZED_AWAY

_BLOCKED_LAYOUT_SUFFIXES = [re.compile(rf"{middle}_nchwc(_token_\d+)?$") for middle in ("", "_bn", "_mul")]
# Integer kernels that move to another layout keep their node's name, with a suffix.
_CHANNELS_LAST = {name: name for name in ("QLinearAveragePool", "QLinearConv", "QLinearGlobalAveragePool")} | {
    "NhwcMaxPool": "MaxPool"
}
_FUSED_ACTIVATIONS = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
_ACTIVATION_PARTS = ("Add", "Div", "Erf", "Mul", "Pow", "Sigmoid", "Tanh")
# When one of these vanishes beside a kernel that is otherwise unchanged, it was dropped and not fused.
_DROPPABLE = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    activation: str = ""
    transposes: bool = False  # A change of layout that also does the work of one of the user's Transpose nodes.

    @property
    def may_be_reformat(self) -> bool:
        if self.transposes:
            return False
        if self.op == "Cast":
            return self.name.startswith("InsertedPrecisionFreeCast")
        return self.op in ("ReorderInput", "ReorderOutput", "Transpose") and "_inlfunc_" not in self.name


@dataclass(frozen=True)
class Row:
    name: str
    nodes: tuple[str, ...]
    kernels: tuple[int, ...]


def attribute(lineage: Lineage, kernels: Sequence[Kernel]) -> list[Row]:
    """Rows in running order. Each kernel and each of the user's nodes is in exactly one."""
    return _Attribution(lineage, kernels).rows()


class _Attribution:
    def __init__(self, lineage: Lineage, kernels: Sequence[Kernel]) -> None:
        self._lineage, self._kernels = lineage, kernels
        self._steps = {step.name: step for step in lineage.steps}
        self._producers = {name: step for step in lineage.steps for name in step.outputs if name}
        self._readers: dict[str, list[Step]] = defaultdict(list)
        for step in lineage.steps:
            for name in step.inputs:
                self._readers[self._first_twin(name)].append(step)
        self._unchanged = {index: same for index, kernel in enumerate(kernels) if (same := self._namesake(kernel))}
        self._owners = {step.name: index for index, step in self._unchanged.items()}
        self._groups = list(range(len(kernels)))
        # From each of the kernels' tensors to the original tensor whose values it holds, in whatever layout.
        self._meanings = {name: name for step in lineage.steps for name in (*step.inputs, *step.outputs) if name}
        self._reformats: dict[int, str] = {}
        self._locate_kernels()
        for index in range(len(kernels)):
            self._claim_upstream(index)

    def _first_twin(self, tensor: str) -> str:
        return self._lineage.same_as.get(tensor, tensor)

    def _namesake(self, kernel: Kernel) -> Step | None:
        name, op = kernel.name, kernel.op
        if op in _CHANNELS_LAST and name not in self._steps:
            name, op = re.sub(r"_token_\d+$", "", name), _CHANNELS_LAST[op]
        step = self._steps.get(name)
        return step if step is not None and step.op == op else None

    def _locate_kernels(self) -> None:
        unplaced: dict[str, int] = {}  # The outputs of kernels that are only a part of some node.
        for index, kernel in enumerate(self._kernels):
            for name in kernel.inputs:
                if name in unplaced:
                    self._join(unplaced[name], index)
            source = self._meanings.get(kernel.inputs[0]) if kernel.inputs else None
            if kernel.may_be_reformat and index not in self._unchanged and source is not None:
                self._reformats[index] = self._meanings.setdefault(kernel.outputs[0], source)
                continue
            if index in self._unchanged:
                guesses = self._unchanged[index].outputs
            elif source is not None and kernel.op in _FUSED_ACTIVATIONS:
                guesses = self._activation_result(source)
            elif source is not None and kernel.transposes:
                guesses = (self._after(source, ("Transpose",)),)
            else:
                guesses = self._blocked_result(kernel)
            for name, guess in zip(kernel.outputs, guesses, strict=False):
                self._meanings.setdefault(name, guess)
            for name in filter(None, kernel.outputs):
                step = self._producers.get(self._meanings.get(name, ""))
                if step is None:
                    unplaced[name] = index
                elif not step.passes_through:
                    self._join(self._owners.setdefault(step.name, index), index)

    def _blocked_result(self, kernel: Kernel) -> tuple[str, ...]:
        """A kernel in blocked layout is named after a tensor, before an Add and an activation are folded into it."""
        tensors = (pattern.sub("", kernel.name) for pattern in _BLOCKED_LAYOUT_SUFFIXES if pattern.search(kernel.name))
        tensor = next((name for name in tensors if name in self._producers), None)
        if tensor is None:
            return ()
        if kernel.op == "Conv" and len(kernel.inputs) > 3 and kernel.inputs[3]:
            tensor = self._after(tensor, ("Add", "Sum"))
        if kernel.activation and self._producers[self._first_twin(tensor)].op != kernel.activation:
            tensor = self._after(tensor, (kernel.activation,))
        return (tensor,)

    def _activation_result(self, source: str) -> tuple[str, ...]:
        """The last product among the vanished nodes that compute from `source` alone."""
        inside, result = [self._first_twin(source)], source
        for tensor in inside:
            for step in self._readers[tensor]:
                variables = (
                    name for name in step.inputs if name in self._producers and not self._producers[name].foldable
                )
                is_new = (
                    step.op in _ACTIVATION_PARTS and step.name not in self._owners and step.outputs[0] not in inside
                )
                if is_new and all(self._first_twin(name) in inside for name in variables):
                    inside.append(step.outputs[0])
                    result = step.outputs[0] if step.op == "Mul" else result
        return () if result == source else (result,)

    def _after(self, tensor: str, operators: tuple[str, ...]) -> str:
        for step in self._readers[self._first_twin(tensor)]:
            if step.op in operators and step.name not in self._owners:
                return step.outputs[0]
        return tensor

    def _claim_upstream(self, index: int) -> None:
        """Give a kernel the nodes that vanished between its inputs and its results."""
        kernel = self._kernels[index]
        given = {self._first_twin(self._meanings[name]) for name in kernel.inputs if name in self._meanings}
        pending, seen = [self._meanings[name] for name in kernel.outputs if name in self._meanings], set()
        while pending:
            tensor = pending.pop()
            step = self._producers.get(tensor)
            if step is None or step.name in seen:
                continue
            seen.add(step.name)
            if (owner := self._owners.get(step.name)) is not None:
                if self._group(owner) != self._group(index):
                    continue
            elif step.foldable or self._first_twin(tensor) in given:
                continue
            elif not step.passes_through and not (index in self._unchanged and step.op in _DROPPABLE):
                self._owners[step.name] = index
            pending += step.inputs

    def _group(self, index: int) -> int:
        while self._groups[index] != index:
            index = self._groups[index]
        return index

    def _join(self, one: int, other: int) -> None:
        first, last = sorted((self._group(one), self._group(other)))
        self._groups[last] = first

    def rows(self) -> list[Row]:
        holders: dict[str, int] = {}
        for name, index in self._owners.items():  # A function or a folded If is many steps, and one node.
            for origin in filter(None, (self._steps[name].origin, *self._steps[name].absorbed)):
                self._join(holders.setdefault(origin, index), index)
        nodes: dict[int | None, list[str]] = defaultdict(list)
        for node in self._lineage.nodes:
            nodes[self._group(holders[node]) if node in holders else None].append(node)
        members: dict[int, list[int]] = defaultdict(list)
        for index in range(len(self._kernels)):
            members[self._group(index)].append(index)
        taken: set[str] = set()
        rows = [
            Row(unique_name(" + ".join(nodes[group]) or self._nameless(group), taken), tuple(nodes[group]), tuple(held))
            for group, held in members.items()
        ]
        return [*rows, Row(OPTIMIZED_AWAY, tuple(nodes[None]), ())] if nodes[None] else rows

    def _nameless(self, index: int) -> str:
        kernel = self._kernels[index]
        return f"(reformat {self._reformats.get(index, kernel.outputs[0])}: {kernel.op})"
