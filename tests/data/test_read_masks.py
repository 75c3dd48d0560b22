import numpy as np
import pytest
import torch
from files import mask_folders, noise, save, square
from PIL import Image

from anyrank.data import DataError, load_segmentation


def masks_of(root, **settings):
    parts = load_segmentation(root, size=(16, 16), val_fraction=0, **settings)
    return np.stack([parts.train[index][1] for index in range(len(parts.train))]), parts


def paletted(indices):
    image = Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    image.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    return image


def three_classes(number):
    return square(number) + 2 * np.fliplr(square(number))


@pytest.mark.parametrize(
    ("mask", "name"),
    [
        (square, "masks/{}.png"),
        (lambda number: square(number) * 255, "labels/{}_mask.png"),
        (lambda number: square(number) * (255 if number % 2 else 1), "images/{}_mask.png"),
        (lambda number: square(number) * 255, "masks/{}.jpg"),
        (lambda number: square(number)[..., None] * np.uint8([100, 0, 0]), "masks/{}.png"),
        (lambda number: np.uint8([[255, 255, 255], [128, 0, 0]])[square(number)], "masks/{}.png"),
        (lambda number: square(number).astype(bool), "masks/{}.png"),
        (lambda number: paletted(square(number)), "masks/{}.png"),
    ],
)
def test_two_class_masks_in_any_convention(mask, name, tmp_path):
    masks, parts = masks_of(mask_folders(tmp_path, mask=mask, name=name))
    assert np.array_equal(masks, [square(number) for number in range(5)])
    assert (len(parts.classes), parts.shape) == (2, (1, 16, 16))


@pytest.mark.parametrize(
    ("mask", "classes"),
    [
        (three_classes, None),
        (lambda number: paletted(three_classes(number)), None),
        (lambda number: np.uint8([[0, 0, 0], [0, 0, 9], [9, 0, 0]])[three_classes(number)], None),
        (lambda number: three_classes(number) * 120, 3),
    ],
)
def test_several_classes(mask, classes, tmp_path):
    masks, parts = masks_of(mask_folders(tmp_path, mask=mask), classes=classes)
    assert np.array_equal(masks, [three_classes(number) for number in range(5)])
    assert len(parts.classes) == 3


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (lambda number: three_classes(number) * 120, r"3 values \(0, 120, 240\).*--classes 3.*--classes 2"),
        (lambda number: square(0) * (noise(0, 16, 16) if number else 1), r"0_mask\.png has the value 1"),
        (lambda number: square(number) * 0, "Every mask is empty"),
        (lambda number: square(number, 20), r"0\.png: it is 16x16, but .*0_mask\.png is 20x20"),
    ],
)
def test_doubtful_masks_are_not_guessed_at(mask, message, tmp_path):
    with pytest.raises(DataError, match=message):
        load_segmentation(mask_folders(tmp_path, mask=mask))


def test_orphans_are_listed(tmp_path):
    mask_folders(tmp_path)
    (tmp_path / "images/1.png").unlink()
    (tmp_path / "masks/3_mask.png").unlink()
    with pytest.raises(DataError, match=r"(?s)3\.png: it has no mask.*1_mask\.png: it has no image"):
        load_segmentation(tmp_path)


def test_parts_resizing_and_any_number_of_channels(tmp_path):
    for part in ("train", "val", "test"):
        save(tmp_path / part / "images/a.npy", noise(0, 16, 16, 5))
        save(tmp_path / part / "masks/a.png", square(0))
    parts = load_segmentation(tmp_path, size=(8, 32))
    image, mask = parts.test[0]
    assert (image.shape, len(parts.train), len(parts.val)) == ((5, 8, 32), 1, 1)
    assert mask.sum() == mask[:4, 16:].sum() == 64


def test_equalising_spreads_a_dim_image(tmp_path):
    save(tmp_path / "images/a.png", noise(0, 64, 64) // 8)
    save(tmp_path / "masks/a.png", square(0, 64))
    plain, spread = (
        load_segmentation(tmp_path, size=(64, 64), equalize=choice, val_fraction=0).train[0][0]
        for choice in (False, True)
    )
    assert torch.equal(plain[0], torch.from_numpy(noise(0, 64, 64) // 8) / 255)
    assert spread.mean() == pytest.approx(0.5, abs=0.05)
