import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.support import put_files
from trtserve import InputError
from trtserve.core.progress import BuildLog
from trtserve.data.box_labels import BoxLabels, LabeledObjects
from trtserve.data.coco_labels import CocoFile
from trtserve.data.label_classes import choose_mapping, possible_mappings
from trtserve.data.yolo_labels import read_yolo_labels

SIZE, BOX = (200, 100), [80, 20, 120, 80]
LINE = "1 0.5 0.5 0.2 0.6"
COCO_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


def yolo(root, files, images=("a.jpg",), labels="labels", data="images", log=None):
    put_files(root, files)
    return read_yolo_labels(root / labels, root / data, dict.fromkeys(images, SIZE), log or BuildLog())


def coco(root, images=("a.jpg",), log=None, entries=None, entry=(), annotation=(), encoding="utf-8"):
    document = {
        "images": entries or [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100, **dict(entry)}],
        "annotations": [{"image_id": 7, "category_id": 3, "bbox": [80, 20, 40, 60], **dict(annotation)}],
        "categories": [{"id": 3, "name": "car"}],
    }
    put_files(root, {"coco.json": json.dumps(document).encode(encoding)})
    return CocoFile(root / "coco.json").for_images(root / "val", dict.fromkeys(images, SIZE), log or BuildLog())


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE} 0.87",
        f"{LINE}\n{LINE}0",
        f"\r\n# by hand\r\n{LINE}\r\n\x1a",
        LINE.encode("utf-16"),
        "1.0\t5e-1\t.5\t0.2\t0.6",
        "1 0,5 0,5 0,2 0,6",
        "1,0.5,0.5,0.2,0.6",
        "1 0.4 0.2 0.6 0.5 0.5 0.8",
        "1 0.4 0.2 0.6 0.5 0.5 0.8 0.87",
        f"{LINE} 0.1 0.1 2 0 0 0",
        f"{LINE} 0 0 0 0 0 0",
    ],
)
def test_the_forms_of_a_yolo_line(tmp_path, content):
    objects = yolo(tmp_path, {"labels/a.txt": content}).objects["a.jpg"]
    assert objects.categories.tolist() == [1]
    np.testing.assert_allclose(objects.boxes, [BOX])


@pytest.mark.parametrize(
    "line",
    ["1 100 50 40 60", "car 0.5 0.5 0.2 0.6", "-1 .5 .5 .2 .6", "0.5 .5 .5 .2 .6", "1 .5 .5 .2", "1 nan .5 .2 .6"],
)
def test_a_faulty_yolo_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match=r"a\.txt, line 2: cannot read"):
        yolo(tmp_path, {"labels/a.txt": f"{LINE}\n{line}"})


@pytest.mark.parametrize(
    ("labels", "data", "folder"),
    [
        ("labels/val", "images/val", ""),
        ("labels", "images/val", ""),
        ("labels", "photos/val", ""),
        ("labels", "images", "val/"),
        ("labels/val", "images", "val/"),
        ("labels", ".", "images/val/"),
    ],
)
def test_an_image_takes_only_the_file_of_its_own_split(tmp_path, labels, data, folder):
    files = {"labels/val/a.b.TXT": LINE, "labels/val/c.txt": "", "labels/train/d.txt": LINE}
    images, log = [folder + name for name in ("a.b.jpg", "c.png", "d.jpg")], BuildLog()
    found = yolo(tmp_path, files, images, labels, data, log)
    assert [len(found.objects[image].boxes) for image in images] == [1, 0, 0]
    assert "1 of 3 image(s)" in log.warnings[0]


def test_yolo_labels_of_other_images_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"as a\.txt would be for a\.jpg"):
        yolo(tmp_path, {"labels/b.txt": LINE})
    with pytest.raises(InputError, match="is named after an image"):  # One file cannot describe both.
        yolo(tmp_path, {}, ["day/b.jpg", "night/b.jpg"])


@pytest.mark.parametrize("names", [{"val/labels/classes.txt": "bus\ncar"}, {"data.yaml": "names: [bus, car]"}])
def test_yolo_labels_find_their_names(tmp_path, names):
    assert yolo(tmp_path, {"val/labels/a.txt": LINE, **names}, labels="val/labels").names == {0: "bus", 1: "car"}


def test_names_come_only_from_the_dataset_itself(tmp_path):
    files = {"cars/labels/a.txt": LINE, "data.yaml": "names: [cat, dog]"}
    assert yolo(tmp_path, files, labels="cars/labels").names == {}
    assert yolo(tmp_path, {"cars/data.yaml": "nc: 2"}, labels="cars/labels").names == {}
    assert yolo(tmp_path, {"cars/data.yaml": "names: [bus, car]"}, labels="cars/labels").names == {0: "bus", 1: "car"}


@pytest.mark.parametrize(
    "form",
    [
        {"encoding": "utf-8-sig"},
        {"encoding": "utf-16"},
        {"annotation": {"image_id": 7.0, "category_id": 3.0}},
        {"entry": {"file_name": "C:\\data\\val2017\\a.jpg"}},
        {"entry": {"id": "7", "width": None}, "annotation": {"bbox": ["80", 20, 40, 60], "iscrowd": None}},
        {"entry": {"width": 400, "height": 200}, "annotation": {"bbox": [160, 40, 80, 120]}},
        {"entries": [{"id": 1, "file_name": "train/a.jpg"}, {"id": 7, "file_name": "val/a.jpg"}]},
    ],
)
def test_the_forms_of_a_coco_file(tmp_path, form):
    found = coco(tmp_path, **form)
    assert (found.objects["a.jpg"].boxes.tolist(), found.used_categories, found.names) == ([BOX], [3], {3: "car"})


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"images": ["a.jpg", "b.jpg"]}, "no entry for b.jpg"),
        ({"images": ["day/a.jpg", "night/a.jpg"]}, "for both day/a.jpg and night/a.jpg"),
        ({"entries": [{"id": 1, "file_name": "x/a.jpg"}, {"id": 7, "file_name": "y/a.jpg"}]}, "several entries"),
        ({"entries": [{"id": 7, "file_name": "a.jpg"}, {"id": 7, "file_name": "b.jpg"}]}, "more than one image"),
        ({"entry": {"width": 100, "height": 200}}, "EXIF"),
        ({"entry": {"width": 640, "height": 640}}, "another shape"),
        ({"annotation": {"bbox": [0.4, 0.2, 0.2, 0.6]}}, "fractions of the image"),
        ({"annotation": {"bbox": [1, 2, 3]}}, r"annotations\.0\.bbox"),
        ({"annotation": {"bbox": [1, 2, float("nan"), 4]}}, r"annotations\.0\.bbox\.2"),
        ({"annotation": {"category_id": 4}}, "category_id 4"),
        ({"annotation": {"image_id": 8}}, "image_id 8"),
    ],
)
def test_a_coco_file_that_would_give_a_wrong_map_is_refused(tmp_path, form, message):
    with pytest.raises(InputError, match=message):
        coco(tmp_path, **form)


def test_corners_in_place_of_sizes_are_noticed(tmp_path):
    coco(tmp_path, annotation={"bbox": [120, 40, 180, 90]}, log=(log := BuildLog()))
    assert "reach past their image" in log.warnings[0]


@pytest.mark.parametrize("text", ["", '{"images": [', "[" * 100_000, '[{"bbox": [1, 2, 3, 4]}]', "file,label\na.jpg,1"])
def test_other_files_are_told_the_two_formats(tmp_path, text):
    put_files(tmp_path, {"labels.json": text})
    with pytest.raises(InputError, match="a COCO JSON file, or a folder of YOLO"):
        CocoFile(tmp_path / "labels.json")


def labels_of(names, used, are_indices=False):
    objects = LabeledObjects(np.zeros((len(used), 4)), np.array(used), np.zeros(len(used), bool))
    names = names if isinstance(names, dict) else dict.fromkeys(names, "")
    return BoxLabels({"a.jpg": objects}, names, Path("labels"), are_indices)


def classes_of(labels, names=(), count=None, overlaps=(), log=None):
    mappings = possible_mappings(labels, names, count)
    mapping = choose_mapping(mappings, labels, Counter(dict(overlaps)), log or BuildLog())
    return [mapping.classes.get(category) for category in labels.used_categories]


@pytest.mark.parametrize(
    ("labels", "names", "count", "expected"),
    [
        (labels_of({1: "TV", 5: "Potted plant"}, [1, 5]), ["cat", "pottedplant", "tvmonitor"], 3, [2, 1]),
        (labels_of({0: "cat", 1: "dog"}, [0, 1], True), ["dog", "cat"], 2, [1, 0]),
        (labels_of({0: "cat", 1: "cat", 2: "dog"}, [1, 2]), ["cat", "dog"], 2, [0, 1]),
        (labels_of({1: "cat", 2: "puppy"}, [1, 2]), ["cat", "dog"], 2, [0, 1]),
        (labels_of({1: "person", 2: "car"}, [1, 2]), ["car"], 1, [None, 0]),
        (labels_of(COCO_IDS, [1, 13, 90]), (), 80, [0, 11, 79]),
        (labels_of(COCO_IDS, [1, 13, 90]), (), 91, [1, 13, 90]),
        (labels_of(COCO_IDS, [1, 13, 90]), (), 90, [0, 12, 89]),
        (labels_of([0, 1, 2], [1, 2]), (), 2, [0, 1]),
        (labels_of([0, 1, 2], [1, 2]), (), 3, [1, 2]),
        (labels_of([], [0, 5], True), (), 80, [0, 5]),
        (labels_of(range(80), [0, 11, 79], True), (), 91, [1, 13, 90]),
    ],
)
def test_categories_map_by_name_or_by_the_one_rule_that_fits(labels, names, count, expected):
    assert classes_of(labels, names, count) == expected


@pytest.mark.parametrize(
    ("labels", "names", "count"),
    [
        (labels_of({1: "car"}, [1]), (), 80),
        (labels_of([1, 2], [1, 2]), (), 3),  # The background may be the first class or the last.
        (labels_of([0, 1, 2], [0, 2]), (), 2),
        (labels_of({1: "puppy", 2: "cat"}, [1, 2]), ["cat", "dog"], 2),
        (labels_of([], [0, 2], True), (), 2),
        (labels_of({0: "car"}, [0], True), (), 80),
    ],
)
def test_an_unclear_mapping_is_refused(labels, names, count):
    with pytest.raises(InputError, match="class_names"):
        classes_of(labels, names, count)


def test_detections_decide_between_numberings_and_expose_a_wrong_one():
    labels = labels_of(COCO_IDS, [1, 18])
    assert classes_of(labels, overlaps={(1, 0): 9, (18, 16): 3}) == [0, 16]
    assert classes_of(labels, overlaps={(1, 1): 9, (18, 18): 3}) == [1, 18]
    with pytest.raises(InputError, match="do not show how it numbers them"):  # Two numberings share their first class.
        classes_of(labels, overlaps={(1, 0): 90})
    classes_of(labels, count=80, overlaps={(1, 49): 9, (18, 16): 3}, log=(log := BuildLog()))
    assert "the mAP is probably wrong" in log.warnings[0]


def test_two_swapped_classes_are_noticed_beside_a_common_one():
    labels, log = labels_of({1: "person", 2: "cat", 3: "dog"}, [1, 2, 3]), BuildLog()
    classes_of(labels, count=3, overlaps={(1, 0): 90, (2, 2): 12, (2, 1): 1, (3, 1): 9}, log=log)
    assert not log.warnings
    classes_of(labels, count=3, overlaps={(1, 0): 90, (2, 2): 12, (3, 1): 10}, log=log)
    assert "every 'cat', 'dog' that it finds another class" in log.warnings[0]


def test_a_class_past_the_end_of_the_names_is_named():
    with pytest.raises(InputError, match=r"the class 2, counted from 0, and labels names only 2"):
        classes_of(labels_of({0: "cat", 1: "dog"}, [0, 2], True), ["cat", "dog", "fox"], 3)
