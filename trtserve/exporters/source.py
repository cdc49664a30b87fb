"""What an export starts from."""

from pathlib import Path

from trtserve.backends.selection import CPU
from trtserve.core.config import BuilderConfig, wants_plan, with_dla_precision
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.core.progress import Journal, Progress
from trtserve.enginefile import container
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile
from trtserve.graph.network import Network
from trtserve.precision.planner import Planned
from trtserve.prepared_model import Draft, stored_network, with_stored_options


def planned_draft(
    path: Path, config: BuilderConfig, source: StrPath | None, progress: Progress | None
) -> tuple[Draft, Planned, BuilderConfig]:
    """`path` is an engine, whose plan and options are used unless `config` asks for others, or an ONNX model."""
    stored = container.read(path) if container.holds_engine(path) else None
    network = Network.from_onnx(path) if stored is None else stored_network(stored, str(path), source)
    config = config if stored is None else with_stored_options(config, stored)
    draft = Draft.of(network, config, CPU)
    if stored is not None and stored.plan and not wants_plan(config):
        draft = draft.with_stored_plan(stored, config)
        draft.check_accuracy("tensorrt")
    else:
        draft = draft.with_new_plan(with_dla_precision(config), Journal(progress))
    assert draft.planned is not None
    return draft, draft.planned, config


def described_engine(path: Path) -> EngineFile | None:
    """For a format that must name the tensors. None for an ONNX model."""
    stored = read_any(path) if container.holds_engine(path) else None
    if stored is not None and stored.info.bare_plan and not stored.info.outputs:
        raise InputError(
            f"{path} is a bare plan, which tells its inputs and outputs only to a GPU: "
            "export the engine or the ONNX model that it came from"
        )
    return stored
