"""Run the checks on every backend that this machine has, each backend in a process of its own."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from trtserve.core.errors import UnavailableError
from trtserve.core.progress import Progress
from trtserve.doctor import isolation
from trtserve.doctor.examination import BackendState, Findings
from trtserve.doctor.privacy import anonymous
from trtserve.doctor.steps import Ending

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_CHECKS = "trtserve.doctor.checks:Checks"
_SECONDS_FOR_A_CHECK = 900  # A check builds one small engine at most, which takes a Jetson about a minute.


@dataclass(frozen=True)
class Outcome:
    backend: str
    name: str
    status: str
    detail: str  # What was measured, why it was skipped, or the error.
    log: tuple[str, ...] = ()


@dataclass(frozen=True)
class SelfTest:
    """It names no user, host or home folder."""

    findings: Findings
    device: int
    checks: list[Outcome]

    def count(self, status: str) -> int:
        return sum(check.status == status for check in self.checks)


def run_self_test(findings: Findings, device: int | None, progress: Progress) -> SelfTest:
    if device is not None and device >= len(findings.gpus):
        found = ", ".join(f"{index} ({name})" for index, name in enumerate(findings.gpus))
        remedy = f"give --device one of {found}" if found else "leave --device out, since none was found"
        raise UnavailableError(f"there is no GPU {device}: {remedy}")
    checks = [each for state in findings.backends for each in _test(findings, state, device or 0, progress)]
    return anonymous(SelfTest(findings, device or 0, checks))


def _test(findings: Findings, state: BackendState, device: int, progress: Progress) -> Iterator[Outcome]:
    if not (state.usable or state.can_build):
        should_work = state.name == "cpu" or (findings.gpus and findings.version_of(state.name))
        yield Outcome(state.name, "every check", FAILED if should_work else SKIPPED, state.detail)
        return

    def report(check: str, done: int, total: int) -> None:
        progress(f"{state.name}: {check}", done, total)

    with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
        arguments = {"backend": state.name, "device": device, "folder": folder, "can_run": state.usable}
        for ending in isolation.run_steps(_CHECKS, arguments, _SECONDS_FOR_A_CHECK, report):
            yield _outcome(state.name, ending)
    if not state.usable:
        yield Outcome(state.name, "every run", SKIPPED, f"engines were only built: {state.detail}")


def _outcome(backend: str, ending: Ending) -> Outcome:
    if ending.error is not None:
        return Outcome(backend, ending.name, FAILED, ending.error, ending.log)
    return Outcome(backend, ending.name, SKIPPED if ending.skipped else PASSED, ending.skipped or ending.value)
