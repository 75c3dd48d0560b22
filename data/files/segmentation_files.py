"""From a folder to the images and masks of each split. Whatever is not used is reported."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import DataError
from ..folders import SPLIT_OF_NAME, entries, files_under, normalize_name, split_folders
from ..formats import scans
from ..formats.class_tables import SEGNET_TABLE, VOC_TABLE, ClassTable, find_class_table, read_lines, read_nnunet_table
from ..formats.images import ImageSource, stem_of
from ..formats.masks import MaskSource
from .bad_files import BadFiles
from .layouts import (
    NNUNET,
    VOC,
    Layout,
    Lister,
    Roles,
    assign_roles,
    count_by_folder,
    list_images,
    named_as_masks,
    split_of,
    without,
)
from .pairing import Listing, further_masks, join_channels, pair_by_name
from .polygon_files import find_polygons, holds_polygons

Pairs = dict[ImageSource, tuple[MaskSource, ...]]  # Each image, with a mask from each rater.


@dataclass
class SegmentationFiles:
    """The pairs of each split, what the dataset says of its classes, and what the user should be told."""

    pairs: dict[str, Pairs]
    table: ClassTable
    source: str  # Where the masks were found.
    layout: Layout | None = field(default=None, kw_only=True)
    remarks: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)  # See `Parts`.


def find_pairs(
    root: Path, images: str | None, masks: Sequence[str], bad_files: BadFiles, list_files: Lister = list_images
) -> SegmentationFiles:
    """`images` and `masks` are the values of --images and --masks."""
    files = list_files(root)
    are_volumes = list_files is not list_images
    names_polygons = any(holds_polygons(Path(pattern)) for pattern in masks)
    roles = assign_roles(root, files, images, [] if names_polygons else masks or None, list_files)
    has_flags = bool(images or masks)
    if not has_flags:
        split_folders(root)  # This refuses two folders for one split, and splits without a training split.

    loosely = has_flags or roles.layout is not None or not roles.raters
    if roles.raters:
        found, used = _pair_mask_files(root, roles, bad_files, loosely=loosely)
    elif are_volumes:
        raise _nothing_to_pair(root, roles, are_volumes=True)
    else:
        candidates = roles.images if images else without(files, named_as_masks(files))
        found, used = _pair_polygons(root, candidates, roles.images, masks, bad_files)
    if not found.pairs:
        raise _nothing_to_pair(root, roles, are_volumes=are_volumes)
    if has_flags and len(found.pairs) == 1:  # The flags may name a single split, such as test/images.
        found.pairs = {"train": found.pairs.popitem()[1]}
    if "train" not in found.pairs:
        raise DataError(
            f"{root} has a {' and a '.join(found.pairs)} split but no train split with masks. Add one, or name the "
            f"folders with --images and --masks. It has images in {count_by_folder(files, root)}."
        )

    unused = without(files, used)
    for split in ("val", "test"):
        unscored = {file: folders for file, folders in unused.items() if file in roles.images}
        unscored = {file: folders for file, folders in unscored.items() if split_of(folders, loosely=loosely) == split}
        if unscored and split not in found.pairs:
            found.remarks.append(f"The images in {count_by_folder(unscored, root)} have no masks, so are not scored.")
            unused = without(unused, unscored)
    if unused:
        found.remarks.append(
            f"Passed over the images in {count_by_folder(unused, root)}. The masks are {found.source}. "
            "--images and --masks choose other folders."
        )
    return found


def _nothing_to_pair(root: Path, roles: Roles, *, are_volumes: bool) -> DataError:
    found = f"Found {len(roles.images)} images and {sum(map(len, roles.raters))} masks in {root}."
    if not are_volumes and not roles.images and any(files_under(root, scans.is_volume)):
        return DataError(f"{found} It holds 3D volumes, but --size has two sides, as that of a 2D network has.")
    where = f" It has images in {count_by_folder(roles.images, root)}." if roles.images else ""
    suffix = ".nii.gz" if are_volumes else ".png"
    return DataError(
        f"{found} Expected images/NAME{suffix}, with masks/NAME{suffix} or masks/NAME_mask{suffix}.{where} "
        "Name other folders with --images and --masks."
    )


def _pair_mask_files(
    root: Path, roles: Roles, bad_files: BadFiles, *, loosely: bool
) -> tuple[SegmentationFiles, Listing]:
    """Also return the files that were used. Splits are named `loosely` in the sense of `split_of`."""
    # In AMOS, amos_0001 is a case with a mask of that name, and not a channel.
    has_channel_files = roles.layout == NNUNET and set(map(stem_of, roles.images)).isdisjoint(
        map(stem_of, roles.raters[0])
    )
    image_of = join_channels(roles.images) if has_channel_files else {file: file for file in roles.images}
    images_by_split = _group_by_split(roles.images, loosely=loosely)
    masks_by_split = [_group_by_split(masks, loosely=loosely) for masks in roles.raters]

    pairs = {}
    used: dict[Path, tuple[str, ...]] = {}
    for split, images in images_by_split.items():
        raters = [masks.get(split, {}) for masks in masks_by_split]
        if any(raters):
            first_files = {file: folders for file, folders in images.items() if file in image_of}
            masks_of = _pair_raters(first_files, raters, bad_files, needs_all_masks=roles.layout != VOC)
            pairs[split] = {image_of[file]: masks for file, masks in masks_of.items()}
            used |= dict.fromkeys(masks_of if roles.layout == VOC else images, ())
            used |= {file: () for masks in raters for file in masks}

    mask_files = [file for masks in roles.raters for file in masks if file in used]
    source = f"those in {count_by_folder(mask_files, root)}"
    if roles.layout:
        source += f", in the layout of {roles.layout.name}"
    above_masks = [folder for file in mask_files[:1] for folder in file.parents if folder.is_relative_to(root)]
    table = find_class_table(above_masks)
    if not table.names and any(file.parent.name == "trainannot" for file in mask_files):
        table = SEGNET_TABLE
    if roles.layout == NNUNET:
        table = read_nnunet_table(_dataset_folder(root, roles))
    if roles.layout == VOC and pairs.keys() == {"train"}:
        table = VOC_TABLE
        pairs, unlisted = _split_by_voc_lists(pairs["train"], _dataset_folder(root, roles))
        used = {file: () for file in used if file not in unlisted}
    found = SegmentationFiles(pairs, table, source, layout=roles.layout)
    first_masks = set(further_masks(mask_files).values())
    if first_masks:
        found.source += f", with the union of several for {len(first_masks)} image(s)"
        found.corrections.append("Files such as NAME_mask_1.png are now joined with NAME_mask.png.")
    return found, used


def _group_by_split(files: Listing, *, loosely: bool) -> dict[str, Listing]:
    """Return each split's files. Files that lie in no split's folder are for training, unless that has a folder."""
    splits: dict[str | None, dict[Path, tuple[str, ...]]] = defaultdict(dict)
    has_outer_splits = any(split_of(folders[:1], loosely=loosely) == "train" for folders in files.values())
    for file, folders in files.items():
        split = split_of(folders, loosely=loosely) or (None if has_outer_splits else "train")
        splits[split][file] = tuple(name for name in folders if not split_of([name], loosely=loosely))
    return {split: listing for split, listing in splits.items() if split}


def _pair_raters(
    images: Listing, raters: Sequence[Listing], bad_files: BadFiles, *, needs_all_masks: bool
) -> dict[Path, tuple[MaskSource, ...]]:
    """Return the masks of those images that have one from every rater."""
    pairs_by_rater = []
    for number, masks in enumerate(raters, start=1):
        no_mask = "it has no mask" if len(raters) == 1 else f"it has no mask from rater {number}"
        pairs_by_rater.append(pair_by_name(images, masks, bad_files, no_mask=no_mask if needs_all_masks else None))
    complete = [file for file in pairs_by_rater[0] if all(file in pairs for pairs in pairs_by_rater)]
    return {file: tuple(pairs[file] for pairs in pairs_by_rater) for file in complete}


def _dataset_folder(root: Path, roles: Roles) -> Path:
    """Return the folder that holds a layout's own folders, such as VOCdevkit/VOC2012."""
    folders = {file.parent.parent for file in roles.images}
    if len(folders) > 1:
        names = ", ".join(sorted(map(str, folders)))
        raise DataError(f"{root} holds several datasets: {names}. Name one of them with --data.")
    return folders.pop()


def _split_by_voc_lists(pairs: Pairs, folder: Path) -> tuple[dict[str, Pairs], set[Path]]:
    """VOC names each split's images in a text file. Also return the images that none of those files names."""
    lists_folder = folder / "ImageSets" / "Segmentation"
    files = {file.stem.lower(): file for file in entries(lists_folder)} if lists_folder.is_dir() else {}
    lists = {SPLIT_OF_NAME[name]: file for name, file in files.items() if name in SPLIT_OF_NAME}
    if "trainval" in files:
        lists.setdefault("train", files["trainval"])
    if "train" not in lists:
        return {"train": pairs}, set()

    unlisted = {normalize_name(stem_of(image)): image for image in pairs if isinstance(image, Path)}
    splits: dict[str, Pairs] = {}
    for split in ("test", "val", "train"):  # An image that two lists name must not be trained on.
        lines = read_lines(lists[split]) if split in lists else []
        names = [normalize_name(stem_of(Path(line))) for line in lines]
        images = [unlisted.pop(name) for name in names if name in unlisted]
        if images:
            splits[split] = {image: pairs[image] for image in sorted(images)}
        elif split == "train" or (lines and split == "val"):  # VOC's test images come without masks.
            raise DataError(
                f"{lists[split]} names no image of its own that has a mask. It needs one name on each line."
            )
    return splits, set(unlisted.values())


def _pair_polygons(
    root: Path, images: Listing, usual_images: Listing, patterns: Sequence[str], bad_files: BadFiles
) -> tuple[SegmentationFiles, Listing]:
    polygons = find_polygons(root, images, usual_images, patterns, bad_files)
    pairs: dict[str, Pairs] = defaultdict(dict)
    for image, (split, mask) in sorted(polygons.masks.items()):
        pairs[split][image] = (mask,)
    found = SegmentationFiles(dict(pairs), polygons.table, polygons.source, polygons.remarks, polygons.corrections)
    return found, dict.fromkeys(polygons.masks, ())
