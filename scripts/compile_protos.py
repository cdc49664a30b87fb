"""Compile protos/ into the descriptor set that the package loads. Run it after any change there."""

import sys
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).resolve().parent.parent
DESCRIPTORS = ROOT / "trtserve/protocol/descriptors.binpb"


def compile_protos(target: Path) -> int:
    files = sorted(path.name for path in (ROOT / "protos").glob("*.proto"))
    return protoc.main(
        ["protoc", f"-I{ROOT / 'protos'}", "--include_imports", f"--descriptor_set_out={target}", *files]
    )


if __name__ == "__main__":
    sys.exit(compile_protos(DESCRIPTORS))
