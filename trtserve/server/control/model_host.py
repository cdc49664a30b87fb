"""One process's part in a server: what `Control` asks of each."""

import gc
import logging
import time
from collections.abc import Iterable, Mapping

from trtserve.core.errors import DeviceLostError, ModelError, TrtserveError
from trtserve.server.allocator import return_freed_memory
from trtserve.server.metrics.statistics import Reports, Statistics
from trtserve.server.models.engine_model import ServedModel, Surroundings
from trtserve.server.models.registry import Shelf
from trtserve.server.options import ServingOptions
from trtserve.server.repository.build_worker import Workshop
from trtserve.server.repository.load_spec import Plan, Version
from trtserve.server.repository.loader import Remark, load_version
from trtserve.server.shared_memory import Regions, Registration

log = logging.getLogger("trtserve")
_Loaded = dict[str, tuple[Version, ServedModel]]  # By version.


class Member:
    def __init__(self, options: ServingOptions, workshop: Workshop | None) -> None:
        self.shelf = Shelf()
        self.regions = Regions(is_allowed=options.shared_memory)
        self._surroundings = Surroundings(options, self.regions, self.shelf.lose_device)
        self._workshop = workshop
        self._served: dict[str, _Loaded] = {}
        self._prepared: _Loaded = {}
        self._draining: list[ServedModel] = []

    def expect(self, awaited: Iterable[str], absent: Mapping[str, str]) -> None:
        self.shelf.awaited, self.shelf.absent = frozenset(awaited), absent
        self.shelf.changed()

    def prepare(self, plan: Plan) -> dict[str, list[Remark]]:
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
        self.shelf.put(name, {number: model for number, (_, model) in self._served[name].items()})
        if not self._served[name]:
            del self._served[name]
        self._retire(name, replaced)

    def discard(self, name: str) -> None:
        prepared, self._prepared = self._prepared, {}
        self._retire(name, prepared)

    def rest(self) -> None:
        """Give back what loading took."""
        if self._workshop is not None:
            self._workshop.rest()
        gc.collect()  # A failure's traceback may hold an engine.
        return_freed_memory()

    def register(self, registration: Registration) -> tuple[int, int]:
        return self.regions.register(registration).identity

    def unregister(self, name: str) -> None:
        self.regions.unregister(name)
        self.shelf.changed()  # What was learnt of a request may hold a region.

    def sample_all(self, name: str, version: str, seconds: float) -> None:
        self.shelf.get(name, version).sampler.sample_all(seconds)

    def report(self) -> Reports:
        loaded = self.shelf.loaded
        return {(name, number): model.report() for name in loaded for number, model in loaded[name].items()}

    def hurry(self) -> None:
        """The server is stopping: end any build, and let no request wait for company."""
        if self._workshop is not None:
            self._workshop.shut()
        for versions in self.shelf.loaded.values():
            for model in versions.values():
                model.hurry()

    def close(self, deadline: float) -> bool:
        """Whether every run ended by this `time.monotonic`."""
        models = [*self._draining, *(model for versions in self.shelf.loaded.values() for model in versions.values())]
        for name in self.shelf.loaded:
            self.shelf.put(name, {})  # A closed model must not be found.
        for model in models:
            model.close()
        unfinished = [model for model in models if not model.join(deadline)]
        return not unfinished

    def _load(self, version: Version, statistics: Statistics) -> tuple[ServedModel, list[Remark]]:
        try:
            return load_version(version, statistics, self._surroundings, self._workshop)
        except DeviceLostError as error:
            self.shelf.lose_device(error)
            raise
        except TrtserveError:
            raise
        except Exception as error:
            log.exception("loading %r failed unexpectedly", version.name)
            raise ModelError(f"{version.file}: {type(error).__name__}: {error}") from None

    def _retire(self, name: str, loaded: _Loaded) -> None:
        kept = [model for _, model in self._served.get(name, {}).values()]
        retired = [model for _, model in loaded.values() if model not in kept]
        for model in retired:
            model.close()
        earlier = [model for model in self._draining if not model.join(0)]
        self._draining = earlier + retired
        deadline = time.monotonic() + self._surroundings.options.exit_timeout
        self._draining = earlier + [model for model in retired if not model.join(deadline)]


SLOW_METHODS = (Member.expect, Member.prepare, Member.commit, Member.discard, Member.rest)
