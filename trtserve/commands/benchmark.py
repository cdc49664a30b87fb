"""`benchmark`: measure engines and servers, compare them, and search for the best server options."""

import shlex
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from trtserve.backends.base import LoadOptions
from trtserve.bench.baseline import Baseline
from trtserve.bench.drivers import EngineUnderTest, LocalDriver, RemoteDriver, compare, measure
from trtserve.bench.inputs import BenchmarkInputs, Run
from trtserve.bench.results import Benchmark, BenchmarkRun, Load, RoundLength, TuningChoice, closest_to_budget
from trtserve.bench.summary import merged_warnings
from trtserve.bench.tuning import Tuner
from trtserve.commands.keywords import (
    check_number,
    exclude,
    is_address,
    number_list,
    optional_path,
    optional_shapes,
    path_if_any,
    require,
)
from trtserve.commands.loading import (
    check_tokenizer_use,
    connect,
    file_behind,
    load_options_for,
    name_of,
    open_engine,
    with_import_options,
    with_preprocessing,
)
from trtserve.core.config import BuilderConfig, Data
from trtserve.core.errors import InputError, ModelError
from trtserve.core.files import StrPath
from trtserve.core.import_options import ImportOptions, ModelFile, Names
from trtserve.core.info import EngineInfo
from trtserve.core.machine import now, processor
from trtserve.core.option_names import option
from trtserve.core.progress import BuildLog, Progress
from trtserve.core.shapes import Shape, ShapesLike, format_shapes
from trtserve.data.destination import check_destination
from trtserve.enginefile.container import is_engine_file
from trtserve.processing.postprocessors.base import is_detector
from trtserve.report.bench_page import write_bench_page
from trtserve.runtime.engine import Engine
from trtserve.runtime.loaded import LoadedEngine

_SECONDS, _SWEEP_SECONDS = 3, 1
_COMPARISON_ROUNDS, _TOLERANCE, _SEARCHED_BATCH = 10, 0.1, 32
_MAX_CONCURRENCY, _MAX_LOADS = 8192, 1000


def benchmark(
    engine: Engine | StrPath | Sequence[Engine | StrPath],
    *,
    shapes: ShapesLike | None = None,
    input: Data | None = None,
    preprocess: str | None = None,
    tokenizer: StrPath | None = None,
    max_tokens: int | None = None,
    batch: int | Iterable[int] | None = None,
    concurrency: int | Iterable[int] | None = None,
    rate: float | Iterable[float] | None = None,
    poisson: bool = False,
    connections: int | None = None,
    duration: float | None = None,
    warm_up: float = 0.2,
    rounds: int | None = None,
    latency_budget: float | None = None,
    baseline: Benchmark | StrPath | None = None,
    tolerance: float | None = None,
    html: StrPath | None = None,
    inputs: Names | None = None,
    outputs: Names | None = None,
    weights: StrPath | None = None,
    device: int | None = None,
    plugins: StrPath | Iterable[StrPath] | None = None,
    allow_host_code: bool = False,
    cuda_graphs: bool = True,
    progress: Progress | None = None,
) -> Benchmark:
    """Measure latency and throughput, as `trtserve bench` does.

    Args:
        engine: An Engine, the path of an engine or a model, or "grpc://host:port/model". A list compares them.
        shapes: The shapes of the generated inputs.
        input: Real inputs to use instead: a path, an array, a dict of arrays, or a list of those.
        preprocess: The preprocessing for image files in `input`, if not the engine's own.
        tokenizer, max_tokens: As in BuilderConfig, for a model file. The queries are then texts.
        batch: The samples in a query. A list is swept, as it is for `concurrency` and `rate`.
        concurrency: The queries in flight at once. The default is 1.
        rate: Send a server this many queries per second, without waiting for the responses.
        poisson: With `rate`, send at random intervals.
        connections: The number of connections to a server. The default is up to 4.
        duration: Seconds for each engine and load. The default is 3, or 1 in a sweep or a search.
        warm_up: Seconds before each round.
        rounds: Split the duration into this many rounds. The default is 10 in a comparison, and otherwise 1.
        latency_budget: Search for the most throughput with a p99 latency within this many milliseconds. For a local
            engine, the search starts servers on localhost, in subprocesses.
        baseline: An earlier result, or the path of its JSON report, to check for regressions against.
        tolerance: The change from `baseline` to accept, as a fraction. The default is 0.1.
        html: Write the report to this file, as a page with a plot.
        inputs, outputs, weights: How to import a model file, as in `Network.load`. `allow_host_code` applies too.
        device, plugins, allow_host_code, cuda_graphs: How to load a path, as in `Engine.load`.
        progress: Called as `progress(step, done, total)`. `total` is 0 if it is not known.

    Example:
        result = trtserve.benchmark(trtserve.Engine.load("model.engine"), duration=0.2)
        print(result.queries_per_second, result.latency_ms.p99)
    """
    engines = list(engine) if isinstance(engine, Sequence) and not isinstance(engine, str | bytes) else [engine]
    options = load_options_for(engines, device, plugins, allow_host_code, cuda_graphs)
    engines = with_import_options(engines, ImportOptions.of(allow_host_code, inputs, outputs, weights))
    if latency_budget is not None and engines[1:]:
        raise InputError(f"{option('latency_budget')} tunes one engine: give one at a time")
    if connections is not None and not any(map(is_address, engines)):
        raise InputError(f"{option('connections')} needs a server: give grpc://host:port/model")
    check_number("connections", connections, 1, 256, whole=True)
    check_number("duration", duration, 1e-3, 86400)
    check_number("warm_up", warm_up, 0, 3600)
    check_number("rounds", rounds, 1, 1000, whole=True)
    check_number("latency_budget", latency_budget, 1e-3)
    check_number("tolerance", tolerance, 0, 1)
    require("poisson", poisson, "rate", rate)
    require("tolerance", tolerance, "baseline", baseline)
    require("preprocess", preprocess, "input", input)
    require("max_tokens", max_tokens, "tokenizer", tokenizer)
    exclude("rate", rate, concurrency=concurrency)
    exclude("shapes", shapes, input=input)
    exclude("latency_budget", latency_budget, rate=rate, rounds=rounds, baseline=baseline)
    config = BuilderConfig(tokenizer=tokenizer, max_tokens=max_tokens)
    for each in engines:
        check_tokenizer_use(each, config)
    batches = number_list("batch", batch, int, 1, 2**31 - 1)
    concurrencies = number_list("concurrency", concurrency, int, 1, _MAX_CONCURRENCY)
    loads = _loads(batches, concurrencies, number_list("rate", rate, float, 1e-3, 1e6), bool(poisson))
    if (page := optional_path("html", html)) is not None:
        check_destination(page, *map(file_behind, (*engines, baseline, input)), tokenizer, *options.plugins)
    earlier = baseline if isinstance(baseline, Benchmark) else optional_path("baseline", baseline)
    reference = None if earlier is None else Baseline(earlier, _TOLERANCE if tolerance is None else tolerance)
    seconds = duration or (_SWEEP_SECONDS if loads[1:] or latency_budget else _SECONDS)

    with ExitStack() as resources:
        session = _Session(
            resources=resources,
            shapes=optional_shapes("shapes", shapes),
            data=list(input) if isinstance(input, Iterator) else input,  # Each engine reads it.
            preprocess=preprocess,
            config=config,
            batches=batches,
            connections=connections,
            span=RoundLength(warm_up_seconds=float(warm_up or 0), seconds=float(seconds)),
            budget_ms=None if latency_budget is None else float(latency_budget),
            options=options,
            log=BuildLog(progress),
        )
        if session.budget_ms is None:
            result = session.measure(engines, loads, rounds or (_COMPARISON_ROUNDS if engines[1:] else 1), reference)
        else:
            result = session.tune(engines[0], session.budget_ms, concurrencies)
    if page is not None:
        write_bench_page(page, result)
    return result


def _loads(
    batches: list[int] | None, concurrencies: list[int] | None, rates: list[float] | None, poisson: bool
) -> list[Load]:
    traffic = [Load(rate=each, poisson=poisson) for each in rates or ()]
    traffic = traffic or [Load(concurrency=each) for each in concurrencies or [1]]
    if len(traffic) * len(batches or [0]) > _MAX_LOADS:
        raise InputError(f"the sweep has over {_MAX_LOADS:,} points: give fewer")
    # Concurrency is the outer loop, because on the CPU each change of it reloads the engine.
    return [replace(load, batch=batch) for load in traffic for batch in batches or ()] or traffic


@dataclass(kw_only=True)
class _Session:
    """The checked options of one benchmark, and the engines, connections and servers that it has opened."""

    resources: ExitStack
    shapes: dict[str, Shape] | None
    data: Data | None
    preprocess: str | None
    config: BuilderConfig  # For a model file.
    batches: list[int] | None
    connections: int | None
    span: RoundLength
    budget_ms: float | None
    options: LoadOptions
    log: BuildLog
    _names: list[str] = field(default_factory=list)
    _build_flags: list[str] = field(default_factory=list)  # Those that build the model file as it was measured.

    def measure(
        self, given: Sequence[Engine | StrPath], loads: list[Load], rounds: int, baseline: Baseline | None
    ) -> Benchmark:
        engines = [self._open(each) for each in given]
        if engines[1:]:
            self.log.warnings = [_with_engine_names(each, engines) for each in self.log.warnings]
        if baseline is not None:
            for workload in (engine.workload(load) for engine in engines for load in loads):
                baseline.matching_run(workload)
            self.log.note(baseline.describe())
        runs = measure(engines, loads, self.span, rounds, self.log.report)
        pairs = [(index, index - index % len(engines)) for index in range(len(runs)) if index % len(engines)]
        checks = [baseline.check(*each) for each in enumerate(runs)] if baseline else []
        warnings = list(merged_warnings(runs, checks))
        if any(runs[index].shapes != runs[first].shapes for index, first in pairs):
            warnings.insert(0, "the engines were given inputs of different names or shapes")
        if baseline is not None and baseline.machine != processor():
            warnings.append(f"the baseline comes from {baseline.machine}, and this is {processor()}")
        comparisons = [compare(runs, *pair) for pair in pairs if rounds > 1]
        passed = not any(each.regressions for each in checks)
        return replace(self._result(runs, warnings, None), comparisons=comparisons, baseline=checks, passed=passed)

    def tune(self, given: Engine | StrPath, budget_ms: float, concurrencies: list[int] | None) -> Benchmark:
        engine, tuner = self._open(given), Tuner(budget_ms, self.span, self.log.report)
        for batch in self.batches or ():
            engine.workload(Load(batch=batch, concurrency=max(concurrencies or [1])))
        if not isinstance(engine.driver, LocalDriver):
            choice = tuner.tune_load(engine, self.batches, concurrencies)
        else:
            loaded = engine.driver.engine
            serve = partial(self._trial_server, self._engine_file(given, loaded), loaded.options)
            if choice := tuner.tune_engine(engine, serve, self.batches, concurrencies):
                choice = replace(choice, commands=self._commands(given, loaded, choice))
        cited = tuner.runs[choice.run] if choice else closest_to_budget(tuner.runs, budget_ms)
        return self._result(tuner.runs, cited.warnings, choice)

    def _result(self, runs: list[BenchmarkRun], warnings: list[str], choice: TuningChoice | None) -> Benchmark:
        return Benchmark(
            **vars(replace(runs[choice.run if choice else 0], warnings=[*warnings, *self.log.warnings])),
            machine=processor(),
            date=now(),
            warm_up_seconds=self.span.warm_up_seconds,
            data=None if (path := path_if_any(self.data)) is None else str(path),
            passed=choice is not None,
            runs=runs,
            comparisons=[],
            baseline=[],
            latency_budget_ms=self.budget_ms,
            choice=choice,
            notes=self.log.notes,
        )

    def _open(self, given: Engine | StrPath) -> EngineUnderTest:
        if is_address(given):
            return self.resources.enter_context(self._served(str(given), str(given)))
        self._names.append(name := name_of(given))
        if isinstance(given, Engine) and (count := self._names.count(name)) > 1:
            name += f" #{count}"  # Engines that were built from one model share its name.
        driver = LocalDriver(self._load(given))
        return self._under_test(name, driver.engine.info, driver.run, driver)

    def _load(self, given: Engine | StrPath) -> LoadedEngine:
        """Load an engine file, or build a model file for the batch sizes that will be measured."""
        shapes, config = self.shapes, replace(self.config, shapes=self.shapes)
        max_batch = max(self.batches) if self.batches else _SEARCHED_BATCH if self.budget_ms and shapes else None
        if max_batch and shapes:  # Batches are cut from inputs of these shapes, so the engine must accept them too.
            max_batch = max(max_batch, min((shape[0] for shape in shapes.values() if shape), default=max_batch))
        if not isinstance(given, Engine) and not is_engine_file(Path(given)):
            flags = {
                "--shapes": shapes and format_shapes(shapes),
                "--tokenizer": config.tokenizer,
                "--max-tokens": config.max_tokens,
            }
            importing = given.options if isinstance(given, ModelFile) else ImportOptions()
            flags |= {f"--{name}": ",".join(getattr(importing, name) or ()) for name in ("inputs", "outputs")}
            flags["--weights"] = importing.weights
            self._build_flags = [word for flag, value in flags.items() if value for word in (flag, str(value))]
            self._build_flags += ["--allow-host-code"] * importing.allow_host_code
            try:
                engine = open_engine(given, replace(config, max_batch=max_batch), self.options, self.log)
                self._build_flags += ["--max-batch", str(max_batch)] if max_batch else []
                return engine
            except (InputError, ModelError) as error:
                if self.batches or not max_batch:  # Otherwise the batch size was only the search's guess.
                    message = str(error).replace(option("max_batch", max_batch), option("batch", max_batch))
                    raise type(error)(message.replace(option("max_batch"), option("batch"))) from None
        return open_engine(given, config, self.options, self.log)

    @contextmanager
    def _served(self, name: str, url: str) -> Iterator[EngineUnderTest]:
        from trtserve.bench.grpc_load import open_connections
        from trtserve.client.client import channel_config
        from trtserve.client.model_metadata import request_totals
        from trtserve.commands.served_pipelines import measuring_parameters

        with connect(url, self.log) as (client, model, info):
            if parameters := measuring_parameters(client, model, "bench"):
                self.log.note("the queries bypass trtserve's response cache. Another server's cache would answer them")
            connect_all = partial(open_connections, channel_config(client), model, parameters)
            driver = RemoteDriver(connect_all, partial(request_totals, client, model), self.connections)
            yield self._under_test(name, info, partial(client.infer, model, parameters=parameters), driver)

    def _under_test(self, name: str, info: EngineInfo, run: Run, driver: LocalDriver | RemoteDriver) -> EngineUnderTest:
        info = with_preprocessing(info, self.preprocess)
        sends_files = bool(is_detector(info) and info.preprocess) and self.preprocess is None
        inputs = BenchmarkInputs(info, run, self.data, self.shapes, self.log, sends_files=sends_files)
        return EngineUnderTest(name, info, inputs, driver)

    def _engine_file(self, given: Engine | StrPath, engine: LoadedEngine) -> Path:
        """Return the file for trial servers to load. An engine that is only in memory is saved to a temporary one."""
        if not isinstance(given, Engine) and is_engine_file(Path(given)):
            return Path(given).absolute()
        path = Path(self.resources.enter_context(tempfile.TemporaryDirectory(prefix="trtserve-"))) / "model.engine"
        engine.save(path)
        return path

    @contextmanager
    def _trial_server(
        self, path: Path, options: LoadOptions, contexts: int, max_batch: int | None
    ) -> Iterator[EngineUnderTest]:
        from trtserve.bench.server_process import trial_server

        name = shlex.join(["serve", *_serve_flags(LoadOptions(), contexts, max_batch)])
        loading = {
            key: getattr(options, key) for key in ("threads", "devices", "plugins", "allow_host_code", "cuda_graphs")
        }
        with (
            trial_server([str(path)], contexts=contexts, max_batch=max_batch, **loading) as address,
            self._served(name, f"grpc://{address}/{path.stem}") as served,
        ):
            yield served

    def _commands(self, given: Engine | StrPath, engine: LoadedEngine, choice: TuningChoice) -> list[str]:
        """Return the shell commands that reproduce the chosen server."""
        if isinstance(given, Engine):  # One that was built in memory is named after its model, and has no file yet.
            served = "model.engine" if engine.origin == engine.info.source_name else engine.origin
        else:
            served = str(Path(given).with_suffix(".engine")) if self._build_flags else name_of(given)
        commands = [["build", str(given), "-o", served, *self._build_flags]] if self._build_flags else []
        commands.append(["serve", served, *_serve_flags(engine.options, choice.contexts, choice.max_batch)])
        return [shlex.join(["trtserve", *words]) for words in commands]


def _with_engine_names(warning: str, engines: Sequence[EngineUnderTest]) -> str:
    names = ", ".join(dict.fromkeys(each.name for each in engines if warning in each.info.warnings))
    return f"{names}: {warning}" if names else warning


def _serve_flags(options: LoadOptions, contexts: int | None, max_batch: int | None) -> list[str]:
    values: list[tuple[str, object]] = [
        ("--contexts", contexts),
        ("--max-batch", max_batch),
        ("--threads", options.threads),
    ]
    values += [*(("--device", each) for each in options.devices), *(("--plugin", each) for each in options.plugins)]
    flags = [word for flag, value in values if value is not None for word in (flag, str(value))]
    return flags + ["--allow-host-code"] * options.allow_host_code + ["--no-cuda-graphs"] * (not options.cuda_graphs)
