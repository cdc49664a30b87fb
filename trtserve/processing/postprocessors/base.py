"""The protocol that every postprocessor implements. `pipeline.py` chooses one for an engine."""

from dataclasses import dataclass
from typing import Protocol

from trtserve.core.tensors import Array, TensorSpec
from trtserve.processing.preprocessors.base import Contexts


class Postprocessor(Protocol):
    """Turns an engine's output tensors into the outputs that a user gets. It must be thread-safe."""

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs that `postprocess` returns, which a server reports as the model's."""
        ...

    def postprocess(self, outputs: dict[str, Array], contexts: Contexts) -> dict[str, Array]:
        """Process one request's outputs. `contexts` comes from the preprocessing of that same request."""
        ...


@dataclass(frozen=True)
class RawOutputs:
    """The postprocessor that returns an engine's outputs unchanged."""

    outputs: tuple[TensorSpec, ...]

    def postprocess(self, outputs: dict[str, Array], contexts: Contexts) -> dict[str, Array]:
        return outputs
