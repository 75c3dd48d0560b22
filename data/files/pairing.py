"""Pairing images with their masks by name."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import product
from pathlib import Path

from ..folders import normalize_name
from ..formats.images import SUFFIXES, ChannelFiles, ImageSource, stem_of
from ..formats.masks import Mask
from .bad_files import BadFiles

Listing = Mapping[Path, tuple[str, ...]]  # Each file, with the names of the folders between the data's root and it.

IMAGE_FOLDER = re.compile(r"images?|imgs?", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"(manual|left|right|lung)?[ _-]?(masks?|labels?)|annotations?|segmentations?|gt", re.IGNORECASE
)
MASK_SUFFIX = re.compile(r"[_-](mask|label|seg|gt)$", re.IGNORECASE)
# These are also KiTS's segmentation.nii.gz and 3D Slicer's NAME.seg.nrrd.
VOLUME_MASK_SUFFIX = re.compile(r"(^|[._-])(mask|labels?|d?seg|segmentation|gt)$", re.IGNORECASE)
NUMBER_SUFFIX = re.compile(r"[ _-]?\d+$")
HALVES = re.compile("left|right", re.IGNORECASE)
CHANNEL_SUFFIX = re.compile(r"_\d{4}$")  # nnU-Net numbers an image's files, as in case_0000.png and case_0001.png.


def is_mask(file: Path, folders: Collection[str]) -> bool:
    """Return whether a file's name, or the name of one of its `folders`, marks it as a mask."""
    return bool(_mask_suffix(file).search(stem_of(file))) or any(MASK_FOLDER.fullmatch(name) for name in folders)


def _mask_suffix(file: Path) -> re.Pattern[str]:
    return MASK_SUFFIX if file.suffix.lower() in SUFFIXES else VOLUME_MASK_SUFFIX


def further_masks(files: Collection[Path]) -> dict[Path, Path]:
    """Map each file such as NAME_mask_1.png to the NAME_mask.png beside it. BUSI has one for each further lesion."""
    first_masks = {(file.parent, file.stem): file for file in files if MASK_SUFFIX.search(file.stem)}
    keys = {file: (file.parent, NUMBER_SUFFIX.sub("", file.stem)) for file in files if NUMBER_SUFFIX.search(file.stem)}
    return {file: first_masks[key] for file, key in keys.items() if key in first_masks}


def join_channels(files: Collection[Path]) -> dict[Path, ImageSource]:
    """Group nnU-Net's files by the image whose channels they are. Each image is listed under its first file."""
    groups = defaultdict(list)
    for file in sorted(files):
        groups[file.parent, CHANNEL_SUFFIX.sub("", stem_of(file))].append(file)
    return {group[0]: ChannelFiles(tuple(group)) if len(group) > 1 else group[0] for group in groups.values()}


def pair_by_name(
    images: Listing, masks: Listing, bad_files: BadFiles, *, no_mask: str | None = "it has no mask"
) -> dict[Path, Mask]:
    """Return each image's mask. Files without exactly one partner go to `bad_files`.

    `no_mask` is what to say of an image without a mask. With None, such an image is simply left out.
    """
    first_mask_of = further_masks(masks)
    further_masks_of = defaultdict(list)
    for file, first_mask in first_mask_of.items():
        further_masks_of[first_mask].append(file)
    masks = {file: folders for file, folders in masks.items() if file not in first_mask_of}
    endings = _find_endings(images, masks)
    image_ending, mask_ending = endings or ("", "")
    # If each case has a folder of its own, all masks may have one name, such as mask.nii.gz.
    mask_names = {plain_name(file) for file in masks}
    only_folders_count = not endings and len(mask_names) == 1 and (len(masks) > 1 or mask_names == {""})
    stems_are_unique = len({stem_of(file) for file in images}) == len(images)

    def group_by_key(files: Listing, ending: str, partners: Listing) -> dict[tuple[str, ...], list[Path]]:
        """The key is what an image and its mask have in common: the name and, if that is ambiguous, the folders."""
        own_folders = _folders_of_all(files) - {name for folders in partners.values() for name in folders}
        groups = defaultdict(list)
        for file, folders in files.items():
            shared_folders = [name for name in without_kinds(folders) if name not in own_folders]
            name = plain_name(file).removesuffix(ending)
            if only_folders_count:
                groups[tuple(shared_folders)].append(file)
            else:
                groups[(name,) if stems_are_unique else (*shared_folders, name)].append(file)
        return groups

    images_by_key = group_by_key(images, image_ending, masks)
    masks_by_key = group_by_key(masks, mask_ending, images)
    pairs = {}
    for key in images_by_key | masks_by_key:
        matching_images = images_by_key[key]
        matching_masks = masks_by_key[key]
        halves = [_which_half(masks[file]) for file in matching_masks]
        if len(matching_images) > 1:
            shared = "a folder and a mask in common with" if only_folders_count else "the same name as"
            bad_files.add(matching_images[1], f"it has {shared} {matching_images[0]}")
        elif len(set(halves)) < len(matching_masks):
            bad_files.add(matching_masks[1], f"it has the same name as {matching_masks[0]}")
        elif not matching_masks:
            if no_mask:
                bad_files.add(matching_images[0], no_mask)
        elif not matching_images:
            bad_files.add(matching_masks[0], "it has no image")
        elif len(halves) == 1 and halves[0]:
            bad_files.add(matching_images[0], f"it has only a {halves[0]} mask")
        else:
            further = [file for first_mask in matching_masks for file in further_masks_of[first_mask]]
            pairs[matching_images[0]] = Mask((*matching_masks, *further))
    return pairs


def plain_name(file: Path) -> str:
    """Return a file's name without its suffix, and without an ending such as _mask."""
    return normalize_name(_mask_suffix(file).sub("", stem_of(file)))


def _find_endings(images: Listing, masks: Listing) -> tuple[str, str] | None:
    """Return what to cut from all images' names and from all masks' names, so that they match.

    DRIVE pairs 21_training with 21_manual1, which gives "_training" and "_manual1". As little as possible is cut.
    """
    image_names = {plain_name(file) for file in images}
    mask_names = {plain_name(file) for file in masks}
    for image_ending, mask_ending in product(_common_endings(image_names), _common_endings(mask_names)):
        cut_names = {name.removesuffix(image_ending) for name in image_names}
        if any(name.removesuffix(mask_ending) in cut_names for name in mask_names):
            return image_ending, mask_ending
    return None


def _common_endings(names: Collection[str]) -> list[str]:
    """Return the whole words in which all `names` end, the shortest first, starting with none."""
    first = min(names, default="")
    starts = [separator.start() for separator in re.finditer(r"[ ._-]", first)]
    endings = [first[start:] for start in reversed(starts)]
    return ["", *(ending for ending in endings if all(name.endswith(ending) for name in names))]


def _folders_of_all(files: Listing) -> set[str]:
    """Return the names of the folders that all `files` lie in, such as leftImg8bit or gtFine."""
    folder_sets = [set(folders) for folders in files.values()]
    return set.intersection(*folder_sets) if folder_sets else set()


def without_kinds(folders: Collection[str]) -> list[str]:
    """Leave out the folders that only say whether a file is an image or a mask."""
    return [name for name in folders if not (IMAGE_FOLDER.fullmatch(name) or MASK_FOLDER.fullmatch(name))]


def _which_half(folders: Collection[str]) -> str:
    """Return "left" or "right" for a mask in a folder such as leftMask/, and "" for a whole mask."""
    for name in folders:
        half = HALVES.match(name)
        if half and MASK_FOLDER.fullmatch(name):
            return half[0].lower()
    return ""
