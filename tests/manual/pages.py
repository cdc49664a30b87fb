"""The manual's pages, and the steps in them that a reader without a GPU can take."""

import inspect
import re
import textwrap
from functools import cache
from pathlib import Path

import trtserve

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GETTING_STARTED = ROOT / "docs/tutorials/getting-started.md"
TROUBLESHOOTING = ROOT / "docs/troubleshooting.md"
NOT_RUN = {
    r"trtserve build .*--dla-core|trtserve serve .*--device": "needs a GPU",
    r"scripts/(demo|test)|python3 -m venv|pip install|\. \S+/activate": ".ci/run installs and runs these itself",
    r"(MODELS=\S+ )?docker |kubectl |sudo |journalctl |/usr/bin/python3 ": "changes a machine: see tests/deploy",
    r"curl 192\.0\.2\.7": "runs on a second machine",
    r"TRTSERVE_TOKEN=|OPTIONS=": "a file's content",
    r"python (scripts|\.\./shared)/": "a benchmark",
}


def blocks(page):
    """Each command or program, with its language."""
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.S | re.M):
        if language == "python":
            yield language, text
        else:
            yield from ((language, line) for line in text.replace("\\\n", "").splitlines() if line.strip())


def steps(page):
    return [(kind, text) for kind, text in blocks(page) if not any(re.match(each, text) for each in NOT_RUN)]


@cache
def examples():
    """Each `Example:` section in the docstrings of a public name and its methods, with that name."""
    found = []
    for name in trtserve.__all__:
        public = getattr(trtserve, name)
        methods = [each for key, each in vars(public).items() if key[0] != "_"] if inspect.isclass(public) else []
        for text in (inspect.cleandoc(each.__doc__ or "") for each in (public, *methods)):
            found += [
                (name, textwrap.dedent(code)) for code in re.findall(r"^Example:\n((?: {4}.*\n?|\n)+)", text, re.M)
            ]
    return found
