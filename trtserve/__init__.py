"""trtserve: from an ONNX model to a served engine.

The names in `__all__` are the public interface. Every submodule is private.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from trtserve.core.version import VERSION as __version__

# ONNX Runtime reads this once, when it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from trtserve.analysis.results import Analysis, LayerCost
    from trtserve.analysis.targets import list_targets
    from trtserve.bench.results import BaselineCheck, Benchmark, BenchmarkRun, EngineComparison, TuningChoice
    from trtserve.builder import Builder
    from trtserve.client.client import AsyncClient, Client
    from trtserve.commands.analyze import analyze
    from trtserve.commands.benchmark import benchmark
    from trtserve.commands.inspect import inspect
    from trtserve.commands.profile import ProfileResult, profile
    from trtserve.core.config import BuilderConfig
    from trtserve.core.errors import (
        BudgetError,
        EngineError,
        ExecutionError,
        InputError,
        ModelError,
        ServerError,
        TrtserveError,
        UnavailableError,
    )
    from trtserve.core.evidence import Evidence, Validation
    from trtserve.core.infer_result import InferResult
    from trtserve.core.info import EngineInfo
    from trtserve.core.tensors import TensorSpec
    from trtserve.core.timing import LayerTime, Profile
    from trtserve.exporters.formats import ExportResult, export
    from trtserve.graph.network import Network, Tensor
    from trtserve.runtime.engine import Engine, ExecutionContext
    from trtserve.server.server import Server
    from trtserve.validation import validate

__all__ = [
    "Analysis",
    "AsyncClient",
    "BaselineCheck",
    "Benchmark",
    "BenchmarkRun",
    "BudgetError",
    "Builder",
    "BuilderConfig",
    "Client",
    "Engine",
    "EngineComparison",
    "EngineError",
    "EngineInfo",
    "Evidence",
    "ExecutionContext",
    "ExecutionError",
    "ExportResult",
    "InferResult",
    "InputError",
    "LayerCost",
    "LayerTime",
    "ModelError",
    "Network",
    "Profile",
    "ProfileResult",
    "Server",
    "ServerError",
    "Tensor",
    "TensorSpec",
    "TrtserveError",
    "TuningChoice",
    "UnavailableError",
    "Validation",
    "__version__",
    "analyze",
    "benchmark",
    "export",
    "inspect",
    "list_targets",
    "profile",
    "validate",
]

# Each name is imported on first use, so that a client does not load ONNX Runtime, nor a server the graph tooling.
_HOMES = {
    "analysis.results": ("Analysis", "LayerCost"),
    "analysis.targets": ("list_targets",),
    "bench.results": ("BaselineCheck", "Benchmark", "BenchmarkRun", "EngineComparison", "TuningChoice"),
    "builder": ("Builder",),
    "client.client": ("AsyncClient", "Client"),
    "commands.analyze": ("analyze",),
    "commands.benchmark": ("benchmark",),
    "commands.inspect": ("inspect",),
    "commands.profile": ("ProfileResult", "profile"),
    "core.config": ("BuilderConfig",),
    "core.errors": tuple(name for name in __all__ if name.endswith("Error")),
    "core.evidence": ("Evidence", "Validation"),
    "core.infer_result": ("InferResult",),
    "core.info": ("EngineInfo",),
    "core.tensors": ("TensorSpec",),
    "core.timing": ("LayerTime", "Profile"),
    "exporters.formats": ("ExportResult", "export"),
    "graph.network": ("Network", "Tensor"),
    "runtime.engine": ("Engine", "ExecutionContext"),
    "server.server": ("Server",),
    "validation": ("validate",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"trtserve.{home}"), name)
            return globals()[name]
    raise AttributeError(f"module 'trtserve' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
