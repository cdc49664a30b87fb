"""Run a configuration's warm-up requests on each context, before the model takes any other."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trtserve.core import dtypes
from trtserve.core.errors import ExecutionError, InputError, ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.tensors import Array
from trtserve.data.generate import generate_inputs
from trtserve.protocol import codec
from trtserve.protocol.messages import Message
from trtserve.runtime.loaded import LoadedContext
from trtserve.server.models.engine_model import served_info
from trtserve.server.models.signature import ModelSignature, reshaped
from trtserve.server.repository.signature_check import config_type


def warm_up(
    contexts: Sequence[LoadedContext], signature: ModelSignature, config: Message, files: Mapping[str, bytes]
) -> None:
    info = served_info(contexts[0].engine.info, signature)
    for sample in config.model_warmup:
        try:
            inputs = reshaped(_inputs(sample, info, signature, files), signature.input_reshapes)
            for context in contexts:
                for _ in range(sample.count or 1):
                    context.run(inputs)
        except (InputError, ExecutionError) as error:
            if type(error) not in (InputError, ExecutionError):  # The GPU is at fault.
                raise
            raise ModelError(f"the warm-up {sample.name!r} in config.pbtxt failed: {error}") from None


def _inputs(
    sample: Message, info: EngineInfo, signature: ModelSignature, files: Mapping[str, bytes]
) -> dict[str, Array]:
    lead = (sample.batch_size or 1,) if signature.max_batch else ()
    shapes = {name: (*lead, *given.dims) for name, given in sample.inputs.items()}
    arrays = generate_inputs(info, {name: signature.input_shape(name, shapes[name]) for name in shapes})
    for spec in info.inputs:
        name, dtype = spec.name, dtypes.BY_NAME[spec.dtype]
        if name not in sample.inputs:
            raise InputError(f"input {name!r} is missing")
        given = sample.inputs[name]
        if given.data_type not in (0, config_type(spec.dtype)):
            raise InputError(f"input {name!r} has another data_type, expected {dtype.wire}")
        if given.input_data_file:  # Its first row stands for each, as for Triton.
            size = None if dtype is dtypes.STRING else math.prod(given.dims) * dtype.numpy.itemsize
            row = codec.from_raw(name, dtype, tuple(given.dims), files[given.input_data_file][:size])
            arrays[name] = np.broadcast_to(row, shapes[name]).reshape(arrays[name].shape).copy()
        elif not given.random_data:
            arrays[name][...] = "" if dtype is dtypes.STRING else 0
    return arrays
