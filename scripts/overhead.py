"""Compare a context's `run` with bare ONNX Runtime on one model, in alternating blocks.

python scripts/overhead.py resnet18.onnx
"""

import argparse
import statistics

import trtserve  # First, because it turns ONNX Runtime's telemetry off.

# isort: split
import onnxruntime as ort
from alternate import alternate, ratio

from trtserve.data.generate import generate_inputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--runs", type=int, default=15, help="in each block")
    args = parser.parse_args()
    engine = trtserve.Builder().build(trtserve.Network.from_onnx(args.model), trtserve.BuilderConfig(backend="cpu"))
    context, inputs = engine.create_context(), generate_inputs(engine.info, None)
    bare, twin = ort.InferenceSession(args.model), ort.InferenceSession(args.model)
    entrants = {
        "ONNX Runtime": lambda: bare.run(None, inputs),
        "trtserve": lambda: context.run(inputs),
        "ONNX Runtime again": lambda: twin.run(None, inputs),  # Shows how much of a ratio is noise.
    }
    times = alternate(entrants, args.rounds, args.runs)
    print("| Runner | ms | Time against ONNX Runtime: median (quartiles) |\n|---|---|---|")
    for name, rounds in times.items():
        print(f"| {name} | {statistics.median(rounds):.4f} | {ratio(rounds, times['ONNX Runtime'])} |")


if __name__ == "__main__":
    main()
