"""Print the reports of `doctor` and `doctor --self-test`."""

import re
import sys
from dataclasses import asdict
from typing import Any

from rich.console import RenderableType

from trtserve.core.sizes import format_size
from trtserve.core.text import printable
from trtserve.doctor.self_test import FAILED, PASSED, SKIPPED, SelfTestReport
from trtserve.doctor.system_info import GpuInfo, SystemInfo
from trtserve.report import terminal

_LONGEST_LOG_LINE = 400


def show_system_info(found: SystemInfo) -> None:
    backends = [
        (each.name, "yes" if each.usable else "build only" if each.can_build else "no", _brief(each.detail, found))
        for each in found.backends
    ]
    choice = f"--backend auto picks {found.auto.backend or 'nothing'}, because {_brief(found.auto.reason, found)}"
    parts: list[RenderableType] = [terminal.facts(_facts(found)), ""]
    terminal.show(*parts, terminal.table(("Backend", "Usable", "Detail"), backends), "", terminal.text(choice))
    for fix in found.fixes:  # Fixes come last to stand out, and are not wrapped, so that a command can be copied.
        terminal.show("", terminal.text("To fix", "bold red"))
        print(*_lines(fix), sep="\n", flush=True)


def show_check_progress(check: str, done: int, total: int) -> None:
    print(f"[{done + 1}/{total}] {check}", file=sys.stderr, flush=True)


def self_test_document(test: SelfTestReport) -> dict[str, Any]:
    counts = {status: test.count(status) for status in (PASSED, FAILED, SKIPPED)}
    checks = [asdict(check) for check in test.checks]
    return asdict(test.system) | {"self_test": {"device": test.device, **counts, "checks": checks}}


def self_test_text(test: SelfTestReport) -> str:
    """Format the report as one fenced code block, so that a bug tracker keeps its columns and ignores markup."""
    found = test.system
    facts = [*_facts(found), *([("Tested GPU", str(test.device))] if len(found.gpus) > 1 else [])]
    width = max(len(label) for label, _ in facts)
    lines = ["trtserve doctor --self-test", "", *(f"{label:{width}}  {printable(value)}" for label, value in facts)]
    for backend in dict.fromkeys(check.backend for check in test.checks):
        checks = [check for check in test.checks if check.backend == backend]
        width = max(len(check.name) for check in checks)
        lines += ["", f"Backend {backend}"]
        for check in checks:
            status = check.status.upper() if check.status == FAILED else check.status
            first, *rest = _lines(_brief(check.detail, found))
            lines += [f"  {status:7}  {check.name:{width}}  {first}", *(f"{'':11}{line}" for line in rest)]
            lines += [f"{'':11}| {printable(line)[:_LONGEST_LOG_LINE]}" for line in check.log]
    for fix in found.fixes:
        lines += ["", "To fix", *_lines(fix)]
    lines += ["", ", ".join(f"{test.count(status)} {status}" for status in (PASSED, FAILED, SKIPPED))]
    body = "\n".join(lines)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", body))])
    return f"{fence}text\n{body}\n{fence}"


def _facts(found: SystemInfo) -> list[tuple[str, str]]:
    gpus = [(f"GPU {gpu.index}", _describe(gpu)) for gpu in found.devices]
    driver = [found.driver, found.driver_cuda and f"for CUDA {found.driver_cuda}"]
    has_dla = found.dla_cores or found.usable_dla_cores
    dla = f"{found.dla_cores} in the hardware, {found.usable_dla_cores} usable by TensorRT" if has_dla else "0"
    rows = [
        ("trtserve", f"{found.trtserve} on Python {found.python}, {found.platform}"),
        ("Board", found.board),
        *(gpus or [("GPUs", ", ".join(found.gpus) or "none")]),
        ("Driver", " ".join(filter(None, driver)) or "none"),
        ("CUDA library", found.cuda_library or "none in use"),
        ("JetPack", found.jetpack or "not a Jetson"),
        ("Power mode", found.power_mode),
        ("DLA cores", dla),
        ("TensorRT", found.tensorrt or "not installed"),
        ("TensorRT-RTX", found.tensorrt_rtx or "not installed"),
        ("Libraries", ", ".join(f"{name} {version or 'missing'}" for name, version in found.libraries.items())),
    ]
    return [(label, value) for label, value in rows if value]


def _describe(gpu: GpuInfo) -> str:
    if gpu.memory_bytes is None:
        return gpu.name
    kind = "integrated" if gpu.integrated else "discrete"
    return f"{gpu.name}, compute capability {gpu.compute_capability}, {format_size(gpu.memory_bytes)}, {kind}"


def _brief(detail: str, found: SystemInfo) -> str:
    """Replace a fix that is repeated in `detail` with a reference to the "To fix" section."""
    for fix in found.fixes:
        detail = detail.replace(fix, 'see "To fix" below')
    return detail


def _lines(text: str) -> list[str]:
    return [printable(line) for line in text.split("\n")]
