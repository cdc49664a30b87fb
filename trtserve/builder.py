"""The Builder: from a Network to an Engine."""

import hashlib
import logging
import time
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import choose
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.config import PRECISION_OPTIONS, BuilderConfig, storable_options, wants_plan
from trtserve.core.errors import ModelError
from trtserve.core.files import StrPath
from trtserve.core.progress import Journal, Progress
from trtserve.core.text import listed
from trtserve.draft import Draft, stored_network, with_stored_options
from trtserve.enginefile import container
from trtserve.enginefile.container import EngineFile
from trtserve.graph import importer, weights
from trtserve.graph.network import Network
from trtserve.precision.lowering import lower
from trtserve.precision.plan import FP16
from trtserve.precision.planner import Planned
from trtserve.precision.qdq_check import check_qdq
from trtserve.precision.store import LOWERED_WEIGHTS, plan_files, plan_tensors
from trtserve.runtime import Engine

log = logging.getLogger("trtserve")
_FP16_ON_CPU = "on the CPU, FP16 nodes round as a GPU would and run slower than FP32: this is for checking, not speed"


class Builder:
    """`progress(step, done, total)` is called during long steps; `total` is 0 where it is not known."""

    def __init__(self, *, progress: Progress | None = None) -> None:
        self._progress = progress

    def build(self, network: Network, config: BuilderConfig | None = None) -> Engine:
        """Build and load an engine. `engine.info.notes` lists what was decided on the way.

        Each of `engine.info.warnings` also goes to the logger "trtserve".
        """
        return _logged(build_engine(network, config or BuilderConfig(), LoadOptions(), self._progress))

    def rebuild(self, path: StrPath, config: BuilderConfig | None = None, *, source: StrPath | None = None) -> Engine:
        """Build an engine file again, for this machine, from the model stored in it or else from `source`.

        The engine's shape options, recipe and precision plan carry over, unless `config` has its own.
        """
        return _logged(rebuild_engine(Path(path), config or BuilderConfig(), source, self._progress))


def rebuild_engine(path: Path, config: BuilderConfig, source: StrPath | None, progress: Progress | None) -> Engine:
    stored = container.read(path)
    network, config = stored_network(stored, str(path), source), with_stored_options(config, stored)
    return build_engine(network, config, LoadOptions(), progress, plan_of=None if wants_plan(config) else stored)


def build_engine(
    network: Network,
    config: BuilderConfig,
    options: LoadOptions,
    progress: Progress | None = None,
    *,
    plan_of: EngineFile | None = None,
) -> Engine:
    started = time.perf_counter()
    backend, choice = choose(config.backend)
    draft, asked = Draft.of(network, config, backend), storable_options(config)
    backend.check(draft.prepared)
    if plan_of is not None:
        draft = draft.with_stored_plan(plan_of)
        asked |= {name: value for name, value in plan_of.options.items() if name in PRECISION_OPTIONS}
    elif wants_plan(config):
        draft = draft.with_new_plan(config, Journal(progress), backend.weight_limit())

    notes, plan = [choice, *draft.info.notes], {}
    if (planned := draft.planned) is None:
        graph = draft.prepared
        source_weights = graph_weights = weights.WeightFile.of(draft.source, graph.model)
    else:
        # Apart from the source's, so that loading the engine reads only the weights that it runs.
        graph = lower(planned.graph, planned.plan, backend.name)
        graph_weights = weights.WeightFile.of(graph.model, others=plan_tensors(planned.plan), name=LOWERED_WEIGHTS)
        source_weights, plan = weights.WeightFile.of(draft.source), dict(plan_files(planned.plan, graph_weights))
        notes += _lowering_notes(planned)
    payload, source = backend.compile(graph, graph_weights), _source_files(draft.source, source_weights)
    info = replace(
        draft.info,
        source_sha256=draft.info.source_sha256 or _digest(source),
        weight_bytes=weights.weight_bytes(graph.model),
        build_ms=(time.perf_counter() - started) * 1000,
        notes=tuple(filter(None, notes)),
    )
    try:
        return Engine(
            EngineFile(info, asked, payload, source if config.keep_source else {}, plan), options, network.name
        )
    except ModelError as error:
        if not draft.prepared.notes:
            raise
        raise ModelError(f"{error}. During the build:{listed(draft.prepared.notes)}") from None


def _lowering_notes(planned: Planned) -> list[str]:
    notes = [_FP16_ON_CPU] if planned.plan.nodes_in(FP16) else []
    if planned.plan.prequantised and (faults := check_qdq(lower(planned.graph, planned.plan, "tensorrt").model)):
        notes.append(f"TensorRT would refuse this model, in {len(faults)} place(s): {'; '.join(faults[:5])}")
    return notes


def _logged(engine: Engine) -> Engine:
    for warning in engine.info.warnings:
        log.warning("%s", warning)
    return engine


def _source_files(source: ir.Model, weight_file: weights.WeightFile) -> Files:
    graph = weights.serialise(source, weight_file)
    return {importer.SOURCE_FILE: MemoryBlob(graph.SerializeToString()), weight_file.name: weight_file.blob}


def _digest(files: Files) -> str:
    return hashlib.sha256("".join(blob.sha256 for blob in files.values()).encode()).hexdigest()
