"""One process's part in a server: what `ModelManager` asks of each."""

import gc
import logging
import time
from collections.abc import Iterable, Mapping

from trtserve.core.errors import DeviceLostError, ModelError, TrtserveError
from trtserve.server.allocator import return_freed_memory
from trtserve.server.metrics.statistics import Reports, Statistics
from trtserve.server.models.base import Model, ServerContext
from trtserve.server.models.registry import ModelRegistry
from trtserve.server.options import ServerOptions
from trtserve.server.repository.build_worker import BuildWorker
from trtserve.server.repository.load_spec import LoadSpec
from trtserve.server.repository.model_kinds import loader_for
from trtserve.server.repository.version import LogLine, Version
from trtserve.server.shared_memory import Regions, Registration

log = logging.getLogger("trtserve")
_Loaded = dict[str, tuple[Version, Model]]  # By version.


class ModelHost:
    def __init__(self, options: ServerOptions, build_worker: BuildWorker | None) -> None:
        self.registry = ModelRegistry()
        self.regions = Regions(is_allowed=options.shared_memory)
        self.server_context = ServerContext(options, self.regions, self.registry.lose_device)
        self._build_worker = build_worker
        self._served: dict[str, _Loaded] = {}
        self._prepared: _Loaded = {}
        self._draining: list[Model] = []

    def expect(self, awaited: Iterable[str], absent: Mapping[str, str]) -> None:
        self.registry.awaited, self.registry.absent = frozenset(awaited), absent
        self.registry.changed()

    def prepare(self, plan: LoadSpec) -> dict[str, list[LogLine]]:
        """Load what has changed, beside what is being served. Then `commit` or `discard` must follow."""
        served, remarks = self._served.get(plan.name, {}), {}
        for version in plan.versions:
            earlier, model = served.get(version.number, (None, None))
            if model is None or earlier != version:
                model, remarks[version.number] = self._load(
                    version, Statistics() if model is None else model.statistics
                )
            self._prepared[version.number] = version, model
        return remarks

    def commit(self, name: str) -> None:
        """Serve what was prepared, or else nothing, under this name. Then wait for the old versions' requests."""
        replaced, self._served[name], self._prepared = self._served.get(name, {}), self._prepared, {}
        self.registry.put(name, {number: model for number, (_, model) in self._served[name].items()})
        if not self._served[name]:
            del self._served[name]
        self._retire(name, replaced)

    def discard(self, name: str) -> None:
        prepared, self._prepared = self._prepared, {}
        self._retire(name, prepared)

    def release_memory(self) -> None:
        """Give back what loading took."""
        if self._build_worker is not None:
            self._build_worker.release_memory()
        gc.collect()  # A failure's traceback may hold an engine.
        return_freed_memory()

    def register(self, registration: Registration) -> tuple[int, int]:
        return self.regions.register(registration).identity

    def unregister(self, name: str) -> None:
        self.regions.unregister(name)
        self.registry.changed()  # What was learned of a request may hold a region.

    def sample_all(self, name: str, version: str, seconds: float) -> None:
        self.registry.get_engine_model(name, version).sampler.sample_all(seconds)

    def report(self) -> Reports:
        loaded = self.registry.loaded
        return {(name, number): model.report() for name in loaded for number, model in loaded[name].items()}

    def drain(self) -> None:
        """The server is stopping: end any build, and let no request wait for company."""
        if self._build_worker is not None:
            self._build_worker.shut()
        for versions in self.registry.loaded.values():
            for model in versions.values():
                model.drain()

    def close(self, deadline: float) -> bool:
        """Whether every run ended by this `time.monotonic`."""
        models = [
            *self._draining,
            *(model for versions in self.registry.loaded.values() for model in versions.values()),
        ]
        for name in self.registry.loaded:
            self.registry.put(name, {})  # A closed model must not be found.
        for model in models:
            model.close()
        unfinished = [model for model in models if not model.join(deadline)]
        return not unfinished

    def _load(self, version: Version, statistics: Statistics) -> tuple[Model, list[LogLine]]:
        started = time.monotonic()
        try:
            loaded = loader_for(version.config)(version, statistics, self.server_context, self._build_worker)
        except DeviceLostError as error:
            self.registry.lose_device(error)
            raise
        except TrtserveError:
            raise
        except Exception as error:
            log.exception("loading %r failed unexpectedly", version.name)
            raise ModelError(f"{version.file}: {type(error).__name__}: {error}") from None
        statistics.load_seconds = time.monotonic() - started
        return loaded

    def _retire(self, name: str, loaded: _Loaded) -> None:
        kept = [model for _, model in self._served.get(name, {}).values()]
        retired = [model for _, model in loaded.values() if model not in kept]
        for model in retired:
            model.close()
        earlier = [model for model in self._draining if not model.join(0)]
        self._draining = earlier + retired
        deadline = time.monotonic() + self.server_context.options.exit_timeout
        self._draining = earlier + [model for model in retired if not model.join(deadline)]


SLOW_METHODS = (ModelHost.expect, ModelHost.prepare, ModelHost.commit, ModelHost.discard, ModelHost.release_memory)
