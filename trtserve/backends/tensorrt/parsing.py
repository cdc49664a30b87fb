"""Run TensorRT's ONNX parser on a graph, and map the network's layers back to nodes."""

import re
import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtserve.backends.tensorrt.attribution import tagged_names
from trtserve.backends.tensorrt.library import TensorRtLibrary
from trtserve.backends.tensorrt.log import plain, reasons
from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.errors import UnavailableError
from trtserve.graph import onnx_file
from trtserve.graph.passes.prepare import PreparedGraph

_ASSERTION = re.compile(r'.*&& "(?P<quoted>.*)"|Assertion failed: .*?(?<!:): (?P<bare>.*)', re.DOTALL)


class ParsedNetwork:
    """Holds the builder, network and parser together: the parser owns the network's weights, so it must stay alive."""

    def __init__(self, library: TensorRtLibrary, graph: PreparedGraph, config: BuilderConfig) -> None:
        release, log, dla = library.release, library.log, uses_dla(config)
        self.library, self.graph = library, graph
        mark = log.errors
        try:
            self.builder = release.trt.Builder(log.logger)
        except TypeError:  # The bindings raise it for a null pointer.
            raise UnavailableError(
                f"{release} cannot start ({reasons(log.since(mark))}): `trtserve doctor` shows what is installed"
            ) from None
        self.network = release.create_network(self.builder, weakly_typed=graph.hints is not None)
        self.parser = release.trt.OnnxParser(self.network, log.logger)
        release.prepare_parser(
            self.parser, dla=dla, compatible=bool(config.version_compatible or config.hardware_compatible)
        )

    def parse(self) -> list[tuple[ir.Node | None, str]]:
        """Parse the graph, and return each error with its node. The list is empty on success."""
        model, mark = self.graph.model, self.library.log.errors
        if onnx_file.fits_in_one_file(model):
            parsed = self.parser.parse(onnx_file.to_bytes(model))
        else:
            with tempfile.TemporaryDirectory(prefix="trtserve-") as folder:
                onnx_file.write(model, path := Path(folder) / "model.onnx")
                parsed = self.parser.parse_from_file(str(path))
        if parsed:
            return []
        nodes: dict[str | int, ir.Node] = dict(enumerate(model.graph))
        nodes |= {node.name or "": node for node in model.graph.all_nodes()}
        errors = [self.parser.get_error(index) for index in range(self.parser.num_errors)]
        found = [(nodes.get(self.library.release.failing_node(error)), _error_reason(error.desc())) for error in errors]
        return found or [(None, reasons(self.library.log.since(mark)))]

    def inputs(self) -> list[Any]:
        return [self.network.get_input(index) for index in range(self.network.num_inputs)]

    def outputs(self) -> list[Any]:
        return [self.network.get_output(index) for index in range(self.network.num_outputs)]

    def layers(self) -> list[Any]:
        return [self.network.get_layer(index) for index in range(self.network.num_layers)]

    def layers_with_nodes(self) -> list[tuple[Any, list[str]]]:
        """Return each layer with its nodes. A helper layer that the parser added belongs to the nodes that read it."""
        nodes = {node.name or "": node for node in self.graph.model.graph.all_nodes()}
        producers = {value.name: name for name, node in nodes.items() for value in node.outputs}
        readers: dict[str, dict[str, None]] = {}
        found = []
        for layer in reversed(self.layers()):
            results = [tensor.name for tensor in outputs_of(layer)]
            names = [name for name in tagged_names(layer.metadata or "", nodes) if name in nodes]
            names = names or [producers[name] for name in results if name in producers]
            names = names or list({name: None for result in results for name in readers.get(result, ())})
            for tensor in inputs_of(layer):
                readers.setdefault(tensor.name, {}).update(dict.fromkeys(names))
            found.append((layer, names))
        return found[::-1]


def inputs_of(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_input, range(layer.num_inputs)) if tensor is not None]


def outputs_of(layer: Any) -> list[Any]:
    return [tensor for tensor in map(layer.get_output, range(layer.num_outputs)) if tensor is not None]


def _error_reason(description: str) -> str:
    """Extract the reason from a parser error, which quotes the failed C++ condition and then usually a sentence."""
    if description.strip() in ("false", "Assertion failed: false"):
        return "it lacks this operator"
    found = _ASSERTION.match(description)
    return plain(description if found is None else found["quoted"] or found["bare"])
