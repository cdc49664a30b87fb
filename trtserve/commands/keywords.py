"""Check the keyword arguments of the commands. An option that would have no effect is an error."""

import math
import os
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TypeVar

from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.core.shapes import Shape, ShapesLike, parse_shapes

_Number = TypeVar("_Number", int, float)


def check_number(name: str, value: object, low: float, high: float = math.inf, *, whole: bool = False) -> None:
    """Raise unless `value` is None, or a finite number from `low` to `high`."""
    is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if value is None or (is_number and low <= value <= high and value != math.inf):  # type: ignore[operator]
        return
    limits = f"of at least {low:g}" if high == math.inf else f"from {low:g} to {high:,.0f}"
    raise InputError(f"{option(name)} is {value!r}, expected a {'whole ' * whole}number {limits}")


def number_list(name: str, given: object, kind: type[_Number], low: float, high: float) -> list[_Number] | None:
    """Return the sorted, distinct values of an option that takes one number or several."""
    if given is None:
        return None
    values: list[Any] = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    if not values or any(each is None for each in values):
        raise InputError(f"{option(name)} is {given!r}, expected one number or a list of numbers")
    for value in values:
        check_number(name, value, low, high, whole=kind is int)
    return sorted(set(map(kind, values)))


def optional_shapes(name: str, value: ShapesLike | None) -> dict[str, Shape] | None:
    if value is None or isinstance(value, str | Mapping):
        return None if value is None else parse_shapes(value)
    raise InputError(f'{option(name)} is {value!r}, expected shapes by input name, as in {{"input": (1, 3, 224, 224)}}')


def optional_path(name: str, value: object) -> Path | None:
    if value is None or isinstance(value, str | os.PathLike):
        return None if value is None else Path(value)
    raise InputError(f"{option(name)} is of type {type(value).__name__}, expected a path")


def path_if_any(value: object) -> Path | None:
    """Return the path of an argument that can be either a file or an object in memory."""
    return Path(value) if isinstance(value, str | os.PathLike) else None


def is_address(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def require(name: str, value: object, other: str, other_value: object) -> None:
    """Raise if the option `name` is given without the option `other`."""
    if _is_given(value) and not _is_given(other_value):
        raise InputError(f"{option(name)} would have no effect without {option(other)}: add it")


def exclude(name: str, value: object, **others: object) -> None:
    """Raise if the option `name` is given together with one of `others`."""
    for other, other_value in others.items():
        if _is_given(value) and _is_given(other_value):
            raise InputError(f"{option(name)} and {option(other)} cannot go together: give one")


def _is_given(value: object) -> bool:
    return value is not None and value is not False
