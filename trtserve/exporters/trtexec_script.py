"""The shell script that calls an old trtexec."""

import shlex

import onnx_ir as ir

from trtserve.core.config import BuilderConfig, uses_dla
from trtserve.core.errors import InputError
from trtserve.core.gpu_options import DLA_POOLS, parse_dla_pools, parse_shape_values, workspace_bytes
from trtserve.core.info import EngineInfo
from trtserve.core.shapes import format_shape
from trtserve.core.text import quoted
from trtserve.exporters.weak_onnx import CACHE, MODEL, layer_pins
from trtserve.graph.dynamic_shapes.bounds import how_to_bound, unbounded_inputs
from trtserve.graph.passes.prepare import TypeHints

_OLD_WORKSPACE_MIB = 1024
_START = """#!/bin/sh
# Builds model.plan with this machine's own TensorRT. Further arguments go to trtexec.
set -eu
cd "$(dirname "$0")"
trtexec=${TRTEXEC:-$(command -v trtexec || echo /usr/src/tensorrt/bin/trtexec)}
help=$("$trtexec" --help 2>&1 || true)
"""
_OWN_HEADER = rf"""# TensorRT may pass over a cache that names another release, and would then calibrate on noise.
version=$(echo "$help" | sed -n 's/.*\[TensorRT v\([0-9]*\)\].*/\1/p' | head -n 1)
[ -z "$version" ] || sed -i "1s/^TRT-[0-9]*-/TRT-$version-/" {CACHE}
"""


def script(model: ir.Model, hints: TypeHints, info: EngineInfo, config: BuilderConfig) -> str:
    """Also renames in `model`, as `layer_pins` does."""
    flags = [f"--onnx={MODEL}", "--saveEngine=model.plan", *_shape_flags(info, config, calibrated=bool(hints.ranges))]
    flags += _precision_flags(model, hints)
    flags += [f"--useDLACore={config.dla_core}", "--allowGPUFallback"] if uses_dla(config) else []
    flags += ["--noTF32"] if config.tf32 is False else []
    command = " \\\n    ".join(['exec "$trtexec"', *map(shlex.quote, flags), '$memory "$@"'])
    return f"{_START}{_OWN_HEADER if hints.ranges else ''}{_memory(config)}{command}\n"


def _shape_flags(info: EngineInfo, config: BuilderConfig, *, calibrated: bool) -> list[str]:
    if unbounded_inputs(info):
        raise InputError(f"TensorRT needs an upper bound on every size: {how_to_bound(info)}")
    values = parse_shape_values(config.shape_values)  # trtexec takes such values as if they were a shape.
    if unknown := [name for name in values if name not in info.shape_ranges]:
        raise InputError(f"--shape-values names {quoted(unknown)}: the model's inputs are {quoted(info.shape_ranges)}")
    listed = {name: limits for name, limits in info.shape_ranges.items() if limits.min != limits.max} | values
    if listed and calibrated:  # With a cache it looks up every input, and crashes on one that is absent.
        listed = info.shape_ranges | values
    spelled = {f"'{name}'" if ":" in name else name: limits for name, limits in listed.items()}
    return [
        f"--{bound}Shapes=" + ",".join(f"{name}:{format_shape(getattr(each, bound))}" for name, each in spelled.items())
        for bound in ("min", "opt", "max")
        if spelled
    ]


def _precision_flags(model: ir.Model, hints: TypeHints) -> list[str]:
    flags = [flag for flag, wanted in (("--fp16", hints.fp16), ("--int8", hints.int8)) if wanted]
    flags += [f"--calib={CACHE}"] if hints.ranges else []
    if spelled := ",".join(f"{name}:{precision}" for name, precision in layer_pins(model, hints).items()):
        flags += ["--precisionConstraints=obey", f"--layerPrecisions={spelled}", f"--layerOutputTypes={spelled}"]
    return flags


def _memory(config: BuilderConfig) -> str:
    """In MiB with no suffix, which every release reads alike."""
    pools = {DLA_POOLS[name]: size / 2**20 for name, size in parse_dla_pools(config.dla_pools).items()}
    if (workspace := workspace_bytes(config.workspace)) is not None:
        pools["workspace"] = workspace / 2**20
    spelled = ",".join(f"{name}:{size:.12g}" for name, size in pools.items())
    return (
        "# Before 8.4 there are no pools, and the workspace is a mere 16 MiB.\n"
        f"case $help in *memPoolSize*) memory={f'--memPoolSize={spelled}' if pools else ''} ;; "
        f"*) memory=--workspace={max(1, round(pools.get('workspace', _OLD_WORKSPACE_MIB)))} ;; esac\n"
    )
