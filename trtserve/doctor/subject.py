"""The backend under test, and the engines that it has built so far."""

from pathlib import Path

from trtserve.backends.cpu.library import onnxruntime_problem
from trtserve.backends.cuda.interface import Device
from trtserve.backends.tensorrt.backend import open_device
from trtserve.backends.tensorrt.library import load_library
from trtserve.backends.tensorrt.release import TENSORRT, Release
from trtserve.builder import Builder
from trtserve.core.config import BuilderConfig
from trtserve.doctor.models import NON_ZERO, Model
from trtserve.doctor.steps import CheckError, NotApplicableError
from trtserve.graph.network import Network
from trtserve.runtime.engine import Engine, ExecutionContext


class Subject:
    def __init__(self, backend: str, index: int | None, folder: Path) -> None:
        """`index` is the GPU's, and None where none is used. Every file goes in `folder`."""
        self.backend, self.index, self.folder = backend, index, folder
        self._engines: dict[Model, Engine | None] = {}

    @property
    def release(self) -> Release | None:
        return None if self.backend == "cpu" else load_library(self.backend).release

    @property
    def device(self) -> Device:
        assert self.index is not None
        return open_device(self.index)

    def config(self, model: Model) -> BuilderConfig:
        timing_cache = self.folder / "timing.cache" if self.backend == TENSORRT else False
        # The checks compare answers themselves, and more closely than a build does.
        options = {"timing_cache": timing_cache, "verify": False, **model.options}
        return BuilderConfig(backend=self.backend, device=self.index, **options)

    def engine(self, model: Model) -> Engine:
        if model is NON_ZERO and self.release and "NonZero" in self.release.unbuildable_operators:
            raise NotApplicableError(f"{self.release} has no NonZero")
        if "calib" in model.options and onnxruntime_problem():
            raise NotApplicableError("calibration needs ONNX Runtime, which does not start")
        if model not in self._engines:
            self._engines[model] = None
            self._engines[model] = Builder().build(Network.from_onnx(model.onnx()), self.config(model))
        if (engine := self._engines[model]) is None:
            raise CheckError("its engine failed to build in an earlier check")
        return engine

    def context(self, model: Model) -> ExecutionContext:
        return self.engine(model).create_context()

    def saved(self, model: Model) -> Path:
        path = self.folder / "model.engine"
        self.engine(model).save(path)
        return path
