"""An engine on this machine or on a server, behind one interface."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.backends.base import LoadOptions
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.files import open_to_read
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Arrays
from trtserve.core.timing import Profile
from trtserve.processing.preprocessors.image_transform import ImageTransform
from trtserve.report import terminal

if TYPE_CHECKING:
    from trtserve.client.client import Client
    from trtserve.enginefile.container import EngineFile
    from trtserve.runtime.loaded import LoadedEngine


@dataclass(frozen=True)
class OpenTarget:
    info: EngineInfo
    run: Callable[[Arrays], Arrays]
    profile: Callable[..., Profile]
    sampled_profile: Callable[..., Profile] | None = None  # Only a server has traffic.
    file: "EngineFile | None" = None  # Only on this machine.


@contextmanager
def open_target(
    target: str, config: BuilderConfig, options: LoadOptions, recipe: str | None = None
) -> Iterator[OpenTarget]:
    """`config` applies only to an ONNX file, which is built in memory. `recipe` replaces the engine's own."""
    if not is_served(target):
        context = open_engine(Path(target), config, options).create_context()
        info = with_recipe(context.engine.info, recipe)
        yield OpenTarget(info, context.run, context.profile, file=replace(context.engine.file, info=info))
        return
    with open_served(target, options) as (client, model, info):
        yield OpenTarget(
            with_recipe(info, recipe),
            partial(client.infer, model),
            partial(client.profile, model),
            partial(client.sampled_profile, model),
        )


def with_recipe(info: EngineInfo, recipe: str | None) -> EngineInfo:
    """For reading image files in this process. The engine still gets tensors."""
    if recipe is None:
        return info
    ImageTransform.parse(recipe).check(info.inputs)
    return replace(info, preprocess=recipe)


def check_target(target: str) -> None:
    """Refuse a wrong path or address, without loading or connecting."""
    if is_served(target):
        served_model(target)
    else:
        open_to_read(Path(target), InputError).close()


def is_served(target: str) -> bool:
    return "://" in target


@contextmanager
def open_served(target: str, options: LoadOptions) -> Iterator[tuple["Client", str, EngineInfo]]:
    if options != LoadOptions():
        raise InputError("a server has already loaded its models, so give the GPU options to `trtserve serve` instead")
    from trtserve.client.client import Client
    from trtserve.client.model_metadata import describe

    address, model, access = served_model(target)
    with Client(address, **access) as client:
        info = describe(client, model)
        terminal.warn(*info.warnings)
        yield client, model, info


def served_model(target: str) -> tuple[str, str, dict[str, str]]:
    """The server's address, the model's name, and the client's keywords, which come from the environment."""
    scheme, _, rest = target.partition("://")
    address, _, model = rest.partition("/")
    if scheme not in ("grpc", "grpcs") or not model.strip("/"):
        raise InputError(f"{target!r} does not name a served model: write grpc://host:port/model, or grpcs:// for TLS")
    names = ("token", "tls_ca", "tls_cert", "tls_key") if scheme == "grpcs" else ("token",)
    access = {name: value for name in names if (value := os.environ.get(f"TRTSERVE_{name.upper()}"))}
    return f"{scheme}://{address}", model.strip("/"), access


def open_engine(path: Path, config: BuilderConfig, options: LoadOptions) -> "LoadedEngine":
    from trtserve.enginefile.bare import read_any
    from trtserve.enginefile.container import holds_engine
    from trtserve.runtime.loaded import LoadedEngine

    if holds_engine(path):
        engine = LoadedEngine(read_any(path), options, str(path))
    else:
        from trtserve.builder import build_engine
        from trtserve.graph.network import Network

        config = replace(config, device=next(iter(options.devices), None), plugins=options.plugins)
        engine = build_engine(Network.load(path), config, options)
        terminal.note(*engine.info.notes)
    terminal.warn(*engine.info.warnings)
    return engine
