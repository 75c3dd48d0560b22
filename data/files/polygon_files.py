"""Finding the files that outline objects, and the images that they belong to."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ..errors import DataError, reason_for
from ..folders import files_under, normalize_name
from ..formats.class_tables import ClassTable
from ..formats.images import stem_of
from ..formats.json_polygons import CocoOutlines, read_json_outlines
from ..formats.polygons import IGNORED_LABEL, IGNORED_VALUE, Outlines
from ..formats.yolo_polygons import CLASSES_FILE, YoloOutlines, find_yolo_names, read_yolo_outlines
from .bad_files import BadFiles
from .layouts import split_of
from .pairing import Listing, without_kinds

Masks = dict[Path, tuple[str, Outlines]]  # Each image's split and mask.
Reader = Callable[[Path], tuple[list[Outlines], list[str]]]  # It returns each image's outlines, and all labels.

MENDED_SLIPS = "COCO's ids now match as text or as numbers, and points may be pairs, so those masks are not empty."


class Polygons(NamedTuple):
    masks: Masks
    table: ClassTable
    source: str
    remarks: list[str]
    corrections: list[str]


def holds_polygons(file: Path) -> bool:
    return _is_json(file) or _is_text(file)


def _is_json(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def _is_text(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def find_polygons(
    root: Path, images: Listing, usual_images: Listing, patterns: Sequence[str], bad_files: BadFiles
) -> Polygons:
    """Read the files that `patterns` name, or else the JSON files below `root`, or else YOLO's text files.

    A file may outline any of the `images`. Of several with one name, those in `usual_images` are preferred.
    """
    all_files = list(files_under(root, holds_polygons))
    json_files = list(filter(_is_json, all_files))
    finder = _ImageFinder(images, usual_images)
    chosen = _choose_files(root, all_files, patterns)
    masks, labels = _pair(root, list(filter(_is_json, chosen)), read_json_outlines, finder, bad_files)
    remarks = []
    if not masks:
        text_files = [file for file in chosen if _is_text(file) and finder.may_have_labels_in(file)]
        masks, labels = _pair(root, text_files, _yolo_reader(root), finder, bad_files)
    if not masks:
        bad_files.settle(0)

    used = {outlines.file for _, outlines in masks.values()}
    unused = [file.name for file in json_files if file not in used and str(file) not in bad_files.causes]
    if unused:
        shown = ", ".join(unused[:6]) + (f" and {len(unused) - 6} more" if unused[6:] else "")
        remarks.append(f"Passed over {shown}. --masks chooses other JSON files.")
    source = f"the polygons in {min(used).name}" if used else ""
    if len(used) > 1:
        source += f" and {len(used) - 1} more file(s)"
    if any(map(_is_text, used)):
        backgrounds = _images_without_objects(masks, images, bad_files)
        if backgrounds:
            remarks.append(f"{len(backgrounds)} image(s) have no text file, which in YOLO means that they are empty.")
        masks |= backgrounds

    drawn = {label for _, outlines in masks.values() for label, _ in outlines.shapes}
    value_of = _number_labels([label for label in labels if label in drawn])
    masks = {image: (split, replace(outlines, value_of=value_of)) for image, (split, outlines) in masks.items()}
    names = {value: label for label, value in value_of.items() if 0 < value < IGNORED_VALUE}
    table = ClassTable({0: "background"} | names, ignored=frozenset([IGNORED_VALUE]), numbers_are_arbitrary=True)
    has_slips = any(isinstance(outlines, CocoOutlines) and outlines.has_slips for _, outlines in masks.values())
    return Polygons(masks, table, source, remarks, [MENDED_SLIPS] if has_slips else [])


def _choose_files(root: Path, files: list[Path], patterns: Sequence[str]) -> list[Path]:
    if not patterns:  # Beside its instances, COCO ships captions and keypoints of the same images.
        return [file for file in files if file.name.startswith("instances") and _is_json(file)] or files
    chosen = []
    for pattern in patterns:
        matches = [file for file in files if file.absolute().match(pattern)]
        if not matches and Path(pattern).expanduser().is_file():
            matches = [Path(pattern).expanduser()]
        if not matches:
            raise DataError(f"--masks {pattern} matches no file in {root}.")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _pair(
    root: Path, files: Sequence[Path], read: Reader, finder: "_ImageFinder", bad_files: BadFiles
) -> tuple[Masks, list[str]]:
    """Return the mask of each image that the `files` outline, and all their labels."""
    masks: Masks = {}
    labels: dict[str, None] = {}  # This is a set that keeps its order.
    for file in files:
        try:
            all_outlines, file_labels = read(file)
        except DataError:
            raise
        except (OSError, ValueError) as error:
            bad_files.add(file, reason_for(error))
            continue
        words = list(file.parts[len(root.parts) : -1])
        if all(isinstance(outlines, CocoOutlines) for outlines in all_outlines):
            words.insert(0, file.stem)  # COCO's files are named after their split, but the others after their image.
        file_split = split_of(words)
        stems = Counter(Path(outlines.image_path).stem for outlines in all_outlines)
        found = []
        for outlines in all_outlines:
            is_name_unique = stems[Path(outlines.image_path).stem] == 1
            found.append(finder.find(outlines, file_split, is_name_unique=is_name_unique))
        if not any(found) and _is_json(file):
            continue  # COCO ships the files of all splits together, and the images of each split apart.
        labels |= dict.fromkeys(file_labels)
        for outlines, image in zip(all_outlines, found, strict=True):
            if image is None:
                bad_files.add(outlines, "it has no image")
            elif image in masks:
                other = masks[image][1].file
                raise DataError(f"Both {other} and {file} outline {image}. Choose with --masks {other} or the other.")
            else:
                split = file_split or split_of(finder.images[image]) or "train"
                masks[image] = (split, replace(outlines, image=image))
    return masks, list(labels)


def _yolo_reader(root: Path) -> Reader:
    @cache
    def names_for(folder: Path) -> dict[int, str]:
        return find_yolo_names([folder, *(parent for parent in folder.parents if parent.is_relative_to(root))])

    def read(file: Path) -> tuple[list[Outlines], list[str]]:
        names = names_for(file.parent)
        return [read_yolo_outlines(file, names)], list(names.values())

    return read


def _images_without_objects(masks: Masks, images: Listing, bad_files: BadFiles) -> Masks:
    """In a folder whose other images have YOLO's labels, an image without a text file has no objects."""
    split_by_folder = {image.parent: split for image, (split, _) in masks.items()}
    stems_of_bad_files = {normalize_name(Path(name).stem) for name in bad_files.causes}
    return {
        image: (split_by_folder[image.parent], YoloOutlines(image, image.name, [], image=image))
        for image in images
        if image.parent in split_by_folder
        and image not in masks
        and normalize_name(stem_of(image)) not in stems_of_bad_files
    }


class _ImageFinder:
    def __init__(self, images: Listing, usual_images: Listing) -> None:
        self.images = images
        self.usual_images = usual_images
        self.by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in images:
            self.by_stem[normalize_name(stem_of(path))].append(path)

    def may_have_labels_in(self, file: Path) -> bool:
        """Whether a text file is named after an image or lies in a folder labels/, unlike a README."""
        is_in_labels = "labels" in (file.parent.name.lower(), file.parent.parent.name.lower())
        return file.name.lower() != CLASSES_FILE and (is_in_labels or bool(self.by_stem[normalize_name(file.stem)]))

    def find(self, outlines: Outlines, split: str | None, *, is_name_unique: bool) -> Path | None:
        """Among images of the same name, prefer the one at the given path, then one in the split of the outlines."""
        path = Path(PureWindowsPath(outlines.image_path).as_posix())  # This takes both kinds of slash.
        candidates = self.by_stem[normalize_name(stem_of(path))] or self.by_stem[normalize_name(outlines.file.stem)]
        # The path's folders may be those of another machine, so they count only where the name alone is in doubt.
        if not is_name_unique or (isinstance(outlines, CocoOutlines) and split_of(path.parts[:-1])):
            folder = path.parent.name
            candidates = [image for image in candidates if folder in ("", image.parent.name, *self.images[image])]
        preferences = (
            lambda image: image == outlines.file.parent / path,
            lambda image: image.parts[-len(path.parts) :] == path.parts,
            lambda image: split_of(self.images[image]) == split,
            lambda image: image in self.usual_images,
            lambda image: without_kinds(image.parent.parts) == without_kinds(outlines.file.parent.parts),
        )
        for is_preferred in preferences:
            candidates = [image for image in candidates if is_preferred(image)] or candidates
        if len(candidates) > 1:
            raise DataError(f"{outlines} could belong to {candidates[0]} or {candidates[1]}. Choose with --images.")
        return candidates[0] if candidates else None


def _number_labels(labels: list[str]) -> dict[str, int]:
    """Return the value that each label is drawn with. The background is 0."""
    backgrounds = [label for label in labels if label.lower().strip("_") == "background"]
    objects = [label for label in labels if label not in (*backgrounds, IGNORED_LABEL)]
    if len(objects) >= IGNORED_VALUE:
        raise DataError(f"The polygons have {len(objects)} labels, but at most {IGNORED_VALUE - 1} can be learned.")
    value_of = {label: number for number, label in enumerate(objects, start=1)}
    return value_of | dict.fromkeys(backgrounds, 0) | {IGNORED_LABEL: IGNORED_VALUE}
