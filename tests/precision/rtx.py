"""TensorRT-RTX parses and builds without a GPU. It cannot run what it builds."""

import numpy as np
import pytest

from trtserve.backends.tensorrt.library import load_library, missing
from trtserve.backends.tensorrt.payload import PLAN


def require_rtx():
    if missing("tensorrt-rtx"):
        pytest.skip("TensorRT-RTX is installed only on x86-64 Linux")
    return load_library("tensorrt-rtx")


def plan_of(engine):
    return bytes(engine._loaded.file.payload[PLAN].read())


def build_plan(model, shapes):
    """Build with TensorRT-RTX directly, and return its errors: an empty list if it built a plan."""
    library = require_rtx()
    trt, log = library.release.trt, library.log
    builder, mark = trt.Builder(log.logger), log.errors
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse(model.SerializeToString()):
        return [parser.get_error(index).desc() for index in range(parser.num_errors)] or ["it does not parse"]
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in shapes.items():
        profile.set_shape(name, shape, shape, (2 * shape[0], *shape[1:]))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    return [] if plan is not None and plan.nbytes else log.since(mark, any_thread=True) or ["it does not build"]


def parsed_layers(model, read):
    """`read(trt, layer)` of each layer that the parser makes, or None if it refuses the model."""
    library = require_rtx()
    trt, logger = library.release.trt, library.log.logger
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        return None
    return [read(trt, network.get_layer(index)) for index in range(network.num_layers)]


def parsed_constants(model):
    """The distinct floats in the layers that the parser makes."""

    def read(trt, layer):
        kinds = {
            "CONSTANT": (trt.IConstantLayer, "weights"),
            "SCALE": (trt.IScaleLayer, "scale", "shift", "power"),
            "CONVOLUTION": (trt.IConvolutionLayer, "kernel", "bias"),
            "DECONVOLUTION": (trt.IDeconvolutionLayer, "kernel", "bias"),
            "ACTIVATION": (trt.IActivationLayer, "alpha", "beta"),
        }
        layer.__class__, *names = kinds.get(layer.type.name, (type(layer),))
        arrays = (np.array(getattr(layer, name)) for name in names)
        return [float(each) for array in arrays if array.dtype.kind == "f" for each in array.ravel()]

    layers = parsed_layers(model, read)
    return None if layers is None else np.unique([each for layer in layers for each in layer])
