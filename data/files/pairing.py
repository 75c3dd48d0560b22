"""Telling masks from images, and pairing them by name."""

import re
from collections import defaultdict
from pathlib import Path

from ..errors import DataError
from ..formats.images import is_image, stem_of
from ..formats.masks import Mask
from .bad_files import BadFiles
from .folders import PART_OF, files_under, nfc, part_folders

IMAGE_FOLDER = re.compile(r"images?|imgs?", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"(manual|left|right|lung)?[ _-]?(masks?|labels?)|annotations?|segmentations?|gt", re.IGNORECASE
)
MASK_SUFFIX = re.compile(r"[_-](mask|label|seg|gt)$", re.IGNORECASE)
HALVES = re.compile("left|right", re.IGNORECASE)


def is_mask(file: Path, root: Path) -> bool:
    return bool(MASK_SUFFIX.search(file.stem) or any(map(MASK_FOLDER.fullmatch, _folders(file, root))))


def find_pairs(root: Path, bad_files: BadFiles) -> dict[str, dict[Path, Mask]]:
    """Each part's images with their masks. A part's folder may lie above images/ and masks/, or inside them."""
    pairs: dict[str, dict[Path, Mask]] = {}
    for outer, folder in part_folders(root).items():
        parts = defaultdict(list)
        for file in files_under(folder, is_image):
            names = [name.lower() for name in _folders(file, root)]
            parts[next((PART_OF[name] for name in names if name in PART_OF), outer)].append(file)
        pairs |= {part: _pair(files, folder, bad_files) for part, files in (parts or {outer: []}).items()}
    if "train" not in pairs:
        raise DataError(f"{root} has a {' and a '.join(pairs)} part but no train part. Add one.")
    return pairs


def _pair(files: list[Path], root: Path, bad_files: BadFiles) -> dict[Path, Mask]:
    masks, others = ([file for file in files if is_mask(file, root) == wanted] for wanted in (True, False))
    images = [file for file in others if any(map(IMAGE_FOLDER.fullmatch, _folders(file, root)))] or others
    if not images or not masks:
        raise DataError(
            f"Found {len(images)} images and {len(masks)} masks in {root}. "
            "Expected images/NAME.png, with masks/NAME.png or masks/NAME_mask.png."
        )
    stems_suffice = len({stem_of(file) for file in images}) == len(images)

    def name(file: Path) -> tuple[str, ...]:
        own = (
            each for each in _folders(file, root) if not (IMAGE_FOLDER.fullmatch(each) or MASK_FOLDER.fullmatch(each))
        )
        return *(() if stems_suffice else own), nfc(MASK_SUFFIX.sub("", stem_of(file)))

    named: dict[tuple[str, ...], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, group in enumerate((images, masks)):
        for file in group:
            named[name(file)][side].append(file)

    pairs = {}
    for own_images, own_masks in named.values():
        if len(own_images) > 1 or len(own_masks) > len({_half(file, root) for file in own_masks}):
            first, twin = (own_images if len(own_images) > 1 else own_masks)[:2]
            bad_files.add(twin, f"it has the same name as {first}")
        elif not own_images or not own_masks:
            bad_files.add((own_images or own_masks)[0], "it has no mask" if own_images else "it has no image")
        elif len(own_masks) == 1 and _half(own_masks[0], root):
            bad_files.add(own_images[0], f"it has only a {_half(own_masks[0], root)} mask")
        else:
            pairs[own_images[0]] = Mask(tuple(own_masks))
    return pairs


def _half(file: Path, root: Path) -> str:
    sides = (HALVES.match(name) for name in _folders(file, root) if MASK_FOLDER.fullmatch(name))
    return next((side[0].lower() for side in sides if side), "")


def _folders(file: Path, root: Path) -> tuple[str, ...]:
    return file.parts[len(root.parts) : -1]
