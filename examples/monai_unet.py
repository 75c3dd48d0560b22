"""A MONAI 3D U-Net that segments the hippocampus in MRI: Task04 of the Medical Segmentation Decathlon.

anyrank train --model examples/monai_unet.py --data Task04_Hippocampus/ --spacing 2 --epochs 20 --processes 2
"""

from pathlib import Path
from typing import Literal

import torch
from monai import transforms
from monai.data import CacheDataset, DataLoader
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai.networks import one_hot
from monai.networks.nets import UNet

import anyrank

KEYS = ["image", "label"]
CLASSES = 3  # They are the background, and the anterior and posterior hippocampus.
dice_and_cross_entropy = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)


def loss(model, batch):
    return dice_and_cross_entropy(model(batch["image"]), batch["label"])


def metrics(model, batch):
    predicted = model(batch["image"]).argmax(1, keepdim=True)
    dice = compute_dice(one_hot(predicted, CLASSES), one_hot(batch["label"], CLASSES), include_background=False)
    return {"dice": dice.mean(1)}


def pictures(model, batch):
    predicted = model(batch["image"]).argmax(1, keepdim=True)
    middle = predicted.shape[2] // 2
    return {
        "Scans": batch["image"][:, :, middle].sigmoid(),
        "Labels": batch["label"][:, :, middle] / 2,
        "Predictions": predicted[:, :, middle] / 2,
    }


def recipe(data: str, width: int = 16, spacing: Literal[1, 2, 4] = 1, samples: int | None = None):
    """Segment the hippocampus. --data holds imagesTr/ and labelsTr/, and the last fifth of them is used to validate.

    Args:
        width: The number of channels in the U-Net's first level.
        spacing: Resample the scans to voxels of so many millimetres. With 2 or 4, a run is much smaller.
        samples: Use only so many scans.
    """
    images = sorted(Path(data, "imagesTr").glob("hippocampus_*.nii.gz"))[:samples]
    files = [{"image": image, "label": Path(data, "labelsTr", image.name)} for image in images]
    split = len(files) * 4 // 5

    prepare = [
        transforms.LoadImaged(KEYS, ensure_channel_first=True),
        transforms.NormalizeIntensityd("image"),
        transforms.Spacingd(KEYS, pixdim=spacing, mode=("bilinear", "nearest")),
        transforms.ResizeWithPadOrCropd(KEYS, spatial_size=[side // spacing for side in (48, 64, 48)]),
    ]
    augment = [
        transforms.RandFlipd(KEYS, prob=0.5, spatial_axis=0),
        transforms.RandScaleIntensityd("image", factors=0.1, prob=0.5),
        transforms.RandGaussianNoised("image", std=0.1, prob=0.2),
    ]
    train = CacheDataset(files[:split], transforms.Compose(prepare + augment), progress=False)
    val = CacheDataset(files[split:], transforms.Compose(prepare), progress=False)

    channels = (width, 2 * width, 4 * width)
    model = UNet(3, in_channels=1, out_channels=CLASSES, channels=channels, strides=(2, 2), num_res_units=2)
    return anyrank.Recipe(
        model=model,
        train=DataLoader(train, batch_size=4, shuffle=True),
        val=DataLoader(val, batch_size=4),
        loss=loss,
        metrics=metrics,
        pictures=pictures,
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=5e-3),
        monitor="dice",
        maximize=True,
    )
