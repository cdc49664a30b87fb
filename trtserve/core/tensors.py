"""TensorSpec, which describes an input or an output, and the array type aliases."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from trtserve.core.shapes import DYNAMIC, Shape

Array = NDArray[Any]
Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class TensorSpec:
    """An input or an output. `shape` has -1 for a dynamic dimension, and is None if the rank is unknown.

    Example:
        spec = trtserve.Engine.load("model.engine").inputs[0]
        zeros = np.zeros([1, *spec.shape[1:]], spec.dtype)
    """

    name: str
    dtype: str
    shape: Shape | None
    dim_names: tuple[str, ...] = ()  # The model's name for each axis; empty strings where it has none.

    def spelled(self) -> tuple[int | str, ...]:
        """Return the shape with a name in place of each -1, for messages."""
        if self.shape is None:
            return ("SHAPE",)
        names = self.dim_names or ("",) * len(self.shape)
        return tuple(size if size != DYNAMIC else name or "N" for size, name in zip(self.shape, names, strict=True))
