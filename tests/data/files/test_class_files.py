"""Classes from tables, and files in a classifier's folders that are no samples."""

from pathlib import Path

import numpy as np
import pytest
from files import event_folders, image_folders, noise, save, square

from anyrank.data import DataError, load_events, load_images

CLASSES = ["cat", "dog", "None"]
EXPECTED = {f"{number:03}": CLASSES[number % 3] for number in range(6)}


def write_images(folder, names=EXPECTED):
    for name in names:
        save(folder / f"{name}.png", noise(len(str(folder)) * 100 + sum(name.encode()), 6, 6))


def classes_of(parts, split="train"):
    dataset = getattr(parts, split)
    return {Path(dataset.sample_name(row)).stem: parts.classes[dataset[row][1]] for row in range(len(dataset))}


def write_table(file, header, row):
    lines = [row.format(name=name, label=label, row=n) for n, (name, label) in enumerate(EXPECTED.items())]
    file.write_text("\n".join([header, *reversed(lines)]))


@pytest.mark.parametrize("folder", [".", "images", "train", "train_images", "ISIC_images_part_1"])
@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "filename,label", "{name}.png,{label}"),
        ("trainLabels.csv", "id;breed", "{name};{label}"),
        ("meta.csv", ",age,image_id,dx", "{row},5{row},{name},{label}"),
        ("labels.csv", "Export of 2024,\n\npath,kind", "C:\\photos\\{name}.png,{label}"),
        ("labels.csv", "", "{name}.png,{label}"),
        ("train.txt", "", "photos/{name}.png {label}"),
    ],
)
def test_a_table_gives_the_classes(folder, name, header, row, tmp_path):
    write_images(tmp_path / folder)
    write_table(tmp_path / name, header, row)
    parts = load_images(tmp_path, val_fraction=0)
    assert classes_of(parts) == EXPECTED
    assert not parts.remarks


def test_tiny_imagenet(tmp_path):
    for name in CLASSES:
        write_images(tmp_path / f"train/{name}/images", [f"{name}_0", f"{name}_1"])
        (tmp_path / f"train/{name}/{name}_boxes.txt").write_text(f"{name}_0.png\t0\t0\t5\t5\n")
    write_images(tmp_path / "val/images")
    write_table(tmp_path / "val/val_annotations.txt", "", "{name}.png\t{label}\t0\t0\t5\t5")
    write_images(tmp_path / "test/images")
    parts = load_images(tmp_path)
    assert (sorted(parts.classes), classes_of(parts, "val"), parts.test) == (sorted(CLASSES), EXPECTED, None)
    assert "6 file(s) have no class" in parts.remarks[0]
    assert classes_of(load_images(tmp_path / "val", classes=parts.classes, val_fraction=0)) == EXPECTED


def test_kaggles_test_files_have_no_labels_even_if_their_names_repeat(tmp_path):
    write_images(tmp_path / "train_images")
    write_images(tmp_path / "test_images")
    write_table(tmp_path / "train.csv", "id,label", "{name},{label}")
    write_table(tmp_path / "test.csv", "id,age,sex", "{name},4{row},f")
    write_table(tmp_path / "sample_submission.csv", "id,label", "{name},cat")
    parts = load_images(tmp_path, val_fraction=0)
    assert (classes_of(parts), parts.test) == (EXPECTED, None)
    assert all("train_images" in name for name in parts.train.names)


def test_roboflows_one_hot_columns(tmp_path):
    for split in ("train", "valid"):
        write_images(tmp_path / split, "abc")
        (tmp_path / split / "_classes.csv").write_text("filename, x, y\na.png, 1, 0\nb.png, 0, 1\nc.png, 1, 1\n")
    with pytest.raises(DataError, match=r"c\.png: _classes\.csv gives it several classes: x, y"):
        load_images(tmp_path)
    parts = load_images(tmp_path, skip_bad=True)
    assert classes_of(parts) == classes_of(parts, "val") == {"a": "x", "b": "y"}


def test_a_cell_that_spoils_one_hot_columns_is_named(tmp_path):
    for name in "ab":
        save(tmp_path / f"{name}.png", noise(0, 8, 8))
    (tmp_path / "labels.csv").write_text("file,cat,dog\na.png,1,0\nb.png,0,yes\n")
    with pytest.raises(DataError, match="'dog' has 'yes'"):
        load_images(tmp_path)


def test_a_column_gives_the_splits_and_missing_partners_are_named(tmp_path):
    write_images(tmp_path, "abcde")
    (tmp_path / "all.csv").write_text("file,split,label\na,train,1.0\nb,train,2.0\nc,test,1\nd,train,\nz,train,2\n")
    parts = load_images(tmp_path, val_fraction=0)
    assert (classes_of(parts), classes_of(parts, "test")) == ({"a": "1", "b": "2"}, {"c": "1"})
    assert parts.remarks[0].endswith("have no file: z.")
    assert "2 file(s) have no class" in parts.remarks[1]


def test_an_unclear_column_is_asked_for(tmp_path):
    write_images(tmp_path / "a", list(EXPECTED)[:3])
    write_images(tmp_path / "b", list(EXPECTED)[3:])
    write_table(tmp_path / "table.csv", "file,kind,age", "{name}.png,{label},3{row}")
    assert load_images(tmp_path).classes == ["a", "b"]
    assert classes_of(load_images(tmp_path, label="kind", val_fraction=0)) == EXPECTED
    with pytest.raises(DataError, match="--label: kind, age"):
        load_images(tmp_path / "a", table=tmp_path / "table.csv")


def test_recordings_take_a_table_too(tmp_path):
    event_folders(tmp_path, {f"{name}.bin": [(int(name), 1, 0, 1)] for name in EXPECTED})
    write_table(tmp_path / "labels.csv", "file,class", "{name}.bin,{label}")
    assert classes_of(load_events(tmp_path, val_fraction=0)) == EXPECTED


def test_a_held_out_class_needs_training_samples(tmp_path):
    image_folders(tmp_path / "folders", parts=["train"])
    image_folders(tmp_path / "folders", parts=["val"], classes=["cat", "Dog"])
    with pytest.raises(DataError, match="its class 'Dog' has no training samples"):
        load_images(tmp_path / "folders")
    assert load_images(tmp_path / "folders", skip_bad=True).classes == ["cat", "dog"]
    np.savez(tmp_path / "set.npz", x_train=noise(0, 2, 4, 4), y_train=[0, 1], x_val=noise(1, 1, 4, 4), y_val=[2])
    with pytest.raises(DataError, match="no training samples of the class '2'"):
        load_images(tmp_path / "set.npz")


@pytest.mark.parametrize(
    ("image", "masks"),
    [
        ("{} (1).png", ["{} (1)_mask.png", "{} (1)_mask_1.png"]),
        ("{}.jpg", ["{}_segmentation.png"]),
        ("images/{}.png", ["masks/{}.png"]),
    ],
)
def test_masks_are_no_samples(image, masks, tmp_path):
    for seed, name in enumerate(["benign", "malignant"]):
        save(tmp_path / name / image.format(name), noise(seed, 16, 16))
        save(tmp_path / name / "face_with_mask_12.png", noise(9 + seed, 16, 16))
        for mask in masks:
            save(tmp_path / name / mask.format(name), square(1))
    parts = load_images(tmp_path, val_fraction=0)
    assert len(parts.train) == 4
    assert f"{2 * len(masks)} file(s) are the masks of images" in parts.remarks[0]
    assert parts.corrections
