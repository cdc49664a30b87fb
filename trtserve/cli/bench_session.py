"""Open what `bench` was given, and put it to work."""

import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtserve.backends.base import LoadOptions
from trtserve.bench.baseline import Baseline
from trtserve.bench.compare import compare, measure
from trtserve.bench.inputs import Inputs, Run
from trtserve.bench.outcome import Outcome
from trtserve.bench.recording import Span
from trtserve.bench.results import Load, Result
from trtserve.bench.subjects import Driver, LocalDriver, RemoteDriver, Subject
from trtserve.bench.tuning import Tuner
from trtserve.cli import options
from trtserve.cli.target import is_served, open_engine, open_served, with_recipe
from trtserve.core.config import BuilderConfig
from trtserve.core.errors import InputError, ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.machine import processor
from trtserve.core.progress import BuildLog
from trtserve.core.shapes import parse_shapes
from trtserve.data.destination import check_destination
from trtserve.enginefile.container import holds_engine
from trtserve.report import terminal
from trtserve.report.bench import gathered_warnings
from trtserve.report.progress import showing_progress

_SECONDS, _SWEEP_SECONDS = 3, 1
_COMPARISON_ROUNDS, _TOLERANCE, _SEARCHED_BATCH = 10, 0.1, 32


class Session(ExitStack):
    def __init__(self, given: Mapping[str, Any], batches: list[int] | None) -> None:
        super().__init__()
        self._given, self._batches, self._options = given, batches, options.load_options(given)
        self._build_flags: list[str] = []
        self._build_log = BuildLog(None)
        if given["html"] is not None:
            check_destination(
                given["html"], *given["engines"], given["baseline"], given["input"], *self._options.plugins
            )

    def measure(self, concurrencies: list[int] | None, rates: list[float] | None) -> Outcome:
        given = self._given
        tolerance = _TOLERANCE if given["tolerance"] is None else given["tolerance"]
        baseline = None if given["baseline"] is None else Baseline(given["baseline"], tolerance)
        pressures = [Load(rate=each, poisson=given["poisson"]) for each in rates or ()] or [
            Load(concurrency=each) for each in concurrencies or [1]
        ]
        # The streams change last, because on the CPU each number of them opens the engine anew.
        loads = [replace(load, batch=batch) for load in pressures for batch in self._batches or ()] or pressures
        subjects = [self._open(target) for target in given["engines"]]
        if baseline is not None:
            for setting in (subject.setting(load) for subject in subjects for load in loads):
                baseline.counterpart(setting)
        rounds = given["rounds"] or (_COMPARISON_ROUNDS if subjects[1:] else 1)
        with showing_progress() as progress:
            table = measure(subjects, loads, self._span(_SWEEP_SECONDS if loads[1:] else _SECONDS), rounds, progress)
        outcome = self._outcome([result for row in table for result in row])
        if rounds > 1:
            outcome.comparisons = [compare(row[0], result) for row in table for result in row[1:]]
        if any(result.setting.shapes != row[0].setting.shapes for row in table for result in row):
            outcome.warnings.append("the engines were given inputs of different names or shapes")
        outcome.verdicts = [baseline.judge(result) for result in outcome.results] if baseline else []
        outcome.warnings += gathered_warnings(outcome)
        if baseline is not None and baseline.machine != outcome.machine:
            outcome.warnings.append(f"the baseline comes from {baseline.machine}, and this is {outcome.machine}")
        return outcome

    def tune(self, concurrencies: list[int] | None) -> Outcome:
        (target,), budget_ms = self._given["engines"], self._given["latency_budget"]
        subject = self._open(target)
        for batch in self._batches or ():
            subject.setting(Load(batch=batch, concurrency=max(concurrencies or [1])))
        with showing_progress() as progress:
            tuner = Tuner(budget_ms, self._span(_SWEEP_SECONDS), progress)
            if isinstance(subject.driver, LocalDriver):
                serve = partial(self._trial, self._saved(target, subject.driver))
                choice = tuner.tune_engine(subject, serve, self._batches, concurrencies)
            else:
                choice = tuner.tune_load(subject, self._batches, concurrencies)
        outcome = self._outcome(tuner.results)
        outcome.budget_ms, outcome.choice = budget_ms, choice
        if choice is not None:
            outcome.warnings += choice.result.warnings
            if choice.contexts is not None:
                served = str(Path(target).with_suffix(".engine")) if self._build_flags else target
                commands = [["build", target, "-o", served, *self._build_flags]] if self._build_flags else []
                commands.append(["serve", served, *self._serve_flags(choice.contexts, choice.max_batch)])
                outcome.commands = [shlex.join(["trtserve", *words]) for words in commands]
        return outcome

    def _span(self, usual_seconds: float) -> Span:
        return Span(warm_up_seconds=self._given["warm_up"], seconds=self._given["duration"] or usual_seconds)

    def _outcome(self, results: list[Result]) -> Outcome:
        data = self._given["input"]
        return Outcome(results=results, machine=processor(), data=None if data is None else str(data))

    def _open(self, target: str) -> Subject:
        if is_served(target):
            has_files = not all(map(is_served, self._given["engines"]))
            return self.enter_context(self._served(target, target, LoadOptions() if has_files else self._options))
        driver = self._local(Path(target))
        return self._subject(target, driver.engine.info, driver.run, driver)

    def _local(self, path: Path) -> LocalDriver:
        """An ONNX file is built for the batches to come, where it can be."""
        shapes = self._given["shapes"]
        is_search = bool(self._given["latency_budget"])
        most = max(self._batches) if self._batches else _SEARCHED_BATCH if is_search and shapes else None
        if most and shapes:  # The batches are cut from inputs of these shapes, so the engine must take those too.
            most = max(most, min((shape[0] for shape in parse_shapes(shapes).values() if shape), default=most))
        if not holds_engine(path):
            flags = ["--shapes", shapes] if shapes else []
            try:
                driver = LocalDriver(open_engine(path, BuilderConfig(shapes=shapes, max_batch=most), self._options))
                self._build_flags = flags + (["--max-batch", str(most)] if most else [])
                return driver
            except (InputError, ModelError) as error:
                if self._batches or not most:
                    raise type(error)(str(error).replace("--max-batch", "--batch")) from None
                self._build_flags = flags
        return LocalDriver(open_engine(path, BuilderConfig(shapes=shapes), self._options))

    @contextmanager
    def _served(self, name: str, target: str, load: LoadOptions) -> Iterator[Subject]:
        from trtserve.bench.grpc_load import open_wire
        from trtserve.client.model_metadata import totals

        with open_served(target, load) as (client, model, info):
            connect, counted = partial(open_wire, client._destination, model), partial(totals, client, model)
            driver = RemoteDriver(connect, counted, self._given["connections"])
            yield self._subject(name, info, partial(client.infer, model), driver)

    def _subject(self, name: str, info: EngineInfo, run: Run, driver: Driver) -> Subject:
        given, build_log = self._given, self._build_log
        said = len(build_log.notes), len(build_log.warnings)
        info = with_recipe(info, given["preprocess"])
        inputs = Inputs(info, run, given["input"], given["shapes"], build_log)
        terminal.note(*build_log.notes[said[0] :])
        terminal.warn(*build_log.warnings[said[1] :])
        return Subject(name, info, inputs, driver)

    def _saved(self, target: str, driver: LocalDriver) -> Path:
        """The file that a trial server opens. A signal must not leave that server behind."""
        self.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        )
        if holds_engine(Path(target)):
            return Path(target).absolute()
        path = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="trtserve-"))) / "model.engine"
        driver.engine.save(path)
        return path

    @contextmanager
    def _trial(self, path: Path, contexts: int, max_batch: int | None) -> Iterator[Subject]:
        from trtserve.bench.server_process import trial_server

        name = shlex.join(
            ["serve", "--contexts", str(contexts), *(["--max-batch", str(max_batch)] if max_batch else [])]
        )
        with (
            trial_server([str(path), *self._serve_flags(contexts, max_batch)]) as address,
            self._served(name, f"grpc://{address}/{path.stem}", LoadOptions()) as subject,
        ):
            yield subject

    def _serve_flags(self, contexts: int, max_batch: int | None) -> list[str]:
        load, flags = self._options, ["--contexts", str(contexts)]
        flags += ["--max-batch", str(max_batch)] if max_batch else []
        flags += [word for device in load.devices for word in ("--device", str(device))]
        flags += [word for plugin in load.plugins for word in ("--plugin", str(plugin))]
        return flags + ["--allow-host-code"] * load.allow_host_code + ["--no-cuda-graphs"] * (not load.cuda_graphs)
