"""The CPU backend. Its modules are imported on first use, so that serving loads no graph tooling.

Those modules import ONNX Runtime, so `library.load_onnxruntime` must succeed first.
"""

from typing import TYPE_CHECKING

from trtserve.backends.base import Availability, CompileJob, Executable, LoadOptions
from trtserve.backends.cpu.library import load_onnxruntime, onnxruntime_problem
from trtserve.core.blob import Files
from trtserve.core.config import TUNING_OPTIONS, BuilderConfig, given_options
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores

if TYPE_CHECKING:
    from trtserve.graph.weights import WeightFile


class CpuBackend:
    name = "cpu"

    def probe(self) -> Availability:
        if problem := onnxruntime_problem():
            return Availability(False, problem)
        return Availability(True, f"ONNX Runtime {load_onnxruntime().__version__} on {usable_cores()} cores")

    def environment(self, device: int | None) -> dict[str, str]:
        return {"onnxruntime": load_onnxruntime().__version__}

    def lowering(self, config: BuilderConfig) -> str:
        return "cpu"

    def weight_limit(self) -> int:
        from trtserve.backends.cpu.saturation import SAFE_WEIGHT, saturates

        return SAFE_WEIGHT if saturates() else 127

    def check(self, job: CompileJob) -> None:
        from trtserve.backends.cpu.operators import refuse_unknown_operators

        refuse_unknown_operators(job.graph)

    def compile(self, job: CompileJob, weights: "WeightFile") -> tuple[Files, EngineInfo]:
        from trtserve.backends.cpu.compiler import compile_model

        if ignored := given_options(job.config, *TUNING_OPTIONS):
            job.build_log.note(f"the CPU backend ignores {ignored}, which only TensorRT uses")
        return compile_model(job.graph, weights), job.info

    def load(self, payload: Files, info: EngineInfo, options: LoadOptions, origin: str) -> Executable:
        from trtserve.backends.cpu.executable import CpuExecutable

        return CpuExecutable(payload, info, options)
