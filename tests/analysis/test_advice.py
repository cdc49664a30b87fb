"""Advice is computed: following it gives the promised figures."""

import json

import pytest

from tests.support import floats, model, real_model
from tests.text_models import POSITIONS, text_engine
from trtserve import Builder, BuilderConfig, Network, analyze, list_targets
from trtserve.analysis.analyzer import Analyzer


def dense(shape):
    nodes = "a = MatMul(x, w)  b = MatMul(a, v)  y = MatMul(b, u)"
    weights = {"w": floats(4, 256), "v": floats(256, 256), "u": floats(256, 4)}
    return Network.from_onnx(model(f"(float[{shape}] x) => (float[] y) {{ {nodes} }}", **weights))


DENSE, FIXED = dense("N,4"), dense("1,4")


def on(target, size):
    return {"target": target, "ram": list_targets()[target].reserved_bytes + size}


def followed(source, **options):
    """Check each piece of advice against an analysis that follows it. Return the options, and whether they fit."""
    verdict = analyze(source, **options).verdict
    before = {need.memory: need.margin_bytes for need in verdict.needs}
    for advice in verdict.advice:
        after = analyze(source, **options | advice.options)
        margins = {need.memory: need.margin_bytes for need in after.verdict.needs}
        assert (advice.margin_bytes, advice.fits) == (margins, after.fits)
        assert advice.saved_bytes == {name: margins[name] - before[name] for name in before}
        assert any(saved > 0 > before[name] for name, saved in advice.saved_bytes.items())
    return [(advice.options, advice.fits) for advice in verdict.advice]


FP16, INT8, INT4 = ({name: True} for name in ("fp16", "int8", "int4"))
BY_4, BY_8 = ({"compression": factor} for factor in (4, 8))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"flash": 50_000}, [(INT8, False), (BY_4, False), (BY_8, True)]),
        ({"flash": 50_000, "int8": True}, [(BY_8, True)]),
        ({"flash": 100, "int8": True, "compression": 8}, []),
        ({"ram": 1000}, [(INT8, True)]),
        ({"ram": 1000, "flash": 50_000}, [(INT8, False), (BY_4, False), (BY_8, False), (INT8 | BY_8, True)]),
        (on("t4", 100_000), [(FP16, False), (INT8, True)]),
        (on("l4", 60_000), [(FP16, False), (INT8, False), (INT4, True)]),
        (on("jetson-tx2", 100_000), [(FP16, False)]),
        (on("jetson-orin-nx", 100_000) | {"dla_core": 0, "allow_gpu_fallback": True}, [(INT8, True)]),
    ],
)
def test_only_what_the_target_can_use_and_what_helps(options, expected):
    assert followed(FIXED, **options) == expected


@pytest.mark.parametrize(
    ("source", "given", "expected"),
    [
        (DENSE, {"max_batch": 64}, {"max_batch": 4}),
        (FIXED, {"max_batch": 64}, {"max_batch": 4}),
        (DENSE, {"shapes": "x:64x4"}, {"shapes": "x:4x4"}),
        (DENSE, {"max_shapes": "x:64x4"}, {"shapes": "x:4x4", "max_shapes": None}),
    ],
)
def test_a_smaller_batch(source, given, expected):
    size = analyze(DENSE, shapes="x:4x4", ram=0).totals.ram_bytes
    assert followed(source, ram=size, **given) == [(INT8, False), (expected, True)]


def test_a_precision_and_a_batch_together_for_an_engine():
    *alone, (options, fits) = followed(Builder().build(FIXED, BuilderConfig(max_batch=64)), ram=1000)
    assert alone == [(INT8, False), ({"max_batch": 1}, False)] and fits and options.keys() == {"int8", "max_batch"}


def test_the_words_give_the_saving_or_say_that_nothing_helps():
    short, advice = analyze(FIXED, flash=50_000, int8=True).verdict.obstacles
    assert short.endswith("more flash") and advice == "compression=8 saves 34.8 KiB of flash, and then it fits"
    short, last = analyze(FIXED, flash=100, int8=True, compression=8).verdict.obstacles
    assert short.endswith("more flash") and "use a smaller model, or" in last


@pytest.mark.parametrize(("shortest", "advised"), [(1, ("x:1x64x4", True)), (100, ("x:1x100x4", False))])
def test_shorter_inputs_stay_within_an_engines_range(shortest, advised):
    engine = Builder().build(dense("N,L,4"), BuilderConfig(min_shapes=f"x:1x{shortest}x4", max_shapes="x:1x256x4"))
    size = analyze(engine, shapes="x:1x64x4", ram=0, int8=True).totals.ram_bytes
    assert followed(engine, ram=size, int8=True) == [({"shapes": advised[0]}, advised[1])]


@pytest.mark.slow
def test_shorter_texts_keep_an_engines_range(tmp_path):
    engine = text_engine(tmp_path)
    options, fits = followed(
        engine, ram=analyze(engine, shapes=f"input_ids:1x{POSITIONS // 2}", ram=0).totals.ram_bytes
    )[-1]
    assert fits and options["max_shapes"].startswith(f"input_ids:1x{POSITIONS // 2},")


def test_float_inputs_that_fill_a_microcontrollers_ram_are_named():
    wide = Network.from_onnx(model("(float[1,1024] x) => (float[] y) { y = MatMul(x, w) }", w=floats(1024, 2)))
    assert (
        "8-bit inputs in place of float32 saves 3 KiB of RAM" in analyze(wide, ram=2000, int8=True).verdict.obstacles[1]
    )


def test_fixed_shapes_are_advised_for_a_dla_only_if_they_help():
    def warnings(shape):
        source = Network.from_onnx(model(f"(float[{shape}] x) => (float[] y) {{ y = Relu(x) }}"))
        return analyze(source, dla_core=0, max_batch=4).warnings

    assert warnings("N,4,8,8")[-1] == "with shapes='x:4x4x8x8' in place of a range, the DLA runs 1 of 1 layers"
    assert warnings("1,4,8,8")[-1].startswith("with min_shapes='x:4x4x8x8' and max_batch=4 in place of a range")
    assert warnings("N,4,8,9000") == ("nothing runs on the DLA",)


def test_a_model_that_fits_is_not_analyzed_again(monkeypatch):
    monkeypatch.delattr(Analyzer, "with_options")
    assert analyze(DENSE, target="t4").verdict.advice == ()


def test_fp16_is_advised_for_slow_int8_only_if_it_is_faster():
    (warning,) = analyze(FIXED, target="jetson-tx2", int8=True).warnings
    half, full = (analyze(FIXED, target="jetson-tx2", fp16=each).totals.estimated_ms for each in (True, False))
    assert warning.endswith(f"with fp16=True instead, the estimate is {half / full:.0%} of FP32's")
    (warning,) = analyze(FIXED, target="jetson-tx2", int8=True, fp16=True).warnings
    assert warning.endswith("has no fast INT8")


@pytest.mark.parametrize(("target", "asked", "instead"), [("jetson-tx2", "fp8", "fp16"), ("stm32h743", "bf16", "int8")])
def test_a_substitute_is_a_precision_that_the_target_has(target, asked, instead):
    assert analyze(FIXED, target=target, **{asked: True}).verdict.obstacles[-1].endswith(f"use {instead}=True instead")


@pytest.mark.slow
@pytest.mark.parametrize("device", [("--target", "stm32h743"), ("--ram", "1MiB", "--flash", "2MiB")])
def test_case_e8_fp16_is_not_advised_where_it_saves_nothing(cli, device):
    verdict = json.loads(cli("analyze", real_model("mobilenetv2-7"), "--int8", *device, "--json").out)["verdict"]
    assert [(each["options"], each["fits"]) for each in verdict["advice"]] == [(BY_8, False)]
    words = " ".join(verdict["obstacles"])
    assert (
        "--fp16" not in words
        and "--compression 8 saves" in words
        and "saves 441 KiB of RAM" in words
        and "a smaller model" in words
    )
