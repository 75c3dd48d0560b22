"""The options of `--model barlow`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from anyrank.trainers import Tag

from .base import NO_DRY_RUN, Size3D, ZooOptions

ViewTransform = Literal["flip", "crop", "blur", "rotate", "noise", "cutout"]


class BarlowOptions(ZooOptions):
    """Self-supervision on two views of 3D volumes. --data takes a folder of scans, a BIDS tree or a .npy."""

    size: Annotated[Size3D, Tag.SHAPES_NETWORK] = (64, 64, 64)
    """Volumes are resized to this: one side, or three such as 99x117x95."""
    target: list[str] = Field([])
    """Columns of the table of subjects to probe for. y-aware also trains with the first."""
    table: Annotated[str | None, Tag.MAY_CHANGE, Tag.DATA_SPECIFIC, Tag.PATH] = None
    """The table of subjects (default: participants.tsv, or the only table beside the data)."""
    group: str | None = None
    """What tells one subject's scans: a column of --table (default: its ids), folder, a pattern, or none."""
    pattern: str | None = None
    """Use only files that match this, such as '*_T2w.nii.gz'."""
    itk: Annotated[bool, Tag.MAY_CHANGE] = True
    """Read NRRD, MHA and DICOM series too, through SimpleITK."""
    loss: Literal["barlow", "y-aware"] = "barlow"
    """Barlow Twins, or InfoNCE that also draws samples with a similar target together."""
    redundancy: NonNegativeFloat = 0.0051
    """The weight of Barlow Twins' off-diagonal term."""
    sigma: PositiveFloat = 5.0
    """The difference in the target at which y-aware stops counting samples as alike."""
    temperature: PositiveFloat = 0.1
    """y-aware's temperature."""
    transforms: list[ViewTransform] = Field(list(get_args(ViewTransform)))
    """What may happen to a view, each with probability 0.5."""
    strength: Annotated[float, Field(gt=0, le=2)] = 0.4
    """Scales crop, blur, rotation and noise. 1 is the published recipe, which needs far more steps to learn from."""
    width: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 16
    """Channels of the first layer. The encoder gives 8 times as many features."""
    projection: Annotated[int, Field(ge=2), Tag.SHAPES_NETWORK] = 1024
    """Dimensions that the loss sees."""
    probe_every: Annotated[PositiveInt, Tag.MAY_CHANGE] = 10
    """Epochs between linear probes."""

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            "epochs": 100,
            "batch_size": 16,
            "lr": 3e-4,
            "schedule": "cosine",
            "warmup": 10,
            "val_fraction": 0.2,
            **NO_DRY_RUN,
        }
        if chosen.is_demo:
            defaults |= {"size": 24, "epochs": 30, "projection": 256, "target": ["age", "sex"]}
        return defaults

    @classmethod
    def splits_other_data(cls, given: Mapping[str, Any]) -> bool:
        """A probe needs some subjects to fit to, and others to score on."""
        return bool(given.get("target"))

    @model_validator(mode="after")
    def _has_samples_to_compare(self) -> Self:
        if self.batch_size < 2:
            raise ValueError(
                "The loss compares samples, so --batch-size must be at least 2. --accumulate saves memory."
            )
        return self
