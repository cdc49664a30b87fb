"""Measure what images and Ray's gateway cost a server, against plain tensors, in alternating rounds.

python scripts/relay.py --models .cache/models --photographs ../shared/data/imagenet/validation
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

import trtserve
from trtserve.bench.grpc_load import open_connections
from trtserve.bench.remote import RemoteLoop
from trtserve.bench.results import RoundLength
from trtserve.client.channels import ChannelConfig
from trtserve.data.generate import generate_inputs
from trtserve.data.samples import data_files


@contextmanager
def server(log: Path, *arguments: object) -> Iterator[tuple[psutil.Process, str]]:
    command = [sys.executable, "-m", "trtserve", "serve", *map(str, arguments), "--grpc-port", "0"]
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream) as process:
        try:
            while not (found := re.search(r"ready: serving gRPC on (\S+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield psutil.Process(process.pid), found[1]
        finally:
            process.terminate()


def measure(target: tuple[psutil.Process, str], model: str, requests: list, load: int, seconds: float) -> list[float]:
    """Requests a second, the median milliseconds, and the microseconds of CPU for each in the process that listens."""
    process, address = target
    with open_connections(ChannelConfig(address, None, None, None, None), model, None, requests, 1) as wire:
        before = sum(process.cpu_times()[:2])
        recording = RemoteLoop(wire, RoundLength(warm_up_seconds=0, seconds=seconds)).closed(load)
        spent = sum(process.cpu_times()[:2]) - before
    if recording.failures:
        sys.exit(str(recording.failures))
    count, latency = len(recording.ends), statistics.median(recording.ends - recording.starts)
    return [count / recording.window[1], latency * 1000, spent / count * 1e6]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--photographs", dest="images", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2)
    args = parser.parse_args()
    files = [path.read_bytes() for path in data_files(args.images)]
    print(f"{len(files)} images of {statistics.mean(map(len, files)) / 1000:.0f} KB on average")
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        folder, tensors = Path(scratch), {}
        for name, recipe in (("tiny", None), ("image", "imagenet"), ("resnet18", "imagenet")):
            network = trtserve.Network.from_onnx(args.models / f"{name}.onnx")
            engine = trtserve.Builder().build(network, trtserve.BuilderConfig(backend="cpu", preprocess=recipe))
            engine.save(folder / f"{name}.engine")
            tensors[name] = [generate_inputs(engine.info, None)]
        plain = stack.enter_context(server(folder / "plain.log", folder))
        on_ray = stack.enter_context(server(folder / "ray.log", folder, "--ray", "local"))
        cases = [(name, 4, "JPEG", plain) for name in ("image", "resnet18")]
        cases += [(name, load, "Ray", on_ray) for name, load in (("tiny", 1), ("tiny", 16), ("image", 4))]
        print("| Case | Requests a second | Ratio to plain tensors | p50, ms | CPU, µs |\n|---|---|---|---|---|")
        for name, load, label, target in cases:
            requests = [dict.fromkeys(tensors[name][0], each) for each in files] if label == "JPEG" else tensors[name]
            entrants, rounds = {"base": (plain, tensors[name]), "case": (target, requests)}, []
            for number in range(args.rounds):
                order = list(entrants.items())[:: -1 if number % 2 else 1]
                rounds.append({key: measure(to, name, sent, load, args.seconds) for key, (to, sent) in order})
            ratios = sorted(each["case"][0] / each["base"][0] for each in rounds)
            rate, p50, cpu = (
                [statistics.median(each[key][figure] for each in rounds) for key in ("case", "base")]
                for figure in range(3)
            )
            print(
                f"| {label}: `{name}` @ {load} | {rate[0]:,.0f} ({rate[1]:,.0f}) | {statistics.median(ratios):.2f} "
                f"({ratios[0]:.2f} to {ratios[-1]:.2f}) | {p50[0]:.2f} ({p50[1]:.2f}) | {cpu[0]:,.0f} ({cpu[1]:,.0f}) |"
            )


if __name__ == "__main__":
    main()
