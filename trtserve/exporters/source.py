"""What an export starts from."""

from pathlib import Path

from trtserve.backends.selection import CPU
from trtserve.core.config import BuilderConfig, wants_plan, with_dla_precision
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath
from trtserve.core.progress import BuildLog, Progress
from trtserve.enginefile import container
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile
from trtserve.graph.network import Network
from trtserve.precision.planner import Planned
from trtserve.prepared_model import PreparedModel, stored_network, with_stored_options


def prepare_for_export(
    path: Path, config: BuilderConfig, source: StrPath | None, progress: Progress | None
) -> tuple[PreparedModel, Planned, BuilderConfig]:
    """`path` is an engine, whose plan and options are used unless `config` asks for others, or an ONNX model."""
    stored = container.read(path) if container.holds_engine(path) else None
    network = Network.load(path) if stored is None else stored_network(stored, str(path), source)
    config = config if stored is None else with_stored_options(config, stored)
    prepared_model = PreparedModel.of(network, config, CPU)
    if stored is not None and stored.plan and not wants_plan(config):
        prepared_model = prepared_model.with_stored_plan(stored, config)
        prepared_model.check_accuracy("tensorrt")
    else:
        prepared_model = prepared_model.with_new_plan(with_dla_precision(config), BuildLog(progress))
    assert prepared_model.planned is not None
    return prepared_model, prepared_model.planned, config


def described_engine(path: Path) -> EngineFile | None:
    """For a format that must name the tensors. None for an ONNX model."""
    stored = read_any(path) if container.holds_engine(path) else None
    if stored is not None and stored.info.bare_plan and not stored.info.outputs:
        raise InputError(
            f"{path} is a bare plan, which tells its inputs and outputs only to a GPU: "
            "export the engine or the ONNX model that it came from"
        )
    return stored
