import numpy as np
import pytest

from trtserve import InputError
from trtserve.core import dtypes
from trtserve.protocol import codec
from trtserve.protocol.messages import inference


def test_any_bytes_are_refused_or_round_trip_as_strings():
    random, accepted = np.random.default_rng(0), 0
    valid = codec.to_raw(np.array(["", "é", "a\0b"], object))
    for _ in range(2000):
        raw = bytearray(valid[: random.integers(len(valid) - 3, len(valid) + 1)]) + bytes(int(random.integers(2)))
        raw[random.integers(len(raw))] = random.choice([0, 1, 2, 97, 255])
        try:
            strings = codec.from_raw("x", dtypes.STRING, (3,), bytes(raw))
        except InputError as error:
            assert "'x'" in str(error)
            continue
        accepted += 1
        assert codec.to_raw(strings) == raw
    assert 50 < accepted < 1950


def test_a_huge_claimed_shape_costs_nothing():
    for dtype in (dtypes.STRING, dtypes.BY_NAME["float32"]):
        with pytest.raises(InputError):
            codec.from_raw("x", dtype, (2**62, 2**62), b"")
    with pytest.raises(InputError):
        codec.from_raw("x", dtypes.BY_NAME["float32"], (0, 2**62, 2**62), b"")


def test_any_nonzero_byte_is_true():
    assert codec.from_raw("x", dtypes.BY_NAME["bool"], (2,), b"\0\xff").view(np.uint8).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("dtype", "contents", "words"),
    [
        ("int8", {"int_contents": [128]}, "-128 to 127"),
        ("uint8", {"uint_contents": [256]}, "0 to 255"),
        ("int64", {"int_contents": [1]}, "expected int64_contents"),
        ("float16", {"fp32_contents": [1]}, "raw_input_contents"),
    ],
)
def test_typed_contents_never_wrap_or_convert(dtype, contents, words):
    with pytest.raises(InputError, match=words):
        codec.from_typed("x", dtypes.BY_NAME[dtype], (1,), inference.InferTensorContents(**contents))
