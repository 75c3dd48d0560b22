"""The options of `--model snn`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anyrank.trainers import Tag

from .base import NO_DRY_RUN, ClassifierOptions, Share, Size

SpikeLoss = Literal["mse_count", "ce_count", "ce_rate", "ce_max_membrane", "mse_membrane"]
NAMED_IMAGE_SETS = ("mnist", "fashion-mnist", "cifar10")
STILL_IMAGE_DEFAULTS = {"epochs": 5, "time_steps": 10, "beta": 0.9, "loss": "ce_count", "lr": 2e-3, "log_every": 100}
NIR_DEFAULTS = {"pool": "max-spikes", "reset": "zero"}
# On recordings, that net learns more slowly than the default one.
NIR_EVENT_DEFAULTS = {"epochs": 60, "shift": 2, "rotate": 10.0, "zoom": 0.1}


class SNNOptions(ClassifierOptions):
    """A spiking CNN. --data takes nmnist, or a folder of [SPLIT/]CLASS/RECORDING.

    With --coding, it takes still images instead: mnist, fashion-mnist, cifar10, or [SPLIT/]CLASS/IMAGE.
    """

    nir: bool = False
    """Train a net that export --format nir can hold. This sets --pool and --reset, and other defaults to suit them."""
    coding: Annotated[Literal["events", "rate", "direct"], Tag.SHAPES_NETWORK] = "events"
    """For still images: in each time step, a pixel fires with its brightness as probability, or is given directly."""
    time_steps: Annotated[int, Field(ge=2, lt=2**15), Tag.SHAPES_NETWORK] = 30
    """Frames that each recording is cut into, or for which an image is shown."""
    start: Annotated[float | None, Tag.SHAPES_NETWORK] = None
    """The time at which the first frame starts, in the files' own unit (default: each recording's first event)."""
    duration: Annotated[PositiveFloat | None, Tag.SHAPES_NETWORK] = None
    """The time that all frames cover together. Other events are left out (default: up to the last event)."""
    sensor: Size | None = None
    """The sensor's size: one side, or HEIGHTxWIDTH (default: as far as the events reach)."""
    size: Annotated[Size | None, Tag.SHAPES_NETWORK] = None
    """Bin the sensor's pixels down to this size, or resize images to it (default: keep them)."""
    widths: Annotated[list[PositiveInt], Tag.SHAPES_NETWORK] = Field([12, 32])
    """The channels of each convolution. With none, the net is fully connected."""
    hidden: Annotated[list[PositiveInt], Tag.SHAPES_NETWORK] = Field([])
    """The neurons of each linear layer between the convolutions and the output."""
    pool: Annotated[Literal["max", "average", "max-spikes", "average-spikes", "none"], Tag.SHAPES_NETWORK] = "max"
    """The 2x2 pooling after each convolution. That of max-spikes and average-spikes comes after its neurons."""
    kernel_size: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 5
    """The side of each convolution's kernel."""
    beta: Annotated[Share, Tag.SHAPES_NETWORK, Tag.IN_STATE_DICT] = 0.5
    """The share of its potential that a membrane keeps from one frame to the next."""
    learn_beta: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Let each layer learn its beta."""
    threshold: Annotated[PositiveFloat, Tag.SHAPES_NETWORK, Tag.IN_STATE_DICT] = 1.0
    """The potential at which a neuron fires."""
    learn_threshold: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Let each layer learn its threshold."""
    reset: Annotated[Literal["subtract", "zero", "none"], Tag.SHAPES_NETWORK] = "subtract"
    """What a spike does to its neuron's membrane: take the threshold off, set it to zero, or nothing."""
    surrogate: Literal["atan", "fast_sigmoid", "sigmoid", "straight_through_estimator"] = "atan"
    """snnTorch's surrogate gradient for a spike."""
    slope: PositiveFloat | None = None
    """The surrogate's slope, which snnTorch calls alpha for atan (default: 2 for atan, and 25 for the sigmoids)."""
    loss: Annotated[SpikeLoss, Tag.SHAPES_NETWORK] = "mse_count"
    """snnTorch's loss on the output neurons' spikes or membranes."""
    shift: Annotated[int, Field(ge=0, lt=2**13)] = 1
    """Move each training recording by up to this many pixels."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    """Turn it by up to this many degrees."""
    zoom: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Stretch or shrink each of its sides by up to this share."""
    erase: Share = 0.0
    """Drop its events in a random square with up to this share of each side."""
    backend: Annotated[Literal["auto", "snntorch"], Tag.MAY_CHANGE] = "auto"
    """auto takes the fastest kernel that gives snnTorch's results, and says which."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.start is not None and self.duration is None:
            raise ValueError("--start needs a --duration too.")
        if self.coding != "events" and (self.duration or self.sensor):
            raise ValueError("--start, --duration and --sensor are for recordings, and --coding is for still images.")
        if self.slope and self.surrogate == "straight_through_estimator":
            raise ValueError("The straight-through estimator has no --slope.")
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if self.nir and (given.get("pool") == "max" or given.get("reset", "zero") != "zero"):
            raise ValueError("--nir needs --reset zero, and a --pool other than max, such as max-spikes.")
        return self

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        defaults: dict[str, Any] = {"epochs": 15, "lr": 5e-3, "schedule": "cosine", **NO_DRY_RUN}
        if chosen.nir:
            defaults |= NIR_DEFAULTS
        if chosen.data in NAMED_IMAGE_SETS and not Path(chosen.data).exists():
            defaults["coding"] = "rate"
        if chosen.coding != "events" or "coding" in defaults:
            defaults |= STILL_IMAGE_DEFAULTS
        elif chosen.nir:
            defaults |= NIR_EVENT_DEFAULTS
        if chosen.is_demo:
            defaults |= {"epochs": 32 if chosen.nir else 8, "time_steps": 15, "batch_size": 8, "beta": 0.9, "lr": 2e-3}
        return defaults
