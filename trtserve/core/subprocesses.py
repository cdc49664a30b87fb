"""Start another process of this package."""

import sys
from pathlib import Path

from trtserve.core.option_names import as_keyword, current_spelling


def python_command(module: str, function: str) -> list[str]:
    """It imports what this process would, and nothing from the working folder."""
    search = [str(Path(entry).absolute()) for entry in sys.path if entry]
    search.append(str(Path(__file__).resolve().parents[2]))
    statements = ["import sys", f"sys.path[:] = {search!a}"]
    if current_spelling() is not as_keyword:
        statements += ["from trtserve.core import option_names", "option_names.set_spelling(option_names.as_flag)"]
    statements += [f"from {module} import {function}", f"{function}()"]
    return [sys.executable, "-c", "; ".join(statements)]
