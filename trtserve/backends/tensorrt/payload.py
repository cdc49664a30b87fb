"""The TensorRT payload: a bare plan, and what is needed to run and profile it with no graph."""

from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from trtserve.core.blob import Files
from trtserve.core.errors import EngineError
from trtserve.enginefile.container import TENSORRT_PLAN

PLAN = TENSORRT_PLAN
SETTINGS = "tensorrt/settings.json"  # Absent for a plan that another tool built.
TIMING_ONLY_NAME = "trtserve: for timing only"  # Of the network, which is all that a bare plan has to say so.


@dataclass(frozen=True)
class Step:
    """A node of the graph that was parsed."""

    op: str
    origins: tuple[str, ...]  # The user's nodes; none for a conversion that a lowering added.


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Engines store it, so fields are only ever added."""

    inputs: dict[str, str] = field(default_factory=dict)  # From the user's name to the plan's, where they differ.
    outputs: dict[str, str] = field(default_factory=dict)
    narrowed: dict[str, str] = field(default_factory=dict)  # The plan's type, where it is not the user's.
    nodes: tuple[str, ...] = ()  # The user's top-level nodes, in order.
    steps: dict[str, Step] = field(default_factory=dict)
    plugins: tuple[str, ...] = ()  # File names, for messages. They are never opened.
    version_compatible: bool = False
    hardware_compatible: bool = False
    shares_profile: bool = False
    table_rows: dict[str, int] = field(default_factory=dict)  # By input, of the table that all its values index.


SETTINGS_JSON = TypeAdapter(Settings)


def read_settings(payload: Files, origin: str) -> Settings:
    try:
        if PLAN in payload:
            return SETTINGS_JSON.validate_json(bytes(payload[SETTINGS].read())) if SETTINGS in payload else Settings()
    except ValidationError:
        pass
    raise EngineError(f"{origin} has a faulty TensorRT payload: build the engine again")
