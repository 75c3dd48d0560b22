"""Outlines in JSON: COCO's, with many images in one file, and LabelMe's, with one."""

import base64
import io
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageOps

from ..folders import normalize_name
from .images import Size
from .polygons import Outlines, Shape, as_points, fill_polygons, read_header, require_pixels, require_pycocotools


@dataclass(frozen=True)
class CocoOutlines(Outlines):
    has_slips: bool = False  # Whether the file has ids as both text and numbers, or points as pairs.

    def read(self) -> np.ndarray:
        require_pixels([points for _, shape in self.shapes for points in _polygons_in(shape, self.size)])
        return self._turn_upright(super().read())

    def _turn_upright(self, values: np.ndarray) -> np.ndarray:
        """Some tools outline a photo as it is stored, and some as viewers turn it. Only the size can tell which."""
        header = read_header(self.image)
        if not header.is_turned or not values.any():
            return values
        if header.stored_size == header.upright_size:
            raise ValueError(
                f"{self.image} has the EXIF orientation {header.orientation}, and nothing shows whether it was "
                "outlined as it is stored or as viewers turn it. Save it as it was outlined, without that tag"
            )
        if self.size != header.stored_size:
            return values
        mask = Image.fromarray(values)
        mask.getexif()[ExifTags.Base.Orientation] = header.orientation
        return np.asarray(ImageOps.exif_transpose(mask))

    def _draw(self, shape: Any, size: Size) -> np.ndarray:
        from pycocotools import mask as coco

        if not shape:
            raise ValueError("one of its objects has only a box, and no segmentation")
        if not isinstance(shape, dict):
            return fill_polygons(_polygons_in(shape, size), size)
        if tuple(shape["size"]) != size:
            raise ValueError(f"one of its objects has the size {shape['size']}, which is not the image's")
        if isinstance(shape["counts"], list):  # These are plain run lengths, as crowds have them.
            if sum(shape["counts"]) != math.prod(size):
                raise ValueError("the run lengths of one of its objects do not add up to the image's pixels")
            shape = coco.frPyObjects(shape, *size)
        return coco.decode(shape) > 0


def _polygons_in(segmentation: Any, size: Size) -> list[np.ndarray]:
    """An object may have several polygons. Run lengths, which come as a dict, have none."""
    if not segmentation or isinstance(segmentation, dict):
        return []
    if _is_bare_polygon(segmentation):
        segmentation = [segmentation]
    polygons = [as_points(polygon, size) for polygon in segmentation]
    if all(len(points) == 2 and np.ptp(points, axis=0).min() > 2 for points in polygons):
        raise ValueError("one of its objects has only two corners, and no polygon")
    return polygons


def _is_bare_polygon(segmentation: list[Any]) -> bool:
    """Converters often leave out the list around an object's only polygon."""
    return all(not isinstance(item, list) or len(item) == 2 for item in segmentation)


class LabelMeOutlines(Outlines):
    """LabelMe always shows a photo upright."""

    def read(self) -> np.ndarray:
        require_pixels([as_points(shape["points"], self.size) for _, shape in self.shapes])
        return super().read()

    def _draw(self, shape: Any, size: Size) -> np.ndarray:
        height, width = size
        canvas = Image.new("1", (width, height))
        draw = ImageDraw.Draw(canvas)
        points = [(x, y) for x, y in as_points(shape["points"], size).tolist()]
        kind = shape.get("shape_type") or "polygon"
        if kind in ("polygon", "oriented_rectangle"):
            draw.polygon(points, fill=1, outline=1)
        elif kind == "rectangle":
            draw.rectangle([*np.min(points, axis=0), *np.max(points, axis=0)], fill=1)
        elif kind == "circle":
            center, on_rim = points
            draw.circle(center, math.dist(center, on_rim), fill=1)
        elif kind == "mask":
            left, top = points[0]
            patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])))
            canvas.paste(1, (int(left), int(top)), Image.fromarray(np.asarray(patch) > 0))
        else:
            raise ValueError(f"it has a shape of the type {kind}, which covers no area")
        return np.asarray(canvas)


def read_json_outlines(file: Path) -> tuple[list[Outlines], list[str]]:
    """Return the outlines of each image, and all labels. A JSON file of another kind has none."""
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON in UTF-8 or UTF-16: {error}") from None
    keys = document.keys() if isinstance(document, dict) else set()
    try:
        if {"images", "annotations", "categories"} <= keys:
            return _read_coco(file, document)
        if {"shapes", "imageHeight", "imageWidth"} <= keys:
            return _read_labelme(file, document)
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"one of its entries is incomplete: {error!r}") from None
    return [], []


def _read_coco(file: Path, document: dict[str, Any]) -> tuple[list[Outlines], list[str]]:
    require_pycocotools()
    images = _by_id(document["images"], "images")
    categories = _by_id(document["categories"], "categories")
    ids = sorted(categories, key=lambda key: (isinstance(key, str), key))
    label_of = {key: normalize_name(str(categories[key]["name"])) for key in ids}

    # Large objects are drawn first, so that they do not hide the small ones in front of them.
    largest_first = sorted(document["annotations"], key=lambda annotation: -float(annotation.get("area") or 0))
    shapes_of: dict[int | str, list[Shape]] = defaultdict(list)
    for annotation in largest_first:
        category = _as_id(annotation["category_id"])
        if category not in label_of:
            raise ValueError(f"one of its annotations has the category_id {category!r}, which no category has")
        shapes_of[_as_id(annotation["image_id"])].append((label_of[category], annotation.get("segmentation")))

    # A file that was cut down to a few images may keep the annotations of the others.
    unknown = [key for key in shapes_of if key not in images]
    without_objects = [image["file_name"] for key, image in images.items() if key not in shapes_of]
    if unknown and without_objects:
        raise ValueError(
            f"one of its annotations has the image_id {unknown[0]!r}, which no image has, "
            f"while {without_objects[0]} has no annotation"
        )

    has_slips = _has_slips(document)
    outlines: list[Outlines] = []
    for key, image in images.items():
        size = (int(image["height"]), int(image["width"]))
        outlines.append(CocoOutlines(file, str(image["file_name"]), shapes_of[key], size, has_slips=has_slips))
    return outlines, list(label_of.values())


def _by_id(entries: list[dict[str, Any]], kind: str) -> dict[int | str, dict[str, Any]]:
    by_id: dict[int | str, dict[str, Any]] = {}
    for entry in entries:
        if by_id.setdefault(_as_id(entry["id"]), entry) != entry:
            raise ValueError(f"two of its {kind} have the id {entry['id']!r}")
    return by_id


def _as_id(value: Any) -> int | str:
    """Converters write one id as 7, as "7" and as 7.0. Any other text, such as "007", stays text."""
    if isinstance(value, str) and value.isdecimal() and str(int(value)) == value:
        return int(value)
    return value


def _has_slips(document: dict[str, Any]) -> bool:
    ids = {image["id"] for image in document["images"]}
    same_ids = set(map(_as_id, ids))
    for annotation in document["annotations"]:
        if annotation["image_id"] not in ids and _as_id(annotation["image_id"]) in same_ids:
            return True
        shape = annotation.get("segmentation")
        if shape and isinstance(shape, list) and (_is_bare_polygon(shape) or np.ndim(shape[0][:1]) > 1):
            return True
    return False


def _read_labelme(file: Path, document: dict[str, Any]) -> tuple[list[Outlines], list[str]]:
    size = (int(document["imageHeight"]), int(document["imageWidth"]))
    shapes = [(normalize_name(shape["label"]), shape) for shape in document["shapes"]]
    outlines = LabelMeOutlines(file, document.get("imagePath") or file.name, shapes, size)
    return [outlines], sorted({label for label, _ in shapes})
