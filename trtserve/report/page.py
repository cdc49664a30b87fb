"""Render an HTML report as one file that works offline. Every value is escaped, since names come from models."""

from pathlib import Path
from typing import Any

from trtserve.core.files import atomic_write
from trtserve.core.text import printable
from trtserve.core.version import VERSION


def write_page(path: Path, template: str, **values: Any) -> None:
    import jinja2  # Imported here, since most runs write no page.

    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["printable"] = printable
    content = pages.get_template(template).render(version=VERSION, **values)
    with atomic_write(path) as file:
        file.write(content.encode(errors="replace"))
