"""What the options of all zoo models share."""

import math
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
)

from anyrank.trainers import Options, Tag


def split_sides(value: Any) -> list[Any]:
    """Return the sides of a size such as "640x512", of a list of them, or of one number."""
    if isinstance(value, list | tuple):
        if len(value) != 1:
            return list(value)
        value = value[0]
    return re.split(r"\s*[xX]\s*", str(value).strip())


def _sides(axes: tuple[int, ...], example: str, number: str = r"\d+") -> BeforeValidator:
    """A size may have any of these numbers of `axes`. One side stands for the first of them."""

    def parse(value: Any) -> Any:
        sides = split_sides(value)
        is_text = all(isinstance(side, str) for side in sides)
        if len(sides) not in (1, *axes) or (is_text and not all(re.fullmatch(number, side) for side in sides)):
            raise ValueError(f"expected {example}")
        return sides * axes[0] if len(sides) == 1 else sides

    return BeforeValidator(parse)


_AS_TEXT = PlainSerializer(lambda size: "x".join(map(str, size)))
_TWO_SIDES = "one side such as 128, or HEIGHTxWIDTH such as 640x512"
Size = Annotated[tuple[PositiveInt, PositiveInt], _sides((2,), _TWO_SIDES), _AS_TEXT]
Size3D = Annotated[
    tuple[PositiveInt, PositiveInt, PositiveInt],
    _sides((3,), "one side such as 128, or three such as 99x117x95"),
    _AS_TEXT,
]
Size2DOr3D = Annotated[tuple[PositiveInt, ...], _sides((2, 3), f"{_TWO_SIDES}, or three for volumes"), _AS_TEXT]
Spacing = Annotated[
    tuple[PositiveFloat, PositiveFloat, PositiveFloat],
    _sides((3,), "millimeters such as 1.5, or three such as 0.8x0.8x3", number=r"[\d.e+-]+"),
    _AS_TEXT,
]
Share = Annotated[float, Field(ge=0, le=1)]

# The built-in models take all their noise from the samples' keys, and are known not to depend on the ranks.
NO_DRY_RUN = {"calibrate": False, "rehearse": False}


def _parse_value_range(text: str) -> tuple[tuple[float, float], ...] | None:
    if text == "auto":
        return None
    if text == "each":
        return ()
    try:
        low, high = map(float, text.split(":"))
    except ValueError:
        raise ValueError("expected LOW:HIGH such as 0:4095, auto or each") from None
    if not -math.inf < low < high < math.inf:
        raise ValueError("LOW must be below HIGH")
    return ((low, high),)


def _check_value_range(text: str) -> str:
    _parse_value_range(text)
    return text


class ZooOptions(Options):
    """The base of a zoo model's options. The model's name is stored with its weights."""

    model: Annotated[str, Tag.SHAPES_NETWORK]
    """What to train."""
    group: Annotated[str | None, Tag.DATA_SPECIFIC] = None
    """What keeps samples on one side of a split: a column of --table, folder, a pattern such as '^(.*?)_', or none."""
    table: Annotated[str | None, Tag.MAY_CHANGE, Tag.DATA_SPECIFIC, Tag.PATH] = None
    """The table that lists the samples or their subjects (default: the one beside the data)."""

    @property
    def is_known_to_be_separable(self) -> bool:
        return True


class ImageOptions(ZooOptions):
    """The base for a model that reads images."""

    value_range: Annotated[str, AfterValidator(_check_value_range)] = "auto"
    """For images deeper than 8 bits: LOW:HIGH, auto for one robust range for the set, or each for each one's own."""

    def given_ranges(self) -> tuple[tuple[float, float], ...] | None:
        return _parse_value_range(self.value_range)


class ClassifierOptions(ImageOptions):
    """The base for a model that reads labelled files."""

    label: str | None = None
    """The column of --table that has the classes (default: the files' folders, or else a column such as label)."""
