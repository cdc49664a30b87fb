"""Race trtserve against other servers with NVIDIA's perf_analyzer, in alternating rounds, on loopback.

    python scripts/race.py --peers ../shared/peers --models DIR

`--peers` is the folder with `peers.py`, which installs and runs the other servers and perf_analyzer. DIR holds
tiny.onnx, image.onnx and mobilenetv2-7.onnx. Nothing else should run on the machine meanwhile.
"""

import argparse
import http.client
import json
import math
import operator
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import grpc
import psutil
from alternate import trtserve_command

from trtserve.protocol.messages import INFERENCE_SERVICE, inference

CASES = {"tiny@1": ("tiny", 1), "tiny@16": ("tiny", 16), "image@4": ("image", 4), "mobilenet@4": ("mobilenetv2-7", 4)}
GRPCIO = "trtserve-grpcio"
PEERS = ("triton-python", "kserve", "mlserver", GRPCIO)
# Each peer also runs in the layout that suits a heavy model on few cores, and its better result counts.
HEAVY_CASE, HEAVY_LAYOUT = "mobilenet@4", ("--threads", "1", "--instances", "2")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command: list[str]) -> Iterator[psutil.Process]:
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            yield psutil.Process(server.pid)
        except subprocess.CalledProcessError:
            log.seek(0)
            print(shlex.join(command), log.read()[-2000:].decode(errors="replace"), sep="\n", file=sys.stderr)
            raise
        finally:
            server.terminate()
            try:
                server.wait(20)
            except subprocess.TimeoutExpired:
                server.kill()


@contextmanager
def scraping(port: int) -> Iterator[None]:
    """Each second, as an eager Prometheus would."""

    def scrape() -> None:
        while not stop.wait(1):
            with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                connection.request("GET", "/metrics")
                assert b"nv_inference_count" in connection.getresponse().read()

    with ThreadPoolExecutor(1) as pool:
        stop = threading.Event()
        scraper = pool.submit(scrape)
        try:
            yield
        finally:
            stop.set()
    scraper.result()


def client_seconds() -> float:
    """The CPU time of the children that have ended, which are the runs of perf_analyzer."""
    times = psutil.Process().cpu_times()
    return times.children_user + times.children_system


def usage(server: psutil.Process, port: int, model: str) -> tuple[float, int]:
    """The CPU seconds of a server and its children, and the requests that it has answered; 0 if it does not count."""
    seconds = sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(recursive=True)))
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        ask = channel.unary_unary(f"/{INFERENCE_SERVICE}/ModelStatistics")
        try:
            answer = ask(inference.ModelStatisticsRequest(name=model).SerializeToString(), timeout=30)
        except grpc.RpcError:
            return seconds, 0
    return seconds, inference.ModelStatisticsResponse.FromString(answer).model_stats[0].inference_stats.success.count


def race(args: argparse.Namespace, models: Path) -> dict[tuple[str, str], list[dict[str, float]]]:
    """The result of each round, by case and entrant."""

    def peers(command: str, *words: object) -> list[str]:
        return [sys.executable, str(args.peers / "peers.py"), command, *map(str, words)]

    subprocess.run(peers("setup", args.work), check=True)
    serve = ["serve", str(models), "--http-port", "0", *shlex.split(args.serve)]
    checkouts = {"trtserve": None} | ({"baseline": args.baseline} if args.baseline else {})
    metrics_ports = {name: free_port() for name in checkouts}
    entrants = {
        name: [*trtserve_command(checkout), *serve, "--metrics-port", str(metrics_ports[name]), "--grpc-port"]
        for name, checkout in checkouts.items()
    }
    if GRPCIO in args.against:
        entrants[GRPCIO] = [*trtserve_command(), *serve, "--metrics-port", "0", "--transport", "grpcio", "--grpc-port"]
    for peer in (name for name in args.against if name != GRPCIO):
        entrants[peer] = peers("serve", peer, args.work, models, "--port")
        if HEAVY_CASE in args.cases:
            entrants[f"{peer} 1x2"] = peers("serve", peer, args.work, models, *HEAVY_LAYOUT, "--port")
    results, ports, servers = defaultdict(list), {}, {}
    with ExitStack() as stack:
        for name, command in entrants.items():
            ports[name] = free_port()
            servers[name] = stack.enter_context(running([*command, str(ports[name])]))
            subprocess.run(
                peers("check", args.work, models, "--port", ports[name]), check=True, stdout=subprocess.DEVNULL
            )
        for number in range(args.rounds):
            for case in args.cases:
                model, concurrency = CASES[case]
                names = [name for name in entrants if case == HEAVY_CASE or not name.endswith("1x2")]
                for name in names[:: -1 if number % 2 else 1]:
                    load = f"--port {ports[name]} --model {model} --concurrency {concurrency} --seconds {args.seconds}"
                    before = *usage(servers[name], ports[name], model), client_seconds()
                    with scraping(metrics_ports[name]) if name in checkouts else nullcontext():
                        result = json.loads(subprocess.check_output(peers("load", args.work, *load.split())))
                    after = *usage(servers[name], ports[name], model), client_seconds()
                    own, requests, clients = map(operator.sub, after, before)
                    scale = 1e6 / requests if requests else math.nan
                    results[case, name].append(result | {"cpu_us": own * scale, "client_us": clients * scale})
                    print(f"round {number + 1}, {case}, {name}: {results[case, name][-1]}", file=sys.stderr)
    return results


def report(results: dict[tuple[str, str], list[dict[str, float]]]) -> None:
    """Medians over the rounds, each with trtserve's ratio to it: the median, then the lowest and the highest round."""
    print(
        "| Case | Server | Requests/s | p50 µs | p99 µs | CPU µs per request | The client's |",
        "|---" * 7 + "|",
        sep="\n",
    )
    for (case, name), rounds in results.items():
        cells = []
        for key in ("throughput", "p50_us", "p99_us", "cpu_us", "client_us"):
            value = statistics.median(each[key] for each in rounds)
            ratios = [ours[key] / theirs[key] for ours, theirs in zip(results[case, "trtserve"], rounds, strict=True)]
            spread = f"; {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            cells.append("" if math.isnan(value) else f"{value:,.0f}{'' if name == 'trtserve' else spread}")
        print(f"| {case} | {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True)
    parser.add_argument("--models", type=Path, required=True)
    parser.add_argument("--work", type=Path, default=Path(".cache/peers"), help="where the peers are installed")
    parser.add_argument("--against", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--baseline", type=Path, help="a checkout of another commit, to race as well")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--serve", default="", help="more options for `trtserve serve`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for model in {CASES[case][0] for case in args.cases}:
            (Path(folder) / f"{model}.onnx").symlink_to((args.models / f"{model}.onnx").resolve(strict=True))
        report(race(args, Path(folder)))


if __name__ == "__main__":
    main()
