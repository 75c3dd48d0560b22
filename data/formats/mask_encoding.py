"""From a mask's pixel values to class indices. What a value means is decided once, for the whole dataset."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from ..errors import DataError
from .class_tables import SEGNET_CLASSES, ClassTable
from .images import Size, resize_plane
from .masks import COLOR_FLAG, Mask, MaskSource, MaskSummary, as_colors, format_value, map_rows, parse_value

IGNORE_INDEX = 255  # The class index of a pixel that does not count, if the encoding ignores any.
SMALL_INDEX = 100  # Masks whose values are all below this hold class indices, whatever they look like.
# Masks with more distinct values than these may have two classes with soft edges.
FEW_GRAY_LEVELS = 16
FEW_COLORS = 100
SHOWN_VALUES = 12
STRAY_SHARE = 0.01  # Colors that the dataset's table lacks may cover so much of the masks.
BACKGROUND_NAME = re.compile(r"back.?ground|^bg$|unlabell?ed", re.IGNORECASE)

Summaries = Mapping[MaskSource, MaskSummary]


@dataclass(frozen=True)
class MaskEncoding:
    """How pixel values map to classes: `values` lists each class's value, or all above `threshold` is foreground."""

    values: tuple[int, ...] = ()
    threshold: float = 0
    ignored: frozenset[int] = frozenset()
    names: tuple[str, ...] = ()

    @property
    def classes(self) -> list[str]:
        if self.names:
            return list(self.names)
        if not self.values:
            return ["background", "foreground"]
        return [format_value(value) for value in self.values]

    @property
    def has_background(self) -> bool:
        """Whether the first class is a background. In CamVid and ADE20K, it is a class like any other."""
        if self.names == SEGNET_CLASSES:
            return False
        return not self.names or self.values[0] == 0 or bool(BACKGROUND_NAME.search(self.names[0]))

    @property
    def ignore_index(self) -> int | None:
        """The class index of the pixels that do not count, or None if there are none."""
        return IGNORE_INDEX if self.ignored else None

    @property
    def facts(self) -> dict[str, Any]:
        """What a run stores beside the `classes`, where those do not say it all."""
        facts: dict[str, Any] = {}
        if self.names or (self.values and self.ignored):
            facts["mask_values"] = [format_value(value) for value in self.values]
        if self.ignored:
            facts["ignored_values"] = [format_value(value) for value in sorted(self.ignored)]
        return facts

    @classmethod
    def from_facts(cls, facts: Mapping[str, Any]) -> "MaskEncoding":
        """Return the encoding of a stored run. Without `values`, other data may mark the foreground its own way."""
        classes = facts["classes"]
        ignored = frozenset(map(parse_value, facts.get("ignored_values", [])))
        if "mask_values" in facts:
            names = () if classes == facts["mask_values"] else tuple(classes)
            return cls(tuple(map(parse_value, facts["mask_values"])), ignored=ignored, names=names)
        if len(classes) > 2:
            return cls(tuple(map(parse_value, classes)), ignored=ignored)
        return cls(ignored=ignored)

    def has_objects(self, values: Collection[int]) -> bool:
        """Return whether a mask with these `values` has anything but background and ignored pixels."""
        counted = set(values) - self.ignored
        if self.values:
            return bool(counted - {self.values[0]} if self.has_background else counted)
        return bool(counted) and bool(_brightness(np.array(list(counted))).max() > self.threshold)

    def misfit(self, values: Collection[int]) -> str | None:
        """Return why a mask with these `values` does not fit this encoding, or None if it does."""
        unknown = set(values) - set(self.values) - self.ignored
        if not unknown:
            return None
        value = format_value(min(unknown))
        return f"its mask has the value {value}, but the model knows {self}. --ignore-index {value} would ignore it"

    def __str__(self) -> str:
        if self.names:
            text = f"{len(self.names)} classes named {_first_few(self.names)}"
        elif self.values:
            text = f"{len(self.values)} classes with mask values {_first_few(self.classes)}"
        else:
            text = f"foreground where the mask is above {self.threshold:g}"
        if self.ignored:
            text += f", ignoring {_first_few([format_value(value) for value in sorted(self.ignored)])}"
        return text


def decode_mask(mask: MaskSource, size: Size, margin: int | None, encoding: MaskEncoding) -> np.ndarray:
    return fit_mask(mask.read(), size, margin, encoding)


def fit_mask(values: np.ndarray, size: Size, margin: int | None, encoding: MaskEncoding) -> np.ndarray:
    """Return a mask's pixel `values` as class indices, resized to `size`."""
    labels = class_indices(values, replace(encoding, ignored=frozenset()))
    if encoding.values:
        labels = resize_plane(labels, size, margin, Image.Resampling.NEAREST)
    else:
        coverage = resize_plane(labels.astype(np.float32), size, margin, Image.Resampling.BILINEAR)
        labels = (coverage >= 0.5).astype(np.uint8)
    if encoding.ignored:  # A margin is then ignored too, since class 0 need not be a background.
        counts = map_rows(lambda rows: np.isin(rows, list(encoding.ignored), invert=True), values, np.uint8)
        labels[resize_plane(counts, size, margin, Image.Resampling.NEAREST) == 0] = IGNORE_INDEX
    return labels


def class_indices(values: np.ndarray, encoding: MaskEncoding) -> np.ndarray:
    """Return a mask's pixel `values` as class indices, at their own size."""
    order = np.argsort(encoding.values)

    def convert(rows: np.ndarray) -> np.ndarray:
        if encoding.values:
            places = np.searchsorted(encoding.values, rows, sorter=order).clip(max=len(order) - 1)
            labels = order[places]
        else:
            labels = _brightness(rows) > encoding.threshold
        if encoding.ignored:
            return np.where(np.isin(rows, list(encoding.ignored)), IGNORE_INDEX, labels)
        return labels

    if values.dtype == np.uint8:  # Looking each value up is quicker.
        return map_rows(convert(np.arange(256)).astype(np.uint8).take, values, np.uint8)
    return map_rows(convert, values, np.uint8)


def paint_mask(labels: np.ndarray, encoding: MaskEncoding) -> Image.Image:
    """Return class indices as an image with the values of `encoding`. Without any, two classes become 0 and 255."""
    values = np.array(encoding.values or (0, 255))
    if values.max() >= COLOR_FLAG:
        return Image.fromarray(as_colors(values).astype(np.uint8)[labels])
    dtype = np.uint8 if values.max() < 256 else np.uint16
    return Image.fromarray(values.astype(dtype)[labels])


def choose_mask_encoding(
    summaries: Summaries, table: ClassTable, num_classes: int | None, ignored: frozenset[int] | None
) -> MaskEncoding:
    """Return the encoding that the dataset's own `table` gives, or else the one that explains the masks' values.

    `num_classes` and the `ignored` values are what the user has said. None leaves them to be found out.
    """
    values = _MaskValues(summaries)
    _require_objects(values, num_classes)
    if table.is_guess and (num_classes or set(values.all) != {*table.names, *table.ignored}):
        table = ClassTable()
    has_colored_table = max(table.names, default=0) >= COLOR_FLAG
    if has_colored_table != values.has_colors:  # The table is for another copy of the masks.
        table = ClassTable(ignored=table.ignored if not table.names else frozenset())
    if ignored == frozenset() and table.ignored and not table.numbers_are_arbitrary:
        table = ClassTable()  # It has no name for the value that is now a class.
    if ignored is None and table.ignored and (table.names or not values.is_binary):
        ignored = table.ignored
    if ignored is None:
        ignored = frozenset([255] if _is_255_a_mark(summaries, values, num_classes) else [])
    ignored &= set(values.all)

    if table.names and num_classes is None:
        names = {value: name for value, name in sorted(table.names.items()) if value not in ignored}
        unlisted = set(values.all) - names.keys()
        if values.has_colors:
            _require_strays(unlisted - ignored - table.ignored, names, values)
        # A few of CamVid's masks have stray colors. An unknown index is an error, which `misfit` reports.
        ignored |= unlisted if values.has_colors else unlisted & table.ignored
        encoding = MaskEncoding(tuple(names), names=tuple(names.values()))
    else:
        counted = _MaskValues(summaries, ignored)
        _require_objects(counted, num_classes)
        encoding = _infer_encoding(counted, num_classes)
        if ignored and len(counted.all) == 2 and not counted.has_colors:
            # The two values are kept, since predictions of 0 and 255 could not be told from ignored pixels.
            encoding = MaskEncoding(tuple(counted.all))
    if ignored and len(encoding.values) > IGNORE_INDEX:
        raise DataError(f"With an ignored value, masks can have at most {IGNORE_INDEX} classes.")
    return replace(encoding, ignored=ignored)


class _MaskValues:
    """The values in all masks together, except the `ignored` ones, and what they look like."""

    def __init__(self, summaries: Summaries, ignored: frozenset[int] = frozenset()) -> None:
        self.of_mask = {mask: summary.pixels.keys() - ignored for mask, summary in summaries.items()}
        self.all = sorted(set().union(*self.of_mask.values()))
        if not self.all:
            raise DataError("Every pixel of the masks is ignored. Check --ignore-index.")
        self.pixels: Counter[int] = Counter()
        inner_pixels: Counter[int] = Counter()
        for summary in summaries.values():
            self.pixels.update(summary.pixels)
            inner_pixels.update(summary.inner_pixels)

        # A class fills areas, while each value of a soft edge makes only thin lines.
        self.solid = [value for value in self.all if 2 * inner_pixels[value] >= self.pixels[value]]
        self.highest = self.all[-1]
        self.has_colors = self.highest >= COLOR_FLAG
        self.is_binary = all(found <= {0, 1} or found <= {0, 255} for found in self.of_mask.values())
        files = [file for mask in summaries if isinstance(mask, Mask) for file in mask.files]
        self.is_lossy = any(file.suffix.lower() in (".jpg", ".jpeg") for file in files)

    @property
    def are_mostly_solid(self) -> bool:
        return 2 * len(self.solid) > len(self.all)

    @property
    def are_dense(self) -> bool:
        """Class indices leave few numbers out, unlike the gray levels 0, 60, 120 and 180."""
        return 4 * len(self.all) > self.highest

    @property
    def have_one_foreground(self) -> bool:
        """Whether many rare values lead up to a common bright one. Soft edges do, even if they were enlarged."""
        if len(self.all) <= FEW_GRAY_LEVELS or self.all[-2] < SMALL_INDEX:
            return False
        brightness = _brightness(np.array(self.all[1:]))
        counts = np.array([self.pixels[value] for value in self.all[1:]])
        is_bright = brightness >= brightness.max() * 7 / 8
        shares = counts / counts.sum()
        has_one_color = len({tuple(color > 0) for color in as_colors(np.array(self.all[1:])[is_bright])}) == 1
        return has_one_color and shares[is_bright].sum() > 0.4 and shares[~is_bright].max(initial=0) < 0.1

    @property
    def number_objects(self) -> bool:
        """Whether each mask counts 1, 2, 3 and so on without a gap, and the masks stop at different numbers."""
        numbers = [found - {0} for found in self.of_mask.values() if found - {0}]
        counts = [len(found) for found in numbers if max(found) == len(found)]
        if self.is_lossy or not counts or len(counts) < 0.9 * len(numbers):  # Cropping may have removed an object.
            return False
        return max(counts) - min(counts) >= 2

    @property
    def are_indices(self) -> bool:
        if self.is_lossy or self.highest >= IGNORE_INDEX:
            return False
        return self.highest < SMALL_INDEX or (self.are_dense and self.are_mostly_solid and not self.have_one_foreground)

    @property
    def have_soft_edges(self) -> bool:
        """Whether there are many values, of which only a dark and a bright kind fill areas."""
        if self.is_lossy:
            return True
        few = FEW_COLORS if self.has_colors else FEW_GRAY_LEVELS
        if len(self.all) <= few or self.are_indices:
            return False
        if self.have_one_foreground or self.are_mostly_solid:
            return self.have_one_foreground
        brightness = _brightness(np.array(self.all))
        brightest = brightness.max()
        solid_kinds = {tuple(color) for color in np.round(2 * as_colors(np.array(self.solid, int)) / brightest)}
        counts = np.array([self.pixels[value] for value in self.all])
        is_between = (brightness > brightness.min() + brightest / 8) & (brightness < brightest * 7 / 8)
        return len(solid_kinds) <= 2 and 2 * counts[is_between].sum() < counts.sum()


def _require_objects(values: _MaskValues, num_classes: int | None) -> None:
    if values.all == [0] and num_classes is None:
        raise DataError("Every mask is empty. Check that these are the right files.")


def _require_strays(unlisted: set[int], names: Mapping[int, str], values: _MaskValues) -> None:
    """Refuse `unlisted` colors that look like a class, since ignoring them would drop that class."""
    absent = [value for value in names if value not in values.pixels]

    def listed_neighbors(color: int) -> list[int]:
        return [value for value in absent if np.abs(np.subtract(*as_colors(np.array([color, value])))).max() <= 8]

    def is_class(color: int) -> bool:
        is_common = sum(color in found for found in values.of_mask.values()) > 1
        return color in values.solid and (is_common or bool(listed_neighbors(color)))

    suspects = list(filter(is_class, unlisted))
    if sum(values.pixels[color] for color in unlisted) > STRAY_SHARE * values.pixels.total():
        suspects = list(unlisted)
    if not suspects:
        return
    color = max(suspects, key=values.pixels.__getitem__)
    text = format_value(color)
    message = f"The colour {text} covers {values.pixels[color] / values.pixels.total():.2%} of the masks"
    if len(suspects) > 1:
        message = f"The masks have {len(suspects)} colours that their table of classes lacks. {message}."
    else:
        message += ", but their table of classes lacks it."
    never_seen = [f"{names[value]} ({format_value(value)})" for value in listed_neighbors(color) or absent]
    if never_seen:
        message += f" No mask has the table's {_first_few(never_seen)}."
    raise DataError(f"{message} Mend the table or the masks, or pass --ignore-index '{text}' if it does not count.")


def _is_255_a_mark(summaries: Summaries, values: _MaskValues, num_classes: int | None) -> bool:
    """Beside class indices, 255 marks pixels to ignore, as in VOC and Cityscapes. --classes can make it a class."""
    if values.highest != 255 or values.is_binary or len(values.all) < 3 or num_classes == len(values.all):
        return False
    look_binary = [found == {0, 255} for found in values.of_mask.values()]
    if 2 * sum(look_binary) >= len(look_binary) or values.have_one_foreground:
        return False
    others = _MaskValues(summaries, frozenset([255]))
    is_count_given = num_classes is not None and num_classes > max(2, others.highest)
    return is_count_given or (others.are_indices and others.are_dense)


def _infer_encoding(values: _MaskValues, num_classes: int | None) -> MaskEncoding:
    if num_classes is None:
        if values.number_objects:
            raise DataError(
                f"Each mask counts 1, 2, 3 and so on, up to {values.highest}, so the masks seem to number their "
                "objects. Pass --classes 2 if all objects are of one class, or "
                f"--classes {values.highest + 1} if each number is a class."
            )
        if values.is_binary:
            return MaskEncoding(threshold=0)
        if values.have_soft_edges or len(values.all) == 2:
            return _two_class_encoding(values)
    elif num_classes == 2:
        if values.is_binary or values.are_indices or values.number_objects:
            return MaskEncoding(threshold=0)
        return _two_class_encoding(values)

    if values.are_indices and num_classes is None:
        return MaskEncoding(tuple(range(values.highest + 1)))
    if num_classes is not None and values.highest < num_classes and not values.is_lossy:
        return MaskEncoding(tuple(range(num_classes)))
    are_class_colors = len(values.all) <= FEW_COLORS or (values.are_mostly_solid and len(values.all) <= IGNORE_INDEX)
    if num_classes == len(values.all) or (num_classes is None and values.has_colors and are_class_colors):
        return MaskEncoding(tuple(values.all))
    raise _ask_for_classes(values.all)


def _ask_for_classes(values: list[int]) -> DataError:
    found = f"The masks hold {len(values)} values ({_first_few([format_value(value) for value in values])})."
    if len(values) > IGNORE_INDEX:
        return DataError(
            f"{found} That is more classes than can be learned. Pass --classes 2 if they are the soft edges of one. "
            "Otherwise save the masks without smoothing, or choose others with --masks."
        )
    message = f"{found} Pass --classes {len(values)} if each is a class, or --classes 2 if they are soft edges of one."
    if values[-1] == 255:
        message += " Pass --ignore-index 255 if that value marks pixels to ignore."
    elif len(values) <= values[-1] < IGNORE_INDEX:
        message += f" Pass --classes {values[-1] + 1} if they are class indices."
    return DataError(message)


def _two_class_encoding(values: _MaskValues) -> MaskEncoding:
    """Put the threshold halfway between the darkest and the brightest value, unless that inverts or erases masks."""
    brightness = _brightness(np.array(values.all))
    if len(values.all) == 2 and brightness[0] >= brightness[1]:  # An example is red on white.
        return MaskEncoding(tuple(values.all))
    if len(values.all) > 1 and brightness.min() == brightness.max():
        raise DataError("The masks' colours are all equally bright, so none is the background. Draw them on black.")
    threshold = float(brightness.min() + brightness.max()) / 2
    masks_with_ones = [mask for mask, found in values.of_mask.items() if found - {255} == {0, 1}]
    if threshold > 1 and masks_with_ones:
        raise DataError(
            f"{masks_with_ones[0]} has the value 1, but the masks' values reach {brightness.max()}, so it would count "
            "as background. Give the foreground one value in all masks, or name a value with --ignore-index."
        )
    return MaskEncoding(threshold=threshold)


def _brightness(values: np.ndarray) -> np.ndarray:
    """Return gray levels as they are, and the brightest channel of each color."""
    return as_colors(values).max(-1) if int(values.max()) >= COLOR_FLAG else values


def _first_few(texts: Sequence[str]) -> str:
    if len(texts) <= SHOWN_VALUES:
        return ", ".join(texts)
    return ", ".join([*texts[: SHOWN_VALUES - 1], "...", texts[-1]])
