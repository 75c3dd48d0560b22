"""Outlines as converters and cameras leave them: drawn rightly, or refused with the cause."""

import json

import numpy as np
import pytest
from files import noise, save
from PIL import ExifTags, Image
from test_layouts import masks_in, read

from anyrank.data import DataError

pytest.importorskip("pycocotools")

CORNERS = [[2, 1], [10, 1], [10, 5], [2, 5]]
FLAT = np.ravel(CORNERS).tolist()


def box(value=1, shape=(16, 16)):
    mask = np.zeros(shape, np.uint8)
    mask[1:5, 2:10] = value
    return mask


def coco(root, size=(16, 16), **changes):
    """Write three images with a box each. The `changes` apply to the annotation of 1.jpg."""
    images = []
    annotations = []
    for number in range(3):
        save(root / f"{number}.jpg", noise(number, *size, 3))
        images.append({"id": number, "file_name": f"{number}.jpg", "height": size[0], "width": size[1]})
        annotations.append({"image_id": number, "category_id": 4, "segmentation": [FLAT]})
    annotations[1] |= changes
    document = {"images": images, "annotations": annotations, "categories": [{"id": 4, "name": "roof"}]}
    (root / "_annotations.coco.json").write_text(json.dumps(document))
    return root


def photo(file, shape, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    save(file, noise(0, *shape, 3), exif=exif)


@pytest.mark.parametrize(
    ("changes", "is_corrected"),
    [
        ({}, False),
        ({"image_id": 1.0, "category_id": "4"}, False),
        ({"image_id": "1"}, True),
        ({"segmentation": [CORNERS]}, True),
        ({"segmentation": CORNERS}, True),
        ({"segmentation": FLAT}, True),
        ({"segmentation": [FLAT, [7, 7], []]}, False),
    ],
)
def test_slips_of_converters_give_the_clean_masks(changes, is_corrected, tmp_path):
    parts = read(coco(tmp_path, **changes))
    assert np.array_equal(masks_in(parts.train), [box()] * 3)
    assert bool(parts.corrections) == is_corrected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": "1.jpg"}, r"json: .*image_id '1\.jpg', which no image has, while 1\.jpg has no annotation"),
        ({"category_id": 0}, "json: .*category_id 0, which no category has"),
        ({"segmentation": [[value / 16 for value in FLAT]]}, r"json\[1\.jpg\]: .*between 0 and 1"),
        ({"segmentation": [[*FLAT, 3, float("nan")]]}, r"json\[1\.jpg\]: .*coordinate nan"),
        ({"segmentation": [[*FLAT, -3e6, 0]]}, r"json\[1\.jpg\]: .*coordinate -3e\+06"),
        ({"segmentation": [[value + 40 for value in FLAT]]}, r"json\[1\.jpg\]: .*cover no pixel"),
        ({"segmentation": [FLAT[:-1]]}, r"json\[1\.jpg\]: .*not a list of x and y"),
        ({"segmentation": [[2, 1, 10, 5]]}, r"json\[1\.jpg\]: .*only two corners"),
        ({"segmentation": {"size": [16, 16], "counts": [3, 4]}}, r"json\[1\.jpg\]: .*do not add up"),
    ],
)
def test_outlines_that_cannot_be_drawn_are_named(changes, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(coco(tmp_path, **changes))


@pytest.mark.parametrize(("point", "message"), [([float("inf"), 0], "coordinate inf"), ([1, 0.9], "between 0 and 1")])
def test_labelmes_points_are_checked_too(point, message, tmp_path):
    save(tmp_path / "a.png", noise(0, 16, 16))
    shapes = [{"label": "roof", "points": [[0.1, 0.1], [0.8, 0.2], point]}]
    (tmp_path / "a.json").write_text(json.dumps({"shapes": shapes, "imageHeight": 16, "imageWidth": 16}))
    with pytest.raises(DataError, match=message):
        read(tmp_path)


def test_polygons_without_any_object_and_deeply_nested_json_are_refused(tmp_path):
    file = coco(tmp_path) / "_annotations.coco.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"annotations": []}))
    with pytest.raises(DataError, match="Every mask is empty"):
        read(tmp_path)
    file.write_text("[" * 100_000)
    with pytest.raises(DataError, match="not valid JSON"):
        read(tmp_path)


def test_the_size_in_a_coco_file_says_how_a_turned_photo_was_outlined(tmp_path):
    coco(tmp_path, size=(12, 16))
    photo(tmp_path / "1.jpg", (12, 16), orientation=6)  # It was outlined as it is stored.
    photo(tmp_path / "2.jpg", (16, 12), orientation=8)  # It was outlined as it is shown.
    masks = read(tmp_path).full_size_masks
    assert np.array_equal(masks[1][0], np.rot90(box(shape=(12, 16)), -1))
    assert np.array_equal(masks[2][0], box(shape=(12, 16)))

    photo(tmp_path / "1.jpg", (12, 16), orientation=3)
    with pytest.raises(DataError, match=r"1\.jpg has the EXIF orientation 3"):
        read(tmp_path)


def test_a_stray_folder_of_images_does_not_hide_those_beside_the_coco_file(tmp_path):
    coco(tmp_path / "train")
    save(coco(tmp_path / "valid") / "images/0.jpg", noise(9, 16, 16, 3))
    parts = read(tmp_path)
    assert parts.val.names == [str(tmp_path / f"valid/{number}.jpg") for number in range(3)]
    assert "Passed over the images in valid/images/ (1)" in parts.remarks[0]


def yolo_line(index, corners=CORNERS, size=(16, 16)):
    return " ".join(map(str, [index, *np.divide(corners, size[::-1]).ravel()]))


@pytest.mark.parametrize(
    ("images", "labels"), [("{}/images", "{}/labels"), ("images/{}", "labels/{}"), ("{}", "{}")], ids=str
)
@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("data.yaml", "names: [no, unused, '007']"),
        ("roofs.yml", "names:\n  2: 007\n  0: no\n  1: unused"),
        ("classes.txt", "no\r\nunused\r\n007\r\n"),
        ("classes.TXT", "no\nunused\n007"),
    ],
)
def test_yolo(images, labels, table, text, tmp_path):
    whole = [[0, 0], [16, 0], [16, 8], [0, 8]]
    for split in ("train", "val"):
        for number in range(3):
            save(tmp_path / images.format(split) / f"a.{number}.jpg", noise(number + len(split), 16, 16, 3))
        folder = tmp_path / labels.format(split)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "a.0.txt").write_text(f"{yolo_line(2)}\r\n\r\n{yolo_line(0, whole)}", encoding="utf-8-sig")
        (folder / "a.1.txt").touch()
    save(tmp_path / images.format("test") / "b.jpg", noise(0, 16, 16, 3))
    (tmp_path / table).write_text(text)
    (tmp_path / "README.txt").write_text("Roofs, seen from above.")

    parts = read(tmp_path)
    expected = box(2)
    expected[:8] = np.maximum(expected[:8], 1)
    assert parts.classes == ["background", "no", "007"]
    for dataset in (parts.train, parts.val):
        assert np.array_equal(masks_in(dataset), [expected, box(0), box(0)])
    assert parts.test is None
    assert "2 image(s) have no text file" in parts.remarks[0]
    assert "have no masks, so are not scored" in parts.remarks[1]


def test_yolo_without_names_on_a_turned_photo(tmp_path):
    photo(tmp_path / "images/a.jpg", (16, 12), orientation=6)
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/a.txt").write_text(yolo_line(3, size=(12, 16)))
    for parts in (read(tmp_path), read(tmp_path, masks="labels/*.txt")):
        assert parts.classes == ["background", "3"]
        assert np.array_equal(parts.full_size_masks[0][0], box(shape=(12, 16)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 0.5 0.5 0.2 0.2", "only a box"),
        (yolo_line(0) + " 0.97", "three pairs"),
        (yolo_line(0, size=(1, 1)), "between 0 and 1"),
        (yolo_line(0) + " nan 0", "between 0 and 1"),
        (yolo_line(1), "no class 1"),
        (yolo_line(0).replace(".", ","), "could not convert"),
    ],
)
def test_a_bad_yolo_line_is_named_and_never_taken_for_an_empty_image(line, message, tmp_path):
    for name, text in (("a", yolo_line(0)), ("b", f"{yolo_line(0)}\n{line}")):
        save(tmp_path / f"{name}.png", noise(0, 16, 16))
        (tmp_path / f"{name}.txt").write_text(text)
    (tmp_path / "data.yaml").write_text("names: [roof]")
    with pytest.raises(DataError, match=rf"b\.txt: line 2 .*{message}"):
        read(tmp_path)
    assert len(read(tmp_path, skip_bad=True).train) == 1


@pytest.mark.parametrize("text", ["names: [person]\nkpt_shape: [17, 2]", "names: " + "[" * 2000], ids=["pose", "deep"])
def test_a_yolo_table_that_is_not_for_polygons_is_refused(text, tmp_path):
    save(tmp_path / "a.png", noise(0, 16, 16))
    (tmp_path / "a.txt").write_text(yolo_line(0))
    (tmp_path / "data.yaml").write_text(text)
    with pytest.raises(DataError, match=r"Cannot read the classes in .*data\.yaml"):
        read(tmp_path)
