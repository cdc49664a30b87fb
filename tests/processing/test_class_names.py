import json

import pytest
from PIL import Image

from tests.support import SHARED, build, save
from trtserve import Builder, BuilderConfig, InputError
from trtserve.processing.postprocessors.class_names import read_class_names

COLORS = "(float[N,3,8,8] x) => (float[N,3] y) { y = ReduceMean<axes=[2,3], keepdims=0>(x) }"
NAMES = ("red, crimson", "grün", "blue")
BY_INDEX = {"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(NAMES).encode(),
        (" \r\n".join(NAMES) + "\r\n\r\n").encode("utf-8-sig"),
        "\r".join(NAMES).encode("cp1252"),
        "\r\n".join(NAMES).encode("utf-16"),
        json.dumps(NAMES).encode(),
        json.dumps(BY_INDEX).encode(),
        json.dumps({"id2label": BY_INDEX, "depth": 50}).encode(),
        json.dumps({index: ["n0144", name] for index, name in BY_INDEX.items()}).encode(),
        "path: .\nnames:\n  2: blue\n  0: red, crimson  # Warm.\n  1: grün\nnc: 3\n".encode(),
        "nc: 3\r\nnames: ['red, crimson', grün,\r\n  blue]\r\n".encode(),
        "- red, crimson\n- grün\n- blue\n".encode(),
        "{0: 'red, crimson',\n 1: 'grün',\n 2: 'blue'}".encode(),
        "['red, crimson', 'grün', 'blue']".encode(),
        "2 blue\n0  red, crimson\n\n1\tgrün\n".encode(),
        "0: red, crimson\n1: grün\n2: blue\n".encode(),
        'index,name\n0,"red, crimson"\n1,grün\n2,blue\n'.encode(),
        "red, crimson;grün;blue\nred, crimson;grün;blue\n".encode(),
    ],
)
def test_files_as_people_have_them(tmp_path, content):
    (tmp_path / "names").write_bytes(content)
    assert read_class_names(tmp_path / "names") == NAMES


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (("кошка", "собака", "лиса"), "cp1251"),
        (("人", "自転車", "バイク", "飛行機"), "shift_jis"),
        (("汽车", "自行车", "行人", "红绿灯"), "gbk"),
        (("고양이", "강아지", "자전거"), "euc_kr"),
        (("niño", "Citroën", "Straße"), "cp1252"),
        (("cat", "dog", "fox"), "utf-16-le"),
    ],
)
def test_other_encodings(tmp_path, names, encoding):
    (tmp_path / "names.txt").write_bytes("\r\n".join(names).encode(encoding))
    assert read_class_names(tmp_path / "names.txt") == names


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("names: [no, on, 007, null]", ("no", "on", "007", "null")),
        ("0 person\n1 bicycle\n3 car", ("person", "bicycle", "", "car")),
        ("30 km/h\n50 km/h\nstop", ("30 km/h", "50 km/h", "stop")),
        ("0 degrees\n90 degrees", ("0 degrees", "90 degrees")),
        ("0\n1\n2", ("0", "1", "2")),
        ("0 stars\n1 star\n2 stars", ("0 stars", "1 star", "2 stars")),
        ("class 0\nclass 1", ("class 0", "class 1")),
        ("Apollo 11\nBoeing 747", ("Apollo 11", "Boeing 747")),
        ("0 - cat\n1 - dog", ("cat", "dog")),
        ("fox: 2\ncat: 0\ndog: 1", ("cat", "dog", "fox")),
        ("0 nothing\n9 cat", ("nothing", *[""] * 8, "cat")),
        ('index,mid,display_name\n0,/m/09x0r,Speech\n1,/m/0ytgt,"Child, kid"', ("Speech", "Child, kid")),
        ("0 7\n1 8", ("7", "8")),
        ("[unknown]\ncat", ("[unknown]", "cat")),
    ],
)
def test_a_number_is_an_index_only_where_the_numbers_count_the_lines(tmp_path, text, names):
    (tmp_path / "names").write_text(text)
    assert read_class_names(tmp_path / "names") == names


def test_the_data_yaml_of_coco():
    if not (path := SHARED / "data/coco/data.yaml").exists():
        pytest.skip(f"{path} is absent")
    names = read_class_names(path)
    assert (len(names), names[0], names[9], names[79]) == (80, "person", "traffic light", "toothbrush")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n\n", "holds no class names"),
        (b'{"1": "a", "2": "b"}', "not keyed by every index from 0"),
        (b'{"0": 5}', "holds no class names"),
        (b'{"0": "a"', "is not JSON"),
        (b"{0: 'a'", "is not YAML"),
        (b"names: " + b"[\n" * 5000, "is not YAML"),
        (b"names: coco.names", "holds no class names"),
        (b"1 cat\n2 dog", "do not start at 0"),
        (b"0 cat\n1 dog\n1 fox", "repeat"),
        (b"item {\n  id: 1\n  name: 'cat'\n}", "label map"),
        (b"\x93NUMPY\x01\x00", "is not text"),
        (b"name\n" * 500_000, "take over 2 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, content, words):
    (tmp_path / "names").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_class_names(tmp_path / "names")


def test_a_list_of_the_wrong_length_is_refused_but_a_detectors_is_kept():
    with pytest.raises(InputError, match=r"4 class names, and output 'y' has 3 classes.*background"):
        build(COLORS, class_names=["background", *NAMES])
    info = build("(float[1,7,20] x) => (float[1,7,20] y) { y = Relu(x) }", class_names=NAMES).info
    assert (info.class_names, "only exports will use them" in info.notes[-1]) == (NAMES, True)


def test_a_rebuild_keeps_the_names_and_not_their_file(tmp_path):
    (names := tmp_path / "secret-place.txt").write_text("a\nb\nc")
    build(COLORS, class_names=names).save(path := tmp_path / "m.engine")
    names.unlink()
    assert b"secret-place" not in path.read_bytes()
    assert Builder().rebuild(path).info.class_names == ("a", "b", "c")
    assert Builder().rebuild(path, BuilderConfig(class_names=NAMES)).info.class_names == NAMES


def test_run_prints_the_best_classes_of_each_image(cli, tmp_path):
    (tmp_path / "names.txt").write_text("red\n[bold]green\x1b[2J\nblue")
    (photos := tmp_path / "photos").mkdir()
    Image.new("RGB", (9, 9), (0, 255, 100)).save(photos / "leaf.png")
    Image.new("RGB", (9, 9), (100, 0, 255)).save(photos / "sky.png")
    engine = tmp_path / "m.engine"
    options = "--preprocess", "mean=0.5", "--class-names", tmp_path / "names.txt"
    cli("build", save(tmp_path / "m.onnx", COLORS), "-o", engine, *options)
    lines = [line.split() for line in cli("run", engine, "--input", photos).out.splitlines()]
    assert lines[0] == [str(photos / "leaf.png")]
    assert lines[2] == ["52.3%", "0.5", "1", "[bold]green\\x1b[2J"]
    ranking = json.loads(cli("run", engine, "--input", photos, "--json").out)["top_classes"][1]
    assert ranking["file"] == str(photos / "sky.png")
    assert [each["index"] for each in ranking["classes"]] == [2, 0, 1]
