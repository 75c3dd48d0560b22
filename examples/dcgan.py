"""A DCGAN on MNIST. Two optimizers take turns, and the report shows digits from the averaged generator.

anyrank train --model examples/dcgan.py --data mnist/ --width 16 --epochs 2 --ema 0.98 --processes 2
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import datasets, transforms

import anyrank

LATENT_SIZE = 100


class DCGAN(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.generator = nn.Sequential(
            nn.ConvTranspose2d(LATENT_SIZE, 2 * width, 7, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.ConvTranspose2d(width, 1, 4, stride=2, padding=1, bias=False),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(1, width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(width, 2 * width, 4, stride=2, padding=1),
            nn.LeakyReLU(0.2, inplace=True),
            nn.Conv2d(2 * width, 1, 7),
            nn.Flatten(),
        )
        self.register_buffer("fixed_noise", torch.randn(32, LATENT_SIZE, 1, 1))
        self.apply(init_weights)


def init_weights(module):
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight, std=0.02)


def fakes_like(model, real):
    noise = torch.randn(len(real), LATENT_SIZE, 1, 1, device=real.device)
    return model.generator(noise)


def discriminator_loss(model, batch):
    real, _ = batch
    real_logits = model.discriminator(real)
    fake_logits = model.discriminator(fakes_like(model, real).detach())
    real_loss = F.binary_cross_entropy_with_logits(real_logits, torch.ones_like(real_logits))
    fake_loss = F.binary_cross_entropy_with_logits(fake_logits, torch.zeros_like(fake_logits))
    return real_loss + fake_loss


def generator_loss(model, batch):
    real, _ = batch
    fake_logits = model.discriminator(fakes_like(model, real))
    return F.binary_cross_entropy_with_logits(fake_logits, torch.ones_like(fake_logits))


def pictures(model, batch):
    return {"Generated digits": model.generator(model.fixed_noise) / 2 + 0.5}


def recipe(data: str, width: int = 32, samples: int | None = None):
    """A DCGAN on MNIST. --data is torchvision's root folder, which holds MNIST/raw/.

    Args:
        width: The number of channels next to the image, in both networks.
        samples: Train on only so many digits.
    """
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    digits = datasets.MNIST(data, transform=transform)
    train = Subset(digits, range(len(digits))[:samples])
    return anyrank.Recipe(
        model=DCGAN(width),
        train=DataLoader(train, batch_size=64, shuffle=True),
        updates=[
            anyrank.Update(name="d", loss=discriminator_loss, parameters=lambda gan: gan.discriminator.parameters()),
            anyrank.Update(name="g", loss=generator_loss, parameters=lambda gan: gan.generator.parameters()),
        ],
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=1e-3, betas=(0.5, 0.999)),
        pictures=pictures,
        monitor=None,  # A GAN's losses do not say how good its pictures are, so the last weights count as the best.
    )
