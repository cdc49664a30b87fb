"""Build a model into an inference engine, measure it and serve it.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtserve.core.version import VERSION

__version__ = VERSION

# ONNX Runtime reads this once, when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:  # `as` tells type checkers that a name is exported.
    from trtserve.analysis.results import Analysis as Analysis
    from trtserve.analysis.results import LayerCost as LayerCost
    from trtserve.analysis.targets import list_targets as list_targets
    from trtserve.bench.results import BaselineCheck as BaselineCheck
    from trtserve.bench.results import Benchmark as Benchmark
    from trtserve.bench.results import BenchmarkRun as BenchmarkRun
    from trtserve.bench.results import EngineComparison as EngineComparison
    from trtserve.bench.results import TuningChoice as TuningChoice
    from trtserve.builder import Builder as Builder
    from trtserve.client.async_client import AsyncClient as AsyncClient
    from trtserve.client.client import Client as Client
    from trtserve.commands.analyze import analyze as analyze
    from trtserve.commands.benchmark import benchmark as benchmark
    from trtserve.commands.inspect import inspect as inspect
    from trtserve.commands.profile import profile as profile
    from trtserve.commands.video import detect_video as detect_video
    from trtserve.core.config import BuilderConfig as BuilderConfig
    from trtserve.core.errors import BudgetError as BudgetError
    from trtserve.core.errors import EngineError as EngineError
    from trtserve.core.errors import ExecutionError as ExecutionError
    from trtserve.core.errors import InputError as InputError
    from trtserve.core.errors import ModelError as ModelError
    from trtserve.core.errors import ServerError as ServerError
    from trtserve.core.errors import TrtserveError as TrtserveError
    from trtserve.core.errors import UnavailableError as UnavailableError
    from trtserve.core.evidence import Evidence as Evidence
    from trtserve.core.evidence import Validation as Validation
    from trtserve.core.infer_result import InferResult as InferResult
    from trtserve.core.info import EngineInfo as EngineInfo
    from trtserve.core.tensors import TensorSpec as TensorSpec
    from trtserve.core.timing import LayerTime as LayerTime
    from trtserve.core.timing import Profile as Profile
    from trtserve.core.timing import ProfileResult as ProfileResult
    from trtserve.exporters.formats import ExportResult as ExportResult
    from trtserve.exporters.formats import export as export
    from trtserve.graph.network import Network as Network
    from trtserve.graph.network import Tensor as Tensor
    from trtserve.processing.postprocessors.detections import Detection as Detection
    from trtserve.processing.postprocessors.detections import detections_of as detections_of
    from trtserve.runtime.engine import Engine as Engine
    from trtserve.runtime.engine import ExecutionContext as ExecutionContext
    from trtserve.server.server import Server as Server
    from trtserve.validation import validate as validate
    from trtserve.video.results import FrameResult as FrameResult

# Each name is imported on first use, so that a client does not load ONNX Runtime, nor a server the graph tooling.
_HOMES = {
    "analysis.results": ("Analysis", "LayerCost"),
    "analysis.targets": ("list_targets",),
    "bench.results": ("BaselineCheck", "Benchmark", "BenchmarkRun", "EngineComparison", "TuningChoice"),
    "builder": ("Builder",),
    "client.async_client": ("AsyncClient",),
    "client.client": ("Client",),
    "commands.analyze": ("analyze",),
    "commands.benchmark": ("benchmark",),
    "commands.inspect": ("inspect",),
    "commands.profile": ("profile",),
    "commands.video": ("detect_video",),
    "core.config": ("BuilderConfig",),
    "core.errors": (
        *("BudgetError", "EngineError", "ExecutionError", "InputError"),
        *("ModelError", "ServerError", "TrtserveError", "UnavailableError"),
    ),
    "core.evidence": ("Evidence", "Validation"),
    "core.infer_result": ("InferResult",),
    "core.info": ("EngineInfo",),
    "core.tensors": ("TensorSpec",),
    "core.timing": ("LayerTime", "Profile", "ProfileResult"),
    "exporters.formats": ("ExportResult", "export"),
    "graph.network": ("Network", "Tensor"),
    "processing.postprocessors.detections": ("Detection", "detections_of"),
    "runtime.engine": ("Engine", "ExecutionContext"),
    "server.server": ("Server",),
    "validation": ("validate",),
    "video.results": ("FrameResult",),
}
if not TYPE_CHECKING:  # Type checkers cannot read a computed `__all__`, so they use the imports above.
    __all__ = sorted(["__version__", *(name for names in _HOMES.values() for name in names)])

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"trtserve.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'trtserve' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
