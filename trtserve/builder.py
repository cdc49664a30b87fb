"""The Builder: from a Network to an Engine."""

import hashlib
import time
from dataclasses import asdict, fields, replace
from pathlib import Path

import onnx_ir as ir

from trtserve.analysis.shape_plan import plan_shapes
from trtserve.backends.base import LoadOptions
from trtserve.backends.selection import choose
from trtserve.core.blob import Files, MemoryBlob
from trtserve.core.config import SHAPE_OPTIONS, BuilderConfig
from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import StrPath
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import listed, quoted
from trtserve.core.version import VERSION
from trtserve.data.recipe import Recipe
from trtserve.enginefile import container
from trtserve.enginefile.container import EngineFile
from trtserve.graph import importer, weights
from trtserve.graph.network import Network
from trtserve.graph.precisions import node_precisions
from trtserve.graph.prepare import prepare
from trtserve.runtime import Engine

_SHAPE_FIELDS = (*SHAPE_OPTIONS, "max_batch")


class Builder:
    def build(self, network: Network, config: BuilderConfig | None = None) -> Engine:
        """Build and load an engine. `engine.info.notes` lists what was decided on the way."""
        return build_engine(network, config or BuilderConfig(), LoadOptions())

    def rebuild(self, path: StrPath, config: BuilderConfig | None = None, *, source: StrPath | None = None) -> Engine:
        """Build an engine file again, for this machine, from the model stored in it or else from `source`.

        The engine's shape options and recipe carry over, unless `config` has its own.
        """
        stored, config = container.read(Path(path)), config or BuilderConfig()
        if source is not None:
            network = Network.from_onnx(source)
            if network._sha256 != stored.info.source_sha256:
                raise ModelError(
                    f"{source} is not the model that {path} was built from ({stored.info.source_name!r}, SHA-256 "
                    f"{stored.info.source_sha256}): pass that one, or build {source} afresh"
                )
        elif stored.source:
            network = Network(stored.info.source_name)
            network._adopt(importer.from_stored_source(stored.source), stored.info.source_sha256)
        else:
            raise ModelError(f"{path} was built with --no-source: pass its model as --source {stored.info.source_name}")
        reshaped = any(getattr(config, name) is not None for name in _SHAPE_FIELDS)
        open_fields = {field.name for field in fields(config) if getattr(config, field.name) is None}
        inherited = open_fields.difference(_SHAPE_FIELDS if reshaped else ())
        carried = {name: value for name, value in stored.options.items() if name in inherited}
        return self.build(network, replace(config, **carried))


def build_engine(network: Network, config: BuilderConfig, options: LoadOptions) -> Engine:
    started = time.perf_counter()
    if not isinstance(network, Network):
        raise InputError(f"expected a Network, not {type(network).__name__}: import a file with Network.from_onnx")
    if not network.outputs:
        raise ModelError("the network has no output: call mark_output on a layer's result")
    recipe = None if config.preprocess is None else Recipe.parse(config.preprocess)
    backend, choice = choose(config.backend)

    source = network._model.clone()
    weights.hoist(source)
    prepared = prepare(source, backend.newest_opset())
    plan = plan_shapes(prepared, config)
    if recipe is not None:
        _check_recipe(recipe, plan.inputs)

    weight_file = weights.WeightFile.of(source, prepared.model)
    payload = backend.compile(prepared, weight_file)
    source_files = _source_files(source, weight_file)
    info = EngineInfo(
        backend=backend.name,
        built_for=backend.environment(),
        trtserve_version=VERSION,
        source_name=network.name,
        source_sha256=network._sha256 or _digest(source_files),
        weight_bytes=weights.weight_bytes(prepared.model),
        build_ms=(time.perf_counter() - started) * 1000,
        inputs=plan.inputs,
        outputs=plan.outputs,
        shape_ranges=plan.ranges,
        batching=plan.batching,
        precisions=node_precisions(prepared, plan.facts),
        preprocess=config.preprocess,
        notes=tuple(filter(None, (choice, *network._notes, *prepared.notes, *plan.notes))),
    )
    file = EngineFile(info, asdict(config), payload, source_files if config.keep_source else {})
    try:
        return Engine(file, options, network.name)
    except ModelError as error:
        if not prepared.notes:
            raise
        raise ModelError(f"{error}. During the build:{listed(prepared.notes)}") from None


def _source_files(source: ir.Model, weight_file: weights.WeightFile) -> Files:
    graph = weights.without_weights(source, weight_file.offsets_in(source))
    return {importer.SOURCE_FILE: MemoryBlob(graph.SerializeToString()), weights.WEIGHTS_FILE: weight_file.blob}


def _digest(files: Files) -> str:
    return hashlib.sha256("".join(blob.sha256 for blob in files.values()).encode()).hexdigest()


def _check_recipe(recipe: Recipe, inputs: tuple[TensorSpec, ...]) -> None:
    if len(inputs) != 1:
        names = quoted([spec.name for spec in inputs])
        raise InputError(f"--preprocess needs a model with one input, and this one has {names}: leave it out")
    recipe.geometry(inputs[0])
