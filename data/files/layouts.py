"""Which files of a segmentation dataset are its images, and which are its masks.

`--images` and `--masks` decide that if they are given. Otherwise it is the layout of a well-known dataset, or the usual
names such as images/ and masks/.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..errors import DataError, format_counts
from ..folders import files_under, split_named_in
from ..formats.images import is_image
from .pairing import HALVES, IMAGE_FOLDER, MASK_FOLDER, Listing, further_masks, is_mask, plain_name

RATER_FOLDER = re.compile(r"(masks?|labels?|annotations?|raters?|annotators?|experts?)[ _-]?(\d+)", re.IGNORECASE)
# The words in names such as x_train, trainImages and trainannot.
WORD = re.compile(r"[A-Z]?[a-z]+?(?=annot\b)|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
COCO_EXTRAS = "(panoptic|stuff)_.*"  # These masks lie in annotations/, beside the polygons of COCO's objects.
NNUNET_SPLITS = {"imagestr": "train", "labelstr": "train", "imagests": "test", "labelsts": "test"}

Lister = Callable[[Path], Listing]  # It returns the images in a folder, or else the volumes.


class Layout(NamedTuple):
    """A dataset as its makers ship it. `images` and `masks` are regular expressions for the names of its folders."""

    name: str
    images: str
    masks: str


NNUNET = Layout("nnU-Net", images="imagesT[rs]", masks="labelsT[rs]")
VOC = Layout("Pascal VOC", images="JPEGImages", masks="SegmentationClass")
DRIVE = Layout("DRIVE", images="images", masks="1st_manual")  # Its mask/ holds the camera's field of view.
LAYOUTS = (
    NNUNET,
    VOC,
    DRIVE,
    Layout("CamVid", images="701_StillsRaw_full", masks="LabeledApproved_full"),
    Layout("CamVid", images="train|val|test", masks="(train|val|test)(_labels|annot)"),
)


class Roles(NamedTuple):
    images: Listing
    raters: list[Listing]  # Each rater's masks. Most datasets have one rater, and those with polygons have none.
    layout: Layout | None = None


def list_images(root: Path) -> Listing:
    return {file: file.parts[len(root.parts) : -1] for file in files_under(root, is_image)}


def assign_roles(
    root: Path, files: Listing, images: str | None, masks: Sequence[str] | None, list_files: Lister = list_images
) -> Roles:
    """`images` and each of `masks` is a folder's name, a path or a pattern. With None, the usual names are used."""
    layout = _recognize_layout(files)
    named_images = _select(root, files, images, "--images", list_files) if images else {}
    if masks is not None:
        raters = [_select(root, files, pattern, "--masks", list_files) for pattern in masks]
    elif layout:
        raters = [_in_folders(files, layout.masks)]
    else:
        raters = _usual_masks(without(files, named_images), root)

    if images:
        return Roles(without(named_images, *raters), raters, layout)
    if layout:
        return Roles(without(_in_folders(files, layout.images), *raters), raters, layout)
    return Roles(_usual_images(without(files, *raters)), raters)


def find_input_images(root: Path, list_files: Lister = list_images) -> list[Path]:
    """Return the images in a folder that may also hold their masks, for `anyrank predict`."""
    files = list_files(root)
    layout = _recognize_layout(files)
    if layout:
        return list(without(_in_folders(files, layout.images), _in_folders(files, layout.masks)))
    return list(without(files, named_as_masks(files), *_numbered_raters(files)))


def split_of(folders: Iterable[str], *, loosely: bool = True) -> str | None:
    """Return the split that one of `folders` names. `loosely`, train2017, x_val and imagesTs count too."""
    if loosely:
        folders = [word for name in folders for word in WORD.findall(NNUNET_SPLITS.get(name.lower(), name))]
    return split_named_in(folders, default="") or None


def without(files: Listing, *others: Listing) -> Listing:
    return {file: folders for file, folders in files.items() if not any(file in other for other in others)}


def count_by_folder(files: Iterable[Path], root: Path) -> str:
    """Return a text such as "training/mask/ (20), test/mask/ (20)"."""
    folders = [file.parent.relative_to(root) if file.is_relative_to(root) else file.parent for file in files]
    return format_counts((f"{folder}/" for folder in folders), most=12)


def _recognize_layout(files: Listing) -> Layout | None:
    names = {name for folders in files.values() for name in folders}

    def has_folder(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name, re.IGNORECASE) for name in names)

    has_usual_folders = has_folder(IMAGE_FOLDER.pattern) and has_folder(MASK_FOLDER.pattern)
    for layout in [DRIVE] if has_usual_folders else LAYOUTS:
        if has_folder(layout.images) and has_folder(layout.masks):
            return layout
    return None


def _in_folders(files: Listing, pattern: str) -> Listing:
    """Return the files below a folder whose whole name matches a regular expression."""
    matches = re.compile(pattern, re.IGNORECASE).fullmatch
    return {file: folders for file, folders in files.items() if any(map(matches, folders))}


def named_as_masks(files: Listing) -> Listing:
    further = further_masks(files)
    return {file: folders for file, folders in files.items() if is_mask(file, folders) or file in further}


def _usual_images(files: Listing) -> Listing:
    """If a split has a folder such as images/, only the files in that folder are its images."""
    candidates = without(files, named_as_masks(files), *_numbered_raters(files))
    in_image_folders = _in_folders(candidates, IMAGE_FOLDER.pattern)
    splits_with_folder = {split_of(folders, loosely=False) for folders in in_image_folders.values()}
    return {
        file: folders
        for file, folders in candidates.items()
        if file in in_image_folders or split_of(folders, loosely=False) not in splits_with_folder
    }


def _usual_masks(files: Listing, root: Path) -> list[Listing]:
    raters = _numbered_raters(files)
    masks = without(named_as_masks(files), _in_folders(files, COCO_EXTRAS), *raters)
    if not masks:
        return raters
    _require_one_set_of_masks(masks, root)
    return [masks]


def _numbered_raters(files: Listing) -> list[Listing]:
    """Return the masks in masks-1/, masks-2/ and so on, in the order of those numbers."""
    raters: dict[int, dict[Path, tuple[str, ...]]] = defaultdict(dict)
    for file, folders in files.items():
        for match in filter(None, map(RATER_FOLDER.fullmatch, folders)):
            raters[int(match[2])][file] = tuple(name for name in folders if name != match[0])
    if len(raters) < 2:  # A lone folder such as masks_256/ is not a rater's.
        return []
    # Neither are folders such as label1/ and label2/ that hold the images.
    others = without(files, named_as_masks(files), *raters.values())
    if not others or any(_in_folders(rater, IMAGE_FOLDER.pattern) for rater in raters.values()):
        return []
    return [raters[number] for number in sorted(raters)]


def _require_one_set_of_masks(masks: Listing, root: Path) -> None:
    """Both masks/ and labels/ may hold a file for the same image. Only the user knows which of them is the target."""
    samples_in: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for file, folders in masks.items():
        mask_folders = [name for name in folders if MASK_FOLDER.fullmatch(name)]
        if mask_folders and not HALVES.match(mask_folders[-1]):
            other_folders = [name for name in folders if name not in mask_folders]
            samples_in[mask_folders[-1]].add((*other_folders, plain_name(file)))
    copies = Counter(sample for samples in samples_in.values() for sample in samples)
    if 2 * sum(count > 1 for count in copies.values()) > len(copies):
        choices = " or ".join(f"--masks {folder}" for folder in samples_in)
        raise DataError(
            f"{root} has {len(samples_in)} sets of masks. Choose one with {choices}. "
            f"If they are by different raters, pass --masks {' '.join(samples_in)}."
        )


def _select(root: Path, files: Listing, pattern: str, flag: str, list_files: Lister) -> Listing:
    """Return the files that match a flag's `pattern`, or that lie in a folder that does."""

    @cache
    def is_inside_match(folder: Path) -> bool:
        return folder.absolute().match(pattern) or (folder != root and is_inside_match(folder.parent))

    selected: Listing = {}
    if Path(pattern).parts:  # "." has no parts, and `match` refuses it.
        selected = {file: names for file, names in files.items() if is_inside_match(file.parent) or file.match(pattern)}
    for folder in (root / pattern, Path(pattern).expanduser()):
        if not selected and folder.is_dir():
            selected = list_files(folder)
    if not selected:
        hint = " For polygons, give a pattern such as '*.json' or '*.txt'." if flag == "--masks" else ""
        raise DataError(f"{flag} {pattern} matches no images. {root} has some in {count_by_folder(files, root)}.{hint}")
    return selected
