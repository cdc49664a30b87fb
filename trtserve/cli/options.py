"""Arguments that several commands share."""

from typing import Annotated

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead.")]
Target = Annotated[
    str, typer.Argument(metavar="ENGINE", help="An engine file, an ONNX file, or grpc://host:port/model.")
]
DATA_HELP = "An .npy file, an .npz file keyed by input name, an image, or a folder of these."
