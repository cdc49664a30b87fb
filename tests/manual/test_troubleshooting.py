"""The troubleshooting page quotes messages, so it must change when they do."""

import ast
import re

from tests.manual.pages import ROOT, TROUBLESHOOTING


def strings_in(file):
    """The string constants of a module, without its docstrings."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in constants if isinstance(value, str)]


def test_each_quoted_message_is_in_the_source():
    by_message = TROUBLESHOOTING.read_text().partition("## Problems with no error message")[0]
    fragments = re.findall(r"^\| `([^`]+)` \|", by_message, re.M)
    source = "\0".join(text for file in (ROOT / "trtserve").rglob("*.py") for text in strings_in(file))
    assert fragments
    assert [fragment for fragment in fragments if fragment not in source] == []
