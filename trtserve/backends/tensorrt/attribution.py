"""From TensorRT's layers back to the user's nodes, through the inspector's metadata or else the layers' names."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from trtserve.backends.tensorrt.payload import Settings
from trtserve.core.tensors import Array
from trtserve.core.text import unique_name
from trtserve.core.timing import OPTIMIZED_AWAY, LayerTime

_MAX_NAMED = 8
_MARK = "[ONNX Layer: "
_SEPARATORS = re.compile("[\x1e\x1f]")
_SUBGRAPH = re.compile(r"\{ForeignNode\[(.*)\]\}")
_POINTWISE = re.compile(r"PWN\((.*)\)")
_REFORMAT = re.compile(r"Reformatting CopyNode| copy$| (?:from|to) nvm$")
_WAITS_FOR_DLA = " from nvm"  # A loadable's own layer only submits the work. Its time shows where its result is read.


@dataclass(frozen=True)
class EngineLayer:
    kind: str = ""
    metadata: str = ""

    @property
    def on_dla(self) -> bool:
        return "DLA" in self.kind.upper()


def read_layers(description: str) -> dict[str, EngineLayer]:
    """From the inspector's JSON. Its two schemas differ only in how they describe tensors, which is not read."""
    try:
        listed = json.loads(description, strict=False)["Layers"]  # The separators are written raw.
        return {
            each["Name"]: EngineLayer(str(each.get("LayerType", "")), str(each.get("Metadata", "")))
            for each in listed
            if isinstance(each, dict)  # A plan that was built without details lists bare names.
        }
    except (ValueError, KeyError, TypeError):
        return {}


def tagged_names(metadata: str, known: Mapping[str, object]) -> list[str]:
    """The names in a run of `[ONNX Layer: NAME]`. Properties may follow a name, behind bars."""
    names = []
    for part in _SEPARATORS.split(metadata):
        if part.startswith(_MARK) and part.endswith("]"):
            name = part[len(_MARK) : -1]
            while name not in known and " | " in name:
                name = name.rpartition(" | ")[0]
            names.append(name)
    return names


def steps_of(name: str, layer: EngineLayer, settings: Settings) -> list[str]:
    """The nodes of the parsed graph that one of the engine's layers stands for."""
    steps = settings.steps
    if layer.kind.lower() == "reformat" and _REFORMAT.search(name):
        return []
    if tagged := [each for each in tagged_names(layer.metadata, steps) if each in steps or not steps]:
        return tagged
    if name in steps:
        return [name]
    if subgraph := _SUBGRAPH.fullmatch(name):
        ends, order = [each for part in subgraph[1].split("...") for each in _in_name(part, steps)], list(steps)
        return order[order.index(ends[0]) : order.index(ends[-1]) + 1] if ends else []
    return [] if _REFORMAT.search(name) else _in_name(name, steps)


def _in_name(name: str, steps: Mapping[str, object]) -> list[str]:
    parts = re.split(r" \+ | \|\| |, |PWN\(|\)", name) if _POINTWISE.search(name) else re.split(r" \+ | \|\| ", name)
    return [part for part in parts if part in steps]


def attribute(
    times: Mapping[str, Sequence[float]], layers: Mapping[str, EngineLayer], settings: Settings
) -> tuple[tuple[LayerTime, ...], tuple[tuple[float, ...], ...]]:
    """Rows in running order, with each of the user's nodes in exactly one; and each row's time in each run.

    A node goes to the first layer that names it. A later layer that brings no new node adds its time to that row.
    """
    rows: list[tuple[str, list[str]]] = []
    totals: list[Array] = []
    row_of: dict[str, int] = {}
    last_loadable = None
    position = {node: index for index, node in enumerate(settings.nodes)}
    for name, runs_ms in times.items():
        layer, ms = layers.get(name, EngineLayer()), np.array(runs_ms, float)
        if last_loadable is not None and name.endswith(_WAITS_FOR_DLA):
            totals[last_loadable] += ms
            continue
        steps = steps_of(name, layer, settings)
        origins = [origin for step in steps for origin in settings.steps[step].origins] if settings.steps else steps
        fresh = sorted(dict.fromkeys(each for each in origins if each not in row_of), key=lambda n: position.get(n, 0))
        if origins and not fresh and not layer.on_dla:
            totals[row_of[origins[0]]] += ms
            continue
        last_loadable = len(rows) if layer.on_dla else last_loadable
        row_of.update(dict.fromkeys(fresh, len(rows)))
        is_reformat = bool(steps) or layer.kind.lower() == "reformat" or _REFORMAT.search(name)
        title = _title(fresh) or (f"(reformat {name})" if is_reformat and settings.steps else name)
        rows.append((f"DLA: {title}" if layer.on_dla else title, fresh))
        totals.append(ms)
    taken: set[str] = set()
    result = [
        LayerTime(unique_name(title, taken), tuple(held), float(ms.mean()))
        for (title, held), ms in zip(rows, totals, strict=True)
    ]
    if idle := tuple(node for node in settings.nodes if node not in row_of):
        result.append(LayerTime(OPTIMIZED_AWAY, idle, 0.0))
        totals.append(np.zeros(max(map(len, totals), default=1)))
    return tuple(result), tuple(tuple(ms.tolist()) for ms in totals)


def _title(nodes: list[str]) -> str:
    return " + ".join(nodes) if len(nodes) <= _MAX_NAMED else f"{nodes[0]} ... {nodes[-1]} ({len(nodes)} nodes)"


def name_the_node(message: str, settings: Settings) -> str:
    """Put the user's node before one of TensorRT's messages, which names a layer as `NAME:` or `Layer NAME`."""
    found = []
    for name, step in settings.steps.items():
        if step.origins and name in message:
            spelled = re.escape(name)
            if place := re.search(rf"Layer:? {spelled}(?![\w/.])|(?:^|[\s(]){spelled}:\s", message):
                found.append((place.start(), step))
    if not found:
        return message
    step = min(found, key=lambda each: each[0])[1]
    return f"node {step.origins[0]!r} ({step.op}): {message}"
