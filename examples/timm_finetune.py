"""Fine-tuning a pretrained timm ResNet-18 on folders of images, with mixup, CutMix and a class-balanced sampler.

anyrank train --model examples/timm_finetune.py --data cifar10/ --size 64 --samples 1600 --epochs 2 --processes 2
"""

from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from timm.data import Mixup, create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler
from torchvision.datasets import ImageFolder

import anyrank


def loss(model, batch):
    images, targets = batch  # The targets are mixed probabilities in training, and class numbers in validation.
    return F.cross_entropy(model(images), targets)


def metrics(model, batch):
    images, labels = batch
    return {"accuracy": model(images).argmax(1) == labels}


def balanced_sampler(labels, samples):
    """Draw each class equally often, however few images it has."""
    labels = torch.tensor(labels)
    weights = 1 / labels.bincount()[labels]
    return WeightedRandomSampler(weights, num_samples=samples or len(labels))


def recipe(data: str, pretrained: str = "resnet18.a1_in1k", size: int = 224, samples: int | None = None):
    """Fine-tune an image classifier. --data holds train/CLASS/ and test/CLASS/, and the latter is used to validate.

    Args:
        pretrained: timm's name for the model, whose weights come from the Hugging Face Hub.
        size: The side of the images that the model sees, in pixels.
        samples: Draw only so many images in an epoch, and validate on at most as many.
    """
    train = ImageFolder(Path(data, "train"))
    val = ImageFolder(Path(data, "test"))
    model = timm.create_model(pretrained, pretrained=True, num_classes=len(train.classes), drop_path_rate=0.05)

    config = resolve_model_data_config(model, {"img_size": size})
    train.transform = create_transform(**config, is_training=True, scale=(0.6, 1.0))
    val.transform = create_transform(**config)
    mixup = Mixup(mixup_alpha=0.2, cutmix_alpha=1.0, prob=0.5, num_classes=len(train.classes))
    sampler = balanced_sampler(train.targets, samples)

    return anyrank.Recipe(
        model=model,
        train=DataLoader(train, batch_size=32, sampler=sampler, drop_last=True),  # Mixup needs an even batch.
        val=Subset(val, torch.randperm(len(val))[:samples].tolist()),
        augment=lambda batch: mixup(*batch),
        loss=loss,
        metrics=metrics,
        optimizer=lambda model: create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05),
        schedule="cosine",
        monitor="accuracy",
        maximize=True,
        facts={"classes": train.classes},
    )
