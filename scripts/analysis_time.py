"""Time `trtserve analyze` on a model, as a whole process, and on generated graphs of two lengths.

python scripts/analysis_time.py mobilenetv2-7.onnx
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import trtserve

ROUNDS, NODES = 5, (600, 6_000)


def residual_chain(nodes: int) -> trtserve.Network:
    network = trtserve.Network()
    value = network.add_input("x", "float32", ["batch", 8, 16, 16])
    for _ in range(nodes // 3):
        branch = network.add_activation(
            network.add_convolution(value, np.ones((8, 8, 3, 3), np.float32), padding=1), "relu"
        )
        value = network.add_operator("Add", value, branch)
    network.mark_output(value, "y")
    return network


def main() -> None:
    networks = list(map(residual_chain, NODES))
    command = [sys.executable, "-m", "trtserve", "analyze", Path(sys.argv[1]), "--ram", "6MiB", "--flash", "16MiB"]
    tasks = [lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=False)]
    tasks += [partial(trtserve.analyze, network, target="jetson-agx-orin", dla_core=0) for network in networks]
    seconds: list[list[float]] = [[] for _ in tasks]
    for _ in range(ROUNDS):
        for task, times in zip(tasks, seconds, strict=True):
            started = time.perf_counter()
            task()
            times.append(time.perf_counter() - started)
    whole, short, long = map(statistics.median, seconds)
    print(f"The command takes {whole:.2f} s.")
    print(
        f"{NODES[0]:,} nodes take {short:.2f} s, and {NODES[1]:,} take {long:.2f} s: {long / short:.1f} times as long."
    )


if __name__ == "__main__":
    main()
