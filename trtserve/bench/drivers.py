"""Apply a load to an engine in this process or to a model on a server, and compare engines under it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from trtserve.backends.tensorrt.backend import open_device
from trtserve.bench.inputs import BenchmarkInputs
from trtserve.bench.local import LocalLoop
from trtserve.bench.remote import ModelConnection, RemoteLoop
from trtserve.bench.results import BenchmarkRun, EngineComparison, Load, Recording, RoundLength, Workload
from trtserve.bench.statistics import paired_ratio
from trtserve.bench.summary import summarize
from trtserve.core.errors import InputError
from trtserve.core.info import EngineInfo
from trtserve.core.option_names import option
from trtserve.core.progress import Progress
from trtserve.core.tensors import Arrays
from trtserve.core.text_info import TEXT_INPUT
from trtserve.runtime.loaded import LoadedContext, LoadedEngine

MAX_STREAMS = 256
_DEFAULT_CONNECTIONS = 4


@dataclass(frozen=True, eq=False)
class EngineUnderTest:
    name: str
    info: EngineInfo
    inputs: BenchmarkInputs
    driver: "LocalDriver | RemoteDriver"

    def workload(self, load: Load) -> Workload:
        """Describe a run under `load`, or raise if this engine cannot take it."""
        if not self.driver.is_served and load.rate is not None:
            raise InputError(f"{option('rate')} needs a server, and {self.name} is local: give grpc://host:port/model")
        if not self.driver.is_served and (load.concurrency or 0) > MAX_STREAMS:
            raise InputError(f"an engine takes up to {MAX_STREAMS} streams, not {load.concurrency}")
        return Workload(
            engine=self.name,
            backend=self.info.backend,
            precision=self.info.precision,
            shapes={name: array.shape for name, array in self.inputs.at(load.batch)[0].items()},
            generated_inputs=self.inputs.is_generated,
            batch=load.batch or self.inputs.default_batch,
            concurrency=load.concurrency,
            rate=load.rate,
            poisson=load.poisson,
            is_served=self.driver.is_served,
            timing_only=self.info.timing_only,
            gpu=self.driver.gpu,
        )

    def record(self, load: Load, span: RoundLength) -> Recording:
        return self.driver.record(self.inputs.at(load.batch), load, span)


class LocalDriver:
    is_served = False

    def __init__(self, engine: LoadedEngine) -> None:
        self.engine = engine
        self._contexts: list[LoadedContext] = []

    @property
    def gpu(self) -> str | None:
        if (info := self.engine.info).backend == "cpu":
            return None
        name = open_device(next(iter(self.engine.options.devices), 0)).gpu.name
        return name if info.dla_core is None else f"{name}, DLA core {info.dla_core}"

    def run(self, inputs: Arrays) -> Arrays:
        return self.contexts(len(self._contexts) or 1)[0].run(inputs)

    def contexts(self, count: int) -> list[LoadedContext]:
        """Return `count` contexts. On the CPU they divide the cores as a server's contexts would."""
        if count != len(self._contexts):
            self._contexts, engine = [], self.engine
            if count > 1 and engine.info.backend == "cpu":
                engine = LoadedEngine(engine.file, replace(engine.options, served_contexts=count), engine.origin)
            self._contexts = [engine.create_context() for _ in range(count)]
        return self._contexts

    def record(self, requests: Sequence[Arrays], load: Load, span: RoundLength) -> Recording:
        contexts = self.contexts(load.concurrency or 1)
        for context in contexts:  # A first run of a shape may take longer than the whole warm-up.
            context.run(requests[0])
        info = self.engine.info
        if info.postprocess is not None or (info.text and TEXT_INPUT in requests[0]):  # The whole request is timed.
            return LocalLoop(requests, span).record([context.run for context in contexts])
        runners = [context.runner for context in contexts]
        return LocalLoop(requests, span).record(
            [each.gpu_timer.timed_run if each.gpu_timer else each.run for each in runners]
        )


@dataclass
class RemoteDriver:
    connect: Callable[[Sequence[Arrays], int], AbstractContextManager[ModelConnection]]  # Takes a socket count.
    totals: Callable[[], tuple[int, int, int] | None]  # The server's request count, queue ns and compute ns.
    connections: int | None = None
    rounds: int = 0  # Seeds the Poisson arrivals: they differ between rounds, but not between compared engines.
    is_served = True
    gpu = None  # A server does not report its machine.

    def record(self, requests: Sequence[Arrays], load: Load, span: RoundLength) -> Recording:
        limit, before = self.connections or _DEFAULT_CONNECTIONS, self.totals()
        with self.connect(requests, min(limit, load.concurrency or limit)) as connection:
            loop = RemoteLoop(connection, span)
            if load.rate:
                recording = loop.open(load.rate, poisson=load.poisson, seed=self.rounds)
            else:
                recording = loop.closed(load.concurrency or 1)
        self.rounds += 1
        if "queue" in recording.parts_ms or not before or not (after := self.totals()) or after[0] <= before[0]:
            return recording
        queue, compute = ((after[part] - before[part]) / (after[0] - before[0]) / 1e6 for part in (1, 2))
        return replace(recording, mean_parts_ms={"queue": queue, "compute": compute})


def measure(
    engines: Sequence[EngineUnderTest], loads: Sequence[Load], span: RoundLength, rounds: int, progress: Progress
) -> list[BenchmarkRun]:
    """Return the runs, by load and then by engine. The rounds share `span`, and are interleaved to cancel noise."""
    workloads = [[engine.workload(load) for engine in engines] for load in loads]  # Reject a bad load before any runs.
    each_round, runs = replace(span, seconds=span.seconds / rounds), list[BenchmarkRun]()
    total, done = len(loads) * rounds * len(engines), 0
    for load, described in zip(loads, workloads, strict=True):
        recordings: dict[EngineUnderTest, list[Recording]] = {engine: [] for engine in engines}
        for number in range(rounds):
            for engine in engines[:: -1 if number % 2 else 1]:
                progress("Measuring", done, total)
                recordings[engine].append(engine.record(load, each_round))
                done += 1
        runs += map(summarize, described, recordings.values())
    return runs


def compare(runs: Sequence[BenchmarkRun], run: int, against: int) -> EngineComparison:
    """Compare two of `runs`, round by round."""
    pair = runs[run], runs[against]
    rates = ([block.queries_per_second * each.batch for block in each.blocks] for each in pair)
    medians = ([block.p50_ms for block in each.blocks] for each in pair)
    return EngineComparison(run, against, paired_ratio(*rates), paired_ratio(*medians))
