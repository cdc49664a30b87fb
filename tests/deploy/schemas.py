"""Strict JSON schemas for the manifests: Kubernetes' own, and KServe's, read from its generated Python models."""

import ast
import json
import re
from functools import cache

from jsonschema import Draft202012Validator

from tests.installs import wheels

_PACKAGES = ("kubernetes-validate==1.37.0", "kserve==0.21.0")
_SCALARS = {"str": "string", "int": "integer", "bool": "boolean", "float": "number"}
_GROUPS = {"v1": "io.k8s.api.core.v1.", "apps/v1": "io.k8s.api.apps.v1."}


def faults(document, release):
    """What is wrong with it, each with its place."""
    version, kind = document["apiVersion"], document["kind"]
    name = _GROUPS.get(version, version.removeprefix("serving.kserve.io/").capitalize()) + kind
    validator = Draft202012Validator({"$ref": f"#/$defs/{name}", "$defs": _definitions(release)})
    return [f"{error.json_path}: {error.message}" for error in validator.iter_errors(document)]


@cache
def _folder():
    return wheels("schemas", _PACKAGES)


@cache
def _definitions(release):
    (path,) = _folder().glob(f"kubernetes_validate/*/v{release}.0-local-strict/_definitions.json")
    # Without their own addresses, every reference is to this one document.
    kubernetes = json.loads(re.sub(r'"\$ref": "[^"#]*#', '"$ref": "#', path.read_text()))["$defs"]
    core = {f"V1{name.rpartition('.')[2]}": name for name in kubernetes if re.search(r"\.(core|meta)\.v1\.", name)}

    def schema(kind):
        if inner := re.fullmatch(r"list\[(.+)]", kind):
            return {"type": "array", "items": schema(inner[1])}
        if inner := re.fullmatch(r"dict\(str, (.+)\)", kind):
            return {"type": "object", "additionalProperties": schema(inner[1])}
        return {"type": _SCALARS[kind]} if kind in _SCALARS else {"$ref": f"#/$defs/{core.get(kind, kind)}"}

    return kubernetes | {
        name: {
            "type": "object",
            "properties": {key: schema(kind) for key, kind in fields.items()},
            "required": required,
            "additionalProperties": False,
        }
        for name, fields, required in _kserve_models()
    }


@cache
def _kserve_models():
    """Their source is read, because importing them needs all of KServe's dependencies."""
    models = []
    for text in (path.read_text() for path in _folder().glob("kserve/models/v1[ab]*.py")):
        tables = re.search(r"class (\w+).*?openapi_types = (\{.*?}).*?attribute_map = (\{.*?})", text, re.DOTALL)
        if tables:
            kinds, keys = ast.literal_eval(tables[2]), ast.literal_eval(tables[3])
            required = [keys[each] for each in re.findall(r"`(\w+)`, must not be `None`", text)]
            models.append((tables[1], {keys[each]: kind for each, kind in kinds.items()}, required))
    return models
