"""TensorRT-RTX parses and builds without a GPU. It cannot run what it builds."""

from functools import cache

import pytest


@cache
def _library():
    trt = pytest.importorskip("tensorrt_rtx", reason="TensorRT-RTX is installed only on x86-64 Linux")

    class Errors(trt.ILogger):
        """The first logger serves the whole process."""

        def __init__(self):
            trt.ILogger.__init__(self)
            self.messages = []

        def log(self, severity, message):
            if severity in (trt.ILogger.Severity.ERROR, trt.ILogger.Severity.INTERNAL_ERROR):
                self.messages.append(message)

    return trt, Errors()


def build_plan(model, shapes):
    """The errors; none if a plan was built."""
    trt, logger = _library()
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    logger.messages.clear()
    if not parser.parse(model.SerializeToString()):
        return [parser.get_error(index).desc() for index in range(parser.num_errors)] or ["it does not parse"]
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for name, shape in shapes.items():
        profile.set_shape(name, shape, shape, (2 * shape[0], *shape[1:]))
    config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    return [] if plan is not None and plan.nbytes else list(logger.messages) or ["it does not build"]
