"""The CPU backend. Each part is imported when it is first used, so that serving loads no graph tooling."""

from typing import TYPE_CHECKING

from trtserve.backends.base import Availability, Executable, LoadOptions
from trtserve.core.blob import Files
from trtserve.core.info import EngineInfo
from trtserve.core.machine import usable_cores

if TYPE_CHECKING:
    from trtserve.graph.prepare import Prepared
    from trtserve.graph.weights import WeightFile


class CpuBackend:
    name = "cpu"

    def probe(self) -> Availability:
        try:
            version = self.environment()["onnxruntime"]
        except ImportError as error:
            return Availability(False, f"ONNX Runtime does not import ({error}): run `pip install onnxruntime`")
        return Availability(True, f"ONNX Runtime {version} on {usable_cores()} cores")

    def environment(self) -> dict[str, str]:
        import onnxruntime

        return {"onnxruntime": onnxruntime.__version__}

    def newest_opset(self) -> int:
        from trtserve.backends.cpu.compiler import newest_opset

        return newest_opset()

    def weight_limit(self) -> int:
        from trtserve.backends.cpu.saturation import saturates

        return 64 if saturates() else 127  # 2 x 255 x 64 still fits in 16 bits.

    def check(self, prepared: "Prepared") -> None:
        from trtserve.backends.cpu.compiler import refuse_unknown_operators

        refuse_unknown_operators(prepared)

    def compile(self, prepared: "Prepared", weights: "WeightFile") -> Files:
        from trtserve.backends.cpu.compiler import compile_model

        return compile_model(prepared, weights)

    def load(self, payload: Files, info: EngineInfo, options: LoadOptions) -> Executable:
        from trtserve.backends.cpu.executable import CpuExecutable

        return CpuExecutable(payload, info, options)
