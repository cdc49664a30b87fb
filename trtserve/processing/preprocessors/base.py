"""The protocol that every preprocessor implements. `pipeline.py` chooses one for an engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from trtserve.core.tensors import Array, Arrays
from trtserve.core.timing import Lap

# For each row of a batch, what preprocessing recorded for the postprocessor, such as a letterbox's offsets.
# It is None for a row that arrived as a tensor, and the sequence is empty if all did.
Contexts = Sequence[Any]
Item = bytes | Array  # An encoded file, or a frame: uint8 pixels in the shape [H, W, C].


class Cost(NamedTuple):
    """What a step of preprocessing one item takes."""

    work: int  # Its time, as the number of pixels of a plain image that takes as long.
    memory: int  # Its peak, in bytes.

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.work + other.work, self.memory + other.memory)


Admit = Callable[[Cost], None]  # It is called before each step, with all that the item then needs, and may raise.


class Preprocessed(dict[str, Array]):
    """An engine's input tensors by name, with the contexts of their rows.

    With `normalize`, they are still uint8 pixels, for an engine that normalizes them itself.
    """

    def __init__(self, tensors: Arrays, contexts: Contexts, normalize: Callable[[Array], Array] | None = None) -> None:
        super().__init__(tensors)
        self.contexts, self.normalize = contexts, normalize


class Preprocessor(Protocol):
    """Turns items, such as JPEG files or frames, into an engine's input tensors. It must be thread-safe."""

    input_name: str  # The input that takes the items, as BYTES.
    bytes_per_item: int  # The size of one item's tensors, which counts against the server's limits.

    def load_libraries(self) -> None:
        """Import what preprocessing needs, so that a server's first request is not slow."""
        ...

    def as_items(self, value: object) -> Array | None:
        """A Python caller's input as an array of items, or None if it is an ordinary tensor."""
        ...

    def takes_frames(self, dtype: str, shape: Sequence[int]) -> bool:
        """Whether an array of this type and shape holds frames, which `as_items` splits, and is no ordinary tensor.

        Raises InputError if it can only be meant as frames, but their shape, size or number is wrong.
        """
        ...

    def count_items(self, shape: Sequence[int], max_batch: int = 0) -> int:
        """The number of items in an array of this shape. Raises InputError if the engine cannot take that many."""
        ...

    def check_items(self, items: Sequence[Item]) -> None:
        """Reject items of the wrong kind. It runs on the server's dispatch thread, so it must be fast."""
        ...

    def placeholder(self, count: int) -> Arrays:
        """Tensors of the shapes that `count` items will have, with no memory behind them."""
        ...

    def preprocess(self, item: Item, index: int, admit: Admit | None = None, lap: Lap | None = None) -> Preprocessed:
        """Make a batch of one row from a request's item. `index` is its position, for error messages.

        A profile passes `lap`, to time the steps.
        """
        ...


def contexts_of(inputs: Mapping[str, Any]) -> Contexts:
    return inputs.contexts if isinstance(inputs, Preprocessed) else ()


def item_bytes(item: Item) -> int:
    return item.nbytes if isinstance(item, np.ndarray) else len(item)


def as_tensors(batch: Arrays) -> Arrays:
    """The batch as the model's own tensors, even if it holds pixels that the engine was to normalize."""
    if not isinstance(batch, Preprocessed) or batch.normalize is None:
        return batch
    return Preprocessed({name: batch.normalize(pixels) for name, pixels in batch.items()}, batch.contexts)


def concatenate(batches: Sequence[Arrays]) -> Preprocessed:
    """Join batches along their first axis, and keep each row's context. Pixels among tensors become tensors."""
    normalizers = [batch.normalize if isinstance(batch, Preprocessed) else None for batch in batches]
    normalize = normalizers[0] if all(normalizers) else None
    if normalize is None:
        batches = [as_tensors(batch) for batch in batches]
    first = batches[0]
    if len(batches) == 1:
        return Preprocessed(first, contexts_of(first), normalize)
    contexts: list[Any] = []
    if any(map(contexts_of, batches)):
        for batch in batches:
            contexts += contexts_of(batch) or [None] * len(next(iter(batch.values())))
    joined = {name: np.concatenate([batch[name] for batch in batches]) for name in first}
    return Preprocessed(joined, contexts, normalize)
