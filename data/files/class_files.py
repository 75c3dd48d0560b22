"""Finding a classifier's files and their classes: in `[SPLIT/]CLASS/FILE`, or in a table beside the files."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import DataError, remark_on
from ..folders import NoSamples, files_under, normalize_name, split_folders, subfolders
from .bad_files import BadFiles
from .file_tables import plain_stem
from .label_tables import find_tables, read_labels

# Folders such as train_images and images_part_2 hold files, and are no classes.
STORAGE_WORD = re.compile(
    r"(?<![a-z])(images?|imgs?|pictures|photos|data|files|recordings|unknown|unlabell?ed|part|batch"
    r"|train(ing)?|val(id|idation)?|test(ing)?)(?![a-z])"
)
MASK_ENDING = re.compile(
    r"[ _-](masks?|label|seg|segmentation|gt|anno|annotation|superpixels)([ _-]?\d+)?$", re.IGNORECASE
)
MASK_FOLDER = re.compile(r"(\w+[ _-])?(masks?|labels?|annotations?|segmentations?|gt|ground[ _-]?truth)", re.IGNORECASE)
IMAGE_FOLDER = re.compile(r"images?|imgs?", re.IGNORECASE)


@dataclass
class ClassFiles:
    """The class of each split's files. The other fields add to those of `Parts` with the same names."""

    by_split: dict[str, dict[Path, str]] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    corrections: list[str] = field(default_factory=list)


def find_class_files(
    root: Path,
    wanted: Callable[[Path], bool],
    suffixes: Collection[str],
    known_classes: Sequence[str] | None,
    bad_files: BadFiles,
    *,
    table: str | Path | None = None,
    label: str | None = None,
) -> ClassFiles:
    """The column `label` of `table` has the classes. Without one, a table counts where the folders are no classes.

    `root` may also be the folder of a single one of the `known_classes`.
    """
    found = ClassFiles()
    folders = split_folders(root)
    files_by_split = {split: _without_masks(files_under(folder, wanted), found) for split, folder in folders.items()}
    root_name = normalize_name(root.name)
    if known_classes and root_name in known_classes and not subfolders(root) and files_by_split["train"]:
        found.by_split["train"] = dict.fromkeys(files_by_split["train"], root_name)
        return found

    in_folders = {split: _classes_by_folder(files_by_split[split], folder) for split, folder in folders.items()}
    classes = {*(known_classes or ())}
    if not _are_storage(set(in_folders["train"].values())):
        classes |= set(in_folders["train"].values())
    unsorted = [split for split in folders if label or not classes & set(in_folders[split].values())]
    if len(classes) == 1:  # One folder is no choice of classes, whatever it is called.
        unsorted = list(folders)

    found.by_split = {split: in_folders[split] for split in folders if split not in unsorted}
    files = [file for split in unsorted for file in files_by_split[split]]
    if files:
        tables = [Path(table).expanduser()] if table else find_tables([root, *(folders[split] for split in unsorted)])
        _add_from_tables(found, tables, files, root, label, bad_files)
        if any(in_folders[split] for split in unsorted) and any(split in found.by_split for split in unsorted):
            found.corrections.append("The classes now come from the table beside the files, and not from a folder.")
    if label and not found.by_split:
        raise DataError(f"--label {label} needs a table that lists the files in {root}. Name one with --table.")
    if known_classes and len(found.by_split) == 1:  # A held-out split's folder is scored on its own.
        found.by_split = {"train": found.by_split.popitem()[1]}

    listed = {file for class_of_file in found.by_split.values() for file in class_of_file}
    for split in unsorted:
        has_classes = in_folders[split] and (split == "train" or not _are_storage(set(in_folders[split].values())))
        if has_classes and not label and listed.isdisjoint(files_by_split[split]):
            found.by_split[split] = in_folders[split]
            listed |= in_folders[split].keys()
    if not found.by_split.get("train"):
        raise NoSamples(
            f"Found no samples in {folders['train']}. Expected a folder for each class, holding files that end in "
            f"{', '.join(sorted(suffixes))}, or such files and a .csv that lists each with its class."
        )
    unlisted = [str(file) for files in files_by_split.values() for file in files if file not in listed]
    unlisted = [file for file in unlisted if file not in bad_files.causes]
    found.remarks += remark_on(unlisted, "file(s) have no class, and are neither trained on nor scored")
    if not known_classes:
        _require_training_samples(found, bad_files)
    return found


def _classes_by_folder(files: Iterable[Path], folder: Path) -> dict[Path, str]:
    depth = len(folder.parts)
    return {file: normalize_name(file.parts[depth]) for file in files if len(file.parts) > depth + 1}


def _are_storage(names: Collection[str]) -> bool:
    """Return whether the folders' names differ only in words such as train or images, and in numbers."""
    lowercase = [name.lower() for name in names]
    rests = {re.sub(r"[\W\d_]", "", STORAGE_WORD.sub("", name)) for name in lowercase}
    return len(rests) <= 1 and all(STORAGE_WORD.search(name) for name in lowercase)


def _add_from_tables(
    found: ClassFiles, tables: list[Path], files: list[Path], root: Path, label: str | None, bad_files: BadFiles
) -> None:
    labels, remarks = read_labels(tables, files, root, label, bad_files)
    found.remarks += remarks
    for file in files:
        if file in labels:
            found.by_split.setdefault(labels[file].split or "train", {})[file] = labels[file].name


def _require_training_samples(found: ClassFiles, bad_files: BadFiles) -> None:
    trained = set(found.by_split["train"].values())
    for class_of_file in found.by_split.values():
        for file, name in class_of_file.items():
            if name not in trained:
                bad_files.add(file, f"its class {name!r} has no training samples")


def _without_masks(files: Iterable[Path], found: ClassFiles) -> list[Path]:
    files = list(files)
    masks = find_masks(files)
    if masks:
        found.remarks += remark_on(sorted(map(str, masks)), "file(s) are the masks of images, and were passed over")
        found.corrections[:] = ["The masks that lie beside the images are no longer taken for samples."]
    return [file for file in files if file not in masks]


def find_masks(files: Sequence[Path]) -> set[Path]:
    """Return the files that are masks of others: NAME_mask beside NAME, and masks/NAME beside images/NAME.

    A name alone does not tell, since a photo of a face may be called with_mask_12.jpg.
    """
    suspects = [file for file in files if MASK_ENDING.search(file.stem) or MASK_FOLDER.fullmatch(file.parent.name)]
    if not suspects:
        return set()
    beside = {(file.parent, plain_stem(file)) for file in files}
    in_image_folders = {(folder.parent, stem) for folder, stem in beside if IMAGE_FOLDER.fullmatch(folder.name)}
    masks = set()
    for file in suspects:
        stem = MASK_ENDING.sub("", plain_stem(file))
        is_beside = stem != plain_stem(file) and (file.parent, stem) in beside
        if is_beside or (MASK_FOLDER.fullmatch(file.parent.name) and (file.parent.parent, stem) in in_image_folders):
            masks.add(file)
    return masks
