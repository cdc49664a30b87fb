"""What is decided once for a whole server: which models are loaded, and which regions are registered.

Each change goes to every process. A load is prepared everywhere before it is served anywhere, so they never disagree.
"""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from trtserve.core.errors import InputError, ModelError, ServerError, TrtserveError
from trtserve.core.text import quoted
from trtserve.server.control.model_host import Member
from trtserve.server.control.proxy import Agent, Gone
from trtserve.server.control.worker_group import Crew, Members, ask_all, tell_all
from trtserve.server.metrics.statistics import Reports
from trtserve.server.models.registry import FAILED, LOADING
from trtserve.server.options import ServingOptions
from trtserve.server.repository.layout import find_models
from trtserve.server.repository.load_spec import Plan, make_plan
from trtserve.server.repository.loader import subject_of
from trtserve.server.shared_memory import Registration

log = logging.getLogger("trtserve")
_REPLACEMENT_SECONDS = 60


@dataclass(frozen=True)
class IndexEntry:
    name: str
    version: str = ""
    state: str = ""
    reason: str = ""


class Control:
    """Any thread may use it. Loads and unloads happen one at a time, and hold up nothing else."""

    def __init__(self, paths: Sequence[Path], options: ServingOptions) -> None:
        """Refuse at once what cannot be a list of models."""
        self.crew = Crew()
        self.plans: dict[str, Plan] = {}  # Of what is served.
        self.failures: dict[str, str] = {}  # Of each model's last load.
        self._paths, self._options = paths, options
        self._awaited = first_models(paths, options)
        self._loading = set(self._awaited)
        self._unloaded: dict[str, Plan | None] = {}  # By a call, which --watch respects.
        self._missed: set[str] = set()  # Unloaded only because their files went.
        self._regions: dict[str, tuple[Registration, tuple[int, int]]] = {}
        self._changing, self._registering = threading.Lock(), threading.Lock()
        self._is_closed = False

    def load_first_models(self) -> None:
        """A failure is recorded, not raised: one bad model does not stop the others."""
        for name in list(self._awaited):
            self.crew.wait_for_one(_REPLACEMENT_SECONDS)
            with self._changing:
                if name in self._loading:
                    self._try_to_load(name, self.crew.members)
        with self._changing:
            tell_all(self.crew.members, Member.rest)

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
        return self.crew.reports()

    def sample(self, name: str, version: str, seconds: float) -> Reports:
        if seconds:
            tell_all(self.crew.members, Member.sample_all, name, version, seconds)
        return self.reports()

    def register(self, registration: Registration) -> None:
        with self._registering:
            members, name = self.crew.members, registration.name
            try:
                identities = set(ask_all(members, Member.register, registration))
                if len(identities) != 1:
                    raise InputError(f"{registration.key!r} was replaced while it was registered: register it again")
            except TrtserveError:
                if name and name not in self._regions:
                    tell_all(members, Member.unregister, name)
                raise
            self._regions[name] = registration, identities.pop()

    def unregister(self, name: str) -> None:
        with self._registering:
            self._unregister(name)

    def admit(self, member: Agent[Member], *, needs_every_model: bool = False) -> None:
        """Bring a new process to where the others are, or raise.

        One that is alone drops a model that it cannot load. After a GPU's fault it `needs_every_model`, or the server
        would be live again with nothing to bring that model back.
        """
        ask_all([member], Member.report)  # It may be slow to start, which must hold up no load.
        with self._changing:
            for plan in list(self.plans.values()):
                self._catch_up(member, plan, needs_every_model)
            if self.plans:
                ask_all([member], Member.rest)
            self._publish([member])
            with self._registering:
                for registration, identity in list(self._regions.values()):
                    future = member.ask(Member.register, registration)
                    if not isinstance(future.exception(), Gone) and (future.exception() or future.result() != identity):
                        log.warning("the region %r is dropped, because its shared memory is gone", registration.name)
                        tell_all([member], Member.unregister, registration.name)
                        self._unregister(registration.name)
                self.crew.add(member)

    def close(self, deadline: float) -> bool:
        """Load nothing more. False if a load has not ended by this `time.monotonic`."""
        self._is_closed = True
        if is_idle := self._changing.acquire(timeout=max(0, deadline - time.monotonic())):
            self._changing.release()
        return is_idle

    def _reload(self, name: str) -> None:
        members = self.crew.members
        is_changed = self._try_to_load(name, members)
        if is_changed or name in self.failures:
            tell_all(members, Member.rest)
        if name in self.failures:
            kept = ", so what was loaded before is still served" if name in self.plans else ""
            log.error("%r failed to load%s: %s", name, kept, self.failures[name], extra={"model": name})
            raise ServerError("INVALID_ARGUMENT", f"model {name!r} failed to load{kept}: {self.failures[name]}")

    def _try_to_load(self, name: str, members: Members, *, even_if_unchanged: bool = False) -> bool:
        """Whether anything new is served."""
        self._loading.add(name)
        try:
            self._publish(members)
            plan = self._plan(name)
            if is_changed := even_if_unchanged or plan != self.plans.get(name):
                self._install(plan, members)
            self.failures.pop(name, None)
            return is_changed
        except TrtserveError as error:
            self.failures[name] = "a worker ended while it loaded the model" if isinstance(error, Gone) else str(error)
            return False
        except BaseException as error:
            if not isinstance(error, Exception):  # A signal to stop. A worker would answer only after its build.
                members = ()
            raise
        finally:
            self._loading.discard(name)
            self._publish(members)

    def _plan(self, name: str) -> Plan:
        found = find_models(self._paths)
        if self._is_closed:
            raise ModelError("the server is stopping")
        if name in found.clashes or name not in found.sources:
            raise ModelError(found.clashes.get(name, "its files are gone"))
        return make_plan(name, found.sources[name])

    def _install(self, plan: Plan, members: Members) -> None:
        name = plan.name
        if not members:
            raise ModelError("no worker is running: try again")
        try:
            remarks = ask_all(members, Member.prepare, plan)[0]
        except TrtserveError:
            tell_all(members, Member.discard, name)
            raise
        for warning in plan.warnings:
            log.warning("%r: %s", name, warning, extra={"model": name})
        for number, lines in remarks.items():
            subject = subject_of(plan, number)
            for level, line in lines:
                log.log(level, "%s: %s", subject, line, extra={"model": name, "version": number})
        self.plans[name] = plan
        self._commit(name, members)

    def _unload(self, name: str) -> None:
        self.plans.pop(name, None)
        self.failures.pop(name, None)
        self._loading.discard(name)
        self._commit(name, self.crew.members)
        tell_all(self.crew.members, Member.rest)
        log.info("%r is unloaded", name, extra={"model": name})

    def _commit(self, name: str, members: Members) -> None:
        self._awaited = [other for other in self._awaited if other != name]
        tell_all(members, Member.commit, name)
        self.crew.forget(name, but=[each.number for each in self.plans[name].versions] if name in self.plans else [])

    def _publish(self, members: Members) -> None:
        absent = dict.fromkeys(self.failures, FAILED) | dict.fromkeys(self._loading, LOADING)
        excused = self.failures if self.plans and not self._options.strict_readiness else {}
        awaited = [name for name in self._awaited if name not in excused]
        tell_all(members, Member.expect, awaited, {name: absent[name] for name in absent if name not in self.plans})

    def _catch_up(self, member: Agent[Member], plan: Plan, is_needed: bool) -> None:
        name, others = plan.name, self.crew.members
        try:
            ask_all([member], Member.prepare, plan)
            ask_all([member], Member.commit, name)
            return
        except Gone:
            raise
        except TrtserveError:
            ask_all([member], Member.discard, name)
        log.warning("a new worker cannot load %r as the others did, so all load its present files", name)
        if self._try_to_load(name, [*others, member], even_if_unchanged=True):
            tell_all(others, Member.rest)
        elif others or is_needed:
            raise ModelError(f"{name!r} failed to load: {self.failures[name]}")
        else:
            log.error("%r failed to load: %s", name, self.failures[name], extra={"model": name})
            del self.plans[name]
            self._awaited.append(name)

    def _unregister(self, name: str) -> None:
        self._regions = {other: each for other, each in self._regions.items() if name and other != name}
        tell_all(self.crew.members, Member.unregister, name)


def first_models(paths: Sequence[Path], options: ServingOptions) -> list[str]:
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


SLOW_METHODS = (Control.load, Control.unload)
