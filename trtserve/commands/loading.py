"""Open an `engine` argument: an Engine, an engine file, a model file to build in memory, or a model on a server."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtserve.backends.base import LoadOptions
from trtserve.commands.keywords import is_address, path_if_any
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.files import StrPath, open_to_read
from trtserve.core.import_options import ImportOptions, ModelFile
from trtserve.core.info import SERVED_PIPELINES, EngineInfo
from trtserve.core.model_formats import is_model_folder
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.tensors import Arrays
from trtserve.core.timing import Profile
from trtserve.enginefile.bare import read_any
from trtserve.enginefile.container import EngineFile, is_engine_file
from trtserve.processing.postprocessors.base import is_detector
from trtserve.processing.preprocessors.image_transform import ImageTransform
from trtserve.runtime.engine import Engine, loaded_engine
from trtserve.runtime.loaded import LoadedEngine, load_options

if TYPE_CHECKING:
    from trtserve.client.client import Client


@dataclass(frozen=True)
class ModelHandle:
    """One interface to a local engine and to a served model."""

    info: EngineInfo
    run: Callable[..., Arrays]  # It takes the inputs, and optionally `parameters`.
    profile: Callable[..., Profile]
    sampled_profile: Callable[..., Profile] | None = None  # Only for a served engine.
    file: EngineFile | None = None  # Only for a local engine.


def load_options_for(
    engines: Sequence[object],
    device: int | None,
    plugins: StrPath | Iterable[StrPath] | None,
    allow_host_code: bool,
    cuda_graphs: bool = True,
) -> LoadOptions:
    """Check the engine arguments, and return the options for loading those that are paths."""
    for each in engines or [engines]:
        if not isinstance(each, Engine) and path_if_any(each) is None:
            raise InputError(f"expected an Engine, a path or grpc://host:port/model, not {type(each).__name__}")
    options = load_options(None, device, plugins, allow_host_code, cuda_graphs)
    if options != LoadOptions() and all(isinstance(each, Engine) or is_address(each) for each in engines):
        loader = "`trtserve serve`" if all(map(is_address, engines)) else "Engine.load"
        raise InputError(f"the engine is already loaded, so give the GPU options to {loader} instead")
    return options


def with_import_options(engines: Sequence[Engine | StrPath], options: ImportOptions) -> list[Engine | StrPath]:
    """Attach `options` to the arguments that are model files."""
    found = [ModelFile(Path(each), options) if _is_model_file(each) else each for each in engines]  # type: ignore[arg-type]
    if not any(isinstance(each, ModelFile) for each in found):
        options.refuse("an engine is already imported")
    return found


def _is_model_file(given: Engine | StrPath) -> bool:
    return not (isinstance(given, Engine) or is_address(given) or is_engine_file(Path(given)))


def check_tokenizer_use(given: Engine | StrPath, config: BuilderConfig) -> None:
    if config.tokenizer is not None and not _is_model_file(given):
        raise InputError(f"{option('tokenizer')} is for a model file, and an engine keeps its own: leave it out")


@contextmanager
def open_model(
    given: Engine | StrPath, config: BuilderConfig, options: LoadOptions, preprocess: str | None, log: BuildLog
) -> Iterator[ModelHandle]:
    """`config` applies only to a model file, and `preprocess` overrides the engine's."""
    check_tokenizer_use(given, config)
    if not is_address(given):
        context = open_engine(given, config, options, log).create_context()
        info = with_preprocessing(context.engine.info, preprocess)
        yield ModelHandle(info, context.run, context.profile, file=replace(context.engine.file, info=info))
        return
    with connect(str(given), log) as (client, model, info):
        if is_detector(info) and preprocess is not None:
            raise InputError(
                f"a served detector places its boxes by its own preprocessing: leave out {option('preprocess')}"
            )
        if info.backend in SERVED_PIPELINES:
            from trtserve.commands.served_pipelines import profile_by_requests

            profile = partial(profile_by_requests, client, model, info)
            yield ModelHandle(with_preprocessing(info, preprocess), partial(client.infer, model), profile)
            return
        yield ModelHandle(
            with_preprocessing(info, preprocess),
            partial(client.infer, model),
            partial(client.profile, model),
            partial(client.sampled_profile, model),
        )


def open_engine(given: Engine | StrPath, config: BuilderConfig, options: LoadOptions, log: BuildLog) -> LoadedEngine:
    """Load an engine file, or build a model file in memory. Add the engine's warnings to `log`."""
    if isinstance(given, Engine):
        engine = loaded_engine(given)
    elif re.match(r"[\w.-]+:\d+/", str(given)) and not Path(given).exists():
        raise InputError(f"{given} is not a file. For a served model, write grpc://{given}")
    elif is_engine_file(path := Path(given)):
        engine = LoadedEngine(read_any(path), options, str(path))
    else:
        from trtserve.builder import build_engine
        from trtserve.graph.network import import_network

        config = replace(config, device=next(iter(options.devices), None), plugins=options.plugins)
        importing = given.options if isinstance(given, ModelFile) else ImportOptions()
        importing = replace(importing, progress=log.progress).for_build(config)
        engine = build_engine(import_network(ModelFile(path, importing)), config, options, log.progress)
        for note in engine.info.notes:  # Only `build` has these two options.
            log.note(note.removesuffix(f"; see {option('max_batch')}").removesuffix(f"; see {option('profiles')}"))
    for warning in engine.info.warnings:
        log.warn(warning)
    return engine


@contextmanager
def connect(url: str, log: BuildLog) -> Iterator[tuple["Client", str, EngineInfo]]:
    """Connect to grpc://host:port/model. Yield the client, the model's name and its description."""
    from trtserve.client.client import Client
    from trtserve.client.model_metadata import describe

    address, model, credentials = _parse_url(url)
    with Client(address, **credentials) as client:
        info = describe(client, model)
        for warning in info.warnings:
            log.warn(warning)
        yield client, model, info


def with_preprocessing(info: EngineInfo, preprocess: str | None) -> EngineInfo:
    """Return `info` with other preprocessing for the image files that this process reads."""
    if preprocess is None:
        return info
    if info.text is not None:
        raise InputError(f"the engine takes text, and {option('preprocess')} is for images: leave it out")
    ImageTransform.parse(preprocess).check(info.inputs)
    return replace(info, preprocess=preprocess)


def name_of(given: Engine | StrPath) -> str:
    return loaded_engine(given).origin if isinstance(given, Engine) else os.fspath(given)


def file_behind(argument: object) -> object:
    """Replace an Engine by the file that it was loaded from, so that no report overwrites that."""
    return name_of(argument) if isinstance(argument, Engine) else argument


def check_exists(given: Engine | StrPath) -> None:
    """Reject a missing file or a malformed address, without loading or connecting."""
    if is_address(given):
        _parse_url(str(given))
    elif not (isinstance(given, Engine) or is_model_folder(Path(given))):
        open_to_read(Path(given), InputError).close()


def _parse_url(url: str) -> tuple[str, str, dict[str, str]]:
    """Return the server's address, the model's name, and the client's credentials from the environment."""
    scheme, _, rest = url.partition("://")
    address, _, model = rest.partition("/")
    if scheme not in ("grpc", "grpcs") or not model.strip("/"):
        raise InputError(f"{url!r} does not name a served model: write grpc://host:port/model, or grpcs:// for TLS")
    names = ("token", "tls_ca", "tls_cert", "tls_key") if scheme == "grpcs" else ("token",)
    credentials = {name: value for name in names if (value := os.environ.get(f"TRTSERVE_{name.upper()}"))}
    return f"{scheme}://{address}", model.strip("/"), credentials
