"""Map ONNX Runtime's kernels back to the nodes of the user's model, for per-layer timing.

ONNX Runtime does not report this. But a tensor that survives optimization keeps its name, so a kernel covers the nodes
between its inputs and its outputs in the original graph. Where tensors are renamed (blocked layouts, inserted casts),
the kernel's own name gives a starting point. A "step" is a node of the compiled graph: see `core.lineage`.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trtserve.core.lineage import CompiledNode, Lineage
from trtserve.core.text import unique_name
from trtserve.core.timing import OPTIMIZED_AWAY

_BLOCKED_LAYOUT_SUFFIXES = [re.compile(rf"{middle}_nchwc(_token_\d+)?$") for middle in ("", "_bn", "_mul")]
# A kernel that ONNX Runtime copied, or converted to NHWC, keeps its node's name, with suffixes.
_RENAMED = re.compile(r"(_token_\d+|/duplicated)+$")
_VARIANT_PREFIXES = ("", "Nhwc", "QLinear", "Q")  # As in NhwcMaxPool, QLinearConv and QGemm.
_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
_MADE_UNSIGNED = re.compile(r"/unsigned(_\d+)?$")  # The nodes that `unsigned.py` adds as the model is loaded.
_WIDENED = "InsertedPrecisionFreeCast_"  # The prefix of an FP16 tensor that ONNX Runtime computes in FP32.
_GATED_ACTIVATIONS = ("HardSwish", "Mish")  # They run as several kernels. The last multiplies their input by a gate.
_FUSED_ACTIVATIONS = ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
_ACTIVATION_PARTS = ("Add", "Div", "Erf", "Mul", "Pow", "Sigmoid", "Tanh")
# If one of these disappears next to an unchanged kernel, it was eliminated, not fused.
_DROPPABLE = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Kernel:
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    activation: str = ""
    transposes: bool = False  # The kernel is a layout change that also replaces one of the user's Transpose nodes.

    @property
    def may_be_reformat(self) -> bool:
        if self.transposes:
            return False
        if _MADE_UNSIGNED.search(self.name):
            return True
        if self.op == "Cast":
            return self.name.startswith(_WIDENED)
        conversions = "ReorderInput", "ReorderOutput", "Transpose", _QUANTIZE, _DEQUANTIZE
        return self.op in conversions and "_inlfunc_" not in self.name


@dataclass(frozen=True)
class KernelGroup:
    name: str
    nodes: tuple[str, ...]
    kernels: tuple[int, ...]


def attribute(lineage: Lineage, kernels: Sequence[Kernel]) -> list[KernelGroup]:
    """Group kernels into rows, in execution order. Each kernel and each of the user's nodes is in exactly one row."""
    return _Attribution(lineage, kernels).rows()


class _Attribution:
    def __init__(self, lineage: Lineage, kernels: Sequence[Kernel]) -> None:
        self._lineage, self._kernels = lineage, kernels
        self._steps = {step.name: step for step in lineage.steps}
        self._producers = {name: step for step in lineage.steps for name in step.outputs if name}
        self._readers: dict[str, list[CompiledNode]] = defaultdict(list)
        for step in lineage.steps:
            for name in step.inputs:
                self._readers[self._canonical(name)].append(step)
        self._unchanged = {
            index: same for index, kernel in enumerate(kernels) if (same := self._same_named_step(kernel))
        }
        self._owners = {step.name: index for index, step in self._unchanged.items()}
        self._groups = list(range(len(kernels)))  # Union-find: kernels that belong in one row.
        # Maps each kernel tensor to the original tensor that has the same values, in any layout.
        self._originals = {name: name for step in lineage.steps for name in (*step.inputs, *step.outputs) if name}
        self._originals |= {_WIDENED + name: name for name in self._originals}
        self._reformats: dict[int, str] = {}
        self._locate_kernels()
        for index in range(len(kernels)):
            self._claim_upstream(index)

    def _canonical(self, tensor: str) -> str:
        return self._lineage.same_as.get(tensor, tensor)

    def _same_named_step(self, kernel: Kernel) -> CompiledNode | None:
        step = self._steps.get(kernel.name)
        if step is None and kernel.op != "Transpose":  # ONNX Runtime names its own Transpose_token_1, and so on.
            step = self._steps.get(_RENAMED.sub("", kernel.name))
        return step if step is not None and any(kernel.op == each + step.op for each in _VARIANT_PREFIXES) else None

    def _locate_kernels(self) -> None:
        unplaced: dict[str, int] = {}  # Outputs of kernels that compute only part of a node.
        for index, kernel in enumerate(self._kernels):
            for name in kernel.inputs:
                if name in unplaced:
                    self._join(unplaced[name], index)
            source = self._originals.get(kernel.inputs[0]) if kernel.inputs else None
            if kernel.may_be_reformat and index not in self._unchanged and source is not None:
                self._reformats[index] = self._originals.setdefault(kernel.outputs[0], source)
                continue
            if index in self._unchanged:
                guesses = self._own_result(kernel, self._unchanged[index], source)
            elif source is not None and kernel.op in _FUSED_ACTIVATIONS:
                guesses = self._activation_result(source)
            elif source is not None and kernel.op == "Mul" and kernel.inputs[1] in unplaced:
                activated = self._after(source, _GATED_ACTIVATIONS)
                guesses = () if activated == source else (activated,)
            elif source is not None and kernel.transposes:
                guesses = (self._after(source, ("Transpose",)),)
            elif kernel.activation and kernel.name in self._steps:
                guesses = (self._after(self._steps[kernel.name].outputs[0], (kernel.activation,)),)
            else:
                guesses = self._blocked_result(kernel)
            for name, guess in zip(kernel.outputs, guesses, strict=False):
                self._originals.setdefault(name, guess)
            for name in filter(None, kernel.outputs):
                step = self._producers.get(self._originals.get(name, ""))
                if step is None:
                    unplaced[name] = index
                elif not step.passes_through:
                    self._join(self._owners.setdefault(step.name, index), index)

    def _own_result(self, kernel: Kernel, step: CompiledNode, source: str | None) -> tuple[str, ...]:
        """Find the original outputs of a node's own kernel. One that replaces a Q/DQ group ends after the Q."""
        before = self._producers.get(self._canonical(step.inputs[0])) if step.inputs else None
        skips_dequantize = before is not None and before.op == _DEQUANTIZE and source in before.inputs[:1]
        if kernel.op != f"QLinear{step.op}" and not skips_dequantize:
            return step.outputs
        activated = self._after(step.outputs[0], ("Clip", "Relu"))
        quantized = self._after(activated, (_QUANTIZE,))
        return step.outputs if quantized == activated else (quantized, *step.outputs[1:])

    def _blocked_result(self, kernel: Kernel) -> tuple[str, ...]:
        """Find the original output of an NCHWc kernel, which is named after a tensor before its fused Add and Relu."""
        own_name = kernel.name.removeprefix(_WIDENED)
        tensors = (pattern.sub("", own_name) for pattern in _BLOCKED_LAYOUT_SUFFIXES if pattern.search(own_name))
        tensor = next((name for name in tensors if name in self._producers), None)
        if tensor is None:
            return ()
        if kernel.op == "Conv" and len(kernel.inputs) > 3 and kernel.inputs[3]:
            tensor = self._after(tensor, ("Add", "Sum"))
        if kernel.activation and self._producers[self._canonical(tensor)].op != kernel.activation:
            tensor = self._after(tensor, (kernel.activation,))
        return (tensor,)

    def _activation_result(self, source: str) -> tuple[str, ...]:
        """Find the output of a fused GELU: the last Mul among the removed nodes that depend only on `source`."""
        inside, result = [self._canonical(source)], source
        for tensor in inside:
            for step in self._readers[tensor]:
                variables = (
                    name for name in step.inputs if name in self._producers and not self._producers[name].foldable
                )
                is_new = (
                    step.op in _ACTIVATION_PARTS and step.name not in self._owners and step.outputs[0] not in inside
                )
                if is_new and all(self._canonical(name) in inside for name in variables):
                    inside.append(step.outputs[0])
                    result = step.outputs[0] if step.op == "Mul" else result
        return () if result == source else (result,)

    def _after(self, tensor: str, operators: tuple[str, ...]) -> str:
        for step in self._readers[self._canonical(tensor)]:
            if step.op in operators and step.name not in self._owners:
                return step.outputs[0]
        return tensor

    def _claim_upstream(self, index: int) -> None:
        """Assign to a kernel the nodes that were fused away between its inputs and its outputs."""
        kernel = self._kernels[index]
        given = {self._canonical(self._originals[name]) for name in kernel.inputs if name in self._originals}
        pending, seen = [self._originals[name] for name in kernel.outputs if name in self._originals], set()
        while pending:
            tensor = pending.pop()
            step = self._producers.get(tensor)
            if step is None or step.name in seen:
                continue
            seen.add(step.name)
            if (owner := self._owners.get(step.name)) is not None:
                if self._group(owner) != self._group(index):
                    continue
            elif step.foldable or self._canonical(tensor) in given:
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

    def rows(self) -> list[KernelGroup]:
        holders: dict[str, int] = {}
        for name, index in self._owners.items():  # An inlined function or If is many steps, but one node.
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
            KernelGroup(
                unique_name(" + ".join(nodes[group]) or self._reformat_name(group), taken),
                tuple(nodes[group]),
                tuple(held),
            )
            for group, held in members.items()
        ]
        return [*rows, KernelGroup(OPTIMIZED_AWAY, tuple(nodes[None]), ())] if nodes[None] else rows

    def _reformat_name(self, index: int) -> str:
        kernel = self._kernels[index]
        return f"(reformat {self._reformats.get(index, kernel.outputs[0])}: {kernel.op})"
