"""The options of `--model uvae`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from anyrank.trainers import Tag

from .base import NO_DRY_RUN, ImageOptions, Share, Size2DOr3D, Spacing, split_sides

PROBABILISTIC_DEFAULTS = {
    "size": 64,
    "depth": 3,
    "latent": 2,
    "beta": 5.0,
    "free_nats": 0.0,
    "occlusion": 0.0,
    "equalize": False,
    "epochs": 16,
    "batch_size": 16,
    "lr": 3e-3,
}
VOLUME_DEFAULTS = {
    "width": 16,
    "occlusion": 0.0,
    "equalize": False,
    "warp": 0.1,
    "batch_size": 2,
    "lr": 3e-3,
    "val_every": 200,
}
PATCH_SIDE = 128
MIXTURE = 6
LATENT_OPTIONS = {"latent", "beta", "kl_warmup"}


def _mask_value(value: Any) -> str:
    if not re.fullmatch(r"\d+|#[0-9a-fA-F]{6}|auto|none", str(value)):
        raise ValueError("expected a whole number such as 255, a color such as '#000000', auto or none")
    return str(value)


class UVAEOptions(ImageOptions):
    """A U-Net with a variational latent, for segmentation. --data takes a folder of images/ and masks/.

    It also takes nnU-Net, VOC, COCO, YOLO, LabelMe, CamVid, ADE20K, BUSI and DRIVE as they come, and masks-1/,
    masks-2/ and so on for several raters. Volumes may be NIfTI, NRRD, MHA or DICOM series, and have other defaults.
    """

    images: Annotated[str | None, Tag.MAY_CHANGE, Tag.DATA_SPECIFIC] = None
    """The images' folder: a name within --data, a path, or a pattern such as '*_leftImg8bit.png'."""
    masks: Annotated[list[str], Tag.MAY_CHANGE, Tag.DATA_SPECIFIC] = Field([])
    """The masks' folder in the same way, or files of polygons. Several folders are several raters."""
    ignore_index: Annotated[list[Annotated[str, BeforeValidator(_mask_value)]], Tag.MAY_CHANGE] = Field(["auto"])
    """The masks' values for pixels that do not count, such as 255 or '#000000'. auto finds them, and none has none."""
    size: Annotated[Size2DOr3D, Tag.SHAPES_NETWORK] = (128, 128)
    """Images are resized to this: one side, or HEIGHTxWIDTH. For volumes, it is a patch's size: one side, or XxYxZ."""
    spacing: Annotated[Spacing | None, Tag.SHAPES_NETWORK] = None
    """Volumes are resampled to voxels of so many millimeters: one number, or XxYxZ (default: their median)."""
    margin: Annotated[NonNegativeInt | None, Tag.SHAPES_NETWORK] = None
    """Keep an image's proportions: fit it inside --size less this margin on each side, and pad it."""
    channels: PositiveInt | None = None
    """Input channels (default: as the images have)."""
    classes: Annotated[Annotated[int, Field(ge=2, le=256)] | None, Tag.MAY_CHANGE] = None
    """Classes, background included (default: as the masks have)."""
    width: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 8
    """Channels of the first layer. The published weights have 16."""
    latent: Annotated[PositiveInt, Tag.SHAPES_NETWORK] = 8
    """Dimensions of z."""
    unet_only: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Leave out the latent and its encoder."""
    depth: Annotated[int, Field(ge=1, le=4), Tag.SHAPES_NETWORK] = 4
    """The levels of the U-Net. With fewer, it sees less of the image around each pixel."""
    probabilistic: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Predict the different masks that raters might draw, with other defaults and another network."""
    mixture: Annotated[int, Field(ge=0, le=32), Tag.SHAPES_NETWORK] = 0
    """With --probabilistic: how many different masks it predicts (default: 6). With 0, it is a Probabilistic U-Net."""
    samples: Annotated[int, Field(ge=2, le=256)] = 16
    """With --probabilistic: how many masks of each image `ged` scores and `predict` writes."""
    stratified: bool = False
    """With --probabilistic: space those samples evenly instead of independently (the default for a mixture)."""
    published: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Build the published network exactly, with its softplus and one-channel ReLUs."""
    beta: NonNegativeFloat = 1.0
    """The weight of the KL term."""
    kl_warmup: NonNegativeInt = 0
    """The number of steps over which that weight first rises from 0."""
    free_nats: NonNegativeFloat = 0.5
    """So much KL is free in each dimension of z ("free bits"). The published loss has none."""
    occlusion: Share = 0.5
    """The share of training images that get a covered half or blurred discs."""
    warp: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """Move and stretch each training image by up to this share of its sides, and turn it by as many radians."""
    flip: Literal["none", "horizontal", "both"] = "none"
    """Mirror training images at random: from left to right, or from top to bottom too."""
    equalize: Annotated[bool, Tag.SHAPES_NETWORK] = True
    """Equalize each image's histogram."""
    equalize_deep: Annotated[bool, Tag.SHAPES_NETWORK] = False
    """Also equalize images that have a --value-range, which loses their levels (default: if --equalize is given)."""

    @model_validator(mode="after")
    def _leaves_room(self) -> Self:
        if self.margin and 2 * self.margin >= min(self.size):
            raise ValueError(f"--margin {self.margin} leaves nothing of --size.")
        return self

    @model_validator(mode="after")
    def _is_one_network(self) -> Self:
        if self.published and self.probabilistic:
            raise ValueError("--published and --probabilistic are two different networks. Choose one.")
        if (self.stratified or self.mixture) and not self.probabilistic:
            raise ValueError("--stratified and --mixture are about the samples of --probabilistic.")
        if self.mixture and self.unet_only:
            raise ValueError("--mixture and --unet-only are two different networks. Choose one.")
        return self

    @model_validator(mode="after")
    def _fits_its_axes(self) -> Self:
        if not self.has_volumes:
            if self.spacing:
                raise ValueError("--spacing is for volumes, and the data has images or --size has two sides.")
            return self
        for name in ("margin", "published", "probabilistic", "occlusion", "equalize"):
            if name in self.model_fields_set and getattr(self, name):
                raise ValueError(f"--{name} is for images, and the data has volumes or --size has three sides.")
        return self

    @model_validator(mode="before")
    @classmethod
    def _volumes_have_three_sides(cls, given: Any) -> Any:
        """Unless --size says how many axes the network has, the data's files do."""
        sides = split_sides(given.get("size", PATCH_SIDE))
        data = given.get("data") or (given.get("masks") or [None])[0]
        if len(sides) != 1 or not isinstance(data, str | Path):
            return given
        from anyrank.data.files.volume_files import holds_volumes  # This imports torch, which --help must not wait for.

        masks = [str(name) for name in given.get("masks") or ()] if given.get("data") else []
        return given | {"size": sides * 3} if holds_volumes(str(data), masks) else given

    @model_validator(mode="before")
    @classmethod
    def _paths_stand_for_data(cls, given: Any) -> Any:
        """Without --data, the flags --images and --masks are plain paths. They are stored as absolute ones."""
        if given.get("data") or not (given.get("images") or given.get("masks")):
            return given
        if not (given.get("images") and given.get("masks")):
            raise ValueError("Without --data, give both --images and --masks.")
        images, *masks = (str(Path(path).expanduser().absolute()) for path in (given["images"], *given["masks"]))
        return given | {"images": images, "masks": masks}

    @property
    def has_volumes(self) -> bool:
        return len(self.size) == 3

    @property
    def image_size(self) -> tuple[int, int]:
        height, width = self.size
        return height, width

    @property
    def is_size_chosen(self) -> bool:
        """Whether the size comes from the user, from a stored run or from weights, and is no mere default."""
        return "size" in self.model_fields_set

    def _effective_mixture(self) -> int:
        """Whoever sets the latent's options, or leaves it out, means the Probabilistic U-Net."""
        if "mixture" in self.model_fields_set or self.unet_only or self.model_fields_set & LATENT_OPTIONS:
            return self.mixture
        return MIXTURE

    def equalizes(self, facts: Mapping[str, Any]) -> bool | None:
        """Return whether to equalize. Without a trained model's `facts`, None leaves that to the images' depth."""
        if not self.equalize or self.equalize_deep:
            return self.equalize
        return not facts.get("value_ranges") if facts else None

    @property
    def is_demo(self) -> bool:
        return super().is_demo and not self.images

    @classmethod
    def implied_by_facts(cls, facts: Mapping[str, Any]) -> dict[str, Any]:
        return {"size": facts["shape"][1:], "spacing": facts["spacing"]} if "spacing" in facts else {}

    @classmethod
    def names_other_data(cls, given: Mapping[str, Any]) -> bool:
        return "data" in given or "images" in given

    @classmethod
    def defaults(cls, chosen: Self) -> dict[str, Any]:
        defaults: dict[str, Any] = {
            "epochs": 60,
            "batch_size": 8,
            "lr": 1e-2,
            "schedule": "cosine",
            "warmup": 20,
            "clip": 1.0,
            "val_fraction": 0.2,
            **NO_DRY_RUN,
            "equalize_deep": chosen.equalize and "equalize" in chosen.model_fields_set,
        }
        if chosen.probabilistic:
            mixture = chosen._effective_mixture()
            defaults |= PROBABILISTIC_DEFAULTS | {"mixture": mixture, "stratified": bool(mixture)}
        if chosen.has_volumes:
            defaults |= VOLUME_DEFAULTS | {"unet_only": not chosen.model_fields_set & LATENT_OPTIONS}
        if chosen.is_demo:
            defaults |= {"size": 64, "epochs": 20, "lr": 5e-3}
        return defaults
