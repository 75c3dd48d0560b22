"""The options and the presets of `--model hebbian`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from anyrank.trainers import Tag
from anyrank.trainers.options import Schedule

from ..layers import parse_layers
from .base import ClassifierOptions, OneOrMore, Size

_CONV_DEFAULTS = {"hebbian_epochs": 12, "probe_every": 4, "epochs": 10, "batch_size": 32, "lr": 3e-4, "dropout": 0.5}
HEBBIAN_PRESETS: dict[str, dict[str, Any]] = {
    "general": {
        "layers": [
            "conv,32,kernel=5,pool=max,power=0.7,rate=4",
            "conv,64,pool=max,rule=krotov,rate=0.5",
            "conv,384,pool=average,rule=krotov,rate=0.5",
        ],
        "hebbian_lr": 0.08,
        "hebbian_schedule": "cosine",
        "hebbian_epochs": 1,
        "min_hebbian_steps": 1000,
        "probe_every": 0,
        "epochs": 3,
        "min_readout_steps": 1000,
        "batch_size": 32,
        "lr": 1e-3,
        "dropout": 0.5,
    },
    "quick": {"p": 2, "k": 2, "delta": 0.4, "hebbian_lr": 0.04, "batch_size": 100},
    "mnist": {"p": 3, "k": 7, "delta": 0.4, "hebbian_lr": 0.04, "batch_size": 100},
    "cifar10": {"p": 5, "k": 2, "delta": 0.1, "hebbian_lr": 0.02, "batch_size": 1000},
    "krotov-conv": {
        "layers": [
            "conv,32,kernel=5,pool=max,power=2,rule=krotov",
            "conv,64,pool=max,rule=krotov",
            "conv,256,pool=average,rule=krotov",
        ],
        **_CONV_DEFAULTS,
    },
    "softhebb": {
        "layers": [
            "conv,32,kernel=5,pool=max,power=0.7",
            "conv,128,pool=max,power=1.4,rate=0.5,inverse-temperature=0.65",
        ],
        "hebbian_lr": 0.08,
        **_CONV_DEFAULTS,
    },
}
HebbianPreset = Literal["general", "quick", "mnist", "cifar10", "krotov-conv", "softhebb"]
SAFE_DELTA = 0.1  # With the 0.4 of the preset quick, Krotov's layer collapses on Fashion-MNIST.
KROTOV_LAYER_OPTIONS = ("hidden", "p", "k", "delta", "power")
ImageTransform = Literal["random-resized-crop", "flip", "rotate", "jitter"]


class HebbianOptions(ClassifierOptions):
    """Features by a Hebbian rule, then a readout, to which --epochs, --lr and --schedule belong.

    --data takes mnist, fashion-mnist, cifar10, IDX or NumPy files, or a folder of [SPLIT/]CLASS/IMAGE.
    """

    preset: Annotated[HebbianPreset, Tag.SHAPES_NETWORK] = "quick"
    """Defaults for the options below. quick, mnist and cifar10 are Krotov's one layer, and the rest convolutional."""
    twin: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Also train a readout on the initial, random features, and log its twin_accuracy: the baseline to beat."""
    layers: Annotated[list[str], OneOrMore, Tag.SHAPES_NETWORK] = Field([])
    """In place of Krotov's layer, words such as conv,32,kernel=5,pool=max,rule=softhebb or linear,200,rule=oja."""
    supervised_from: Annotated[PositiveInt | None, Tag.SHAPES_NETWORK] = None
    """From this one of --layers on, counting from 1, they learn with the readout by backpropagation."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the features of --layers that the readout does not see in training."""
    probe_every: Annotated[NonNegativeInt, Tag.MAY_CHANGE] = 10
    """Epochs between ridge readouts of the features, which show whether they improve. 0 has none."""
    hidden: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 400
    """The units of Krotov's layer, to which --p, --k, --delta and --power belong too."""
    p: Annotated[float, Field(ge=2), Tag.SHAPES_NETWORK] = 2.0
    """The norm in which rows converge to length 1."""
    k: Annotated[int, Field(ge=2), Tag.SHAPES_NETWORK] = 2
    """The rank of the unit that is pushed away from a sample."""
    delta: Annotated[NonNegativeFloat, Tag.SHAPES_NETWORK] = 0.4
    """The strength of that push."""
    hebbian_epochs: NonNegativeInt = 60
    """Epochs of the rule: for Krotov's layer, three times --epochs unless given. 0 leaves the features random."""
    min_hebbian_steps: NonNegativeInt = 0
    """On a small dataset, add epochs of the rule, up to 50, until it takes this many steps."""
    min_readout_steps: NonNegativeInt = 0
    """On a small dataset, add epochs of the readout in the same way."""
    hebbian_lr: PositiveFloat = 0.04
    """The rule's first learning rate."""
    hebbian_schedule: Schedule = "linear"
    """How that rate falls: cosine falls with each step, and linear with each epoch."""
    power: Annotated[float, Field(ge=1), Tag.SHAPES_NETWORK] = 4.5
    """The readout sees relu(W x) to this power."""
    size: Annotated[Size | None, Tag.SHAPES_NETWORK] = None
    """Images are resized to this (default: their commonest size, scaled down to at most 64)."""
    channels: Annotated[PositiveInt | None, Tag.SHAPES_NETWORK] = None
    """Input channels (default: as the images have)."""
    transforms: Annotated[list[ImageTransform], OneOrMore, Tag.DATA_SPECIFIC] = Field([])
    """torchvision transforms for training images, in this order."""

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        epochs = chosen.epochs if "epochs" in chosen.model_fields_set else 20
        defaults = {
            "epochs": epochs,
            "hebbian_epochs": 3 * epochs,
            "lr": 1e-2,
            "schedule": "cosine",
            "log_every": 100,
            "calibrate": False,
            "rehearse": False,
        }
        preset = chosen.effective_preset
        defaults |= {"preset": preset, **HEBBIAN_PRESETS[preset]}
        if "hebbian_epochs" in chosen.model_fields_set:
            defaults["min_hebbian_steps"] = 0
        if "epochs" in chosen.model_fields_set:
            defaults["min_readout_steps"] = 0
        if preset == "quick" and not ("preset" in chosen.model_fields_set or chosen.layers or chosen.is_demo):
            defaults["delta"] = SAFE_DELTA
        if chosen.is_demo:
            defaults["batch_size"] = 25
            if not chosen.layers and "layers" not in defaults:
                defaults["hidden"] = 100
        return defaults

    @property
    def effective_preset(self) -> str:
        """Without --preset, it is general. The exceptions are the demo, and options that describe another net."""
        if self.is_demo or self.model_fields_set & {"preset", "layers", *KROTOV_LAYER_OPTIONS}:
            return self.preset
        return "general"

    def is_supervised(self, layer: int) -> bool:
        return self.supervised_from is not None and layer >= self.supervised_from

    @field_validator("layers")
    @classmethod
    def _can_be_parsed(cls, words: list[str]) -> list[str]:
        parse_layers(words)
        return words

    @model_validator(mode="after")
    def _fits_its_layers(self) -> Self:
        layers = HEBBIAN_PRESETS[self.effective_preset].get("layers", [])
        if "layers" in self.model_fields_set:
            layers = self.layers
        if self.twin and self.supervised_from:
            raise ValueError("--twin compares frozen features, so it cannot be used with --supervised-from.")
        if (self.supervised_from or 0) > len(layers) or (self.dropout and not layers):
            raise ValueError(f"--supervised-from and --dropout refer to --layers, of which there are {len(layers)}.")
        for name in KROTOV_LAYER_OPTIONS:
            if layers and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"--{name}, and presets that set it, do not apply to --layers, which have their own.")
        if self.k > self.hidden:
            raise ValueError(f"--k {self.k} needs at least as many units, but --hidden is {self.hidden}.")
        return self
