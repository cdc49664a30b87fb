"""Time `trtserve analyze` on a model, as a whole process, and on ever longer made-up graphs.

python scripts/analysis_time.py mobilenetv2-7.onnx
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import trtserve
from trtserve.analysis.analyze import Subject
from trtserve.analysis.analyzer import AnalysisOptions
from trtserve.analysis.fit import MemoryBudget
from trtserve.analysis.targets import find_target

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
    question = AnalysisOptions(room=MemoryBudget(find_target("jetson-agx-orin"), None, None), dla_core=0)
    subjects = [Subject("chain", residual_chain(nodes), trtserve.BuilderConfig()) for nodes in NODES]
    command = [sys.executable, "-m", "trtserve", "analyze", Path(sys.argv[1]), "--ram", "6MiB", "--flash", "16MiB"]
    tasks = [lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=False)]
    tasks += [lambda subject=subject: subject.analyze(question) for subject in subjects]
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
