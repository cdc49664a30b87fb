"""Measure how soon a server is ready, and its memory then and after it has served each model.

    python scripts/startup.py tiny.onnx image.onnx mobilenetv2-7.onnx

The models are served as engines and as ONNX files, with and without a filled cache, in alternating rounds, on loopback.
"""

import argparse
import compileall
import os
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from alternate import ratio, trtserve_command

import trtserve
from trtserve.data.generate import generate_inputs

CLIENTS, REQUESTS = 4, 40
CASES = ("Engines", "ONNX files, the first time", "ONNX files, after that")


def measure(checkout: Path | None, paths: list[Path], cache: Path) -> tuple[float, float, float]:
    """Seconds from the start of the process until it is ready, and its resident megabytes then and after use."""
    command = [*trtserve_command(checkout), "serve", *map(str, paths), "--grpc-port", "0"]
    started = time.perf_counter()
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"XDG_CACHE_HOME": str(cache)}
    ) as server:
        try:
            assert server.stderr is not None
            address = next(found[1] for line in server.stderr if (found := re.search(r"ready: .* on (\S+)", line)))
            seconds, memory = time.perf_counter() - started, psutil.Process(server.pid).memory_info
            at_start = memory().rss
            with trtserve.Client(address) as client, ThreadPoolExecutor(CLIENTS) as pool:
                for path in paths:
                    inputs = generate_inputs(client.engine_info(path.stem), None)
                    list(pool.map(client.infer, [path.stem] * REQUESTS, [inputs] * REQUESTS))
            return seconds, at_start / 1e6, memory().rss / 1e6
        finally:
            server.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit, to measure as well")
    args = parser.parse_args()
    models, checkouts = [model.resolve() for model in args.models], [None, *filter(None, [args.baseline])]
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        engines = {}
        for checkout in checkouts:
            compileall.compile_dir(checkout / "trtserve" if checkout else trtserve.__path__[0], quiet=1)  # As pip does.
            engines[checkout] = [Path(tempfile.mkdtemp(dir=folder)) / f"{model.stem}.engine" for model in models]
            for model, engine in zip(models, engines[checkout], strict=True):
                subprocess.run(
                    [*trtserve_command(checkout), "build", model, "-o", engine], check=True, capture_output=True
                )
        for number in range(args.rounds):
            caches = {checkout: Path(tempfile.mkdtemp(dir=folder)) for checkout in checkouts}
            for case in CASES:
                for checkout in checkouts[:: -1 if number % 2 else 1]:
                    paths = engines[checkout] if case == "Engines" else models
                    results[case, checkout].append(measure(checkout, paths, caches[checkout]))
    print("| Served from | Ready after, s | Resident then, MB | After use, MB |\n|---|---|---|---|")
    for case in CASES:
        ours = list(zip(*results[case, None], strict=True))
        print("| {} | {:.2f} | {:.0f} | {:.0f} |".format(case, *map(statistics.median, ours)))
        if args.baseline:
            theirs = zip(*results[case, args.baseline], strict=True)
            print(f"| The same, as a ratio to the baseline | {' | '.join(map(ratio, ours, theirs))} |")


if __name__ == "__main__":
    main()
