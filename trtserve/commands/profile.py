"""`trtserve profile`: measure the time of each layer, or read a server's samples of its real traffic."""

from pathlib import Path

from trtserve.backends.base import LoadOptions
from trtserve.commands.keywords import require
from trtserve.commands.loading import ModelHandle, check_exists, open_model
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog
from trtserve.core.timing import Profile
from trtserve.data.destination import check_destination
from trtserve.data.samples import read_batch
from trtserve.enginefile.container import EngineFile


def profile_engine(
    engine: str,
    options: LoadOptions,
    log: BuildLog,
    *,
    shapes: str | None,
    input: Path | None,
    preprocess: str | None,
    runs: int | None,
    live: float | None,
    html: Path | None,
    against: str | None,
) -> Profile:
    def measure(name: str) -> tuple[str, EngineFile | None, Profile]:
        with open_model(name, BuilderConfig(shapes=shapes), options, preprocess, log) as model:
            inputs = None if input is None else read_batch(input, model.info, log.note)
            sampled = _sampled_profile(model, live, has_run_options=(shapes, input, runs) != (None, None, None))
            return name, model.file, sampled or model.profile(inputs, shapes=shapes, runs=runs)

    require("preprocess", preprocess, "input", input)
    require("against", against, "html", html)
    if html is not None:
        check_destination(html, engine, against, input, *options.plugins)
    if against is not None:
        check_exists(against)
    profiles = [measure(name) for name in (engine, against) if name is not None]
    if html is not None:
        from trtserve.commands.model_report import profiled_model
        from trtserve.report.model_page import write_model_page

        write_model_page(html, [profiled_model(*each, input, log) for each in profiles])
    return profiles[0][2]


def _sampled_profile(model: ModelHandle, seconds: float | None, *, has_run_options: bool) -> Profile | None:
    """Return the layer times of a server's real traffic, or None if new runs must be measured."""
    if model.sampled_profile is None or has_run_options:
        if seconds is not None:
            raise InputError(
                f"{option('live')} reads a server's own traffic: give grpc://host:port/model, and no inputs or runs"
            )
        return None
    sampled = model.sampled_profile(seconds=seconds or 0)
    if seconds is not None and not sampled.runs:
        raise InputError(f"no run was sampled in {seconds:g} s: send the model requests meanwhile, or wait for longer")
    return sampled if sampled.runs else None
