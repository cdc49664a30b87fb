"""What holds for the Python API as a whole."""

import ast
import importlib.util
import inspect
import re
import textwrap

import pytest

import trtserve
from tests.manual.pages import ROOT, examples
from tests.manual.test_troubleshooting import strings_in

# These run only for a command, or put a whole command together from parts.
COMMAND_ONLY = ("cli/", "report/", "trtexec/", "doctor/", "exporters/trtexec.py", "runtime/loaded.py")


def test_each_public_name_has_an_example_and_each_method_a_docstring():
    names = [name for name in trtserve.__all__ if name != "__version__"]
    assert [name for name in names if not any(origin == name for origin, _ in examples())] == []
    undocumented = []
    for owner in filter(inspect.isclass, (getattr(trtserve, name) for name in names)):
        for node in ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0].body:
            is_public = isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.startswith("_")
            if is_public and not ast.get_docstring(node):
                undocumented.append(f"{owner.__name__}.{node.name}")
    assert undocumented == []


def test_no_submodule_shadows_a_public_name():
    assert [name for name in trtserve.__all__ if importlib.util.find_spec(f"trtserve.{name}")] == []


def test_the_reference_mentions_each_public_name():
    page = (ROOT / "docs/reference/python-api.md").read_text()
    assert [name for name in trtserve.__all__ if not re.search(rf"[`.]{name}\b", page)] == []


@pytest.fixture(scope="module")
def flags():
    import typer

    from trtserve.cli.main import app

    commands = typer.main.get_command(app).commands.values()
    return {flag for command in commands for each in command.params for flag in (*each.opts, *each.secondary_opts)}


def test_the_library_spells_no_flag_outside_a_whole_command(flags):
    """Python callers would read it. `option()` spells an option for either kind of caller."""
    found = []
    for file in (ROOT / "trtserve").rglob("*.py"):
        if not (name := file.relative_to(ROOT / "trtserve").as_posix()).startswith(COMMAND_ONLY):
            prose = [
                text for text in strings_in(file) if not re.search("trtserve |python -m ", text) and " " in text.strip()
            ]
            found += [f"{name}: {text}" for text in prose if flags.intersection(re.findall(r"--[a-z0-9-]+", text))]
    assert not found, "\n".join(found)
