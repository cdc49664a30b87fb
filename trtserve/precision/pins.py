"""What `--layer-precision` asks of each node."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase

from trtserve.core.errors import InputError
from trtserve.core.progress import BuildLog
from trtserve.core.text import quoted
from trtserve.graph.passes.prepare import PreparedGraph
from trtserve.precision.plan import FP32

_NO_FORM = "holds only constants or whole numbers, or has no form in that precision"


class Pins:
    """`by_user_node` goes by the source's names. Where patterns overlap, the later one wins."""

    def __init__(self, patterns: Mapping[str, str], names: Collection[str]) -> None:
        self._patterns, self._matches = patterns, {}
        for pattern in patterns:
            # A name may itself hold the characters of a glob.
            self._matches[pattern] = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            if not self._matches[pattern]:
                near = get_close_matches(pattern, names, 5, 0.5) or names
                raise InputError(
                    f"--layer-precision {pattern!r} matches no node: name one such as {quoted(near, limit=5)}. "
                    "`trtserve profile` lists them all"
                )
        self.by_user_node = {name: patterns[pattern] for pattern, found in self._matches.items() for name in found}

    def may_merge(self, layer: str, follower: str) -> bool:
        pins = self.by_user_node
        return follower not in pins or pins[follower] == pins.get(layer)

    def resolve(self, graph: PreparedGraph, able: Mapping[str, Collection[str]], build_log: BuildLog) -> dict[str, str]:
        """By the names in `graph`. `able` lists the nodes that can have each lower precision."""
        pins: dict[str, str] = {}
        obeyed: set[str] = set()
        for node, origins in graph.stands_for.items():
            precision = next((self.by_user_node[name] for name in origins if name in self.by_user_node), None)
            if precision == FP32 or (precision is not None and node in able[precision]):
                pins[node] = precision
                obeyed.update(origins)
        running = graph.running_origins()
        for pattern, precision in self._patterns.items():
            asked = [name for name in self._matches[pattern] if self.by_user_node[name] == precision != FP32]
            if asked and obeyed.isdisjoint(asked):
                raise InputError(
                    f"--layer-precision {pattern}={precision} cannot be obeyed: {quoted(asked)} {_NO_FORM}. "
                    "Leave it out"
                )
            if precision == FP32 and running.isdisjoint(self._matches[pattern]):
                raise InputError(
                    f"--layer-precision {pattern}={precision} matches only nodes that never run, such as "
                    f"{self._matches[pattern][0]!r}: pin the nodes that read their results"
                )
            if unable := [name for name in asked if name not in obeyed]:
                build_log.note(f"{pattern}={precision} does not apply to {quoted(unable, limit=5)}: each {_NO_FORM}")
        return pins
