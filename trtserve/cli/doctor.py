"""The `trtserve doctor` command."""

from dataclasses import asdict
from typing import Annotated

import typer

from trtserve.cli.options import VERDICT_FAILED, Device, Json, switch
from trtserve.core.errors import InputError

_SelfTest = Annotated[
    bool, switch("--self-test", "Build and run small models here, and print a report for a bug tracker.")
]


def doctor(self_test: _SelfTest = False, device: Device = None, json: Json = False) -> None:
    """Show the backends, devices and libraries of this machine."""
    from trtserve.doctor.self_test import FAILED, run_self_test
    from trtserve.doctor.system_info import collect_system_info
    from trtserve.report import doctor as views
    from trtserve.report import terminal

    if device is not None and not self_test:
        raise InputError("--device would have no effect without --self-test: add it")
    system = collect_system_info()
    if not self_test:
        if json:
            terminal.show_json(asdict(system))
        else:
            views.show_system_info(system)
        return
    test = run_self_test(system, device, views.show_check_progress)
    if json:
        terminal.show_json(views.self_test_document(test))
    else:
        print(views.self_test_text(test), flush=True)
    if test.count(FAILED):
        raise typer.Exit(VERDICT_FAILED)
