"""Run the self-test on every available backend, each in its own child process."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from trtserve.core.errors import UnavailableError
from trtserve.core.option_names import option
from trtserve.core.progress import Progress
from trtserve.doctor import isolation
from trtserve.doctor.anonymize import anonymized
from trtserve.doctor.system_info import BackendStatus, SystemInfo

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
_CHECKS = "trtserve.doctor.checks.suite:CheckSuite"
_SECONDS_FOR_A_CHECK = 900  # A check builds one small engine at most, which takes a Jetson about a minute.


@dataclass(frozen=True)
class CheckResult:
    backend: str
    name: str
    status: str
    detail: str  # What was measured, why it was skipped, or the error.
    log: tuple[str, ...] = ()


@dataclass(frozen=True)
class SelfTestReport:
    """The results of the self-test, anonymized so that they can be published."""

    system: SystemInfo
    device: int
    checks: list[CheckResult]

    def count(self, status: str) -> int:
        return sum(check.status == status for check in self.checks)


def run_self_test(system: SystemInfo, device: int | None, progress: Progress) -> SelfTestReport:
    if device is not None and device >= len(system.gpus):
        found = ", ".join(f"{index} ({name})" for index, name in enumerate(system.gpus))
        keyword = option("device")
        remedy = f"give {keyword} one of {found}" if found else f"leave {keyword} out, since no GPU was found"
        raise UnavailableError(f"there is no GPU {device}: {remedy}")
    checks = [each for state in system.backends for each in _test(system, state, device or 0, progress)]
    return anonymized(SelfTestReport(system, device or 0, checks))


def _test(system: SystemInfo, state: BackendStatus, device: int, progress: Progress) -> Iterator[CheckResult]:
    if not (state.usable or state.can_build):
        should_work = state.name == "cpu" or (system.gpus and system.version_of(state.name))
        yield CheckResult(state.name, "every check", FAILED if should_work else SKIPPED, state.detail)
        return

    def report(check: str, done: int, total: int) -> None:
        progress(f"{state.name}: {check}", done, total)

    with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
        arguments = {"backend": state.name, "device": device, "folder": folder, "can_run": state.usable}
        for result in isolation.run_steps(_CHECKS, arguments, _SECONDS_FOR_A_CHECK, report):
            if result.error is not None:
                yield CheckResult(state.name, result.name, FAILED, result.error, result.log)
            else:
                status = SKIPPED if result.skipped else PASSED
                yield CheckResult(state.name, result.name, status, result.skipped or result.value)
    if not state.usable:
        yield CheckResult(state.name, "every run", SKIPPED, f"engines were only built: {state.detail}")
