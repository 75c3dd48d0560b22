"""Telling masks from images, and pairing them by name."""

import re
from collections import defaultdict
from pathlib import Path

from ..errors import DataError
from ..formats.images import is_image, stem_of
from ..formats.masks import Mask
from .bad_files import BadFiles
from .folders import files_under, normalize_name, split_folders, split_named_in

IMAGE_FOLDER = re.compile(r"images?|imgs?", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"(manual|left|right|lung)?[ _-]?(masks?|labels?)|annotations?|segmentations?|gt", re.IGNORECASE
)
MASK_SUFFIX = re.compile(r"[_-](mask|label|seg|gt)$", re.IGNORECASE)
HALVES = re.compile("left|right", re.IGNORECASE)


def is_mask(file: Path, root: Path) -> bool:
    """Return whether a file's name, or one of its folders below `root`, marks it as a mask."""
    if MASK_SUFFIX.search(file.stem):
        return True
    return any(MASK_FOLDER.fullmatch(name) for name in _folder_names(file, root))


def find_pairs(root: Path, bad_files: BadFiles) -> dict[str, dict[Path, Mask]]:
    """Return each split's images with their masks. A split's folder may be above or inside images/ and masks/."""
    pairs: dict[str, dict[Path, Mask]] = {}
    for outer_split, folder in split_folders(root).items():
        files_by_split: dict[str, list[Path]] = defaultdict(list)
        for file in files_under(folder, is_image):
            split = split_named_in(_folder_names(file, root), default=outer_split)
            files_by_split[split].append(file)
        if not files_by_split:
            files_by_split[outer_split] = []  # `_pair_files` then reports that the folder has no images.
        for split, files in files_by_split.items():
            pairs[split] = _pair_files(files, folder, bad_files)
    if "train" not in pairs:
        raise DataError(f"{root} has a {' and a '.join(pairs)} split but no train split. Add one.")
    return pairs


def _pair_files(files: list[Path], root: Path, bad_files: BadFiles) -> dict[Path, Mask]:
    """Return the mask of each image among `files`. Files without exactly one partner go to `bad_files`."""
    images, masks = _separate_images_and_masks(files, root)
    stems_are_unique = len({stem_of(file) for file in images}) == len(images)

    def pairing_key(file: Path) -> tuple[str, ...]:
        """Return what an image and its mask have in common: the stem and, if that is ambiguous, the folders."""
        stem = normalize_name(MASK_SUFFIX.sub("", stem_of(file)))
        if stems_are_unique:
            return (stem,)
        folders = [name for name in _folder_names(file, root) if not _is_image_or_mask_folder(name)]
        return *folders, stem

    images_by_key = defaultdict(list)
    for file in images:
        images_by_key[pairing_key(file)].append(file)
    masks_by_key = defaultdict(list)
    for file in masks:
        masks_by_key[pairing_key(file)].append(file)

    pairs = {}
    for key in images_by_key | masks_by_key:
        matching_images = images_by_key[key]
        matching_masks = masks_by_key[key]
        halves = [_which_half(file, root) for file in matching_masks]
        if len(matching_images) > 1:
            bad_files.add(matching_images[1], f"it has the same name as {matching_images[0]}")
        elif len(set(halves)) < len(matching_masks):
            bad_files.add(matching_masks[1], f"it has the same name as {matching_masks[0]}")
        elif not matching_masks:
            bad_files.add(matching_images[0], "it has no mask")
        elif not matching_images:
            bad_files.add(matching_masks[0], "it has no image")
        elif len(halves) == 1 and halves[0]:
            bad_files.add(matching_images[0], f"it has only a {halves[0]} mask")
        else:
            pairs[matching_images[0]] = Mask(tuple(matching_masks))
    return pairs


def _separate_images_and_masks(files: list[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """Return the images and the masks. If there is a folder such as images/, only its files count as images."""
    masks = [file for file in files if is_mask(file, root)]
    others = [file for file in files if not is_mask(file, root)]
    in_image_folders = [file for file in others if _is_in_image_folder(file, root)]
    images = in_image_folders or others
    if not images or not masks:
        raise DataError(
            f"Found {len(images)} images and {len(masks)} masks in {root}. "
            "Expected images/NAME.png, with masks/NAME.png or masks/NAME_mask.png."
        )
    return images, masks


def _which_half(file: Path, root: Path) -> str:
    """Return "left" or "right" for a mask in a folder such as leftMask/, and "" for a whole mask."""
    for name in _folder_names(file, root):
        half = HALVES.match(name)
        if half and MASK_FOLDER.fullmatch(name):
            return half[0].lower()
    return ""


def _is_in_image_folder(file: Path, root: Path) -> bool:
    return any(IMAGE_FOLDER.fullmatch(name) for name in _folder_names(file, root))


def _is_image_or_mask_folder(name: str) -> bool:
    return bool(IMAGE_FOLDER.fullmatch(name) or MASK_FOLDER.fullmatch(name))


def _folder_names(file: Path, root: Path) -> tuple[str, ...]:
    """Return the names of the folders between `root` and `file`."""
    return file.parts[len(root.parts) : -1]
