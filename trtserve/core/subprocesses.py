"""Start another process of this package."""

import sys
from pathlib import Path


def python_command(module: str, function: str) -> list[str]:
    """It imports what this process would, and nothing from the working folder."""
    search = [str(Path(entry).absolute()) for entry in sys.path if entry]
    search.append(str(Path(__file__).resolve().parents[2]))
    return [
        sys.executable,
        "-c",
        f"import sys; sys.path[:] = {search!a}; from {module} import {function}; {function}()",
    ]
