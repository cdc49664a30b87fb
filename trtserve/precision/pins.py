"""Match the `layer_precision` patterns to nodes. A pin is a precision that the user set for a node."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.schemes import FP32
from trtserve.core.text import quoted
from trtserve.graph.passes.prepare import PreparedGraph

_UNSUPPORTED = "computes only constants or integers, or does not support that precision"


class Pins:
    """`by_user_node` maps the source model's node names to precisions. Where patterns overlap, the later one wins."""

    def __init__(self, patterns: Mapping[str, str], names: Collection[str]) -> None:
        self._patterns, self._matches = patterns, {}
        for pattern in patterns:
            # An exact match comes first, since a node name may contain glob characters.
            self._matches[pattern] = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            if not self._matches[pattern]:
                near = get_close_matches(pattern, names, 5, 0.5) or names
                raise InputError(
                    f"{option('layer_precision')} {pattern!r} matches no node: name one such as {quoted(near, 5)}. "
                    "`trtserve profile` lists them all"
                )
        self.by_user_node = {name: patterns[pattern] for pattern, found in self._matches.items() for name in found}

    def may_merge(self, layer: str, follower: str) -> bool:
        pins = self.by_user_node
        return follower not in pins or pins[follower] == pins.get(layer)

    def resolve(
        self, graph: PreparedGraph, supported: Mapping[str, Collection[str]], build_log: BuildLog
    ) -> dict[str, str]:
        """Return the pins by the node names of `graph`. `supported` lists the nodes that support each precision."""
        pins: dict[str, str] = {}
        applied: set[str] = set()
        for node, origins in graph.stands_for.items():
            precision = next((self.by_user_node[name] for name in origins if name in self.by_user_node), None)
            if precision == FP32 or (precision is not None and node in supported[precision]):
                pins[node] = precision
                applied.update(origins)
        running = graph.running_origins()
        for pattern, precision in self._patterns.items():
            pin = option("layer_precision", f"{pattern}={precision}")
            asked = [name for name in self._matches[pattern] if self.by_user_node[name] == precision != FP32]
            if asked and applied.isdisjoint(asked):
                raise InputError(f"{pin} cannot be applied: {quoted(asked)} {_UNSUPPORTED}. Leave it out")
            if precision == FP32 and running.isdisjoint(self._matches[pattern]):
                raise InputError(
                    f"{pin} matches only nodes that never run, such as "
                    f"{self._matches[pattern][0]!r}: pin the nodes that read their results"
                )
            if skipped := [name for name in asked if name not in applied]:
                build_log.note(f"{pattern}={precision} does not apply to {quoted(skipped, 5)}: each {_UNSUPPORTED}")
        return pins
