from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from trtserve.core.tensors import Array

ASSETS = Path(__file__).resolve().parent.parent / "assets"


def demo(digit: Annotated[int, typer.Option(min=0, max=9, help="Which of the bundled digits to send.")] = 3) -> None:
    """Build a digit classifier, serve it, and call it over gRPC."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="trtserve-demo-") as folder:
        _demonstrate(Path(folder) / "digits.engine", digit)


def _demonstrate(path: Path, digit: int) -> None:
    import numpy as np

    from trtserve import Builder, Client, Network, Server
    from trtserve.report import terminal
    from trtserve.report.profile import layer_table

    engine = Builder().build(Network.load(ASSETS / "digits.onnx"))
    engine.save(path)
    terminal.show(
        f"1. Built {path.name} from digits.onnx, for the {engine.info.backend} backend in {engine.info.precision}"
    )
    pixels = np.load(ASSETS / "digits.npy")[digit]
    inputs = {"image": pixels[np.newaxis, np.newaxis].astype(np.float32) / 255}
    with Server([path], grpc_port=0) as server:
        address = f"127.0.0.1:{server.grpc_port}"
        terminal.show(f"2. Serving it over gRPC on {address}", "3. Sending a handwritten digit from MNIST")
        terminal.show("", _drawn(pixels, blocks=terminal.can_draw_blocks()), "")
        with Client(address) as client:
            result = client.infer("digits", inputs, layer_times=True)
    chances = result["probabilities"][0]
    terminal.show(
        f"4. The answer is {chances.argmax()}, with probability {chances.max():.1%}",
        f"5. Its layers, measured on that request ({result.compute_us} microseconds in all)",
        "",
        layer_table(result.layer_times or ()),
        "",
        "The server has stopped. For a model of your own:",
        "  trtserve build model.onnx -o model.engine",
        "  trtserve serve model.engine",
    )


def _drawn(pixels: "Array", *, blocks: bool) -> str:
    """Two rows of pixels to a line, so that the digit keeps its proportions."""
    glyphs, ink = " ▄▀█" if blocks else " .'#", pixels > 127
    lines = ("".join(glyphs[code] for code in row) for row in 2 * ink[::2] + ink[1::2])
    return "\n".join(f"   {line}" for line in lines if line.strip())
