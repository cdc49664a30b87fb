"""The models that a server was given, and the state of each."""

import logging
from collections.abc import Mapping
from pathlib import Path

from trtserve.backends.base import LoadOptions
from trtserve.core.errors import ServerError, TrtserveError
from trtserve.core.text import quoted
from trtserve.serving.loading import open_engine
from trtserve.serving.model import MODEL_VERSION, ServedModel
from trtserve.serving.options import ServingOptions

log = logging.getLogger("trtserve")


class Repository:
    """A model is loading until it is in `loaded` or in `failed`."""

    def __init__(self, paths: Mapping[str, Path], options: ServingOptions) -> None:
        self.options = options
        self.loaded: dict[str, ServedModel] = {}
        self.failed: dict[str, str] = {}
        self.paths = paths

    @property
    def ready(self) -> bool:
        return len(self.loaded) == len(self.paths) or (not self.options.strict_readiness and bool(self.loaded))

    def load(self, name: str) -> None:
        """A failure is recorded, not raised: one bad model does not stop the others."""
        options = LoadOptions(self.options.threads, served_contexts=self.options.contexts)
        try:
            engine = open_engine(self.paths[name], options)
        except TrtserveError as error:
            self.failed[name] = str(error)
            return
        except Exception as error:
            log.exception("loading %r failed unexpectedly", name)
            self.failed[name] = f"{self.paths[name]}: {type(error).__name__}: {error}"
            return
        model = self.loaded[name] = ServedModel(name, engine, self.options)
        info = engine.info
        log.info(
            "%r: %s backend, %s, %d contexts; %s",
            name,
            info.backend,
            info.precision,
            model.contexts,
            model.batching_summary,
        )
        for note in info.notes:
            log.info("%r: %s", name, note)
        for warning in info.warnings:
            log.warning("%r: %s", name, warning)

    def get(self, name: str, version: str) -> ServedModel:
        model = self.loaded.get(name)
        if model is not None and (not version or version == MODEL_VERSION):
            return model
        if name not in self.paths:
            raise ServerError("NOT_FOUND", f"there is no model {name!r}: this server has {quoted(self.paths)}")
        if version and not (version.isascii() and version.removeprefix("-").isdigit()):
            raise ServerError("INVALID_ARGUMENT", f"the version {version!r} of model {name!r} is not a number")
        if version and version != "-1" and version.lstrip("0") != MODEL_VERSION:  # To Triton, -1 means the newest.
            raise ServerError("NOT_FOUND", f"model {name!r} has no version {version}: it has only {MODEL_VERSION}")
        if model is None:
            state = "failed to load: see the server's log" if name in self.failed else "is still loading: try again"
            raise ServerError("UNAVAILABLE", f"model {name!r} {state}")
        return model

    def close(self, deadline: float) -> bool:
        """Whether every run ended by this `time.monotonic`."""
        unfinished = [model for model in self.loaded.values() if not model.close(deadline)]
        return not unfinished
