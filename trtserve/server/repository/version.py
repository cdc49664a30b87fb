"""One version of a model, as a loader gets it."""

from dataclasses import dataclass, field
from pathlib import Path

from trtserve.core.errors import ModelError
from trtserve.core.fingerprints import Fingerprints, model_fingerprints
from trtserve.protocol.messages import Message, inference
from trtserve.server.repository.layout import InMemoryEngine

LogLine = tuple[int, str]  # A logging level and a message. Loaders return these, so that only one worker logs them.


@dataclass(frozen=True, kw_only=True)
class Version:
    """All that goes into one version. While it stays equal, a reload has nothing to do."""

    name: str
    number: str
    file: Path
    fingerprints: Fingerprints
    in_repository: bool = False
    serialized_config: bytes = b""  # Our messages cannot be pickled.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By output.
    warmup_files: dict[str, bytes] = field(default_factory=dict)
    engine: InMemoryEngine | None = None  # If set, it is served instead of `file`.

    @property
    def config(self) -> Message:
        return inference.ModelConfig.FromString(self.serialized_config)

    def check_unchanged(self) -> None:
        if self.engine is None and model_fingerprints(self.file) != self.fingerprints:
            raise ModelError(f"{self.file} changed while it was being loaded: load it again once it is whole")
