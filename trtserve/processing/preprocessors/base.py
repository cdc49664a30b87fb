"""The protocol that every preprocessor implements. `pipeline.py` chooses one for an engine."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from trtserve.core.tensors import Array, Arrays

# For each row of a batch, what preprocessing recorded for the postprocessor, such as a letterbox's offsets.
# It is None for a row that arrived as a tensor, and the sequence is empty if all did.
Contexts = Sequence[Any]


class Preprocessed(dict[str, Array]):
    """An engine's input tensors by name, with the contexts of their rows."""

    def __init__(self, tensors: Arrays, contexts: Contexts) -> None:
        super().__init__(tensors)
        self.contexts = contexts


class Preprocessor(Protocol):
    """Turns encoded items, such as JPEG files, into an engine's input tensors. It must be thread-safe."""

    input_name: str  # The input that takes the items, as BYTES.
    bytes_per_item: int  # The size of one item's tensors, which counts against the server's limits.

    def load_libraries(self) -> None:
        """Import what preprocessing needs, so that a server's first request is not slow."""
        ...

    def as_items(self, value: object) -> Array | None:
        """A Python caller's input as an array of items, or None if it is an ordinary tensor."""
        ...

    def count_items(self, shape: Sequence[int], max_batch: int = 0) -> int:
        """The number of items in an array of this shape. Raises InputError if the engine cannot take that many."""
        ...

    def check_items(self, items: Sequence[bytes]) -> None:
        """Reject items of the wrong kind. It runs on the server's dispatch thread, so it must be fast."""
        ...

    def placeholder(self, count: int) -> Arrays:
        """Tensors of the shapes that `count` items will have, with no memory behind them."""
        ...

    def preprocess(self, item: bytes, index: int) -> Preprocessed:
        """Make a batch of one row from a request's item. `index` is its position, for error messages."""
        ...


def contexts_of(inputs: Mapping[str, Any]) -> Contexts:
    return inputs.contexts if isinstance(inputs, Preprocessed) else ()


def concatenate(batches: Sequence[Arrays]) -> Preprocessed:
    """Join batches along their first axis, and keep each row's context."""
    first = batches[0]
    if len(batches) == 1:
        return Preprocessed(first, contexts_of(first))
    contexts: list[Any] = []
    if any(map(contexts_of, batches)):
        for batch in batches:
            contexts += contexts_of(batch) or [None] * len(next(iter(batch.values())))
    return Preprocessed({name: np.concatenate([batch[name] for batch in batches]) for name in first}, contexts)
