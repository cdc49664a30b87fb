"""How an engine with a tokenizer is served: what its config.pbtxt says of `text`, and how its batches are padded."""

import re
from dataclasses import replace
from typing import Any

from trtserve.core.errors import ModelError
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import DYNAMIC
from trtserve.core.text_info import TEXT_INPUT
from trtserve.core.token_budget import CPU_BUDGET, GPU_BUDGET, TokenBudget
from trtserve.processing.postprocessors.base import RERANK, kind_of
from trtserve.protocol.messages import Message
from trtserve.runtime.loaded import LoadedEngine
from trtserve.server.models.text_input import TextInput
from trtserve.server.repository.signature_check import config_type
from trtserve.server.repository.version import Version
from trtserve.server.scheduling.padding import PaddedLayout

_SHORTEST_GPU_LENGTH = 16


def build_settings(version: Version) -> dict[str, Any]:
    """Fields of `BuilderConfig`, from the parameters of an ONNX file's config.pbtxt."""
    if version.tokenizer is None:
        return {}
    given = {key: value.string_value.strip() for key, value in version.config.parameters.items()}
    max_tokens, truncate = given.get("max_tokens"), given.get("truncate", "false").lower()
    if max_tokens is not None and not re.fullmatch(r"[1-9][0-9]{0,8}", max_tokens):
        raise ModelError(f"config.pbtxt has max_tokens {max_tokens!r}, expected a number from 1")
    if truncate not in ("true", "false"):
        raise ModelError(f"config.pbtxt has truncate {truncate!r}, expected true or false")
    return {
        "tokenizer": str(version.tokenizer),
        "postprocess": given.get("postprocess"),
        "max_tokens": None if max_tokens is None else int(max_tokens),
        "truncate": truncate == "true",
    }


def text_input(engine: LoadedEngine, config: Message) -> tuple[TextInput | None, Message]:
    """The engine's text input, if it has one, and the configuration without that input."""
    if (tokenizer := engine.tokenizer) is None:
        return None, config
    columns, rest = 2 if kind_of(engine.info.postprocess) == RERANK else 1, type(config)()
    rest.CopyFrom(config)
    for tensor in config.input:
        if tensor.name != TEXT_INPUT:
            continue
        dims = [DYNAMIC] * bool(config.max_batch_size) + list(tensor.dims)
        if (
            tensor.data_type not in (0, config_type("string"))
            or len(dims) > 2
            or dims[1:] not in ([], [DYNAMIC], [1], [2])
        ):
            raise ModelError(
                f"config.pbtxt must give input {TEXT_INPUT!r} the data_type TYPE_STRING and the dims [1], or [2] for "
                "pairs: correct them"
            )
        columns = 2 if dims[-1:] == [2] else columns
        rest.input.remove(tensor)
    return TextInput(tokenizer, columns, is_shown=not rest.input or len(rest.input) < len(config.input)), rest


def token_budget(info: EngineInfo) -> TokenBudget | None:
    if info.text is None:
        return None
    budget = CPU_BUDGET if info.backend == "cpu" else GPU_BUDGET
    return budget if info.text.why_unpadded is None else replace(budget, max_padding=0)


def padded_layout(engine: LoadedEngine) -> PaddedLayout | None:
    """None unless the engine may be padded, and takes several lengths."""
    info = engine.info
    if info.text is None or info.text.why_unpadded is not None:
        return None
    limits, axes = info.shape_ranges[info.text.ids_input], info.text.token_axes
    if limits.min[1] == (longest := limits.max[1]):
        return None
    outputs = zip(engine.output_stage.raw_outputs or info.outputs, info.outputs, strict=True)
    # A CUDA graph is for one shape, so a GPU runs only a few lengths.
    powers = [_SHORTEST_GPU_LENGTH << step for step in range(longest.bit_length())]
    return PaddedLayout(
        pad_values={spec.name: info.text.pad_id if spec.name == info.text.ids_input else 0 for spec in info.inputs},
        token_axes={own.name: axes[shown.name] for shown, own in outputs if axes.get(shown.name)},
        lengths=() if info.backend == "cpu" else (*(each for each in powers if each < longest), longest),
    )
