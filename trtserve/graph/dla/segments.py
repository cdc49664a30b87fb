"""Group the nodes on the DLA into loadables, and count the tensors that pass between the DLA and the GPU."""

from collections import defaultdict
from collections.abc import Collection

import onnx_ir as ir

from trtserve.graph.dla.layer import batch_size
from trtserve.graph.shape_inference.inference import Inference
from trtserve.graph.walk import values_read_by


class Flow:
    """The nodes that run, and what each takes from the others."""

    def __init__(self, model: ir.Model, folded: Collection[str], facts: Inference) -> None:
        self._facts = facts
        self._reads: dict[ir.Node, list[tuple[ir.Value, ir.Node]]] = {}
        skipped = set(folded)
        for node in model.graph:
            if node.name not in skipped:
                made = ((value, value.producer()) for value in values_read_by(node))
                self._reads[node] = [(value, maker) for value, maker in made if maker and maker in self._reads]

    def crossings(self, on_dla: set[str]) -> int:
        """The model's own inputs and outputs are not counted."""
        return len(
            {
                value
                for node, reads in self._reads.items()
                for value, maker in reads
                if (maker.name in on_dla) != (node.name in on_dla)
            }
        )

    def segments(self, on_dla: set[str]) -> list[list[ir.Node]]:
        """Connected nodes with one batch size, in the order of the graph.

        A loadable runs in one piece, so two nodes share none if the GPU must work between them. A node's stage is the
        most times that any path to it leaves a loadable; nodes of one stage have no such path between them.
        """
        batches = {node: self._batch(node) for node in self._reads if node.name in on_dla}
        leaders = {node: node for node in self._reads}

        def leader(node: ir.Node) -> ir.Node:
            while leaders[node] is not node:
                leaders[node] = leaders[leaders[node]]
                node = leaders[node]
            return node

        def may_join(maker: ir.Node, node: ir.Node) -> bool:
            return maker in batches and node in batches and batches[maker] == batches[node]

        stages: dict[ir.Node, int] = {}
        for node, reads in self._reads.items():
            entries = (stages[maker] + (maker in batches and not may_join(maker, node)) for _, maker in reads)
            stages[node] = max(entries, default=0)
            for _, maker in reads:
                if may_join(maker, node) and stages[maker] == stages[node]:
                    leaders[leader(maker)] = leader(node)

        # A group that feeds only one later group can wait for it.
        readers: dict[ir.Node, set[ir.Node]] = defaultdict(set)
        for node, reads in self._reads.items():
            for _, maker in reads:
                if leader(maker) is not leader(node):
                    readers[leader(maker)].add(leader(node))
        for group, (reader, *others) in readers.items():
            if not others and may_join(group, reader):
                leaders[group] = reader

        groups: dict[ir.Node, list[ir.Node]] = defaultdict(list)
        for node in batches:
            groups[leader(node)].append(node)
        return list(groups.values())

    def _batch(self, node: ir.Node) -> int:
        return batch_size([size if isinstance(size, int) else 1 for size in self._facts[node.outputs[0]].shape or ()])
