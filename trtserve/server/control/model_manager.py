"""What is decided once for a whole server: which models are loaded, and which regions are registered.

Each change goes to every process. A load is prepared everywhere before it is served anywhere, so they never disagree.
"""

import logging
import threading
import time
from dataclasses import dataclass

from trtserve.core.errors import InputError, ModelError, ServerError, TrtserveError
from trtserve.core.text import quoted
from trtserve.server.control.model_host import ModelHost
from trtserve.server.control.proxy import ProcessEndedError, Proxy
from trtserve.server.control.worker_group import ModelHosts, WorkerGroup, broadcast, call_all
from trtserve.server.metrics.statistics import Reports
from trtserve.server.models.registry import FAILED, LOADING
from trtserve.server.options import ServerOptions
from trtserve.server.repository.layout import ModelSources, find_models
from trtserve.server.repository.load_spec import LoadSpec, make_load_spec
from trtserve.server.shared_memory import Registration

log = logging.getLogger("trtserve")
_REPLACEMENT_SECONDS = 60


@dataclass(frozen=True)
class IndexEntry:
    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class ModelManager:
    """Any thread may use it. Loads and unloads happen one at a time, and hold up nothing else."""

    def __init__(self, paths: ModelSources, options: ServerOptions) -> None:
        """Refuse at once what cannot be a list of models."""
        self.workers = WorkerGroup()
        self.plans: dict[str, LoadSpec] = {}  # Of what is served.
        self.failures: dict[str, str] = {}  # Of each model's last load.
        self._paths, self._options = paths, options
        self._awaited = first_models(paths, options)
        self._loading = set(self._awaited)
        self._unloaded: dict[str, LoadSpec | None] = {}  # By a call, which --watch respects.
        self._missed: set[str] = set()  # Unloaded only because their files went.
        self._regions: dict[str, tuple[Registration, tuple[int, int]]] = {}
        self._changing, self._registering = threading.Lock(), threading.Lock()
        self._is_closed = False

    def load_first_models(self) -> None:
        """A failure is recorded, not raised: one bad model does not stop the others."""
        for name in list(self._awaited):
            self.workers.wait_for_one(_REPLACEMENT_SECONDS)
            with self._changing:
                if name in self._loading:
                    self._try_to_load(name, self.workers.hosts)
        with self._changing:
            broadcast(self.workers.hosts, ModelHost.release_memory)

    def load(self, name: str) -> None:
        with self._changing:
            if name not in (found := find_models(self._paths).sources):
                raise ServerError(
                    "NOT_FOUND", f"there is no model {name!r} to load: this server was given {quoted(found)}"
                )
            self._unloaded.pop(name, None)
            self._reload(name)

    def unload(self, name: str) -> None:
        """As in Triton, it is no fault if there is no such model."""
        with self._changing:
            self._missed.discard(name)
            if name in self.plans or name in self.failures or name in self._loading:
                self._unloaded[name] = self.plans.get(name)
                self._unload(name)

    def follow(self, name: str, *, is_there: bool) -> None:
        """Act on a change of a model's files."""
        with self._changing:
            is_known = name in self.plans or name in self.failures
            if not is_there:
                self._unloaded.pop(name, None)
                if is_known:
                    self._missed.add(name)
                    self._unload(name)
            elif is_known or name in self._missed or (self._options.start_with is None and name not in self._unloaded):
                self._missed.discard(name)
                self._reload(name)

    def index(self) -> list[IndexEntry]:
        plans, failures, unloaded = dict(self.plans), dict(self.failures), dict(self._unloaded)
        entries = []
        for name in sorted({*find_models(self._paths).sources, *plans}):
            if name in plans:
                reason = f"the last reload failed: {failures[name]}" if name in failures else ""
                entries += [IndexEntry(name, each.number, "READY", reason) for each in plans[name].versions]
            elif name in self._loading:
                entries.append(IndexEntry(name, state="LOADING"))
            elif name in failures:
                entries.append(IndexEntry(name, state="UNAVAILABLE", reason=failures[name]))
            elif plan := unloaded.get(name):
                entries += [IndexEntry(name, each.number, "UNAVAILABLE", "unloaded") for each in plan.versions]
            else:
                entries.append(IndexEntry(name))
        return entries

    def reports(self) -> Reports:
        return self.workers.reports()

    def sample(self, name: str, version: str, seconds: float) -> Reports:
        if seconds:
            broadcast(self.workers.hosts, ModelHost.sample_all, name, version, seconds)
        return self.reports()

    def register(self, registration: Registration) -> None:
        with self._registering:
            hosts, name = self.workers.hosts, registration.name
            try:
                identities = set(call_all(hosts, ModelHost.register, registration))
                if len(identities) != 1:
                    raise InputError(f"{registration.key!r} was replaced while it was registered: register it again")
            except TrtserveError:
                if name and name not in self._regions:
                    broadcast(hosts, ModelHost.unregister, name)
                raise
            self._regions[name] = registration, identities.pop()

    def unregister(self, name: str) -> None:
        with self._registering:
            self._unregister(name)

    def admit(self, model_host: Proxy[ModelHost], *, needs_every_model: bool = False) -> None:
        """Bring a new process to where the others are, or raise.

        One that is alone drops a model that it cannot load. After a GPU's fault it `needs_every_model`, or the server
        would be live again with nothing to bring that model back.
        """
        call_all([model_host], ModelHost.report)  # It may be slow to start, which must hold up no load.
        with self._changing:
            for plan in list(self.plans.values()):
                self._catch_up(model_host, plan, needs_every_model)
            if self.plans:
                call_all([model_host], ModelHost.release_memory)
            self._publish([model_host])
            with self._registering:
                for registration, identity in list(self._regions.values()):
                    future = model_host.submit(ModelHost.register, registration)
                    if not isinstance(future.exception(), ProcessEndedError) and (
                        future.exception() or future.result() != identity
                    ):
                        log.warning("the region %r is dropped, because its shared memory is gone", registration.name)
                        broadcast([model_host], ModelHost.unregister, registration.name)
                        self._unregister(registration.name)
                self.workers.add(model_host)

    def close(self, deadline: float) -> bool:
        """Load nothing more. False if a load has not ended by this `time.monotonic`."""
        self._is_closed = True
        if is_idle := self._changing.acquire(timeout=max(0, deadline - time.monotonic())):
            self._changing.release()
        return is_idle

    def _reload(self, name: str) -> None:
        hosts = self.workers.hosts
        is_changed = self._try_to_load(name, hosts)
        if is_changed or name in self.failures:
            broadcast(hosts, ModelHost.release_memory)
        if name in self.failures:
            kept = ", so what was loaded before is still served" if name in self.plans else ""
            log.error("%r failed to load%s: %s", name, kept, self.failures[name], extra={"model": name})
            raise ServerError("INVALID_ARGUMENT", f"model {name!r} failed to load{kept}: {self.failures[name]}")

    def _try_to_load(self, name: str, hosts: ModelHosts, *, even_if_unchanged: bool = False) -> bool:
        """Whether anything new is served."""
        self._loading.add(name)
        try:
            self._publish(hosts)
            plan = self._plan(name)
            if is_changed := even_if_unchanged or plan != self.plans.get(name):
                self._install(plan, hosts)
            self.failures.pop(name, None)
            return is_changed
        except TrtserveError as error:
            self.failures[name] = (
                "a worker ended while it loaded the model" if isinstance(error, ProcessEndedError) else str(error)
            )
            return False
        except BaseException as error:
            if not isinstance(error, Exception):  # A signal to stop. A worker would answer only after its build.
                hosts = ()
            raise
        finally:
            self._loading.discard(name)
            self._publish(hosts)

    def _plan(self, name: str) -> LoadSpec:
        found = find_models(self._paths)
        if self._is_closed:
            raise ModelError("the server is stopping")
        if name in found.clashes or name not in found.sources:
            raise ModelError(found.clashes.get(name, "its files are gone"))
        return make_load_spec(name, found.sources[name])

    def _install(self, plan: LoadSpec, hosts: ModelHosts) -> None:
        name = plan.name
        if not hosts:
            raise ModelError("no worker is running: try again")
        try:
            remarks = call_all(hosts, ModelHost.prepare, plan)[0]
        except TrtserveError:
            broadcast(hosts, ModelHost.discard, name)
            raise
        for warning in plan.warnings:
            log.warning("%r: %s", name, warning, extra={"model": name})
        for number, lines in remarks.items():
            subject = plan.log_name(number)
            for level, line in lines:
                log.log(level, "%s: %s", subject, line, extra={"model": name, "version": number})
        self.plans[name] = plan
        self._commit(name, hosts)

    def _unload(self, name: str) -> None:
        self.plans.pop(name, None)
        self.failures.pop(name, None)
        self._loading.discard(name)
        self._commit(name, self.workers.hosts)
        broadcast(self.workers.hosts, ModelHost.release_memory)
        log.info("%r is unloaded", name, extra={"model": name})

    def _commit(self, name: str, hosts: ModelHosts) -> None:
        self._awaited = [other for other in self._awaited if other != name]
        broadcast(hosts, ModelHost.commit, name)
        self.workers.forget(name, but=[each.number for each in self.plans[name].versions] if name in self.plans else [])

    def _publish(self, hosts: ModelHosts) -> None:
        absent = dict.fromkeys(self.failures, FAILED) | dict.fromkeys(self._loading, LOADING)
        excused = self.failures if self.plans and not self._options.strict_readiness else {}
        awaited = [name for name in self._awaited if name not in excused]
        broadcast(hosts, ModelHost.expect, awaited, {name: absent[name] for name in absent if name not in self.plans})

    def _catch_up(self, model_host: Proxy[ModelHost], plan: LoadSpec, is_needed: bool) -> None:
        name, others = plan.name, self.workers.hosts
        try:
            call_all([model_host], ModelHost.prepare, plan)
            call_all([model_host], ModelHost.commit, name)
            return
        except ProcessEndedError:
            raise
        except TrtserveError:
            call_all([model_host], ModelHost.discard, name)
        log.warning("a new worker cannot load %r as the others did, so all load its present files", name)
        if self._try_to_load(name, [*others, model_host], even_if_unchanged=True):
            broadcast(others, ModelHost.release_memory)
        elif others or is_needed:
            raise ModelError(f"{name!r} failed to load: {self.failures[name]}")
        else:
            log.error("%r failed to load: %s", name, self.failures[name], extra={"model": name})
            del self.plans[name]
            self._awaited.append(name)

    def _unregister(self, name: str) -> None:
        self._regions = {other: each for other, each in self._regions.items() if name and other != name}
        broadcast(self.workers.hosts, ModelHost.unregister, name)


def first_models(paths: ModelSources, options: ServerOptions) -> list[str]:
    found, wanted = find_models(paths), options.start_with
    for remark in found.passed_over:
        log.warning("%s", remark)
    if found.clashes:
        raise InputError(next(iter(found.clashes.values())))
    if found.empty and wanted is None and not options.watch:
        raise InputError(
            f"{found.empty[0]} holds no .engine or .onnx file, and no model such as NAME/1/model.onnx: name the "
            "model files, or give --watch or --start-empty to wait for them"
        )
    if unknown := [name for name in wanted or () if name not in found.sources]:
        raise InputError(f"--load-model names {quoted(unknown)}, expected one of {quoted(found.sources)}")
    return list(found.sources if wanted is None else dict.fromkeys(wanted))


SLOW_METHODS = (ModelManager.load, ModelManager.unload)
