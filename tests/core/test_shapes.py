import pytest

from trtserve import InputError
from trtserve.core.shapes import ShapeRange, parse_shapes
from trtserve.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a:1x3x224x224,b:1x8", {"a": (1, 3, 224, 224), "b": (1, 8)}),
        ("serving/in:0:1x3", {"serving/in:0": (1, 3)}),
        ("in:0:4,in:1:2x2", {"in:0": (4,), "in:1": (2, 2)}),
        ("'a:1,b':2x2,\"c\":scalar", {"a:1,b": (2, 2), "c": ()}),
        ("a:0:[1, 3,8],b:[2]", {"a:0": (1, 3, 8), "b": (2,)}),
        (" a : 1X3 , b:0x2, ", {"a": (1, 3), "b": (0, 2)}),
        ("0:1x3,1:4", {"0": (1, 3), "1": (4,)}),
    ],
)
def test_spellings(text, expected):
    assert parse_shapes(text) == expected


@pytest.mark.parametrize("text", ["", "1x3", "a:", "a:-1x3", "a:1,3,8,8", "a:Nx3,b:1x2", "a:1x", "a:1.5", "a=1x3"])
def test_a_bad_spelling_shows_the_right_one(text):
    with pytest.raises(InputError, match="input:1x3x224x224"):
        parse_shapes(text)


@pytest.mark.parametrize("shapes", ["a:1,a:2", {"a": (1.5,)}, {"a": (-1,)}, {"a": 3}, "a:99999999999999999999"])
def test_impossible_shapes_name_the_input(shapes):
    with pytest.raises(InputError, match="'a'"):
        parse_shapes(shapes)


def test_range():
    limits = ShapeRange((1, 3, 0), (1, 3, -1), (8, 3, -1))
    assert str(limits) == "[1..8, 3, any]"
    assert limits.admits((8, 3, 0))
    assert not any(map(limits.admits, [(9, 3, 1), (0, 3, 1), (1, 2, 1), (1, 3), (1, 3, -1)]))


@pytest.mark.parametrize(("text", "size"), [("6MiB", 6 << 20), ("512KB", 512_000), ("1.5 gib", 3 << 29), ("7", 7)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "6M", "-1", "MiB", "1,5MB"])
def test_an_unclear_size_is_refused(text):
    with pytest.raises(InputError, match="256MiB"):
        parse_size(text)


def test_format_size():
    assert [format_size(size) for size in (8, 1536, 256 << 20)] == ["8 bytes", "1.5 KiB", "256 MiB"]
