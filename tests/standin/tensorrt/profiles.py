"""Optimization profiles against the network: their faults, and the shapes that follow from them."""

import math

from .interpreter import LayerError
from .library import RefusedError

SELECTORS = ("kMIN", "kOPT", "kMAX")


def resolve(network, profiles):
    """For each profile, the min, opt and max of every input's shape, and of every shape input's values."""
    if not profiles and any(-1 in each._sizes or each._is_shape for each in network._inputs):
        raise RefusedError("Network has dynamic or shape inputs, but no optimization profile has been defined.")
    profiles = profiles or [network._library.module.IOptimizationProfile()]
    return [
        {
            "shapes": {each.name: _shapes(each, profile, index) for each in network._inputs},
            "values": {each.name: _values(each, profile, index) for each in network._inputs if each._is_shape},
        }
        for index, profile in enumerate(profiles)
    ]


def _shapes(tensor, profile, index):
    name, sizes, given = tensor.name, tensor._sizes, profile._shapes.get(tensor.name)
    if given is None:
        if -1 in sizes:
            raise RefusedError(f"Dynamic input tensor {name} is missing dimensions in profile {index}.")
        return [sizes] * 3
    if len(given[0]) != len(sizes):
        raise RefusedError(
            f"Input tensor {name} has {len(sizes)} dimensions but profile {index} has {len(given[0])} dimensions."
        )
    for axis, (size, least, usual, most) in enumerate(zip(sizes, *given, strict=True)):
        if size != -1 and not size == least == most:
            raise RefusedError(
                f"Dimension mismatch for tensor {name} and profile {index}. At dimension axis {axis}, "
                f"profile has min={least}, opt={usual}, max={most} but tensor has {size}."
            )
    return given


def _values(tensor, profile, index):
    given = profile._values.get(tensor.name)
    if tensor._dtype not in ("INT32", "INT64"):
        raise RefusedError(f"Input tensor {tensor.name} is a shape tensor, and must have type Int32 or Int64.")
    if given is None or len(given[0]) != math.prod(tensor._sizes):
        raise RefusedError(f"Optimization profile {index} is missing values for shape input tensor {tensor.name}.")
    return given


def shapes_at(interpreter, shapes, values):
    """Every tensor's shape, where inputs' dimensions of one name agree."""
    named = {}
    for name, shape in shapes.items():
        for symbol, size in zip(interpreter.graph.value(name).shape, shape, strict=True):
            if isinstance(symbol, str) and named.setdefault(symbol, size) != size:
                raise LayerError(f"Dimensions with name {symbol} must be equal. {named[symbol]} != {size}.")
    found = interpreter.shapes(shapes, values)
    for name in interpreter.graph.data_dependent:
        found[name] = tuple(
            size if isinstance(size, int) else named.get(size, -1) for size in interpreter.graph.value(name).shape or ()
        )
    return found


def survey(library, interpreter, profiles):
    """Every tensor's shape at each profile's min, opt and max. None where those do not work."""
    surveyed = []
    for index, profile in enumerate(profiles):
        for place, selector in enumerate(SELECTORS):
            shapes, values = (
                {name: each[place] for name, each in profile[key].items()} for key in ("shapes", "values")
            )
            try:
                surveyed.append(shapes_at(interpreter, shapes, values))
            except LayerError as error:
                if selector == "kOPT":
                    raise RefusedError(f"kOPT values for profile {index} violate shape constraints: {error}") from None
                library.log("WARNING", f"Profile {selector} values are not self-consistent. {error}")
                surveyed.append(None)
    return surveyed


def engine_shape(name, graph, profiles, surveyed):
    """-1 for each dimension that varies."""
    if name in graph.inputs:
        seen = [shape for profile in profiles for shape in profile["shapes"][name]]
    elif None in surveyed:
        sizes = graph.value(name).sizes
        return sizes if len(sizes) == len(surveyed[1][name]) else (-1,) * len(surveyed[1][name])
    else:
        seen = [each[name] for each in surveyed]
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*seen, strict=False))
