import random

import pytest

from trtserve.report.names import abbreviate

BERT = [
    f"/encoder/layer.{number}/attention/self/{part}/{op}"
    for number in range(12)
    for part in ("query", "key", "value")
    for op in ("MatMul", "Add")
]
MOBILENET = [
    f"mobilenetv20_features_linearbottleneck{block}_conv{conv}_fwd" for block in range(17) for conv in range(3)
]
ENGINES = [f"models/{kind}/yolox-nano-416-calibrated-on-coco.engine" for kind in ("int8", "fp16")]


@pytest.mark.parametrize("names", [BERT, MOBILENET, ENGINES])
@pytest.mark.parametrize("width", [16, 22, 30])
def test_shortened_names_stay_distinct(names, width):
    short = abbreviate(names, width, "..")
    assert len(set(short)) == len(names) and max(map(len, short)) <= width


def test_a_name_keeps_whole_words_where_they_fit():
    assert abbreviate(BERT, 22)[0] == "…layer.0…query/MatMul"
    assert abbreviate(["conv1", "x" * 30], 8) == ["conv1", "…xxxxxxx"]


def test_any_name_fits():
    chance = random.Random(0)
    names = ["".join(chance.choices("ab1/._ +", k=chance.randrange(40))) for _ in range(300)]
    for width in (4, 9, 20):
        assert max(map(len, abbreviate(names, width, ".."))) <= width
