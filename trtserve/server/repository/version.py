"""One version of a model: the input of a loader."""

from dataclasses import dataclass, field
from pathlib import Path

from trtserve.core.errors import ModelError
from trtserve.core.fingerprints import Fingerprints, model_fingerprints
from trtserve.protocol.messages import Message, inference
from trtserve.server.repository.layout import InMemoryEngine

LogLine = tuple[int, str]  # A logging level and a message. Loaders return these, so that only one worker logs them.


@dataclass(frozen=True, kw_only=True)
class Version:
    """Everything that determines a loaded version. A reload skips a version that compares equal."""

    name: str
    number: str
    file: Path
    fingerprints: Fingerprints
    in_repository: bool = False
    serialized_config: bytes = b""  # Serialized, because these protobuf messages cannot be pickled.
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By output.
    warmup_files: dict[str, bytes] = field(default_factory=dict)
    engine: InMemoryEngine | None = None  # If set, it is served instead of `file`.

    @property
    def config(self) -> Message:
        return inference.ModelConfig.FromString(self.serialized_config)

    def check_unchanged(self) -> None:
        if self.engine is None and model_fingerprints(self.file) != self.fingerprints:
            raise ModelError(f"{self.file} changed while it was being loaded: load it again once it is complete")
