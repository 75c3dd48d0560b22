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
from .base import NO_DRY_RUN, ClassifierOptions, Size

GENERAL_LAYERS = [
    "conv,32,kernel=5,pool=max,power=0.7,rate=4",
    "conv,64,pool=max,rule=krotov,rate=0.5",
    "conv,384,pool=average,rule=krotov,rate=0.5",
]
_FIXED_EPOCHS = {"hebbian_lr": 0.04, "hebbian_schedule": "linear", "min_hebbian_steps": 0, "min_readout_steps": 0}
_ONE_LAYER = _FIXED_EPOCHS | {"layers": [], "dropout": 0.0, "probe_every": 10, "epochs": 20, "lr": 1e-2}
_CONVOLUTIONAL = _FIXED_EPOCHS | {"hebbian_epochs": 12, "probe_every": 4, "epochs": 10, "lr": 3e-4}

# Each preset lists where it differs from the defaults of the fields, which are those of the preset general.
HEBBIAN_PRESETS: dict[str, dict[str, Any]] = {
    "general": {"epochs": 3},
    "quick": _ONE_LAYER | {"batch_size": 100},
    "mnist": _ONE_LAYER | {"p": 3, "k": 7, "batch_size": 100},
    "cifar10": _ONE_LAYER | {"p": 5, "delta": 0.1, "hebbian_lr": 0.02, "batch_size": 1000},
    "krotov-conv": {
        **_CONVOLUTIONAL,
        "layers": [
            "conv,32,kernel=5,pool=max,power=2,rule=krotov",
            "conv,64,pool=max,rule=krotov",
            "conv,256,pool=average,rule=krotov",
        ],
    },
    "softhebb": {
        **_CONVOLUTIONAL,
        "layers": [
            "conv,32,kernel=5,pool=max,power=0.7",
            "conv,128,pool=max,power=1.4,rate=0.5,inverse-temperature=0.65",
        ],
        "hebbian_lr": 0.08,
    },
    # The paper's rates are 0.08, 0.005 and 0.01 for a batch of 10. These go as far in an epoch with a batch of 32.
    "softhebb-paper": {
        **_FIXED_EPOCHS,
        "layers": [
            "conv,96,kernel=5,pool=max,power=0.7,rate=3.2",
            "conv,384,pool=max,power=1.4,rate=0.2,inverse-temperature=0.65",
            "conv,1536,pool=average,rate=0.4,inverse-temperature=0.25",
        ],
        "hebbian_lr": 0.08,
        "hebbian_schedule": "constant",
        "batch_size": 32,
        "epochs": 10,
        "lr": 1e-4,
    },
}
HebbianPreset = Literal["general", "quick", "mnist", "cifar10", "krotov-conv", "softhebb", "softhebb-paper"]
SAFE_DELTA = 0.1  # With the 0.4 of the preset quick, Krotov's layer collapses on Fashion-MNIST.
KROTOV_LAYER_OPTIONS = ("hidden", "p", "k", "delta", "power")
ImageTransform = Literal["random-resized-crop", "flip", "rotate", "jitter"]


class HebbianOptions(ClassifierOptions):
    """Features by a Hebbian rule, then a readout, to which --epochs, --lr and --schedule belong.

    --data takes mnist, fashion-mnist, cifar10, IDX or NumPy files, or a folder of [SPLIT/]CLASS/IMAGE.
    """

    preset: Annotated[HebbianPreset, Tag.SHAPES_NETWORK] = "general"
    """Defaults for the options below. quick, mnist and cifar10 are Krotov's one layer, and the rest convolutional."""
    twin: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Also train a readout on the initial, random features, and log its twin_accuracy: the baseline to beat."""
    layers: Annotated[list[str], Tag.SHAPES_NETWORK] = Field(GENERAL_LAYERS)
    """In place of Krotov's layer, words such as conv,32,kernel=5,pool=max,rule=softhebb or linear,200,rule=oja."""
    supervised_from: Annotated[PositiveInt | None, Tag.SHAPES_NETWORK] = None
    """From this one of --layers on, counting from 1, they learn with the readout by backpropagation."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The share of the features of --layers that the readout does not see in training."""
    freeze_batchnorm: bool = True
    """Frozen --layers keep BatchNorm's statistics while the readout learns, so their features are computed once."""
    probe_every: Annotated[NonNegativeInt, Tag.MAY_CHANGE] = 0
    """Epochs between ridge readouts of the features, which show whether they improve. 0 has none."""
    hidden: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 400
    """The units of Krotov's layer, to which --p, --k, --delta and --power belong too."""
    p: Annotated[float, Field(ge=2), Tag.SHAPES_NETWORK] = 2.0
    """The norm in which rows converge to length 1."""
    k: Annotated[int, Field(ge=2), Tag.SHAPES_NETWORK] = 2
    """The rank of the unit that is pushed away from a sample."""
    delta: Annotated[NonNegativeFloat, Tag.SHAPES_NETWORK] = 0.4
    """The strength of that push."""
    hebbian_epochs: NonNegativeInt = 1
    """Epochs of the rule: for Krotov's layer, three times --epochs unless given. 0 leaves the features random."""
    min_hebbian_steps: NonNegativeInt = 1000
    """On a small dataset, add epochs of the rule, up to 50, until it takes this many steps."""
    min_readout_steps: NonNegativeInt = 1000
    """On a small dataset, add epochs of the readout in the same way."""
    hebbian_lr: PositiveFloat = 0.08
    """The rule's first learning rate."""
    hebbian_schedule: Schedule = "cosine"
    """How that rate falls: cosine falls with each step, and linear with each epoch."""
    power: Annotated[float, Field(ge=1), Tag.SHAPES_NETWORK] = 4.5
    """The readout sees relu(W x) to this power."""
    size: Annotated[Size | None, Tag.SHAPES_NETWORK] = None
    """Images are resized to this (default: their commonest size, scaled down to at most 64)."""
    channels: Annotated[PositiveInt | None, Tag.SHAPES_NETWORK] = None
    """Input channels (default: as the images have)."""
    transforms: Annotated[list[ImageTransform], Tag.DATA_SPECIFIC] = Field([])
    """torchvision transforms for training images, in this order."""

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        preset = chosen._effective_preset()
        has_layers = bool(chosen._effective("layers"))
        defaults = {"preset": preset, "schedule": "cosine", "log_every": 100, **NO_DRY_RUN, **HEBBIAN_PRESETS[preset]}
        if defaults.get("layers") == []:
            defaults["hebbian_epochs"] = 3 * chosen._effective("epochs")
        if "hebbian_epochs" in chosen.model_fields_set:
            defaults["min_hebbian_steps"] = 0
        if "epochs" in chosen.model_fields_set:
            defaults["min_readout_steps"] = 0
        if not ("preset" in chosen.model_fields_set or has_layers or chosen.is_demo):
            defaults["delta"] = SAFE_DELTA
        if chosen.is_demo:
            defaults["batch_size"] = 25
            if not has_layers:
                defaults["hidden"] = 100
        return defaults

    def _effective_preset(self) -> str:
        """Without --preset, the demo set gets quick. So do options that describe another net than that of general."""
        describes_other_net = self.model_fields_set & {"layers", *KROTOV_LAYER_OPTIONS}
        if "preset" not in self.model_fields_set and (self.is_demo or describes_other_net):
            return "quick"
        return self.preset

    def _effective(self, name: str) -> Any:
        """Return the value that an option will have once the preset has been applied."""
        value = getattr(self, name)
        return value if name in self.model_fields_set else HEBBIAN_PRESETS[self._effective_preset()].get(name, value)

    @property
    def has_frozen_features(self) -> bool:
        """Whether the features of --layers depend on nothing but the image while the readout learns."""
        if not self.layers or not self.freeze_batchnorm or self.supervised_from:
            return False
        # The Hebbian phase runs the network only up to the last layer that learns, so later ones lack statistics.
        is_frozen = [layer.rule == "frozen" or not self.hebbian_epochs for layer in parse_layers(self.layers)]
        return all(is_frozen) or not is_frozen[-1]

    def is_supervised(self, layer: int) -> bool:
        return self.supervised_from is not None and layer >= self.supervised_from

    @field_validator("layers")
    @classmethod
    def _can_be_parsed(cls, words: list[str]) -> list[str]:
        parse_layers(words)
        return words

    @model_validator(mode="after")
    def _fits_its_layers(self) -> Self:
        layers = self._effective("layers")
        if self.twin and self.supervised_from:
            raise ValueError("--twin compares frozen features, so it cannot be used with --supervised-from.")
        if (self.supervised_from or 0) > len(layers) or (self._effective("dropout") and not layers):
            raise ValueError(f"--supervised-from and --dropout refer to --layers, of which there are {len(layers)}.")
        for name in KROTOV_LAYER_OPTIONS:
            if layers and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"--{name}, and presets that set it, do not apply to --layers, which have their own.")
        if self.k > self.hidden:
            raise ValueError(f"--k {self.k} needs at least as many units, but --hidden is {self.hidden}.")
        return self
