"""YOLO's outlines: a text file for each image, with a line `CLASS x y x y ...` for each object.

The coordinates are fractions of the upright image's width and height.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import DataError, reason_for
from ..folders import entries, file_named, normalize_name
from .class_tables import read_lines
from .images import Size
from .polygons import IGNORED_VALUE, Outlines, Shape, fill_polygons, read_header, require_pycocotools
from .tables import read_text

CLASSES_FILE = "classes.txt"
OVERHANG = 0.5  # Outlines may reach so far beyond the image. Larger coordinates would be pixels.


class YoloOutlines(Outlines):
    @property
    def files(self) -> tuple[Path, ...]:
        """An image without objects has an empty file, or none."""
        return super().files if self.shapes else (self.image,)

    def read(self) -> np.ndarray:
        # Large objects are drawn first, so that they do not hide the small ones in front of them.
        largest_first = sorted(self.shapes, key=lambda shape: -_area(shape[1]))
        return self._draw_all(largest_first, read_header(self.image).upright_size)

    def _draw(self, shape: Any, size: Size) -> np.ndarray:
        height, width = size
        return fill_polygons([shape * (width, height)], size)


def _area(points: np.ndarray) -> float:
    """This is the shoelace formula."""
    x, y = points.T
    return abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2


def read_yolo_outlines(file: Path, names: Mapping[int, str]) -> YoloOutlines:
    require_pycocotools()
    shapes = []
    lines = read_text(file).splitlines() if file.stat().st_size else []
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                shapes.append(_read_object(line, names))
        except ValueError as error:
            raise ValueError(f"line {number} is not a YOLO polygon: {error}") from None
    return YoloOutlines(file, file.stem, shapes)


def _read_object(line: str, names: Mapping[int, str]) -> Shape:
    index, *coordinates = map(float, line.split())
    if len(coordinates) == 4:
        raise ValueError("it has only a box. Export the dataset for segmentation")
    if len(coordinates) < 6 or len(coordinates) % 2:
        raise ValueError(f"it needs a class and at least three pairs of x and y, not {len(coordinates)} coordinate(s)")
    if index not in names:
        raise ValueError(f"the dataset has no class {index:g}")
    points = np.reshape(coordinates, (-1, 2))
    if not (np.abs(points - 0.5) <= 0.5 + OVERHANG).all():
        raise ValueError("its coordinates must lie between 0 and 1")
    return names[int(index)], points


def find_yolo_names(folders: Sequence[Path]) -> dict[int, str]:
    """Return the names that a YAML file or classes.txt in one of the `folders` gives the classes, or else numbers."""
    for folder in folders:
        for file in entries(folder):
            if file.suffix.lower() in (".yaml", ".yml") and (names := _read_yaml_names(file)):
                return names
        if classes_file := file_named(folder, CLASSES_FILE):
            return dict(enumerate(map(normalize_name, read_lines(classes_file))))
    return {index: str(index) for index in range(IGNORED_VALUE)}


def _read_yaml_names(file: Path) -> dict[int, str]:
    """The names are a list, or a mapping from the indices. A YAML file of another kind has none."""
    try:
        document = yaml.load(read_text(file), yaml.BaseLoader)  # With this loader, names such as `no` stay text.
        if not isinstance(document, dict) or "names" not in document:
            return {}
        if "kpt_shape" in document:
            raise ValueError("its kpt_shape shows that the labels are keypoints, and not polygons")
        names = document["names"]
        if isinstance(names, str):
            raise ValueError("its `names` must be a list")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return dict(sorted((int(index), normalize_name(name)) for index, name in pairs))
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise DataError(f"Cannot read the classes in {file}: {reason_for(error)}") from None
