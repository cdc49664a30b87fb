"""Check `trtserve bench` against perf_analyzer on one server, in alternating rounds, and time its own local loop.

    python scripts/check_bench.py --peers ../shared/peers --models DIR

DIR holds tiny.onnx, image.onnx and mobilenetv2-7.onnx. Nothing else should run on the machine meanwhile.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from trtserve.bench.local import LocalLoop
from trtserve.bench.results import RoundLength
from trtserve.bench.server_process import trial_server

CASES = (("mobilenetv2-7", 1), ("mobilenetv2-7", 4), ("image", 4), ("tiny", 1), ("tiny", 16), ("tiny", 128))


def loop_microseconds() -> float:
    """Return the loop's overhead: the time of a query that does nothing."""
    recording = LocalLoop([{}], RoundLength(warm_up_seconds=0.2, seconds=1)).record([lambda inputs: None])
    return 1e6 * (recording.window[1] - recording.window[0]) / recording.queries_between(*recording.window)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path(".cache/peers"), help="where perf_analyzer is installed")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mode", default="sync", help="perf_analyzer's: sync, async or streaming")
    parser.add_argument("--cases", type=int, default=len(CASES), help="only the first so many")
    args = parser.parse_args()
    peers = [sys.executable, str(args.peers / "peers.py")]
    subprocess.run([*peers, "setup", args.work], check=True)

    def ours(model: str, concurrency: int) -> tuple[float, float]:
        command = [sys.executable, "-m", "trtserve", "bench", f"grpc://{address}/{model}", "--json"]
        found = json.loads(
            subprocess.check_output([*command, f"--concurrency={concurrency}"], stderr=subprocess.DEVNULL)
        )
        return found["queries_per_second"], found["latency_ms"]["p50"]

    def theirs(model: str, concurrency: int) -> tuple[float, float]:
        flags = f"--port {address.rpartition(':')[2]} --model {model} --concurrency {concurrency} --seconds 3"
        found = json.loads(subprocess.check_output([*peers, "load", args.work, *flags.split(), "--mode", args.mode]))
        return found["throughput"], found["p50_us"] / 1000

    print("| Case | Queries/s: bench, perf_analyzer | Ratio | p50 ms | Ratio |\n|---|---|---|---|---|")
    with trial_server([str(args.models / f"{name}.onnx") for name in dict(CASES)]) as address:
        for model, concurrency in CASES[: args.cases]:
            orders = [(ours, theirs)[:: -1 if number % 2 else 1] for number in range(args.rounds)]
            rounds = [{tool: tool(model, concurrency) for tool in order} for order in orders]
            cells = []
            for figure, digits in ((0, 0), (1, 2)):
                medians = (statistics.median(each[tool][figure] for each in rounds) for tool in (ours, theirs))
                ratios = [each[ours][figure] / each[theirs][figure] for each in rounds]
                cells.append(", ".join(f"{value:,.{digits}f}" for value in medians))
                cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
            print(f"| {model}@{concurrency} | {' | '.join(cells)} |", flush=True)
    print(f"The local loop adds {statistics.median(loop_microseconds() for _ in range(5)):.2f} µs to a run.")


if __name__ == "__main__":
    main()
