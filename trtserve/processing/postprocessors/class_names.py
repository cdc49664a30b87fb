"""Read the names of a classifier's classes, and find the outputs that they belong to."""

import csv
import json
import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from trtserve.core.errors import InputError
from trtserve.core.files import StrPath, read_limited
from trtserve.core.option_names import option
from trtserve.core.sizes import format_size
from trtserve.core.tensors import TensorSpec
from trtserve.core.text import decoded

MAX_BYTES = 2 << 20  # For all the names, which must fit in one gRPC message with the engine's other details.
_MAX_FILE_BYTES = 16 << 20
_MAX_YAML_BYTES = 1 << 20  # The parser takes seconds for each MiB.
_FORMS = "one name on each line, a list in JSON or YAML, or a mapping from each index to its name"
_LARGEST_INDEX = 100_000
_INDEX_FIRST = re.compile(r"\s*(?P<index>[0-9]{1,7})(?:\s*[:,;=]\s*|\s+-\s+|[.)]?\s+)(?P<name>\S.*)")
_INDEX_LAST = re.compile(r"(?P<name>.*[^\s:,;=])[\s:,;=]{1,9}(?P<index>[0-9]{1,7})\s{0,9}")
_JSON_START = re.compile(r'\s*[\[{]\s*"')
_YAML_START = re.compile(r"\s*(?:\{|\[\s*['\n]|- |---)|.*?^names\s*:", re.DOTALL | re.MULTILINE)
_LABEL_MAP = re.compile(r"^\s*item\s*:?\s*\{", re.MULTILINE)


def read_class_names(given: StrPath | Sequence[str]) -> tuple[str, ...]:
    is_file = isinstance(given, str | PathLike)
    origin, names = (str(given), _from_file(Path(str(given)))) if is_file else ("class_names", given)
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names) or not any(names):
        raise InputError(f"{origin} holds no class names: give {_FORMS if is_file else 'a list of strings'}")
    cleaned = tuple(" ".join(name.encode(errors="replace").decode().split()) for name in names)
    if sum(len(name.encode()) + 1 for name in cleaned) > MAX_BYTES:
        raise InputError(f"the names in {origin} take over {format_size(MAX_BYTES)}: shorten them")
    return cleaned


def classes_of(shape: Sequence[int] | None) -> int:
    """The number of classes in an output of scores, such as [N, 1000] or [1, 1000, 1, 1]. 0 for any other shape."""
    sizes = [size for size in (shape[1:] or shape) if size != 1] if shape else []
    return sizes[0] if len(sizes) == 1 and sizes[0] > 1 else 0


def named_outputs(outputs: Sequence[TensorSpec], names: Sequence[str]) -> list[str]:
    """The outputs that have one score for each class name."""
    scores = [spec for spec in outputs if spec.dtype not in ("string", "bool")]
    return [spec.name for spec in scores if names and classes_of(spec.shape) == len(names)]


def check_class_names(outputs: Sequence[TensorSpec], names: Sequence[str]) -> list[str]:
    """Refuse names that do not match a classifier's outputs, since every class could be misnamed. Returns notes."""
    if not names or named_outputs(outputs, names):
        return []
    if all(counts := [classes_of(spec.shape) for spec in outputs]):
        hint = ". One list may have a background class or a heading" * (min(abs(len(names) - n) for n in counts) == 1)
        raise InputError(
            f"there are {len(names):,} class names, and output {outputs[0].name!r} has {counts[0]:,} classes: "
            f"give {option('class_names')} one name for each{hint}"
        )
    return [f"no output is one score for each of the {len(names):,} class names, so only exports will use them"]


def _from_file(path: Path) -> Any:
    text = decoded(read_limited(path, _MAX_FILE_BYTES, InputError)).removesuffix("\x1a")  # DOS's end-of-file mark.
    if "\0" in text or "\ufffd" in text:
        raise InputError(f"{path} is not text in a known encoding: save it as UTF-8, with {_FORMS}")
    text, suffix = text.replace("\r\n", "\n").replace("\r", "\n"), path.suffix.lower()
    if suffix == ".json" or _JSON_START.match(text):
        try:
            return _from_document(json.loads(text), path)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not JSON ({error}), expected {_FORMS}") from None
    if suffix in (".yaml", ".yml") or _YAML_START.match(text):
        return _from_document(_parse_yaml(text, path), path)
    if _LABEL_MAP.search(text):
        raise InputError(f"{path} is a TensorFlow label map, whose ids may or may not be the indices: give {_FORMS}")
    # Only empty lines at the end are dropped: one in the middle is a class with no name.
    return _from_lines(text.rstrip().split("\n"), path)


def _parse_yaml(text: str, path: Path) -> Any:
    import yaml

    if len(text) > _MAX_YAML_BYTES:
        raise InputError(f"{path} is over {format_size(_MAX_YAML_BYTES)} of YAML: give one name on each line")
    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only strings, so a class may be called `no` or `007`.
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML ({' '.join(str(error).split())[:200]}), expected {_FORMS}") from None


def _from_document(document: Any, path: Path) -> Any:
    if isinstance(document, dict):  # The keys are those of Hugging Face's config.json and Ultralytics' data.yaml.
        document = document.get("id2label", document.get("names", document))
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if document.keys() != set(map(str, range(len(document)))):
        raise InputError(f"{path} is not keyed by every index from 0, expected {_FORMS}")
    entries = (document[str(index)] for index in range(len(document)))
    return [entry[-1] if isinstance(entry, list) and entry else entry for entry in entries]  # Keras: [id, name].


def _from_lines(lines: list[str], path: Path) -> list[str]:
    if len(set(lines)) == 1 and ";" in lines[0]:  # DeepStream's format: "a;b;c", on one line per output.
        return lines[0].removesuffix(";").split(";")
    filled = [line for line in lines if line.strip()]
    if rows := _indexed_rows(_name_column(filled), _INDEX_FIRST):
        indices = {index for index, _ in rows}
        if 0 not in indices or len(indices) < len(rows) or max(indices) > max(_LARGEST_INDEX, len(rows)):
            raise InputError(
                f"each line of {path} starts with a number, but those repeat, skip far ahead or do not start at 0: "
                "number the classes from 0, or give a JSON list if the numbers belong to the names"
            )
    else:
        rows = _indexed_rows(filled, _INDEX_LAST)
        if not rows or sorted(index for index, _ in rows) != list(range(len(rows))):
            return lines
    by_index = dict(rows)
    return [by_index.get(index, "") for index in range(max(by_index) + 1)]


def _name_column(lines: list[str]) -> list[str]:
    """Reduce a CSV table with several columns, such as AudioSet's, to its index and name columns."""
    headings = lines[0].lower().split(",") if lines else []
    named = [place for place, heading in enumerate(headings) if "name" in heading]
    if len(headings) < 3 or len(named) != 1 or not all(map(_INDEX_FIRST.fullmatch, lines[1:])):
        return lines
    return [f"{row[0]},{''.join(row[named[0] :][:1])}" for row in csv.reader(line[:1000] for line in lines)]


def _indexed_rows(lines: list[str], form: re.Pattern[str]) -> list[tuple[int, str]]:
    """The index and name of each line, or nothing unless all lines but a heading match `form`."""
    matches = [form.fullmatch(line) for line in lines]
    rows = [(int(each["index"]), _unquoted(each["name"].strip())) for each in matches if each is not None]
    may_have_heading = len(rows) > 1 and any(index == 0 for index, _ in rows)
    # If the names repeat without their numbers, as in "30 km/h" and "50 km/h", the numbers are not indices.
    is_distinct = len({name for _, name in rows}) >= 0.8 * len(rows)
    return rows if is_distinct and None not in matches[may_have_heading:] else []


def _unquoted(name: str) -> str:
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"" else name
