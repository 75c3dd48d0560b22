"""Segmentation datasets as their makers ship them, each as a small generated folder."""

import base64
import io
import json
import shutil
import tracemalloc

import numpy as np
import pytest
from files import mask_folders, noise, save, square
from PIL import Image

from anyrank.data import DataError, load_segmentation
from anyrank.data.files.layouts import find_input_images
from anyrank.data.formats.masks import Mask, summarize_mask


def read(root, **settings):
    return load_segmentation(root, **{"size": (16, 16), "val_fraction": 0, "equalize": False} | settings)


def masks_in(dataset):
    return np.stack([dataset[index][1] for index in range(len(dataset))])


def blocks(seed, values):
    return np.random.RandomState(seed).choice(values, (4, 4)).repeat(4, 0).repeat(4, 1).astype(np.uint8)


def with_palette(indices):
    image = Image.frombytes("P", (16, 16), indices.tobytes())
    image.putpalette([0, 0, 0, *noise(0, 255 * 3).tolist()])
    return image


def test_nnunet_with_two_channels_named_labels_and_a_test_folder_without_masks(tmp_path):
    labels = {"background": 0, "kidney": 1, "tumour": 2, "cyst": 3, "ignore": 4}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": labels}))
    for number in range(3):
        save(tmp_path / f"labelsTr/case_{number}.png", blocks(number, [0, 1, 2, 4]))
        for folder, channel in (("imagesTr", 0), ("imagesTr", 1), ("imagesTs", 0), ("imagesTs", 1)):
            save(tmp_path / f"{folder}/case_{number}_000{channel}.png", noise(10 * channel + number, 16, 16))
    parts = read(tmp_path)
    assert parts.classes == ["background", "kidney", "tumour", "cyst"]
    assert np.array_equal(masks_in(parts.train), [blocks(number, [0, 1, 2, 255]) for number in range(3)])
    assert np.array_equal((255 * parts.train[1][0]).round(), [noise(1, 16, 16), noise(11, 16, 16)])
    assert parts.test is None
    assert parts.remarks == ["The images in imagesTs/ (6) have no masks, so are not scored."]


def test_nnunet_with_one_channel_and_with_volumes(tmp_path):
    for number in range(3):
        save(tmp_path / f"flat/imagesTr/case_{number}_0000.png", noise(number, 16, 16))
        save(tmp_path / f"flat/labelsTr/case_{number}.png", square(number))
    assert np.array_equal(masks_in(read(tmp_path / "flat").train), [square(number) for number in range(3)])
    for folder in ("imagesTr", "labelsTr"):
        (tmp_path / "deep" / folder).mkdir(parents=True)
        (tmp_path / "deep" / folder / "case_0.nii.gz").touch()
    with pytest.raises(DataError, match="3D volumes"):
        read(tmp_path / "deep")


def voc(root):
    for number in range(7):
        save(root / f"JPEGImages/2007_{number}.jpg", noise(number, 16, 16, 3))
    for number in range(6):
        save(root / f"SegmentationClass/2007_{number}.png", with_palette(blocks(number, [0, 7, 15, 255])))
        save(root / f"SegmentationObject/2007_{number}.png", with_palette(blocks(number, [0, 1, 255])))
    (root / "ImageSets/Segmentation").mkdir(parents=True)
    (root / "ImageSets/Segmentation/train.txt").write_text("2007_0\n2007_2\n2007_4\n")
    (root / "ImageSets/Segmentation/val.txt").write_text("2007_1\r\n2007_3\r\n\r\n", encoding="utf-8-sig")


def test_voc_with_its_lists_its_border_and_its_images_without_masks(tmp_path):
    voc(tmp_path / "VOCdevkit/VOC2012")
    parts = read(tmp_path)
    assert len(parts.classes) == 16
    assert np.array_equal(masks_in(parts.train), [blocks(number, [0, 7, 15, 255]) for number in (0, 2, 4)])
    assert np.array_equal(masks_in(parts.val), [blocks(number, [0, 7, 15, 255]) for number in (1, 3)])
    assert "SegmentationObject/ (6), JPEGImages/ (2)" in parts.remarks[0]
    assert masks_in(read(tmp_path, masks="SegmentationObject").train).tolist()[0] == blocks(0, [0, 1, 255]).tolist()

    voc(tmp_path / "VOCdevkit/VOC2007")
    with pytest.raises(DataError, match=r"several datasets.*--data"):
        read(tmp_path)


def write_coco(file, names, categories):
    images = [{"id": number, "file_name": name, "height": 16, "width": 16} for number, name in enumerate(names)]
    crowd = {"size": [16, 16], "counts": [14 * 16, 2 * 16]}  # These run down the columns, so they fill the last two.
    annotations = [
        {"image_id": 0, "category_id": 90, "area": 16, "segmentation": [[2, 2, 6, 2, 6, 6, 2, 6]]},
        {"image_id": 0, "category_id": 1, "area": 96, "segmentation": [[0, 0, 12, 0, 12, 8, 0, 8]]},
        {"image_id": 0, "category_id": 1, "area": 32, "iscrowd": 1, "segmentation": crowd},
    ]
    file.parent.mkdir(parents=True, exist_ok=True)
    categories = [{"id": number, "name": name} for number, name in categories.items()]
    file.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def coco_mask(person, toothbrush):
    mask = np.zeros((16, 16), np.uint8)
    mask[:8, :12] = mask[:, 14:] = person
    mask[2:6, 2:6] = toothbrush
    return mask


def test_coco_with_polygons_crowds_and_other_annotation_files(tmp_path):
    pytest.importorskip("pycocotools")
    for split in ("train", "val", "test"):
        names = [f"{split}{number}.jpg" for number in range(2)]
        for name in names:
            save(tmp_path / f"{split}2017" / name, noise(0, 16, 16, 3))
        for kind in ("instances", "person_keypoints") if split != "test" else ():
            write_coco(tmp_path / f"annotations/{kind}_{split}2017.json", names, {1: "person", 90: "toothbrush"})
    parts = read(tmp_path)
    assert parts.classes == ["background", "person", "toothbrush"]
    for dataset in (parts.train, parts.val):
        assert np.array_equal(masks_in(dataset), [coco_mask(1, 2), np.zeros((16, 16))])
    assert "person_keypoints_train2017.json" in parts.remarks[0]
    assert "test2017/ (2) have no masks" in parts.remarks[1]
    assert len(read(tmp_path, images="val2017", masks="instances_val2017.json").train) == 2


def test_coco_files_beside_their_images_and_a_model_that_numbers_its_classes_otherwise(tmp_path):
    pytest.importorskip("pycocotools")
    for folder, categories in (("first", {1: "cat", 90: "dog"}), ("second", {1: "dog", 90: "cat"})):
        for split in ("train", "valid"):
            save(tmp_path / folder / split / "a.jpg", noise(0, 16, 16, 3))
            write_coco(tmp_path / folder / split / "_annotations.coco.json", ["a.jpg"], categories)
    trained = read(tmp_path / "first")
    assert np.array_equal(masks_in(trained.val), [coco_mask(1, 2)])
    assert np.array_equal(masks_in(read(tmp_path / "second", classes=trained.encoding).val), [coco_mask(2, 1)])

    shutil.copy(tmp_path / "first/train/_annotations.coco.json", tmp_path / "first/train/again.json")
    with pytest.raises(DataError, match=r"Both .* outline .*--masks"):
        read(tmp_path / "first")


def test_labelme(tmp_path):
    patch = io.BytesIO()
    Image.fromarray(np.uint8([[1, 0], [1, 1]])).save(patch, "PNG")
    shapes = [
        {"label": "wall", "shape_type": "polygon", "points": [[0, 0], [7, 0], [7, 3], [0, 3]]},
        {"label": "door", "shape_type": "rectangle", "points": [[5, 9], [2, 2]]},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[0, 15], [15, 15]]},
        {
            "label": "door",
            "shape_type": "mask",
            "points": [[12, 4], [13, 5]],
            "mask": base64.b64encode(patch.getvalue()).decode(),
        },
    ]
    for name in ("a", "b", "unlabelled"):
        save(tmp_path / f"{name}.jpg", noise(0, 16, 16, 3))
    for name in ("a", "b"):
        document = {"shapes": shapes, "imagePath": f"..\\old\\{name}.jpg", "imageHeight": 16, "imageWidth": 16}
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
    expected = np.zeros((16, 16))
    expected[:4, :8] = 2
    expected[2:10, 2:6] = expected[4:6, 12] = expected[5, 13] = 1
    expected[15] = 255
    parts = read(tmp_path)
    assert parts.classes == ["background", "door", "wall"]
    assert np.array_equal(masks_in(parts.train), [expected, expected])
    assert "Passed over the images in ./ (1)" in parts.remarks[0]

    (tmp_path / "b.json").write_text('{"shapes": [')
    with pytest.raises(DataError, match=r"b\.json: it is not valid JSON"):
        read(tmp_path)


CAMVID_COLORS = {"Road": (128, 64, 128), "Sky": (128, 128, 128), "Void": (0, 0, 0), "Car": (64, 0, 128)}


@pytest.mark.parametrize(
    ("images", "masks", "table"),
    [("701_StillsRaw_full", "LabeledApproved_full", "label_colors.txt"), ("train", "train_labels", "class_dict.csv")],
)
def test_camvid_with_its_table_its_void_and_a_stray_color(images, masks, table, tmp_path):
    lines = [f"{red} {green} {blue}\t\t{name}" for name, (red, green, blue) in CAMVID_COLORS.items()]
    if table.endswith("csv"):
        lines = ["name,r,g,b", *(f"{name},{r}, {g}, {b}" for name, (r, g, b) in CAMVID_COLORS.items())]
    (tmp_path / table).write_text("\n".join(lines))
    palette = np.uint8(list(CAMVID_COLORS.values()))
    for number in range(3):
        mask = palette[blocks(number, [0, 1, 2])]
        mask[0, 0] = (1, 2, 3)
        save(tmp_path / images / f"0001TP_{number}.png", noise(number, 16, 16, 3))
        save(tmp_path / masks / f"0001TP_{number}_L.png", mask)
    parts = read(tmp_path)
    expected = np.stack([blocks(number, [2, 0, 255]) for number in range(3)])
    expected[:, 0, 0] = 255
    assert parts.classes == ["Sky", "Car", "Road"]
    assert np.array_equal(masks_in(parts.train), expected)
    assert "ignoring 0, #010203" in parts.description


@pytest.mark.parametrize(
    ("color", "side", "count", "hint"),
    [
        ((65, 0, 128), 40, 3, r"#410080 covers 39\.06%.*No mask has the table's Car \(#400080\)"),
        ((65, 0, 128), 5, 1, r"#410080.*table's Car"),
        ((128, 0, 64), 5, 2, "#800040"),
        ((128, 0, 64), 40, 1, "#800040"),
    ],
)
def test_a_class_whose_color_is_not_in_the_table_is_not_dropped(color, side, count, hint, tmp_path):
    lines = [f"{red} {green} {blue} {name}" for name, (red, green, blue) in CAMVID_COLORS.items()]
    (tmp_path / "label_colors.txt").write_text("\n".join(lines))
    masks = np.full((3, 64, 64, 3), CAMVID_COLORS["Road"], np.uint8)
    masks[:count, :side, :side] = color
    for number, mask in enumerate(masks):
        save(tmp_path / f"train/{number}.png", noise(number, 64, 64))
        save(tmp_path / f"train_labels/{number}.png", mask)
    with pytest.raises(DataError, match=hint):
        read(tmp_path)
    assert read(tmp_path, ignore_index=f"#{bytes(color).hex()}").ignore_index == 255


@pytest.mark.parametrize(
    ("count", "settings", "last_class"),
    [(12, {}, "Bicyclist"), (12, {"ignore_index": "none"}, "11"), (12, {"classes": 12}, "11"), (13, {}, "12")],
)
def test_segnets_classes_are_taken_only_for_masks_with_all_of_them(count, settings, last_class, tmp_path):
    mask = np.uint8(np.arange(16).reshape(4, 4) % count).repeat(4, 0).repeat(4, 1)
    for split in ("train", "val"):
        save(tmp_path / f"{split}/a.png", noise(len(split), 16, 16, 3))
        save(tmp_path / f"{split}annot/a.png", mask)
    parts = read(tmp_path, **settings)
    is_camvid = last_class == "Bicyclist"
    assert parts.classes[-1] == last_class
    assert parts.encoding.has_background != is_camvid
    assert np.array_equal(masks_in(parts.val), [np.where(is_camvid & (mask == 11), 255, mask)])


def test_camvid_as_segnet_ships_it(tmp_path):
    for split in ("train", "val", "test"):
        save(tmp_path / f"{split}/a.png", noise(0, 16, 16, 3))
        save(tmp_path / f"{split}annot/a.png", blocks(0, [0, 3, 10, 11]))
    parts = read(tmp_path, ignore_index=11)
    assert len(parts.classes) == 11
    assert np.array_equal(masks_in(parts.test), [blocks(0, [0, 3, 10, 255])])


def test_ade20k(tmp_path):
    rows = [f"{index}\t0.01\t5\t1\tthing {index // 2}, synonym {index}" for index in range(1, 151)]
    (tmp_path / "objectInfo150.txt").write_text("\n".join(["Idx\tRatio\tTrain\tVal\tName", *rows]))
    for split in ("training", "validation"):
        save(tmp_path / f"images/{split}/ADE_1.jpg", noise(0, 16, 16, 3))
        save(tmp_path / f"annotations/{split}/ADE_1.png", blocks(0, [0, 1, 77, 150]))
    parts = read(tmp_path)
    assert len(set(parts.classes)) == 150
    assert np.array_equal(masks_in(parts.val), [blocks(0, [255, 0, 76, 149])])


def drive(root):
    for split, numbers in (("training", (21, 22, 23)), ("test", (1, 2))):
        for number in numbers:
            save(root / f"{split}/images/{number:02}_{split}.tif", noise(number, 16, 16, 3))
            save(root / f"{split}/mask/{number:02}_{split}_mask.gif", 255 * square(8))
    for number in (21, 22, 23):
        save(root / f"training/1st_manual/{number}_manual1.gif", 255 * square(number - 21))


def test_drive_trains_on_the_vessels_and_names_the_field_of_view(tmp_path):
    drive(tmp_path)
    parts = read(tmp_path)
    assert np.array_equal(masks_in(parts.train), [square(number) for number in range(3)])
    assert parts.test is None
    assert "test/images/ (2) have no masks" in parts.remarks[0]
    assert "Passed over the images in training/mask/ (3), test/mask/ (2)" in parts.remarks[1]
    assert np.array_equal(masks_in(read(tmp_path, masks="mask").test), [square(8)] * 2)


def test_two_sets_of_masks_are_not_chosen_between_in_silence(tmp_path):
    mask_folders(tmp_path)
    mask_folders(tmp_path, mask=lambda number: square(8), name="outlines/{}.png")
    assert "Passed over the images in outlines/ (5)" in read(tmp_path).remarks[0]
    (tmp_path / "outlines").rename(tmp_path / "labels")
    with pytest.raises(DataError, match=r"--masks labels or --masks masks.*--masks labels masks"):
        read(tmp_path)
    assert np.array_equal(masks_in(read(tmp_path, masks="labels").train), [square(8)] * 5)
    assert np.array_equal(read(tmp_path, masks=["labels", "masks"]).train[2][1], [square(8), square(2)])


def test_flags_name_any_folders_and_patterns(tmp_path):
    for split in ("train", "val"):
        for city in ("ulm", "bonn"):
            save(tmp_path / f"leftImg8bit/{split}/{city}/1_leftImg8bit.png", noise(0, 16, 16))
            save(tmp_path / f"gtFine/{split}/{city}/1_gtFine_labelIds.png", square(len(city)))
            save(tmp_path / f"gtFine/{split}/{city}/1_gtFine_color.png", noise(0, 16, 16, 3))
    with pytest.raises(DataError, match="--images and --masks"):
        read(tmp_path)
    with pytest.raises(DataError, match=r"--images photos matches no images.*leftImg8bit/train/ulm/"):
        read(tmp_path, images="photos")
    parts = read(tmp_path, images="leftImg8bit", masks="*_labelIds.png")
    assert np.array_equal(masks_in(parts.val), [square(4), square(3)])


def test_a_folder_for_each_rater_in_the_order_of_their_numbers(tmp_path):
    for rater in (1, 2, 10):
        mask_folders(tmp_path, mask=lambda number, rater=rater: square(rater % 7), name=f"masks-{rater}/{{}}.png")
    parts = read(tmp_path)
    assert parts.raters == 3
    assert np.array_equal(parts.train[0][1], [square(1), square(2), square(3)])
    (tmp_path / "masks-2/4.png").unlink()
    with pytest.raises(DataError, match=r"4\.png: it has no mask from rater 2"):
        read(tmp_path)


def test_a_test_folder_without_masks_is_not_scored(tmp_path):
    mask_folders(tmp_path / "train")
    save(tmp_path / "test/a.png", noise(0, 16, 16))
    parts = read(tmp_path)
    assert (len(parts.train), parts.test) == (5, None)
    assert parts.remarks == ["The images in test/ (1) have no masks, so are not scored."]


@pytest.mark.parametrize(
    ("values", "settings", "classes", "ignored"),
    [
        ([*range(19), 255], {}, 19, True),
        ([0, 1, 255], {}, 2, True),
        ([0, 1, 255], {"classes": 3}, 3, False),
        ([0, 1, 2, 255], {"ignore_index": "none", "classes": 4}, 4, False),
        (range(151), {}, 151, False),
        ([*range(254), 255], {}, 254, True),
    ],
)
def test_class_indices_and_an_ignored_value(values, settings, classes, ignored, tmp_path):
    cycle = np.resize(list(values), (16, 4, 4)).repeat(4, 1).repeat(4, 2).astype(np.uint8)
    parts = read(mask_folders(tmp_path, count=16, mask=lambda number: cycle[number]), **settings)
    order = [int(name.split("/")[-1][:-4]) for name in parts.train.names]
    assert (len(parts.classes), parts.ignore_index) == (classes, 255 if ignored else None)
    assert np.array_equal(masks_in(parts.train), np.where(cycle == 255, 255 if ignored else classes - 1, cycle)[order])


def test_many_colors_are_classes_if_they_fill_areas(tmp_path):
    palette = noise(0, 160, 3)
    cycle = np.arange(160).reshape(10, 4, 4).repeat(4, 1).repeat(4, 2)
    assert len(read(mask_folders(tmp_path, count=10, mask=lambda number: palette[cycle[number]])).classes) == 160


def smoothed(colors, number):
    pixels = np.uint8(colors)[blocks(number, range(len(colors)))].repeat(8, 0).repeat(8, 1)
    return Image.fromarray(pixels).rotate(17 + number, Image.Resampling.BICUBIC)


@pytest.mark.parametrize(
    ("colors", "is_clear"),
    [
        ([0, 255], True),
        ([(0, 0, 0), (250, 0, 0)], True),
        ([0, 128, 255], False),
        ([(0, 0, 0), (250, 0, 0), (0, 250, 0)], False),
    ],
)
def test_soft_edges_make_two_classes_only_if_there_are_two(colors, is_clear, tmp_path):
    for number in range(3):
        save(tmp_path / f"images/{number}.png", noise(0, 128, 128))
        save(tmp_path / f"masks/{number}.png", smoothed(colors, number))
    if is_clear:
        assert read(tmp_path).classes == ["background", "foreground"]
    else:
        with pytest.raises(DataError, match="--classes 2"):
            read(tmp_path)


def test_a_margin_is_ignored_where_the_data_has_an_ignored_value(tmp_path):
    mask = read(mask_folders(tmp_path, mask=lambda number: blocks(0, [0, 1, 2, 255])), size=(20, 20), margin=2).train[
        0
    ][1]
    assert np.array_equal(mask, np.pad(blocks(0, [0, 1, 2, 255]), 2, constant_values=255))


def test_a_few_stray_ones_do_not_turn_the_foreground_into_ignored_pixels(tmp_path):
    mask_folders(tmp_path)
    save(tmp_path / "masks/0_mask.png", 255 * square(0) + np.fliplr(square(0)))
    with pytest.raises(DataError, match="--ignore-index 255"):
        read(tmp_path)


def test_soft_edges_that_were_enlarged_are_still_soft_edges(tmp_path):
    for number in range(3):
        save(tmp_path / f"images/{number}.png", noise(0, 512, 512))
        save(tmp_path / f"masks/{number}.png", smoothed([0, 255], number).resize((512, 512), Image.Resampling.NEAREST))
    assert read(tmp_path).classes == ["background", "foreground"]


def test_a_test_split_that_is_all_void_is_not_scored(tmp_path):
    mask_folders(tmp_path / "train", mask=lambda number: blocks(number, [0, 1, 2, 255]))
    mask_folders(tmp_path / "test", mask=lambda number: blocks(number, [255]))
    parts = read(tmp_path)
    assert parts.test is None
    assert parts.remarks == ["Left out 5 test image(s) whose every pixel is ignored."]
    assert "225 has no effect" in read(tmp_path, ignore_index=[255, 225]).remarks[0]


def test_numbered_folders_of_images_are_not_raters(tmp_path):
    for label in ("label1", "label2"):
        save(tmp_path / f"images/{label}/a.png", noise(0, 16, 16))
        save(tmp_path / f"masks/{label}/a.png", square(0))
    parts = read(tmp_path)
    assert (parts.raters, len(parts.train)) == (1, 2)


def test_with_flags_any_word_of_a_folders_name_may_be_its_split(tmp_path):
    for split, count in (("Training", 3), ("Test", 2)):
        for number in range(count):
            save(tmp_path / f"Task1_{split}_Input/{split}{number}.jpg", noise(0, 16, 16))
            save(tmp_path / f"Task1_{split}_GroundTruth/{split}{number}_segmentation.png", square(number))
    parts = read(tmp_path, images="*_Input", masks="*_GroundTruth")
    assert (len(parts.train), len(parts.test)) == (3, 2)


def test_a_model_takes_other_data_by_the_names_of_its_classes(tmp_path):
    for folder, labels in (("first", {"background": 0, "a": 1, "b": 2}), ("second", {"background": 0, "b": 1, "a": 2})):
        save(tmp_path / folder / "imagesTr/x_0000.png", noise(0, 16, 16))
        save(tmp_path / folder / "labelsTr/x.png", blocks(0, [0, 1, 2]))
        (tmp_path / folder / "dataset.json").write_text(json.dumps({"labels": labels}))
    other = read(tmp_path / "second", classes=read(tmp_path / "first").encoding)
    assert np.array_equal(masks_in(other.train), [blocks(0, [0, 2, 1])])


def test_several_masks_beside_an_image_are_joined(tmp_path):
    for number in range(3):
        save(tmp_path / f"cyst/cyst ({number}).png", noise(number, 16, 16))
        save(tmp_path / f"cyst/cyst ({number})_mask.png", square(number) > 0)
    save(tmp_path / "cyst/cyst (1)_mask_1.png", 255 * np.fliplr(square(0)))
    save(tmp_path / "cyst/cyst (1)_mask_2.png", square(8) > 0)
    parts = read(tmp_path)
    assert parts.classes == ["background", "foreground"]
    assert np.array_equal(masks_in(parts.train), [square(0), square(1) | np.fliplr(square(0)) | square(8), square(2)])
    assert "joined" in parts.corrections[0]
    assert len(find_input_images(tmp_path)) == 3


def test_a_photo_of_a_face_mask_is_no_mask(tmp_path):
    save(tmp_path / "images/with_mask_1.png", noise(0, 16, 16))
    save(tmp_path / "masks/with_mask_1.png", square(0))
    assert np.array_equal(masks_in(read(tmp_path).train), [square(0)])


@pytest.mark.parametrize("counts", [(1, 4, 2, 0), (90, 120, 200, 7), (255, 30, 12, 9)], ids=str)
def test_masks_that_number_their_objects_are_asked_about(counts, tmp_path):
    numbers = np.arange(256).reshape(16, 16)
    masks = [(numbers * (numbers <= count)).astype(np.uint8) for count in counts]
    mask_folders(tmp_path, count=4, mask=masks.__getitem__)
    with pytest.raises(DataError, match=r"number their objects\. Pass --classes 2 "):
        read(tmp_path)
    assert np.array_equal(masks_in(read(tmp_path, classes=2).train), np.stack(masks) > 0)
    assert len(read(tmp_path, classes=max(counts) + 1).classes) == max(counts) + 1


def test_a_tumour_that_only_some_organs_have_is_a_class(tmp_path):
    mask_folders(tmp_path, count=3, mask=lambda number: blocks(0, range(number + 1)))
    assert len(read(tmp_path).classes) == 3


def test_a_large_colour_mask_needs_few_bytes_for_each_pixel(tmp_path):
    mask = Image.new("RGB", (3000, 3000), (0, 0, 255))
    mask.paste((0, 255, 0), (0, 0, 900, 900))
    save(tmp_path / "a.png", mask, compress_level=1)
    tracemalloc.start()  # This sees NumPy's arrays, but not Pillow's own 4 bytes for each pixel.
    try:
        summarize_mask(Mask((tmp_path / "a.png",)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 4 < peak / 3000**2 < 14
